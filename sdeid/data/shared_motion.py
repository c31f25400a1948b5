"""A random walk that is added to all tracks at once, as by a microscope's stage.

Track i records y_i = x_i + s, with dx_i = f(x_i) dt + √G dW_i and ds = √S dB. Over one tick of the
clock, the mean of n tracks' changes less their drift is u, of variance (S + G/n) dt. Taking all of
u for the stage's would leave each track with G (1 − 1/n). Leaving the share

    β = √( (G/n) / (S + G/n) )

of it gives each track G, and no covariance with the others. The drift is a polynomial in the
state, fitted to the differences between tracks. Feeding it back keeps the error of s from growing
where the tracks are confined, which would blur their wells. The cost is a few passes over the rows.
"""

import functools
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
from numpy.polynomial import chebyshev

from sdeid.chance import critical_gain
from sdeid.data.digits import last_digit
from sdeid.data.tracks import Tracks

LEVEL = 1e-4  # of the tests for a shared walk, for a forcing, and for where the drift acts
NEGLIGIBLE = 0.02  # of G
FEWEST_TICKS = 30
LARGEST_SCORE = 6  # of one tick, whose χ² then keeps 97% of its mean
MOST_LINES = 12
PADDING = 16  # frequencies for each that the record resolves
DEGREE = 5
ROUNDS = 3


class SharedMotion(NamedTuple):
    variance: float  # S, for each unit of time
    error: float  # its standard error
    is_removed: bool  # not if the drift acts on the recorded position, as under a common noise


@dataclass(frozen=True)
class _Steps:
    """One state's steps from a tick of the shared clock to the next."""

    clock: np.ndarray  # (ticks + 1,)
    rows: np.ndarray  # at which each step begins
    ticks: np.ndarray
    positions: np.ndarray
    changes: np.ndarray

    @functools.cached_property
    def counts(self) -> np.ndarray:
        return self.sums(np.ones(len(self.ticks)))

    def sums(self, values: np.ndarray) -> np.ndarray:
        return np.bincount(self.ticks, values, len(self.clock) - 1)

    def means(self, values: np.ndarray) -> np.ndarray:
        return self.sums(values) / self.counts.clip(1)

    def apart(self, values: np.ndarray) -> np.ndarray:
        """The differences from each tick's mean, in which nothing shared is left."""
        return values - self.means(values)[self.ticks]


def without_shared_motion(
    tracks: Tracks, states: list[int]
) -> tuple[Tracks, dict[int, SharedMotion]]:
    """Test those states for a shared walk, and subtract it."""
    if tracks.starts < 2 or tracks.inputs_vary:
        return tracks, {}  # inputs that vary may be what moves the tracks together
    times, found = tracks.times.numpy(), {}
    stamps = (times / tracks.usual_step).round(4)
    _, heads, ticks, counts = np.unique(stamps, True, True, True)
    is_shared = counts > 1
    ticks = np.where(is_shared, is_shared.cumsum() - 1, -2)[ticks]
    is_step = (np.diff(ticks) == 1) & ~tracks.first[1:].numpy()
    if is_shared.sum() <= FEWEST_TICKS or is_step.sum() < tracks.observations / 2:
        return tracks, {}
    clock, rows = times[heads[is_shared]], np.flatnonzero(is_step)
    for j in states:
        values = tracks.states[j].numpy()
        own = rows[np.isfinite(values[rows] + values[rows + 1])]
        steps = _Steps(clock, own, ticks[own], values[own], values[own + 1] - values[own])
        forcing = _forcing(steps)
        if not _shares_a_walk(steps, forcing) or _share_their_rounding(steps):
            continue
        path, found[j] = _stage(steps, forcing)
        if found[j].is_removed:
            tracks = replace(tracks, states=tracks.states.clone())
            tracks.states[j] -= torch.from_numpy(np.interp(times, clock, path))
    return tracks, found


def _forcing(steps: _Steps) -> np.ndarray:
    """Sinusoids, as columns, for each line that stands out from the flat spectrum of a walk's
    changes. A flow and a trend are lines too."""
    changes = steps.means(steps.changes)
    ticks, waves = np.arange(len(changes)), np.zeros((len(changes), 0))
    for _ in range(MOST_LINES):
        power = np.abs(np.fft.rfft(_unforced(changes, waves), PADDING * len(ticks))) ** 2
        # Without a line the power is exponential, and its median is ln 2 of its mean.
        if power.max() <= np.median(power) / np.log(2) * np.log(len(ticks) / LEVEL):
            break
        phases = 2 * np.pi * ticks * power.argmax() / (PADDING * len(ticks))
        waves = np.c_[waves, np.cos(phases), np.sin(phases)]
    return waves


