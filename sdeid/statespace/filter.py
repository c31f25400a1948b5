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
    exponential,
    identity,
    inverse_lower,
    outer,
    product,
    stiffness,
)
from sdeid.statespace.boundaries import Confined, confined
from sdeid.statespace.censoring import PseudoObservation, Shape, pseudo_observation
from sdeid.statespace.discretisation import FASTEST, Discretisation, weight_factor
from sdeid.statespace.marginals import Marginals
from sdeid.statespace.model import StateSpaceModel
from sdeid.statespace.observation import Rounding
from sdeid.statespace.outliers import Outliers
from sdeid.statespace.propagation import Carried, Propagator, standardised_cumulants
from sdeid.statespace.windows import Windows

OUTLIER = 7.0  # deviations, beyond which an innovation's weight is lowered
EDGEWORTH = 3.0  # deviations, beyond which a cumulant series no longer describes a density


class Leg(NamedTuple):
    """What the data alone say of one interval of every window."""

    rows: Tensor  # at which it ends
    earlier: Tensor  # and begins
    inside: Tensor  # false where a short window repeats its last row
    scored: Tensor  # whether the row belongs to the likelihood
    settled: Tensor  # whether the rows before it have shown all the states
    inputs: Tensor


@dataclass(frozen=True)
class Step:
    """One interval of every window. Under blur, the exposure's means follow the states in `end`."""

    rows: Tensor  # at which it ends
    scored: Tensor  # whether the row belongs to the likelihood
    followed: Tensor  # whether the model predicted it; the others get the marginal distribution
    counted: Tensor  # whether it belongs to the score equations too
    duration: Tensor
    exposure: Tensor | None
    inputs: Tensor
    mean: Tensor  # of the states, at its beginning
    covariance: Tensor
    end: Carried
    seen: Tensor  # (recorded, n): 1 where a component is present
    innovation: Tensor  # v: observed less predicted; 0 where missing
    innovation_covariance: Tensor  # S
    least: Tensor  # (recorded, n): the deviation below which an innovation is rounding error
    censored: PseudoObservation | None  # where rows give only intervals
    shape: Shape | None  # of the states within those, where they were rounded
    confined: Confined | None  # where the model has walls or exits

    @property
    def free(self) -> Carried:
        """`end`, as it would be without boundaries."""
        return self.confined.free if self.confined else self.end

    @property
    def recorded(self) -> slice:
        """The entries of `end` that are observed."""
        return slice(len(self.seen)) if self.exposure is None else slice(len(self.mean), None)

    @functools.cached_property
    def _factor(self) -> Tensor:
        return weight_factor(self.innovation_covariance, self.least)

    @functools.cached_property
    def _inverse_factor(self) -> Tensor:
        return inverse_lower(self._factor).mul_(self.seen)

    @functools.cached_property
    def _standardised(self) -> Tensor:
        return product(self._inverse_factor, self.innovation)

    @functools.cached_property
    def whitener(self) -> Tensor:
        """L⁻¹, where L Lᵀ = S; zero for what is missing or not counted."""
        return self._inverse_factor * self.counted

    @functools.cached_property
    def whitened(self) -> Tensor:
        return self._standardised * self.counted

    @property
    def normal_scores(self) -> Tensor:
        """Residuals that are standard normal under the model."""
        if not self.censored:
            return self.whitened
        scores = self.censored.normal_score
        return self.whitened.where(scores.isnan(), scores * self.seen * self.counted)

    @functools.cached_property
    def robust_weight(self) -> Tensor:
        """1, except for an outlier, which it shrinks to the limit."""
        limit = OUTLIER + len(self.seen) ** 0.5
        return (limit**2 / self._standardised.square().sum(0)).clamp_max_(1).sqrt_()

    def negative_log_likelihood(self) -> Tensor:
        """Of the rows that are scored, and 0 for the others."""
        return self.negative_log_density().where(self.scored, 0)

    def negative_log_density(self) -> Tensor:
        """Less ½ log 2π for each component. Past the outliers' limit it grows as a logarithm."""
        squares = (self._standardised * self.robust_weight).square_().sum(0)
        logs = (diagonal(self._factor).log() * self.seen).sum(0)
        logs = logs + (self.censored.loss * self.seen).sum(0) if self.censored else logs
        if self.confined and not self.censored and self.exposure is None:
            noise = (
                diagonal(self.innovation_covariance) - diagonal(self.end.covariance)[self.recorded]
            )
            logs = logs + self.confined.excess(self.innovation, noise.clamp_min(0), self.seen)
        return logs + squares * (0.5 - self.robust_weight.log())

    @functools.cached_property
    def precision(self) -> Tensor:
        """S⁻¹ for the gain. The weights' floors would act as measurement noise here."""
        factor = clipped_cholesky(self.innovation_covariance, 1e-3 * self.least)
        return outer(inverse_lower(factor).mul_(self.seen).transpose(0, 1))

    @functools.cached_property
    def gain(self) -> Tensor:
        return product(self.end.covariance[: len(self.mean), self.recorded], self.precision)

    @functools.cached_property
    def score(self) -> Tensor:
        """S⁻¹ v, with the robust weight."""
        return product(self.precision, self.innovation * self.robust_weight)

    def updated(self) -> tuple[Tensor, Tensor]:
        """The states' mean and covariance, given this row too."""
        d, (mean, covariance, _, cumulants) = len(self.mean), self.end
        mean = mean[:d] + product(self.gain, self.innovation)
        rest = covariance[:d, :d] - product(self.gain, covariance[self.recorded, :d])
        if len(cumulants) and self.exposure is None:
            shift, widening = self._edgeworth_terms()
            mean, rest = mean + shift, rest + widening
        return mean, (rest + rest.transpose(0, 1)) / 2

    def _edgeworth_terms(self) -> tuple[Tensor, Tensor]:
        """What a skewed or peaked prediction adds to Kalman's update, to first order.

        The prediction is m + Σⱼ lⱼ sⱼ, for independent sⱼ with cumulants γ₃ and γ₄. With
        a = lᵀHᵀS⁻¹v, c = lᵀHᵀS⁻¹H l and k = (I − K H) l, each column adds
        k (γ₃ (a² − c) / 2 + γ₄ (a³ − 3 a c) / 6) to the mean, and k kᵀ (γ₃ a + γ₄ (a² − c) / 2) to
        the covariance. Without these, measurement noise biases a nonlinear drift at long steps.
        """
        d, root = len(self.mean), clipped_cholesky(self.end.covariance)
        skew, kurtosis = (
            standardised_cumulants(root, values, order).nan_to_num_(0)
            for order, values in enumerate(self.end.cumulants.split(d), 3)
        )
        seen = root[self.recorded]
        weighed = product(self.precision, seen)
        a = (weighed * self.innovation[:, None]).sum(0).clamp_(-EDGEWORTH, EDGEWORTH)
        c, kept = (weighed * seen).sum(0), root - product(self.gain, seen)
        second = (a.square() - c) / 2
        shift = product(kept, skew * second + kurtosis * a * (second - c) / 3)
        spread = (skew * a + kurtosis * second).clamp_(-0.5, 1)  # a variance must stay positive
        return shift, product(kept * spread, kept.transpose(0, 1))

    def update_maps(self) -> tuple[Tensor, Tensor]:
        """H, which picks the observed entries of `end`, and I − K H, which the update keeps."""
        whole = identity(len(self.end.mean), self.mean).expand(-1, -1, len(self.rows))
        picks = whole[self.recorded]
        return picks, whole[: len(self.mean)] - product(self.gain, picks)

    def midway(self, share: float) -> Tensor:
        """About the states' mean at this share of the interval, from m″ = A m′."""
        jacobian, move = self._capped_jacobian[0], self.end.mean[: len(self.mean)] - self.mean
        bend = product(jacobian, move) * (1 + stiffness(jacobian).square() / 16).rsqrt()
        return self.mean + (share * move - share * (1 - share) / 2 * bend) * self.followed

    def transfer(self, share: float) -> Tensor:
        """About ∂end / ∂state, for the state at this share of the interval."""
        free = self.free_transfer(share)
        return product(self.confined.transfer, free) if self.confined else free

    def free_transfer(self, share: float) -> Tensor:
        """The same as it would be without boundaries."""
        jacobian, largest = self._capped_jacobian
        states = exponential(jacobian * (1 - share), largest) * self.followed
        if self.exposure is None:
            return states
        exposed = (self.exposure / self.duration.clamp_min(1e-300)).clamp_min(1e-9)
        ahead = exposed.clamp_max(1 - share)  # the part of the exposure that is still to come
        blurred = exponential(jacobian * (1 - share - ahead / 2), largest)[: len(self.seen)]
        return torch.cat([states, blurred * (ahead / exposed * self.followed)])

    @functools.cached_property
    def stiffness(self) -> Tensor:
        """About how many of the flow's time scales each interval lasts."""
        return stiffness(self.end.integrated_jacobian[: len(self.mean)])

    @functools.cached_property
    def _capped_jacobian(self) -> tuple[Tensor, float]:
        """∫ A dt, capped so that no extreme interval swamps the rest; and its largest size."""
        jacobian, size = self.end.integrated_jacobian[: len(self.mean)], self.stiffness
        largest = float(size.nan_to_num(0).max())
        if largest < FASTEST:
            return jacobian, largest
        return jacobian * (FASTEST / size).clamp_max(1), FASTEST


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
            # An outlier throws a hidden state far out, where one row could outweigh all the rest.
            if len(step.mean) > len(step.seen):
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
