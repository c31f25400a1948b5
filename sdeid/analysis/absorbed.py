"""The equations that the generator poses: exit times, hitting chances, and densities."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray
from scipy import sparse
from scipy.linalg import solve_triangular
from scipy.sparse.linalg import LinearOperator, gmres, splu

from sdeid.analysis.generator import MOST_STATES, Generator, Unresolved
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
        times = visits.occupation(at_home @ generator.wide + at_home @ generator.leaps) + at_home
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
        self.free = self.level > 0
        rates = generator.wide
        if sharp:
            near = (abs(rates) @ ~self.free > 0).astype(float)
            rates = sparse.diags_array(1 - near) @ rates
            rates += sparse.diags_array(near) @ generator.narrow
        self.matrix, self.crossings, self.landings = self._split(rates)
        self.exits = self.crossings + self.landings

    def exit_time(self) -> Array:
        """L T = −1, and T = 0 in the region."""
        return self._solve(np.ones(len(self.free)), transposed=False)

    def chance(self, values: Array) -> Array:
        """L q = 0, and q = `values` in the region."""
        inside = np.where(self.free, 0, np.resize(values, len(self.free)))
        return self._solve(self.exits @ inside, transposed=False) + inside

    def occupation(self, start: Array) -> Array:
        """The mean time spent in each cell, from a distribution of starts."""
        return self._solve(start, transposed=True)

    def arrivals(self, start: Array) -> Array:
        """Where the region is entered. Each place is shared between the nodes to either side."""
        exits, size, times = self.crossings.tocoo(), len(self.free), self.occupation(start)
        flux = times[exits.row] * exits.data
        share = self._crossing(exits.row, exits.col)
        outer = np.bincount(exits.row, flux * (1 - share), size)
        places = outer + np.bincount(exits.col, flux * share, size) + times @ self.landings
        return places / places.sum()

    def after(self, start: Array, duration: float) -> tuple[Array, float]:
        """The distribution a time later, and the probability absorbed by then, by one step of
        Alexander's implicit Runge–Kutta method, which is of second order and L-stable."""
        share, start = 1 - math.sqrt(0.5), start * self.free
        solve = _solver(sparse.eye_array(len(start)) + share * duration * self.matrix, None)
        first = solve(start, True)
        second = solve(start + (1 - share) / share * (first - start), True)
        return second, duration * float(((1 - share) * first + share * second) @ self.exits.sum(1))

    def at(self, solution: Array, x: Array) -> Array:
        """A solution between the nodes, at states outside the region. It has a kink at the
        boundary, so the nodes just inside first take the values that continue it straight."""
        exits, size = self.crossings.tocoo(), len(self.free)
        share = self._crossing(exits.row, exits.col)
        weights = np.abs(exits.data) * share**3
        beyond = (solution[exits.col] - solution[exits.row]) * (1 / share - 1)
        change = np.bincount(exits.col, weights * beyond, size)
        change = change / np.bincount(exits.col, weights, size).clip(1e-300)
        grid, shares = self.generator.grid, self.generator.shares
        return grid.interpolation(x, points=2) @ (
            shares @ (solution + change).reshape(-1, grid.size)
        )

    def _crossing(self, outer: NDArray[np.intp], inner: NDArray[np.intp]) -> Array:
        return np.maximum(self.level[outer] / (self.level[outer] - self.level[inner]), NEAREST)

    def _split(self, rates: sparse.csr_array) -> tuple[sparse.csr_array, ...]:
        """−L among the free nodes; and the rates into the region, across its boundary and by
        leaps."""
        parts = []
        for local, entries in ((True, rates.tocoo()), (False, self.generator.leaps.tocoo())):
            moves = self.free[entries.row] & (entries.row != entries.col)
            row, col, rate = entries.row[moves], entries.col[moves], entries.data[moves]
            leaves = ~self.free[col]
            if local:
                rate[leaves] /= self._crossing(row[leaves], col[leaves])
            parts += [
                sparse.csr_array((rate[some], (row[some], col[some])), shape=rates.shape)
                for some in (~leaves, leaves)
            ]
        steps, crossings, leaps, landings = parts
        total = sum(part.sum(1) for part in parts)
        return sparse.diags_array(total) - steps - leaps, crossings, landings

    @functools.cached_property
    def _reduced(self) -> _Reduced:
        generator, grid = self.generator, self.generator.grid
        layers = np.arange(0, generator.size, grid.size)
        anchors = np.unique(np.add.outer(layers, grid.nearest(generator.anchors)))
        rough = self._split(generator.narrow)[0] if len(grid.shape) == MOST_STATES else None
        return _Reduced(self, anchors[self.free[anchors]], rough)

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

    def __init__(
        self, process: Absorbed, anchors: NDArray[np.intp], rough: sparse.csr_array | None
    ) -> None:
        rest, matrix = np.setdiff1d(np.flatnonzero(process.free), anchors), process.matrix.tocsr()
        self.rest, self.anchors = rest, anchors
        rows = matrix[rest]
        self.inner = _solver(rows[:, rest], None if rough is None else rough.tocsr()[rest][:, rest])
        if not len(anchors):
            return
        leaving, self.outward = process.exits.sum(1), -matrix[anchors][:, rest]
        sources = np.column_stack([-rows[:, anchors].toarray(), leaving[rest]])
        reached = np.column_stack([self.inner(source, False) for source in sources.T])
        direct = np.column_stack([-matrix[anchors][:, anchors].toarray(), leaving[anchors]])
        rates, self.reached = direct + self.outward @ reached, reached[:, :-1]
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


def _solver(
    matrix: sparse.csr_array, rough: sparse.csr_array | None
) -> Callable[[Array, bool], Array]:
    """By sparse LU. Where that would fill in too far, by GMRES with the LU of a `rough` matrix."""
    try:
        factors = splu(
            (matrix if rough is None else rough).tocsc(),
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
