"""`sampler=rmas`: residual-based multi-peak adaptive sampling, doi:10.1063/5.0209779."""

import itertools
from dataclasses import dataclass

import torch
from torch import Tensor

from sdeid.sampling.base import Sampler
from sdeid.sampling.situation import Situation
from sdeid.sampling.surface import Surface


@dataclass(frozen=True)
class RMAS(Sampler):
    """Algorithm 1: one start at each peak of a polynomial fitted to the residuals.

    A peak that is already taken gives way to its free neighbour with the largest residual
    (Section IV C). The neighbourhood is the candidates' own spacing, so nothing is left to tune.
    Costs O(candidates × variables) evaluations of the polynomial a round.
    """

    def next(self, situation: Situation) -> Tensor:
        candidates, taken = situation.candidates, situation.taken.clone()
        heights, found = situation.surface(candidates), peaks(situation.surface, candidates)
        # Past a few hundred starts the peaks are visited again, or rounds would grow without bound.
        count = self.batch or max(len(found), situation.starts.shape[1] // 20)
        picks = []
        for peak in itertools.islice(itertools.cycle(found), min(count, situation.room)):
            if taken[peak]:
                distances = (candidates - candidates[:, peak, None]).norm(dim=0)
                count = min(2 * len(candidates), int((~taken).sum()))
                near = distances.masked_fill(taken, torch.inf).topk(count, largest=False).indices
                peak = int(near[heights[near].argmax()])
            taken[peak] = True
            picks.append(peak)
        return candidates[:, picks]


def peaks(surface: Surface, candidates: Tensor) -> list[int]:
    """The m-order saddle points of the largest m that has any, highest first (Definition 1).

    Such a point is a maximum along m of the axes; the end of an axis counts. Of several that lie
    within a step of each other, only the highest is kept.
    """
    variables, count = candidates.shape
    step = 1 / max(2, count ** (1 / variables) - 1)
    heights = surface(candidates)
    shifts = step * torch.eye(variables).to(candidates)[..., None]
    ahead, behind = (surface((candidates[:, None] + s * shifts).clamp(0, 1)) for s in (1, -1))
    order = (torch.maximum(ahead, behind) <= heights + 1e-12 * heights.abs().max()).sum(0)
    left = (order == order.max()).nonzero()[:, 0]
    left, found = left[heights[left].argsort(descending=True)], []
    while len(left):
        found.append(int(left[0]))
        left = left[(candidates[:, left] - candidates[:, left[:1]]).abs().amax(0) > 1.5 * step]
    return found
