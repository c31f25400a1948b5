"""Score tests on the innovations: what a freer model would gain, without fitting it."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from sdeid.models import chebyshev
from sdeid.optim.levenberg_marquardt import inverse
from sdeid.sde.matrices import lower_triangle
from sdeid.sde.structure import Structure
from sdeid.statespace.cells import coordinates, counted_rows
from sdeid.statespace.innovations import Innovations

ROWS_A_TERM = 20
CHUNK = 8192


class Test(NamedTuple):
    chance: float  # the p-value
    gain: float  # in log-likelihood, beyond what chance would give


@dataclass(frozen=True)
class Residuals:
    """Some rows' misses in f and in G, each with unit variance, and where they happened.

    A change δ of a coefficient moves the mean of its residual by about `leverage` · δ.
    """

    values: Tensor  # (coefficients, n)
    leverage: Tensor  # (coefficients, n)
    points: Tensor  # (variables, n): not wrapped
    clock: Tensor
    structure: Structure

    @classmethod
    def of(cls, innovations: Innovations, structure: Structure) -> Residuals:
        rows = counted_rows(innovations)
        noisy = innovations.noisy().all()
        variances = innovations.variances[:, rows]
        if not noisy:  # a predicted variance below the rounding error must not weigh a row
            variances = variances.maximum(variances.mean(1, keepdim=True) / 20)
        spread = variances.clamp_min(1e-300).sqrt()
        units = torch.cat([spread, lower_triangle(spread[:, None] * spread)])
        values = innovations.misses[:, rows] / units
        sizes = values.square().mean(1, keepdim=True).clamp_min(0.1).sqrt()
        leverage = innovations.duration[rows] / units / sizes
        points, clock = innovations.origin[:, rows], innovations.clock[rows]
        return cls(values / sizes, leverage, points, clock, structure)

    @property
    def states(self) -> int:
        """The first so many rows of the values are the drift's."""
        return len(self.structure.unknown)

    def lack_of_fit(self) -> tuple[Test, Test]:
        """Whether the drift's residuals, and G's, follow any smooth function of the variables.

        It is Neyman's smooth test, on polynomials in the ranks.
        """
        points = coordinates(self.structure.wrapped(self.points), self.structure)
        variables, count = points.shape
        degree = {1: 24, 2: 9, 3: 5, 4: 4, 5: 3, 6: 3}.get(variables, 2 if variables <= 12 else 1)
        pure = chebyshev.pure_powers(variables, 8)
        terms = chebyshev.in_order({*chebyshev.up_to_degree(variables, degree), *pure})
        terms = terms[: max(1, count // ROWS_A_TERM)]
        knots = points[:, :: 1 + count // 2000].sort(1).values
        ranks = torch.searchsorted(knots, points.contiguous()).to(points) / knots.shape[1]
        basis = chebyshev.basis(terms, points.device)
        gram = 1e-6 * count * torch.eye(len(terms)).to(points)
        scores = points.new_zeros(len(terms), len(self.values))
        for some, values in zip(ranks.split(CHUNK, 1), self.values.split(CHUNK, 1), strict=True):
            features = basis(2 * some - 1)
            gram, scores = gram.addmm(features, features.T), scores.addmm(features, values.T)
        whitened = torch.linalg.solve_triangular(torch.linalg.cholesky(gram), scores, upper=False)

        # The first so many terms are tested together, for a few such numbers.
        doublings = range(2, 2 + math.ceil(math.log2(len(terms) + 1)))
        sizes = sorted({min(len(terms), 2**k) for k in doublings})
        chi = whitened.square().cumsum(0)[[k - 1 for k in sizes]]
        counts = points.new_tensor(sizes)[:, None]
        chances, gains = torch.special.gammaincc(counts / 2, chi / 2), (chi - counts) / 2
        drift, noise = (
            Test(
                min(1.0, float(chances[:, part].min()) * chances[:, part].numel()),
                float(gains[:, part].amax(0).clamp_min(0).sum()),
            )
            for part in (slice(self.states), slice(self.states, None))
        )
        return drift, noise

    def gains(self, features: Tensor, known: Tensor, row: int) -> Tensor:
        """What each of the features, (k, n), would add to the log-likelihood as a term of one
        coefficient, beside the `known` ones."""
        scores = self._scores(features, known, row)
        return scores.sum(1).square() / (2 * scores.square().sum(1) + 1e-300)

    def joint_gain(self, features: Tensor, known: Tensor, row: int) -> float:
        """The same for all the features together."""
        scores = self._scores(features, known, row)
        return float(scores.sum(1) @ inverse(scores @ scores.T) @ scores.sum(1)) / 2

    def _scores(self, features: Tensor, known: Tensor, row: int) -> Tensor:
        new, old = features * self.leverage[row], known * self.leverage[row]
        return (new - new @ old.T @ inverse(old @ old.T) @ old) * self.values[row]
