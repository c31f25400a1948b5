"""What a model leaves unexplained, row by row."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from sdeid.resources import parallel_map
from sdeid.sde.matrices import diagonal, lower_triangle, outer, product
from sdeid.statespace.discretisation import Discretisation
from sdeid.statespace.filter import OUTLIER
from sdeid.statespace.likelihood import Likelihood
from sdeid.statespace.model import StateSpaceModel
from sdeid.statespace.windows import Windows


class Correlation(NamedTuple):
    size: Tensor
    z: Tensor  # in standard errors, which allow for heavy tails and changing variances


@dataclass(frozen=True)
class Innovations:
    """The last axis runs over the rows of the tracks. Those not counted hold zeros."""

    present: Tensor  # (recorded, n): 1 where a component is counted
    loss: Tensor  # the negative log-likelihood
    whitened: Tensor  # (recorded, n)
    expected: Tensor  # their mean squares under the model: 1, or less under the weights' floors
    score: Tensor  # S⁻¹ v: the log density's slope in the prediction
    earlier_score: Tensor  # its slope in the row before
    origin: Tensor  # (variables, n): where the interval began
    duration: Tensor
    misses: Tensor  # the filter's correction c of the states, and the triangle of c cᵀ − E[c cᵀ]
    variances: Tensor  # (states, n): E[c²], or its bound if the row was censored
    clock: Tensor  # the time of the interval's middle

    @classmethod
    def of(
        cls, likelihood: Likelihood, model: StateSpaceModel, discretisation: Discretisation
    ) -> Innovations:
        structure, tracks = model.sde.structure, likelihood.tracks
        recorded, free = len(tracks.states), structure.unknown
        moments = len(free) * (len(free) + 3) // 2
        sizes = [recorded, 1, *[recorded] * 4, len(structure.variables), 1, moments, len(free)]
        table = tracks.times.new_zeros(sum(sizes), len(tracks.times))
        filter = likelihood.filter(model, discretisation)

        def fill(windows: Windows) -> None:
            for step in filter.steps(windows):
                weight, spread = step.robust_weight, step.innovation_covariance
                score = product(step.whitener.transpose(0, 1), step.whitened * weight)
                move, expected = step.innovation * weight, spread
                if filter.recursive:
                    move = product(step.gain[free], move)
                    expected = product(step.gain[free], step.end.covariance[step.recorded][:, free])
                columns = [
                    step.seen,
                    step.negative_log_likelihood()[None],
                    step.normal_scores,
                    (product(step.whitener, spread) * step.whitener).sum(1),
                    score,
                    product(step.transfer(0)[step.recorded, :recorded].transpose(0, 1), score),
                    step.mean,
                    step.inputs,
                    step.duration[None],
                    move,
                    lower_triangle(outer(move[:, None]) - expected),
                    diagonal(step.end.covariance)[free] if step.censored else diagonal(expected),
                ]
                counted = slice(None) if step.counted.all() else step.counted
                table[:, step.rows[counted]] = torch.cat(columns)[:, counted]

        parallel_map(fill, likelihood.chunks(20 * structure.dimension**2), tracks.times.device)
        present, loss, *rest, duration, misses, variances = table.split(sizes)
        clock = tracks.origin + tracks.times - duration[0] / 2
        return cls(present, loss[0], *rest, duration[0], misses, variances, clock)  # type: ignore[call-arg]

    @property
    def counted(self) -> Tensor:
        return self.duration > 0

    def mean_square(self) -> Tensor:
        return self.whitened.square().sum() / self.present.sum()

    def noisy(self) -> Tensor:
        """Whether each recorded state's innovations are more than rounding error."""
        counts = self.present.sum(1)
        return (self.whitened.square().sum(1) > counts / 20) & (self.expected.sum(1) > counts / 20)

    def autocorrelation(self, lag: int) -> Correlation:
        """Of each whitened component, within unbroken runs of counted rows."""
        runs = (~self.counted).cumsum(0)
        within = runs[lag:] == runs[:-lag]
        clipped = self.whitened.clamp(-OUTLIER, OUTLIER)
        return _correlation(clipped[:, lag:] * within, clipped[:, :-lag] * within)

    def lag_one_correlation(self) -> Correlation:
        """How far each row's error shows again, through the flow, in the next innovation.

        It is the score for measurement noise, which makes it negative. Blur makes it positive.
        """
        both = self.counted[1:] & self.counted[:-1]
        return _correlation(self.earlier_score[:, 1:] * both, self.score[:, :-1] * both)


def _correlation(a: Tensor, b: Tensor) -> Correlation:
    terms = a * b
    total = terms.sum(1)
    size = total / (a.norm(dim=1) * b.norm(dim=1) + 1e-300)
    return Correlation(size, total / (terms.norm(dim=1) + 1e-300))