def _unforced(series: np.ndarray, forcing: np.ndarray) -> np.ndarray:
    return series - forcing @ np.linalg.lstsq(forcing, series, None)[0]


def _shares_a_walk(steps: _Steps, forcing: np.ndarray) -> bool:
    """Whether the tracks' second differences agree more than independent ones would.

    Differencing removes what is smooth. Each tick's (Σw)² / Σw² then has a mean of one whatever
    the tracks' own noise, and its cap keeps a few ticks from deciding.
    """
    common, counts = _unforced(steps.means(steps.changes), forcing), steps.counts
    apart = steps.apart(steps.changes)
    by_row = np.full(steps.rows.max(initial=0) + 2, np.nan)
    by_row[steps.rows] = apart + common[steps.ticks]
    bends = np.nan_to_num(by_row[steps.rows + 1] - by_row[steps.rows])
    is_informative = steps.sums(bends != 0) > 1
    if is_informative.sum() < FEWEST_TICKS:
        return False
    scores = steps.sums(bends)[is_informative] ** 2 / steps.sums(bends**2)[is_informative]
    # Its variance is 2 at most, and neighbouring ticks' scores correlate by a quarter.
    excess = (scores.clip(max=LARGEST_SCORE) - 1).sum() / np.sqrt(3 * len(scores))
    own = (apart**2).sum() / (counts - 1).clip(0).sum()
    shared = (counts * common**2 - own)[counts > 0].sum() / counts.sum()
    # Tracks that follow one deterministic path share changes that are smooth, unlike a walk's.
    is_rough = counts[1:] @ (common[1:] * common[:-1]) < counts @ common**2 / 2
    return bool(
        excess > np.sqrt(2 * critical_gain(LEVEL)) and shared > NEGLIGIBLE * own and is_rough
    )


def _share_their_rounding(steps: _Steps) -> bool:
    """Tracks that lie within a digit of each other are rounded alike."""
    grain = last_digit(steps.positions, np.abs(steps.changes).mean())
    return bool(np.mean(np.abs(steps.apart(steps.positions)) < grain) > 0.5)


def _stage(steps: _Steps, forcing: np.ndarray) -> tuple[np.ndarray, SharedMotion]:
    """The stage's position at each tick, and its S."""
    lengths, counts = np.diff(steps.clock), steps.counts
    innovations = common = _unforced(steps.means(steps.changes), forcing)
    path, is_compared = np.r_[0, common.cumsum()], counts > 1
    by_tick = np.split(steps.positions[steps.ticks.argsort()], counts.cumsum()[:-1].astype(int))
    for _ in range(ROUNDS):
        drift = _Drift.of(steps, steps.positions - path[steps.ticks])
        own = drift.squares.sum() / (counts - 1).clip(0).sum()
        excess = innovations**2 / lengths - drift.squares / (counts * (counts - 1)).clip(1)
        excess = excess[is_compared]
        left = np.sqrt(own / (counts * max(excess.mean(), 0) + own + np.finfo(float).tiny))
        innovations = np.zeros(len(lengths))
        for k, positions in enumerate(by_tick):
            if len(positions):
                mean_drift = np.interp(positions - path[k], *drift.curve).mean()
                innovations[k] = common[k] - mean_drift * lengths[k]
            path[k + 1] = path[k] + (1 - left[k]) * innovations[k]
        innovations = _unforced(innovations, forcing)
        path = np.r_[0, _unforced(np.diff(path), forcing).cumsum()]
    gain = (drift.squares.sum() - _Drift.of(steps, steps.positions).squares.sum()) / 2
    error = excess.std() / np.sqrt(len(excess))
    is_removed = bool(gain <= own * critical_gain(LEVEL))
    return path, SharedMotion(float(excess.mean()), float(error), is_removed)


class _Drift(NamedTuple):
    curve: tuple[np.ndarray, np.ndarray]  # positions, and the drift there less its mean
    squares: np.ndarray  # of the residuals, for each unit of time, summed at each tick

    @classmethod
    def of(cls, steps: _Steps, positions: np.ndarray) -> "_Drift":
        low, high = positions.min(), positions.max()
        roots = np.sqrt(np.diff(steps.clock))[steps.ticks]
        basis = chebyshev.chebvander(2 * (positions - low) / (high - low) - 1, DEGREE)
        design = np.stack([steps.apart(term) * roots for term in basis.T[1:]], axis=1)
        target = steps.apart(steps.changes) / roots
        weights = np.r_[0, np.linalg.lstsq(design.T @ design, design.T @ target, None)[0]]
        grid = np.linspace(-1, 1, 200)
        values = chebyshev.chebval(grid, weights) - (basis @ weights).mean()
        squares = steps.sums((target - design @ weights[1:]) ** 2)
        return cls((low + (grid + 1) / 2 * (high - low), values), squares)
