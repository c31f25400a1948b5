"""From the likelihood's quadratic to the next estimate: select terms, tune priors, keep bounds."""

from __future__ import annotations

import math
import statistics
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from sdeid.learners.penalised import joint_prior
from sdeid.learners.transition.estimate import Estimate
from sdeid.learners.transition.likelihood import Point
from sdeid.models.formula import Formula
from sdeid.models.positive import PositiveModel
from sdeid.models.terms import Terms
from sdeid.optim import evidence
from sdeid.optim.levenberg_marquardt import Quadratic, factorise
from sdeid.optim.subsets import best_subset
from sdeid.sde import formulas

FALSE_TERM = 0.02  # the chance that noise alone earns any term its place
LOYALTY = 0.5  # a chosen term's discount, which keeps the choice from flickering
MINOR = 0.03  # a share of all that could still be gained
UNIT_ROOT = 9.2  # the χ² of that pair which a random walk passes one time in twenty
STAND_IN = 4.0  # more for a coupling to a nearly constant variable; it must win by three errors
RIDGE = 1e-12


@dataclass(frozen=True)
class Proposal:
    estimate: Estimate
    distance: float  # from the last estimate, as ½χ²
    directions: Tensor  # (parameters, free): zeros and ones; a shared constant's column has several
    precision: Tensor  # of the prior
    determined: Tensor  # how far the data, not the prior, fix each parameter

    @property
    def effective_dof(self) -> float:
        """How many parameters the data determine."""
        return float(self.determined @ self.directions.sum(1))


def propose(point: Point, selecting: int, degree: float = math.inf) -> Proposal:
    """Terms up to a degree may come and go in the first `selecting` of the model's functions."""
    estimate, local = point.estimate, point.local
    theta, functions, spans = estimate.theta(), list(estimate.model.functions()), estimate.spans()
    free, shrunk = (
        torch.ones_like(theta, dtype=torch.bool),
        torch.zeros_like(theta, dtype=torch.bool),
    )
    optional = shrunk.clone()
    for k, (function, span) in enumerate(zip(functions, spans, strict=True)):
        shrunk[span] = not function.symbolic
        if isinstance(function, Terms):
            free[span] = function.theta != 0
            optional[span] = (theta.new_tensor(function.degrees()) <= degree) & (k < selecting)
    precision, determined = torch.zeros_like(theta), torch.ones_like(theta)
    prior = joint_prior(functions)
    prior = replace(prior, features=prior.features[shrunk[: spans[-1].stop]])
    precision[shrunk] = prior.precision

    if optional.any():
        among = free | optional
        curvature = (local.curvature + precision.diag())[among][:, among]
        pull = (local.curvature @ theta - local.gradient)[among]
        # Far from the answer, a minor term only makes up for the quadratic's own error.
        slope = (local.gradient + precision * theta)[among]
        entry = (
            MINOR * float(slope @ inverse(curvature) @ slope) / 2 / len(estimate.instrument.noise)
        )
        costs = prices(point)
        costs = (costs - LOYALTY).clamp_min(0.1).where(free, costs.clamp_min(entry)) * optional
        arrays = (values.cpu().numpy() for values in (curvature, pull, costs[among], free[among]))
        free[among.clone()] = torch.from_numpy(best_subset(*arrays)).to(free) | ~optional[among]
        _hold_in_place(point, free, selecting)
    start = theta * free

    if shrunk.any():
        tether = torch.zeros_like(theta)
        if isinstance(estimate.model, PositiveModel):  # a logarithm's terms stay of order one
            tether[len(estimate.model.theta("drift")) : spans[-1].stop] = 1
        held = Quadratic(0, local.gradient + tether * theta, local.curvature + tether.diag())
        alone = _marginal(held.moved(start - theta), shrunk, free & ~shrunk)
        prior, posterior = evidence.tune(prior, alone, theta[shrunk], 4)
        precision[shrunk], determined[shrunk] = prior.precision, posterior.determined
        precision += tether
        settings = prior.settings.split([len(function.settings) for function in functions])
        functions = [replace(f, settings=s) for f, s in zip(functions, settings, strict=True)]
        estimate = replace(estimate, model=estimate.model.with_functions(functions))

    low, high = torch.full_like(theta, -math.inf), torch.full_like(theta, math.inf)
    for k, bounds in enumerate(estimate.instrument.bounds(), spans[-1].stop):
        low[k], high[k] = bounds
    while True:
        directions = _directions(estimate, free)
        gradient = local.moved(start - theta).gradient + precision * start
        curvature = directions.T @ (local.curvature + precision.diag()) @ directions
        new = start - directions @ (inverse(curvature) @ (directions.T @ gradient))
        if not (beyond := (new < low) | (new > high)).any():
            break
        start, free = new.clamp(low, high).where(beyond, start), free & ~beyond
    distance = float((new - theta) @ local.curvature @ (new - theta)) / 2
    return Proposal(estimate.with_theta(new), distance, directions, precision, determined)


