"""What a model leaves unexplained, row by row."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor
from torch.special import ndtr, ndtri

from sdeid.data.tracks import Tracks
from sdeid.resources import parallel_map
from sdeid.sde.matrices import diagonal, lower_triangle, outer, product
from sdeid.statespace.discretisation import Discretisation
from sdeid.statespace.filter import Filter
from sdeid.statespace.likelihood import Likelihood
from sdeid.statespace.mixture import MixedStep
from sdeid.statespace.model import StateSpaceModel
from sdeid.statespace.step import OUTLIER, Step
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
    tracks: Tracks

    @classmethod
    def of(
        cls, likelihood: Likelihood, model: StateSpaceModel, discretisation: Discretisation
    ) -> Innovations:
        structure, tracks = model.sde.structure, likelihood.tracks
        given, conditional = likelihood.conditioned(model)
        if given is not likelihood:
            found, names = (
                cls.of(given, conditional, discretisation),
                conditional.sde.structure.variables,
            )
            own = [names.index(name) for name in structure.variables]
            return replace(found, origin=found.origin[own], tracks=tracks)
        recorded, free = len(tracks.states), structure.unknown
        moments = len(free) * (len(free) + 3) // 2
        sizes = [recorded, 1, *[recorded] * 4, len(structure.variables), 1, moments, len(free)]
        table = tracks.times.new_zeros(sum(sizes), len(tracks.times))
        filter = likelihood.filter(model, discretisation)
        mixture = likelihood.mixture(model, discretisation) if model.mixing_parts else None
        predicted = mixture.posterior.predicted if mixture else table

        def rows(windows: Windows) -> Iterator[tuple[Step, list[Tensor]]]:
            for step in () if mixture else filter.steps(windows):
                yield step, _columns(step, filter)
            for mixed in mixture.filter.steps(windows) if mixture else ():
                columns = _columns(mixed.components, filter)
                yield mixed.regimes[0], _pooled(columns, mixed, predicted[:, mixed.leg.rows])

        def fill(windows: Windows) -> None:
            for step, columns in rows(windows):
                counted = slice(None) if step.counted.all() else step.counted
                table[:, step.rows[counted]] = torch.cat(columns)[:, counted]

        values = 20 * structure.dimension**2 * (len(predicted) if mixture else 1)
        parallel_map(fill, likelihood.chunks(values), tracks.times.device)
        present, loss, *rest, duration, misses, variances = table.split(sizes)
        clock = tracks.origin + tracks.times - duration[0] / 2
        return cls(present, loss[0], *rest, duration[0], misses, variances, clock, tracks)  # type: ignore[call-arg]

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


def _columns(step: Step, filter: Filter) -> list[Tensor]:
    """The fields of `Innovations` for one step, with the misses in f apart from those in G."""
    free, recorded = filter.model.sde.structure.unknown, len(step.seen)
    weight, spread = step.robust_weight, step.innovation_covariance
    score = product(step.whitener.transpose(0, 1), step.whitened * weight)
    move, expected = step.innovation * weight, spread
    if filter.recursive:
        move = product(step.gain[free], move)
        expected = product(step.gain[free], step.end.covariance[step.recorded][:, free])
    return [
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


def _pooled(columns: list[Tensor], step: MixedStep, predicted: Tensor) -> list[Tensor]:
    """The same for a mixture, from its components' and the courses' probabilities before the row.

    The whitened values are normal scores of the mixture's distribution function, state by state
    (Rosenblatt 1952). In the misses a component counts by its precision, as it does in the score.
    """
    seen, loss, normal, expected, score, earlier, *place, move, square, variances = (
        values.unflatten(-1, (-1, step.shape[2])) for values in columns
    )
    log_prior = (predicted.clamp_min(1e-300).log()[:, None] + step.events.log_chances).flatten(0, 1)
    prior, posterior = log_prior.softmax(0), (log_prior - loss[0]).softmax(0)
    roots = diagonal(step.components.whitener).view_as(seen)
    logs, scores, weights = roots.where(roots > 0, 1).log(), [], log_prior
    for values, log_root in zip(normal, logs, strict=True):
        below, above = ((weights.softmax(0) * ndtr(v)).sum(0) for v in (values, -values))
        scores.append(ndtri(below.minimum(above).clamp_min(1e-300)) * (above - below).sign())
        weights = weights + log_root - values.square() / 2
    precision = (2 * logs.mean(0)).softmax(0)
    precision = precision / (prior * precision).sum(0)
    return [
        seen[:, 0],
        -(log_prior - loss).logsumexp(1),
        torch.stack(scores),
        (prior * expected).sum(1),
        (posterior * score).sum(1),
        (posterior * earlier).sum(1),
        *(values[:, 0] for values in place),
        (posterior * precision * move).sum(1),
        (posterior * precision.square() * square).sum(1) / (prior * precision.square()).sum(0),
        (prior * precision * variances).sum(1),
    ]


def _correlation(a: Tensor, b: Tensor) -> Correlation:
    terms = a * b
    total = terms.sum(1)
    size = total / (a.norm(dim=1) * b.norm(dim=1) + 1e-300)
    return Correlation(size, total / (terms.norm(dim=1) + 1e-300))
