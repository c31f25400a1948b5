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


def without_filled(tracks: Tracks) -> tuple[Tracks, int, int]:
    """Drop the filled rows, and empty a state's own filled values in the others. Count both.

    A value is filled if it equals the one before, or lies on the line through its neighbours to
    within the rounding. Measured values do that by chance, but then NEAR times as many miss
    narrowly. So the hits must outnumber those narrow misses, and most misses must be wide.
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
    grain = np.maximum(digits, np.maximum(np.roll(digits, 1), np.roll(digits, -1)))
    slopes = changes / steps
    bends = np.abs(np.roll(slopes, -1) - slopes) / (1 / steps + 1 / np.roll(steps, -1))
    is_free = ~_at_limit(values, sizes)
    for misses, tolerance in ((sizes / grain, 0), (bends / grain, 1)):
        is_hit, is_miss = (misses <= tolerance) & is_free, misses > tolerance
        narrow = int((is_miss & (misses <= tolerance + NEAR)).sum())
        wide = np.count_nonzero(is_miss) - narrow
        if (is_hit & ~is_filled).sum() >= FEWEST + narrow and wide >= FEWEST + narrow:
            is_filled, needed = is_filled | is_hit, max(needed, FEWEST + narrow)
    return is_filled, needed


def _at_limit(values: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """A state that stays at an extreme which it keeps reaching is clipped, absorbed or at rest."""
    at_limit = np.zeros(len(values), bool)
    for extreme in (np.nanmin(values), np.nanmax(values)):
        if np.count_nonzero((values == extreme) & (sizes > 0)) > 2:
            at_limit |= values == extreme
    return at_limit
