"""The innovations pooled by where they happened: local estimates, and a test for lack of fit."""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
from torch import Tensor

from sdeid.data.partition import equal_cells
from sdeid.learners.transition.innovations import Innovations
from sdeid.models import chebyshev
from sdeid.sde.matrices import lower_triangle
from sdeid.sde.structure import Structure

MOST_ROWS = 200_000
MOST_CELLS = 512
ROWS_A_CELL = 40


class Cells(NamedTuple):
    centres: Tensor  # (variables, cells)
    misses: Tensor  # (rates, cells): what the data would add to the model's f and G there
    errors: Tensor  # their standard errors
    bulk: Tensor  # (2, variables): the box around the data, short of any far stragglers


class LackOfFit(NamedTuple):
    drift: float  # p-values
    noise: float
    share: float  # of the innovations' variance, that a better drift would explain


def located(innovations: Innovations, structure: Structure) -> tuple[Tensor, Tensor]:
    """Some counted rows, and where their intervals began, with the angles from −π to π."""
    rows = innovations.counted.nonzero()[:, 0]
    rows = rows[:: 1 + len(rows) // MOST_ROWS]
    return rows, structure.wrapped(innovations.origin[:, rows])


def pooled(innovations: Innovations, rows: Tensor, points: Tensor, members: Tensor) -> Cells:
    """`members`, (cells, size), says which of the located rows make up each cell."""
    misses, time = innovations.misses[:, rows[members]], innovations.duration[rows[members]].sum(1)
    low, high = points.quantile(points.new_tensor([1e-3, 1 - 1e-3]), dim=1)
    bulk = torch.stack(points.aminmax(dim=1)).clamp(low.lerp(high, -0.15), low.lerp(high, 1.15))
    return Cells(points[:, members].mean(2), misses.sum(2) / time, misses.norm(dim=2) / time, bulk)


def cells(innovations: Innovations, structure: Structure) -> Cells:
    rows, points = located(innovations, structure)
    count = min(MOST_CELLS, max(8, len(rows) // ROWS_A_CELL))
    return pooled(innovations, rows, points, equal_cells(points, count))


def lack_of_fit(innovations: Innovations, structure: Structure) -> LackOfFit:
    """Whether the innovations, and their excess squares, follow any smooth function of the state.

    It is Neyman's smooth test, on polynomials in the ranks.
    """
    rows, points = located(innovations, structure)
    variables, count = points.shape
    variances = innovations.variances[:, rows]
    spread = variances.maximum(0.05 * variances.mean(1, keepdim=True)).clamp_min(1e-300).sqrt()
    misses = innovations.misses[:, rows] / torch.cat(
        [spread, lower_triangle(spread[:, None] * spread)]
    )
    misses /= misses.square().mean(1, keepdim=True).clamp_min(0.1).sqrt()

    degree = {1: 24, 2: 9, 3: 5, 4: 4}.get(
        variables, 3 if variables <= 6 else 2 if variables <= 12 else 1
    )
    pure = chebyshev.pure_powers(variables, 8)
    terms = chebyshev.in_order({*chebyshev.up_to_degree(variables, degree), *pure})
    terms = terms[: max(1, count // 20)]
    knots = points[:, :: 1 + count // 2000].sort(1).values
    ranks = torch.searchsorted(knots, points.contiguous()).to(points) / knots.shape[1]
    gram, pulls, basis = 0, 0, chebyshev.basis(terms, points.device)
    for some, values in zip(ranks.split(8192, dim=1), misses.split(8192, dim=1), strict=True):
        features = basis(2 * some - 1)
        gram, pulls = gram + features @ features.T, pulls + features @ values.T  # type: ignore[assignment]
    factor = torch.linalg.cholesky(gram + 1e-6 * count * torch.eye(len(terms)).to(points))
    chi = torch.linalg.solve_triangular(factor, pulls, upper=False).square().cumsum(0)

    # The first so many terms are tested together, for a few such numbers.
    sizes = sorted(
        {min(len(terms), 2**k) for k in range(2, 2 + math.ceil(math.log2(len(terms) + 1)))}
    )
    chances = torch.special.gammaincc(
        points.new_tensor(sizes)[:, None] / 2, chi[[k - 1 for k in sizes]] / 2
    )
    drift, noise = (float(p.min() * p.numel()) for p in chances.tensor_split([len(spread)], dim=1))
    share = float(chi[-1, : len(spread)].max() - len(terms)) / count
    return LackOfFit(min(drift, 1), min(noise, 1), share)
