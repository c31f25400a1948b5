"""Read and check the physics in a system's file."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import sympy
import torch
from torch import Tensor

from sdeid.errors import SdeidError, is_number, require_positive, unknown
from sdeid.sde import formulas
from sdeid.sde.structure import MAX_VARIABLES, TIME
from sdeid.sde.walls import Wall

log = logging.getLogger(__name__)

WALL_KEYS = ("low", "high", "velocity", "restitution")

Names = Mapping[str, sympy.Expr]


@dataclass
class Definition:
    """The physics in a system's YAML file; docs/systems.md describes each key."""

    states: list[str] = field(default_factory=list)
    parameters: dict[str, float] = field(default_factory=dict)
    inputs: dict[str, float | str] = field(default_factory=dict)
    domain: dict[str, Any] = field(default_factory=dict)
    hamiltonian: Any = None
    noise_hamiltonians: Any = None
    forces: Any = None
    drift: Any = None
    potential: Any = None
    diffusion: Any = None
    covariance: Any = None
    convention: str | None = None
    walls: dict[str, Any] = field(default_factory=dict)
    known: list[str] = field(default_factory=list)
    angles: list[str] = field(default_factory=list)
    periodic: dict[str, float] = field(default_factory=dict)
    time_unit: str = ""
    jumps: Any = None
    volatility: Any = None
    regimes: list[Any] = field(default_factory=list)  # with one of the next three
    switching: Any = None
    shares: Any = None
    changes: Any = None
    simulator: str | None = None  # in place of the formulas
    noises: int | None = None  # of a simulator

    @property
    def names(self) -> list[str]:
        return [*self.states, *self.inputs, *self.parameters]

    @property
    def timed(self) -> bool:
        """Whether it speaks of the time. A state, input or parameter called t is not the time."""
        named = TIME in self.domain or TIME in self.names_in_formulas()
        return TIME not in self.names and (named or self.changes is not None)

    @property
    def autonomous(self) -> tuple[str, ...]:
        """Of a system with forces: the parts that do not depend on time. Data could not tell
        a driving force from a term q cos t in the Hamiltonian."""
        parts = {"hamiltonians": (self.hamiltonian, self.noise_hamiltonians), "forces": self.forces}
        untimed = (
            key for key, part in parts.items() if TIME not in formulas.NAME.findall(str(part))
        )
        return tuple(untimed) if self.forces is not None else ()

    def names_in_formulas(self) -> list[str]:
        parts = self.hamiltonian, self.noise_hamiltonians, self.drift, self.diffusion
        return formulas.NAME.findall(
            str((*parts, self.covariance, self.forces, self.potential, self.regimes))
        )


