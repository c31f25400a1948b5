"""What the filter knows of the data without a model."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from sdeid.data.tracks import Tracks
from sdeid.statespace.model import StateSpaceModel

PRECISION = 3e-4  # of a predicted change: the integration is not asked to do better
LONG_STEP = 20  # usual steps; a model is always followed across a shorter gap
MOST_ROWS = 200_000


class Marginals(NamedTuple):
    mean: Tensor  # (states,)
    variance: Tensor
    precision: Tensor  # (recorded,): the deviation below which an innovation is rounding error
    long_step: float

    @classmethod
    def of(cls, tracks: Tracks, model: StateSpaceModel) -> Marginals:
        """A hidden velocity's moments are those of its position's differences."""
        tracks = tracks.some(MOST_ROWS)
        changes, steps = tracks.changes(), tracks.steps
        usual = tracks.usual_step
        mean, variance = _moments(tracks.states)
        if model.sde.structure.dimension > len(tracks.states):
            speed, spread = _moments(changes / steps.clamp_min(usual))
            noise = model.observation.variance(mean[:, None])[:, 0]
            spread = (spread - 2 * noise / usual**2).maximum(spread / 20)
            mean, variance = torch.cat([mean, speed]), torch.cat([variance, spread])
        return cls(mean, variance, PRECISION * changes.abs().nanmean(1), LONG_STEP * usual)


def _moments(values: Tensor) -> tuple[Tensor, Tensor]:
    mean = values.nanmean(1)
    return mean, (values - mean[:, None]).square().nanmean(1)
