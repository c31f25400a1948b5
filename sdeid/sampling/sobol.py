"""`sampler=sobol`."""

from dataclasses import dataclass

import torch
from torch import Tensor

from sdeid.sampling.base import FixedSampler
from sdeid.sampling.situation import sobol_points


@dataclass(frozen=True)
class Sobol(FixedSampler):
    """A scrambled Sobol sequence: evenly spread at every length, in any dimension."""

    def points(self, variables: int, budget: int, generator: torch.Generator) -> Tensor:
        return sobol_points(variables, budget, generator)
