"""What one chunk of windows adds to the likelihood's score and information."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from sdeid.learners.transition.filtering import Filter, Step
from sdeid.learners.transition.sensitivity import Pair, Sensitivity
from sdeid.learners.transition.windows import Windows, scattered
from sdeid.sde.matrices import congruence, lower_triangle, product


class Sums(NamedTuple):
    """The mean's equations and the covariance's are kept apart, as (2, ...)."""

    gradient: Tensor
    curvature: Tensor
    scatter: Tensor  # Σ score scoreᵀ
    squares: Tensor  # of each equation's whitened residual
    sizes: Tensor  # (2, recorded): Σ 1 and Σ |v|
    surprise: Tensor
    probes: list[Tensor]  # of the kept intervals: their first points, with their durations below


@dataclass(frozen=True)
class Summer:
    filter: Filter
    probed: float  # the share of the intervals whose beginnings are kept
    informative: bool = True  # whether the curvature is wanted; a filter's gradient needs it too
    weights: Tensor | None = None  # of the two kinds of equation, if the scatter is wanted

    def __call__(self, windows: Windows) -> Sums:
        estimate, recorded = self.filter.estimate, len(self.filter.tracks.states)
        theta = estimate.theta()
        size, wanted = len(theta), len(theta) * self.informative
        shapes = (2, size), (2, wanted, wanted), (wanted, wanted), (recorded * (recorded + 3) // 2,)
        sums = Sums._make([*map(theta.new_zeros, (*shapes, (2, recorded), ())), []])
        sensitivity = Sensitivity(estimate, self.filter.prior is not None)
        beside = self._with_shorter_exposure(windows)
        # A variance's residual varies twice as much as a covariance's.
        halves = lower_triangle(1 - torch.eye(recorded).to(theta) / 2).sqrt()[:, None]
        for step in self.filter.steps(windows):
            whitened = step.whitened * step.trust
            expected = product(step.whitener, product(step.whitener, step.spread).transpose(0, 1))
            residuals = whitened, lower_triangle(whitened[:, None] * whitened - expected) * halves
            if self.informative:
                by_mean, by_covariance = sensitivity.of(step)
                if estimate.instrument.longest:
                    more = self._by_exposure(step, next(beside))
                    by_mean, by_covariance = map(_appended, (by_mean, by_covariance), more)
                self._add(sums, residuals, (by_mean, by_covariance.mul_(halves[:, None])))
            elif not self.filter.prior:
                sums.gradient.sub_(sensitivity.pulled(step, (whitened, residuals[1] * halves)))
            present = step.seen * step.counted
            sums.squares.add_(torch.cat(residuals).square_().sum(1))
            sums.sizes.add_(
                torch.stack([present, present * step.trust * step.innovation.abs()]).sum(2)
            )
            sums.surprise.add_(step.surprise().sum())
            chosen = (step.counted & scattered(step.rows, self.probed)).nonzero()[:, 0]
            sums.probes.append(
                torch.cat([v[:, chosen] for v in (step.mean, step.inputs, step.duration[None])])
            )
        return sums

    def _add(self, sums: Sums, residuals: Pair, responses: Pair) -> None:
        drift = sum(len(f.theta) for f in self.filter.estimate.model.drift_functions)
        scores = sums.scatter.new_zeros(
            len(sums.scatter) * (self.weights is not None), residuals[0].shape[1]
        )
        for kind, (residual, response) in enumerate(zip(residuals, responses, strict=True)):
            span = slice(kind * drift, kind * drift + response.shape[1])
            for values, rows in zip(residual, response, strict=True):
                sums.gradient[kind, span].addmv_(rows, values, alpha=-1)
                sums.curvature[kind, span, span].addmm_(rows, rows.T)
                if self.weights is not None:
                    scores[span].addcmul_(rows, self.weights[kind] * values)
        if self.weights is not None:
            sums.scatter.addmm_(scores, scores.T)

    def _with_shorter_exposure(self, windows: Windows) -> Iterator[Step]:
        estimate = self.filter.estimate
        instrument = replace(
            estimate.instrument, exposure=estimate.instrument.exposure - self._change
        )
        return replace(self.filter, estimate=replace(estimate, instrument=instrument)).steps(
            windows
        )

    def _by_exposure(self, step: Step, shorter: Step) -> Pair:
        """The responses to the exposure, by a finite difference."""
        mean = product(step.whitener, shorter.innovation - step.innovation)
        spread = product(congruence(step.whitener), lower_triangle(step.spread - shorter.spread))
        return mean / self._change, spread / self._change

    @property
    def _change(self) -> float:
        return 1e-3 * self.filter.estimate.instrument.longest


def _appended(responses: Tensor, one: Tensor) -> Tensor:
    return torch.cat([responses, one[:, None]], dim=1)
