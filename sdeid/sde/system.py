"""An SDE given by formulas: the built-in systems, and users' own."""

import functools
import logging
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import sympy
import torch
from torch import Tensor

from sdeid.errors import SdeidError, is_number, unknown
from sdeid.sde import formulas
from sdeid.sde.base import SDE
from sdeid.sde.program import STEP, Program
from sdeid.sde.structure import Structure
from sdeid.sde.walls import read_walls

log = logging.getLogger(__name__)

MAX_VARIABLES = 32


@dataclass
class Definition:
    """The physics in a system's YAML file; docs/systems.md describes each key."""

    states: list[str] = field(default_factory=list)
    parameters: dict[str, float] = field(default_factory=dict)
    inputs: dict[str, float] = field(default_factory=dict)
    domain: dict[str, Any] = field(default_factory=dict)
    hamiltonian: Any = None
    noise_hamiltonians: Any = None
    drift: Any = None
    diffusion: Any = None
    convention: str | None = None
    walls: dict[str, Any] = field(default_factory=dict)
    known: list[str] = field(default_factory=list)


class System(SDE):
    """Drift and diffusion from a `Definition`, with all derivatives taken symbolically.

    A Hamiltonian system is dy = J⁻¹∇H0 dt + Σₖ J⁻¹∇Hₖ ∘ dWₖ for y = (p, q), where
    J⁻¹∇H = (−∂H/∂q, ∂H/∂p). The Itô drift is the Stratonovich one plus ½ Σₖ (∇gₖ) gₖ.
    """

    def __init__(self, definition: Definition) -> None:
        _check_names(definition)
        states = tuple(definition.states)
        variables = (*states, *definition.inputs)
        self.box = read_box(definition.domain, variables, "system.domain")
        self._symbols = [formulas.symbol(name) for name in variables]
        self._names = dict(zip(variables, self._symbols, strict=True))
        for name, value in definition.parameters.items():
            self._names[name] = formulas.parse(value, {}, f"system.parameters.{name}")

        x = sympy.Matrix(self._symbols[: len(states)])
        self._energies = self._read_hamiltonians(definition)
        if self._energies:
            half = len(states) // 2
            slopes = sympy.Matrix(self._energies).jacobian(x).T
            flows = (-slopes[half:, :]).col_join(slopes[:half, :])
            drift, self._g = flows[:, 0], flows[:, 1:]
        else:
            drift, self._g = self._read_fields(definition)
        correction = sympy.zeros(len(states), 1)
        for k in range(self._g.cols):
            correction += self._g[:, k].jacobian(x) * self._g[:, k] / 2
        ito = not self._energies and definition.convention != "stratonovich"
        self._drifts = {
            True: drift if ito else drift + correction,
            False: drift - correction if ito else drift,
        }
        known = {name: self._known_drift(name, states) for name in definition.known}
        inputs = dict(definition.inputs)
        constants = {name: self._names[name] for name in definition.parameters}
        walls = read_walls(definition.walls, states, constants)
        if any(wall.bounce(self.box.T.clone()).any() for wall in walls):
            raise SdeidError("system.domain reaches behind a wall. End it at the wall.")
        self.structure = Structure(states, self._g.cols, bool(self._energies), inputs, known, walls)
        self._program = functools.cache(self._compile)

    def coefficients(self, points: Tensor) -> tuple[Tensor, Tensor]:
        return self._fields(points, ito=True)

    def stratonovich(self, points: Tensor) -> tuple[Tensor, Tensor]:
        return self._fields(points, ito=False)

    def energies(self, points: Tensor) -> Tensor:
        if not self._energies:
            return super().energies(points)
        return self._program("energies", False)(points.unbind())

    def increment(self, x: Tensor, u: Tensor, h: float, dw: Tensor, ito: bool) -> Tensor:
        # One program for f h + g ΔW skips the zeros in g and never stores it.
        return self._program("increment" if len(dw) else "drift step", ito)([*x, *u, h, *dw])

    def _fields(self, points: Tensor, ito: bool) -> tuple[Tensor, Tensor]:
        values = self._program("fields", ito)(points.unbind())
        d = self.structure.dimension
        return values[:d], values[d:].reshape(*self._g.shape, *points.shape[1:])

    def _compile(self, what: str, ito: bool) -> Program:
        if what == "energies":
            return Program(self._symbols, self._energies)
        if what == "fields":
            return Program(self._symbols, [*self._drifts[ito], *self._g])
        dw = [formulas.symbol(f"#{k}") for k in range(self._g.cols if what == "increment" else 0)]
        # Term by term, so that h joins each term's constant and costs nothing.
        increments = [
            sympy.Add(*(STEP * term for term in sympy.Add.make_args(drift)))
            + sum(self._g[i, k] * w for k, w in enumerate(dw))
            for i, drift in enumerate(self._drifts[ito])
        ]
        return Program([*self._symbols, STEP, *dw], increments)

    def _known_drift(self, name: str, states: tuple[str, ...]) -> str:
        if name not in states:
            raise unknown("state in system.known", name, states)
        if any(self._g.row(states.index(name))):
            raise SdeidError(f"{name} has noise, so it cannot be in system.known. Remove it there.")
        return formulas.text(self._drifts[True][states.index(name)])

    def _read_hamiltonians(self, definition: Definition) -> list[sympy.Expr]:
        fields = definition.drift is not None or definition.diffusion is not None
        if fields == (definition.hamiltonian is not None) or (
            fields and definition.noise_hamiltonians
        ):
            raise SdeidError(
                "Give the system either drift and diffusion, or hamiltonian and "
                "noise_hamiltonians: one pair, not both."
            )
        if fields:
            return []
        if len(definition.states) % 2:
            raise SdeidError(
                f"A Hamiltonian system has an even number of states, not {len(definition.states)}. "
                "List the momenta and then the positions in system.states."
            )
        if definition.states[0][0] == "q" and definition.states[-1][0] == "p":
            log.warning(
                "The momenta come first in system.states, so %s is taken as one.",
                definition.states[0],
            )
        if definition.convention == "ito":
            raise SdeidError("Noise Hamiltonians are Stratonovich. Remove system.convention.")
        return [
            formulas.parse(definition.hamiltonian, self._names, "system.hamiltonian"),
            *(
                formulas.parse(formula, self._names, f"system.noise_hamiltonians[{k}]")
                for k, formula in enumerate(_as_list(definition.noise_hamiltonians))
            ),
        ]

    def _read_fields(self, definition: Definition) -> tuple[sympy.Matrix, sympy.Matrix]:
        if definition.convention not in (None, "ito", "stratonovich"):
            raise unknown("system.convention", definition.convention, ("ito", "stratonovich"))
        states = definition.states
        drift = _by_state(definition.drift, states, "system.drift")
        if missing := [name for name in states if name not in drift]:
            raise SdeidError(f"system.drift has no formula for {missing[0]}. Add one, or 0.")
        diffusion = _by_state(definition.diffusion, states, "system.diffusion")
        rows = {name: _as_list(row) for name, row in diffusion.items()}
        if len({len(row) for row in rows.values()}) > 1 or (
            len(rows) > 1 and not all(isinstance(row, list) for row in diffusion.values())
        ):
            # Bare formulas for two states could mean one shared noise or two independent ones.
            raise SdeidError(
                "Give each state in system.diffusion a list with one formula for each noise, "
                "such as x: [a, 0] and y: [0, b] for two independent noises."
            )
        noises = max(map(len, rows.values()), default=0)
        f = [formulas.parse(drift[name], self._names, f"system.drift.{name}") for name in states]
        g = [
            formulas.parse(formula, self._names, f"system.diffusion.{name}")
            for name in states
            for formula in rows.get(name, [0] * noises)
        ]
        return sympy.Matrix(f), sympy.Matrix(len(states), noises, g)


