"""Carry a distribution's moments along an SDE: the step that SPINODE and `transition` share."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
from numpy.polynomial import hermite_e
from torch import Tensor
from torch.nn.functional import pad

from sdeid.sde.matrices import (
    clipped_cholesky,
    diagonal,
    over_lower,
    product,
    stiffness,
    triangle_places,
)
from sdeid.sde.sigma_points import sigma_points
from sdeid.statespace.linearisation import Linearisation

MAX_STEPS = 128  # in one interval
MAX_STIFF_STEPS = 16
FEW_STEPS = 64  # distinct intervals, up to which each gets its own matrix exponential
STABLE = 0.7  # the largest |A| h; the covariance moves at twice the rate
MARGIN = 0.25  # the share of the box by which points may leave it
STEEPEST = 30.0  # bounds the inverse of a very thin cloud's factor, from which A is found
THINNEST = 1e-6  # a cloud's least width, as a share of the box, over which A is a finite difference
LIMITS = {3: (-2.0, 2.0), 4: (-1.9, 6.0)}  # of the skew and of the excess kurtosis


class Carried(NamedTuple):
    mean: Tensor  # (states, n)
    covariance: Tensor  # (states, states, n)
    integrated_jacobian: Tensor  # (states, d, n): ∫ A dt
    cumulants: Tensor  # (2d, n): each state's κ₃ and then κ₄; no rows without the cumulant closure


@dataclass(frozen=True)
class Propagator:
    """Integrates the moment equations by Runge–Kutta, with z = x − m and A = E[f zᵀ] P⁻¹:

        m′ = E[f],    P′ = A P + P Aᵀ + E[G],
        κ₃′ = 3 E[(z² − P) f] + 3 E[z G],    κ₄′ = 4 E[(z³ − 3 P z − κ₃) f] + 6 E[(z² − P) G].

    The means are taken over sigma points along the columns of chol(P), as in the unscented
    Kalman–Bucy filter. That is exact for a linear f and a quadratic G, and P may be singular.
    The cumulant closure also carries each state's κ₃ and κ₄, which reweigh the points as in a
    Gram–Charlier series; it takes the columns' shares of z to be independent.
    A step costs 4 (2d + 1) evaluations, or 4 (4d + 1) with the cumulant closure.
    """

    # From points (d + inputs, ...) to f of all the states, and then the listed `entries` of G.
    # States past the first d are carried along, but nothing depends on them.
    kramers_moyal: Callable[[Tensor], Tensor]
    box: Tensor  # (2, d): where the data lie
    entries: tuple[tuple[int, int], ...]
    step: float = math.inf  # the longest
    cumulant_closure: bool = False
    angles: Sequence[int] = ()  # states that may go anywhere
    timed: bool = False  # whether the last input is the time, which advances with the step
    linear: Linearisation | None = None  # the SDE itself, about zero, if it is linear

    def carry(
        self,
        mean: Tensor,
        covariance: Tensor,
        inputs: Tensor,
        time: Tensor,
        third: Tensor | None = None,
    ) -> Carried:
        """Move each column by its own time. It starts Gaussian, or with the given third moments."""
        states, d = len(mean), self.box.shape[1]
        if exact := self._exactly(mean, covariance, time):
            return exact
        rest = mean.new_zeros((states + 2 * self.cumulant_closure) * d, len(time))
        if third is not None and self.cumulant_closure:  # with the kurtosis of a gamma distribution
            variance = covariance.diagonal().T.clamp_min(1e-150)
            rest[-2 * d :] = torch.cat([third, 1.5 * third**2 / variance])
        packed = torch.cat([mean, covariance.flatten(0, 1), rest])

        done, left = packed, None
        for remaining in reversed(range(1, MAX_STEPS + 1)):
            slope = self._slopes(packed, inputs, states)
            # Where the flow is stiff, as far out in a well, the steps are shorter.
            stiff = (
                stiffness(self._unpack(slope, states).integrated_jacobian[:d]) * time.abs() / STABLE
            )
            counts = stiff.nan_to_num_(0).clamp_max_(
                max(1, remaining - MAX_STEPS + MAX_STIFF_STEPS)
            )
            counts = (counts.maximum(time.abs() / self.step) - 1e-6).ceil_().clamp_(1, remaining)
            packed = self._advance(packed, slope, inputs, time / counts, states)
            done = packed if left is None else done.index_copy_(1, left, packed)
            if not len(going := (counts > 1).nonzero()[:, 0]):
                break
            inputs, time = self.later(inputs, time / counts), time - time / counts
            if len(going) < len(time):
                left = going if left is None else left[going]
                packed, inputs, time = packed[:, going], inputs[:, going], time[going]
        return self._unpack(done, states)

    def carry_exposed(
        self, start: tuple[Tensor, Tensor], inputs: Tensor, time: Tensor, exposure: float, seen: int
    ) -> Carried:
        """The same over intervals that end with an exposure, from a mean and a covariance.

        The mean of each of the first `seen` states over the exposure is one more state, which
        starts at zero and follows dy = x dt / exposure.
        """
        if not exposure:
            return self.carry(*start, inputs, time)
        (mean, covariance), d = start, len(start[0])
        exposed, earlier = time.clamp_max(exposure), mean.new_zeros(())
        if exposure < (1 - 1e-6) * time.max():
            mean, covariance, earlier, _ = self.carry(mean, covariance, inputs, time - exposed)

        def with_means(points: Tensor) -> Tensor:
            values = self.kramers_moyal(torch.cat([points[:d], points[d + 1 :]]))
            return torch.cat([values[:d], points[:seen] * points[d], values[d:]])

        rate = 1 / exposed.where(exposed > 0, 1)
        end = replace(self, kramers_moyal=with_means, linear=None).carry(
            pad(mean, (0, 0, 0, seen)),
            pad(covariance, (0, 0, 0, seen, 0, seen)),
            torch.cat([rate[None], self.later(inputs, time - exposed)]),
            exposed,
        )
        return end._replace(integrated_jacobian=end.integrated_jacobian[:d] + earlier)

    def later(self, inputs: Tensor, time: Tensor) -> Tensor:
        return torch.cat([inputs[:-1], inputs[-1:] + time]) if self.timed else inputs

    def relative_size(self, mean: Tensor) -> Tensor:
        """What tolerances are multiplied by. It is 1, except for a state that keeps its sign and
        comes close to zero, where it may span many decades."""
        if self._signed_width is None:
            return mean.new_ones(len(mean), 1)
        width, floor = self._signed_width
        return (mean.abs() / width).clamp_(floor, floor.new_ones(()))

    def within_reach(self, mean: Tensor) -> Tensor:
        low, high = (bound.flatten(1) for bound in self._bounds)
        inner = low.lerp(high, 0.1).nan_to_num(-math.inf), high.lerp(low, 0.1).nan_to_num(math.inf)
        return mean.clamp(*inner)

    def strayed(self, carried: Carried) -> Tensor:
        """Which columns ran off, or broke down, as they can under a trial polynomial."""
        low, high = (bound.flatten(1) for bound in self._bounds)
        mean, variance = carried.mean[: len(low)], diagonal(carried.covariance)[: len(low)]
        return ~((mean > low) & (mean < high) & (variance.abs() < (high - low) ** 2 / 4)).all(0)

    def _exactly(self, mean: Tensor, covariance: Tensor, time: Tensor) -> Carried | None:
        """A linear SDE has closed forms, which pay where the times have few values."""
        if not self.linear:
            return None
        steps, owners = time.float().unique(return_inverse=True)
        if not 0 < len(steps) <= FEW_STEPS:
            return None
        flow, shift, added = (
            table.index_select(-1, owners) for table in self._transitions(tuple(steps.tolist()))
        )
        covariance = product(flow, product(flow, covariance).transpose(0, 1)).add_(added)
        cumulants = mean.new_zeros(2 * len(mean) * self.cumulant_closure, len(time))
        jacobian = self.linear.jacobian[..., None] * time
        return Carried(product(flow, mean).add_(shift), covariance, jacobian, cumulants)

    @functools.cached_property
    def _transitions(self) -> Callable[[tuple[float, ...]], list[Tensor]]:
        linear, like = self.linear, self.box
        assert linear
        return functools.cache(
            lambda steps: [t.movedim(0, -1) for t in linear.transition(like.new_tensor(steps))]
        )

    def _advance(
        self, packed: Tensor, slope: Tensor, inputs: Tensor, h: Tensor, states: int
    ) -> Tensor:
        """One classical Runge–Kutta step, whose first slope is known."""
        middle, end = self.later(inputs, h / 2), self.later(inputs, h)
        second = self._slopes(torch.addcmul(packed, slope, h, value=0.5), middle, states)
        third = self._slopes(torch.addcmul(packed, second, h, value=0.5), middle, states)
        fourth = self._slopes(torch.addcmul(packed, third, h), end, states)
        total = second.add_(third).mul_(2).add_(slope).add_(fourth)
        return torch.addcmul(packed, total, h, value=1 / 6)

    def _unpack(self, packed: Tensor, states: int) -> Carried:
        d, count = self.box.shape[1], packed.shape[1]
        sizes = [states, states**2, states * d, 2 * d * self.cumulant_closure]
        mean, covariance, jacobian, cumulants = packed.split_with_sizes(sizes)
        squares = covariance.view(states, states, count), jacobian.view(states, d, count)
        return Carried(mean, *squares, cumulants)

    def _slopes(self, packed: Tensor, inputs: Tensor, states: int) -> Tensor:
        mean, covariance, _, cumulants = self._unpack(packed, states)
        d, (low, high) = self.box.shape[1], self._bounds
        least = self._thinnest
        least = least * self.relative_size(mean[:d]) if self._signed_width else least
        rule = _rule(self.cumulant_closure, packed.device)
        factor = clipped_cholesky(covariance[:d, :d], least, STEEPEST)
        points = sigma_points(mean[:d], factor, rule.nodes, centre=True).clamp_(low, high)
        if len(inputs):
            points = torch.cat([points, inputs[:, None].expand(-1, points.shape[1], -1)])
        values = self.kramers_moyal(points)

        # hermite[:, k, j] is E[Heₖ(sⱼ) (value − the centre's)] along column j, where z = L s.
        arms = (values[:, 1:] - values[:, :1]).unflatten(1, (-1, d))
        if self.cumulant_closure:
            skew, kurtosis = (
                standardised_cumulants(factor, c, k) for k, c in enumerate(cumulants.split(d), 3)
            )
            arms *= (rule.skewed * skew).addcmul_(rule.peaked, kurtosis).add_(1)
        hermite = (rule.hermite @ arms.flatten(2)).unflatten(2, (d, -1))
        means = hermite[:, 0].sum(1).add_(values[:, 0])

        a = over_lower(hermite[:states, 1], factor)
        half = product(a, covariance[:d])
        change = (half + half.transpose(0, 1)).flatten(0, 1)
        places = _places(states, self.entries, packed.device)
        slopes = [means[:states], change.addmm_(places, means[states:]), a.flatten(0, 1)]
        if self.cumulant_closure:
            f = hermite[:d]
            g = (places[:: states + 1][:d] @ hermite[states:].flatten(1)).view_as(f)
            slopes.append(3 * (factor * (factor * f[:, 2] + g[:, 1])).sum(1))
            fourth = 4 * factor * (f[:, 3] - skew * f[:, 0]) + 6 * g[:, 2]
            slopes.append((factor.square() * fourth).sum(1))
        return torch.cat(slopes)

    @functools.cached_property
    def _bounds(self) -> tuple[Tensor, Tensor]:
        """Points stay near the data, so that no polynomial overflows."""
        low, high = self.box[..., None, None]
        reach = MARGIN * (high - low)
        reach[list(self.angles)] = math.inf
        return low - reach, high + reach

    @functools.cached_property
    def _thinnest(self) -> Tensor:
        return THINNEST * self.box.diff(dim=0).T

    @functools.cached_property
    def _signed_width(self) -> tuple[Tensor, Tensor] | None:
        """The box's width, and each state's least relative size; None if that is 1 for all."""
        (low, high), width = self.box[..., None], self.box.diff(dim=0).T
        floor = (low.maximum(-high) / width).clamp_max(1)
        floor = floor.where(floor > 0, 1)
        return (width, floor) if (floor < 1).any() else None


def entries_among(noisy: Sequence[int]) -> tuple[tuple[int, int], ...]:
    """The lower triangle of G for these states, row by row."""
    return tuple((noisy[i], noisy[j]) for i, j in triangle_places(len(noisy)))


def standardised_cumulants(factor: Tensor, cumulants: Tensor, order: int) -> Tensor:
    """Solve κᵢ = Σⱼ Lᵢⱼ^order γⱼ for the standardised cumulants γ of the independent parts."""
    powers = factor**3 if order == 3 else factor.square().square_()
    shapes = cumulants.clone()
    for j in range(len(shapes)):
        shapes[j].div_(powers[j, j]).clamp_(*LIMITS[order])
        shapes[j + 1 :].addcmul_(powers[j + 1 :, j], shapes[j], value=-1)
    return shapes


class _Rule(NamedTuple):
    nodes: Tensor  # without the centre
    hermite: Tensor  # (degrees, nodes): Heₖ times the node's weight
    skewed: Tensor  # (nodes, 1, 1): He₃ / 6
    peaked: Tensor  # He₄ / 24


@functools.cache
def _rule(cumulant_closure: bool, device: torch.device) -> _Rule:
    """Gauss–Hermite with three or five nodes, of which the middle one is the shared centre."""
    nodes, weights = hermite_e.hermegauss(5 if cumulant_closure else 3)
    nodes, weights = (np.delete(v, len(v) // 2) for v in (nodes, weights / weights.sum()))
    table = hermite_e.hermevander(nodes, 4).T
    parts = nodes, table[: len(nodes)] * weights, *(table[3:] / [[6], [24]])[..., None, None]
    return _Rule(*(torch.tensor(part, device=device) for part in parts))


@functools.cache
def _places(states: int, pairs: tuple[tuple[int, int], ...], device: torch.device) -> Tensor:
    """The matrix that spreads G's entries over a flattened (states, states)."""
    places = torch.zeros(states, states, len(pairs), dtype=torch.float64)
    for k, (a, b) in enumerate(pairs):
        places[a, b, k] = places[b, a, k] = 1
    return places.flatten(0, 1).to(device)
