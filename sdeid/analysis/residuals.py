"""Residual diagnostics: any fitted model set against measured tracks, through the filter."""

from __future__ import annotations

import functools
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from sdeid.data.tracks import Tracks
from sdeid.learners.transition.penalty import shrinkage
from sdeid.models.fitted import FittedSDE
from sdeid.optim.levenberg_marquardt import inverse
from sdeid.statespace.cells import Cells, located, pooled
from sdeid.statespace.discretisation import Discretisation
from sdeid.statespace.innovations import Innovations
from sdeid.statespace.likelihood import FEWEST_ROWS, Likelihood
from sdeid.statespace.model import StateSpaceModel
from sdeid.statespace.observation import ModelError

MOST_ROWS = 200_000
REFIT_ROWS = 20_000
REFIT_PARAMETERS = 1500  # beyond which the refits would take far longer than the fit
HELD_OUT = 5  # one part in so many
BINS = 24


class Lag(NamedTuple):
    """A refit to every so-manieth row, over the model: (2,), for the drift and for G."""

    stride: int
    ratios: Tensor
    errors: Tensor


class Profile(NamedTuple):
    """The means of f and of diag G, (rows, bins), over the data in bins of one variable."""

    along: Tensor
    model: Tensor
    band: Tensor  # the model's standard error
    observed: Tensor
    errors: Tensor


@dataclass(frozen=True)
class ResidualDiagnostics:
    state_space: StateSpaceModel
    likelihood: Likelihood
    discretisation: Discretisation

    @classmethod
    def of(cls, model: StateSpaceModel, tracks: Tracks) -> ResidualDiagnostics:
        return cls.of_all(model, tracks.some(MOST_ROWS, 500))

    @classmethod
    def of_all(cls, model: StateSpaceModel, tracks: Tracks) -> ResidualDiagnostics:
        if not (model.sde.noise_functions or model.observation.get(ModelError)):
            error = ModelError(tuple(tracks.changes().square().nanmean(1).tolist()))
            model = replace(model, observation=model.observation.with_part(error))
        likelihood, discretisation = Likelihood.of(tracks, model), Discretisation()
        few, count = likelihood.on(tracks.some(2000)), min(tracks.observations, REFIT_ROWS)
        for _ in range(2):  # the first pass finds the horizon, and the second crosses the gaps
            probes, variances = few.probes(model, discretisation)
            discretisation = discretisation.suited_to(model, probes, count)
        return cls(model, Likelihood.of(tracks, model, variances), discretisation)

    @property
    def model(self) -> FittedSDE:
        return self.state_space.sde

    @property
    def tracks(self) -> Tracks:
        return self.likelihood.tracks

    @functools.cached_property
    def innovations(self) -> Innovations:
        return Innovations.of(self.likelihood, self.state_space, self.discretisation)

    @functools.cached_property
    def visited(self) -> Tensor:
        """Where the data were, as the filter has it: (variables, n)."""
        return located(self.innovations, self.model.structure)[1]

    def held_out(self) -> float | None:
        """`gain` on a fifth of the data, with the constants refitted to the rest. The terms were
        chosen on all."""
        tracks = self.tracks.some(REFIT_ROWS, 500)
        rows = torch.arange(len(tracks.times))
        kept = rows // max(4, min(50, len(rows) // 25)) % HELD_OUT < HELD_OUT - 1
        train, test = (
            tracks.among(rows[part], (kept != kept.roll(1))[part]) for part in (kept, ~kept)
        )
        if test.observations < FEWEST_ROWS or not (
            refit := self._refit(train, self.discretisation)
        ):
            return None
        model = self.state_space.with_theta(self.state_space.theta() + refit[0])
        return replace(self, state_space=model, likelihood=self.likelihood.on(test)).gain(train)

    def gain(self, train: Tracks | None = None) -> float:
        """The log density that the model gains, for each row, over a fitted random walk."""
        tracks, train, innovations = self.tracks, train or self.tracks, self.innovations
        variances = (
            train.changes().square() / train.steps.where(train.steps > 0, torch.nan)
        ).nanmean(1, keepdim=True) * tracks.times.diff()
        walk = (variances.log() + tracks.states.diff().square() / variances) / 2
        both = innovations.counted[1:] & (walk.isfinite() == tracks.states[:, 1:].isfinite()).all(0)
        return float((walk.nansum(0) - innovations.loss[1:])[both].mean())

    def lag(self, stride: int) -> Lag | None:
        """One scoring step on the thinned tracks, read as factors on the drift and on G."""
        fine, model, d = self.discretisation, self.model, len(self.model.structure.unknown)
        coarse = replace(fine, rotation=stride * fine.rotation, rate=stride * fine.rate)
        if not (refit := self._refit(self.tracks.thinned(stride).some(REFIT_ROWS), coarse)):
            return None
        step, spread = refit
        points = self.visited[:, :: 1 + self.visited.shape[1] // 500]
        values = model.kramers_moyal(points)[model.reported_rows]
        slopes = model.sensitivities(points[..., None], points.new_ones(1))
        weights = torch.cat([values[:d], torch.ones_like(values[d:])])
        weights /= (weights * values).sum(1, keepdim=True).clamp_min(1e-300)
        # A state counts by how well its rate is known; one that is all but zero hardly does.
        rows = weights.new_zeros(len(weights), len(self.state_space.theta()))
        for row, weight, slope in zip(rows, weights, slopes, strict=True):
            row[slope.columns] = weight @ slope.values
        variances = ((rows @ spread) * rows).sum(1)
        shares = (1 / variances).where(variances > 0, 0).view(2, d)
        rows = (rows.view(2, d, -1) * (shares / shares.sum(1, keepdim=True))[..., None]).sum(1)
        ratios = 1 + rows @ step
        return Lag(stride, ratios, ((rows @ spread) * rows).sum(1).sqrt())

    def profile(self, variable: int) -> Profile:
        model, (rows, points) = self.model, located(self.innovations, self.model.structure)
        bins = max(2, min(BINS, len(rows) // 30))
        along = model.structure.folded(points)[variable]
        order = along[: len(rows) // bins * bins].argsort().view(bins, -1)
        cells: Cells = pooled(self.innovations, rows, points, order)
        some, reported = points[:, order[:, :: 1 + order.shape[1] // 200]], model.reported_rows
        values, size = model.kramers_moyal(some)[reported].mean(2), some.shape[2]
        slopes = model.sensitivities(some, some.new_ones(size) / size)
        band = (
            0 * values
            if model.posterior is None
            else torch.stack([slope.variance(model.posterior) for slope in slopes]).sqrt()
        )
        observed = values + cells.misses[reported]
        return Profile(along[order].mean(1), values, band, observed, cells.errors[reported])

    def _refit(
        self, tracks: Tracks, discretisation: Discretisation
    ) -> tuple[Tensor, Tensor] | None:
        """Newton's step on other tracks, and its covariance; None if there are too few rows for
        it, or too many parameters."""
        model = self.state_space
        if tracks.observations < FEWEST_ROWS or len(model.theta()) > REFIT_PARAMETERS:
            return None
        point = self.likelihood.on(tracks).at(model, discretisation)
        precision, free = shrinkage(point).precision, model.directions(model.chosen())
        _, gradient, information = point.quadratic
        covariance = free @ inverse(free.T @ (information + precision.diag()) @ free) @ free.T
        step = -covariance @ (gradient + precision * model.theta())
        for k, low, high in model.bounds():
            step[k] = (model.theta()[k] + step[k]).clamp(low, high) - model.theta()[k]
        return step, covariance
