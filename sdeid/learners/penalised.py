"""Solve a regression with its penalty, and its basis, chosen by the evidence."""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from sdeid.learners.regression import Regression
from sdeid.models.fitted import FittedSDE
from sdeid.models.function import Function
from sdeid.optim import evidence
from sdeid.optim.levenberg_marquardt import LevenbergMarquardt, Quadratic
from sdeid.resources import require_memory


class Solution(NamedTuple):
    model: FittedSDE
    freedom: float  # the number of parameters that the data determine
    covariance: Tensor | None = None  # of those solved for


def solve(
    regression: Regression, model: FittedSDE, optimizer: LevenbergMarquardt, rounds: int = 12
) -> Solution:
    """Alternate three steps until the evidence stops rising.

    Minimise the penalised loss; tune the penalty; let each function grow where the data could
    determine more. Each round lowers the precisions to the residuals' actual size, so that a
    model still too stiff for the data is not mistaken for a precise one. With no rounds, only θ
    changes.
    """
    part, counts, freedom, best = regression.part, regression.counts, 0.0, math.inf
    if part == "drift" and model.noise_functions:  # hold the Itô correction fixed, once and for all
        bare = model.with_functions([], "noise")
        correction = regression.predict(model) - regression.predict(bare)
        regression = replace(regression, targets=(regression.targets[0] - correction,))
        solution = solve(regression, bare, optimizer, rounds)
        drift = list(solution.model.drift_functions)
        return solution._replace(model=model.with_functions(drift, "drift"))

    if len(model.functions(part)) > 1 and _is_linear(regression, model) and rounds:
        return _row_by_row(regression, model, optimizer, rounds)

    nothing = regression.chi_squared(torch.cat(regression.targets))
    for remaining in reversed(range(max(rounds, 1))):
        functions, theta = model.functions(part), model.theta(part)
        what = f"Second-order steps in {len(theta):,} parameters"
        remedy = "Use a smaller model, or optimizer=adam."
        require_memory(200 * len(theta) ** 2, theta.device, what, remedy)
        exact = regression.linearise(model) if _is_linear(regression, model) else None

        # A poor start can miss by far more than no model at all; the penalty would then crush it.
        misses = map(min, [2 * exact.loss] if exact else regression.misses(model), nothing)
        left = max(0.1, 1 - freedom / sum(counts))  # a fit absorbs the rest of the residuals
        levels = [max(miss / (n * left), 1) for miss, n in zip(misses, counts, strict=True)]
        problem: _Linear | _Nonlinear
        if exact:
            problem = _Linear(Quadratic(*(term / levels[0] for term in exact)), theta)  # type: ignore[arg-type]
        else:
            problem = _Nonlinear(regression.rescaled(levels), model)

        prior = _prior(functions)
        theta, local = optimizer.minimise(problem, theta, prior.precision, _alike(functions))
        level = 2 * local.loss / (sum(counts) * left)
        # If the noise was far overrated, tuning now would throw away terms that the data need.
        early = level < 0.25 and max(levels) > 1
        priors = [prior]
        if rounds and not early and best == math.inf and all(f.linear for f in functions):
            priors.append(prior.loosened())  # terms priced out on poorer data may deserve a place
        tunings = (evidence.tune(p, local, theta, 0 if early or not rounds else 6) for p in priors)
        prior, posterior = min(tunings, key=lambda tuning: tuning[1].cost)
        freedom = float(posterior.determined.sum())
        if exact or problem.loss(posterior.mean) < local.loss + freedom:
            theta = posterior.mean  # the step to the new prior's minimum holds up
        sizes = [len(function.theta) for function in functions]
        settings = prior.settings.split([len(function.settings) for function in functions])
        tuned = [
            replace(function, theta=values, settings=setting)
            for function, values, setting in zip(
                functions, theta.split(sizes), settings, strict=True
            )
        ]
        model = model.with_functions(tuned, part)

        cost = posterior.cost + sum(
            n * math.log(s) / 2 for n, s in zip(counts, levels, strict=True)
        )
        if not remaining or cost > best - 2:
            break
        if early:
            continue
        shares = posterior.determined.split(sizes)
        grown = [function.enlarged(share) for function, share in zip(tuned, shares, strict=True)]
        steady = abs(level - 1) < 0.05 or max(levels) == 1
        if steady and grown == tuned and all(function.linear for function in tuned):
            break
        model, best = model.with_functions(grown, part), cost
    return Solution(model, freedom, posterior.covariance.cpu())


def _is_linear(regression: Regression, model: FittedSDE) -> bool:
    part = regression.part
    linear = all(function.linear for function in model.functions(part))
    return linear and len(regression.targets) == 1 and (part == "drift" or model.linear_noise)


def _row_by_row(
    regression: Regression, model: FittedSDE, optimizer: LevenbergMarquardt, rounds: int
) -> Solution:
    """Choose each row's terms and penalty alone, which costs far less than all rows at once. One
    joint solve then makes use of the correlations between them."""
    variances = torch.linalg.inv(regression.precisions[0]).diagonal(dim1=1, dim2=2)
    functions: list[Function] = []
    for row, function in enumerate(model.functions(regression.part)):
        target, precision = regression.targets[0][row, None], 1 / variances[:, row, None, None]
        alone = replace(regression, targets=(target,), precisions=(precision,), part="drift")
        single = replace(model, drift_functions=(function,), noise_functions=())
        functions += solve(alone, single, optimizer, rounds).model.drift_functions
    return solve(regression, model.with_functions(functions, regression.part), optimizer, rounds=0)


@dataclass(frozen=True)
class _Nonlinear:
    regression: Regression
    model: FittedSDE

    def loss(self, theta: Tensor) -> float:
        return sum(self.regression.misses(self.model.with_theta(theta, self.regression.part))) / 2

    def gradient(self, theta: Tensor) -> Tensor:
        return self.regression.gradient(self.model.with_theta(theta, self.regression.part))

    def linearise(self, theta: Tensor) -> Quadratic:
        return self.regression.linearise(self.model.with_theta(theta, self.regression.part))


@dataclass(frozen=True)
class _Linear:
    """Rates that are linear in θ: one pass over the points gives the loss everywhere."""

    quadratic: Quadratic
    origin: Tensor

    def loss(self, theta: Tensor) -> float:
        return self.linearise(theta).loss

    def gradient(self, theta: Tensor) -> Tensor:
        return self.linearise(theta).gradient

    def linearise(self, theta: Tensor) -> Quadratic:
        return self.quadratic.moved(theta - self.origin)


def _prior(functions: tuple[Function, ...]) -> evidence.Prior:
    traits, floors = zip(*(function.traits() for function in functions), strict=True)
    settings = [function.settings for function in functions]
    return evidence.Prior(torch.block_diag(*traits), torch.cat(settings), torch.cat(floors))


def _alike(functions: tuple[Function, ...]) -> Tensor:
    """A network's parameters are damped alike, and a basis's each by its own curvature."""
    ones = [torch.ones_like(function.theta) for function in functions]
    pairs = zip(functions, ones, strict=True)
    return torch.block_diag(*(one.diag() if f.linear else one.outer(one) for f, one in pairs))
