"""An SDE given by formulas: the built-in systems, and users' own."""

import functools
import math
from collections.abc import Callable, Mapping

import sympy
import torch
from torch import Tensor

from sdeid.errors import SdeidError, unknown
from sdeid.sde import formulas
from sdeid.sde.base import SDE
from sdeid.sde.batch import Sums
from sdeid.sde.definition import (
    Definition,
    check_names,
    ito_correction,
    read_box,
    read_covariance,
    read_fields,
    read_forces,
    read_hamiltonians,
    read_walls,
)
from sdeid.sde.expressions import Expressions
from sdeid.sde.latent_keys import read_latent, regime_definitions
from sdeid.sde.matrices import clipped_cholesky
from sdeid.sde.periodicity import common_period
from sdeid.sde.program import STEP, Program
from sdeid.sde.structure import MAX_DENSE, TIME, Structure


class System(SDE):
    """Drift and diffusion from a `Definition`, with all derivatives taken symbolically.

    A Hamiltonian system is dy = J⁻¹∇H0 dt + Σₖ J⁻¹∇Hₖ ∘ dWₖ for y = (p, q), where
    J⁻¹∇H = (−∂H/∂q, ∂H/∂p), and any forces add to the momenta's drift. The Itô drift is the
    Stratonovich one plus ½ Σₖ (∇gₖ) gₖ.
    """

    def __init__(self, definition: Definition, within: Definition | None = None) -> None:
        """`within` is the whole file, if this is only one of its regimes."""
        whole = within or definition
        if not within:
            check_names(definition)
        self._regimes: tuple[System, ...] = (self,)
        if definition.regimes:
            definitions = regime_definitions(definition)
            self._regimes = tuple(type(self)(own, whole) for own in definitions)
            definition = definitions[0]
            if len({regime.structure.noises for regime in self._regimes}) > 1:
                raise SdeidError("The regimes differ in their number of noises. Pad them with 0.")
        if definition.noises is not None:
            raise SdeidError("system.noises is for a simulator. Formulas show it, so leave it out.")
        states = tuple(definition.states)
        timed = whole.timed
        variables = (*states, *definition.inputs, *([TIME] if timed else []))
        self.box = read_box(definition.domain, variables, "system.domain", timed)
        self._symbols = [formulas.symbol(name) for name in variables]
        names = dict(zip(variables, self._symbols, strict=True))
        for name, value in definition.parameters.items():
            names[name] = formulas.parse(value, {}, f"system.parameters.{name}")

        x = sympy.Matrix(self._symbols[: len(states)])
        self._energies = read_hamiltonians(definition, names)
        self._forces, self._potential = read_forces(definition, names), []
        if self._energies:
            half = len(states) // 2
            slopes = sympy.Matrix(self._energies).jacobian(x).T
            flows = (-slopes[half:, :]).col_join(slopes[:half, :])
            drift, self._g = flows[:, 0], flows[:, 1:]
            for j, force in enumerate(self._forces):
                drift[j] += force
        else:
            drift, self._g = read_fields(definition, names)
        # A system given by G keeps that in place of g, and takes its Cholesky factor at each point.
        self._by_covariance = definition.covariance is not None
        if self._by_covariance:
            self._g, self.default_method = read_covariance(definition, names), "split"
            if len(states) > MAX_DENSE and self._g.is_diagonal():  # the factor would cost d³ a step
                roots = (sympy.sqrt(sympy.Max(entry, 0)) for entry in self._g.diagonal())
                self._g, self._by_covariance = sympy.diag(*roots), False
        correction = ito_correction(self._g[:, :0] if self._by_covariance else self._g, states)
        ito = not self._energies and definition.convention != "stratonovich"
        self._drifts = {
            True: drift if ito else drift + correction,
            False: drift - correction if ito else drift,
        }
        if definition.potential is not None and self._drifts[True] == drift:
            self._potential = [formulas.parse(definition.potential, names, "system.potential")]
        known = {name: self._known_drift(name, states) for name in definition.known}
        constants = {name: names[name] for name in definition.parameters}
        self.latent = read_latent(definition if within else whole, constants)
        inputs, self._schedule = _read_inputs(definition, constants)
        walls = read_walls(definition.walls, states, constants)
        if any(wall.behind(self.box.T).any() for wall in walls):
            raise SdeidError("system.domain reaches behind a wall. End it at the wall.")
        wrapped_or_known = definition.angles or definition.periodic or known
        self.structure = Structure(
            states,
            self._g.cols,
            bool(self._energies),
            inputs,
            known,
            walls,
            tuple(definition.angles),
            timed=timed,
            time_unit=definition.time_unit,
            forces=bool(self._forces),
            autonomous=definition.autonomous,
            gradient=bool(self._potential) and not wrapped_or_known,
        )
        for name, period in definition.periodic.items():
            self.structure = self.structure.with_angle(name, period)
        self._program = functools.cache(self._compile)

    @property
    def schedule(self) -> Mapping[str, Callable[[Tensor], Tensor]]:
        return self._schedule

    @property
    def regimes(self) -> tuple[SDE, ...]:
        return self._regimes

    @property
    def period(self) -> float | None:
        """Of the forcing, if the formulas are periodic in time."""
        parts = [*self._drifts[True], *self._g]
        return common_period(parts, self._symbols[-1]) if self.structure.timed else None

    def expressions(self) -> Expressions:
        """Of the first regime."""
        sources = {f"H{k}": energy for k, energy in enumerate(self._energies)}
        sources |= {f"F[{p}]": f for p, f in zip(self.structure.states, self._forces, strict=False)}
        sources |= {"U": self._potential[0]} if self.structure.gradient else {}
        f = self._drifts[True]
        return Expressions(tuple(self._symbols), f, self._g, self._by_covariance, sources)

    def coefficients(self, points: Tensor) -> tuple[Tensor, Tensor]:
        if len(self._regimes) > 1:
            return self.averaged(points)
        f, g = self._fields(points, ito=True)
        return f, clipped_cholesky(g) if self._by_covariance else g

    def ito_drift(self, points: Tensor) -> Tensor:
        if len(self._regimes) > 1 or self.structure.dimension <= MAX_DENSE:
            return super().ito_drift(points)
        return self._program("drift step", True)([*points, 1.0])  # without the d² entries of g

    def stratonovich(self, points: Tensor) -> tuple[Tensor, Tensor]:
        return (
            super().stratonovich(points) if self._by_covariance else self._fields(points, ito=False)
        )

    def energies(self, points: Tensor) -> Tensor:
        if not self._energies:
            return super().energies(points)
        return self._program("energies", False)(points.unbind())

    def force_field(self, points: Tensor) -> Tensor:
        if not self._forces:
            return super().force_field(points)
        return self._program("forces", False)(points.unbind())

    def potential_field(self, points: Tensor) -> Tensor:
        if not self._potential:
            return super().potential_field(points)
        return self._program("potential", False)(points.unbind())[0]

    def increment(self, x: Tensor, u: Tensor, h: float, dw: Tensor, ito: bool) -> Tensor:
        if self._by_covariance and (len(dw) or not ito):
            return super().increment(x, u, h, dw, ito)
        # One program for f h + g ΔW skips the zeros in g and never stores it.
        return self._program("increment" if len(dw) else "drift step", ito)([*x, *u, h, *dw])

    def _fields(self, points: Tensor, ito: bool) -> tuple[Tensor, Tensor]:
        values = self._program("fields", ito)(points.unbind())
        d = self.structure.dimension
        return values[:d], values[d:].reshape(*self._g.shape, *points.shape[1:])

    def _compile(self, what: str, ito: bool) -> Program | Sums:
        compiled = Sums if self.structure.dimension > MAX_DENSE else Program
        given = {"energies": self._energies, "forces": self._forces, "potential": self._potential}
        if what in given:
            return Program(self._symbols, given[what])
        if what == "fields":
            return compiled(self._symbols, [*self._drifts[ito], *self._g])
        dw = [formulas.symbol(f"#{k}") for k in range(self._g.cols if what == "increment" else 0)]
        # Term by term, so that h joins each term's constant and costs nothing.
        increments = [
            sympy.Add(*(STEP * term for term in sympy.Add.make_args(drift)))
            + sum(self._g[i, k] * w for k, w in enumerate(dw))
            for i, drift in enumerate(self._drifts[ito])
        ]
        return compiled([*self._symbols, STEP, *dw], increments)

    def _known_drift(self, name: str, states: tuple[str, ...]) -> str:
        if name not in states:
            raise unknown("state in system.known", name, states)
        if any(self._g.row(states.index(name))):
            raise SdeidError(f"{name} has noise, so it cannot be in system.known. Remove it there.")
        return formulas.text(self._drifts[True][states.index(name)])


def _read_inputs(
    definition: Definition, constants: Mapping[str, sympy.Expr]
) -> tuple[dict[str, float], dict[str, Callable[[Tensor], Tensor]]]:
    """Each input's value at t = 0, and the functions of those that are formulas in t."""
    time = formulas.symbol(TIME)
    names = constants if TIME in definition.names else {**constants, TIME: time}
    values: dict[str, float] = {}
    schedule: dict[str, Callable[[Tensor], Tensor]] = {}
    for name, entry in definition.inputs.items():
        formula = formulas.parse(entry, names, f"system.inputs.{name}")
        function = functools.partial(_evaluate, Program([time], [formula]))
        values[name] = float(function(torch.zeros((), dtype=torch.float64)))
        if not math.isfinite(values[name]):
            raise SdeidError(f"system.inputs.{name} is not finite at t = 0. Correct its formula.")
        if formula.has(time):
            schedule[name] = function
    return values, schedule


def _evaluate(program: Program, times: Tensor) -> Tensor:
    return program([times])[0]
