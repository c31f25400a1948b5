"""Algebra on many small matrices at once, which have their rows and columns as the first axes."""

import math

import torch
from torch import Tensor


def outer(g: Tensor) -> Tensor:
    """G = g gᵀ at each point: (d, m, ...) to (d, d, ...)."""
    if g.shape[1] <= 2:
        return (g[:, None] * g[None]).sum(2)
    first, *others = g.unbind(1)  # all the noises at once would take m times the memory
    total = first[:, None] * first
    for column in others:
        total.addcmul_(column[:, None], column)
    return total


def product(a: Tensor, b: Tensor) -> Tensor:
    """(i, k, n) times (k, ..., n), as (i, ..., n)."""
    rows, inner, count = a.shape
    columns, others = a.view(rows, inner, *[1] * (b.ndim - 2), count).unbind(1), b.unbind()
    total = columns[0] * others[0]
    for column, row in zip(columns[1:], others[1:], strict=True):
        total.addcmul_(column, row)
    return total


def diagonal(matrix: Tensor) -> Tensor:
    """(d, d, ...) to (d, ...)."""
    return matrix.diagonal().movedim(-1, 0)


def identity(d: int, like: Tensor) -> Tensor:
    """(d, d, 1)."""
    return torch.eye(d, dtype=like.dtype, device=like.device)[..., None]


def lower_triangle(matrix: Tensor) -> Tensor:
    """(d, d, ...) to (d (d + 1) / 2, ...), row by row."""
    rows, columns = torch.tril_indices(len(matrix), len(matrix), device=matrix.device)
    return matrix[rows, columns]


def symmetric(entries: Tensor, d: int) -> Tensor:
    """The inverse of `lower_triangle`."""
    places = [max(j, k) * (max(j, k) + 1) // 2 + min(j, k) for j in range(d) for k in range(d)]
    index = torch.tensor(places, device=entries.device)
    return entries.index_select(0, index).view(d, d, *entries.shape[1:])


def triangle_places(d: int) -> list[tuple[int, int]]:
    """The row and the column of each entry of `lower_triangle`."""
    return [(i, j) for i in range(d) for j in range(i + 1)]


def clipped_cholesky(
    matrix: Tensor, least: Tensor | None = None, steepest: float | None = None
) -> Tensor:
    """L with L Lᵀ = matrix, (d, d, ...), where that is positive semi-definite.

    Elsewhere L Lᵀ keeps the positive variances and caps the correlations, whatever the units.
    L's diagonal is raised to `least`, (d, ...), where it would be smaller. In units of that,
    no entry is more than `steepest` times the diagonal one above it, which bounds L's inverse.
    """
    factor, rest, tiny = torch.zeros_like(matrix), matrix, torch.finfo(matrix.dtype).tiny
    for j in range(last := matrix.shape[0] - 1):
        room = diagonal(rest).clamp_min(tiny).sqrt_()
        factor[j, j] = pivot = room[0] if least is None else room[0].maximum(least[j])
        room = room[1:]
        if steepest and least is not None:
            room = room.minimum(pivot * (steepest * least[j + 1 :] / least[j]))
        factor[j + 1 :, j] = below = (rest[1:, 0] / pivot).clamp(-room, room)
        rest = torch.addcmul(rest[1:, 1:], below[:, None], below, value=-1)
    pivot = rest[0, 0].clamp_min(tiny).sqrt()
    factor[last, last] = pivot if least is None else pivot.maximum(least[last])
    return factor


def over_lower(matrix: Tensor, factor: Tensor) -> Tensor:
    """M L⁻¹, for M (k, d, n) and a lower triangular L (d, d, n), by back substitution."""
    result = matrix.clone(memory_format=torch.contiguous_format)
    for j in reversed(range(factor.shape[0])):
        column = result[:, j : j + 1].div_(factor[j, j])
        if j:
            result[:, :j].addcmul_(column, factor[j, :j], value=-1)
    return result


def inverse_lower(factor: Tensor) -> Tensor:
    """The inverse of a lower triangular (d, d, n)."""
    return over_lower(identity(len(factor), factor).expand_as(factor), factor)


def stiffness(a: Tensor) -> Tensor:
    """About the size of a square matrix's eigenvalues, whatever the units of its rows: (n,)."""
    return a[0, 0].abs() if len(a) == 1 else (a * a.transpose(0, 1)).abs_().sum((0, 1)).sqrt_()


def exponential(a: Tensor, largest: float) -> Tensor:
    """exp(A) to about a percent, by scaling and squaring; `largest` bounds the eigenvalues."""
    if len(a) == 1:
        return a.exp()
    squarings = max(0, math.ceil(math.log2(2 * largest + 1e-9)))
    a, one = a / 2**squarings, identity(len(a), a)
    result = one + product(a, one + product(a / 2, one + a / 3))
    for _ in range(squarings):
        result = product(result, result)
    return result
