"""Products of Chebyshev polynomials, T_α(x) = Πⱼ T_αⱼ(xⱼ), over a set of exponents α."""

import functools
import itertools

import numpy as np
import torch
from torch import Tensor

from sdeid.models.function import Orders

Exponents = tuple[tuple[int, ...], ...]


def up_to_degree(variables: int, degree: int) -> Exponents:
    return tuple(
        tuple(factors.count(j) for j in range(variables))
        for total in range(degree + 1)
        for factors in itertools.combinations_with_replacement(range(variables), total)
    )


def pure_powers(variables: int, degree: int) -> Exponents:
    axes = range(variables)
    return tuple(tuple(k * (i == j) for i in axes) for k in range(1, degree + 1) for j in axes)


def in_order(terms: set[tuple[int, ...]]) -> Exponents:
    """By degree."""
    return tuple(sorted(terms, key=lambda term: (sum(term), term)))


def with_lower_terms(terms: set[tuple[int, ...]]) -> set[tuple[int, ...]]:
    """Add every term that divides one of `terms`. Derivatives then stay within the set."""
    closed: set[tuple[int, ...]] = set()
    while terms:
        closed |= terms
        terms = {
            (*term[:j], power - 1, *term[j + 1 :])
            for term in terms
            for j, power in enumerate(term)
            if power
        } - closed
    return closed


def table(x: Tensor, degree: int) -> Tensor:
    """T₀ … T_degree at x. Outside [−1, 1], T₂ and above keep their values at the edge.

    A series then continues along its best straight line, where a polynomial would explode.
    """
    inside = x.clamp(-1, 1)
    if x.numel() > 2000 and not x.requires_grad:  # fewest passes over memory
        rows = x.new_empty(degree + 1, *x.shape)
        rows[0], rows[1], twice = 1, inside, 2 * inside
        for k in range(2, degree + 1):
            torch.mul(twice, rows[k - 1], out=rows[k]).sub_(rows[k - 2])
        rows[1] = x
        return rows
    rows = torch.stack([torch.ones_like(x), inside])
    while (top := len(rows) - 1) < degree:  # fewest calls: T₍ₘ₊ₖ₎ = 2 Tₘ Tₖ − T₍ₘ₋ₖ₎ doubles it
        more = min(top, degree - top)
        lower = rows[top - more : top].flip(0).neg_()
        rows = torch.cat([rows, lower.addcmul_(rows[top], rows[1 : more + 1], value=2)])
    return torch.cat([rows[:1], x[None], rows[2:]])


class Basis:
    def __init__(self, exponents: Exponents, device: torch.device) -> None:
        self._powers = np.array(exponents)
        self._device, self.size = device, len(exponents)
        self._degree = max(1, int(self._powers.max()))
        # Most terms involve few variables, so multiply only the factors that are not T₀ = 1.
        active = np.argsort(self._powers == 0, axis=1, kind="stable")
        active = active[:, : max(1, np.count_nonzero(self._powers, axis=1).max())]
        rows = np.take_along_axis(self._powers, active, 1) * self._powers.shape[1] + active
        self._first, *others = torch.tensor(rows.T.copy(), device=device).unbind()
        counts, self._others = np.count_nonzero(self._powers, axis=1), []
        for k, factor in enumerate(others, 2):
            low, high = np.flatnonzero(counts >= k)[[0, -1]]
            self._others.append((slice(low, high + 1), factor[low : high + 1]))
        self.operator = functools.cache(self._operator)

    def __call__(self, x: Tensor) -> Tensor:
        """Every term at x, (variables, n), as (terms, n)."""
        rows = table(x, self._degree).flatten(0, 1)
        features = rows.index_select(0, self._first)
        for span, factor in self._others:
            features[span].mul_(rows.index_select(0, factor))
        return features

    def _operator(self, states: int, orders: Orders, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        """Differentiation as sparse matrices, (J·terms, terms), in two forms.

        The first maps a series' coefficients to those of its J derivatives. The second maps the
        terms' values to the values of their derivatives.
        """
        powers = self._powers
        along_axis = np.zeros((self._degree + 1,) * 2)
        along_axis[:-1] = np.polynomial.chebyshev.chebder(np.eye(self._degree + 1))
        differ = powers[:, None] != powers[None]
        single = [
            torch.tensor(
                along_axis[np.ix_(powers[:, j], powers[:, j])] * (differ.sum(2) == differ[..., j])
            )
            for j in range(states)
        ]
        identity = torch.eye(len(powers), dtype=torch.float64)
        blocks = [
            functools.reduce(torch.matmul, [single[j] for j in axes] or [identity])
            for order in orders
            for axes in itertools.product(range(states), repeat=order)
        ]
        on_coefficients, on_values = torch.cat(blocks), torch.cat([block.T for block in blocks])
        return (
            on_coefficients.to(self._device, dtype).to_sparse(),
            on_values.to(self._device, dtype).to_sparse(),
        )


basis = functools.lru_cache(maxsize=256)(Basis)


@functools.lru_cache(maxsize=256)
def union(sets: tuple[Exponents, ...], device: torch.device) -> tuple[Basis, list[Tensor]]:
    """A basis with the terms of all the sets, and where each set's terms lie in it."""
    # Those with many factors side by side, so that only they pay for the later ones.
    ordered = sorted(dict.fromkeys(itertools.chain(*sets)), key=lambda term: term.count(0))
    places = {term: k for k, term in enumerate(ordered)}
    indices = [torch.tensor([places[term] for term in terms], device=device) for terms in sets]
    return basis(tuple(places), device), indices
