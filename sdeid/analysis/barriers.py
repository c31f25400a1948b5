"""The minima of the potential, and the passes between them."""

import itertools
from dataclasses import dataclass

import numpy as np

from sdeid.analysis.grid import Grid
from sdeid.analysis.held import Array
from sdeid.analysis.landscape import Landscape, Stationary
from sdeid.analysis.uncertainty import Quantity, Uncertainty

SHALLOW = 0.02  # in the potential: a dip that the grid's own error could make


@dataclass(frozen=True)
class Barrier:
    """The lowest pass from one minimum of the potential to a neighbouring one."""

    start: tuple[float, ...]
    saddle: tuple[float, ...]
    end: tuple[float, ...]
    height: Quantity  # of the saddle above the start


def barriers(stationary: Stationary, kept: list[int], uncertainty: Uncertainty) -> list[Barrier]:
    """Of the potential of the states `kept`. To first order a change of the model does not move
    the heights by moving the points, so those stay where they are."""
    own = stationary.marginal(kept)
    resolved = np.isfinite(own.potential(own.fine.grid.nodes))
    found = _passes(own.fine.grid, np.where(resolved, own.fine.heights, np.inf))
    if not found:
        return []
    points = [[own.fine.stationary_point(node) for node in nodes] for nodes in found]
    starts, saddles, ends = (np.hstack(column) for column in zip(*points, strict=True))

    def heights(landscape: Landscape) -> Array:
        return landscape.height(saddles) - landscape.height(starts)

    values = heights(own.fine)
    limits = np.stack([values, values])
    if uncertainty.rank:
        limits = uncertainty.linear_ends(
            lambda model: heights(stationary.redone(stationary.sde.like(model)).marginal(kept))
        )
        limits = (limits + values - heights(own.rough)).clip(0)
    places = zip(*(map(tuple, x.T.tolist()) for x in (starts, saddles, ends)), strict=True)
    return [
        Barrier(start, saddle, end, Quantity.spanning(value, *pair))
        for (start, saddle, end), value, pair in zip(places, values, limits.T, strict=True)
    ]


def _passes(grid: Grid, heights: Array) -> list[tuple[int, int, int]]:
    """The nodes of a minimum, a pass and a minimum, each way, for basins that touch.

    Basins come from steepest descent. Three turns of a periodic state are laid side by side, so
    that a well is the neighbour of its own image.
    """
    turns = [3 if periodic else 1 for periodic in grid.periodic]
    origin = np.tile(np.arange(grid.size).reshape(grid.shape), turns)
    shape, index = origin.shape, np.arange(origin.size).reshape(origin.shape)
    padded, level = np.pad(index, 1, mode="edge"), heights[origin.ravel()]
    neighbours = np.array(
        [
            padded[tuple(slice(k, k + n) for k, n in zip(offset, shape, strict=True))].ravel()
            for offset in itertools.product((1, 0, 2), repeat=len(shape))
        ]
    )
    basin = neighbours[level[neighbours].argmin(0), index.ravel()]
    while not np.array_equal(basin, basin[basin]):
        basin = basin[basin]
    a, b = np.broadcast_to(index.ravel(), neighbours.shape).ravel(), neighbours.ravel()
    border = (basin[a] != basin[b]) & (level[a] >= level[b]) & np.isfinite(level[a])
    order = np.argsort(level[a[border]], kind="stable")
    a, b = a[border][order], b[border][order]
    first = np.sort(np.unique(np.sort([basin[a], basin[b]], axis=0), axis=1, return_index=True)[1])
    # A minimum at the edge of what is resolved is no well, and nor is a mere ripple.
    doubtful = ~np.isfinite(level[neighbours]).all(0)
    merged: dict[int, int] = {}
    found: dict[tuple[int, int], int] = {}

    def root(node: int) -> int:
        return root(merged[node]) if node in merged else node

    for saddle, other in zip(a[first], b[first], strict=True):
        deep, shallow = sorted((root(basin[saddle]), root(basin[other])), key=level.__getitem__)
        if deep != shallow and (level[saddle] - level[shallow] < SHALLOW or doubtful[shallow]):
            merged[shallow] = deep
        elif deep != shallow:
            found.setdefault((min(deep, shallow), max(deep, shallow)), saddle)
    central = np.all(
        np.indices(shape).reshape(len(shape), -1).T // grid.side == np.array(turns) // 2, 1
    )
    own = origin.ravel()
    ways = {
        (int(own[start]), int(own[saddle]), int(own[end]))
        for pair, saddle in found.items()
        for start, end in (pair, pair[::-1])
        if central[start]
    }
    return sorted(ways)
