"""A model set against all the data: its misfit, and the cheap regressions that hold around it."""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass

import torch
from torch import Tensor

from sdeid.learners.equations import Equations, Mismatch, Progress, Residuals
from sdeid.learners.penalised import MOST_JOINT_ROWS
from sdeid.learners.regression import Regression, weighed
from sdeid.models.fitted import FittedSDE

# A rule's error is the same at neighbouring starts, so averaging does not shrink it. The weights
# assume that COHERENCE starts share one error, or COHERENT_SHARE of them if that is more.
COHERENCE, COHERENT_SHARE = 20, 1 / 60
ROUGH_GROUPS, ROUGH_PATHS = 1500, 150_000


@dataclass(frozen=True)
class Checked:
    """The regressions use defect correction: their targets are the cheap rule's values plus the
    exact residuals. At a fixed point, the equations solved are therefore the exact ones."""

    equations: Equations
    model: FittedSDE
    effective_dof: float
    mismatch: Mismatch

    @functools.cached_property
    def regression(self) -> Regression:
        return self._around(self._points, self._usual_precisions)

    @functools.cached_property
    def coarse(self) -> Regression:
        """A cheaper regression, in which each cloud is a single point."""
        return self._around(self._points.mean(-1, keepdim=True), self._usual_precisions)

    @functools.cached_property
    def rough(self) -> Regression:
        """The coarse regression with about equal weights in all directions, for long searches.
        A noise-free direction would otherwise make the loss ill-conditioned."""
        variances = self.mismatch.spread.diagonal()
        usual = variances.mean(0) + self._even_spread / 2
        size = (variances / usual).mean(1, keepdim=True)
        spread = torch.diag_embed((size + 0.1) * usual).permute(1, 2, 0)
        return self._around(self._points.mean(-1, keepdim=True), self._precisions(spread))

    @property
    def thinned(self) -> Regression:
        """A subset of the rough regression, for an initial guess. All of it would be overfitted."""
        enough = max(ROUGH_GROUPS, ROUGH_PATHS // self.mismatch.paths)
        return self.rough.among(slice(None, None, max(1, self._points.shape[1] // enough)))

    @property
    def _points(self) -> Tensor:
        return self.equations.points if self.mismatch.points is None else self.mismatch.points

    @functools.cached_property
    def _even_spread(self) -> Tensor:
        """Each state's variance if the noise were shared out evenly, in units of the box."""
        usual = self.mismatch.spread.diagonal().mean(0)
        width = (self.model.box[1] - self.model.box[0])[self.model.structure.unknown].to(usual)
        return width**2 * ((usual / width**2).mean() + 1e-30)

    def expected(self, regression: Regression) -> list[float]:
        """The χ² that sampling noise alone would give, for each set of equations."""
        if self.mismatch.sampling_error is None:
            if regression.precisions is self._usual_precisions:
                return list(regression.counts)
            pairs = zip(regression.precisions, self._usual_precisions, strict=True)
            return [float((weight * _inverse(usual)).sum()) for weight, usual in pairs]
        return [max(noise, 1e-12) for noise in regression.chi_squared(self.mismatch.sampling_error)]

    def misfits(self, regression: Regression) -> list[float]:
        misses = regression.chi_squared(self.mismatch.residuals)
        return [a / b for a, b in zip(misses, self.expected(regression), strict=True)]

    @functools.cached_property
    def _judge(self) -> Regression:
        """The usual weights alone, for measuring residuals."""
        sets = self.mismatch.residuals.split([w.shape[1] for w in self._usual_precisions])
        return Regression(
            self.equations.points, self.equations.weights, sets, self._usual_precisions
        )

    @functools.cached_property
    def misfit(self) -> float:
        return max(self.misfits(self._judge))

    @functools.cached_property
    def criterion(self) -> float:
        """The negative Gaussian log-likelihood of the residuals, with Akaike's penalty:

            Σ over the sets of [½ n log(χ² / n) − ½ Σᵢ log det Wᵢ] + the effective parameters.

        Each set of n equations has the covariances Wᵢ⁻¹ times a level, which is profiled out. The
        weights depend on the model, so without their determinant it would gain by lowering them.
        """
        judge = self._judge
        sets = zip(judge.counts, judge.chi_squared(self.mismatch.residuals), strict=True)
        misses = sum(count * math.log(miss / count + 1e-300) for count, miss in sets)
        return (misses - judge.log_determinant) / 2 + self.effective_dof

    def progress(self, stage: str) -> Progress:
        loss = sum(self._judge.chi_squared(self.mismatch.residuals))
        return Progress(stage, loss / sum(self._judge.counts), self.model, self.misfit)

    def finished(self) -> Progress:
        """The result, with each start's residuals: their weighted mean for each unit of time."""
        rows, groups = self.model.reported_rows, self.mismatch.residuals.shape[1]
        owners = torch.arange(groups) if self.equations.owners is None else self.equations.owners
        owners = owners.to(self.mismatch.residuals.device).unique(return_inverse=True)[1]

        def total(values: Tensor) -> Tensor:
            return values.new_zeros(len(values), int(owners.max()) + 1).index_add_(
                1, owners, values
            )

        variances = [variance.T for variance in self._judge.variances]
        weights, duration = 1 / torch.cat(variances)[rows], self.equations.weights.sum()
        misses = total(weights * self.mismatch.residuals[rows]) / total(weights)
        centres = total(self.equations.points.mean((2, 3))) / owners.bincount()
        residuals = Residuals(centres, misses / duration, total(weights).rsqrt() / duration)
        return self.progress("final")._replace(residuals=residuals)

    @functools.cached_property
    def _usual_precisions(self) -> tuple[Tensor, ...]:
        return self._precisions(self.mismatch.spread)

    def _around(self, points: Tensor, precisions: tuple[Tensor, ...]) -> Regression:
        arms = points.shape[-1]
        weights = self.equations.weights.repeat_interleave(arms) / arms
        unweighted = Regression(points.flatten(2), weights, (), ())
        targets = unweighted.predict(self.model) + self.mismatch.residuals
        sets = targets.split([precision.shape[1] for precision in precisions])
        return Regression(unweighted.points, weights, sets, precisions)

    def _precisions(self, spread: Tensor) -> tuple[Tensor, ...]:
        """The inverse covariances of a sample mean and a sample covariance, for Gaussian paths."""
        spread, paths, rule_error = (
            spread.permute(2, 0, 1),
            self.mismatch.paths,
            self.mismatch.rule_error,
        )
        variances = spread.diagonal(dim1=1, dim2=2)
        # The floors keep one quiet group, or one noise-free direction, from outweighing all others.
        floor = torch.diag_embed(1e-3 * variances + 4e-4 * self._even_spread)
        spread = spread + floor
        lengths = 1 if self.mismatch.lengths is None else self.mismatch.lengths[:, None, None]
        precisions = [_inverse(spread) * paths * lengths]
        if self.model.noise_functions:
            partner = self.mismatch.partner
            partner = spread if partner is None else partner.permute(2, 0, 1) + floor
            a, b = torch.tril_indices(*spread.shape[1:], device=spread.device)
            if len(a) > MOST_JOINT_ROWS and not self.model.structure.hamiltonian:
                pairs = spread[:, a, a] * partner[:, b, b] + spread[:, b, b] * partner[:, a, a]
                covariance = (pairs + 2 * spread[:, a, b] * partner[:, a, b])[..., None]
            else:
                pairs = (
                    spread[:, a][..., a] * partner[:, b][..., b]
                    + spread[:, b][..., b] * partner[:, a][..., a]
                )
                crossed = spread[:, a][..., b] * partner[:, b][..., a]
                covariance = pairs + crossed + crossed.mT
            precisions.append(_inverse(covariance) * 2 * paths)
        if rule_error is None:
            return tuple(precisions)
        # Weights fall with the rule's squared error, in units of the sampling error. An error in
        # the mean also lowers the weight of the covariance.
        errors = zip(rule_error.split([w.shape[1] for w in precisions]), precisions, strict=True)
        excess = [(e * weighed(w, e)).sum(0)[:, None, None] for e, w in errors]
        alike = max(COHERENCE, COHERENT_SHARE * len(spread))
        return tuple(
            w / (1 + alike / COHERENCE * excess[0] + alike * e)
            for w, e in zip(precisions, excess, strict=True)
        )


def _inverse(matrices: Tensor) -> Tensor:
    return 1 / matrices if matrices.shape[2] == 1 else torch.linalg.inv(matrices)
