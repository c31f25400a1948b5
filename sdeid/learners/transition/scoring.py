"""Fisher scoring: step to the quadratic's best estimate until it stays put."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

from torch import Tensor

from sdeid.errors import SdeidError
from sdeid.learners.transition.estimate import Estimate
from sdeid.learners.transition.guard import enlarged, guarded, with_safe_noise
from sdeid.learners.transition.likelihood import Likelihood, Point
from sdeid.learners.transition.passes import Passes
from sdeid.learners.transition.proposal import Proposal, propose
from sdeid.learners.transition.resolution import FASTEST, Resolution
from sdeid.learners.transition.selection import Selection
from sdeid.optim.levenberg_marquardt import LevenbergMarquardt

RECHECK = 0.002  # after steps of this ½χ² an observation, the resolution is judged again
MOST_IDLE = 2
MOST_SETBACKS = 4
MOST_CROSSINGS = 4
ROUGH = 100  # a rough model is followed as finely as so many times fewer rows would need
HOPELESS = 0.2  # the share of predictions that run off


@dataclass(frozen=True)
class Scored:
    likelihood: Likelihood
    point: Point  # the last one evaluated
    proposal: Proposal  # the step from it
    converged: bool
    cramped: bool  # whether G, being linear in its parameters, kept heading below zero

    @property
    def estimate(self) -> Estimate:
        return self.proposal.estimate

    @property
    def resolution(self) -> Resolution:
        return self.point.resolution


def score(
    likelihood: Likelihood,
    estimate: Estimate,
    resolution: Resolution,
    optimizer: LevenbergMarquardt,
    report: Callable[[Point], None],
    selection: Selection,
    rough: bool = False,
) -> Scored:
    """A `rough` model is known not to fit well, so its flow need not be followed finely."""
    passes = Passes(likelihood)
    best = point = passes.at(estimate, resolution)
    if not point.finite:
        raise SdeidError("The model is not finite on the data. Check its formulas and model.start.")
    last, moved, setbacks, crossings, idle = None, math.inf, 0, 0, 0
    for _ in range(optimizer.iterations if point.lost < HOPELESS else 0):
        report(point)
        proposal, crossed = with_safe_noise(point, selection.propose(point))
        changes, step = (
            selection.changes(point, proposal),
            proposal.estimate.theta() - point.estimate.theta(),
        )

        resolution, moved = point.resolution, moved + proposal.distance
        if moved > RECHECK * point.count:
            count, moved = point.count // (ROUGH if rough else 1), 0
            resolution = resolution.suited_to(proposal.estimate, *point.probes, count)
        small = _remainder(proposal, None if changes else last) < optimizer.tolerance / 2
        # A smooth function stops growing once its new terms bring no more than chance would.
        idle += proposal.distance < 2 + proposal.effective_dof / 4
        growth = proposal.determined * (idle <= MOST_IDLE)
        whole = enlarged(proposal.estimate, growth) is proposal.estimate
        if small and whole and selection.open and not resolution.finer_than(point.resolution):
            return Scored(likelihood, replace(point, resolution=resolution), proposal, True, False)

        aim = 1.0 if changes or crossed or not last else _relaxation(last, step, point)
        if resolution.rate > FASTEST:  # the data forget their past in a step, and only bound it
            aim, resolution = FASTEST / 2 / resolution.rate, point.resolution
            setbacks += 2
        point, share = guarded(passes, point, proposal.estimate, growth, resolution, aim, changes)
        last = _Stride(step, share, proposal.distance)

        # Under a wrong model the score and the loss can disagree. The lowest loss then wins.
        uphill = point.local.loss > best.local.loss + 0.002 * point.count + 50
        best, rough = min(best, point, key=lambda p: p.local.loss), rough or uphill
        setbacks += (share < aim) + uphill
        crossings += crossed and not selection.drift_only
        if not share or setbacks >= MOST_SETBACKS or crossings >= MOST_CROSSINGS:
            break
    return _unsettled(likelihood, best, crossings >= MOST_CROSSINGS - 1)


class _Stride(NamedTuple):
    step: Tensor
    share: float  # of it that was taken
    distance: float


def _remainder(proposal: Proposal, last: _Stride | None) -> float:
    """The ½χ², for each pair of parameters, that would be left after this step, if the steps go on
    shrinking as they have."""
    ratio = 3 * proposal.distance / (last.distance + 1e-300) if last else 1
    return min(1, max(0.02, ratio)) * proposal.distance / max(1, proposal.effective_dof / 2)


def _unsettled(likelihood: Likelihood, point: Point, cramped: bool) -> Scored:
    """It will do if the step that remains is within the estimate's own uncertainty."""
    proposal = propose(point, 0)
    near = proposal.distance < proposal.effective_dof and point.lost < HOPELESS
    return Scored(likelihood, point, replace(proposal, estimate=point.estimate), near, cramped)


def _relaxation(last: _Stride, step: Tensor, point: Point) -> float:
    """Aitken's: what the last two steps say about how far each overshoots or falls short."""
    if len(last.step) != len(step):
        return 1.0
    weighed = point.local.curvature @ (step - last.step)
    best = -last.share * float(last.step @ weighed) / (float((step - last.step) @ weighed) + 1e-300)
    return min(max(best, 0.3), 1.5) if best > 0 else 1.0
