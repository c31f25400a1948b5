"""The one loop that alternates sampling and fitting, for every sampler and learner."""

import itertools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from sdeid.data.design import Design
from sdeid.data.observe import Data, joined
from sdeid.learners.equations import Progress
from sdeid.models.fitted import FittedSDE
from sdeid.sampling.base import Sampler
from sdeid.sampling.situation import Situation, candidate_set
from sdeid.sde.base import SDE
from sdeid.sde.boxes import free_variables, place


class Position(NamedTuple):
    """All that the loop needs to go on after a round."""

    picks: tuple[Tensor, ...]  # each round's starts in the unit cube, and then the next round's
    generator: Tensor  # its state
    model: FittedSDE


class Round(NamedTuple):
    number: int
    added: Tensor  # this round's starts, (variables, n)
    data: Data  # all so far
    situation: Situation
    last: bool
    position: Position

    @property
    def starts(self) -> int:
        """How many have been observed so far."""
        return self.situation.starts.shape[1]


def sample_and_fit(
    sampler: Sampler,
    box: Tensor,
    design: Design,
    observe: Callable[[Tensor, int], Data],
    fit: Callable[[Data, FittedSDE | None, bool], Progress],
    seed: int,
    truth: SDE | None = None,
    resume: Position | None = None,
) -> Iterator[Round]:
    """Observe only the starts picked, refit from the last model, and yield each round.

    `observe` takes the starts and the round's number. `fit` takes all the data, the last model,
    and whether the budget is spent. The loop ends at the budget, or at the sampler's threshold.
    To resume, it observes the earlier rounds again, so `observe` must repeat its results.
    """
    generator, variables = torch.Generator().manual_seed(seed), free_variables(box)
    picks: tuple[Tensor, ...] = (sampler.first(variables, design.starts, generator),)
    candidates = candidate_set(variables, design.starts, generator)
    known = None
    if sampler.withheld:
        ranks = torch.randperm(candidates.shape[1], generator=generator)
        known = ranks >= sampler.withheld * len(ranks)

    data, model = None, None
    if resume:
        picks, model = resume.picks, resume.model
        generator.set_state(resume.generator)
    for number in itertools.count(1):
        points = place(box, picks[number - 1])
        more = observe(points, number)
        data = more if data is None else joined(data, more)
        if number < len(picks):  # fitted before the resumption
            continue
        starts = torch.cat(picks, dim=1)
        progress = fit(data, model, starts.shape[1] >= design.starts)
        situation = Situation(box, design, starts, candidates, progress, generator, truth, known)
        enough = sampler.threshold and situation.residual.square().mean().sqrt() < sampler.threshold
        added = starts[:, :0] if enough or situation.room <= 0 else sampler.next(situation)
        picks, model, last = (*picks, added), progress.model, not added.numel()
        position = Position(picks, generator.get_state(), model)
        yield Round(number, points, data, situation, last, position)
        if last:
            return
