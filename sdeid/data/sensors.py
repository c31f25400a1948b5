"""What the recorded values themselves show of the sensor: its grain, and its limits."""

import math

import torch
from torch import Tensor

from sdeid.data.tracks import Tracks

MOST_ROWS = 100_000
COARSE = 0.02  # the share of a step's variance beyond which rounding is worth modelling
FINE_STEPS = 1 - 0.5**0.5  # minus the changes' correlation, where steps are far below the grain
WILD = 6.0  # times a change's median size: four deviations, if it is normal
FEWEST_TIES = 10
ON_GRID = 0.1  # of the spacing: the values were perhaps written to fewer digits than it has
SLOWER = 3.0  # standard errors, by which a state must linger at the last level of a grid


def grain(tracks: Tracks, state: int) -> float:
    """The spacing of the grid that all values lie on, if it is coarse enough to matter; else 0."""
    tracks = tracks.some(MOST_ROWS)
    values, changes = _present(tracks.states[state]).unique(), _present(tracks.changes()[state])
    if len(values) < 3 or len(values) > len(changes) / 2:
        return 0.0
    values = values[1:-1] if len(values) > 4 else values  # a sensor's limits may be off the grid
    places = (values.diff() / values.diff().median()).round().cumsum(0)
    spacing = float((values[-1] - values[0]) / places[-1])
    on_grid = ((values[1:] - values[0]) / spacing - places).abs().max() < ON_GRID
    # A few outliers must not make the steps seem long beside the grain.
    reach = max(spacing, WILD * float(changes.abs().median()))
    changes = changes.clamp(-reach, reach)
    size = float(changes.square().mean())
    # A rounding error is taken back by the next change. A count lies on a grid without one.
    taken_back = -float((changes[1:] * changes[:-1]).mean())
    rounded = taken_back > min(spacing**2 / 12, FINE_STEPS * size) / 2
    return spacing if on_grid and rounded and spacing**2 / 6 > COARSE * size else 0.0


def limits(tracks: Tracks, state: int, grain: float) -> tuple[float | None, float | None]:
    """The lowest and the highest value, where rows pile up and the tracks leave it again."""
    tracks = tracks.some(MOST_ROWS)
    steps = tracks.states[state].unfold(0, 2, 1)[~tracks.first[1:]]
    earlier, later = steps[steps.isfinite().all(1)].T
    low, high = _lower_limit(earlier, later, grain), _lower_limit(-earlier, -later, grain)
    return low, None if high is None else -high


def _lower_limit(earlier: Tensor, later: Tensor, grain: float) -> float | None:
    values, counts = later.unique(return_counts=True)
    if (
        len(values) < 4
        or (exits := int(((earlier == values[0]) & (later > earlier)).sum())) < FEWEST_TIES
    ):
        return None
    # A state that is often at a boundary piles up there too, but not out of step with the rest.
    piled = len(values) > 4 and counts[0] > 4 * counts[1:4].max() + FEWEST_TIES
    if grain and not piled:
        # On a coarse grid the pile is no taller than its neighbours. But the state is slower to
        # come in from it than from the next level, since it was further out than it seemed.
        next_exits = max(1, int(((earlier == values[1]) & (later > earlier)).sum()))
        last, second = exits / int(counts[0]), next_exits / int(counts[1])
        error = math.sqrt(1 / exits + 1 / next_exits)
        off_grid = values[1] - values[0] < (1 - ON_GRID) * grain
        piled = off_grid or math.log(second / last) > SLOWER * error
    return float(values[0]) if piled else None


def _present(values: Tensor) -> Tensor:
    return values[torch.isfinite(values)]
