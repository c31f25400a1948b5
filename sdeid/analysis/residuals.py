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
from sdeid.statespace.individuals import Posterior
from sdeid.statespace.innovations import Innovations
from sdeid.statespace.likelihood import FEWEST_ROWS, Evaluation, Likelihood
from sdeid.statespace.marginal_likelihood import (
    MarginalLikelihood,
    conditional,
)
from sdeid.statespace.model import StateSpaceModel
from sdeid.statespace.observation import ModelError
from sdeid.statespace.track_sums import with_deviations

MOST_ROWS = 200_000
REFIT_ROWS = 20_000
REFIT_PARAMETERS = 1500  # beyond which the refits would take far longer than the fit
SHORTEST_LEAD = 5  # rows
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
    # Where the model has individuals: it, and the tracks. `state_space` is then its conditional
    # model, and each track has its deviations as inputs.
    source: tuple[StateSpaceModel, Tracks] | None = None

    @classmethod
    def of(cls, model: StateSpaceModel, tracks: Tracks) -> ResidualDiagnostics:
        """Individuals get one draw from their posteriors. The residuals are then distributed as
        at their true constants, whereas the best constants would leave them too small."""
        return cls.of_all(model, tracks.worth(MOST_ROWS, 500), draws=True)

    @classmethod
    def of_all(
        cls, model: StateSpaceModel, tracks: Tracks, draws: bool = False
    ) -> ResidualDiagnostics:
        """Without `draws`, individuals get their posteriors' means."""
        if model.individuals:
            posterior = posterior_of(model, tracks)
            model = replace(model, individuals=replace(model.individuals, last=posterior))
            deviations = posterior.means
            if draws and tracks.observations >= FEWEST_ROWS:
                marginal, discretisation = _marginal(model, tracks)
                deviations = marginal.draw(model, discretisation)
            given = cls.of_all(conditional(model), with_deviations(tracks, deviations))
            return replace(given, source=(model, tracks))
        if not (model.sde.noise_functions or model.observation.get(ModelError)):
            error = ModelError(tuple(tracks.changes().square().nanmean(1).tolist()))
            model = replace(model, observation=model.observation.with_part(error))
        likelihood, discretisation = Likelihood.of(tracks, model), Discretisation()
        few, count = likelihood.on(tracks.some(2000)), min(tracks.observations, REFIT_ROWS)
        for _ in range(2):  # the first pass finds the horizon, and the second crosses the gaps
            probes, variances = few.probes(model, discretisation)
            discretisation = discretisation.suited_to(model, probes, count)
        return cls(model, Likelihood.of(tracks, model, variances), discretisation)

    def typical(self) -> ResidualDiagnostics:
        """The same with the typical track's constants in every track."""
        if not self.source:
            return self
        return self.of_all(replace(self.source[0], individuals=None), self.source[1])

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

    def lag(self, stride: int) -> Lag | None:
        """One scoring step on the thinned tracks, read as factors on the drift and on G."""
        fine, model, d = self.discretisation, self.model, len(self.model.structure.unknown)
        coarse = replace(fine, rotation=stride * fine.rotation, rate=stride * fine.rate)
        thinned, lead = self.tracks.thinned(stride).worth(REFIT_ROWS), self.likelihood.lead
        # The filter forgets its start in about the same time, and so in fewer rows.
        likelihood = replace(self.likelihood, lead=min(lead, SHORTEST_LEAD + lead // stride))
        if not (local := local_fit(likelihood, self.state_space, thinned, coarse)):
            return None
        step, spread = local.step(), local.covariance()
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


class LocalFit(NamedTuple):
    """The quadratic loss around a model, on other rows than it was fitted to."""

    point: Evaluation
    precision: Tensor  # of the prior
    free: Tensor  # the directions in which the parameters may move

    def covariance(self, damping: float = 0.0) -> Tensor:
        information = self.point.quadratic.curvature + self.precision.diag()
        information = self.free.T @ information @ self.free
        return (
            self.free @ inverse(information + damping * information.diagonal().diag()) @ self.free.T
        )

    def step(self, damping: float = 0.0) -> Tensor:
        """Newton's, within the parameters' bounds."""
        theta = self.point.model.theta()
        step = -self.covariance(damping) @ (self.point.quadratic.gradient + self.precision * theta)
        for k, low, high in self.point.model.bounds():
            step[k] = (theta[k] + step[k]).clamp(low, high) - theta[k]
        return step


def local_fit(
    likelihood: Likelihood, model: StateSpaceModel, tracks: Tracks, discretisation: Discretisation
) -> LocalFit | None:
    """None if there are too few rows for it, or too many parameters."""
    if tracks.observations < FEWEST_ROWS or len(model.theta()) > REFIT_PARAMETERS:
        return None
    point = likelihood.on(tracks).at(model, discretisation)
    return LocalFit(point, shrinkage(point).precision, model.directions(model.chosen()))


def posterior_of(model: StateSpaceModel, tracks: Tracks) -> Posterior:
    """Of the deviations of any tracks, from their own rows. Too few leave the prior."""
    individuals = model.individuals
    assert individuals
    means = individuals.start(tracks, model.theta())[0]
    if tracks.observations < FEWEST_ROWS:
        covariances = individuals.covariance_among(tracks).expand(len(means), -1, -1)
        slopes = means.new_zeros(*means.shape, len(model.theta()))
        return Posterior(tracks.names, means, covariances, model.theta(), slopes)
    likelihood, discretisation = _marginal(model, tracks)
    return likelihood.posterior(model, discretisation)


def _marginal(model: StateSpaceModel, tracks: Tracks) -> tuple[MarginalLikelihood, Discretisation]:
    assert model.individuals
    means = model.individuals.start(tracks, model.theta())[0]
    given = ResidualDiagnostics.of_all(conditional(model), with_deviations(tracks, means))
    return MarginalLikelihood.like(given.likelihood, tracks), given.discretisation
