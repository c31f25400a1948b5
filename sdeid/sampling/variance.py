"""`sampler=variance`: the starts that most shrink the model's uncertainty."""

from dataclasses import dataclass

import torch
from torch import Tensor

from sdeid.sampling.base import Sampler
from sdeid.sampling.situation import Situation
from sdeid.sde.integrators import rk4

STEPS = 4


@dataclass(frozen=True)
class Variance(Sampler):
    """Greedy minimisation of the posterior variance of f and √G, summed over the domain.

    A start is taken to measure the mean of f and of G along the model's path from it, each with its
    sampling error. A measurement jᵀθ of variance s lowers the sum tr(AΣ) by jᵀΣAΣj / (jᵀΣj + s).
    Costs O(candidates × parameters²) a round, and O(candidates × parameters) a start.
    """

    needs_posterior = True

    def next(self, situation: Situation) -> Tensor:
        model, design, points = situation.model, situation.design, situation.points
        assert model.posterior is not None
        d, one = model.structure.dimension, points.new_ones(1)
        here = model.sensitivities(points[..., None], one)
        deviations = situation.deviations
        here = here * (situation.amplitude_errors(deviations) / (deviations + 1e-300)).T[..., None]
        metric = here.flatten(0, 1).T @ here.flatten(0, 1)

        path, h = [points], design.times[-1] / STEPS
        for _ in range(STEPS):
            x = rk4(
                lambda x, h, dw, ito: model.increment(x, points[d:], h, dw, True),
                path[-1][:d],
                h,
                points[:0],
            )
            path.append(torch.cat([x, points[d:]]).clamp(*model.box[..., None]))
        measured = model.sensitivities(
            torch.stack(path, dim=2), one.expand(STEPS + 1) / (STEPS + 1)
        )
        g = situation.variances.clamp_min(1e-3 * situation.variances.mean())
        errors = torch.cat([g / design.times[-1], 2 * g**2])[: measured.shape[1]].T / design.paths

        linked = measured @ model.posterior  # Σj for each candidate and row
        weighed = linked @ metric
        taken, picks = situation.taken.clone(), []
        for _ in range(self.next_count(situation)):
            gains = (
                (linked * weighed).sum(2) / ((linked * measured).sum(2) + errors + 1e-300)
            ).sum(1)
            pick = int(gains.masked_fill(taken, -torch.inf).argmax())
            taken[pick] = True
            picks.append(pick)
            for row, error in enumerate(errors[pick]):
                share = linked @ measured[pick, row]
                share = share / (share[pick, row] + error + 1e-300)
                weighed.addcmul_(share[..., None], weighed[pick, row].clone(), value=-1)
                linked.addcmul_(share[..., None], linked[pick, row].clone(), value=-1)
        return situation.candidates[:, picks]
