"""A track's forecast at even times up to a horizon, with its bands."""

from __future__ import annotations

import functools
from dataclasses import dataclass

import torch
from torch import Tensor

from sdeid.analysis.forecasting import Forecaster
from sdeid.data.tracks import Tracks

LEVELS = (5, 25, 50, 75, 95)  # percent
MOST_TIMES = 200
USUAL_STEPS = (10, 50)  # the default horizon is a quarter of a track, within so many steps


@dataclass(frozen=True)
class Outlook:
    past: Tracks  # one track
    times: Tensor  # on the data's own clock
    draws: Tensor  # (times, paths, recorded states)

    @classmethod
    def of(
        cls,
        forecaster: Forecaster,
        tracks: Tracks,
        track: int = -1,
        horizon: float | None = None,
        paths: int = 1000,
        seed: int = 0,
    ) -> Outlook:
        """From the end of one of the tracks."""
        step, edges = tracks.usual_step, [*tracks.first.nonzero()[:, 0].tolist(), len(tracks.first)]
        rows = torch.arange(edges[:-1][track], edges[1:][track])
        past, horizon = tracks.among(rows, rows == rows[0]), horizon or usual_horizon(tracks)
        count = min(MOST_TIMES, max(1, round(horizon / step)))
        leads = horizon * torch.arange(1, count + 1, dtype=torch.float64) / count
        times = past.origin + past.times[-1] + leads
        return cls(past, times, forecaster.draws(past, times, paths, seed))

    @functools.cached_property
    def quantiles(self) -> Tensor:
        """At the `LEVELS`: (levels, times, recorded states)."""
        levels = self.draws.new_tensor(LEVELS) / 100
        return torch.stack([draws.nanquantile(levels, dim=0) for draws in self.draws], dim=1)


def usual_horizon(tracks: Tracks) -> float:
    fewest, most = USUAL_STEPS
    return tracks.usual_step * min(most, max(fewest, tracks.observations // tracks.starts // 4))
