"""A model set against all the data: its misfit, and the cheap regressions that hold around it."""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass

import torch
from torch import Tensor

from sdeid.learners.equations import Equations, Mismatch, Progress
from sdeid.learners.regression import Regression
from sdeid.models.fitted import FittedSDE, symmetric

# A rule's error is the same at neighbouring starts, so averaging does not shrink it.
COHERENCE = 20


@dataclass(frozen=True)
class Checked:
    """The regressions use defect correction: their targets are the cheap rule's values plus the
    exact residuals. At a fixed point, the equations solved are therefore the exact ones."""

    equations: Equations
    model: FittedSDE
    freedom: float
    mismatch: Mismatch

    @functools.cached_property
    def regression(self) -> Regression:
        return self._around(self.equations.points, self.mismatch.spread)

    @functools.cached_property
    def coarse(self) -> Regression:
        """A cheaper one, in which each cloud is a single point."""
        return self._around(self.equations.points.mean(-1, keepdim=True), self.mismatch.spread)

    @functools.cached_property
    def rough(self) -> Regression:
        """The coarse one with all directions weighing about alike, for long searches. That opens
        the narrow valleys which a noise-free direction makes in the loss."""
        variances = self.mismatch.spread.diagonal()
        usual = variances.mean(0) + self._even_spread / 2
        size = (variances / usual).mean(1, keepdim=True)
        spread = torch.diag_embed((size + 0.1) * usual).permute(1, 2, 0)
        return self._around(self.equations.points.mean(-1, keepdim=True), spread)

    @functools.cached_property
    def _even_spread(self) -> Tensor:
        """Each state's variance if the noise were shared out evenly, in units of the box."""
        usual = self.mismatch.spread.diagonal().mean(0)
        width = (self.model.box[1] - self.model.box[0])[self.model.structure.unknown].to(usual)
        return width**2 * ((usual / width**2).mean() + 1e-30)

    def expected(self, regression: Regression) -> list[float]:
        """The χ² that sampling noise alone would give, for each set of equations."""
        if self.mismatch.scatter is None:
            inverses = self._precisions(self.mismatch.spread)
            pairs = zip(regression.precisions, inverses, strict=True)
            return [
                float(torch.linalg.solve(b, a).diagonal(dim1=1, dim2=2).sum()) for a, b in pairs
            ]
        return [max(noise, 1e-12) for noise in regression.chi_squared(self.mismatch.scatter)]

    def misfits(self, regression: Regression) -> list[float]:
        misses = regression.chi_squared(self.mismatch.residuals)
        return [a / b for a, b in zip(misses, self.expected(regression), strict=True)]

    @functools.cached_property
    def misfit(self) -> float:
        return max(self.misfits(self.regression))

    def beats(self, other: Checked) -> bool:
        """Akaike's criterion, with each fit weighed by the other's weights and by its own."""

        def criterion(fit: Checked, judge: Regression) -> float:
            terms = zip(judge.counts, judge.chi_squared(fit.mismatch.residuals), strict=True)
            return sum(count * math.log(miss + 1e-300) for count, miss in terms) + 2 * fit.freedom

        judges = (self.regression, other.regression)
        return sum(criterion(self, judge) - criterion(other, judge) for judge in judges) < 0

    def progress(self, stage: str) -> Progress:
        loss = sum(self.regression.chi_squared(self.mismatch.residuals))
        return Progress(stage, loss / sum(self.regression.counts), self.model, self.misfit)

    def _around(self, points: Tensor, spread: Tensor) -> Regression:
        arms = points.shape[-1]
        weights = self.equations.weights.repeat_interleave(arms) / arms
        precisions = self._precisions(spread)
        blank = Regression(points.flatten(2), weights, (), ())
        targets = blank.predict(self.model) + self.mismatch.residuals
        sets = targets.split([precision.shape[1] for precision in precisions])
        return Regression(blank.points, weights, sets, precisions)

    def _precisions(self, spread: Tensor) -> tuple[Tensor, ...]:
        """The inverse covariances of a sample mean and a sample covariance, for Gaussian paths."""
        spread, paths, doubt = spread.permute(2, 0, 1), self.mismatch.paths, self.mismatch.doubt
        variances = spread.diagonal(dim1=1, dim2=2)
        # The floors keep one quiet group, or one noise-free direction, from outweighing all others.
        spread = spread + torch.diag_embed(1e-3 * variances + 4e-4 * self._even_spread)
        inverse = torch.linalg.inv(spread)
        d, precisions = spread.shape[1], [inverse * paths]
        if self.model.noise_functions:
            units = symmetric(torch.eye(d * (d + 1) // 2).to(spread), d)
            half = (inverse @ units.flatten(1)).unflatten(2, (d, -1))
            precisions.append(
                half.flatten(1, 2).mT @ half.transpose(1, 2).flatten(1, 2) * paths / 2
            )
        if doubt is None:
            return tuple(precisions)
        # The rule's error squared, in sampling errors. That of the mean also spoils the covariance.
        errors = doubt.T.split([precision.shape[1] for precision in precisions], dim=1)
        excess = [e[:, None] @ w @ e[..., None] for e, w in zip(errors, precisions, strict=True)]
        return tuple(
            w / (1 + excess[0] + COHERENCE * e) for w, e in zip(precisions, excess, strict=True)
        )
