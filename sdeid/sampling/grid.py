"""`sampler=grid`: the few-shot paper's AGT."""

from dataclasses import dataclass

import torch
from torch import Tensor

from sdeid.errors import SdeidError
from sdeid.sampling.base import FixedSampler
from sdeid.sde.boxes import grid, unit_box


@dataclass(frozen=True)
class Grid(FixedSampler):
    """The largest even grid within the budget, edges included, in random order."""

    def points(self, variables: int, budget: int, generator: torch.Generator) -> Tensor:
        side = int(budget ** (1 / variables) + 1e-9)
        if side < 2:
            raise SdeidError(
                f"A grid in {variables} variables needs at least {2**variables:,} starts. "
                "Raise sampler.budget, or use sampler=sobol."
            )
        points = grid(unit_box(variables), side).flatten(1)
        return points[:, torch.randperm(points.shape[1], generator=generator)]
