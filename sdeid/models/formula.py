"""`model=formula`: the user's own formulas, whose unknown names are constants to fit."""

from __future__ import annotations

import functools
import logging
import re
from dataclasses import dataclass
from typing import Any

import sympy
import torch
from torch import Tensor

from sdeid.errors import SdeidError, is_number, unknown
from sdeid.models.function import Function, Orders
from sdeid.sde import formulas
from sdeid.sde.definition import (
    Definition,
    ito_correction,
    read_fields,
    read_forces,
    read_hamiltonians,
)
from sdeid.sde.program import Program
from sdeid.sde.structure import TIME, Structure

log = logging.getLogger(__name__)

MAX_CONSTANTS = 50
LEAST_SPAN = 1e-4  # of the times, over their size; its square must stay above the solver's ridge


@dataclass(frozen=True, eq=False)
class Formula(Function):
    """One output a formula; or, if the formulas are the rows of g, G's lower triangle.

    Where a formula is undefined, as a root is beyond its zero, its value is zero.
    """

    variables: tuple[str, ...]
    constants: tuple[str, ...]  # the names of θ
    texts: tuple[str, ...]
    noises: int = 0  # the columns of g

    symbolic = True

    @property
    def terms(self) -> int:
        return 4 * len(self.scale)

    def expressions(self) -> list[sympy.Expr]:
        values = dict(zip(map(formulas.symbol, self.constants), self.theta.tolist(), strict=True))
        outputs = _outputs(self.texts, self.variables + self.constants, self.noises)
        return [output.subs(values) for output in outputs]

    def is_polynomial(self, degree: int) -> bool:
        """G has twice the degree of g."""
        degree //= 2 if self.noises else 1
        names = self.variables, self.constants, self.states
        return formulas.are_polynomials(self.texts, *names, degree)

    def axes_of(self, constant: str) -> list[int]:
        """The variables from which the constant is subtracted, as m is in x − m."""
        entries = (formulas.read(text, self.variables + self.constants) for text in self.texts)
        sums = [s.as_coefficients_dict() for entry in entries for s in entry.atoms(sympy.Add)]
        own = formulas.symbol(constant)
        return [
            j
            for j, variable in enumerate(map(formulas.symbol, self.variables))
            if any(own in terms and terms[own] == -terms.get(variable, 0) for terms in sums)
        ]

    def derivatives(self, points: Tensor, orders: Orders) -> Tensor:
        return self._run(_program(*self._key, orders), points)

    def sensitivity(self, points: Tensor, orders: Orders, weights: Tensor) -> Tensor:
        program, places, rows = _slopes(*self._key, orders)
        values = points.new_zeros(len(self.constants) * rows, points.shape[1])
        values[places] = self._run(program, points) @ weights
        return values.view(len(self.constants), rows, points.shape[1]).permute(2, 1, 0)

    def pullback(self, points: Tensor, orders: Orders, cotangent: Tensor) -> Tensor:
        values = self.sensitivity(points.flatten(1)[..., None], orders, points.new_ones(1))
        return torch.einsum("irjs,isjk->irk", cotangent, values.unflatten(0, points.shape[1:]))

    @property
    def _key(self) -> tuple[tuple[str, ...], tuple[str, ...], tuple[str, ...], int, int]:
        return self.texts, self.variables, self.constants, self.noises, self.states

    def _run(self, program: Program, points: Tensor) -> Tensor:
        return program([*points, *self.theta]).nan_to_num(0, 0, 0)


