"""What takes the place of `sampler=uniform` under `design.graded`."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from sdeid.sampling.uniform import Uniform

POOL = 8  # candidates for each start


@dataclass(frozen=True, kw_only=True)
class Graded(Uniform):
    """Independent starts, with Chebyshev's density divided by the horizon.

    The division gives each region about the same observed time. Paths leave a stiff domain's edges
    before they are first seen, so a model must extrapolate there unless starts crowd the edges.
    """

    horizons: Callable[[Tensor], Tensor]  # at points of the unit cube

    def points(self, variables: int, budget: int, generator: torch.Generator) -> Tensor:
        pool = (1 - (math.pi * super().points(variables, POOL * budget, generator)).cos()) / 2
        return pool[:, (1 / self.horizons(pool)).multinomial(budget, generator=generator)]
