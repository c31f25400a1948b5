"""The equations that the generator poses: exit times, hitting chances, and densities."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable

import numpy as np
from scipy import sparse
from scipy.linalg import solve_triangular
from scipy.sparse.linalg import LinearOperator, gmres, splu

from sdeid.analysis.generator import MOST_STATES, Generator, Moves, Unresolved
from sdeid.analysis.held import Array

NEAREST = 1e-6  # the share of a cell within which a node counts as on a region's boundary
RESIDUAL = 1e-10  # relative, of an iterative solution


def stationary(generator: Generator) -> Array:
    """The probability of each node, from Lᵀp = 0: the time spent there between two visits to one of
    them. Far in the tails it can be slightly negative."""
    grid = generator.grid
    first = np.hstack([generator.anchors, grid.box.mean(0)[:, None]])[:, :1]
    home = grid.nearest(first)[0] + grid.size * generator.shares.argmax()
    for _ in range(2):  # a node that is hardly ever visited costs digits, so try a better one
        at_home = np.arange(generator.size) == home
        visits = Absorbed(generator, np.where(at_home, 0.0, 1.0), sharp=False)
        times = (
            visits.occupation(generator.wide.inflow(at_home) + generator.leaps.inflow(at_home))
            + at_home
        )
        if np.abs(times).max() < 1e6:
            break
        home = np.abs(times).argmax()
    return times / times.sum()


class Absorbed:
    """The process until it enters the region where `level`, given at the nodes, is not positive.

    A move to a neighbour that crosses the boundary at a share θ of its length ends there, at 1/θ
    times its rate (Gibou et al., J. Comput. Phys. 176, 2002), so the boundary need not follow the
    grid. Arrays cover the nodes of all the layers; a level need only cover one.
    """

    def __init__(self, generator: Generator, level: Array, sharp: bool = True) -> None:
        self.generator, self.level = generator, np.resize(level, generator.size)
        self.free, local = self.level > 0, generator.wide
        if sharp:
            near = np.zeros_like(self.free)
            near[local.start[~self.free[local.end]]] = True
            narrow = generator.narrow.among(near[generator.narrow.start])
            local = Moves.joined(local.among(~near[local.start]), narrow)
        self.moves, self.crossings, self.landings = self._split(local)
        self.exits = Moves.joined(self.crossings, self.landings)

    def exit_time(self) -> Array:
        """L T = −1, and T = 0 in the region."""
        return self._solve(np.ones(len(self.free)), transposed=False)

    def chance(self, values: Array) -> Array:
        """L q = 0, and q = `values` in the region."""
        inside = np.where(self.free, 0, np.resize(values, len(self.free)))
        return self._solve(self.exits.outflow(len(inside), inside), transposed=False) + inside

    def occupation(self, start: Array) -> Array:
        """The mean time spent in each cell, from a distribution of starts."""
        return self._solve(start, transposed=True)

    def arrivals(self, start: Array) -> Array:
        """Where the region is entered. Each place is shared between the nodes to either side."""
        crossings, times = self.crossings, self.occupation(start)
        inner = crossings._replace(rate=crossings.rate * self._share(crossings))
        outer = (crossings.outflow(len(times)) - inner.outflow(len(times))) * times
        places = outer + inner.inflow(times) + self.landings.inflow(times)
        return places / places.sum()

    def after(self, start: Array, duration: float) -> tuple[Array, float]:
        """The distribution a time later, and the probability absorbed by then, by one step of
        Alexander's implicit Runge–Kutta method, which is of second order and L-stable."""
        share, nodes = 1 - math.sqrt(0.5), np.flatnonzero(self.free)
        rate, (first, second) = 1 / (share * duration), np.zeros((2, len(start)))
        solve = _solver(_negated(self.moves, nodes, len(start), rate), None)
        first[nodes] = solve(rate * start[nodes], True)
        second[nodes] = solve(rate * (start + (1 - share) / share * (first - start))[nodes], True)
        return second, duration * self.exits.inflow((1 - share) * first + share * second).sum()

    def at(self, solution: Array, x: Array) -> Array:
        """A solution between the nodes, at states outside the region. It has a kink at the
        boundary, so the nodes just inside first take the values that continue it straight."""
        (outer, inner, rate), size = self.crossings, len(self.free)
        share = self._share(self.crossings)
        weights = np.abs(rate) * share**3
        beyond = (solution[inner] - solution[outer]) * (1 / share - 1)
        change = np.bincount(inner, weights * beyond, size)
        solution = solution + change / np.bincount(inner, weights, size).clip(1e-300)
        grid, shares = self.generator.grid, self.generator.shares
        return grid.interpolation(x, points=2) @ (shares @ solution.reshape(-1, grid.size))

    def _share(self, crossings: Moves) -> Array:
        """Of each move's length, up to the boundary."""
        outer, inner = self.level[crossings.start], self.level[crossings.end]
        return np.maximum(outer / (outer - inner), NEAREST)

    def _split(self, local: Moves) -> tuple[Moves, Moves, Moves]:
        """All the moves from the free nodes; those across the boundary; and the leaps over it."""
        local, leaps = (m.among(self.free[m.start]) for m in (local, self.generator.leaps))
        crossings = local.among(~self.free[local.end])
        crossings = crossings._replace(rate=crossings.rate / self._share(crossings))
        moves = Moves.joined(local.among(self.free[local.end]), crossings, leaps)
        return moves, crossings, leaps.among(~self.free[leaps.end])

    @functools.cached_property
    def _reduced(self) -> _Reduced:
        generator, grid = self.generator, self.generator.grid
        layers = np.arange(0, generator.size, grid.size)
        anchors = np.unique(np.add.outer(layers, grid.nearest(generator.anchors)))
        rough = self._split(generator.narrow)[0] if len(grid.shape) == MOST_STATES else None
        return _Reduced(self.moves, self.free, anchors[self.free[anchors]], rough)

    def _solve(self, source: Array, transposed: bool) -> Array:
        with np.errstate(all="ignore"):
            solution = self._reduced.solve(source, transposed)
        if not np.isfinite(solution).all():
            raise Unresolved
        return solution


