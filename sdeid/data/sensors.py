"""What the recorded values themselves show of the sensor: its grain, and its limits."""

import math

import torch
from torch import Tensor

from sdeid.data.tracks import Tracks

MOST_ROWS = 100_000
COARSE = 0.02  # the share of a step's variance beyond which rounding is worth modelling
FINE_STEPS = 1 - 0.5**0.5  # minus the changes' correlation, where steps are far below the grain
FEWEST_TIES = 10


def grain(tracks: Tracks, state: int) -> float:
    """The spacing of the grid that all values lie on, if it is coarse enough to matter; else 0."""
    tracks = tracks.some(MOST_ROWS)
    values, changes = _present(tracks.states[state]).unique(), _present(tracks.changes()[state])
    if len(values) < 3 or len(values) > len(changes) / 2:
        return 0.0
    # The values were perhaps written to fewer digits than the spacing has.
    places = (values.diff() / values.diff().median()).round().cumsum(0)
    spacing = float((values[-1] - values[0]) / places[-1])
    on_grid = ((values[1:] - values[0]) / spacing - places).abs().max() < 0.1
    size = float(changes.square().mean())
    # A rounding error is taken back by the next change. A count lies on a grid without one.
    taken_back = -float((changes[1:] * changes[:-1]).mean())
    rounded = taken_back > min(spacing**2 / 12, FINE_STEPS * size) / 2
    return spacing if on_grid and rounded and spacing**2 / 6 > COARSE * size else 0.0


def limits(tracks: Tracks, state: int) -> tuple[float | None, float | None]:
    """The lowest and the highest value, where far more rows hold it than hold the next values,
    and the tracks leave it again."""
    tracks = tracks.some(MOST_ROWS)
    later, earlier = tracks.states[state, 1:], tracks.states[state, :-1]
    values, counts = _present(later[~tracks.first[1:]]).unique(return_counts=True)

    def limit(value: Tensor, counts: Tensor) -> float | None:
        exits = int(((earlier == value) & (later != value) & ~tracks.first[1:]).sum())
        most = float(counts[1:4].max()) if len(counts) > 4 else math.inf
        # A state that is often at a boundary piles up there too, but not out of step with the rest.
        piled = counts[0] > 4 * most + FEWEST_TIES and exits >= FEWEST_TIES
        return float(value) if piled else None

    return limit(values[0], counts), limit(values[-1], counts.flip(0))


def _present(values: Tensor) -> Tensor:
    return values[torch.isfinite(values)]
