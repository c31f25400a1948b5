"""Evaluate SymPy expressions on tensors, without generating or executing source code."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import sympy
import torch
from torch import Tensor

from sdeid.errors import SdeidError

Values = dict[sympy.Symbol, Any]
Step = Callable[[Values], Any]

_KERNELS: dict[str, Callable[..., Tensor]] = {
    "Abs": torch.abs,
    "Heaviside": lambda x, _: (1 + torch.sign(x)) / 2,
    "DiracDelta": lambda x, *_: torch.zeros_like(x),  # a kink is hit with probability zero
    "Max": lambda *xs: functools.reduce(torch.clamp_min, _tensors_first(xs)),
    "Min": lambda *xs: functools.reduce(torch.clamp_max, _tensors_first(xs)),
}


class Program:
    """Several expressions in the same symbols, with their shared parts computed once."""

    def __init__(self, symbols: Sequence[sympy.Symbol], expressions: Sequence[sympy.Expr]) -> None:
        names = sympy.numbered_symbols(cls=sympy.Dummy, real=True)
        shared, outputs = sympy.cse(list(expressions), symbols=names)
        self._symbols = symbols
        self._shared = [(name, _compile(expression)) for name, expression in shared]
        self._outputs = [_compile(expression) for expression in outputs]

    def __call__(self, arguments: Sequence[Tensor]) -> Tensor:
        """One row for each expression, shaped like the first argument."""
        values: Values = dict(zip(self._symbols, arguments, strict=True))
        for name, step in self._shared:
            values[name] = step(values)
        like = arguments[0]
        rows = [step(values) for step in self._outputs]
        rows = [
            row.expand_as(like) if isinstance(row, Tensor) else torch.full_like(like, row)
            for row in rows
        ]
        if len(rows) == 1:
            return rows[0][None]
        return torch.stack(rows) if rows else like.new_empty((0, *like.shape))


def _tensors_first(arguments: Sequence[Any]) -> list[Any]:
    return sorted(arguments, key=lambda argument: not isinstance(argument, Tensor))


def _compile(expression: sympy.Expr) -> Step:
    if expression.is_number:
        number = float(expression)
        return lambda values: number
    if expression.is_Symbol:
        return lambda values: values[expression]
    if expression.is_Add:
        return _compile_sum(expression)
    if expression.is_Mul:
        top, bottom = sympy.fraction(expression, exact=True)
        if not bottom.is_number:
            return _apply(lambda a, b: a / b, (top, bottom))
        return _apply(lambda *factors: functools.reduce(torch.mul, factors), expression.args[::-1])
    if expression.is_Pow:
        base, exponent = expression.args
        if exponent.is_Integer and 3 < exponent < 16:  # the general power is ten times slower
            return _apply(lambda x: _whole_power(x, int(exponent)), (base,))
        return _apply(lambda a, b: a**b, expression.args)
    name = type(expression).__name__
    kernel = _KERNELS.get(name) or getattr(torch, name, None)
    if kernel is None:
        raise SdeidError(
            f"A formula's derivative contains {name}, which cannot be evaluated. "
            "Write the formula with smooth functions, such as sqrt(x**2 + 1e-12) for abs(x)."
        )
    return _apply(kernel, expression.args)


def _apply(kernel: Callable[..., Any], operands: Sequence[sympy.Expr]) -> Step:
    steps = [_compile(operand) for operand in operands]
    return lambda values: kernel(*[step(values) for step in steps])


def _whole_power(x: Tensor, exponent: int) -> Tensor:
    if exponent <= 3:
        return x**exponent
    square = _whole_power(x * x, exponent // 2)
    return square * x if exponent % 2 else square


def _compile_sum(expression: sympy.Expr) -> Step:
    """Add each term c·a·b in one fused pass over memory."""
    first, *others = sorted(
        expression.args, key=lambda term: (bool(term.is_number), bool(term.is_Mul))
    )
    start = _compile(first)
    terms: list[tuple[float, Step, Step | None]] = []
    for term in others:
        factor, rest = term.as_independent(*term.free_symbols, as_Add=False)
        if term.is_number:
            terms.append((1.0, _compile(term), None))
        elif rest.is_Mul:
            left, right = rest.as_two_terms()
            terms.append((float(factor), _compile(left), _compile(right)))
        else:
            terms.append((float(factor), _compile(rest), None))

    def add(values: Values) -> Tensor:
        total = start(values)
        for factor, left, right in terms:
            if right is None:
                total = torch.add(total, left(values), alpha=factor)
            else:
                total = torch.addcmul(total, left(values), right(values), value=factor)
        return total

    return add
