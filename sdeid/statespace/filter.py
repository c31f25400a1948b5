"""The Gaussian filter: each row's mean and covariance, given the rows before it."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from sdeid.data.tracks import Tracks
from sdeid.sde.matrices import (
    clipped_cholesky,
    diagonal,
    identity,
    outer,
)
from sdeid.statespace.boundaries import confined
from sdeid.statespace.censoring import PseudoObservation, Shape, pseudo_observation
from sdeid.statespace.discretisation import FASTEST, Discretisation
from sdeid.statespace.marginals import Marginals
from sdeid.statespace.model import StateSpaceModel
from sdeid.statespace.observation import Rounding
from sdeid.statespace.outliers import Outliers
from sdeid.statespace.propagation import Carried, Propagator
from sdeid.statespace.step import Step
from sdeid.statespace.windows import Windows


class Leg(NamedTuple):
    """What the data alone say of one interval of every window."""

    rows: Tensor  # at which it ends
    earlier: Tensor  # and begins
    inside: Tensor  # false where a short window repeats its last row
    scored: Tensor  # whether the row belongs to the likelihood
    settled: Tensor  # whether the rows before it have shown all the states
    inputs: Tensor


@dataclass(frozen=True)
class Filter:
    """The continuous–discrete unscented Kalman filter (Särkkä 2007).

    Complete and exact rows leave it nothing to remember, and its windows are then single steps.
    Across a gap beyond the model's horizon, or where a prediction runs far out of the data's
    range, it predicts the marginal distribution. So every model gives a density to the same rows.
    """

    tracks: Tracks
    model: StateSpaceModel
    discretisation: Discretisation
    marginals: Marginals
    recursive: bool

    def steps(self, windows: Windows) -> Iterator[Step]:
        start, legs = self.first(windows.begin), self.legs(windows)
        step = self.step(legs[0], start, self._first_shape(windows.begin))
        yield step
        for leg in legs[1:]:
            # An outlier throws an estimate far out, from where one row could outweigh all the rest.
            if len(step.mean) > len(step.seen) or self.model.observation.hides_state:
                leg = leg._replace(settled=leg.settled & (step.robust_weight == 1))
            step = self.step(leg, self.within_reach(step.updated()), step.shape)
            yield step

    def legs(self, windows: Windows) -> list[Leg]:
        (rows, inside, scored), observation = windows.rows(), self.model.observation
        if observation.censors:
            scored = scored & self._bounded[rows.roll(1, 0)]
        # One row does not show a velocity, or how far a blurred value lags behind its state.
        settled = torch.ones_like(inside)
        if self.model.sde.structure.dimension > len(self.tracks.states) or observation.exposure:
            settled[:2] = False
        return [
            Leg(rows[k], rows[k - 1], inside[k], scored[k], settled[k], self._inputs(rows[k - 1]))
            for k in range(1, len(rows))
        ]

    def step(self, leg: Leg, start: tuple[Tensor, Tensor], shape: Shape | None = None) -> Step:
        """From the states' mean and covariance at the interval's beginning."""
        duration = self.tracks.times[leg.rows] - self.tracks.times[leg.earlier]
        followed = duration <= max(self.discretisation.horizon, self.marginals.long_step)
        duration, exposure = duration * followed, self.model.observation.exposure
        end = self._propagator.carry_exposed(
            start, leg.inputs, duration, exposure, len(self.tracks.states)
        )
        followed &= ~self._propagator.strayed(end)
        if self.recursive:  # where G is negative the gain would be zero, and the estimate stuck
            least = self.marginals.precision[:, None]
            followed &= (diagonal(end.covariance)[: len(least)] > -least.square()).all(0)
        end = self._repaired(end, followed)
        if shape:
            rates = diagonal(end.integrated_jacobian)[: len(self.tracks.states)]
            shape = shape.scaled(rates.clamp_max(FASTEST).exp() * followed)
        return self.observed(leg, start, end, duration, followed, shape=shape)

    def within_reach(self, moments: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
        return self._propagator.within_reach(moments[0]), moments[1]

    def observed(
        self,
        leg: Leg,
        start: tuple[Tensor, Tensor],
        end: Carried,
        duration: Tensor,
        followed: Tensor,
        errors: Tensor | None = None,
        shape: Shape | None = None,
    ) -> Step:
        """The row set against its prediction. `errors` are further variances, (recorded, n)."""
        rows, inside = leg.rows, leg.inside
        observation, recorded = self.model.observation, len(self.tracks.states)
        exposure = duration.clamp_max(observation.exposure) if observation.exposure else None
        counted = leg.scored & followed & leg.settled
        interval = rows, leg.scored, followed, counted, duration, exposure, leg.inputs
        end, bounded = confined(self.model, start, leg.inputs, end, duration * followed > 0)
        part = slice(len(start[0]), None) if observation.exposure else slice(recorded)
        values, predicted = self.tracks.states[:, rows], end.mean[part]
        seen, one = (values.isfinite() & inside).to(values), identity(recorded, values)
        size = self._propagator.relative_size(start[0])[:recorded]
        least, censored = self.marginals.precision[:, None] * size, None
        innovation, spread = values - predicted, end.covariance[part, part]
        if observation.parts:
            spread = spread + one * observation.variance(predicted, self._stated(rows))
        if errors is not None:
            spread = spread + one * errors
        if observation.censors:
            low, high = (limit - predicted for limit in observation.interval(values))
            variance = diagonal(spread).maximum(least.square())
            chance = self._chances[:, rows]
            exact: tuple[Any, ...] = innovation, 0, 0, math.nan
            pseudo, shape = pseudo_observation(low, high, variance, chance, shape)
            pairs = zip(pseudo, exact, strict=True)
            censored = PseudoObservation(*(a.where(high > low, b) for a, b in pairs))
            # A state has the shape of its row, less the share that is measurement noise.
            own = diagonal(end.covariance)[part] / variance * (high > low) * seen
            shape = shape and shape.scaled(own)
            innovation, spread = censored.innovation, spread + one * censored.variance
        if self.recursive:
            innovation = innovation.where(seen > 0, 0)
            spread = spread * outer(seen[:, None]) + one * (1 - seen)
        return Step(
            *interval, *start, end, seen, innovation, spread, least, censored, shape, bounded
        )

    def _stated(self, rows: Tensor) -> Tensor | None:
        return None if self.tracks.errors is None else self.tracks.errors[:, rows]

    def first(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        """The states' mean and covariance, given only these rows."""
        values, d = self.tracks.states[:, rows], self.model.sde.structure.dimension
        if not self.recursive:
            return values, values.new_zeros(d, d, len(rows))
        moments = self.marginals.mean, self.marginals.variance
        mean, variance = (moment[:, None].repeat(1, len(rows)) for moment in moments)
        seen = slice(len(values))
        observation = self.model.observation
        low, high = observation.interval(values.nan_to_num())
        noise = observation.variance(values.nan_to_num(), self._stated(rows))
        noise = noise + (high - low).square().nan_to_num(posinf=0) / 12
        # Were the filter sure of a first row that is an outlier, it would take the next for some.
        if outliers := observation.get(Outliers):
            noise = noise + noise.new_tensor(outliers.variances)[:, None]
        gain = (1 - noise / variance[seen]).clamp_min(0.1) * values.isfinite()
        mean[seen] += gain * (values - mean[seen]).nan_to_num()
        variance[seen] *= 1 - gain
        return self.marginals.joint(mean, variance)

    def _first_shape(self, rows: Tensor) -> Shape | None:
        observation = self.model.observation
        if not observation.get(Rounding) or observation.exposure:
            return None
        low, high = observation.interval(self.tracks.states[:, rows])
        return Shape.even(high - low)

    def _inputs(self, rows: Tensor) -> Tensor:
        return self.tracks.points(rows, self.model.sde.structure.timed)[len(self.tracks.states) :]

    def _repaired(self, end: Carried, followed: Tensor) -> Carried:
        """With the marginal distribution where the model was not followed."""
        if not followed.all():
            d, marginals = len(self.marginals.mean), self.marginals
            states = torch.arange(len(end.mean), device=followed.device) % d
            covariance = marginals.covariance[states][:, states]
            zero = covariance.new_zeros(())
            others = marginals.mean[states, None], covariance[..., None], zero, zero
            end = Carried(*(a.where(followed, b) for a, b in zip(end, others, strict=True)))
        # A polynomial G can be indefinite in places, and the filter cannot go on from that. Nor can
        # it from a variance of zero, under which no row would move the estimate.
        if self.recursive:
            least = self.marginals.precision
            least = pad(least, (0, len(end.mean) - len(least)))[:, None] / 10
            return end._replace(covariance=outer(clipped_cholesky(end.covariance, least)))
        return end

    @functools.cached_property
    def _bounded(self) -> Tensor:
        """Whether each row has both ends of its interval. Beyond a sensor's limit the state is far
        from Gaussian, and predictions from there would bias the drift. Leaving them out does not,
        since the choice rests on earlier rows alone."""
        low, high = self.model.observation.interval(self.tracks.states)
        return ~((high - low).isinf() & self.tracks.states.isfinite()).any(0)

    @functools.cached_property
    def _chances(self) -> Tensor:
        """Uniform numbers for the censored rows' residuals. The fit does not depend on them."""
        states, generator = self.tracks.states, torch.Generator().manual_seed(0)
        return torch.rand(states.shape, generator=generator, device="cpu").to(states)

    @functools.cached_property
    def _propagator(self) -> Propagator:
        return self.discretisation.propagator(self.model.sde)