class _Reduced:
    """Solves with −L by way of the chain among a few anchors, one in each well.

    An escape rate far below the machine's precision would be lost in the diagonal of L. With the
    anchors taken out, the rest is well conditioned. Their own small system is eliminated without
    a subtraction (Grassmann, Taksar and Heyman, Oper. Res. 33, 1985).
    """

    def __init__(self, moves: Moves, free: Array, anchors: Array, rough: Moves | None) -> None:
        size, count = len(free), len(anchors)
        # The anchors are numbered from zero, and the region follows them as one more.
        labels = np.where(free, -1, count)
        labels[anchors] = range(count)
        self.rest, self.anchors = np.flatnonzero(labels < 0), anchors
        self.inner = _solver(
            _negated(moves, self.rest, size), rough and _negated(rough, self.rest, size)
        )
        if not count:
            return
        inward, outward = np.zeros((size, count + 1)), np.zeros((count, size))
        start, end, rate = moves.among(labels[moves.end] >= 0)
        np.add.at(inward, (start, labels[end]), rate)
        start, end, rate = moves.among(labels[moves.start] >= 0)
        np.add.at(outward, (labels[start], end), rate)
        reached = np.column_stack([self.inner(source, False) for source in inward[self.rest].T])
        self.outward, self.reached = outward[:, self.rest], reached[:, :-1]
        rates = inward[anchors] + self.outward @ reached
        self.lower, self.upper = np.eye(len(anchors)), np.zeros((len(anchors),) * 2)
        for k in range(len(anchors)):
            total = rates[k, k + 1 :].sum()
            if not abs(total) > 0:
                raise Unresolved
            self.upper[k, k], self.upper[k, k + 1 :] = total, -rates[k, k + 1 : -1]
            self.lower[k + 1 :, k] = -rates[k + 1 :, k] / total
            rates[k + 1 :] += np.outer(rates[k + 1 :, k] / total, rates[k])

    def solve(self, source: Array, transposed: bool) -> Array:
        solution, rest, anchors = np.zeros(len(source)), self.rest, self.anchors
        triangular = functools.partial(solve_triangular, check_finite=False)
        if not len(anchors):
            solution[rest] = self.inner(source[rest], transposed)
        elif transposed:
            own = triangular(
                self.upper.T, source[anchors] + source[rest] @ self.reached, lower=True
            )
            solution[anchors] = own = triangular(self.lower.T, own)
            solution[rest] = self.inner(source[rest] + own @ self.outward, True)
        else:
            alone = self.inner(source[rest], False)
            own = triangular(self.lower, source[anchors] + self.outward @ alone, lower=True)
            solution[anchors] = own = triangular(self.upper, own)
            solution[rest] = alone + self.reached @ own
        return solution


def _negated(moves: Moves, nodes: Array, size: int, decay: float = 0.0) -> sparse.csc_array:
    """decay − L, among these nodes."""
    places, own = np.full(size, -1), np.arange(len(nodes))
    places[nodes] = own
    among = Moves(places[moves.start], places[moves.end], -moves.rate)
    diagonal = Moves(own, own, decay + moves.outflow(size)[nodes])
    start, end, rate = Moves.joined(among.among((among.start >= 0) & (among.end >= 0)), diagonal)
    return sparse.csc_array((rate, (start, end)), shape=(len(nodes),) * 2)


def _solver(
    matrix: sparse.csc_array, rough: sparse.csc_array | None
) -> Callable[[Array, bool], Array]:
    """By sparse LU. Where that would fill in too far, by GMRES with the LU of a `rough` matrix."""
    try:
        factors = splu(
            matrix if rough is None else rough,
            permc_spec="MMD_AT_PLUS_A",
            diag_pivot_thresh=1e-3,
            options={"SymmetricMode": True},
        )
    except RuntimeError:  # some paths never leave
        raise Unresolved from None

    def solve(source: Array, transposed: bool) -> Array:
        direct = functools.partial(factors.solve, trans="T" if transposed else "N")
        if rough is None:
            return direct(source)
        own = matrix.T if transposed else matrix
        operator = LinearOperator(matrix.shape, lambda y: own @ direct(y), dtype=float)
        solution, failed = gmres(operator, source, rtol=RESIDUAL, restart=100, maxiter=2)
        if failed:
            raise Unresolved
        return direct(solution)

    return solve
