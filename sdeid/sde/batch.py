"""Thousands of terms in hundreds of variables, at the cost of a few tensor operations for each form
that they take. A `Program` costs a few for each term."""

import functools
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, Self

import sympy
import torch
from torch import Tensor

from sdeid.sde import formulas
from sdeid.sde.program import Program

_WORD = re.compile(rf"{formulas.NAME.pattern}(?![\w(])|\d+\.\d*(?:e[-+]?\d+)?|\d+e[-+]?\d+")
# A term in v0, v1, ... and c0, c1, ..., with the variables and the decimals that those stand for.
Pattern = tuple[str | sympy.Expr, list[int], list[float]]


class Batch:
    def __init__(self, patterns: Sequence[Pattern]) -> None:
        self.uses, groups = [used for _, used, _ in patterns], defaultdict(list)
        for row, (form, used, numbers) in enumerate(patterns):
            groups[form, max(1, len(used)), len(numbers)].append((row, used or [0], numbers))
        self._groups = []
        for key, members in groups.items():
            rows, slots, decimals = zip(*members, strict=True)
            arrays = torch.tensor(slots).T, torch.tensor(decimals, dtype=torch.double).T[..., None]
            self._groups.append((_program(*key), torch.tensor(rows), *arrays))

    @classmethod
    def of(cls, library: Sequence[str], variables: Sequence[str]) -> Self:
        """From text, which spares SymPy all but one term of each form."""
        places = {name: j for j, name in enumerate(variables)}

        def pattern(term: str) -> Pattern:
            words = dict.fromkeys(_WORD.findall(term))
            used, numbers = [w for w in words if w in places], [w for w in words if w[0].isdigit()]
            slots = dict(zip(used + numbers, _slots(len(used), len(numbers)), strict=True))
            form = _WORD.sub(lambda word: slots.get(word[0], word[0]), term)
            return form, [places[name] for name in used], [*map(float, numbers)]

        return cls([*map(pattern, library)])

    def __call__(self, points: Tensor) -> Tensor:
        """(terms, n), at points (variables, n)."""
        values = points.new_empty(len(self.uses), points.shape[1])
        for rows, some in self._by_form(points):
            values.index_copy_(0, rows, some)
        return values

    def sums(
        self, points: Tensor, owners: Tensor, count: int, theta: Tensor | None = None
    ) -> Tensor:
        """Σ θₖ termₖ over the terms of each of so many owners. θ is (terms, 1 or n)."""
        total, owners = points.new_zeros(count, points.shape[1]), owners.to(points.device)
        for rows, some in self._by_form(points):
            total.index_add_(0, owners[rows], some if theta is None else some * theta[rows])
        return total

    def _by_form(self, points: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        for program, rows, slots, numbers in self._groups:
            variables = [points.index_select(0, slot) for slot in slots.to(points.device)]
            yield rows.to(points.device), program([*variables, *numbers.to(points)])[0]


class Sums:
    """A `Program` for many expressions that are sums of like terms."""

    def __init__(self, symbols: Sequence[sympy.Symbol], expressions: Sequence[sympy.Expr]) -> None:
        places, patterns, owners = {x: j for j, x in enumerate(symbols)}, [], []
        for row, expression in enumerate(expressions):
            for term in sympy.Add.make_args(expression) if expression != 0 else ():
                atoms = dict.fromkeys(sympy.preorder_traversal(term))
                used, numbers = [a for a in atoms if a in places], [a for a in atoms if a.is_Float]
                slots = map(formulas.symbol, _slots(len(used), len(numbers)))
                form = term.xreplace(dict(zip(used + numbers, slots, strict=True)))
                patterns.append((form, [places[x] for x in used], [*map(float, numbers)]))
                owners.append(row)
        self._batch, self._count = Batch(patterns), len(expressions)
        self._owners = torch.tensor(owners, dtype=torch.long)

    def __call__(self, arguments: Sequence[Any]) -> Tensor:
        like = arguments[0]
        rows = [a if isinstance(a, Tensor) else torch.full_like(like, a) for a in arguments]
        points = torch.stack(torch.broadcast_tensors(*rows)).view(len(rows), -1)
        return self._batch.sums(points, self._owners, self._count).view(-1, *like.shape)


def _slots(variables: int, numbers: int) -> tuple[str, ...]:
    return *(f"v{k}" for k in range(variables)), *(f"c{k}" for k in range(numbers))


@functools.lru_cache(maxsize=1024)
def _program(form: str | sympy.Expr, variables: int, numbers: int) -> Program:
    names = _slots(variables, numbers)
    expression = formulas.read(form, names) if isinstance(form, str) else form
    return Program([*map(formulas.symbol, names)], [expression])
