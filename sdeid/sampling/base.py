"""What every sampler provides."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import torch
from torch import Tensor

from sdeid.errors import require_count


@dataclass(frozen=True, kw_only=True)
class Sampler(ABC):
    budget: int | None = None  # starting points in all

    def __post_init__(self) -> None:
        if self.budget is not None:
            require_count("sampler.budget", self.budget, least=2)

    @abstractmethod
    def first(self, variables: int, budget: int, generator: torch.Generator) -> Tensor:
        """The starts to observe before any fit, as points of the unit cube: (variables, n)."""
