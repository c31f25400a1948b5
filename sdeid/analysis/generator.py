"""The generator L = f·∇ + D : ∇∇ of an SDE as a sparse matrix, and the equations that it poses."""

from __future__ import annotations

import functools
import itertools
import math
from collections import defaultdict
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray
from scipy import sparse
from scipy.linalg import solve_triangular
from scipy.sparse.linalg import LinearOperator, gmres, splu

from sdeid.analysis.grid import Grid
from sdeid.analysis.held import Array, Held
from sdeid.errors import SdeidError

MOST_STATES = 3
NEAREST = 1e-6  # the share of a cell within which a node counts as on a region's boundary
RESIDUAL = 1e-10  # relative, of an iterative solution


class Unresolved(SdeidError):
    """No affordable grid resolves the problem. A caller that can simulate does so."""

    def __init__(self) -> None:
        super().__init__(
            "No grid resolves this SDE: its noise is too weak for the range that it covers. "
            "Use a histogram of simulated paths, or stationary_density."
        )


class Generator:
    """Along each state, D u″ + f u′ takes the five-point formula that is exact for cubics and for
    exp(−f x / D), which is Il'in's exponential fitting on a wider stencil. It is central and of
    fourth order where the noise rules a cell, and upwind and of third order where there is none,
    as with inertia. It adds no diffusion of its own. Mixed derivatives are central.

    Next to an absorbing region the formula has three points, and is Scharfetter and Gummel's.
    That, and the walls, leave second order.
    """

    def __init__(self, sde: Held, grid: Grid, anchors: Array | None = None) -> None:
        """`anchors` are states, (d, k), at which paths may linger for very long."""
        self.grid, self.anchors = grid, sde.wells if anchors is None else anchors
        self.f, self.diffusivity = sde.fields(grid.nodes)
        if not (np.isfinite(self.f).all() and np.isfinite(self.diffusivity).all()):
            raise SdeidError("f or G is not finite all over the domain. Narrow it, or add a wall.")

    @functools.cached_property
    def wide(self) -> sparse.csr_array:
        return self._matrix(wide=True)

    @functools.cached_property
    def narrow(self) -> sparse.csr_array:
        return self._matrix(wide=False)

    def stationary(self) -> Array:
        """The probability of each cell, from Lᵀp = 0: the time spent there between two visits to
        one node. Far in the tails it can be slightly negative."""
        grid = self.grid
        home = grid.nearest(np.hstack([self.anchors, grid.box.mean(0)[:, None]]))[0]
        for _ in range(2):  # a node that is hardly ever visited costs digits, so try a better one
            at_home = np.arange(grid.size) == home
            visits = Absorbed(self, np.where(at_home, 0.0, 1.0), sharp=False)
            times = visits.occupation(self.wide[[home]].toarray()[0]) + at_home
            if np.abs(times).max() < 1e6:
                break
            home = np.abs(times).argmax()
        return times / times.sum()

    def _matrix(self, wide: bool) -> sparse.csr_array:
        steps, axes = self.grid.steps, np.eye(len(self.f), dtype=int)
        weights: dict[tuple[int, ...], Array] = defaultdict(lambda: np.zeros(self.grid.size))
        for j, axis in enumerate(axes):
            speed, rate = self.f[j] / steps[j], self.diffusivity[j, j] / steps[j] ** 2
            for k, weight in _along_axis(speed, rate, wide).items():
                weights[tuple(k * axis)] += weight
        for j, k in itertools.combinations(range(len(axes)), 2):
            if self.diffusivity[j, k].any():
                rate = self.diffusivity[j, k] / (2 * steps[j] * steps[k])
                shares = {1: 4 / 3, 2: -1 / 12} if wide else {1: 1.0}
                for (reach, share), a, b in itertools.product(shares.items(), (1, -1), (1, -1)):
                    weights[tuple(reach * (a * axes[j] + b * axes[k]))] += a * b * share * rate
        return self.grid.stencil(weights)


