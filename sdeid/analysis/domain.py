"""The box that holds a problem's paths, and a grid that is fine enough for it."""

import functools
import warnings
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch

from sdeid.analysis.generator import MOST_STATES, Unresolved
from sdeid.analysis.grid import Grid
from sdeid.analysis.held import Array, Held
from sdeid.errors import SdeidError
from sdeid.sde.boxes import volume_points

# By the number of states: the cells along each, and the share of the peak that may be cut off.
SIDES = {1: (250, 500, 1000, 4000, 16000), 2: (40, 64, 100, 160, 250), 3: (16, 22, 30)}
NEGLIGIBLE = {1: 1e-9, 2: 1e-6, 3: 1e-4}
LEAK = 1e-3  # the share of the peak at a rim, below which the paths within count as held
GROWTH, MOST_ROUNDS = 0.3, 14  # of a side in one round, in widths of the box
CLOSE, ROUGH = 0.02, 0.2  # two grids agree; or they disagree so far that neither is of use


class Unconfined(SdeidError):
    """The paths spread or run off without end."""


class Solved(NamedTuple):
    values: Array
    grid: Grid
    rough_values: Array  # on the grid before, which is good enough for changes
    rough: Grid


def first_box(sde: Held, covered: Array | None = None) -> Array:
    """The SDE's own box, and the states (d, n), within the walls and with one turn of an angle."""
    box, structure = sde.box.numpy().copy(), sde.structure
    if covered is not None and covered.size:
        margin = 0.05 * (box[1] - box[0])
        box = widened(sde, box, np.stack([covered.min(1) - margin, covered.max(1) + margin]))
    for name in structure.angles:
        j, period = structure.states.index(name), structure.period(name)
        box[:, j] = box[:, j].mean() + np.array([-period, period]) / 2
    return _within_walls(sde, box)


def widened(sde: Held, box: Array, wanted: Array) -> Array:
    """The box, grown towards `wanted` as far as paths can go."""
    box = box.copy()
    for side, sign in enumerate((-1, 1)):
        for j, name in enumerate(sde.structure.states):
            if name not in sde.structure.angles and sign * (wanted[side, j] - box[side, j]) > 0:
                box[side, j] = _reach(sde, box, j, box[side, j], wanted[side, j])
    return _within_walls(sde, box)


def grown(sde: Held, box: Array, sides: Array | float = 1.0) -> Array:
    """Wider on the `sides`, (2, d), that are true."""
    return widened(sde, box, box + GROWTH * sides * np.outer([-1, 1], box[1] - box[0]))


def coarsest(sde: Held, box: Array) -> Grid:
    if sde.structure.dimension > MOST_STATES:
        raise Unresolved
    return Grid(sde.structure, box, SIDES[sde.structure.dimension][0])


def enclosing(
    sde: Held, box: Array, mass: Callable[[Grid], Array], kept: Array | None = None
) -> Array:
    """A box at whose open sides the `mass` is negligible. If the states `kept` are given, sides
    also move in, as far as those allow."""
    best, least = box, np.inf
    for _ in range(MOST_ROUNDS):
        try:
            grid = coarsest(sde, box)
            cells = mass(grid)
        except Unresolved:
            if least == np.inf:
                raise
            break
        rims = _profiles(grid, cells)[:, [0, -1]].T
        wider = grown(sde, box, rims > NEGLIGIBLE[len(grid.shape)])
        open_sides = np.abs(wider - box) > 1e-3 * grid.steps
        if not open_sides.any():
            tight = box if kept is None else trimmed(sde, grid, cells, kept)
            if (np.diff(tight, axis=0) > 0.6 * np.diff(box, axis=0)).all():
                return tight
            best, least, box = tight, 0.0, tight
            continue
        if (rim := rims[open_sides].max()) < least:
            best, least = box, rim
        box = wider
    if least > LEAK:
        raise Unconfined("Its paths spread or run off without end.")
    if least:
        ranges = zip(sde.structure.states, best.T, strict=True)
        where = ", ".join(f"{low:.3g} < {name} < {high:.3g}" for name, (low, high) in ranges)
        warnings.warn(f"Rare paths go far beyond {where}. They are left out.", stacklevel=2)
    return best


def refined(
    sde: Held,
    box: Array,
    solve: Callable[[Grid], Array],
    distance: Callable[[Solved], float],
    least: int = 1,
) -> Solved:
    """On finer grids until two in a row agree. In a plane it starts from the `least` of them."""

    @functools.cache
    def on(side: int) -> tuple[Array, Grid]:
        grid = Grid(sde.structure, box, side)
        return solve(grid), grid

    sides, solved, apart = SIDES[sde.structure.dimension], None, np.inf
    for k in range(least if sde.structure.dimension == 2 and not sde.latent else 1, len(sides)):
        try:
            solved = Solved(*on(sides[k]), *on(sides[k - 1]))
        except Unresolved:
            continue
        if (apart := distance(solved)) < CLOSE:
            break
    if solved is None or not apart < ROUGH:
        raise Unresolved
    return solved


def _within_walls(sde: Held, box: Array) -> Array:
    for wall in sde.structure.walls:
        side = int(wall.side < 0)
        if wall.side * (box[side, wall.state] - wall.position) < 0:
            box[side, wall.state] = wall.position
    for wall in sde.structure.walls:
        if wall.velocity is not None:  # so that every velocity has its image
            box[:, wall.velocity] = np.abs(box[:, wall.velocity]).max() * np.array([-1, 1])
    return box


def _reach(sde: Held, box: Array, j: int, start: float, end: float) -> float:
    """How far state j can go from `start` towards `end`. It stops where the formulas do, or where
    its noise vanishes and its drift does not carry it on, as at zero for a population."""
    others, sign = volume_points(torch.from_numpy(box), 16).numpy(), np.sign(end - start)
    least = 1e-24 * np.median(sde.fields(others)[1][j, j])
    for _ in range(2):
        line = np.linspace(start, end, 65)
        if start * end < 0:  # a noise in proportion to the state vanishes at this one point
            line[np.abs(line[1:-1]).argmin() + 1] = 0
        x = np.repeat(others[:, None], len(line), axis=1)
        x[j] = line[:, None]
        f, diffusivity = sde.fields(x)
        passable = (diffusivity[j, j] > least) | (sign * f[j] > 0)
        closed = ~passable.any(1) | ~np.isfinite(f + diffusivity.sum(0)).all((0, 2))
        if not closed.any():
            return end
        first = int(closed.argmax())
        if first == 0 or line[first] == 0:
            return float(line[first])
        start, end = line[first - 1], line[first]
    return start


def trimmed(sde: Held, grid: Grid, mass: Array, kept: Array) -> Array:
    """The part of the grid's box that holds the mass, and the states `kept`."""
    box = grid.box.copy()
    for j, profile in enumerate(_profiles(grid, mass)):
        if not grid.periodic[j]:
            occupied = np.flatnonzero(profile > NEGLIGIBLE[len(grid.shape)] / 10)
            places = [*occupied, *grid.places(kept)[j]]
            ends = np.clip([min(places) - 1, max(places) + 2], 0, grid.side)
            box[:, j] = grid.box[0, j] + ends * grid.steps[j]
    return _within_walls(sde, box)


def _profiles(grid: Grid, mass: Array) -> Array:
    """The mass along each state, (d, side), over its peak."""
    sums = np.abs([grid.summed(mass, [j]) for j in range(len(grid.shape))])
    return sums / (sums.max(1, keepdims=True) + 1e-300)
