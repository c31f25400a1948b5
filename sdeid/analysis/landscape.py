"""The stationary state: its potential −ln p, its probability current, and its barriers."""

from __future__ import annotations

import functools
import itertools
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage
from scipy.optimize import minimize

from sdeid.analysis.domain import (
    ROUGH,
    SIDES,
    Solved,
    Unconfined,
    enclosing,
    first_box,
    refined,
    trimmed,
)
from sdeid.analysis.generator import MOST_STATES, Generator
from sdeid.analysis.grid import Grid
from sdeid.analysis.held import Array, Held
from sdeid.analysis.uncertainty import Quantity, Uncertainty
from sdeid.errors import SdeidError

DOUBT = 1.0  # in the potential: where two grids differ by more, neither is believed
SHALLOW = 0.02  # in the potential: a dip that the grid's own error could make


@dataclass(frozen=True, eq=False)
class Landscape:
    """The stationary probability of each cell of a grid."""

    grid: Grid
    shares: Array

    @functools.cached_property
    def heights(self) -> Array:
        """−ln of the shares."""
        return -np.log(self.shares.clip(1e-300))

    @functools.cached_property
    def smooth(self) -> NDArray[np.bool_]:
        """Which nodes are clear of the far tails, where a share may not be positive."""
        positive = self.shares.reshape(self.grid.shape) > 0
        return ndimage.minimum_filter(positive, 3).ravel()

    def height(self, x: Array) -> Array:
        return self.grid.interpolation(x) @ self.heights

    def marginal(self, kept: list[int]) -> Landscape:
        """Of some of the states, in that order."""
        grid, names = self.grid, self.grid.structure.states
        shares = grid.summed(self.shares, kept)
        structure = replace(grid.structure, states=tuple(names[j] for j in kept), walls=())
        return Landscape(Grid(structure, grid.box[:, kept], grid.side), shares.ravel())

    def stationary_point(self, node: int) -> Array:
        """The minimum or saddle next to a node, (d, 1), by Newton's method; else the node."""
        grid, x = self.grid, self.grid.nodes[:, [node]]
        slopes = grid.gradient(self.heights)
        curvatures = grid.gradient(slopes)[..., node]
        for _ in range(3):
            slope = grid.interpolation(x) @ slopes.T
            x = x - np.linalg.lstsq(curvatures, slope.T, rcond=None)[0]
            if (2 * grid.steps < np.abs(x - grid.nodes[:, [node]]).T).any():
                return grid.nodes[:, [node]]
        return x if grid.contains(x).all() else grid.nodes[:, [node]]

    @functools.cached_property
    def floor(self) -> float:
        """The least height, between the nodes too."""
        grid, start = self.grid, self.grid.nodes[:, [self.heights.argmin()]]
        low, high = (grid.places(corner[:, None])[:, 0] for corner in grid.box)
        place = grid.places(start)[:, 0]
        bounds = zip(np.maximum(place - 1, low), np.minimum(place + 1, high), strict=True)
        best = minimize(
            lambda k: self.height(grid.states(k[:, None]))[0], place, bounds=list(bounds)
        )
        return float(best.fun)


@dataclass(frozen=True, eq=False)
class Stationary:
    """The solution of Lᵀp = 0 on two grids, whose difference shows what is resolved."""

    sde: Held
    fine: Landscape
    rough: Landscape

    @classmethod
    def of(cls, sde: Held, covered: Array | None = None) -> Stationary:
        """The box takes in the states `covered`, however unlikely they are."""
        sde.require_noise("stationary density")
        if sde.structure.dimension > MOST_STATES:
            raise SdeidError(
                f"The stationary density is solved for up to {MOST_STATES} states. "
                "Use stationary_density, which simulates that of the first two."
            )

        def solve(grid: Grid) -> Array:
            return Generator(sde, grid).stationary()

        kept = sde.wells if covered is None else np.hstack([sde.wells, covered])
        try:
            box = enclosing(sde, first_box(sde, covered), solve, kept)
        except Unconfined as error:
            raise Unconfined(
                f"This SDE has no stationary density. {error} Give it walls or a period if it has "
                "them, or ask for a passage time."
            ) from None
        if sde.structure.dimension == 2:  # the first grid's tails are too rough to cut close
            grid = Grid(sde.structure, box, SIDES[2][2])
            box = trimmed(sde, grid, solve(grid), kept)
        solved = refined(sde, box, solve, _distance, least=2)
        return cls(sde, *_landscapes(solved))

    def redone(self, model: Held) -> Landscape:
        """For a model near this one, on the rough grid."""
        grid = self.rough.grid
        return Landscape(grid, Generator(model, grid, self.sde.wells).stationary())

    def marginal(self, kept: list[int]) -> Stationary:
        return replace(self, fine=self.fine.marginal(kept), rough=self.rough.marginal(kept))

    def potential(self, x: Array) -> Array:
        """Zero at its minimum, and infinite where the density is too small to be resolved."""
        inside, values = self.fine.grid.contains(x), np.full(x.shape[1], np.inf)
        fine, rough = (one.height(x[:, inside]) - one.floor for one in (self.fine, self.rough))
        resolved = (np.abs(fine - rough) < DOUBT + fine / 10) & (fine < 600)
        values[inside] = np.where(resolved, fine.clip(0), np.inf)
        return values

    def current(self, x: Array) -> Array:
        """J = f p − ∇·(D p), as (d, n)."""
        grid = self.fine.grid
        f, diffusivity = self.sde.fields(grid.nodes)
        velocity, potential = mean_velocity(self.fine, f, diffusivity), self.potential(x)
        known = np.isfinite(potential)
        density = np.exp(-potential[known] - self.fine.floor) / grid.steps.prod()
        current = np.zeros_like(x)
        current[:, known] = (grid.interpolation(x[:, known]) @ velocity.T).T * density
        return current


def mean_velocity(landscape: Landscape, f: Array, diffusivity: Array) -> Array:
    """J / p = f − ∇·D − D ∇ln p at the nodes."""
    grid = landscape.grid
    divergence = np.einsum("jijn->in", grid.gradient(diffusivity))
    return f - divergence + np.einsum("ijn,jn->in", diffusivity, grid.gradient(landscape.heights))


def _landscapes(solved: Solved) -> tuple[Landscape, Landscape]:
    return Landscape(solved.grid, solved.values), Landscape(solved.rough, solved.rough_values)


def _distance(solved: Solved) -> float:
    """The share of the probability that the two grids place differently. The tails count for more,
    but only towards a finer grid, and not towards giving up."""
    fine, rough = _landscapes(solved)
    ratio = fine.grid.size / rough.grid.size
    shares = fine.grid.interpolation(rough.grid.nodes) @ fine.shares * ratio
    misses, weights = np.abs(shares - rough.shares), shares.clip(1e-6 * shares.max()) ** -0.7
    return float(max(misses.sum(), min(misses @ weights / (np.abs(shares) @ weights), ROUGH / 2)))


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