def read_hamiltonians(
    definition: Definition, names: Names, key: str = "system"
) -> list[sympy.Expr]:
    """H0, H1, ...; none if the system is given by its drift and diffusion."""
    parts = definition.drift, definition.potential, definition.diffusion
    fields = any(part is not None for part in parts)
    if fields == (definition.hamiltonian is not None) or (fields and definition.noise_hamiltonians):
        raise SdeidError(
            "Give the system either drift (or potential) and diffusion, or hamiltonian and "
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
        raise SdeidError(f"Noise Hamiltonians are Stratonovich. Remove {key}.convention.")
    return [
        formulas.parse(definition.hamiltonian, names, f"{key}.hamiltonian"),
        *(
            formulas.parse(formula, names, f"{key}.noise_hamiltonians[{k}]")
            for k, formula in enumerate(_as_list(definition.noise_hamiltonians))
        ),
    ]


def read_fields(
    definition: Definition, names: Names, key: str = "system"
) -> tuple[sympy.Matrix, sympy.Matrix]:
    if definition.convention not in (None, "ito", "stratonovich"):
        raise unknown(f"{key}.convention", definition.convention, ("ito", "stratonovich"))
    states = definition.states
    f = _read_drift(definition, names, key)
    diffusion = by_state(definition.diffusion, states, f"{key}.diffusion")
    rows = {name: _as_list(row) for name, row in diffusion.items()}
    if len({len(row) for row in rows.values()}) > 1 or (
        len(rows) > 1 and not all(isinstance(row, list) for row in diffusion.values())
    ):
        # Bare formulas for two states could mean one shared noise or two independent ones.
        raise SdeidError(
            f"Give each state in {key}.diffusion a list with one formula for each noise, "
            "such as x: [a, 0] and y: [0, b] for two independent noises."
        )
    noises = max(map(len, rows.values()), default=0)
    g = [
        formulas.parse(formula, names, f"{key}.diffusion.{name}")
        for name in states
        for formula in rows.get(name, [0] * noises)
    ]
    return sympy.Matrix(f), sympy.Matrix(len(states), noises, g)


def _read_drift(definition: Definition, names: Names, key: str) -> list[sympy.Expr]:
    states = definition.states
    if definition.potential is not None:
        if definition.drift is not None:
            raise SdeidError(f"{key}.potential stands for the drift. Leave out {key}.drift.")
        potential = formulas.parse(definition.potential, names, f"{key}.potential")
        return [-potential.diff(formulas.symbol(name)) for name in states]
    drift = by_state(definition.drift, states, f"{key}.drift")
    if missing := [name for name in states if name not in drift]:
        raise SdeidError(f"{key}.drift has no formula for {missing[0]}. Add one, or 0.")
    return [formulas.parse(drift[name], names, f"{key}.drift.{name}") for name in states]


def read_forces(definition: Definition, names: Names, key: str = "system") -> list[sympy.Expr]:
    """The force on each momentum; none if the system has no `forces`."""
    if definition.forces is None:
        return []
    if definition.hamiltonian is None:
        raise SdeidError(
            f"{key}.forces act on a Hamiltonian's momenta. Give {key}.hamiltonian, or write them "
            f"into {key}.drift."
        )
    momenta = definition.states[: len(definition.states) // 2]
    forces = by_state(definition.forces, momenta, f"{key}.forces", "momentum")
    return [formulas.parse(forces.get(p, 0), names, f"{key}.forces.{p}") for p in momenta]


def read_covariance(definition: Definition, names: Names) -> sympy.Matrix:
    """G, from the rows of its lower triangle. A bare formula is a row's diagonal entry."""
    if (
        definition.diffusion is not None
        or (not definition.drift and definition.potential is None)
        or definition.convention == "stratonovich"
    ):
        raise SdeidError("Give system.covariance with an Itô drift, and without system.diffusion.")
    states = definition.states
    covariance = sympy.zeros(len(states))
    for name, row in by_state(definition.covariance, states, "system.covariance").items():
        j, key = states.index(name), f"system.covariance.{name}"
        if row is not None and not isinstance(row, list | tuple):
            covariance[j, j] = formulas.parse(row, names, key)
            continue
        if len(_as_list(row)) != j + 1:
            raise SdeidError(f"Give {key} one formula each for {', '.join(states[: j + 1])}.")
        for k, formula in enumerate(_as_list(row)):
            covariance[j, k] = covariance[k, j] = formulas.parse(formula, names, key)
    return covariance


def ito_correction(g: sympy.Matrix, states: Sequence[str]) -> sympy.Matrix:
    """½ Σₖ (∇gₖ) gₖ: the Itô drift less the Stratonovich one."""
    places, correction = (
        {formulas.symbol(x): j for j, x in enumerate(states)},
        sympy.zeros(g.rows, 1),
    )
    for (i, k), entry in g.todok().items():  # most entries of a large g are zero
        for x in entry.free_symbols & places.keys():
            correction[i] += entry.diff(x) * g[places[x], k] / 2
    return correction


def read_box(
    ranges: Mapping[str, Any], variables: tuple[str, ...], key: str, timed: bool = False
) -> Tensor:
    """The corners, (2, variables), of a box written as {name: [low, high]}.

    If `timed`, the time may have no range, and is then fixed at 0.
    """
    if timed and TIME not in ranges:
        return torch.nn.functional.pad(read_box(ranges, variables[:-1], key), (0, 1))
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


def read_walls(
    entries: Mapping[str, Any],
    states: tuple[str, ...],
    parameters: Mapping[str, Any],
    given_as: str = "system.walls",
) -> tuple[Wall, ...]:
    """From {state: {low, high, velocity, restitution}}, whose numbers may be formulas."""
    walls = []
    for name, entry in entries.items():
        where = f"{given_as}.{name}"
        if not isinstance(entry, Mapping) or not {"low", "high"} & set(entry):
            raise SdeidError(f"Give {where} a position, as {{low: 0}} or {{high: 1}}.")
        for key in entry:
            if key not in WALL_KEYS:
                raise unknown(f"key in {where}", key, WALL_KEYS)
        for state in (name, entry.get("velocity", name)):
            if state not in states:
                raise unknown(f"state in {where}", state, states)
        values = {
            key: float(formulas.parse(formula, parameters, f"{where}.{key}"))
            for key, formula in entry.items()
            if key != "velocity"
        }
        velocity = states.index(entry["velocity"]) if "velocity" in entry else None
        restitution = values.get("restitution", 1.0)
        if not 0 <= restitution <= 1 or (restitution != 1 and velocity is None):
            raise SdeidError(f"Set {where}.restitution from 0 to 1, and name its velocity.")
        if not values.get("low", -torch.inf) < values.get("high", torch.inf):
            raise SdeidError(f"Set {where}.low below {where}.high.")
        walls += [
            Wall(states.index(name), values[key], side, velocity, restitution)
            for key, side in (("low", 1), ("high", -1))
            if key in values
        ]
    return tuple(walls)


def _as_list(value: Any) -> list[Any]:
    return [] if value is None else list(value) if isinstance(value, list | tuple) else [value]


def by_state(entries: Any, states: list[str], key: str, kind: str = "state") -> dict[str, Any]:
    """Accept a mapping from state to entry, or a list in the states' order."""
    if isinstance(entries, Mapping):
        for name in entries:
            if name not in states:
                raise unknown(f"{kind} in {key}", name, states)
        return dict(entries)
    entries = _as_list(entries)
    if entries and len(entries) != len(states):
        raise SdeidError(
            f"{key} has {len(entries)} entries for {len(states)} states. "
            f"Give one each for {', '.join(states)}."
        )
    return dict(zip(states, entries, strict=False))


def check_names(definition: Definition) -> None:
    if not 1 <= len(definition.states) <= MAX_VARIABLES - len(definition.inputs):
        raise SdeidError(f"List from 1 to {MAX_VARIABLES} states and inputs in system.states.")
    names = definition.names
    for name in names:
        if not formulas.NAME.fullmatch(name):
            raise SdeidError(f"'{name}' cannot be a name. Use letters, digits and underscores.")
        if names.count(name) > 1:
            raise SdeidError(f"'{name}' is defined twice in the system. Rename one of the two.")
    for name, period in definition.periodic.items():
        require_positive(f"system.periodic.{name}", period)
    for name in (*definition.angles, *definition.periodic):
        if name not in definition.states:
            raise unknown("state in system.angles or system.periodic", name, definition.states)
    for name, value in definition.inputs.items():
        if not isinstance(value, str) and not is_number(value):
            raise SdeidError(f"system.inputs.{name} is {value}. Set it to a finite number.")
    latent = definition.jumps, definition.volatility, definition.switching, definition.shares
    others = str((definition.walls, list(definition.inputs.values()), latent, definition.changes))
    used = definition.names_in_formulas() + formulas.NAME.findall(others)
    for name in definition.parameters:
        if name not in used:
            log.warning("The parameter '%s' is in no formula, so it has no effect.", name)
