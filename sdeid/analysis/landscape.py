"""The stationary state: its potential −ln p, its probability current, and its barriers."""

from __future__ import annotations

import functools
from dataclasses import dataclass, replace

import numpy as np
import scipy
from numpy.typing import NDArray

from sdeid.analysis import absorbed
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
from sdeid.analysis.generator import MOST_STATES, Generator, Unresolved
from sdeid.analysis.grid import Grid
from sdeid.analysis.held import Array, Held
from sdeid.analysis.splitting import Stepper, probes
from sdeid.errors import SdeidError

DOUBT = 1.0  # in the potential: where two grids differ by more, neither is believed
PATHS, STEPS, BINS = 4000, 2000, {1: 60, 2: 40, 3: 20}  # of a simulated density


@dataclass(frozen=True, eq=False)
class Landscape:
    """The stationary probability of each cell of a grid."""

    grid: Grid
    layers: Array  # for each state of the hidden chain, one after another

    @functools.cached_property
    def shares(self) -> Array:
        return self.layers.reshape(-1, self.grid.size).sum(0)

    def each_layer(self) -> list[Landscape]:
        return [Landscape(self.grid, layer) for layer in self.layers.reshape(-1, self.grid.size)]

    @functools.cached_property
    def heights(self) -> Array:
        """−ln of the shares."""
        return -np.log(self.shares.clip(1e-300))

    @functools.cached_property
    def smooth(self) -> NDArray[np.bool_]:
        """Which nodes are clear of the far tails, where a share may not be positive."""
        positive = self.shares.reshape(self.grid.shape) > 0
        return scipy.ndimage.minimum_filter(positive, 3).ravel()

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
        best = scipy.optimize.minimize(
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

        def solve(grid: Grid) -> Array:
            return absorbed.stationary(Generator(sde, grid))

        kept = sde.wells if covered is None else np.hstack([sde.wells, covered])
        try:
            box = enclosing(sde, first_box(sde, covered), solve, kept)
        except Unconfined as error:
            raise Unconfined(
                f"This SDE has no stationary density. {error} Give it walls or a period if it has "
                "them, or ask for a passage time."
            ) from None
        if sde.structure.dimension == 2 and not sde.latent:  # the first grid's tails are rough
            grid = Grid(sde.structure, box, SIDES[2][2])
            box = trimmed(sde, grid, solve(grid), kept)
        solved = refined(sde, box, solve, _distance, least=2)
        return cls(sde, *_landscapes(solved))

    @classmethod
    def simulated(cls, sde: Held, kept: list[int]) -> Stationary:
        """The marginal of the states `kept`, from histograms of paths that start all over the box.
        The rough one is that of the half that started lowest, so it shows any memory of that."""
        if len(kept) > MOST_STATES:
            raise Unresolved
        box = first_box(sde)
        starts = probes(box.mean(0) + (box - box.mean(0)) / 2)[:, :PATHS]
        stepper, snapshots = Stepper(sde, starts, 0), []
        walkers = stepper.started(starts[:, starts[kept[0]].argsort()])
        for step in range(STEPS):
            walkers = stepper.advanced(sde, walkers)
            snapshots += [walkers[kept]] if step >= STEPS // 2 and step % 3 == 0 else []
        x, names = np.stack(snapshots, axis=2), tuple(sde.structure.states[j] for j in kept)
        ends = np.quantile(x.reshape(len(kept), -1), [1e-5, 1 - 1e-5], axis=1)
        ends = np.where(np.isin(names, sde.structure.angles), box[:, kept], ends)
        grid = Grid(replace(sde.structure, states=names, walls=()), ends, BINS[len(kept)])

        def histogram(x: Array) -> Landscape:
            x = x.reshape(len(kept), -1)
            counts = np.bincount(grid.nearest(x[:, grid.contains(x)]), minlength=grid.size)
            return Landscape(grid, counts / counts.sum())

        whole, half = histogram(x), histogram(x[:, : PATHS // 2])
        if np.abs(whole.shares - half.shares).sum() > ROUGH / 2:
            raise SdeidError(
                "No grid resolves this SDE, and simulated paths are too slow to forget their "
                "starts. Ask for passage times between its wells instead."
            )
        return cls(sde, whole, half)

    def redone(self, model: Held) -> Landscape:
        """For a model near this one, on the rough grid."""
        grid = self.rough.grid
        return Landscape(grid, absorbed.stationary(Generator(model, grid, self.sde.wells)))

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
        grid, potential = self.fine.grid, self.potential(x)
        layers = zip(self.fine.each_layer(), Generator(self.sde, grid).fields, strict=True)
        flux = sum(own.shares * own.smooth * mean_velocity(own, *pair) for own, pair in layers)
        velocity = flux / self.fine.shares.clip(1e-300)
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