def _outputs(texts: tuple[str, ...], names: tuple[str, ...], noises: int) -> list[sympy.Expr]:
    entries = [formulas.read(text, names) for text in texts]
    if not noises:
        return entries
    g = sympy.Matrix(len(entries) // noises, noises, entries)
    return [g.row(j).dot(g.row(k)) for j in range(g.rows) for k in range(j + 1)]


Names = tuple[str, ...]


@functools.lru_cache(maxsize=64)
def _program(
    texts: Names, variables: Names, constants: Names, noises: int, states: int, orders: Orders
) -> Program:
    names = variables + constants
    outputs = formulas.derivatives(_outputs(texts, names, noises), variables[:states], orders)
    return Program([formulas.symbol(name) for name in names], outputs)


@functools.lru_cache(maxsize=64)
def _slopes(
    texts: Names, variables: Names, constants: Names, noises: int, states: int, orders: Orders
) -> tuple[Program, list[int], int]:
    """Of the outputs' derivatives in the constants, those that are not zero; their places in the
    table (constants, outputs); and the number of outputs."""
    names = variables + constants
    outputs = formulas.derivatives(_outputs(texts, names, noises), variables[:states], orders)
    table = formulas.derivatives(outputs, constants, (1,))
    places = [k for k, slope in enumerate(table) if slope != 0]
    program = Program([formulas.symbol(name) for name in names], [table[k] for k in places])
    return program, places, len(outputs)


@dataclass(frozen=True)
class Formulas:
    """The keys are those of a system's file. A part that is left out is selected from terms."""

    drift: Any = None
    diffusion: Any = None
    convention: str | None = None
    hamiltonian: Any = None
    noise_hamiltonians: Any = None
    start: dict[str, float] | None = None  # of the search; by default 1
    forces: Any = None
    potential: Any = None

    @property
    def has_drift(self) -> bool:
        """Whether it gives the drift as a plain field, which a potential's formula does too."""
        return self.drift is not None or self.potential is not None

    @property
    def _parts(self) -> tuple[Any, ...]:
        energies = self.hamiltonian, self.noise_hamiltonians
        return self.drift, self.potential, self.diffusion, *energies, self.forces

    def check(self, hamiltonian: bool) -> None:
        fields = self.has_drift or self.diffusion is not None
        if hamiltonian and (fields or self.hamiltonian is None):
            raise SdeidError(
                "Give model.hamiltonian and model.noise_hamiltonians; or set "
                "learner.hamiltonian=false, and give model.drift and model.diffusion."
            )
        if not hamiltonian and (not fields or any(self._parts[3:])):
            hint = " For a Hamiltonian, add hamiltonian=true." if self.hamiltonian else ""
            raise SdeidError(
                "model=formula needs model.drift, model.diffusion or both, such as "
                f"model.drift='k*(m - x)' model.diffusion='s*x**b'.{hint}"
            )
        if self.convention == "stratonovich" and fields and not (self.has_drift and self.diffusion):
            raise SdeidError("model.convention=stratonovich needs model.drift and model.diffusion.")

    def words(self) -> list[str]:
        """Every name in the formulas, once."""
        text = " ".join(str(part) for part in self._parts if part is not None)
        return list(dict.fromkeys(formulas.NAME.findall(text)))

    def constants(self, structure: Structure) -> list[str]:
        taken = {*formulas.names(structure), *formulas.FUNCTIONS, "pi"}
        return [name for name in self.words() if name not in taken]

    def functions(
        self, structure: Structure, box: Tensor
    ) -> tuple[tuple[Function, ...], tuple[Function, ...]]:
        """Those of the drift, and those of the noise; none for a part that is left out."""
        self.check(structure.hamiltonian)
        names, constants = self._names(structure)
        states = [structure.states[j] for j in structure.unknown]

        def formula(entries: Any, outputs: int, noises: int = 0) -> Formula:
            own = tuple(c for c in constants if any(e.has(formulas.symbol(c)) for e in entries))
            theta = box.new_tensor([(self.start or {}).get(name, 1.0) for name in own])
            numbers = box.new_ones(outputs), theta, box.new_zeros(0)
            texts = tuple(formulas.text(entry) for entry in entries)
            return Formula(
                len(structure.states), box, *numbers, structure.variables, own, texts, noises
            )

        if structure.timed:
            self._check_clock(constants, *box[:, -1].tolist())
        parts = {key: value for key, value in vars(self).items() if key != "start"}
        if structure.hamiltonian:
            h0, *others = read_hamiltonians(Definition(states, **parts), names, "model")
            forces = read_forces(Definition(states, **parts), names, "model")
            if bool(forces) != structure.forces:
                raise SdeidError(
                    "Give model.forces if, and only if, the system has forces. For a file, "
                    "forces=true declares them."
                )
            drift = tuple(formula([entry], 1) for entry in (h0, *forces))
            return drift, tuple(formula([h], 1) for h in others)
        parts["drift"] = self.drift if self.has_drift else [0] * len(states)
        f, g = read_fields(Definition(states, **parts), names, "model")
        if self.convention == "stratonovich":
            f += ito_correction(g, states)
        entries = len(states) * (len(states) + 1) // 2
        return (
            (formula(f, len(states)),) if self.has_drift else (),
            (formula(g, entries, g.cols),) if g.cols else (),
        )

    def _check_clock(self, constants: list[str], first: float, last: float) -> None:
        """On a clock far from zero, c·t cannot be told from a constant in double precision."""
        text = str(self._parts)
        bare = re.sub(rf"\(\s*{TIME}\s*[-+]\s*[\d.e+]+\s*\)", "", text)
        factor = "|".join(map(re.escape, constants)) or "$^"
        scaled = re.search(rf"\b({factor})\s*\*\s*{TIME}\b|\b{TIME}\s*[*/]\s*({factor})\b", bare)
        if scaled and last - first < LEAST_SPAN * abs(first):
            raise SdeidError(
                f"The clock starts at {first:.10g}, too far from zero to fit a constant times t. "
                f"Write (t - {first:.10g}) in place of t."
            )

    def _names(self, structure: Structure) -> tuple[dict[str, sympy.Expr], list[str]]:
        names, constants = formulas.names(structure), self.constants(structure)
        likely = {"x", "y", "z"}
        for part in self._parts:
            words = set(formulas.NAME.findall(str(part)))
            if not words & set(names) and (strays := [w for w in words if w.lower() in likely]):
                raise unknown("state in the model's formulas", min(strays), structure.variables)
        words = set(formulas.NAME.findall(str(self.drift)))
        if not words & set(names) and len(words & set(constants)) > structure.dimension:
            raise SdeidError(
                "model.drift names no state, so the data cannot tell its constants apart. "
                f"Write it in {', '.join(structure.variables)}."
            )
        if self.potential and not set(formulas.NAME.findall(str(self.potential))) & set(names):
            raise SdeidError(
                f"model.potential names no state. Write it in {', '.join(structure.variables)}."
            )
        if "v" in constants and structure.dimension == 1:
            log.warning("v is fitted as a constant. If it is the velocity, add order=2.")
        if len(constants) > MAX_CONSTANTS:
            raise SdeidError(f"The formulas have over {MAX_CONSTANTS} constants. Use fewer.")
        for name, value in (self.start or {}).items():
            if name not in constants:
                raise unknown("constant in model.start", name, constants)
            if not is_number(value):
                raise SdeidError(f"model.start.{name} is {value}. Set it to a finite number.")
        return names | {name: formulas.symbol(name) for name in constants}, constants
