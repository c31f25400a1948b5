"""A model's unrecorded states, as sentences and as metrics."""

import math
from typing import Any

from sdeid.analysis.relaxation import Mode, first_order_times, modes
from sdeid.models.fitted import FittedSDE


def sentences(model: FittedSDE, inertial: bool) -> list[str]:
    structure, lines = model.structure, []
    if inertial and len(structure.known) == structure.without_hidden(True).dimension:
        lines.append(
            "The model has inertia, so it is of second order: the positions, and then their "
            "velocities. order=1 fits the positions alone."
        )
    elif inertial:
        pairs = ", ".join(f"{x} has the velocity {v}" for x, v in structure.known.items())
        lines.append(f"The model has inertia in part: {pairs}. order=1 fits it without.")
    if structure.hidden:
        pairs = ", ".join(f"{name} drives {driven}" for name, driven in structure.hidden.items())
        lines.append(
            f"The model has states that were not recorded: {pairs}. The data fix neither their "
            "units nor their origins. hidden=0 fits it without."
        )
    if found := _modes(model, inertial):
        lines.append(
            f"The relaxation rates, with 95% intervals, are {'; '.join(map(_worded, found))}."
        )
    return lines


def readings(model: FittedSDE, inertial: bool) -> list[str]:
    """The other accounts of the same data, each with the key that chooses it."""
    structure, lines = model.structure, []
    for name in structure.known if inertial else ():
        coloured, filtered = first_order_times(model, name)
        causes = []
        if coloured:
            causes.append(f"driven by coloured noise with a correlation time of {coloured:.2g}")
        if filtered:
            causes.append(f"seen through a low-pass filter with a time constant of {filtered:.2g}")
        if causes:
            lines.append(
                f"The data cannot tell inertia in {name} from a first-order process "
                f"{', or '.join(causes)}. order=2 states inertia, and hidden=1 the other"
                f"{', with the filter written in model.drift' if filtered else ''}."
            )
    for name, driven in structure.hidden.items():
        row = model.reported_rows[len(structure.unknown) :][
            structure.unknown.index(structure.states.index(driven))
        ]
        if (
            driven not in structure.known.values()
            and not model.kramers_moyal(model.box.T)[row].any()
        ):
            lines.append(
                f"{driven} has no noise of its own, so the data cannot tell {name} from a "
                "velocity. hidden=1 states a hidden state, and order=2 inertia."
            )
    if structure.hidden and modes(model):
        lines.append(
            "The drift is linear, so the data fix its rates but cannot tell a coloured noise from "
            f"a wandering centre or a delayed feedback. hidden={len(structure.hidden)} with "
            "model.drift states which it is."
        )
    return lines


def metrics(model: FittedSDE, inertial: bool) -> dict[str, Any]:
    return {
        "hidden": list(model.structure.hidden),
        "inertial": list(model.structure.known) if inertial else [],
        "relaxation_rates": [mode._asdict() for mode in _modes(model, inertial)],
    }


def _modes(model: FittedSDE, inertial: bool) -> list[Mode]:
    return modes(model) if inertial or model.structure.hidden else []


def _worded(mode: Mode) -> str:
    text = f"{mode.rate:.4g} ({mode.low:.3g} to {mode.high:.3g})"
    return f"{text} with a period of {math.tau / mode.frequency:.4g}" if mode.frequency else text
