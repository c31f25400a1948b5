"""What every sampler provides."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import torch
from torch import Tensor

from sdeid.errors import SdeidError, require_count, require_positive, unknown
from sdeid.sampling.situation import Situation, sobol_points


@dataclass(frozen=True, kw_only=True)
class Sampler(ABC):
    """Samplers work in the unit cube, with one start a column."""

    budget: int | None = None  # starting points in all
    initial: int | None = None  # before the first fit
    batch: int | None = None  # in each later round; by default a fifth of those so far
    threshold: float | None = None  # stop early once the RMS residual is below this
    residual: str = "data"
    withheld: float = 0.0  # the share of the true residuals that are unknown

    needs_posterior = False

    def __post_init__(self) -> None:
        for name, least in (("budget", 2), ("initial", 2), ("batch", 1)):
            if getattr(self, name) is not None:
                require_count(f"sampler.{name}", getattr(self, name), least)
        if self.threshold is not None:
            require_positive("sampler.threshold", self.threshold)
        if self.residual not in ("data", "truth"):
            raise unknown("sampler.residual", self.residual, ("data", "truth"))
        if not 0 <= self.withheld <= 0.99 or (self.withheld and self.residual != "truth"):
            raise SdeidError("Set sampler.withheld from 0 to 0.99, with sampler.residual=truth.")

    def first_count(self, variables: int, budget: int) -> int:
        return min(budget, self.initial or max(8, 4 * variables))

    def first(self, variables: int, budget: int, generator: torch.Generator) -> Tensor:
        """The starts to observe before any fit."""
        return sobol_points(variables, self.first_count(variables, budget), generator)

    def next_count(self, situation: Situation) -> int:
        return min(situation.room, self.batch or max(2, situation.starts.shape[1] // 5))

    @abstractmethod
    def next(self, situation: Situation) -> Tensor:
        """At least one more start, and at most `situation.room`."""


@dataclass(frozen=True, kw_only=True)
class FixedSampler(Sampler):
    """A sampler that ignores the fit. It takes one round unless `initial` or `threshold` is set."""

    @abstractmethod
    def points(self, variables: int, budget: int, generator: torch.Generator) -> Tensor:
        """All its starts, in the order in which to observe them."""

    def first_count(self, variables: int, budget: int) -> int:
        return super().first_count(variables, budget) if self.initial or self.threshold else budget

    def first(self, variables: int, budget: int, generator: torch.Generator) -> Tensor:
        return self.points(variables, budget, generator)[:, : self.first_count(variables, budget)]

    def next(self, situation: Situation) -> Tensor:
        variables, taken = situation.starts.shape
        again = torch.Generator().manual_seed(situation.generator.initial_seed())
        points = self.points(variables, taken + situation.room, again)
        return points[:, taken : taken + self.next_count(situation)]
