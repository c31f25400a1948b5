"""Solve a regression with its penalty, and its basis, chosen by the evidence."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from sdeid.learners.regression import Regression
from sdeid.models.fitted import FittedSDE
from sdeid.models.function import Function
from sdeid.optim import evidence
from sdeid.optim.levenberg_marquardt import LevenbergMarquardt, Objective, Quadratic
from sdeid.resources import require_memory

MOST_JOINT_ROWS = 10
FEW_VARIABLES = 4


class Solution(NamedTuple):
    model: FittedSDE
    effective_dof: float  # the number of parameters that the data determine
    covariance: Tensor | None = None  # of those solved for
    determined: Tensor | None = None  # how far the data fix each of those


def solve(
    regression: Regression,
    model: FittedSDE,
    optimizer: LevenbergMarquardt,
    rounds: int = 12,
    constant: Collection[int] = (),
) -> Solution:
    """Fit the part of the model that the regression is about. With no rounds, only θ changes.

    The `constant` rows of a linear model are not given more terms.
    """
    if regression.part == "drift" and model.noise_functions:
        return _without_noise(regression, model, optimizer, rounds)
    separate = len(model.functions(regression.part)) > 1 and not model.structure.hamiltonian
    if separate and _is_linear(regression, model) and rounds:
        return _row_by_row(regression, model, optimizer, rounds, constant)
    return _alternate(regression, model, optimizer, rounds)


def _alternate(
    regression: Regression, model: FittedSDE, optimizer: LevenbergMarquardt, rounds: int
) -> Solution:
    """Alternate three steps until the evidence stops rising: minimise the penalised loss; tune
    the penalty; let each function grow where the data could determine more."""
    part, counts, effective_dof, best = regression.part, regression.counts, 0.0, math.inf
    nothing = regression.chi_squared(torch.cat(regression.targets))
    for remaining in reversed(range(max(rounds, 1))):
        left = max(0.1, 1 - effective_dof / sum(counts))  # a fit absorbs the rest of the residuals
        problem, levels = _levelled(regression, model, nothing, left)
        functions = model.functions(part)
        prior, linear = joint_prior(functions), all(function.linear for function in functions)
        theta, local = optimizer.minimise(problem, model.theta(part), prior.precision)

        level = 2 * local.loss / (sum(counts) * left)
        # If the noise was far overrated, tuning now would throw away terms that the data need.
        early = level < 0.25 and max(levels) > 1
        before = prior
        if rounds and not early:
            prior, posterior = _tune(prior, local, theta, reconsider=linear and best == math.inf)
        else:
            prior, posterior = evidence.tune(prior, local, theta, 0)
        allowed = local.loss + float(posterior.determined.sum())
        if isinstance(problem, _Linear) or problem.loss(posterior.mean) < allowed:
            theta = posterior.mean  # the step to the new prior's minimum holds up
        elif not linear and prior is not before:
            # The tuning left the region where a network is linear, and would switch a layer off.
            prior, posterior = evidence.reestimate(before, local, theta)
        effective_dof = float(posterior.determined.sum())
        tuned = _with_values(functions, theta, prior.settings)
        model = model.with_functions(tuned, part)

        cost = posterior.cost + sum(
            n * math.log(s) / 2 for n, s in zip(counts, levels, strict=True)
        )
        if not remaining or cost > best - 2:
            break
        if early:
            continue
        grown = _grown(tuned, posterior.determined)
        steady = abs(level - 1) < 0.05 or max(levels) == 1
        if steady and linear and grown == tuned:
            break
        model, best = model.with_functions(grown, part), cost
    return Solution(model, effective_dof, posterior.covariance.cpu(), posterior.determined)


def _levelled(
    regression: Regression, model: FittedSDE, nothing: list[float], left: float
) -> tuple["_Linear | _Nonlinear", list[float]]:
    """The problem with its precisions lowered to the residuals' actual size, and by how much for
    each set of equations. A model still too stiff for the data is then not taken for a precise one.

    `nothing` is what no model at all would miss, and `left` the share of the residuals still free.
    """
    theta = model.theta(regression.part)
    what = f"Second-order steps in {len(theta):,} parameters"
    remedy = "Use a smaller model, or optimizer=adam."
    require_memory(200 * len(theta) ** 2, theta.device, what, remedy)
    exact = regression.linearise(model) if _is_linear(regression, model) else None
    # A poor start can miss by far more than no model at all; the penalty would then crush it.
    misses = map(min, [2 * exact.loss] if exact else regression.misses(model), nothing)
    levels = [max(miss / (n * left), 1) for miss, n in zip(misses, regression.counts, strict=True)]
    if exact:
        return _Linear(Quadratic(*(term / levels[0] for term in exact)), theta), levels  # type: ignore[arg-type]
    return _Nonlinear(regression.rescaled(levels), model), levels


def _tune(
    prior: evidence.Prior, local: Quadratic, theta: Tensor, reconsider: bool
) -> tuple[evidence.Prior, evidence.Posterior]:
    """To reconsider is to try a looser prior too: terms once shrunk away may now pay."""
    priors = [prior, prior.loosened()] if reconsider else [prior]
    tunings = (evidence.tune(start, local, theta, 6) for start in priors)
    return min(tunings, key=lambda tuning: tuning[1].cost)


def _with_values(
    functions: tuple[Function, ...], theta: Tensor, settings: Tensor
) -> list[Function]:
    thetas = theta.split([len(function.theta) for function in functions])
    shares = settings.split([len(function.settings) for function in functions])
    return [
        replace(function, theta=values, settings=share)
        for function, values, share in zip(functions, thetas, shares, strict=True)
    ]


def _grown(functions: list[Function], determined: Tensor) -> list[Function]:
    shares = determined.split([len(function.theta) for function in functions])
    return [function.enlarged(share) for function, share in zip(functions, shares, strict=True)]


def _without_noise(
    regression: Regression, model: FittedSDE, optimizer: LevenbergMarquardt, rounds: int
) -> Solution:
    """Fit the drift with the Itô correction held fixed, and taken off the targets once."""
    bare = model.with_functions([], "noise")
    correction = regression.predict(model) - regression.predict(bare)
    regression = replace(regression, targets=(regression.targets[0] - correction,))
    solution = solve(regression, bare, optimizer, rounds)
    drift = list(solution.model.drift_functions)
    return solution._replace(model=model.with_functions(drift, "drift"))


def _is_linear(regression: Regression, model: FittedSDE) -> bool:
    part = regression.part
    linear = all(function.linear for function in model.functions(part))
    return linear and len(regression.targets) == 1 and (part == "drift" or model.linear_noise)


def _row_by_row(
    regression: Regression,
    model: FittedSDE,
    optimizer: LevenbergMarquardt,
    rounds: int,
    constant: Collection[int],
) -> Solution:
    """Choose each row's terms and penalty alone, which costs far less than all rows at once. One
    joint solve then makes use of the correlations between them. A G of many states has too many
    entries for that, most of them constant: they stay apart. With many variables most terms
    are idle, and are shed."""
    variances, functions, solutions = regression.variances[0], model.functions(regression.part), []
    many, shedding = len(functions) > MOST_JOINT_ROWS, len(regression.points) > FEW_VARIABLES
    plain = replace(model, structure=model.structure.plain)
    for row, function in enumerate(functions):
        target, precision = regression.targets[0][row, None], 1 / variances[:, row, None, None]
        alone = replace(regression, targets=(target,), precisions=(precision,), part="drift")
        single = replace(plain, drift_functions=(function,), noise_functions=())
        solution = solve(alone, single, optimizer, 0 if row in constant else rounds)
        determined, (fitted,) = solution.determined, solution.model.drift_functions
        if shedding and determined is not None and len(determined) == len(fitted.theta) > 1:
            lean = fitted.trimmed(determined)
            solution = solve(alone, replace(single, drift_functions=(lean,)), optimizer, rounds=0)
        solutions.append(solution)
    model = model.with_functions([s.model.drift_functions[0] for s in solutions], regression.part)
    if not many:
        return solve(regression, model, optimizer, rounds=0)
    covariance = torch.block_diag(*(solution.covariance for solution in solutions))
    return Solution(model, sum(solution.effective_dof for solution in solutions), covariance)


@dataclass(frozen=True)
class _Nonlinear(Objective):
    regression: Regression
    model: FittedSDE

    def loss(self, theta: Tensor) -> float:
        return sum(self.regression.misses(self.model.with_theta(theta, self.regression.part))) / 2

    def gradient(self, theta: Tensor) -> Tensor:
        return self.regression.gradient(self.model.with_theta(theta, self.regression.part))

    def linearise(self, theta: Tensor) -> Quadratic:
        return self.regression.linearise(self.model.with_theta(theta, self.regression.part))

    def metric(self, curvature: Tensor) -> Tensor:
        return damping_scales(self.model.functions(self.regression.part), curvature).diag()


@dataclass(frozen=True)
class _Linear(Objective):
    """Coefficients that are linear in θ: one pass over the points gives the loss everywhere."""

    quadratic: Quadratic
    origin: Tensor

    def linearise(self, theta: Tensor) -> Quadratic:
        return self.quadratic.moved(theta - self.origin)


def joint_prior(functions: Sequence[Function]) -> evidence.Prior:
    features, floors = zip(*(function.hyperprior_features() for function in functions), strict=True)
    settings = [function.settings for function in functions]
    return evidence.Prior(torch.block_diag(*features), torch.cat(settings), torch.cat(floors))


def damping_scales(functions: Sequence[Function], curvature: Tensor) -> Tensor:
    """The curvature's diagonal, averaged over each network. Otherwise a network's idle units would
    hardly be damped, and would run off."""
    pieces = curvature.diagonal().split([len(function.theta) for function in functions])
    pairs = zip(functions, pieces, strict=True)
    return torch.cat([p if f.linear or f.symbolic else p.mean().expand(len(p)) for f, p in pairs])
