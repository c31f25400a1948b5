"""Parse a formula into SymPy against a list of allowed operations. Nothing is evaluated as code."""

from __future__ import annotations

import ast
import functools
import itertools
import operator
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import sympy
from sympy.printing.str import StrPrinter

from sdeid.errors import SdeidError, unknown
from sdeid.sde.structure import Structure

MAX_LENGTH = 4000
MAX_NESTING = 20
MAX_EXPONENT = 1000
MAX_FACTORS = 16  # a product's second derivatives grow as the cube of their number

FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{
        name: getattr(sympy, name)
        for name in ("sin", "cos", "tan", "asin", "acos", "atan", "sinh", "cosh", "tanh")
    },
    "exp": sympy.exp,
    "log": sympy.log,
    "ln": sympy.log,
    "sqrt": sympy.sqrt,
    "erf": sympy.erf,
    "abs": sympy.Abs,
    "sign": sympy.sign,
    "min": sympy.Min,
    "max": sympy.Max,
}
_BINARY_FUNCTIONS = ("min", "max")
_OPERATORS = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
}
NAME = re.compile(r"(?<![\w.])[^\W\d]\w*")


def symbol(name: str) -> sympy.Symbol:
    return sympy.Symbol(name, real=True)


def names(structure: Structure) -> dict[str, sympy.Expr]:
    """What a user's formula may call the variables. A lone position may also be called x."""
    known = {name: symbol(name) for name in structure.variables}
    lone = structure.dimension - len(structure.known) == 1
    return {"x": known[structure.states[0]]} | known if lone else known


@functools.lru_cache(maxsize=8192)
def read(formula: str, variables: tuple[str, ...]) -> sympy.Expr:
    """A formula that `text` wrote."""
    return parse(formula, {name: symbol(name) for name in variables}, "the model's formula")


def derivatives(
    expressions: Sequence[sympy.Expr], variables: Sequence[str], orders: Sequence[int]
) -> tuple[sympy.Expr, ...]:
    """All the derivatives of the given orders, with the expressions varying fastest."""
    return tuple(
        functools.reduce(_slope, sorted(along), expression)
        for order in orders
        for along in itertools.product(variables, repeat=order)
        for expression in expressions
    )


@functools.lru_cache(maxsize=8192)
def _slope(expression: sympy.Expr, name: str) -> sympy.Expr:
    return expression.diff(symbol(name)) if expression.has(symbol(name)) else sympy.S.Zero


def parse(formula: object, names: Mapping[str, sympy.Expr], where: str) -> sympy.Expr:
    """Turn text, or a number, into an expression in `names`. `where` labels any error."""
    source_text = " ".join(str(formula).split())
    try:
        if len(source_text) > MAX_LENGTH:
            raise SdeidError(f"It is longer than {MAX_LENGTH} characters. Shorten it.")
        # The prefix lets Python's keywords, such as lambda, serve as names.
        source = NAME.sub(r"_\g<0>", source_text.replace("^", "**").replace("−", "-"))
        expression = _build(ast.parse(source, mode="eval").body, {"pi": sympy.pi, **names}, 0)
        if expression.has(sympy.I, sympy.nan, sympy.zoo, sympy.oo, -sympy.oo):
            raise ArithmeticError
        if any(len(product.args) > MAX_FACTORS for product in expression.atoms(sympy.Mul)):
            raise SdeidError(f"A product has over {MAX_FACTORS} factors. Simplify it.")
        return expression
    except SdeidError as error:
        cause = str(error)
    except SyntaxError:
        cause = "It is not valid arithmetic. Check the brackets, and write products as 2*x."
        if source_text.count("(") > source_text.count(")"):
            cause += " In YAML, quote a formula with a comma."
    except (RecursionError, MemoryError):
        cause = "It has too many terms or brackets. Simplify it."
    except (ArithmeticError, ValueError):
        cause = "Its value is not a finite real number. Check its divisions, roots and powers."
    shown = source_text if len(source_text) <= 60 else source_text[:57] + "..."
    raise SdeidError(f"Cannot read {where} = '{shown}'. {cause}")


