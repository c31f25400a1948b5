"""The period of a forcing that is written in formulas."""

import math
from collections.abc import Iterable
from fractions import Fraction

import sympy

LARGEST_RATIO = 12  # of the period to the slowest wave's


def common_period(expressions: Iterable[sympy.Expr], time: sympy.Symbol) -> float | None:
    """None unless the time enters only through sines and cosines of commensurate frequencies."""
    frequencies = set()
    for expression in expressions:
        waves = {w: w.args[0].diff(time) for w in expression.atoms(sympy.sin, sympy.cos)}
        waves = {wave: slope for wave, slope in waves.items() if slope.is_number and slope}
        if expression.xreplace({wave: sympy.Dummy() for wave in waves}).has(time):
            return None
        frequencies |= {abs(float(slope)) for slope in waves.values()}
    if not frequencies:
        return None
    ratios = [frequency / min(frequencies) for frequency in frequencies]
    fractions = [Fraction(ratio).limit_denominator(LARGEST_RATIO) for ratio in ratios]
    if not all(map(math.isclose, ratios, fractions)):
        return None
    return math.tau / min(frequencies) * math.lcm(*(f.denominator for f in fractions))
