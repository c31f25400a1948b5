"""Regions of the states, written as inequalities."""

import functools
import re
from dataclasses import dataclass, field

import numpy as np
import sympy
import torch

from sdeid.analysis.held import Array
from sdeid.errors import SdeidError
from sdeid.sde import formulas
from sdeid.sde.program import Program
from sdeid.sde.structure import Structure

EXAMPLE = 'such as "x < -1" or "x^2 + y^2 < 1 and y > 0"'


@dataclass(frozen=True)
class Region:
    """Where `level` is not positive. The level is continuous, so it also locates the boundary."""

    text: str
    expression: sympy.Expr = field(repr=False)
    states: tuple[str, ...]
    turns: tuple[tuple[int, float], ...] = ()  # the angles that it counts from 0, and their periods

    @classmethod
    def read(cls, text: object, structure: Structure, role: str) -> "Region":
        """Inequalities joined by `and` and `or`, with brackets. Nothing is evaluated as code."""
        if not isinstance(text, str) or len(text) > formulas.MAX_LENGTH:
            raise SdeidError(f"Give the {role} as an inequality in the states, {EXAMPLE}.")
        names = formulas.names(structure)
        level, turns = _level(text, names, role, 0), []
        for name in structure.angles:
            x, period = formulas.symbol(name), structure.period(name)
            sums = (part for part in level.atoms(sympy.Add) if part.free_symbols == {x})
            bounds = [-s.subs(x, 0) / s.diff(x) for s in sums if s.diff(x).is_number]
            if any(bound > period / 2 for bound in bounds):
                turns.append((structure.states.index(name), period))
        return cls(text, level, structure.states, tuple(turns))

    def level(self, x: Array) -> Array:
        """At the states (d, ...). Where the formula has no value, they are outside."""
        x = np.array(x, order="C")
        for j, period in self.turns:
            x[j] %= period
        values = self._program(torch.from_numpy(x).unbind())[0].numpy()
        return np.nan_to_num(values, nan=1e30, posinf=1e30, neginf=-1e30)

    @functools.cached_property
    def _program(self) -> Program:
        return Program([formulas.symbol(name) for name in self.states], [self.expression])


def _level(text: str, names: dict[str, sympy.Expr], role: str, depth: int) -> sympy.Expr:
    text = text.strip()
    if depth > formulas.MAX_NESTING:
        raise SdeidError(f"The {role} has too many brackets. Simplify it.")
    for word, combine in ((r"\bor\b|\|", sympy.Min), (r"\band\b|&", sympy.Max)):
        if len(parts := _split(text, word)) > 1:
            return combine(*(_level(part, names, role, depth + 1) for part in parts[::2]))
    parts = _split(text, r"[<>]=?|[≤≥]")
    if len(parts) == 1 and text.startswith("(") and text.endswith(")"):
        return _level(text[1:-1], names, role, depth + 1)
    if len(parts) == 1:
        raise SdeidError(f"The {role} '{text[:60]}' is no inequality. Give one, {EXAMPLE}.")
    sides = [formulas.parse(part, names, f"the {role}") for part in parts[::2]]
    pairs = zip(sides, parts[1::2], sides[1:], strict=False)
    return sympy.Max(*(a - b if sign[0] in "<≤" else b - a for a, sign, b in pairs))


def _split(text: str, separator: str) -> list[str]:
    """At the separators outside brackets, which are kept as every second item."""
    parts, start = [], 0
    for found in re.finditer(separator, text):
        if text.count("(", 0, found.start()) == text.count(")", 0, found.start()):
            parts += [text[start : found.start()], found[0]]
            start = found.end()
    return [*parts, text[start:]]
