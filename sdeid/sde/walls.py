"""Walls that a state bounces off."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from sdeid.errors import SdeidError, unknown
from sdeid.sde import formulas

KEYS = ("low", "high", "velocity", "restitution")


@dataclass(frozen=True)
class Wall:
    """At an impact the velocity v becomes −restitution · v. With no velocity, it is a mirror."""

    state: int
    position: float
    side: int  # 1 if the state stays above the position, −1 if below
    velocity: int | None = None
    restitution: float = 1.0

    def behind(self, x: Tensor) -> Tensor:
        """Which of the states are on the wrong side."""
        return x[self.state] < self.position if self.side > 0 else x[self.state] > self.position

    def bounce(self, x: Tensor) -> Tensor:
        """Put back, in place, the paths that went through in the last step. Return which did."""
        hit = self.behind(x)
        if x.device.type == "cpu" and not hit.any():  # on a GPU, asking would cost more than acting
            return hit
        x[self.state] -= (1 + self.restitution) * (x[self.state] - self.position) * hit
        if self.velocity is not None:
            velocity = x[self.velocity]
            x[self.velocity] = torch.where(hit, -self.restitution * velocity, velocity)
        return hit


def read_walls(
    entries: Mapping[str, Any], states: tuple[str, ...], parameters: Mapping[str, Any]
) -> tuple[Wall, ...]:
    """From {state: {low, high, velocity, restitution}}, whose numbers may be formulas."""
    walls = []
    for name, entry in entries.items():
        where = f"system.walls.{name}"
        if not isinstance(entry, Mapping) or not {"low", "high"} & set(entry):
            raise SdeidError(f"Give {where} a position, as {{low: 0}} or {{high: 1}}.")
        for key in entry:
            if key not in KEYS:
                raise unknown(f"key in {where}", key, KEYS)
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
