"""`sampler=uniform`."""

from dataclasses import dataclass

import torch
from torch import Tensor

from sdeid.sampling.base import FixedSampler


@dataclass(frozen=True)
class Uniform(FixedSampler):
    """Independent uniform starts: the quadrature paper's, and the baseline for every sampler."""

    def points(self, variables: int, budget: int, generator: torch.Generator) -> Tensor:
        return torch.rand(budget, variables, generator=generator, dtype=torch.float64).T
