"""What an estimate leaves unexplained, row by row."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from sdeid.learners.transition.estimate import Estimate
from sdeid.learners.transition.filtering import WILD
from sdeid.learners.transition.likelihood import Likelihood
from sdeid.learners.transition.resolution import Resolution
from sdeid.learners.transition.windows import Windows
from sdeid.resources import parallel_map
from sdeid.sde.matrices import diagonal, lower_triangle, outer, product


class Correlation(NamedTuple):
    size: Tensor
    z: Tensor  # in standard errors, which allow for heavy tails and changing variances


@dataclass(frozen=True)
class Innovations:
    """The last axis runs over the rows of the tracks. Those not counted hold zeros."""

    present: Tensor  # (recorded, n): 1 where a component is counted
    surprise: Tensor  # as `Step.surprise`
    whitened: Tensor  # (recorded, n)
    expected: Tensor  # their mean squares under the model: 1, or less under the weights' floor
    pull: Tensor  # S⁻¹ v: the log density's slope in the prediction
    pull_back: Tensor  # and in the row before
    origin: Tensor  # (variables, n): where the interval began
    duration: Tensor
    misses: Tensor  # (rates, n): the filter's correction c of the states, and c cᵀ − E[c cᵀ]
    variances: Tensor  # (states, n): E[c²]

    @classmethod
    def of(cls, likelihood: Likelihood, estimate: Estimate, resolution: Resolution) -> Innovations:
        structure, tracks = estimate.model.structure, likelihood.tracks
        recorded, free = len(tracks.states), structure.unknown
        rates = len(free) * (len(free) + 3) // 2
        sizes = [recorded, 1, *[recorded] * 4, len(structure.variables), 1, rates, len(free)]
        table = tracks.times.new_zeros(sum(sizes), len(tracks.times))

        steps = likelihood.filter(estimate, resolution).steps

        def fill(windows: Windows) -> None:
            for step in steps(windows):
                pull = product(step.whitener.transpose(0, 1), step.whitened * step.trust)
                move, expected = step.innovation * step.trust, step.spread
                if likelihood.prior:
                    move = product(step.gain[free], move)
                    expected = product(step.gain[free], step.end.covariance[step.recorded][:, free])
                columns = [
                    step.seen,
                    step.surprise()[None],
                    step.whitened,
                    (product(step.whitener, step.spread) * step.whitener).sum(1),
                    pull,
                    product(step.transfer(0)[step.recorded, :recorded].transpose(0, 1), pull),
                    step.mean,
                    step.inputs,
                    step.duration[None],
                    move,
                    lower_triangle(outer(move[:, None]) - expected),
                    diagonal(expected),
                ]
                counted = slice(None) if step.counted.all() else step.counted
                table[:, step.rows[counted]] = torch.cat(columns)[:, counted]

        parallel_map(
            fill, likelihood.chunks(20 * structure.dimension**2), likelihood.tracks.times.device
        )
        present, surprise, *rest, duration, misses, variances = table.split(sizes)
        return cls(present, surprise[0], *rest, duration[0], misses, variances)  # type: ignore[call-arg]

    @property
    def counted(self) -> Tensor:
        return self.duration > 0

    def mean_square(self) -> Tensor:
        return self.whitened.square().sum() / self.present.sum()

    def autocorrelation(self, lag: int) -> Correlation:
        """Of each whitened component, within unbroken runs of counted rows."""
        runs = (~self.counted).cumsum(0)
        within = runs[lag:] == runs[:-lag]
        tamed = self.whitened.clamp(-WILD, WILD)
        return _correlation(tamed[:, lag:] * within, tamed[:, :-lag] * within)

    def echo(self) -> Correlation:
        """How far each observation's error shows again, through the flow, in the next innovation.

        It is the score for measurement noise, which makes it negative. Blur makes it positive.
        """
        both = self.counted[1:] & self.counted[:-1]
        return _correlation(self.pull_back[:, 1:] * both, self.pull[:, :-1] * both)

    def gain_over(self, other: Innovations) -> float:
        """In log-likelihood, over the rows that both count."""
        return float(((other.surprise - self.surprise) * (self.counted & other.counted)).sum())


def _correlation(a: Tensor, b: Tensor) -> Correlation:
    terms = a * b
    total = terms.sum(1)
    return Correlation(
        total / (a.norm(dim=1) * b.norm(dim=1) + 1e-300), total / (terms.norm(dim=1) + 1e-300)
    )
