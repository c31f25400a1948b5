"""`sampler=rar`: residual-based adaptive refinement."""

from dataclasses import dataclass

from torch import Tensor

from sdeid.sampling.base import Sampler
from sdeid.sampling.situation import Situation


@dataclass(frozen=True)
class RAR(Sampler):
    """The free candidates with the largest residuals. They tend to crowd around a single peak."""

    def next(self, situation: Situation) -> Tensor:
        scores = situation.residual.masked_fill(situation.taken, -1)
        return situation.candidates[:, scores.topk(self.next_count(situation)).indices]
