"""A fit: a model at the root of its score equations, with its criterion and its residuals."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from sdeid.data.tracks import Tracks
from sdeid.errors import Diverged
from sdeid.learners.transition.constraints import (
    MOST_FALL,
    extreme_rows,
    negative_rows,
    step_constraints,
    support,
    variance_rows,
)
from sdeid.learners.transition.effort import Effort
from sdeid.learners.transition.objective import (
    HOPELESS,
    MANY_WINDOWS,
    MOST_IDLE,
    PAYING,
    SETBACK,
    Passes,
    QuasiLikelihood,
)
from sdeid.learners.transition.penalty import Shrinkage, shrinkage, total_penalty
from sdeid.optim.levenberg_marquardt import (
    RIDGE,
    Constraints,
    LevenbergMarquardt,
    factorise,
    leftover,
    newton_step,
)
from sdeid.statespace.discretisation import FASTEST, TOLERANCE, Discretisation
from sdeid.statespace.innovations import Innovations
from sdeid.statespace.likelihood import Evaluation, Likelihood
from sdeid.statespace.marginal_likelihood import MarginalLikelihood
from sdeid.statespace.model import StateSpaceModel
from sdeid.statespace.score_tests import Residuals

TESTED_VALUES = 2_000_000
FAR = 0.002  # after steps of this ½χ² a row, the discretisation is judged again
TRIAL_ITERATIONS = 4  # for a fit that is only to be compared
LOOSE = 0.1  # the share of a gain to which it needs to be known
RUINOUS = 0.1  # a loss of log-likelihood for each row
MOST_ROUNDS = 5  # of solving, and then tuning the prior and the discretisation


@dataclass(frozen=True)
class Fitter:
    """What all the fits to one recording share."""

    tracks: Tracks
    optimizer: LevenbergMarquardt
    report: Callable[[Evaluation], None]
    effort: Effort = field(default_factory=Effort)

    def start(
        self,
        model: StateSpaceModel,
        tracks: Tracks,
        discretisation: Discretisation,
        variances: Tensor | None = None,
    ) -> Fit:
        """One pass over `tracks`, which may be a sample. `variances` are the innovations'."""
        kind = MarginalLikelihood if model.individuals else Likelihood
        passes = Passes(kind.of(tracks, model, variances), self.report, self.effort)
        points = support(self.tracks, self._extreme_rows, model)
        return Fit.at(self, passes, points, variance_rows(model, points), model, discretisation)

    @functools.cached_property
    def _extreme_rows(self) -> Tensor:
        return extreme_rows(self.tracks)


