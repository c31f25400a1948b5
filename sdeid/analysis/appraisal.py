"""Set any fitted model against measured tracks, through the filter of `learner=transition`."""

from __future__ import annotations

import functools
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from sdeid.data.tracks import Tracks
from sdeid.errors import SdeidError
from sdeid.learners.transition.cells import Cells, located, pooled
from sdeid.learners.transition.estimate import Estimate, Instrument
from sdeid.learners.transition.innovations import Innovations
from sdeid.learners.transition.likelihood import Likelihood, Point
from sdeid.learners.transition.proposal import inverse, propose
from sdeid.learners.transition.resolution import FLOORS, Resolution
from sdeid.models.fitted import FittedSDE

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
class Appraisal:
    estimate: Estimate
    likelihood: Likelihood
    resolution: Resolution

    @classmethod
    def of(cls, model: FittedSDE, tracks: Tracks) -> Appraisal:
        tracks = tracks.without_gaps().some(MOST_ROWS, 500)
        noise = tracks.times.new_tensor(
            model.summary.get("measurement_noise", [0] * len(tracks.states))
        )
        noisy = tuple(noise.nonzero()[:, 0].tolist())
        estimate = Estimate(
            model, Instrument(noise.square(), model.summary.get("exposure", 0.0), noisy)
        )
        floor = model.summary.get("floor", FLOORS[0])
        resolution = Resolution(tracks.changes().square().nanmean(1), floor)
        few = Likelihood(tracks.some(2000), estimate, resolution.usual)
        for _ in range(2):  # the innovations' size sets the step, which changes their size
            point = few.at(estimate, resolution, informative=False)
            resolution = point.resolution.suited_to(
                estimate, *point.probes, min(tracks.observations, REFIT_ROWS)
            )
        return cls(estimate, Likelihood(tracks, estimate, resolution.usual), resolution)

    @property
    def model(self) -> FittedSDE:
        return self.estimate.model

    @property
    def tracks(self) -> Tracks:
        return self.likelihood.tracks

    @functools.cached_property
    def innovations(self) -> Innovations:
        return Innovations.of(self.likelihood, self.estimate, self.resolution)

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
        try:
            refit = propose(self._point(train, self.resolution), 0).estimate
            return replace(self, estimate=refit, likelihood=self.likelihood.on(test)).gain(train)
        except SdeidError:  # there are too few rows to spare any, or too many parameters
            return None

    def gain(self, train: Tracks | None = None) -> float:
        """The log density that the model gains, for each row, over a fitted random walk."""
        tracks, train, innovations = self.tracks, train or self.tracks, self.innovations
        variances = (train.changes().square() / train.steps).nanmean(
            1, keepdim=True
        ) * tracks.times.diff()
        walk = (variances.log() + tracks.states.diff().square() / variances) / 2
        both = innovations.counted[1:] & (walk.isfinite() == tracks.states[:, 1:].isfinite()).all(0)
        return float((walk.nansum(0) - innovations.surprise[1:])[both].mean())

    def lag(self, stride: int) -> Lag:
        """One scoring step on the thinned tracks, read as factors on the drift and on G."""
        fine, model = self.resolution, self.model
        coarse = replace(fine, turn=stride * fine.turn, rate=stride * fine.rate)
        point = self._point(self.tracks.thinned(stride).some(REFIT_ROWS), coarse)
        proposal, d = propose(point, 0), len(model.structure.unknown)
        points = self.visited[:, :: 1 + self.visited.shape[1] // 500]
        values = model.kramers_moyal(points)[model.reported_rows]
        slopes = model.sensitivities(points[..., None], points.new_ones(1))
        weights = torch.cat([values[:d], torch.ones_like(values[d:])])
        weights /= (weights * values).sum(1, keepdim=True).clamp_min(1e-300)
        # A state counts by how well its rate is known; one that is all but zero hardly does.
        rows = weights.new_zeros(len(weights), len(self.estimate.theta()))
        for row, weight, slope in zip(rows, weights, slopes, strict=True):
            row[slope.columns] = weight @ slope.values
        free, information = proposal.directions, point.local.curvature + proposal.precision.diag()
        spread = free @ inverse(free.T @ information @ free) @ free.T
        variances = ((rows @ spread) * rows).sum(1)
        trust = (1 / variances).where(variances > 0, 0).view(2, d)
        rows = (rows.view(2, d, -1) * (trust / trust.sum(1, keepdim=True))[..., None]).sum(1)
        ratios = 1 + rows @ (proposal.estimate.theta() - self.estimate.theta())
        return Lag(stride, ratios, ((rows @ spread) * rows).sum(1).sqrt())

    def profile(self, variable: int) -> Profile:
        model, (rows, points) = self.model, located(self.innovations, self.model.structure)
        bins = max(2, min(BINS, len(rows) // 30))
        order = points[variable, : len(rows) // bins * bins].argsort().view(bins, -1)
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
        return Profile(cells.centres[variable], values, band, observed, cells.errors[reported])

    def _point(self, tracks: Tracks, resolution: Resolution) -> Point:
        if len(self.estimate.theta()) > REFIT_PARAMETERS:
            raise SdeidError(f"A model is refitted only up to {REFIT_PARAMETERS} parameters.")
        return self.likelihood.on(tracks).at(self.estimate, resolution)
