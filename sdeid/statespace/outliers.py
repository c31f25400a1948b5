"""Measurement errors with heavy tails."""

import math
from dataclasses import dataclass, replace
from typing import Self

from sdeid.sde.parts import Bounds
from sdeid.statespace.observation import Observation

MOST_SHARE = 0.5


@dataclass(frozen=True)
class Outliers(Observation):
    """A share of the rows has a further normal error. Unlike a jump, it leaves the state alone."""

    share: float
    variances: tuple[float, ...]

    name = "outliers"

    @property
    def parameters(self) -> list[float]:
        return [self.share, *self.variances]

    @property
    def bounds(self) -> Bounds:
        return [(self.share / 10, MOST_SHARE), *((v / 10, math.inf) for v in self.variances)]

    def with_parameters(self, values: list[float]) -> Self:
        return replace(self, share=values[0], variances=tuple(values[1:]))
