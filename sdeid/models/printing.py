"""A fitted model in writing: its equations, its constants' intervals, and a system's file."""

import math
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import sympy

from sdeid.chance import Z95
from sdeid.models.fitted import FittedSDE
from sdeid.models.formula import Formula
from sdeid.models.function import Function
from sdeid.models.terms import Terms
from sdeid.sde import formulas
from sdeid.sde.latent_keys import FORMULA_KEYS, written
from sdeid.sde.noise_rank import noises_are_confounded
from sdeid.sde.structure import Structure

SHOWN_DIGITS, EXACT_DIGITS = 6, 17
FLEXIBLE = "a smooth function, with no short formula"
CONFOUNDED = (
    "The data fix the drift and G, but not the noise Hamiltonians: these act in fewer directions "
    "than their number, so a rotation of them that varies with the state fits as well. Paths that "
    "share their noise tell them apart: see design.common_noise."
)


class Constant(NamedTuple):
    equation: str
    term: str  # the term that it multiplies, or its name in the user's formula
    value: float
    low: float  # of its 95% interval
    high: float

    @property
    def determined(self) -> bool:
        return self.low * self.high > 0

    def __str__(self) -> str:
        reach = (self.high - self.low) / 2
        return f"{self.value:.5g} ± {reach:.2g}" + (
            "" if self.determined else " (not told from zero)"
        )


def convention(structure: Structure) -> str:
    if structure.hamiltonian:
        force = "(F − ∂H0/∂q)" if structure.forces else "−∂H0/∂q"
        return f"Stratonovich: dp = {force} dt − Σ ∂Hk/∂q ∘ dWk, dq = ∂H0/∂p dt + Σ ∂Hk/∂p ∘ dWk"
    change = "the states change by −∇U" if structure.gradient else "each state changes by f"
    if structure.interacting:
        change = "each particle moves by (f + the pair forces F on it)"
    return f"Itô: {change} dt + g dW, with G = g gᵀ and D = G/2"


def equations(model: FittedSDE, digits: int | None = None) -> dict[str, str | None]:
    """Formulas by their left-hand sides, such as f[x] and G[x,y]; None for a flexible function."""
    digits = digits or shown_digits(model)
    texts: dict[str, str | None] = {f"f[{x}]": f for x, f in model.structure.known.items()}
    for function, labels in labelled(model):
        texts |= dict(zip(labels, _texts(function, digits), strict=True))
    return texts


def constants(model: FittedSDE) -> list[Constant]:
    if model.posterior is None:
        return []
    errors = model.posterior.diagonal().sqrt().split([len(f.theta) for f in model.functions()])
    found: dict[object, Constant] = {}
    arbitrary = _arbitrary(model)
    for (function, labels), some in zip(labelled(model), errors, strict=True):
        if function in arbitrary:
            continue
        names = getattr(function, "library", None) or getattr(function, "constants", ())
        for name, value, error in zip(names, function.theta.tolist(), some.tolist(), strict=False):
            own = isinstance(function, Formula)  # a name shared by two formulas is one constant
            label = labels[0] if len(labels) == 1 else labels[0].partition("[")[0]
            constant = Constant(label, name, value, value - Z95 * error, value + Z95 * error)
            found.setdefault(name if own else (label, name), constant)
    return list(found.values())


def remarks(model: FittedSDE) -> list[str]:
    """What the data leave open."""
    functions, notes = list(labelled(model)), []
    for function, (label, *_) in functions[: len(model.drift_functions)]:
        if isinstance(function, Terms) and not function.whole().library:
            notes.append(f"The data cannot tell {label} from zero.")
    if open_names := [_named(c, model) for c in constants(model) if not c.determined]:
        notes.append(f"The data do not determine {', '.join(open_names)}: zero fits too.")
    return [*notes, CONFOUNDED] if _arbitrary(model) else notes


def _arbitrary(model: FittedSDE) -> list[Function]:
    """The noise Hamiltonians whose terms are one choice of many, and so have no intervals.
    A user's own formulas make that choice themselves."""
    chosen: list[Function] = [f for f in model.noise_functions if isinstance(f, Terms)]
    return chosen if chosen and noises_are_confounded(model) else []


def formula_lines(model: FittedSDE) -> list[str]:
    """The equations, without the entries of G that are zero off its diagonal."""
    return [
        f"{label} = {formula or FLEXIBLE}"
        for label, formula in equations(model).items()
        if not (formula == "0" and re.fullmatch(r"G\[(\w+),(?!\1\])\w+\]", label))
    ]


