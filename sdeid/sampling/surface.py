"""A polynomial through the residuals, with its degree chosen from them."""

import math

import torch
from torch import Tensor

from sdeid.models import chebyshev

MAX_TERMS = 120
MAX_DEGREE = 12


class Surface:
    """Least squares on the unit cube, at the degree that Schwarz's criterion (BIC) picks."""

    def __init__(self, points: Tensor, values: Tensor) -> None:
        variables, count = points.shape
        sizes = [math.comb(variables + degree, degree) for degree in range(MAX_DEGREE + 1)]
        sizes = [size for size in sizes if size <= max(1, min(MAX_TERMS, count // 2))]
        exponents = chebyshev.up_to_degree(variables, len(sizes) - 1)
        # The terms are in order of degree, so one factorisation gives the fit of every degree.
        q, r = torch.linalg.qr(chebyshev.basis(exponents, points.device)(2 * points - 1).T)
        shares, total = q.T @ values, float(values.square().sum())

        def criterion(size: int) -> float:
            left = max(total - float(shares[:size].square().sum()), 1e-12 * total, 1e-300)
            return count * math.log(left) + size * math.log(count)

        size = min(sizes, key=criterion)
        self._basis = chebyshev.basis(exponents[:size], points.device)
        self._theta = torch.linalg.solve_triangular(
            r[:size, :size], shares[:size, None], upper=True
        )

    def __call__(self, points: Tensor) -> Tensor:
        return (self._theta.T @ self._basis(2 * points.flatten(1) - 1)).view(points.shape[1:])