def _along_axis(speed: Array, rate: Array, wide: bool) -> dict[int, Array]:
    """The weights of rate u″ + speed u′, by offset, on a grid of unit step."""
    peclet = (np.abs(speed) / np.maximum(rate, np.abs(speed) / 200 + 1e-300)).clip(1e-3)
    fitted = np.maximum(rate * (peclet / 2) / np.tanh(peclet / 2), np.abs(speed) / 2)
    if not wide:
        return {-1: fitted - speed / 2, 0: -2 * fitted, 1: fitted + speed / 2}
    fourth = (fitted - rate) / (2 * np.sinh(peclet / 2)) ** 2 - fitted / 6
    near, far = rate - 4 * fourth, fourth
    return {
        -2: far + speed / 12,
        -1: near - 2 * speed / 3,
        0: -2 * (near + far),
        1: near + 2 * speed / 3,
        2: far - speed / 12,
    }


class Absorbed:
    """The process until it enters the region where `level`, given at the nodes, is not positive.

    A jump of the chain that crosses the boundary at a share θ of its length ends there, at 1/θ
    times its rate (Gibou et al., J. Comput. Phys. 176, 2002), so the boundary need not follow the
    grid. Arrays cover all the nodes.
    """

    def __init__(self, generator: Generator, level: Array, sharp: bool = True) -> None:
        self.generator, self.level, self.free = generator, level, level > 0
        rates = generator.wide
        if sharp:
            near = (abs(rates) @ ~self.free > 0).astype(float)
            rates = sparse.diags_array(1 - near) @ rates
            rates += sparse.diags_array(near) @ generator.narrow
        self.matrix, self.exits = self._split(rates)

    def exit_time(self) -> Array:
        """L T = −1, and T = 0 in the region."""
        return self._solve(np.ones(len(self.free)), transposed=False)

    def chance(self, values: Array) -> Array:
        """L q = 0, and q = `values` in the region."""
        inside = np.where(self.free, 0, values)
        return self._solve(self.exits @ inside, transposed=False) + inside

    def occupation(self, start: Array) -> Array:
        """The mean time spent in each cell, from a distribution of starts."""
        return self._solve(start, transposed=True)

    def arrivals(self, start: Array) -> Array:
        """Where the region is entered. Each place is shared between the nodes to either side."""
        exits, size = self.exits.tocoo(), len(self.free)
        flux = self.occupation(start)[exits.row] * exits.data
        share = self._crossing(exits.row, exits.col)
        outer = np.bincount(exits.row, flux * (1 - share), size)
        return (outer + np.bincount(exits.col, flux * share, size)) / flux.sum()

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
        exits, size = self.exits.tocoo(), len(self.free)
        share = self._crossing(exits.row, exits.col)
        weights = np.abs(exits.data) * share**3
        beyond = (solution[exits.col] - solution[exits.row]) * (1 / share - 1)
        change = np.bincount(exits.col, weights * beyond, size)
        change = change / np.bincount(exits.col, weights, size).clip(1e-300)
        return self.generator.grid.interpolation(x, points=2) @ (solution + change)

    def _crossing(self, outer: NDArray[np.intp], inner: NDArray[np.intp]) -> Array:
        return np.maximum(self.level[outer] / (self.level[outer] - self.level[inner]), NEAREST)

    def _split(self, rates: sparse.csr_array) -> tuple[sparse.csr_array, sparse.csr_array]:
        """−L among the free nodes, and the rates from them into the region."""
        entries = rates.tocoo()
        moves = self.free[entries.row] & (entries.row != entries.col)
        row, col, rate = entries.row[moves], entries.col[moves], entries.data[moves]
        leaves = ~self.free[col]
        rate[leaves] /= self._crossing(row[leaves], col[leaves])
        inner, exits = (
            sparse.csr_array((rate[some], (row[some], col[some])), shape=rates.shape)
            for some in (~leaves, leaves)
        )
        return sparse.diags_array(np.bincount(row, rate, len(self.free))) - inner, exits

    @functools.cached_property
    def _reduced(self) -> _Reduced:
        generator = self.generator
        anchors = np.unique(generator.grid.nearest(generator.anchors))
        rough = self._split(generator.narrow)[0] if len(generator.f) == MOST_STATES else None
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
