"""What may be declared about an SDE without giving away its coefficients."""

from __future__ import annotations

import math
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from sdeid.sde.walls import Wall

TIME = "t"
MAX_VARIABLES = 256  # states and inputs together
MAX_DENSE = 32  # the same for any fit but that of a sparse network


def advanced(rows: Tensor, elapsed: float | Tensor, timed: bool) -> Tensor:
    """Points, or their rows after the states, so much later. Only a timed SDE's last row moves."""
    return torch.cat([rows[:-1], rows[-1:] + elapsed]) if timed else rows


@dataclass(frozen=True)
class Structure:
    """All that a learner is told beside the trajectories."""

    states: tuple[str, ...]
    noises: int
    hamiltonian: bool = False  # if so, the states are the momenta and then the positions
    inputs: dict[str, float] = field(default_factory=dict)  # each with its default value
    known: dict[str, str] = field(default_factory=dict)  # noise-free states with a known drift
    walls: tuple[Wall, ...] = ()
    angles: tuple[str, ...] = ()  # the states in which f and g are periodic
    periods: dict[str, float] = field(default_factory=dict)  # of those that are not in radians
    timed: bool = False  # whether f or g depends on the time, which is then the last variable
    forcing: tuple[float, ...] = ()  # the periods in time, where they are known or were found
    epoch: float = 0.0  # the time at which the forcing's phases are zero
    trend: bool = True  # whether a timed f or g may depend on the time other than by those phases
    time_unit: str = ""  # such as "s" or "days"; dates count from 1970 in it
    forces: bool = False  # whether forces that no Hamiltonian gives act on the momenta
    autonomous: tuple[str, ...] = ()  # which of "hamiltonians" and "forces" do not depend on time
    gradient: bool = False  # whether the Itô drift is −∇U for some potential U
    # The last states, if they were not recorded and have equations of their own. Each is given with
    # the state that it drives.
    hidden: dict[str, str] = field(default_factory=dict)
    interacting: bool = False  # whether the states are one particle's, which feels the others

    @property
    def plain(self) -> Structure:
        """With no form imposed on the drift and the noise."""
        return replace(self, hamiltonian=False, forces=False, autonomous=(), gradient=False)

    def with_form_of(self, other: Structure) -> Structure:
        """The inverse of `plain`."""
        noises = other.noises if other.hamiltonian else self.noises
        form = replace(self, hamiltonian=other.hamiltonian, noises=noises, gradient=other.gradient)
        return replace(form, forces=other.forces, autonomous=other.autonomous)

    @property
    def dimension(self) -> int:
        return len(self.states)

    @property
    def variables(self) -> tuple[str, ...]:
        names = (*self.states, *self.inputs)
        return (*names, TIME) if self.timed else names

    @property
    def unknown(self) -> list[int]:
        """The indices of the states whose equations are to be learnt."""
        return [i for i, name in enumerate(self.states) if name not in self.known]

    @property
    def positions(self) -> list[int]:
        """The indices of the others, in the order of their velocities."""
        return [self.states.index(name) for name in self.known]

    def with_velocities(self, positions: tuple[str, ...] | None = None) -> Structure:
        """The states, and then the velocities of those that are positions: by default, of all."""
        positions = self.states if positions is None else positions
        names = ["v" if self.dimension == 1 else f"v_{name}" for name in positions]
        while set(names) & set(self.variables):
            names = [name + "_" for name in names]
        known = self.known | dict(zip(positions, names, strict=True))
        return replace(self, states=(*self.states, *names), known=known)

    def with_hidden(self, driven: str) -> Structure:
        """With one more state, called h, h2, h3 and so on."""
        name = f"h{len(self.hidden) + 1}" if self.hidden else "h"
        while name in self.variables:
            name += "_"
        return replace(self, states=(*self.states, name), hidden=self.hidden | {name: driven})

    def without_hidden(self, velocities: bool) -> Structure:
        """What was recorded. A system's file may have `known` states and still record all."""
        added = {*self.hidden, *self.known.values()} if velocities else set(self.hidden)
        states = tuple(name for name in self.states if name not in added)
        return replace(self, states=states, hidden={}, known={} if velocities else self.known)

    def period(self, angle: str) -> float:
        return self.periods.get(angle, 2 * math.pi)

    def with_angle(self, name: str, period: float) -> Structure:
        periods = {key: value for key, value in self.periods.items() if key != name}
        periods |= {} if math.isclose(period, math.tau, rel_tol=1e-6) else {name: period}
        return replace(self, angles=tuple(dict.fromkeys((*self.angles, name))), periods=periods)

    def phases(self, points: Tensor) -> list[Tensor]:
        """Of each period of the forcing, in radians."""
        return [(points[-1] - self.epoch) * (2 * math.pi / period) for period in self.forcing]

    def folded(self, points: Tensor) -> Tensor:
        """The points with the time within the forcing's first period, if there is no trend."""
        if self.trend or not self.forcing:
            return points
        return torch.cat([points[:-1], (points[-1:] - self.epoch) % self.forcing[0]])

    def wrapped(self, points: Tensor) -> Tensor:
        """The points, (variables, ...), with each angle within half a period of zero. A Hamiltonian
        need not be periodic, so there they stay as they are."""
        points = points.clone()
        for name in () if self.hamiltonian else self.angles:
            j, period = self.states.index(name), self.period(name)
            points[j] = (points[j] + period / 2) % period - period / 2
        return points
