"""`sampler=chebyshev`."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from sdeid.sampling.sobol import Sobol


@dataclass(frozen=True)
class Chebyshev(Sobol):
    """A Sobol sequence with the arcsine density, which crowds the domain's faces.

    That is the limit of the optimal design for polynomial regression as the degree grows. It suits
    few starts, with which a model's largest errors lie at the faces.
    """

    def points(self, variables: int, budget: int, generator: torch.Generator) -> Tensor:
        return torch.sin(math.pi / 2 * super().points(variables, budget, generator)).square()
