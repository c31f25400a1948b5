"""Turn measured tracks into the ensembles that the moment learners read, where they allow it."""

import torch
from torch import Tensor

from sdeid.data.ensemble import Ensemble
from sdeid.data.partition import equal_cells
from sdeid.data.tracks import Tracks

TIME_TOLERANCE = 1e-6


def repeated_starts(tracks: Tracks, timed: bool) -> Ensemble | None:
    """Whole tracks, grouped by their start. They must be complete, and all seen at the same times.

    Each start keeps as many tracks as the one with the fewest. If `timed`, tracks share a start
    only if they also begin at the same time.
    """
    length = len(tracks.times) // tracks.starts
    if length * tracks.starts != len(tracks.times) or not tracks.first[::length].all():
        return None
    times = tracks.times.view(-1, length) - tracks.times[::length, None]
    inputs = tracks.inputs.view(len(tracks.inputs), *times.shape)
    if (
        (times - times[0]).abs().max() > TIME_TOLERANCE * times[0, -1]
        or tracks.states.isnan().any()
        or inputs.diff().any()
    ):
        return None
    beginnings = tracks.beginnings(timed)
    _, owners, counts = beginnings.unique(dim=1, return_inverse=True, return_counts=True)
    ranks = torch.arange(int(counts.min()), device=counts.device)
    members = owners.argsort(stable=True)[(counts.cumsum(0) - counts)[:, None] + ranks]
    states = tracks.states.view(-1, *times.shape)[:, members].permute(3, 0, 1, 2)
    return _ensemble(
        times[0].tolist(), states, beginnings[len(tracks.states) :, members[:, 0]], timed
    )


def single_steps(tracks: Tracks, paths: int, timed: bool) -> Ensemble | None:
    """Every complete step of the usual length, with so many neighbours pooled as one start."""
    step = tracks.usual_step
    even = ~tracks.first[1:] & ((tracks.times.diff() - step).abs() < 1e-3 * step)
    if even.sum() < 0.7 * tracks.observations:
        return None
    rows = (even & tracks.states.diff().isfinite().all(0)).nonzero()[:, 0]
    if len(rows) < 2 * paths:
        return None
    points = tracks.points(rows, timed)
    members = rows[:, None] if paths == 1 else rows[equal_cells(points, len(rows) // paths)]
    states = torch.stack([tracks.states[:, members], tracks.states[:, members + 1]])
    inputs = tracks.points(members, timed)[len(tracks.states) :].mean(2)
    return _ensemble([0.0, step], states, inputs, timed)


def _ensemble(times: list[float], states: Tensor, inputs: Tensor, timed: bool) -> Ensemble:
    gaps = torch.zeros(states.shape[2], len(times) - 1, dtype=torch.bool, device=states.device)
    return Ensemble(tuple(times), times[-1], states.contiguous(), inputs, gaps, timed)