@dataclass(frozen=True)
class Fit:
    """The last evaluation, and `model`, which is one Newton step from it."""

    fitter: Fitter
    passes: Passes
    support: Tensor  # the points at which G must be positive
    variance_rows: Tensor
    point: Evaluation
    last_gain: float = 0.0  # what the step to the point was predicted to gain
    stalled: bool = False  # whether the solver gave up on the root

    @classmethod
    def at(
        cls,
        fitter: Fitter,
        passes: Passes,
        points: Tensor,
        rows: Tensor,
        model: StateSpaceModel,
        discretisation: Discretisation,
    ) -> Fit:
        point = passes.at(model, discretisation)
        if not point.finite:
            raise Diverged(
                "The model is not finite on the data. Check its formulas and model.start."
            )
        return cls(fitter, passes, points, rows, point)

    @property
    def likelihood(self) -> Likelihood:
        return self.passes.likelihood

    @property
    def tracks(self) -> Tracks:
        return self.likelihood.tracks

    @functools.cached_property
    def prior(self) -> Shrinkage:
        return shrinkage(self.point)

    @functools.cached_property
    def step(self) -> Tensor:
        return self.step_to(self.point.model.chosen())

    @functools.cached_property
    def model(self) -> StateSpaceModel:
        """The model stays at the point if the step is too long to take unchecked, or if the rate is
        so fast that the likelihood is nearly flat in it."""
        model = self.prior.model
        checked = self.converged and self.point.discretisation.rate < FASTEST / 2
        return model.with_theta(model.theta() + self.step) if checked else model

    @functools.cached_property
    def criterion(self) -> float:
        step = self.model.theta() - self.point.model.theta()
        penalty = total_penalty(self.model, self.point, self.prior)
        # A row whose prediction ran off gets the marginal density, which is no merit of the model.
        lost = self.point.count if self.point.strayed > HOPELESS else 0
        return self.point.loss_after(step) + penalty + lost

    @property
    def effective_dof(self) -> float:
        return float(self.prior.determined @ self.point.model.chosen().to(self.step))

    @functools.cached_property
    def remaining(self) -> float:
        return self.gain_from(self.step)

    @property
    def unresolved(self) -> float:
        """How far the criterion is in doubt because the solver gave up, or has been circling."""
        doubt = 2 * PAYING * self.point.count if self.spent else 0.0
        return max(doubt, self.remaining if self.stalled and not self.converged else 0.0)

    @property
    def converged(self) -> bool:
        """Whether the step that remains leaves less than the estimate's own uncertainty. One that a
        constraint forces may lose, and counts by the size of its loss."""
        return leftover(abs(self.remaining), self.last_gain) < max(1, self.effective_dof / 2)

    @property
    def spent(self) -> bool:
        """Whether further terms are not worth trying: many passes have gained little, or the search
        has done all the work that it may."""
        return self.passes.idle > MOST_IDLE - 2 * SETBACK or self.fitter.effort.exhausted

    @functools.cached_property
    def innovations(self) -> Innovations:
        tracks = self.tracks.some(TESTED_VALUES // len(self.tracks.states) ** 2, 500)
        return Innovations.of(self.likelihood.on(tracks), self.model, self.point.discretisation)

    @functools.cached_property
    def residuals(self) -> Residuals:
        return Residuals.of(self.innovations, self.model.sde.structure)

    def gain_from(self, step: Tensor) -> float:
        """The fall of the penalised quadratic."""
        local, theta, precision = (
            self.point.quadratic,
            self.point.model.theta(),
            self.prior.precision,
        )
        return local.loss - local.moved(step).loss - float(precision @ (step * (theta + step / 2)))

    def step_to(self, chosen: Tensor) -> Tensor:
        """Newton's step to the best model with only the chosen parameters."""
        model, precision = self.point.model, self.prior.precision
        theta, directions = model.theta(), model.directions(chosen)
        removal = -theta * ~chosen
        _, gradient, curvature = self.point.quadratic.moved(removal)
        gradient = directions.T @ (gradient + precision * theta)
        curvature = directions.T @ (curvature + precision.diag()) @ directions
        factor = factorise(curvature + (RIDGE * curvature.diagonal() + 1e-200).diag())
        new = theta + removal + directions @ newton_step(factor, gradient, None)
        # A change of terms may take a variance down by any factor, as long as it stays positive.
        variances = self.variance_rows
        lowest = 0 if removal.any() else (variances @ theta).abs() / MOST_FALL
        if (variances @ new >= lowest).all() and (removal.any() or not model.part_spans()):
            variances = variances[:0]
        rows, least = step_constraints(model, variances)
        least, rows = least - rows @ removal, rows @ directions
        live = rows.any(1)  # a state that has lost all the terms of its noise needs none
        return removal + directions @ newton_step(
            factor, gradient, Constraints(rows[live], least[live])
        )

    def moved_to(self, model: StateSpaceModel, enough: float) -> Fit:
        """One pass at a model with the same parameters, to be solved to within `enough`."""
        distance = abs(self.gain_from(model.theta() - self.point.model.theta()))
        discretisation = self.point.discretisation
        if distance > FAR * self.point.count:
            discretisation = self.point.discretisation_for(model, max(TOLERANCE, enough))
        parts = self.fitter, self.passes, self.support, self.variance_rows
        return replace(Fit.at(*parts, model, discretisation), last_gain=distance)

    def restarted(self, model: StateSpaceModel, tracks: Tracks | None = None) -> Fit:
        """One pass at a model with the same variables, or on more tracks."""
        tracks = tracks or self.tracks
        more = tracks.observations / self.point.count
        tolerance = max(TOLERANCE, LOOSE * self.unresolved)
        # Where samples can make up for it, the first pass is as coarse as the last fit's.
        coarse = not self.likelihood.lead and tracks.observations >= MANY_WINDOWS
        chosen = self.point.discretisation_for(model, tolerance if coarse else tolerance / more)
        chosen = replace(chosen, tolerance=tolerance * more if coarse else tolerance)
        return self.fitter.start(model, tracks, chosen, self.point.variances)

    def solved(self, enough: float = 0.0) -> Fit:
        """At the root of the score equations, or within `enough` of its quasi-likelihood."""
        fit, optimizer = self, self.fitter.optimizer
        if enough:
            optimizer = replace(optimizer, iterations=min(optimizer.iterations, TRIAL_ITERATIONS))
        for _ in range(0 if self.stalled else 1 if enough else MOST_ROUNDS):
            fit = fit._resolved(enough)
            tolerance = max(enough, optimizer.tolerance / 2 * max(1, fit.effective_dof / 2))
            if leftover(fit.remaining, fit.last_gain) < tolerance:
                if fit.point.discretisation.tolerance <= max(TOLERANCE, enough):
                    break
                fit = fit._resolved(enough, ahead=0)
                continue
            start = replace(fit.point, model=fit.prior.model)
            directions = start.model.directions(start.model.chosen())
            objective = QuasiLikelihood(fit.passes, start, directions, fit.variance_rows)
            precision = fit.prior.precision @ directions
            z, _ = optimizer.minimise(objective, objective.start, precision, tolerance)
            if objective.stalled or z is objective.start:
                return replace(fit, point=objective.best, last_gain=0.0, stalled=True)
            point = objective.evaluation(z)
            if fit.remaining > FAR * point.count or point.discretisation.rate > 2:
                outdated = replace(point.discretisation, tolerance=math.inf)
                point = replace(point, discretisation=outdated)
            fit = replace(fit, point=point, last_gain=objective.last_gain)
        return fit

    def positive_everywhere(self) -> Fit:
        """The constraints hold at rows that span the data. Any other row that needs one gets it,
        unless the model is so wrong there that the rest of the fit would be lost."""
        fit, tracks = self, self.fitter.tracks
        for _ in range(MOST_ROUNDS if len(self.variance_rows) else 0):
            if not len(rows := negative_rows(tracks, fit.model)):
                break
            points = torch.cat([fit.support, support(tracks, rows, fit.model)], dim=1)
            held = replace(fit, support=points, variance_rows=variance_rows(fit.model, points))
            if -held.remaining > RUINOUS * fit.point.count:
                break
            model = held.prior.model
            held = held.moved_to(model.with_theta(model.theta() + held.step), 0).solved()
            if held.point.loss > self.point.loss + RUINOUS * fit.point.count:
                break
            fit = held
        return fit

    def _resolved(self, enough: float, ahead: float = LOOSE) -> Fit:
        """With a discretisation whose error is small beside the gain that is still ahead, and
        evaluated again if that changes much."""
        old = self.point.discretisation
        tolerance = max(TOLERANCE, enough, ahead * leftover(self.remaining, self.last_gain))
        if old.tolerance <= tolerance:
            return self
        new = self.point.discretisation_for(self.model, tolerance)
        before, after = (int((self.likelihood.gaps <= d.horizon).sum()) for d in (old, new))
        if new.finer_than(old) or before != after:
            return replace(self, point=self.passes.at(self.model, new), last_gain=0.0)
        return replace(self, point=replace(self.point, discretisation=new))
