"""A smooth series plus steps, for a drift that is discontinuous, as dry friction is."""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import torch
from torch import Tensor

from sdeid.models import chebyshev
from sdeid.models.function import Function, Orders
from sdeid.models.smooth import Series


class Step(NamedTuple):
    variable: int
    place: float


@dataclass(frozen=True, eq=False)
class Stepped(Function):
    """series(x) + Σₖ (aₖ + bₖ·x) sign(xⱼₖ − cₖ). The heights are linear parameters, each with a
    prior of its own; the places cₖ are not. It stands for a field, and has no derivatives."""

    exponents: chebyshev.Exponents
    max_terms: int
    steps: tuple[tuple[int, float], ...]

    linear = True

    @classmethod
    def of(cls, series: Series, steps: tuple[tuple[int, float], ...]) -> Stepped:
        """With steps of no height yet."""
        zeros = series.theta.new_zeros(len(steps) * (1 + series.box.shape[1]))
        theta, settings = (torch.cat([own, zeros]) for own in (series.theta, series.settings))
        numbers = series.box, series.scale, theta, settings
        return cls(series.states, *numbers, series.exponents, series.max_terms, steps)

    @functools.cached_property
    def series(self) -> Series:
        own = slice(-self._heights)
        numbers = self.box, self.scale, self.theta[own], self.settings[own]
        return Series(self.states, *numbers, self.exponents, self.max_terms)

    @property
    def full(self) -> bool:
        return self.series.full

    def heights(self, points: Tensor) -> Tensor:
        """Half of each step's size at the points, (steps, ...)."""
        factors = self.theta[-self._heights :].view(len(self.steps), -1)
        return (factors @ self._affine(points)).view(-1, *points.shape[1:])

    def derivatives(self, points: Tensor, orders: Orders) -> Tensor:
        steps = (self.heights(points) * self._signs(points)).sum(0)
        return self.series.derivatives(points, orders) + steps

    def pullback(self, points: Tensor, orders: Orders, cotangent: Tensor) -> Tensor:
        affine = self._affine(points).view(-1, *points.shape[1:])
        terms = (self._signs(points)[:, None] * affine).flatten(0, 1).permute(1, 2, 0)
        smooth = self.series.pullback(points, orders, cotangent)
        return torch.cat([smooth, cotangent[:, :, 0] @ terms], dim=2)

    def hyperprior_features(self) -> tuple[Tensor, Tensor]:
        features, floor = self.series.hyperprior_features()
        own = torch.eye(self._heights).to(features)
        free = floor.new_full((self._heights,), -math.inf)
        return torch.block_diag(features, own), torch.cat([floor, free])

    def enlarged(self, determined: Tensor) -> Self:
        return self._with_series(self.series.enlarged(determined[: -self._heights]))

    def trimmed(self, determined: Tensor) -> Self:
        return self._with_series(self.series.trimmed(determined[: -self._heights]))

    def widened(self) -> Self:
        return self._with_series(self.series.widened())

    @property
    def _heights(self) -> int:
        return len(self.steps) * (1 + self.box.shape[1])

    def _affine(self, points: Tensor) -> Tensor:
        unit = self.normalise(points)
        return torch.cat([torch.ones_like(unit[:1]), unit]) * self.scale

    def _signs(self, points: Tensor) -> Tensor:
        return torch.stack([(points[j] - place).sign() for j, place in self.steps])

    def _with_series(self, series: Series) -> Self:
        if series is self.series:
            return self
        theta = torch.cat([series.theta, self.theta[-self._heights :]])
        settings = torch.cat([series.settings, self.settings[-self._heights :]])
        return replace(self, theta=theta, settings=settings, exponents=series.exponents)
