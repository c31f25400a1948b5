"""A model's walls and exits, as sentences and as metrics."""

import math
from typing import Any

from sdeid.sde.structure import Structure
from sdeid.statespace.observation import EdgeBlur, FieldOfView, ObservationModel


def metrics(structure: Structure, observation: ObservationModel) -> dict[str, Any]:
    """Each is {state: {low, high}}, as the key `walls` takes it."""
    walls: dict[str, dict[str, float]] = {}
    for wall in structure.walls:
        ends = walls.setdefault(structure.states[wall.state], {})
        ends["low" if wall.side > 0 else "high"] = wall.position
    view = observation.get(FieldOfView) or FieldOfView((), ())
    exits = {
        name: {end: x for end, x in zip(("low", "high"), pair, strict=True) if x is not None}
        for name, pair in view.by_state(structure.states).items()
    }
    return {"walls": walls, "exits": exits}


def sentences(structure: Structure, observation: ObservationModel) -> list[str]:
    found, lines = metrics(structure, observation), []
    for name, ends in found["walls"].items():
        walls = "reflecting walls" if len(ends) > 1 else "a reflecting wall"
        lines.append(f"{name} bounces off {walls} at {_places(ends)}.")
    for name, ends in found["exits"].items():
        lines.append(
            f"A track ends when it exits the field of view, whose boundary is at {name} = "
            f"{_places(ends)}. That is not part of the drift."
        )
    blur = observation.get(EdgeBlur) or EdgeBlur(())
    for name, variance in zip(structure.states, blur.variances, strict=False):
        if variance:
            lines.append(
                f"The boundary of {name} is blurred by {math.sqrt(variance):.2g}, which is taken "
                "as an error of measurement."
            )
    return lines


def _places(ends: dict[str, float]) -> str:
    return " and ".join(f"{position:.7g}" for position in sorted(ends.values()))
