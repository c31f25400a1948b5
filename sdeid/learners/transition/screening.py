"""A fit's residuals as one series, on which a mixture can be tried cheaply."""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from sdeid.data.tracks import Tracks
from sdeid.learners.transition.penalty import PART, linear_term
from sdeid.models.fitted import FittedSDE
from sdeid.models.terms import Terms
from sdeid.sde import formulas
from sdeid.sde.matrices import lower_triangle
from sdeid.statespace.innovations import Innovations

MOST_ROWS, STRETCH = 30_000, 1000
SPANS = (4, 16, 64, 256, 1024)  # rows, over which a regime may last
ECHO = 3  # rows, in which one bad measurement still shows
LAGS = 4
RIDGE = 1e-9
SERIES_TERMS = 8  # about as many as a smooth drift pays for
LEAST_VARIANCE = 1e-3  # of a regime, beside the fit's


class Adjustment(NamedTuple):
    """What a regime needs of each state's equation: f + level + slope · x, and G times a factor.
    Each is (regimes, states)."""

    levels: Tensor
    slopes: Tensor
    factors: Tensor
    rows: Tensor  # the effective number that it rests on


@dataclass(frozen=True)
class Series:
    """A change δ of a state's drift moves the mean of its residual by `leverage` · δ."""

    tracks: Tracks
    values: Tensor  # (states, n): standard normal under the fit; 0 where not present
    present: Tensor
    deviations: Tensor  # of the moves that the values stand for
    leverage: Tensor
    points: Tensor  # (variables, n)
    places: list[int]  # of the states in the model
    weight: float  # the rows that each stands for
    linear: bool = False  # whether the values hold what each state's own terms explained
    constant: Tensor | None = None  # the entries of a constant G, if they are measured by that
    bonus: float = 0.0  # what either change adds to a gain, with the penalties that it spares

    @classmethod
    def of(cls, innovations: Innovations, sde: FittedSDE, every_row: bool = False) -> Series:
        tracks, whole = innovations.tracks, len(innovations.tracks.times)
        rows: Tensor | slice = slice(None)
        if whole > 1.5 * MOST_ROWS and not every_row:
            rows = torch.arange(whole, device=tracks.times.device)
            rows = rows[rows // STRETCH % round(whole / MOST_ROWS) == 0]
            tracks = tracks.among(rows, rows.diff(prepend=rows[:1]) != 1)
        present, count = innovations.present[:, rows], len(innovations.present)
        deviations = innovations.variances[:count, rows].clamp_min(0).sqrt()
        leverage = (innovations.duration[rows] / deviations).nan_to_num(0, 0, 0) * present
        points = sde.structure.wrapped(innovations.origin[:, rows])
        values, places = innovations.whitened[:, rows], sde.structure.unknown[:count]
        return cls(
            tracks, values, present, deviations, leverage, points, places, whole / len(tracks.times)
        )

    @functools.cached_property
    def count(self) -> float:
        return float(self.present.amax(0).sum())

    @functools.cached_property
    def states(self) -> Tensor:
        """Each less its mean."""
        return self.points[self.places] - self.centres

    @functools.cached_property
    def centres(self) -> Tensor:
        return self.mean(self.points[self.places])

    def mean(self, values: Tensor) -> Tensor:
        return (values * self.present).sum(1, keepdim=True) / self.present.sum(1, keepdim=True)

    @functools.cached_property
    def loss(self) -> float:
        """The negative log-likelihood with one regime, less ½ for each value."""
        return float(self.present.sum(1) @ self.mean(self.values.square())[:, 0].log()) / 2

    def running_sums(self, values: Tensor, span: int) -> Tensor:
        """Over so many rows before each, within its track."""
        rows = torch.arange(values.shape[1], device=values.device)
        totals = values.cumsum(1) - values
        return totals - totals[:, (rows - span).maximum(self._heads)]

    def persists(self, values: Tensor) -> bool:
        """Whether any of these, (k, n), follows its own recent sum. That is the score test for a
        mean that wanders, and it holds whatever the distribution of each row."""
        echo = self.running_sums(values, ECHO)
        terms = (values * (self.running_sums(values, ECHO + span) - echo) for span in SPANS)
        z = torch.stack([t.sum(1) / t.norm(dim=1) for t in terms]).nan_to_num(0).clamp_min(0)
        gain = float(z.max()) ** 2 / 2
        # Memory makes both persist too, and is cheaper to model first where it explains far more.
        return gain > PART + math.log(z.numel()) and gain > self.memory_gain / 5

    @functools.cached_property
    def size_signs(self) -> Tensor:
        """The scores for the noise's size. They are capped, so that a jump counts for little."""
        squares = self.values.square().clamp_max(9)
        squares = (squares - self.mean(squares)) * self.present
        return torch.cat([squares.sum(0, keepdim=True), squares]) if len(squares) > 1 else squares

    @functools.cached_property
    def drift_signs(self) -> Tensor:
        """The scores for the drift's level, and for its slope."""
        return torch.cat([self.values, self.values * self.states])

    @functools.cached_property
    def memory_gain(self) -> float:
        """What an autoregression of the values gains, as inertia or a hidden state would."""
        lags = torch.stack([self.values.roll(k, 1) for k in range(1, LAGS + 1)], dim=1)
        links = lags @ self.values[..., None]
        explained = (links * (torch.linalg.pinv(lags @ lags.mT) @ links)).sum((1, 2))
        return -float(self.present.sum(1) @ (1 - explained / self.values.square().sum(1)).log()) / 2

    def moments(self) -> Tensor:
        """The terms of the sums that `adjustment` takes: (7, states, n)."""
        level, slope, z = self.leverage, self.leverage * self.states, self.values
        pairs = (level, level), (level, slope), (slope, slope), (level, z), (slope, z), (z, z)
        return torch.stack([self.present, *(a * b for a, b in pairs)])

    def adjustment(self, sums: Tensor) -> Adjustment:
        """By least squares, from weighted sums of the moments: (7, states, regimes)."""
        rows, aa, ab, bb, az, bz, zz = sums.mT
        aa, bb = aa * (1 + RIDGE), bb * (1 + RIDGE)
        determinant = aa * bb - ab.square() + 1e-300
        levels, slopes = (bb * az - ab * bz) / determinant, (aa * bz - ab * az) / determinant
        factors = (zz - levels * az - slopes * bz) / rows.clamp_min(1e-9)
        return Adjustment(levels, slopes, factors.clamp_min(LEAST_VARIANCE), rows)

    def log_densities(self, regimes: Adjustment) -> Tensor:
        """(n, regimes), with ½ added for each value."""
        levels, slopes, factors = (values[..., None] for values in regimes[:3])
        misses = self.values - self.leverage * (levels + slopes * self.states)
        return ((1 - misses.square() / factors - factors.log()) * self.present).sum(1).T / 2

    def linearised(self, sde: FittedSDE) -> list[Series]:
        """With each state's own terms put back into its residuals, if any are not linear. Two
        regimes with different resting points can pass for a double well."""
        count = sum(_curved(f, sde, j) for f, j in self._drifts(sde))
        if self._is_series(sde):
            count = SERIES_TERMS if self._has_two_wells(sde) else 0
        if not count:
            return []
        rest = self._without_own(sde).kramers_moyal(self.points, "drift")
        own = (sde.kramers_moyal(self.points, "drift") - rest)[: len(self.values)]
        values, bonus = self.values + self.leverage * own, count * math.log(self.count) / 2
        return [replace(self, values=values, linear=True, bonus=bonus)]

    def flattened(self, sde: FittedSDE) -> list[Series]:
        """Measured by a constant G, if the fit's varies. Loud stretches reach further than quiet
        ones, so a noise that changes with time passes for one that grows outward."""
        noises = sde.noise_functions
        count = sum(
            int(f.theta[1:].count_nonzero()) if f.symbolic else SERIES_TERMS for f in noises
        )
        if not count:
            return []
        entries, counted = sde.kramers_moyal(self.points, "noise"), self.present.amax(0) > 0
        constant = entries[:, counted].mean(1)
        rows = [j * (j + 3) // 2 for j in range(len(self.values))]
        roots = (
            (entries / constant[:, None])[rows].where(self.present > 0, 1).clamp_min(1e-6).sqrt()
        )
        bonus = float(roots.log().sum()) + count * math.log(self.count) / 2
        values, leverage = self.values * roots, self.leverage * roots
        return [replace(self, values=values, leverage=leverage, constant=constant, bonus=bonus)]

    def simplified(self, sde: FittedSDE) -> FittedSDE:
        """The SDE, which is made of terms, without those that this series does without."""
        if self.constant is not None:
            thetas = (torch.zeros_like(f.theta) for f in sde.noise_functions)
            pairs = zip(thetas, self.constant, strict=True)
            theta = torch.cat(
                [own.index_fill(0, own.new_zeros(min(1, len(own))).long(), c) for own, c in pairs]
            )
            return sde.with_theta(theta, "noise")
        return self._without_own(sde) if self.linear else sde

    def adjusted(self, sde: FittedSDE, regimes: Adjustment, regime: int) -> FittedSDE:
        """The same with one regime's adjustment."""
        sde = self.simplified(sde)
        drifts = list(sde.drift_functions)
        for k, (terms, j) in enumerate(self._drifts(sde)):
            level, slope = float(regimes.levels[regime, k]), float(regimes.slopes[regime, k])
            theta, name = terms.theta.clone(), sde.structure.states[j]
            if slope and (place := linear_term(terms, name)) is not None:
                term = formulas.read(terms.library[place], terms.variables)
                level -= slope * float(term.subs(formulas.symbol(name), float(self.centres[k])))
                theta[place] += slope
            theta[0] += level
            drifts[k] = replace(terms, theta=theta)
        return with_scaled_noise(sde.with_functions(drifts, "drift"), regimes.factors[regime])

    def _is_series(self, sde: FittedSDE) -> bool:
        """Whether the drift has no formula, and is a function of the one state."""
        return len(sde.structure.unknown) == 1 and not sde.drift_functions[0].symbolic

    def _has_two_wells(self, sde: FittedSDE) -> bool:
        """Whether the one state's drift changes its sign three times along it."""
        points = self.points[:, self.present[0] > 0]
        drift = sde.kramers_moyal(points[:, points[self.places[0]].argsort()], "drift")[0]
        return int((drift.sign().diff() != 0).sum()) >= 3

    def _drifts(self, sde: FittedSDE) -> list[tuple[Terms, int]]:
        pairs = zip(sde.drift_functions, self.places, strict=False)
        return [(terms, j) for terms, j in pairs if isinstance(terms, Terms)]

    def _without_own(self, sde: FittedSDE) -> FittedSDE:
        drifts = [f.zeroed() if self._is_series(sde) else f for f in sde.drift_functions]
        for k, (terms, j) in enumerate(self._drifts(sde)):
            others = [not own for own in _own(terms, sde.structure.states[j])]
            drifts[k] = replace(terms, theta=terms.theta * terms.theta.new_tensor(others))
        return sde.with_functions(drifts, "drift")

    @functools.cached_property
    def _heads(self) -> Tensor:
        first = self.tracks.first
        return torch.arange(len(first), device=first.device).where(first, 0).cummax(0).values


def with_scaled_noise(sde: FittedSDE, factors: Tensor) -> FittedSDE:
    """With the variances of the first noisy states times these factors. G is made of terms."""
    roots = factors.new_ones(len(sde.structure.unknown))
    roots[: len(factors)] = factors.sqrt()
    pairs = zip(sde.noise_functions, lower_triangle(roots[:, None] * roots), strict=True)
    return sde.with_functions([replace(f, theta=f.theta * scale) for f, scale in pairs], "noise")


def _own(terms: Terms, state: str) -> list[bool]:
    """Whether each term is a function of this state alone."""
    others = set(terms.variables) - {state}
    return [not others & set(formulas.NAME.findall(term)) for term in terms.library]


def _curved(terms: Terms, sde: FittedSDE, j: int) -> int:
    name = sde.structure.states[j]
    if (place := linear_term(terms, name)) is None:
        return 0
    used = zip(_own(terms, name), terms.theta.tolist(), strict=True)
    return sum(own and value != 0 for k, (own, value) in enumerate(used) if k not in (0, place))