def read_box(ranges: Mapping[str, Any], variables: tuple[str, ...], key: str) -> Tensor:
    """The corners, (2, variables), of a box written as {name: [low, high]}."""
    corners = []
    for name in ranges:
        if name not in variables:
            raise unknown(f"variable in {key}", name, variables)
    for name in variables:
        ends = [
            float(formulas.parse(end, {}, f"{key}.{name}")) for end in _as_list(ranges.get(name))
        ]
        if len(ends) != 2 or not ends[0] < ends[1]:
            raise SdeidError(f"Give {key}.{name} as [low, high], with low below high.")
        corners.append(ends)
    return torch.tensor(corners, dtype=torch.float64).T


def _as_list(value: Any) -> list[Any]:
    return [] if value is None else list(value) if isinstance(value, list | tuple) else [value]


def _by_state(entries: Any, states: list[str], key: str) -> dict[str, Any]:
    """Accept a mapping from state to entry, or a list in the states' order."""
    if isinstance(entries, Mapping):
        for name in entries:
            if name not in states:
                raise unknown(f"state in {key}", name, states)
        return dict(entries)
    entries = _as_list(entries)
    if entries and len(entries) != len(states):
        raise SdeidError(
            f"{key} has {len(entries)} entries for {len(states)} states. "
            f"Give one each for {', '.join(states)}."
        )
    return dict(zip(states, entries, strict=False))


def _check_names(definition: Definition) -> None:
    if not 1 <= len(definition.states) <= MAX_VARIABLES - len(definition.inputs):
        raise SdeidError(f"List from 1 to {MAX_VARIABLES} states and inputs in system.states.")
    names = [*definition.states, *definition.inputs, *definition.parameters]
    for name in names:
        if not formulas.NAME.fullmatch(name):
            raise SdeidError(f"'{name}' cannot be a name. Use letters, digits and underscores.")
        if names.count(name) > 1:
            raise SdeidError(f"'{name}' is defined twice in the system. Rename one of the two.")
    for name, value in definition.inputs.items():
        if not is_number(value):
            raise SdeidError(f"system.inputs.{name} is {value}. Set it to a finite number.")
    parts = (definition.hamiltonian, definition.noise_hamiltonians)
    used = formulas.NAME.findall(
        str((*parts, definition.drift, definition.diffusion, definition.walls))
    )
    for name in definition.parameters:
        if name not in used:
            log.warning("The parameter '%s' is in no formula, so it has no effect.", name)