def _hold_in_place(point: Point, free: Tensor, selecting: int) -> None:
    """Give a state the pair a + b x in place of no drift, or of a lone power that fits no better,
    if that passes Dickey and Fuller's 5% test. Off centre the two are of use only together, and
    short data cannot pay for both.
    """
    model, theta, local = point.estimate.model, point.estimate.theta(), point.local
    pull, names = local.curvature @ theta - local.gradient, model.structure.states
    if model.structure.hamiltonian:
        return
    rows = zip(
        model.drift_functions[:selecting],
        point.estimate.spans(),
        model.structure.unknown,
        strict=False,
    )
    for function, span, j in rows:
        if not isinstance(function, Terms) or free[span].sum() > 1:
            continue
        degrees, alone = function.degrees(), free[span].nonzero()[:, 0].tolist()
        own = [
            k
            for k, term in enumerate(function.library)
            if degrees[k] == 1 and formulas.NAME.findall(term) == [names[j]]
        ]
        if not own or (alone and degrees[alone[0]] <= 1):
            continue
        pair = [span.start, span.start + own[0]]  # the constant comes first
        values = inverse(local.curvature[pair][:, pair]) @ pull[pair]
        rival = sum(pull[span][k] ** 2 / local.curvature[span, span][k, k] for k in alone)
        if values @ pull[pair] > max(UNIT_ROOT, rival - 1) and values[1] < 0:
            free[span] = False
            free[pair] = True


def prices(point: Point) -> Tensor:
    """What each term must add to the log-likelihood: Schwarz's ½ log n, or more where many
    candidates compete, and a little for each degree."""
    model, theta = point.estimate.model, point.estimate.theta()
    candidates = sum(len(f.theta) for f in model.functions() if isinstance(f, Terms))
    chance = statistics.NormalDist().inv_cdf(FALSE_TERM / 2 / max(1, candidates)) ** 2 / 2
    result = torch.full_like(theta, max(chance, math.log(point.count) / 2))
    variances = model.reported_rows[len(model.structure.unknown) :]
    states = [model.structure.states[j] for j in model.structure.unknown]
    owners = dict(zip(model.reported_rows, 2 * states, strict=False))
    for row, (f, span) in enumerate(zip(model.functions(), point.estimate.spans(), strict=True)):
        if isinstance(f, Terms):
            result[span] += (theta.new_tensor(f.degrees()) - 1) / 2
            if row in owners and f.library[:1] == ("1",):
                others = _nearly_constant(f, point.local.curvature[span, span]) - {owners[row]}
                coupled = [bool(others & set(formulas.NAME.findall(term))) for term in f.library]
                result[span] += STAND_IN * theta.new_tensor(coupled)
            if row in variances and f.library[:1] == ("1",):
                result[span][0] -= 1  # a constant noise is the likeliest of all
                # The quadratic underrates what is lost with the last of a state's noise.
                result[span][0].clamp_max_(point.count / 20 / point.dispersions[1])
    return result


def _nearly_constant(terms: Terms, curvature: Tensor) -> set[str]:
    """The variables whose mean is over three deviations from zero. Any term would fit about as well
    with one of them as a factor, and so better one time in two."""
    likeness = (curvature[0].square() / (curvature[0, 0] * curvature.diagonal())).tolist()
    pairs = zip(terms.library, likeness, strict=True)
    return {term for term, share in pairs if term in terms.variables and share > 0.9}


def inverse(matrix: Tensor) -> Tensor:
    """Of an information matrix, in any units. What the data leave open gets a vast variance."""
    size = matrix.diagonal().abs().sqrt().clamp_min(1e-100)
    scaled = matrix / size / size[:, None] + RIDGE * torch.eye(len(size)).to(size)
    return torch.linalg.inv_ex(scaled)[0] / size / size[:, None]


def _marginal(local: Quadratic, kept: Tensor, others: Tensor) -> Quadratic:
    """The quadratic in the kept parameters, with the others at their best."""
    # Through the Cholesky factor, since a plain Schur complement can lose its definiteness.
    order, count = torch.cat([others.nonzero(), kept.nonzero()])[:, 0], int(others.sum())
    curvature = local.curvature[order][:, order]
    factor = factorise(curvature + (1e-10 * curvature.diagonal() + 1e-200).diag())
    whitened = torch.linalg.solve_triangular(factor, local.gradient[order, None], upper=False)[:, 0]
    own = factor[count:, count:]
    return Quadratic(0.0, own @ whitened[count:], own @ own.T)


def _directions(estimate: Estimate, free: Tensor) -> Tensor:
    keys: list[int | str] = list(range(len(free)))
    for function, span in zip(estimate.model.functions(), estimate.spans(), strict=True):
        if isinstance(function, Formula):
            keys[span] = function.constants
    rows = free.nonzero()[:, 0].tolist()
    columns = {key: k for k, key in enumerate(dict.fromkeys(keys[row] for row in rows))}
    directions = torch.zeros(len(free), len(columns), dtype=torch.float64)
    directions[rows, [columns[keys[row]] for row in rows]] = 1
    return directions.to(free.device)
