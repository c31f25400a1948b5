"""A system that is known only through the user's own simulator."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sdeid.errors import SdeidError, described, is_number, require_count
from sdeid.importing import imported
from sdeid.resources import chunks
from sdeid.sde.base import SDE
from sdeid.sde.boxes import volume_points
from sdeid.sde.definition import Definition, check_names, read_box
from sdeid.sde.dynamics import Dynamics
from sdeid.sde.latent_keys import LATENT_KEYS
from sdeid.sde.simulation import Forcing, Keep, Simulator, wiener
from sdeid.sde.structure import TIME, Structure
from sdeid.sde.system import System

CALL_VALUES = 8_000_000  # the most that one call is asked to return
PROBE_STARTS = 16
PROBE_TIMES = 1e-12, 1e12  # the range in which a horizon is looked for
# The share of the domain that a path crosses in a natural horizon. It is half of what a system of
# formulas gets, since here the horizon cannot be shortened at the starts that are fast.
REACH = 1 / 8
STRIDE = 0.45  # of a turn: a step this long suggests others that passed half of one
FLAGS = ("hamiltonian", "forces", "potential")
NEEDLESS = (
    "drift",
    "diffusion",
    "covariance",
    "noise_hamiltonians",
    "convention",
    "walls",
    "known",
)


def system_of(definition: Definition) -> SDE:
    return System(definition) if definition.simulator is None else BlackBox(definition)


class BlackBox(SDE):
    """It has paths, and no coefficients. The simulator is imported when it is first called."""

    def __init__(self, definition: Definition) -> None:
        check_names(definition)
        _check_keys(definition)
        self.name, states = str(definition.simulator), tuple(definition.states)
        usual = 1 if definition.hamiltonian else len(states)
        noises = usual if definition.noises is None else definition.noises
        require_count("system.noises", noises, least=0, most=len(states))
        if 0 < noises < len(states) and not definition.hamiltonian:
            raise SdeidError(
                f"system.noises={noises} cannot be imposed: without hamiltonian: true, the whole "
                "of G is fitted, whatever its rank. Leave it out, or set it to 0 for no noise."
            )
        structure = Structure(
            states,
            noises,
            bool(definition.hamiltonian),
            {name: float(value) for name, value in definition.inputs.items()},
            angles=tuple(definition.angles),
            timed=definition.timed,
            time_unit=definition.time_unit,
            forces=bool(definition.forces),
            autonomous=("hamiltonians",) if definition.forces else (),
            gradient=bool(definition.potential) and not (definition.angles or definition.periodic),
        )
        for name, period in definition.periodic.items():
            structure = structure.with_angle(name, period)
        self.structure = structure
        self.box = read_box(definition.domain, structure.variables, "system.domain")

    def __repr__(self) -> str:
        return f"The simulator {self.name}, of {', '.join(self.structure.states)}"

    def coefficients(self, points: Tensor) -> tuple[Tensor, Tensor]:
        raise SdeidError("A simulator gives paths, and no drift or noise. Fit a model to it.")

    def integrator(self, method: str | None, step: float | None) -> Simulator:
        if method or step:
            raise SdeidError("A simulator takes its own steps. Leave out the method and the step.")
        return _Calls()

    def paths(self, points: Tensor, times: Sequence[float], seed: Sequence[int]) -> Tensor:
        """One path from each of the points, (variables, n), as (times, d, n). A call has one list
        of times, so points that start at different times take a call each."""
        d, timed = self.structure.dimension, self.structure.timed
        rows, elapsed = points.T.double().cpu().numpy(), np.array(times) - times[0]
        origins = rows[:, -1] if timed else np.full(len(rows), times[0])
        paths, rng = np.empty((len(times), len(rows), d)), np.random.default_rng(seed)
        for origin in np.unique(origins):
            own = origins == origin
            x0, u = rows[own, :d], rows[own, d : d + len(self.structure.inputs)]
            paths[:, own] = self._call(x0, origin + elapsed, u, rng)
        return torch.from_numpy(paths).mT.to(points)

    def natural_horizon(self) -> float:
        """The time in which paths cross an eighth of the domain, or stop spreading. The search goes
        up from a tiny time, so that no unit is assumed and no call is much longer than needed."""
        starts = volume_points(self.box, PROBE_STARTS)
        width = self.box.diff(dim=0).T[: self.structure.dimension]
        time, last, growing = PROBE_TIMES[0], (0.0, 0.0), False
        while time < PROBE_TIMES[1]:
            first, end = self.paths(starts, [0, time], (0,))
            moved = float(((end - first) / width).abs().amax(0).square().mean().sqrt())
            if moved > 0.75 * REACH:
                return float(f"{time * min(1, REACH / moved):.0e}")
            # Even pure noise spreads as √t, so slower growth means that the paths have settled.
            slow = bool(last[1]) and moved < last[1] * (time / last[0]) ** 0.25
            if slow and growing and moved > REACH / 10:
                return float(f"{last[0]:.0e}")
            growing, last = bool(last[1]) and not slow, (time, moved)
            time *= min(max(2, REACH / moved), 100) if moved else 10
        raise SdeidError(f"The paths of {self.name} hardly move. Check it, or set design.horizon.")

    @functools.cached_property
    def _function(self) -> Callable[..., Any]:
        if not self.name:
            raise SdeidError(
                "A saved run does not call its simulator. Name it: system.simulator=package.name."
            )
        return imported(self.name, "system.simulator")

    def _call(
        self, x0: np.ndarray, times: np.ndarray, u: np.ndarray, rng: np.random.Generator
    ) -> np.ndarray:
        function, who = self._function, f"The simulator {self.name}"
        try:
            returned = function(x0.copy(), times.copy(), u.copy(), rng)
        except (Exception, SystemExit) as error:
            raise SdeidError(
                f"{who} raised {described(error)}. It is called as function(x0, times, u, rng). "
                "Correct it; with the same hydra.run.dir, the paths so far are reused."
            ) from error
        shape = (len(times), *x0.shape)
        try:
            returned = returned.detach().cpu() if isinstance(returned, Tensor) else returned
            paths = np.asarray(returned).astype(float, casting="same_kind")
        except (TypeError, ValueError):
            paths = None
        if paths is None or paths.shape != shape:
            found = type(returned).__name__ if paths is None else f"the shape {paths.shape}"
            raise SdeidError(
                f"{who} returned {found}. Return real numbers of the shape (times, n, states), "
                f"here {shape}, with x0 first."
            )
        if not np.isfinite(paths).all():
            row, path, _ = np.argwhere(~np.isfinite(paths))[0]
            names = (*self.structure.states, *self.structure.inputs)
            values = zip(names, (*x0[path], *u[path]), strict=True)
            start = ", ".join(f"{name} = {value:.6g}" for name, value in values)
            raise SdeidError(
                f"{who} returned NaN or infinity at t = {times[row]:.6g}, from {start}. Correct "
                "it, narrow system.domain, or shorten design.horizon."
            )
        for name in self.structure.angles:
            j = self.structure.states.index(name)
            paths[..., j] = self._unwrapped(name, x0[:, j], paths[..., j])
        sizes = self.box[:, : x0.shape[1]].abs().amax(0).numpy()
        if (np.abs(paths[0] - x0) > 1e-6 * sizes).any():  # single precision will do
            raise SdeidError(
                f"{who} did not return x0 as its first row. Store a copy of the states at each "
                "time, times[0] included."
            )
        return paths

    def _unwrapped(self, name: str, start: np.ndarray, angles: np.ndarray) -> np.ndarray:
        """An angle, (times, n), continued by the shorter way round if it was kept within a turn."""
        period = self.structure.period(name)
        if len(angles) > 1 and np.ptp(angles[1:]) > (1 + 1e-6) * period:
            return angles
        continued = np.unwrap(np.vstack([start, angles]), period=period, axis=0)
        steps = np.abs(np.diff(continued, axis=0))
        if (np.abs(continued[1:] - angles) > period / 2).any() and steps.max() > STRIDE * period:
            raise SdeidError(
                f"The simulator {self.name} wraps {name}, which moves too far between two times "
                "to count its turns. Return it unwrapped, or shorten design.horizon."
            )
        return continued[1:]


@dataclass(frozen=True)
class _Calls(Simulator):
    """Calls a black box, from one thread, in place of integrating."""

    def suited_to(
        self, sde: Dynamics, starts: Tensor, times: Sequence[float], forcing: Forcing | None = None
    ) -> Simulator:
        if forcing:
            raise SdeidError("A simulator's inputs are constant along a path. Give u as numbers.")
        return self

    def spread(
        self,
        sde: Dynamics,
        starts: Tensor,
        times: Sequence[float],
        seed: Sequence[int],
        keep: Keep,
        paths: int = 1,
        perturbation: float = 0.0,
        forcing: Forcing | None = None,
    ) -> None:
        assert isinstance(sde, BlackBox)
        d = sde.structure.dimension
        size = CALL_VALUES // (len(times) * d * paths)
        for part in chunks(starts.shape[1], size, torch.device("cpu")):
            points = starts[:, part, None].detach().repeat(1, 1, paths)
            if perturbation:
                points[:d] += wiener(d, points, (*seed, part.start, 1))(perturbation**2)
            clouds = sde.paths(points.flatten(1), times, (*seed, part.start))
            for index, cloud in enumerate(clouds.unflatten(2, (-1, paths))):
                keep(part, index, cloud, None)


def _check_keys(definition: Definition) -> None:
    for key in (*NEEDLESS, *LATENT_KEYS, *FLAGS):
        value = getattr(definition, key)
        if value and not (key in FLAGS and value is True):
            remedy = "Set it to true, or leave it out." if key in FLAGS else "Leave it out."
            raise SdeidError(f"system.simulator takes the place of system.{key}. {remedy}")
    if definition.hamiltonian and (len(definition.states) % 2 or definition.potential):
        raise SdeidError("A Hamiltonian system has momenta and then positions, and no potential.")
    if definition.forces and not definition.hamiltonian:
        raise SdeidError("system.forces act on a Hamiltonian's momenta. Add hamiltonian: true.")
    for name, value in definition.inputs.items():
        if not is_number(value):
            raise SdeidError(
                f"system.inputs.{name} is a formula, and a simulator's inputs are constant along a "
                f"path. Give a number; for a forcing, give {TIME} a range in the domain."
            )
