"""`sampler=variance`: the starts that most shrink the model's uncertainty."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice

import torch
from torch import Tensor

from sdeid.models.fitted import Slope
from sdeid.optim.levenberg_marquardt import factorise
from sdeid.sampling.base import Sampler
from sdeid.sampling.situation import Situation
from sdeid.sde.integrators import drift_step

STEPS = 4


@dataclass(frozen=True)
class Variance(Sampler):
    """Greedy minimisation of the posterior variance of f and √G, each relative to its
    size, and summed over the domain.

    A start is taken to measure the mean of f and of G along the model's path from it, each with its
    sampling error. Costs O(candidates × parameters + parameters²) a start and measured value.
    """

    needs_posterior = True

    def next(self, situation: Situation) -> Tensor:
        model, design, points = situation.model, situation.design, situation.points
        assert model.posterior is not None
        one = points.new_ones(1)
        deviations = situation.deviations
        scales = situation.relative_errors(deviations) / (deviations + 1e-300)
        wanted = [
            Slope(columns, values * scale[:, None])
            for (columns, values), scale in zip(
                model.sensitivities(points[..., None], one), scales, strict=True
            )
        ]

        path, h = [points], design.times[-1] / STEPS
        for _ in range(STEPS):
            path.append(drift_step(model, path[-1], h).clamp(*model.box[..., None]))
        measured = model.sensitivities(
            torch.stack(path, dim=2), one.expand(STEPS + 1) / (STEPS + 1)
        )
        usual = situation.units[1, model.structure.unknown].square() / len(situation.variances)
        g = situation.variances.maximum(1e-3 * usual)
        errors = torch.cat([g / design.times[-1], 2 * g**2])[: len(measured)] / design.paths
        picks = most_telling(model.posterior, wanted, measured, errors + 1e-300, situation.taken)
        return situation.candidates[:, list(islice(picks, self.next_count(situation)))]


def most_telling(
    covariance: Tensor, wanted: list[Slope], measured: list[Slope], errors: Tensor, taken: Tensor
) -> Iterator[int]:
    """The candidates in turn that most lower tr(AΣ), where A = Σ wwᵀ over the `wanted` rows.

    A measurement jᵀθ of variance s, from `errors`, lowers it by jᵀΣAΣj / (jᵀΣj + s). A pick turns Σ
    into Σ − VVᵀ, so the numerators and denominators need only a correction of V's rank.
    """
    grams = [(columns, values.T @ values) for columns, values in wanted]

    def weighed(matrix: Tensor) -> Tensor:
        """A times a matrix."""
        product = torch.zeros_like(matrix)
        for columns, gram in grams:
            product.index_add_(0, columns, gram @ matrix[columns])
        return product

    benefits = torch.stack(
        [
            ((values @ (covariance[columns] @ weighed(covariance[:, columns]))) * values).sum(1)
            for columns, values in measured
        ]
    )
    variances, taken = torch.stack([j.variance(covariance) for j in measured]), taken.clone()
    while True:
        gains = (benefits / (variances.clamp_min(0) + errors)).sum(0)
        yield (pick := int(gains.masked_fill(taken, -torch.inf).argmax()))
        taken[pick] = True
        chosen = [Slope(columns, values[pick]) for columns, values in measured]
        linked = torch.stack([j.times(covariance) for j in chosen])
        spread = torch.stack([j.times(linked.T) for j in chosen]) + errors[:, pick].diag()
        v = torch.linalg.solve_triangular(factorise(spread), linked, upper=False).T
        av = weighed(v)
        shares = torch.stack([j.times(v) for j in measured])
        change = v @ (v.T @ av) - 2 * covariance @ av
        benefits += (shares * torch.stack([j.times(change) for j in measured])).sum(2)
        variances -= shares.square().sum(2)
        covariance = covariance.addmm(v, v.T, alpha=-1)
