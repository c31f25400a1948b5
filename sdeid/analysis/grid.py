"""An even grid of cells over a box, with its walls and its periodic states."""

from __future__ import annotations

import functools
import itertools
import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from sdeid.analysis.held import Array
from sdeid.sde.structure import Structure

REACH = 2  # of the stencils, in cells


@dataclass(frozen=True, eq=False)
class Grid:
    """The nodes are the centres of the cells. A periodic state's range is one period. Every other
    side is a mirror, and a wall that has a velocity also turns that round."""

    structure: Structure
    box: Array  # (2, d)
    side: int  # cells along each state

    @property
    def shape(self) -> tuple[int, ...]:
        return (self.side,) * self.structure.dimension

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def steps(self) -> Array:
        return (self.box[1] - self.box[0]) / self.side

    @property
    def periodic(self) -> list[bool]:
        return [name in self.structure.angles for name in self.structure.states]

    @functools.cached_property
    def nodes(self) -> Array:
        """(d, size)."""
        return self.states(np.indices(self.shape).reshape(len(self.shape), -1))

    def states(self, places: NDArray[np.generic]) -> Array:
        """From places, (d, n), which count cells from the first node."""
        return self.box[0, :, None] + (places + 0.5) * self.steps[:, None]  # type: ignore[operator]

    def places(self, x: Array) -> Array:
        return (x - self.box[0, :, None]) / self.steps[:, None] - 0.5

    def contains(self, x: Array) -> NDArray[np.bool_]:
        inside = (x >= self.box[0, :, None]) & (x <= self.box[1, :, None])
        return (inside | np.array(self.periodic)[:, None]).all(0)

    def nearest(self, x: Array) -> NDArray[np.intp]:
        """The index of the node nearest to each of the states."""
        places, periodic = self.places(x).round().astype(int), np.array(self.periodic)[:, None]
        places = np.where(periodic, places % self.side, places.clip(0, self.side - 1))
        return self.side ** np.arange(len(places))[::-1] @ places

    def interpolation(self, x: Array, points: int = 4) -> sparse.csr_array:
        """The matrix that takes values at the nodes to values at the states, by polynomials
        through so many points along each state."""
        columns, weights = self._neighbours(x, points)
        rows, used = np.nonzero(weights)
        entries = weights[rows, used], (rows, columns[rows, used])
        return sparse.csr_array(entries, shape=(x.shape[1], self.size))

    def spread(self, x: Array) -> Array:
        """A distribution on the nodes, with an equal share around each of the states."""
        columns, weights = self._neighbours(x, 2)
        return np.bincount(columns.ravel(), weights.ravel(), self.size) / x.shape[1]

    def _neighbours(self, x: Array, points: int) -> tuple[Array, Array]:
        """The nodes around each state, and their Lagrange weights."""
        count = x.shape[1]
        columns, weights = np.zeros((count, 1), int), np.ones((count, 1))
        for place, periodic in zip(self.places(x).round(9), self.periodic, strict=True):
            first = np.floor(place).astype(int) + 1 - points // 2
            first = first if periodic else first.clip(0, self.side - points)
            lagrange = np.ones((count, points))
            for j, k in itertools.permutations(range(points), 2):
                lagrange[:, j] *= (place - first - k) / (j - k)
            width = columns.shape[1] * points
            own = (first[:, None] + np.arange(points)) % self.side
            columns = (columns[:, :, None] * self.side + own[:, None]).reshape(count, width)
            weights = (weights[:, :, None] * lagrange[:, None]).reshape(count, width)
        return columns, weights

    def summed(self, values: Array, kept: list[int]) -> Array:
        """Over any layers, and all the states but those `kept`, which become the axes."""
        axes = "abc"[: len(self.shape)]
        return np.einsum(
            f"k{axes}->{''.join(axes[j] for j in kept)}", values.reshape(-1, *self.shape)
        )

    def gradient(self, values: Array) -> Array:
        """Of values at the nodes, (..., size), as (d, ..., size), by second-order differences."""
        field, slopes = values.reshape(*values.shape[:-1], *self.shape), []
        for axis, (step, periodic) in enumerate(
            zip(self.steps, self.periodic, strict=True), values.ndim - 1
        ):
            if periodic:
                slopes.append((np.roll(field, -1, axis) - np.roll(field, 1, axis)) / (2 * step))
            else:
                slopes.append(np.gradient(field, step, axis=axis, edge_order=2))
        return np.reshape(slopes, (-1, *values.shape))

    def stencil(self, weights: dict[tuple[int, ...], Array]) -> sparse.csr_array:
        """The matrix of Σₖ weights[k](x) u(x + k), for offsets k in cells."""
        padded = (self.side + 2 * REACH,) * len(self.shape)
        centres = np.ravel_multi_index(tuple(np.indices(self.shape) + REACH), padded).ravel()
        shifts = np.array(list(weights)) @ (padded[0] ** np.arange(len(padded))[::-1])
        rows = np.arange(self.size + 1) * len(weights)
        entries = np.stack(list(weights.values()), 1).ravel(), (centres[:, None] + shifts).ravel()
        matrix = sparse.csr_array((*entries, rows), shape=(self.size, math.prod(padded)))
        return matrix @ self._extension

    @functools.cached_property
    def _extension(self) -> sparse.csr_array:
        """The matrix that takes values at the nodes to a grid with ghost nodes all round."""
        d = len(self.shape)
        x = self.states(np.indices((self.side + 2 * REACH,) * d).reshape(d, -1) - REACH)
        for wall in self.structure.walls:
            if wall.velocity is not None:
                depth, v = x[wall.state] - wall.position, x[wall.velocity]
                # A ghost that moves away from the wall stands for the state before its impact.
                kept = max(wall.restitution, 1e-3)
                factor, behind = np.where(wall.side * v < 0, kept, 1 / kept), wall.side * depth < 0
                x[wall.state] = np.where(behind, wall.position - factor * depth, x[wall.state])
                x[wall.velocity] = np.where(behind, -factor * v, v)
        low, high = self.box[..., None]
        mirrored = np.where(x < low, 2 * low - x, np.where(x > high, 2 * high - x, x))
        return self.interpolation(
            np.where(np.array(self.periodic)[:, None], x, mirrored.clip(low, high))
        )
