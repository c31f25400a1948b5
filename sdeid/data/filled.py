"""Values that were not measured, but filled in by straight lines or by holding the last one."""

from dataclasses import replace

import numpy as np
import torch

from sdeid.data.digits import last_digit
from sdeid.data.tracks import Tracks

NEAR = 5  # times the rounding
FLOAT_ERROR = 1e-12  # of a value
LOOKED_AT = 50_000  # rows, to tell whether any are filled
FEWEST = 20  # filled values, and measured steps
SIGNIFICANT = 3  # standard errors of a correlation
STRAIGHT = 0.8  # of the hits; the others lie by a measured value that was a hit by chance


def without_filled(tracks: Tracks) -> tuple[Tracks, int, int]:
    """Drop the filled rows, and empty a state's own filled values in the others. Count both.

    A value is filled if it equals the one before, or lies on the line through its neighbours to
    within the rounding. Measured values do that by chance, but then NEAR times as many miss
    narrowly. So the hits must outnumber those narrow misses, and most misses must be wide. That
    must also hold next to the hits, or they only mark where the noise is weak.
    """
    some = tracks.some(LOOKED_AT)
    if not any(_filled(values, some)[0].any() for values in some.states.numpy()):
        return tracks, 0, 0
    found = [_filled(values, tracks) for values in tracks.states.numpy()]
    is_filled = torch.from_numpy(np.stack([hits for hits, _ in found]))
    is_dropped = (is_filled | tracks.states.isnan()).all(0)
    is_filled &= ~is_dropped
    is_filled &= (is_filled.sum(1) >= torch.tensor([needed for _, needed in found]))[:, None]
    states, kept = tracks.states.masked_fill(is_filled, torch.nan), (~is_dropped).nonzero()[:, 0]
    tracks = replace(tracks, states=states).among(kept, tracks.first[kept])
    return tracks, int(is_dropped.sum()), int(is_filled.sum())


def _filled(values: np.ndarray, tracks: Tracks) -> tuple[np.ndarray, int]:
    """Which values are filled, and how many it takes to rule out chance."""
    steps = np.diff(tracks.times.numpy(), prepend=np.nan)
    steps[tracks.first.numpy() | (steps == 0)] = np.nan
    changes = np.where(np.isnan(steps), np.nan, np.diff(values, prepend=np.nan))
    sizes = np.abs(changes)
    is_filled, needed = np.zeros(len(values), bool), FEWEST
    if not len(moves := sizes[sizes > FLOAT_ERROR * np.abs(values)]):
        return is_filled, needed
    # A grain such as 0.25 or one pixel is no digit, but no move is smaller. The digits are judged
    # by the smallest moves, since the values may span many decades.
    digits = last_digit(values, np.quantile(moves, 0.01)).clip(moves.min())
    grain = _widest_nearby(digits)
    coarseness = (_widest_nearby(_spacing(values, sizes > 0)) / grain).clip(1)
    slopes = changes / steps
    bends = np.abs(np.roll(slopes, -1) - slopes) / (1 / steps + 1 / np.roll(steps, -1))
    is_free = ~_at_limit(values, sizes)
    for misses, tolerance in ((sizes / grain, 0), (bends / grain, 1)):
        is_hit, is_miss = (misses <= tolerance) & is_free, misses > tolerance
        is_wide, is_beside = misses > (tolerance + NEAR) * coarseness, _widest_nearby(is_hit)
        narrow, is_new = int((is_miss & ~is_wide).sum()), is_hit & ~is_filled
        if min(is_new.sum(), is_wide.sum()) < FEWEST + narrow:
            continue
        if (is_wide & is_beside).sum() <= 2 * (is_miss & ~is_wide & is_beside).sum():
            continue
        if tolerance == 0 and _moves_by_jumps(sizes, is_hit):
            break
        if tolerance == 0 or _is_straight(values, np.nancumsum(steps), is_new, grain):
            is_filled, needed = is_filled | is_hit, max(needed, FEWEST + narrow)
    return is_filled, needed


def _widest_nearby(values: np.ndarray) -> np.ndarray:
    return np.maximum(values, np.maximum(np.roll(values, 1), np.roll(values, -1)))


def _spacing(values: np.ndarray, has_moved: np.ndarray) -> np.ndarray:
    """The gap to the next level, at levels that keep being reached, as a count's logarithms are."""
    levels, which = np.unique(values, return_inverse=True)
    gaps = np.diff(levels, prepend=np.nan, append=np.nan)
    return np.where(np.bincount(which, has_moved) > 2, np.fmin(gaps[1:], gaps[:-1]), 0)[which]


def _moves_by_jumps(sizes: np.ndarray, is_held: np.ndarray) -> bool:
    """Whether the state truly waits, as a count or a price does, and then jumps.

    Its waits then scatter as geometric ones do. And while a state that goes on behind a held value
    is further away after a longer wait, a jump is not.
    """
    rows = np.flatnonzero(~is_held)
    waits, jumps = np.diff(rows), sizes[rows[1:]]
    waits, jumps = waits[jumps > 0], jumps[jumps > 0]
    if (waits > 1).sum() < FEWEST or waits.var() < waits.mean() * (waits.mean() - 1) / 2:
        return False
    growth = np.cov(np.log(waits), jumps)[0, 1] * np.sqrt(len(waits))
    return bool(growth <= SIGNIFICANT * np.log(waits).std() * jumps.std())


def _is_straight(
    values: np.ndarray, times: np.ndarray, hits: np.ndarray, grain: np.ndarray
) -> bool:
    """Whether runs of hits lie on the line between their ends, which a smooth curve leaves."""
    rows = np.flatnonzero(~hits)
    after = np.searchsorted(rows, np.flatnonzero(hits))
    a, b = rows[after - 1], rows[after]
    line = values[a] + (values[b] - values[a]) * (times[hits] - times[a]) / (times[b] - times[a])
    rounding = np.maximum(grain[hits], np.maximum(grain[a], grain[b]))
    return bool(np.mean(np.abs(values[hits] - line) <= rounding) > STRAIGHT)


def _at_limit(values: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """A state that stays at zero or an extreme, often or long, is clipped, absorbed or at rest."""
    at_limit = np.zeros(len(values), bool)
    for limit in (np.nanmin(values), np.nanmax(values), 0):
        there = sizes[values == limit]
        if (there > 0).sum() > 2 or FEWEST * (there == 0).sum() > (sizes == 0).sum():
            at_limit |= values == limit
    return at_limit
