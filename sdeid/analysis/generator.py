"""The generator L = f·∇ + D : ∇∇ of an SDE as a sparse matrix."""

from __future__ import annotations

import functools
import itertools
import math
from collections import defaultdict
from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.special import softmax

from sdeid.analysis.grid import Grid
from sdeid.analysis.held import Array, Held
from sdeid.errors import SdeidError

MOST_STATES = 3
MOST_NODES = {1: 300_000, 2: 70_000, 3: 30_000}  # with all the layers, by the number of states
MOST_JUMPS = 1_200_000  # entries of their matrix


class Unresolved(SdeidError):
    """No affordable grid resolves the problem. A caller that can simulate does so."""

    def __init__(self) -> None:
        super().__init__(
            "No grid resolves this SDE: its noise is too weak for the range that it covers, or "
            "it has too many states. Ask for the potential of one or two, with states=."
        )


class Moves(NamedTuple):
    """The entries of a generator off its diagonal, which follows since each row sums to zero."""

    start: Array
    end: Array
    rate: Array

    @classmethod
    def of(cls, matrix: sparse.sparray, first: int = 0) -> Moves:
        """`first` is the index of the matrix's first node."""
        rows = matrix.tocsr()
        start = np.arange(rows.shape[0]).repeat(np.diff(rows.indptr))
        return cls(start + first, rows.indices + first, rows.data).among(start != rows.indices)

    @classmethod
    def joined(cls, *parts: Moves) -> Moves:
        return cls(*map(np.concatenate, zip(*parts, strict=True)))

    def among(self, kept: Array) -> Moves:
        return Moves(self.start[kept], self.end[kept], self.rate[kept])

    def outflow(self, size: int, values: Array | None = None) -> Array:
        """The total rate from each node, or the rates' product with values at their ends."""
        weights = self.rate if values is None else self.rate * values[self.end]
        return np.bincount(self.start, weights, size).astype(float)

    def inflow(self, shares: Array) -> Array:
        """The flux into each node from a distribution."""
        return np.bincount(self.end, shares[self.start] * self.rate, len(shares)).astype(float)


class Generator:
    """Along each state, D u″ + f u′ takes the five-point formula that is exact for cubics and for
    exp(−f x / D), which is Il'in's exponential fitting on a wider stencil. It is central and of
    fourth order where the noise rules a cell, and upwind and of third order where there is none,
    as with inertia. It adds no diffusion of its own. Mixed derivatives are central.

    Next to an absorbing region the formula has three points, and is Scharfetter and Gummel's.
    That, and the walls, leave second order.

    Each state of a hidden chain is one layer of nodes. Its rates join the layers, and jumps join
    the nodes of a layer.
    """

    def __init__(self, sde: Held, grid: Grid, anchors: Array | None = None) -> None:
        """`anchors` are states, (d, k), at which paths may linger for very long."""
        self.grid, self.anchors = grid, sde.wells if anchors is None else anchors
        chain, self.jumps = sde.latent.chain, sde.latent.jumps
        self.shares = chain.shares().numpy() if chain else np.ones(1)
        self.switching = chain.generator().fill_diagonal_(0).numpy() if chain else np.zeros((1, 1))
        self.size, reach = grid.size * len(self.shares), len(self.jumps.states) if self.jumps else 0
        if self.size > MOST_NODES[len(grid.shape)] or self.size * grid.side**reach > MOST_JUMPS:
            raise Unresolved
        fields = {regime: regime.fields(grid.nodes) for regime in sde.regimes}
        if not all(np.isfinite(part).all() for pair in fields.values() for part in pair):
            raise SdeidError("f or G is not finite all over the domain. Narrow it, or add a wall.")
        self.fields = [(fields[own][0], factor * fields[own][1]) for own, factor in sde.layers]

    @functools.cached_property
    def wide(self) -> Moves:
        return self._local(wide=True)

    @functools.cached_property
    def narrow(self) -> Moves:
        return self._local(wide=False)

    @functools.cached_property
    def leaps(self) -> Moves:
        """The switches and the jumps."""
        nodes, (start, end) = np.arange(self.grid.size), np.nonzero(self.switching)
        ends = (np.add.outer(layer * len(nodes), nodes).ravel() for layer in (start, end))
        switches = Moves(next(ends), next(ends), self.switching[start, end].repeat(len(nodes)))
        if not self.jumps:
            return switches
        kernels = [sparse.eye_array(self.grid.side) for _ in self.grid.shape]
        for j, *size in zip(self.jumps.states, self.jumps.means, self.jumps.variances, strict=True):
            kernels[j] = _jump_kernel(self.grid, j, *size)
        layers = self.jumps.rate * sparse.eye_array(len(self.shares))
        return Moves.joined(switches, Moves.of(functools.reduce(sparse.kron, kernels, layers)))

    def starting_at(self, x: Array) -> Array:
        """A distribution that is shared among the states (d, n), with the chain at rest."""
        return np.outer(self.shares, self.grid.spread(x)).ravel()

    def _local(self, wide: bool) -> Moves:
        layers = enumerate(self._matrix(*pair, wide) for pair in self.fields)
        return Moves.joined(*(Moves.of(matrix, k * self.grid.size) for k, matrix in layers))

    def _matrix(self, f: Array, diffusivity: Array, wide: bool) -> sparse.csr_array:
        steps, axes = self.grid.steps, np.eye(len(f), dtype=int)
        weights: dict[tuple[int, ...], Array] = defaultdict(lambda: np.zeros(self.grid.size))
        for j, axis in enumerate(axes):
            speed, rate = f[j] / steps[j], diffusivity[j, j] / steps[j] ** 2
            for k, weight in _along_axis(speed, rate, wide).items():
                weights[tuple(k * axis)] += weight
        for j, k in itertools.combinations(range(len(axes)), 2):
            if diffusivity[j, k].any():
                rate = diffusivity[j, k] / (2 * steps[j] * steps[k])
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


def _jump_kernel(grid: Grid, j: int, mean: float, variance: float) -> sparse.csr_array:
    """The chances of landing on each node along state j, after wrapping or mirroring."""
    side, shift = grid.side, mean / grid.steps[j]
    deviation = max(math.sqrt(variance) / grid.steps[j], 0.5)
    reach = np.arange(math.floor(shift - 9 * deviation), math.ceil(shift + 9 * deviation) + 1)
    turn = side if grid.periodic[j] else 2 * side
    chances = np.bincount(reach % turn, softmax(-(((reach - shift) / deviation) ** 2) / 2), turn)
    start, end = np.ogrid[:side, :side]
    mirrored = 0 if grid.periodic[j] else chances[(-1 - end - start) % turn]
    return sparse.csr_array(chances[(end - start) % turn] + mirrored)
