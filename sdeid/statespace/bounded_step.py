"""One state's transition between walls, which fold it back, and exits, which cut it off."""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from sdeid.sde.rules import named_rule

REACH = 5.0  # deviations, beyond which a normal density counts as nothing
NODES = 16  # they integrate a normal density over that reach to about a millionth
WIDEST = 0.9  # a deviation, in widths of the range, beyond which the state has forgotten its start
MOST_GROWTH = 0.15  # of g over one deviation; with more, g would change its sign within reach
MOST_EXCESS = 10.0  # of log-likelihood, so that an outlier behind a boundary stays an outlier
DIFFERENCE = 1e-3

_rule = functools.cache(named_rule)


class Boundary(NamedTuple):
    state: int
    position: float
    side: int  # 1 if the state stays above the position, −1 if below
    reflects: bool  # if not, a track ends there


def limits(boundaries: list[Boundary]) -> tuple[float, float]:
    low = max((b.position for b in boundaries if b.side > 0), default=-math.inf)
    return low, min((b.position for b in boundaries if b.side < 0), default=math.inf)


class Moments(NamedTuple):
    mass: Tensor  # the chance of staying in view
    mean: Tensor
    variance: Tensor
    third: Tensor  # cumulants
    fourth: Tensor


@dataclass(frozen=True)
class BoundedStep:
    """A free step from x ends at y ~ N(m, s²). With all three measured from a wall, and with
    κ = 2 f / G, reflection multiplies that density by

        1 + exp(−2 x y / s²) (1 − κ s M((y + m) / s)),

    where M is Mills's ratio. That is exact for one wall and constant f and G. Two walls add the
    images of the images. Where g has a slope, the formula is applied in Lamperti's coordinate, in
    which g is constant. An exit only cuts the density off, since a row that was recorded is one
    that stayed in view.
    """

    boundaries: list[Boundary]
    start: Tensor  # x
    mean: Tensor  # m
    deviation: Tensor  # s
    growth: Tensor  # g′ / g

    @classmethod
    def within_reach(
        cls,
        boundaries: list[Boundary],
        start: Tensor,
        mean: Tensor,
        variance: Tensor,
        growth: Tensor,
    ) -> BoundedStep:
        """A step that is very long, or that a trial drift carries far out, is shortened."""
        low, high = limits(boundaries)
        share = ((WIDEST * (high - low)) ** 2 / variance).clamp_max(1)
        deviation = (share * variance).sqrt()
        room, most = (REACH - 1) * deviation, MOST_GROWTH / deviation
        mean = start.lerp(mean, share).clamp(low - room, high + room)
        return cls(boundaries, start, mean, deviation, growth.nan_to_num(0).clamp(-most, most))

    @functools.cached_property
    def moments(self) -> Moments:
        points, weights = self._quadrature(self.mean, self.deviation)
        mass = weights.sum(0)
        mean = (weights.div_(mass) * points).sum(0)
        offsets = points - mean
        weights *= offsets
        variance, third, fourth = (weights.mul_(offsets).sum(0) for _ in range(3))
        return Moments(mass, mean, variance, third, fourth - 3 * variance.square())

    def slopes(self) -> tuple[Tensor, Tensor, Tensor]:
        """∂mean / ∂m, ∂mean / ∂s² and ∂variance / ∂s²."""
        shift, here = DIFFERENCE * self.deviation, self.moments
        moved = replace(self, mean=self.mean + shift).moments
        wider = replace(self, deviation=self.deviation + shift).moments
        added = 2 * self.deviation * shift
        of_mean = (moved.mean - here.mean) / shift, (wider.mean - here.mean) / added
        return *of_mean, (wider.variance - here.variance) / added

    def excess(self, innovation: Tensor, noise: Tensor) -> Tensor:
        """What a row's −log density exceeds that of a normal row with the same two moments by.
        `noise` is the variance of its measurement error."""
        mass, mean, variance, *_ = self.moments
        value, free = mean + innovation, self.deviation.square() + noise
        if noise.any():  # the factor is averaged over where a free state would be, given the row
            share = (noise / free).clamp_min(1e-12)
            posterior = value.lerp(self.mean, share), self.deviation * share.sqrt()
            factor = self._quadrature(*posterior)[1].sum(0)
        else:
            (low, high), slack = limits(self.boundaries), DIFFERENCE * self.deviation
            factor = self._factor(value) * ((value > low - slack) & (value < high + slack))
        exact = _normal_loss(value - self.mean, free) - (factor / mass).log()
        excess = exact - _normal_loss(innovation, variance + noise)
        return excess.nan_to_num(MOST_EXCESS).clamp(-MOST_EXCESS, MOST_EXCESS)

    def _quadrature(self, mean: Tensor, deviation: Tensor) -> tuple[Tensor, Tensor]:
        """Points within the boundaries, and weights for a normal density times the factor."""
        low, high = limits(self.boundaries)
        centre, reach = mean.clamp(low, high), REACH * deviation
        first, last = (centre - reach).clamp_min(low), (centre + reach).clamp_max(high)
        nodes, weights = (mean.new_tensor(values)[:, None] for values in _rule(f"gauss{NODES}"))
        points = first + (last - first) * nodes
        normal = ((points - mean) / deviation).square_().mul_(-0.5).exp_()
        widths = (last - first) / (deviation * math.sqrt(math.tau))
        return points, normal.mul_(weights * widths).mul_(self._factor(points))

    def _factor(self, values: Tensor) -> Tensor:
        """The density, over that of N(m, s²)."""
        end, start = self._scores(values), self._scores(self.start)
        factor = torch.ones_like(end)
        walls = [(self._scores(b.position), b.side) for b in self.boundaries if b.reflects]
        for wall, side in walls:
            x, m, y = (side * (score - wall) for score in (start, 0, end))
            image = (-2 * x * y).clamp_max_(2 * REACH**2).exp_()
            if start.any():
                mills = torch.special.erfcx((y + m) / math.sqrt(2)) * math.sqrt(math.pi / 2)
                image *= 1 - 2 * (m - x) * mills
            factor += image
        if len(walls) == 2 and (walls[0][0] - walls[1][0]).abs().min() < REACH:
            for (wall, _), (other, _) in (walls, walls[::-1]):
                for place in (start + 2 * (wall - other), 4 * wall - 2 * other - start):
                    factor += ((place - start) * (end - (place + start) / 2)).exp()
        if self.growth.any():
            plain = (values - self.mean) / self.deviation
            stretch = (self.growth * self.deviation / self._spread).nan_to_num(1)
            slope = stretch / self._relative_noise(values)
            factor *= ((plain.square() - end.square()) / 2).clamp_max_(REACH**2).exp_() * slope
        return factor.clamp_min_(0)

    def _scores(self, values: Tensor | float) -> Tensor:
        """Lamperti's coordinate, in which the free step ends at N(0, 1). With a linear g the state
        is then lognormal, with the mean m and the deviation s."""
        plain = (values - self.mean) / self.deviation
        if not self.growth.any():
            return plain
        curved = self._relative_noise(values).log() / self._spread + self._spread / 2
        return curved.where(self._spread.abs() > 1e-8, plain)

    def _relative_noise(self, values: Tensor | float) -> Tensor:
        return (1 + self.growth * (values - self.mean)).clamp_min(1e-3)

    @functools.cached_property
    def _spread(self) -> Tensor:
        """The deviation of log g at the end, with the sign of its slope."""
        return (self.growth * self.deviation).square().log1p().sqrt() * self.growth.sign()


def _normal_loss(innovation: Tensor, variance: Tensor) -> Tensor:
    return (variance.log() + innovation.square() / variance) / 2
