"""Evaluate SymPy expressions on tensors, without generating or executing source code."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import sympy
import torch
from torch import Tensor

from sdeid.errors import SdeidError

Values = dict[sympy.Symbol, Any]
Step = Callable[[Values], Any]

STEP = sympy.Symbol("#h", real=True)  # the one symbol whose value is a number, not a tensor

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
        shared, outputs = sympy.cse(list(expressions), symbols=names, ignore=[STEP])
        self._symbols = symbols
        # A shared number, such as π/6, goes back in its places, since a symbol must be a tensor.
        numbers: dict[sympy.Symbol, sympy.Expr] = {}
        self._shared = []
        for name, part in shared:
            if (expression := part.xreplace(numbers)).is_number:
                numbers[name] = expression
            else:
                self._shared.append((name, _compile(expression)))
        self._outputs = [_compile(expression.xreplace(numbers)) for expression in outputs]

    def __call__(self, arguments: Sequence[Any]) -> Tensor:
        """One row for each expression, shaped like the first argument."""
        values: Values = dict(zip(self._symbols, arguments, strict=True))
        for name, step in self._shared:
            values[name] = step(values)
        like = arguments[0]
        rows = [step(values) for step in self._outputs]
        numbers: dict[float, Tensor] = {}  # most entries of a large g are the same zero
        for k, row in enumerate(rows):
            if not isinstance(row, Tensor):
                if row not in numbers:
                    numbers[row] = torch.full_like(like, row)
                rows[k] = numbers[row]
            elif row.shape != like.shape:
                rows[k] = row.expand_as(like)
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
        # Multiply scalars, then inputs, then states, so that the small operands come first.
        factors = sorted(
            expression.args, key=lambda factor: (not _is_scalar(factor), factor.is_Symbol)
        )
        return _apply(lambda *values: functools.reduce(operator.mul, values), factors)
    if expression.is_Pow:
        base, exponent = expression.args
        if exponent.is_Integer and 3 < exponent < 16:  # the general power is ten times slower
            return _apply(lambda x: _whole_power(x, int(exponent)), (base,))
        return _apply(operator.pow, expression.args)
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
    """Add each term c·a·b or c·a/b in one fused pass over memory."""

    def parts(term: sympy.Expr) -> tuple[sympy.Expr, sympy.Expr]:
        return term.as_independent(*term.free_symbols - {STEP}, as_Add=False)

    first, *others = sorted(
        expression.args, key=lambda term: (_is_scalar(term), term.is_Mul is True)
    )
    start = _compile(first)
    terms: list[tuple[Callable[..., Tensor], Step, list[Step]]] = []
    for term in others:
        factor, rest = (sympy.S.One, term) if _is_scalar(term) else parts(term)
        kernel: Callable[..., Tensor]
        operands: tuple[sympy.Expr, ...]
        top, bottom = sympy.fraction(rest, exact=True)
        if not _is_scalar(top) and not _is_scalar(bottom):
            kernel, operands = _add_quotient, (top, bottom)
        elif rest.is_Mul and not _is_scalar(rest):
            kernel, operands = _add_product, rest.as_two_terms()
        else:
            kernel, operands = _add, (rest,)
        terms.append((kernel, _compile(factor), [_compile(operand) for operand in operands]))

    def add(values: Values) -> Tensor:
        total = start(values)
        for kernel, factor, operands in terms:
            total = kernel(total, factor(values), *[operand(values) for operand in operands])
        return total

    return add


def _is_scalar(expression: sympy.Expr) -> bool:
    return bool(expression.free_symbols <= {STEP})


def _add(total: Tensor, factor: float, a: Tensor) -> Tensor:
    return torch.add(total, a, alpha=factor)


def _add_product(total: Tensor, factor: float, a: Tensor, b: Tensor) -> Tensor:
    return torch.addcmul(total, a, b, value=factor)


def _add_quotient(total: Tensor, factor: float, a: Tensor, b: Tensor) -> Tensor:
    return torch.addcdiv(total, a, b, value=factor)
