"""Run the analyses that a configuration asks for, on the true system and a model alike."""

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from sdeid.analysis.bifurcation import Scan, scan
from sdeid.analysis.density import Density, Stationary, stationary_density
from sdeid.analysis.domain import Unconfined
from sdeid.analysis.equilibria import Equilibrium, equilibria
from sdeid.analysis.escape import Escape, Exit, simulate_escape, solve_escape
from sdeid.errors import SdeidError, is_number, unknown
from sdeid.sde.base import SDE
from sdeid.sde.boxes import EDGE, contains
from sdeid.sde.definition import read_box
from sdeid.sde.structure import Structure
from sdeid.sde.views import comparable, frozen, middle_time

ESCAPE_VALUES = 12
NOTABLE_SHARE = 0.01

Inputs = dict[str, float]


@dataclass
class Findings:
    """Each pair is the true system's and then the model's."""

    equilibria: list[list[Equilibrium]]
    escapes: list[tuple[Inputs, list[Exit]]] = field(default_factory=list)
    simulated_escapes: list[tuple[Inputs, Exit]] = field(default_factory=list)  # of the model
    densities: list[tuple[Inputs, list[Stationary]]] = field(default_factory=list)
    scans: list[Scan] = field(default_factory=list)
    beyond_data: list[str] = field(default_factory=list)
    frozen_at: float | None = None  # the time at which a timed SDE was analysed

    def metrics(self) -> dict[str, Any]:
        metrics: dict[str, Any] = {"beyond_data": self.beyond_data}
        if self.frozen_at is not None:
            metrics["frozen_at"] = self.frozen_at
        for key, found in zip(("true_equilibria", "equilibria"), self.equilibria, strict=True):
            metrics[key] = [{"state": e.state.tolist(), "stability": e.stability} for e in found]
        if self.escapes:
            exits = np.array([[one[1:] for one in pair] for _, pair in self.escapes])
            metrics["escape_rrmse"] = _relative(exits[:, 0, 0], exits[:, 1, 0])
            metrics["exit_time_rrmse"] = _relative(exits[:, 0, 1], exits[:, 1, 1])
        if self.densities:
            errors = [_relative(true.values, fit.values) for _, (true, fit) in self.densities]
            floors = [float(np.hypot(true.noise, fit.noise)) for _, (true, fit) in self.densities]
            metrics |= {"density_rrmse": float(np.mean(errors)), "density_errors": errors}
            metrics |= {"density_floor": float(np.mean(floors)), "density_floors": floors}
        for key, done in zip(("true_bifurcation", "bifurcation"), self.scans, strict=False):
            metrics |= {key: next(iter(done.changes), None), f"{key}s": done.changes}
        return metrics


@dataclass(frozen=True)
class Survey:
    escape: Escape | None = None
    density: Density | None = None
    time: float | None = None  # at which to freeze a timed SDE; by default the middle of its range

    def check(self, structure: Structure) -> None:
        if self.time is not None and not (structure.timed and is_number(self.time)):
            raise SdeidError("evaluation.time is a time for a system that has t. Leave it out.")
        if self.escape and (structure.dimension != 1 or not structure.noises):
            raise SdeidError("evaluation.escape needs a system of one noisy state. Leave it out.")
        if self.escape:
            _check_one_input(self.escape.over, structure, "evaluation.escape.over")
        if self.density:
            if not structure.noises or (self.density.scan and not self.density.at):
                raise SdeidError("evaluation.density needs noise, and its scan needs `at`.")
            read_box(self.density.box, structure.states[:2], "evaluation.density.box")
            _check_one_input(self.density.at, structure, "evaluation.density.at")

    def tiny(self) -> "Survey":
        """With few and short paths, for `preset=smoke`."""
        escape, density = self.escape, self.density
        if density:
            density = replace(
                density,
                paths=100,
                duration=density.duration and density.duration / 30,
                scan=min(density.scan, 2),
            )
        return Survey(escape and replace(escape, paths=min(escape.paths, 10)), density, self.time)

    def of(self, true: SDE, model: SDE, seed: int) -> Findings:
        true, model = comparable(true, model)
        if not true.structure.timed:
            return self._of(true, model, seed)
        time = middle_time(true) if self.time is None else self.time
        findings = self._of(frozen(true, time), frozen(model, time), seed)
        if not contains(model.box[:, -1:], model.box.new_tensor([[time]]), EDGE):
            findings.beyond_data.append(f"t = {time:g}, at which the analyses are frozen")
        return replace(findings, frozen_at=time)

    def _of(self, true: SDE, model: SDE, seed: int) -> Findings:
        both, domain = (true, model), true.box[:, : true.structure.dimension]
        findings = Findings([equilibria(sde, box=domain) for sde in both])
        if self.escape:
            self._escape(self.escape, both, seed, findings)
        if self.density:
            try:
                self._density(self.density, both, seed, findings)
            except Unconfined:  # a poor model must not cost the run its other results
                findings.beyond_data.append("the stationary density, which does not exist")
        return findings

    def _escape(self, escape: Escape, both: tuple[SDE, SDE], seed: int, findings: Findings) -> None:
        settings, model = _across(escape.over, ESCAPE_VALUES), both[1]
        findings.escapes = [
            (u, [solve_escape(sde, escape.between, u) for sde in both]) for u in settings
        ]
        if escape.paths:
            starts = np.linspace(escape.between[0], escape.between[1], 7)[1:-1]
            findings.simulated_escapes = [
                (u, simulate_escape(model, starts, escape.between, u, escape.paths, seed))
                for u in settings[:: ESCAPE_VALUES - 1]
            ]
        ends = np.array(escape.between)[:, None]
        if not all(contains(model.box, model.points(ends, u), EDGE).all() for u in settings):
            findings.beyond_data.append("the escape interval, or its range of inputs")

    def _density(
        self, density: Density, both: tuple[SDE, SDE], seed: int, findings: Findings
    ) -> None:
        settings = [{name: v} for name, values in density.at.items() for v in values] or [{}]
        # Different seeds, so that the two estimates' errors are independent and the floor is known.
        findings.densities = [
            (u, [stationary_density(sde, density, u, 2 * seed + k) for k, sde in enumerate(both)])
            for u in settings
        ]
        beyond = max(pair[1].beyond for _, pair in findings.densities)
        if density.scan:
            name, lighter = (
                next(iter(density.at)),
                replace(density, paths=max(2, density.paths // 4)),
            )
            values = [u[name] for u in _across(density.at, density.scan)]
            findings.scans = [scan(sde, lighter, name, values, seed) for sde in both]
        if beyond > NOTABLE_SHARE:
            findings.beyond_data.append(f"{beyond:.0%} of the stationary density")


def _across(ranges: dict[str, list[float]], count: int) -> list[Inputs]:
    return [
        {name: value}
        for name, values in ranges.items()
        for value in np.linspace(min(values), max(values), count).tolist()
    ] or [{}]


def _check_one_input(ranges: dict[str, list[float]], structure: Structure, key: str) -> None:
    if len(ranges) > 1 or not all(ranges.values()):
        raise SdeidError(f"Give {key} one input and its values, such as {{D: [0.01, 0.1]}}.")
    for name in ranges:
        if name not in structure.inputs:
            raise unknown(f"input in {key}", name, structure.inputs)


def _relative(true: Any, fitted: Any) -> float:
    return float(np.linalg.norm(fitted - true) / np.linalg.norm(true))
