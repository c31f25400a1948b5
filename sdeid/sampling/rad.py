"""`sampler=rad`: residual-based adaptive distribution."""

from dataclasses import dataclass

from torch import Tensor

from sdeid.sampling.base import Sampler
from sdeid.sampling.situation import Situation


@dataclass(frozen=True)
class RAD(Sampler):
    """Free candidates drawn in proportion to residual / mean + 1."""

    def next(self, situation: Situation) -> Tensor:
        residual = situation.residual
        odds = (residual / residual.mean().clamp_min(1e-300) + 1).masked_fill(situation.taken, 0)
        picks = odds.multinomial(self.next_count(situation), generator=situation.generator)
        return situation.candidates[:, picks]