def text(expression: sympy.Expr) -> str:
    """The formula that `parse` turns back into the expression."""
    return re.sub(
        r"\b(Abs|Min|Max)\(", lambda match: match[0].lower(), _Printer().doprint(expression)
    )


class _Printer(StrPrinter):
    def _print_Float(self, number: sympy.Float) -> str:
        """The fewest digits that give the same double."""
        return repr(float(number))


def _build(node: ast.expr, names: Mapping[str, sympy.Expr], depth: int) -> sympy.Expr:
    if depth > MAX_NESTING:
        raise SdeidError(f"It is nested more than {MAX_NESTING} deep. Simplify it.")
    match node:
        case ast.Constant(value=int(value) | float(value)):
            return _number(value)
        case ast.Name(id=name):
            if name[1:] not in names:
                raise unknown("name", name[1:], names)
            return names[name[1:]]
        case ast.UnaryOp(op=ast.USub() | ast.UAdd()):
            operand = _build(node.operand, names, depth + 1)
            return -operand if isinstance(node.op, ast.USub) else operand
        case ast.BinOp(op=ast.Pow()):
            return _power(_build(node.left, names, depth + 1), _build(node.right, names, depth + 1))
        case ast.BinOp() if type(node.op) in _OPERATORS:
            # A long sum leans left in Python's tree; that is length, not nesting.
            left, right = _build(node.left, names, depth), _build(node.right, names, depth + 1)
            return _OPERATORS[type(node.op)](left, right)
        case ast.Call(func=ast.Name(id=name), keywords=[]):
            return _call(name[1:], [_build(argument, names, depth + 1) for argument in node.args])
    raise SdeidError(f"Use only numbers, names, + - * / ** and {', '.join(FUNCTIONS)}.")


def _number(value: float) -> sympy.Expr:
    """Small whole numbers stay exact, so that powers differentiate and cancel cleanly."""
    value = float(value)
    exact = value.is_integer() and abs(value) <= MAX_EXPONENT
    return sympy.Integer(int(value)) if exact else sympy.Float(value, 17)


def _fold(expression: sympy.Expr) -> sympy.Expr:
    """Round a constant to a double at once: SymPy would work out 9**9**9 digit by digit."""
    if not expression.is_number:
        return expression
    value = complex(expression)
    if value.imag or not abs(value) < float("inf"):
        raise ArithmeticError
    return _number(value.real)


def _power(base: sympy.Expr, exponent: sympy.Expr) -> sympy.Expr:
    exponent = _fold(exponent)
    if exponent.is_number and abs(exponent) > MAX_EXPONENT:
        raise SdeidError(f"An exponent is above {MAX_EXPONENT}. Use a smaller one.")
    factor, rest = base.as_coeff_Mul()
    if factor.is_Rational and factor != 1:
        base = sympy.Float(factor, 17) * rest
    return _fold(base**exponent)


def _call(name: str, arguments: list[sympy.Expr]) -> sympy.Expr:
    if name not in FUNCTIONS:
        raise unknown("function", name, FUNCTIONS)
    expected = 2 if name in _BINARY_FUNCTIONS else 1
    if len(arguments) != expected:
        raise SdeidError(f"Give {name} exactly {expected} argument(s).")
    return _fold(FUNCTIONS[name](*arguments))


@functools.lru_cache(maxsize=1024)
def are_polynomials(
    texts: tuple[str, ...],
    variables: tuple[str, ...],
    constants: tuple[str, ...],
    states: int,
    degree: int,
) -> bool:
    """Of at most this degree in the first so many variables, and free of the others."""
    symbols = [symbol(name) for name in variables]
    expressions = [read(text, variables + constants) for text in texts]
    return all(
        not e.has(*symbols[states:])
        and e.is_polynomial(*symbols[:states])
        and not any(derivatives([e], variables[:states], (degree + 1,)))
        for e in expressions
    )
