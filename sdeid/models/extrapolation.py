"""A fitted polynomial continued beyond its data, where its high powers mean nothing."""

from dataclasses import replace
from typing import TypeVar

import sympy
import torch

from sdeid.models.fields import FieldModel
from sdeid.models.fitted import FittedSDE
from sdeid.models.function import Function
from sdeid.models.terms import Terms
from sdeid.sde import formulas

MARGIN = 0.1  # of the data's range, within which a drift's terms stay as they are
TRENDING_MARGIN = 1.5

Model = TypeVar("Model", bound=FittedSDE)


def continued(model: Model) -> Model:
    """The same model among the data. Beyond them a drift's terms grow only linearly. An entry of G
    whose terms offset each other keeps its value at the edge, and so does a function with no
    formula. A user's own formulas, and a G such as b x², hold everywhere."""
    if not isinstance(model, FieldModel) or model.structure.gradient:
        return model
    low, high = model.box
    # A trend may well carry the state off, as past a fold, so its terms hold much further.
    margins = torch.full_like(low, MARGIN)
    margins[: model.structure.dimension] = TRENDING_MARGIN if _has_trend(model) else MARGIN
    wide = low.lerp(high, -margins).tolist(), low.lerp(high, 1 + margins).tolist()

    def clipped(function: Terms, ends: tuple[list[float], ...], growing: int) -> Terms:
        ranges = dict(zip(function.variables, zip(*ends, strict=True), strict=True))
        ranges = {name: pair for name, pair in ranges.items() if name not in model.structure.angles}
        return replace(
            function, library=tuple(_term(t, function, ranges, growing) for t in function.library)
        )

    drift = [clipped(f, wide, 1) if isinstance(f, Terms) else f for f in model.drift_functions]
    noise = [
        clipped(f, (low.tolist(), high.tolist()), 0)
        if isinstance(f, Terms) and (f.theta < 0).any()
        else f
        for f in model.noise_functions
    ]
    return replace(model, drift_functions=tuple(drift), noise_functions=tuple(noise), held=True)


def holds_far_away(model: FittedSDE) -> bool:
    """Whether the drift is linear in the states, is the user's own, or has a trend."""
    states = {formulas.symbol(name) for name in model.structure.states}

    def holds(function: Function) -> bool:
        if not isinstance(function, Terms):
            return function.symbolic
        terms = (formulas.read(term, function.variables) for term in function.library)
        slopes = (term.diff(x) for term in terms for x in term.free_symbols & states)
        return not any(slope.free_symbols & states for slope in slopes)

    has_form = model.structure != model.structure.plain or _has_trend(model)
    return has_form or all(map(holds, model.drift_functions))


def _has_trend(model: FittedSDE) -> bool:
    return model.structure.timed and model.structure.trend


def _term(text: str, terms: Terms, ranges: dict[str, tuple[float, float]], growing: int) -> str:
    """With all but so many of its linear factors held within their ranges. States come first."""
    powers = formulas.read(text, terms.variables).as_powers_dict()
    factors: list[sympy.Expr] = []
    for name in filter(set(formulas.NAME.findall(text)).__contains__, ranges):
        x, (low, high) = formulas.symbol(name), ranges[name]
        for base in [b for b, k in powers.items() if (b - x).is_number and k.is_Integer and k > 0]:
            power = int(powers.pop(base))
            free, growing = min(power, growing), max(0, growing - power)
            held = base.subs(x, sympy.Min(sympy.Max(x, low, evaluate=False), high, evaluate=False))
            factors += [base**free, held ** (power - free)]
    return formulas.text(sympy.Mul(*factors, *(base**power for base, power in powers.items())))
