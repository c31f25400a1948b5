"""A Gaussian filter: each observation's mean and covariance, given those before it."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from sdeid.data.tracks import Tracks
from sdeid.learners.transition.blur import carry_exposed
from sdeid.learners.transition.estimate import Estimate
from sdeid.learners.transition.resolution import Resolution
from sdeid.learners.transition.windows import Windows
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
from sdeid.statespace.propagation import Carried, Propagator

STRETCH = 6.0
WILD = 7.0  # deviations


@dataclass(frozen=True)
class Step:
    """One interval of every window. Under blur, the exposure's means follow the states in `end`."""

    rows: Tensor  # at which it ends
    counted: Tensor
    duration: Tensor
    exposure: Tensor | None
    inputs: Tensor
    mean: Tensor  # of the states, at its beginning
    covariance: Tensor
    end: Carried
    seen: Tensor  # (recorded, n): 1 where a component is present
    innovation: Tensor  # v: observed less predicted; 0 where missing
    spread: Tensor  # S: its covariance
    resolution: Resolution

    @property
    def recorded(self) -> slice:
        """The entries of `end` that the instrument sees."""
        return slice(len(self.seen)) if self.exposure is None else slice(len(self.mean), None)

    @functools.cached_property
    def factor(self) -> Tensor:
        return self.resolution.factor(self.spread)

    @functools.cached_property
    def whitener(self) -> Tensor:
        """L⁻¹ for the weights; zero for what is missing or not counted."""
        return inverse_lower(self.factor).mul_(self.seen * self.counted)

    @functools.cached_property
    def whitened(self) -> Tensor:
        return product(self.whitener, self.innovation)

    @functools.cached_property
    def trust(self) -> Tensor:
        """1, except for an innovation far beyond any diffusion's: what shrinks it to that limit."""
        limit = WILD + len(self.seen) ** 0.5
        return (limit**2 / self.whitened.square().sum(0)).clamp_max_(1).sqrt_()

    def surprise(self) -> Tensor:
        """−log density, less ½ log 2π a component. Past the limit it grows as a logarithm."""
        squares = (self.whitened * self.trust).square_().sum(0)
        logs = (diagonal(self.factor).log() * self.seen).sum(0) * self.counted
        return logs + squares * (0.5 - self.trust.log())

    @functools.cached_property
    def precision(self) -> Tensor:
        """S⁻¹ for the gain. A floor here would act as measurement noise."""
        least = 1e-4 * self.resolution.usual.sqrt()[:, None]
        return outer(
            inverse_lower(clipped_cholesky(self.spread, least)).mul_(self.seen).transpose(0, 1)
        )

    @functools.cached_property
    def gain(self) -> Tensor:
        return product(self.end.covariance[: len(self.mean), self.recorded], self.precision)

    def updated(self) -> tuple[Tensor, Tensor]:
        """The states' mean and covariance, given this observation too."""
        d, (mean, covariance, _) = len(self.mean), self.end
        rest = covariance[:d, :d] - product(self.gain, covariance[self.recorded, :d])
        return mean[:d] + product(self.gain, self.innovation), (rest + rest.transpose(0, 1)) / 2

    def midway(self, share: float) -> Tensor:
        """About the states' mean at this share of the interval, from m″ = A m′."""
        stretch, move = self._tamed[0], self.end.mean[: len(self.mean)] - self.mean
        bend = product(stretch, move) * (1 + stiffness(stretch).square() / 16).rsqrt()
        return self.mean + share * move - share * (1 - share) / 2 * bend

    @functools.cached_property
    def _tamed(self) -> tuple[Tensor, float]:
        """∫ A dt, capped so that no stray interval swamps the rest; and its largest size."""
        stretch = self.end.integrated_jacobian[: len(self.mean)]
        size = stiffness(stretch)
        largest = float(size.nan_to_num(0).max())
        return stretch if largest < STRETCH else stretch * (STRETCH / size).clamp_max(1), min(
            largest, STRETCH
        )

    def transfer(self, share: float) -> Tensor:
        """About ∂end / ∂state, for the state at this share of the interval."""
        stretch, largest = self._tamed
        states = exponential(stretch * (1 - share), largest)
        if self.exposure is None:
            return states
        lit = (self.exposure / self.duration.clamp_min(1e-300)).clamp_min(1e-9)
        ahead = lit.clamp_max(1 - share)  # the part of the exposure that is still to come
        blurred = exponential(stretch * (1 - share - ahead / 2), largest)[: len(self.seen)]
        return torch.cat([states, blurred * (ahead / lit)])


