"""Wild values, such as a tracker's glitch, a misplaced decimal point or a code like −999."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from sdeid.data.tracks import Tracks

WILD = 8.0  # times the size that one step in twenty passes; 16 deviations for normal steps
LONE = 16.0  # times the median of the steps around it; 11 deviations for normal steps
REMAINING = 0.4  # the share of a leap that may be left after the row
NEIGHBOURS = 30
FEWEST_STEPS = 100


def without_spikes(tracks: Tracks) -> tuple[Tracks, int]:
    """Drop and count each row, or run of equal rows, that leaps far out and straight back.

    No diffusion does that, and one such row would decide the highest power in a fit.
    """
    if tracks.observations < FEWEST_STEPS:
        return tracks, 0
    within, usual = ~tracks.first[1:], tracks.usual_step
    gaps = (tracks.times.diff() / usual).clamp_min(1).sqrt()
    wild = torch.zeros_like(tracks.first)
    for values in tracks.states:
        steps = (values.diff() / gaps).where(within, 0).nan_to_num_(0)
        some = steps[:: 1 + len(steps) // 100_000].abs()
        if not some.any():
            continue
        heads = tracks.first | pad(values.diff() != 0, (1, 0))  # of the runs
        steps, limit = steps[heads[1:]], WILD * some[some > 0].nanquantile(0.95)
        wild |= _lone_leaps(steps, tracks.first[heads], limit)[heads.cumsum(0) - 1]
    if not wild.any():
        return tracks, 0
    kept = (~wild).nonzero()[:, 0]
    return tracks.among(kept, tracks.first[kept]), int(wild.sum())


def _lone_leaps(steps: Tensor, first: Tensor, limit: Tensor) -> Tensor:
    """Whether each value is reached and left by opposite steps past the limit, which are also far
    larger than the steps around them. Where the noise grows with the state, those are large too."""
    sizes, before, after = steps.abs(), pad(steps, (1, 0)), pad(steps, (0, 1))
    # At the end of a track there is only one leap to see.
    both = (pad(sizes > limit, (1, 0)) | first) & (pad(sizes > limit, (0, 1)) | first.roll(-1))
    # After a true jump the state relaxes, but takes back only a part of it in one step.
    undone = (before + after).abs() < REMAINING * before.abs().maximum(after.abs())
    rows = (both & (undone | (before * after == 0)) & (before != after)).nonzero()[:, 0]
    lone = torch.zeros_like(first)
    if len(rows):
        begins = (rows - NEIGHBOURS // 2).clamp_max(len(sizes) - NEIGHBOURS).clamp_min(0)
        around = sizes[(begins[:, None] + torch.arange(NEIGHBOURS)).clamp_max(len(sizes) - 1)]
        leaps = (before - after)[rows].abs() / ((before != 0).int() + (after != 0).int())[rows]
        lone[rows] = leaps > LONE * around.median(1).values
    return lone