def definition(model: FittedSDE) -> dict[str, Any] | None:
    """The keys of a system's file, if every function is symbolic."""
    if model.structure.interacting or not all(f.symbolic for f in model.functions()):
        return None
    structure, exact = model.structure, equations(model, EXACT_DIGITS)
    states, noise = structure.states, model.noise_functions
    keys: dict[str, Any] = {"states": list(states), "inputs": dict(structure.inputs)}
    if structure.hamiltonian:
        energies = [exact[f"H{k}"] for k in range(1 + len(noise))]
        keys["hamiltonian"], *keys["noise_hamiltonians"] = energies
        keys["forces"] = {p: exact[f"F[{p}]"] for p in states if f"F[{p}]" in exact}
    else:
        keys["potential"] = exact.get("U")
        keys["drift"] = {x: exact[f"f[{x}]"] for x in states if not structure.gradient}
        free = [states[j] for j in structure.unknown]
        if noise and isinstance(noise[0], Formula):
            columns = range(1, noise[0].noises + 1)
            keys["diffusion"] = {
                x: [exact[amplitude_label(x, k, len(columns))] for k in columns] for x in free
            }
        elif model.diagonal:
            keys["covariance"] = {x: exact[f"G[{x},{x}]"] for x in free}
        elif noise:
            keys["covariance"] = {
                x: [exact.get(f"G[{x},{y}]", "0") for y in states[: states.index(x) + 1]]
                for x in free
            }
    keys |= {"known": list(structure.known), "periodic": dict(structure.periods)}
    keys["angles"] = [name for name in structure.angles if name not in structure.periods]
    keys["time_unit"] = structure.time_unit
    walls: dict[str, Any] = keys.setdefault("walls", {})
    for wall in structure.walls:
        entry = walls.setdefault(states[wall.state], {"restitution": wall.restitution})
        entry["low" if wall.side > 0 else "high"] = wall.position
        entry |= {} if wall.velocity is None else {"velocity": states[wall.velocity]}
    box = model.box.clone()
    for wall in structure.walls:  # measurement noise puts some rows behind it
        box[:, wall.state] = box[:, wall.state].masked_fill(wall.behind(box.T), wall.position)
    keys["domain"] = dict(zip(structure.variables, box.T.tolist(), strict=True))
    keys |= written(model.latent, states)
    if len(model.regimes) > 1:
        regimes = (definition(regime) or {} for regime in model.regimes)
        keys["regimes"] = [{key: own[key] for key in FORMULA_KEYS if key in own} for own in regimes]
        keys = {key: value for key, value in keys.items() if key not in FORMULA_KEYS}
    return {key: value for key, value in keys.items() if value}


def shown_digits(model: FittedSDE) -> int:
    """A clock far from zero magnifies the rounding of what multiplies it."""
    first, last = model.box[:, -1].tolist()
    if not (model.structure.timed and 0 < last - first < abs(first)):
        return SHOWN_DIGITS
    return min(EXACT_DIGITS, SHOWN_DIGITS + int(math.log10(abs(first) / (last - first))))


def _named(constant: Constant, model: FittedSDE) -> str:
    own = any(constant.term in getattr(f, "constants", ()) for f in model.functions())
    return constant.term if own else f"the term {constant.term} in {constant.equation}"


def labelled(model: FittedSDE) -> Iterator[tuple[Function, list[str]]]:
    """Each function, with the left-hand side of each formula in it."""
    free = [model.structure.states[j] for j in model.structure.unknown]
    labels = ["U"] if model.structure.gradient else [f"f[{x}]" for x in free]
    for j, x in enumerate(free):
        labels += [f"G[{x},{y}]" for y in ([x] if model.diagonal else free[: j + 1])]
    if model.structure.hamiltonian:
        forces = [f"F[{p}]" for p in free[: len(free) // 2] if model.structure.forces]
        labels = ["H0", *forces, *(f"H{k + 1}" for k in range(len(model.noise_functions)))]
    for function in model.functions():
        own, labels = labels[: len(function.scale)], labels[len(function.scale) :]
        if isinstance(function, Formula) and (noises := function.noises):
            own = [amplitude_label(x, k, noises) for x in free for k in range(1, noises + 1)]
        yield function, own


def amplitude_label(state: str, column: int, noises: int) -> str:
    return f"g[{state}]" if noises == 1 else f"g[{state},{column}]"


def rounded_text(expression: sympy.Expr, digits: int) -> str:
    numbers = expression.atoms(sympy.Float)
    rounded = {n: sympy.Float(f"{float(n):.{digits}g}", EXACT_DIGITS) for n in numbers}
    return formulas.text(expression.xreplace(rounded))


def _texts(function: Function, digits: int) -> list[Any]:
    values = function.theta.tolist()
    if isinstance(function, Formula):
        names = function.variables + function.constants
        numbers = zip(map(formulas.symbol, function.constants), values, strict=True)
        known = {name: sympy.Float(value, EXACT_DIGITS) for name, value in numbers}
        fitted = (formulas.read(text, names).xreplace(known) for text in function.texts)
        return [rounded_text(expression, digits) for expression in fitted]
    if not isinstance(function, Terms):
        return [None] * len(function.scale)
    terms = []
    for value, term in zip(values, function.library, strict=True):
        is_sum = formulas.read(term, function.variables).is_Add or term[0] == "-"
        factor = "" if term == "1" else f"*({term})" if is_sum else f"*{term}"
        terms.append(f"{value:.{digits}g}{factor}")
    return [" + ".join([*terms, *function.fixed]).replace("+ -", "- ") or "0"]
