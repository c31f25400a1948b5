"""A weighted sum of symbolic terms, such as 1.02 x − 0.98 x³, in the user's own units."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Self

import sympy
import torch
from torch import Tensor

from sdeid.models.function import Function, Orders
from sdeid.sde import formulas
from sdeid.sde.matrices import product
from sdeid.sde.program import Program


@dataclass(frozen=True, eq=False)
class Terms(Function):
    """Σ θₖ termₖ(x). During a fit, most θₖ are zero: those terms are the candidates."""

    variables: tuple[str, ...]
    library: tuple[str, ...]
    fixed: tuple[str, ...] = ()  # further terms, whose coefficients are 1

    linear = True
    symbolic = True

    @property
    def terms(self) -> int:
        return max(1, len(self.library))

    def expressions(self) -> list[sympy.Expr]:
        whole = self.whole()
        terms = (formulas.read(term, self.variables) for term in whole.library)
        return [sympy.Add(*(c * term for c, term in zip(whole.theta.tolist(), terms, strict=True)))]

    def is_polynomial(self, degree: int) -> bool:
        terms = self.whole().pruned().library
        return formulas.are_polynomials(terms, self.variables, (), self.states, degree)

    def whole(self) -> Self:
        """With the fixed terms among the others."""
        theta = torch.cat([self.theta, self.theta.new_ones(len(self.fixed))])
        return replace(self, library=self.library + self.fixed, theta=theta, fixed=())

    def pruned(self) -> Self:
        """Without the candidates."""
        return self.among(self.theta != 0)

    def among(self, used: Tensor) -> Self:
        library = tuple(itertools.compress(self.library, used.tolist()))
        return replace(self, library=library, theta=self.theta[used])

    def derivatives(self, points: Tensor, orders: Orders) -> Tensor:
        return self.together([(self, orders)])(points)[0]

    @staticmethod
    def together(requests: Sequence[tuple[Terms, Orders]]) -> Callable[[Tensor], Sequence[Tensor]]:
        used = [(function.whole().pruned(), orders) for function, orders in requests]
        blocks = [
            torch.block_diag(*[f.theta[None]] * sum(f.states**k for k in orders))
            for f, orders in used
        ]
        table = _table(
            tuple(e for f, orders in used for e in f._derived(orders)), used[0][0].variables
        )
        matrix = torch.block_diag(*blocks) @ table.matrix.to(blocks[0])
        rows = [len(block) for block in blocks]
        return lambda points: (
            (matrix @ table.products(points)).view(-1, *points.shape[1:]).split_with_sizes(rows)
        )

    @staticmethod
    def shifted(
        requests: Sequence[tuple[Terms, Orders]], shifts: Sequence[Tensor]
    ) -> Callable[[Tensor], Sequence[Tensor]]:
        derived = tuple(e for f, orders in requests for e in f._derived(orders))
        table, rows = (
            _table(derived, requests[0][0].variables),
            [sum(f.states**k for k in orders) for f, orders in requests],
        )
        each = [
            f.theta[:, None] + shift
            for (f, _), shift, count in zip(requests, shifts, rows, strict=True)
            for _ in range(count)
        ]
        weights = torch.cat(each)[:, None]
        sums = torch.block_diag(*(weights.new_ones(1, len(theta)) for theta in each))

        def values(points: Tensor) -> Sequence[Tensor]:
            terms = (table.matrix @ table.products(points)).unflatten(1, (-1, weights.shape[2]))
            return (sums @ terms.mul_(weights).flatten(1)).view(-1, *points.shape[1:]).split(rows)

        return values

    @staticmethod
    def responses(functions: Sequence[Terms], points: Tensor, weights: Tensor) -> list[Tensor]:
        union, places = _union(tuple(f.library for f in functions), points.device)
        values = replace(functions[0], library=union).sensitivity(points, (0,), weights)[:, 0].T
        own = {library: values.index_select(0, k).T[:, None] for library, k in places.items()}
        return [own[function.library] for function in functions]

    def pullback(self, points: Tensor, orders: Orders, cotangent: Tensor) -> Tensor:
        table = _table(self._derived(orders), self.variables)
        groups, rows, derivatives, size = cotangent.shape
        values = table.matrix.to(points) @ table.products(points.mT)
        values = values.view(derivatives, len(self.library), size * groups)
        pulled = product(cotangent.permute(1, 2, 3, 0).flatten(2), values)
        return pulled.view(rows, len(self.library), size, groups).sum(2).permute(2, 0, 1)

    def sensitivity(self, points: Tensor, orders: Orders, weights: Tensor) -> Tensor:
        table = _table(self._derived(orders), self.variables)
        products = table.products(points.mT).unflatten(1, (len(weights), -1))
        products = weights @ products if len(weights) > 1 else products[:, 0] * weights
        rows = sum(self.states**order for order in orders)
        values = products if table.plain else table.matrix.to(points) @ products
        values = values.view(rows, len(self.library), points.shape[1])
        return values.permute(2, 0, 1)

    def _derived(self, orders: Orders) -> tuple[sympy.Expr, ...]:
        return _derived(self.library, self.variables, self.states, orders)


@functools.lru_cache(maxsize=256)
def _union(
    libraries: tuple[tuple[str, ...], ...], device: torch.device
) -> tuple[tuple[str, ...], dict[tuple[str, ...], Tensor]]:
    """The terms of all the libraries, and the places of each one's among them."""
    union = {term: k for k, term in enumerate(dict.fromkeys(itertools.chain(*libraries)))}
    places = {own: [union[term] for term in own] for own in libraries}
    return tuple(union), {own: torch.tensor(k, device=device).long() for own, k in places.items()}


@functools.lru_cache(maxsize=256)
def _derived(
    library: tuple[str, ...], variables: tuple[str, ...], states: int, orders: Orders
) -> tuple[sympy.Expr, ...]:
    """Each derivative of each term, with the terms varying fastest."""
    terms = [formulas.read(term, variables) for term in library]
    return formulas.derivatives(terms, variables[:states], orders)


class _Table:
    """Expressions as `matrix` times products of a few factors, such as x², y and cos(q).

    Hundreds of terms then cost a handful of tensor operations, not a few each.
    """

    def __init__(self, expressions: tuple[sympy.Expr, ...], variables: tuple[str, ...]) -> None:
        products: dict[sympy.Expr, int] = {sympy.S.One: 0}
        entries = []
        for row, expression in enumerate(expressions):
            for term in sympy.Add.make_args(expression):
                number, rest = term.as_coeff_Mul()
                entries.append((row, products.setdefault(rest, len(products)), float(number)))
        self.matrix = torch.zeros(len(expressions), len(products), dtype=torch.float64)
        for row, column, number in entries:
            self.matrix[row, column] = number
        self.plain = self.matrix.equal(torch.eye(len(products)).to(self.matrix))
        split = [sympy.Mul.make_args(term) for term in products]
        factors = {factor: k for k, factor in enumerate(dict.fromkeys(itertools.chain(*split)))}
        self._program = Program([formulas.symbol(name) for name in variables], list(factors))
        columns = itertools.zip_longest(*([factors[f] for f in s] for s in split), fillvalue=0)
        places = torch.tensor(list(columns))
        self._columns = functools.cache(lambda device: places.to(device).unbind())

    def products(self, points: Tensor) -> Tensor:
        """(products, all the points)."""
        factors = self._program(points.flatten(1).unbind())
        first, *others = self._columns(points.device)
        if not others:
            return factors
        values = factors.index_select(0, first)
        for column in others:
            values.mul_(factors.index_select(0, column))
        return values


_table = functools.lru_cache(maxsize=256)(_Table)
