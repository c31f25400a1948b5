"""What walls and exits do to the filter's prediction, its likelihood and its score equations."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from sdeid.models.fitted import FittedSDE
from sdeid.sde.matrices import identity, product
from sdeid.statespace.bounded_step import REACH, Boundary, BoundedStep, limits
from sdeid.statespace.model import StateSpaceModel
from sdeid.statespace.observation import FieldOfView
from sdeid.statespace.propagation import Carried

Pair = tuple[Tensor, Tensor]  # something of the mean, and the same of the covariance


def boundaries_of(model: StateSpaceModel) -> list[Boundary]:
    """The mirrors and the exits. A wall that reverses a velocity is left to the simulation."""
    mirrors = [wall for wall in model.sde.structure.walls if wall.velocity is None]
    view = model.observation.get(FieldOfView) or FieldOfView((), ())
    found = [Boundary(wall.state, wall.position, wall.side, True) for wall in mirrors]
    return found + [Boundary(*limit, False) for limit in view.limits()]


class Confined(NamedTuple):
    """What the boundaries did to one step's predictions."""

    free: Carried
    transfer: Tensor  # about ∂end / ∂(the free end): it narrows each state as they do
    steps: list[tuple[int, Tensor, BoundedStep]]  # a state, its columns near a boundary, and theirs

    def excess(self, innovation: Tensor, noise: Tensor, seen: Tensor) -> Tensor:
        """Over the normal −log density, for each column. The arguments are (recorded, n)."""
        total = torch.zeros_like(innovation[0])
        for j, near, step in self.steps:
            if j < len(seen):
                total[near] += step.excess(innovation[j, near], noise[j, near]) * seen[j, near]
        return total

    def efficient(self, residuals: Pair, responses: Pair, drift: int) -> tuple[Pair, Pair]:
        """The best equations that are linear in v and v², for exact rows; the first `drift`
        parameters are the drift's. At an exit they are the exact score.

        Near a boundary G moves the mean too, and a skew makes v² correlate with v. The responses
        come in as `transfer` gave them, and those are the free step's, whitened by its deviation.
        """
        first, second = (values.clone() for values in residuals)
        of_mean, of_variance = responses
        missing = drift + of_variance.shape[1] - of_mean.shape[1]
        of_mean = torch.nn.functional.pad(of_mean, (0, 0, 0, missing))
        for j, near, step in self.steps:
            (*_, variance, third, fourth), place = step.moments, j * (j + 3) // 2
            free, deviation = step.deviation, variance.sqrt()
            follows, pushed, widened = step.slopes()
            skew = third / deviation**3
            rest = (fourth / variance.square() + 2 - skew.square()).sqrt()
            # A variance's residual and response come divided by √2, their normal deviation.
            change = of_variance[place][:, near] * (2**0.5 * free.square())
            mean = of_mean[j][:, near] * (follows * free / deviation)
            mean[drift:] += change * (pushed / deviation)
            of_mean[j][:, near] = mean
            of_variance[place][:, near] = (
                change * (widened / variance) - skew * mean[drift:]
            ) / rest
            second[place, near] = (2**0.5 * second[place, near] - skew * first[j, near]) / rest
        return (first, second), (of_mean, of_variance)


def confined(
    model: StateSpaceModel, start: Pair, inputs: Tensor, free: Carried, moving: Tensor
) -> tuple[Carried, Confined | None]:
    """The prediction with the moments that the boundaries leave it, in the `moving` columns.

    The score equations need only those moments to be unbiased. A wall pushes only its own state,
    whereas an exit selects, and so moves every state that correlates with its own. The cost is one
    quadrature for each state that is within reach of a boundary.
    """
    if not (boundaries := boundaries_of(model)):
        return free, None
    d, size, count = len(start[0]), *free.mean.shape
    mean, covariance, steps = free.mean.clone(), free.covariance, []
    cumulants = free.cumulants.clone() if len(free.cumulants) else mean.new_zeros(2 * d, count)
    whole = transfer = identity(size, mean).expand(-1, -1, count)
    for j in sorted({boundary.state for boundary in boundaries}):
        own = [boundary for boundary in boundaries if boundary.state == j]
        (low, high), variance = limits(own), covariance[j, j]
        room = (mean[j] - low).minimum(high - mean[j])
        near = (moving & (variance > 0) & (room < REACH * variance.sqrt())).nonzero()[:, 0]
        if not len(near):
            continue
        before, variance = mean[j, near], variance[near]
        # An uncertain start counts as an exact one that lies further back in time.
        added = (1 - start[1][j, j, near] / variance).clamp_min(1 / REACH**2)
        origin = before.lerp(start[0][j, near], 1 / added)
        points = torch.cat([start[0], inputs])[:, near]
        growth = _growth(model.sde, points, j, variance.sqrt() / REACH) * added
        step = BoundedStep.within_reach(own, origin, before, variance, growth)
        _, after, narrower, *shape = step.moments

        along = covariance[:, j, near] / variance
        if any(
            boundary.reflects for boundary in own
        ):  # under blur, entry d + j is the state's mean
            along = along * (torch.arange(size, device=near.device) % d == j)[:, None]
        mean[:, near] += along * (after - before)
        shrinking, factor = whole.clone(), (narrower / variance).sqrt()
        shrinking[:, j, near] += along * (factor - 1)
        covariance = product(shrinking, product(shrinking, covariance).transpose(0, 1))
        transfer = product(shrinking, transfer)
        for row, value in zip((j, d + j), shape, strict=True):
            cumulants[row, near] = value
        steps.append((j, near, step))
    return Carried(mean, covariance, free.integrated_jacobian, cumulants), Confined(
        free, transfer, steps
    )


def noise_along(sde: FittedSDE, points: Tensor, state: int, shifts: Tensor) -> Tensor:
    """A state's own G, (k, n), at points that it is moved from by each of the shifts, (k, n)."""
    free, moved = sde.structure.unknown, points[:, None].repeat(1, len(shifts), 1)
    if state not in free or not sde.noise_functions:
        return torch.zeros_like(moved[0])
    moved[state] += shifts
    return sde.kramers_moyal(moved)[sde.reported_rows[len(free) + free.index(state)]]


def _growth(sde: FittedSDE, points: Tensor, state: int, shift: Tensor) -> Tensor:
    """g′ / g."""
    below, above = noise_along(sde, points, state, torch.stack([-shift, shift]))
    return (above - below) / (2 * shift * (above + below))