@dataclass(frozen=True)
class Filter:
    """The continuous–discrete unscented Kalman filter. Complete, exact observations of every state
    leave it nothing to remember: its windows are then single steps, and it has no `prior`."""

    tracks: Tracks
    estimate: Estimate
    resolution: Resolution
    prior: tuple[Tensor, Tensor] | None  # each state's mean and variance over all the data

    def steps(self, windows: Windows) -> Iterator[Step]:
        (rows, counted), tracks, instrument = windows.rows(), self.tracks, self.estimate.instrument
        mean, covariance = self._first(rows[0])
        for k in range(1, len(rows)):
            duration = tracks.times[rows[k]] - tracks.times[rows[k - 1]]
            inputs = tracks.inputs[:, rows[k - 1]]
            end = self._sound(
                carry_exposed(self._propagator, instrument, mean, covariance, inputs, duration)
            )
            exposure = duration.clamp_max(instrument.exposure) if instrument.exposure else None
            strayed = self._propagator.strayed(end)
            if strayed.any():  # whether one does is known before its innovation, so this is fair
                end = self._held(end, strayed, mean)
            values = tracks.states[:, rows[k]]
            seen = (values.isfinite() & (duration > 0)).to(values)
            part = slice(len(seen)) if exposure is None else slice(len(mean), None)
            innovation, spread = values - end.mean[part], end.covariance[part, part]
            if self.prior:
                innovation = innovation.where(seen > 0, 0)
                spread = (spread + instrument.noise.diag()[..., None]) * outer(seen[:, None])
                spread += identity(len(seen), seen) * (1 - seen) * self.resolution.usual[:, None]
            step = Step(
                rows[k], counted[k] & ~strayed, duration, exposure, inputs, mean, covariance,
                end, seen, innovation, spread, self.resolution,
            )  # fmt: skip
            yield step
            if k + 1 < len(rows):
                mean, covariance = step.updated()
                mean = self._propagator.within_reach(mean)

    def _first(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        values, d = self.tracks.states[:, rows], self.estimate.model.structure.dimension
        if not self.prior:
            return values, values.new_zeros(d, d, len(rows))
        mean, variance = (moment[:, None].repeat(1, len(rows)) for moment in self.prior)
        seen, noise = slice(len(values)), self.estimate.instrument.noise[:, None]
        trust = (1 - noise / variance[seen]).clamp_min(0.1) * values.isfinite()
        mean[seen] += trust * (values - mean[seen]).nan_to_num()
        variance[seen] *= 1 - trust
        return mean, identity(d, values) * variance

    def _held(self, end: Carried, strayed: Tensor, start: Tensor) -> Carried:
        """Those that strayed stay where they were, at rest, with a wide spread for the next row."""
        wide, recorded = 100 * self.resolution.usual, len(self.resolution.usual)
        hidden = self.prior[1][recorded:] if self.prior else wide[:0]
        mean = torch.cat([start[:recorded], 0 * start[recorded:], start[:recorded]])
        variances = torch.cat([wide, hidden, wide])[: len(end.mean)]
        held = (
            mean[: len(end.mean)],
            variances.diag()[..., None],
            torch.zeros_like(end.integrated_jacobian),
        )
        return Carried(*(a.where(strayed, b) for a, b in zip(held, end, strict=True)))

    def _sound(self, carried: Carried) -> Carried:
        """A filter cannot go on from a negative variance, which a trial G may give."""
        if not self.prior or (diagonal(carried.covariance) >= 0).all():
            return carried
        return carried._replace(covariance=outer(clipped_cholesky(carried.covariance)))

    @functools.cached_property
    def _propagator(self) -> Propagator:
        return self.resolution.propagator(self.estimate.model)
