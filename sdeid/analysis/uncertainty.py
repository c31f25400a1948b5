"""Models drawn from the uncertainty of a fit's parameters, and the intervals that they give."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import scipy
import torch
from torch import Tensor

from sdeid.analysis.held import Array
from sdeid.chance import Z95
from sdeid.sde.base import SDE

NUDGE = 0.02  # in standard deviations: the step of a finite difference
MOST_AXES = 48  # beyond which random draws stand in for one along each axis
SAMPLED = 24

Compute = Callable[[SDE], Any]


@dataclass(frozen=True)
class Quantity:
    """A value and its 95% interval. For a true system all three are equal, unless it had to be
    simulated. An end that the data leave open is infinite."""

    value: float
    low: float
    high: float

    @classmethod
    def spanning(cls, value: float, *ends: float) -> Quantity:
        return cls(float(value), float(min(value, *ends)), float(max(value, *ends)))

    def reciprocal(self) -> Quantity:
        return Quantity(*(1 / x if x else math.inf for x in (self.value, self.high, self.low)))

    def __float__(self) -> float:
        return self.value

    def __str__(self) -> str:
        """To two digits of the distance to the nearer end."""
        gaps = [abs(end - self.value) for end in (self.low, self.high)]
        gap = min((gap for gap in gaps if 0 < gap < math.inf), default=0.0)
        if self.low == self.high or math.isinf(self.value):
            return f"{self.value:.6g}"
        scale = max(abs(self.value), gap, 1e-300)
        digits = min(2 + math.floor(math.log10(scale / (gap or scale / 10)) + 0.5), 12)
        value, low, high = (
            f"{float(f'{x:.{digits}g}'):.12g}" for x in (self.value, self.low, self.high)
        )
        return f"{value} (95%: {low} to {high})"


INFINITE = Quantity(math.inf, math.inf, math.inf)


def covariance_root(covariance: Tensor) -> Tensor:
    """An R with R Rᵀ equal to it, and no more columns than its rank."""
    scale = covariance.diagonal().clamp_min(1e-300).sqrt()
    variances, axes = torch.linalg.eigh(covariance / scale / scale[:, None])
    return (scale[:, None] * axes * variances.clamp_min(0).sqrt())[:, variances > 1e-12]


@dataclass(frozen=True)
class Uncertainty:
    """Gaussian parameters: `model(z)` is a draw if z is standard normal, with `rank` entries.

    An interval needs no more than a few such models, well placed.
    """

    model: Callable[[Array], SDE]
    rank: int = 0

    @classmethod
    def of(cls, build: Callable[[Tensor], SDE], mean: Tensor, covariance: Tensor) -> Uncertainty:
        """`build` makes the model that has the given parameters."""
        root = covariance_root(covariance)
        return cls(lambda z: build(mean + root @ torch.from_numpy(z)), root.shape[1])

    @functools.cached_property
    def centre(self) -> SDE:
        return self.model(np.zeros(self.rank))

    def draws(self, count: int, seed: int) -> list[SDE]:
        normals = np.random.default_rng(seed).standard_normal((count, self.rank))
        return [self.model(z) for z in normals]

    def given_zero(self, compute: Compute, level: float) -> Uncertainty | None:
        """Among the models for which some numbers, linear in the parameters, are zero. None if the
        data rule those out at this significance level."""
        values = compute(self.centre)
        slopes = (self.responses(compute) - values).T / NUDGE
        sizes = np.linalg.norm(slopes, axis=1) + 1e-300
        slopes, values = slopes / sizes[:, None], values / sizes
        nearest, free = (
            -np.linalg.pinv(slopes, 1e-9) @ values,
            scipy.linalg.null_space(slopes, 1e-9),
        )
        if not scipy.stats.chi2.sf(nearest @ nearest, self.rank - free.shape[1]) > level:
            return None
        return Uncertainty(lambda z: self.model(nearest + free @ z), free.shape[1])

    @functools.cached_property
    def _nudged(self) -> list[SDE]:
        return [self.model(NUDGE * axis) for axis in np.eye(self.rank)]

    def responses(self, compute: Compute) -> Array:
        """The values a small step along each axis, (rank, ...)."""
        return np.array([compute(model) for model in self._nudged])

    def along_steepest(self, compute: Compute, deviations: Array) -> tuple[float, Array]:
        """A number at the centre, and at so many deviations along its gradient.

        These are its quantiles if it is any increasing function of one combination of the
        parameters, however skewed (Hasofer and Lind's first-order method). Costs a solve an axis.
        """
        centre = float(compute(self.centre))
        with np.errstate(invalid="ignore"):
            slopes = np.nan_to_num(self.responses(compute) - centre, posinf=0, neginf=0)
        if not slopes.any():
            return centre, np.full(len(deviations), centre)
        slopes /= np.abs(slopes).max()
        axis = slopes / np.linalg.norm(slopes)
        return centre, np.array([compute(self.model(z * axis)) for z in deviations])

    def ends(self, compute: Compute) -> Array:
        """Of a number's 95% interval."""
        return self.along_steepest(compute, np.array([-Z95, Z95]))[1]

    def linear_ends(self, compute: Compute) -> Array:
        """The same, (2, ...), for numbers that are about linear in the parameters."""
        centre = np.asarray(compute(self.centre))
        if self.rank <= MOST_AXES:
            moves = self.responses(compute).reshape(-1, *centre.shape) - centre
            reach = Z95 * np.sqrt(np.square(moves).sum(0)) / NUDGE
        else:
            normals = np.random.default_rng(0).standard_normal((SAMPLED, self.rank))
            reach = (
                sampled_reach([compute(self.model(NUDGE * z)) - centre for z in normals]) / NUDGE
            )
        return np.stack([centre - reach, centre + reach])

    def spread_and_bias(self, compute: Compute) -> tuple[float, float]:
        """The variance of a number's linear part, and the mean of its quadratic part."""
        centre, steps, share = compute(self.centre), np.eye(self.rank), 1.0
        if self.rank > MOST_AXES:
            steps, share = (
                np.random.default_rng(0).standard_normal((SAMPLED, self.rank)),
                1 / SAMPLED,
            )
        ahead, behind = (np.array([compute(self.model(k * z)) for z in steps]) for k in (0.5, -0.5))
        linear, quadratic = ahead - behind, 2 * (ahead + behind - 2 * centre)
        return share * float(linear @ linear), share * float(quadratic.sum())


def sampled_reach(misses: Any) -> Array:
    """Half of a 95% interval, from a few independent errors along the first axis."""
    return scipy.stats.t.ppf(0.975, len(misses)) * np.sqrt(np.square(misses).mean(0))
