"""Where a fitted model rests, and for how long."""

import math
from dataclasses import dataclass

import torch

from sdeid.analysis.equilibria import equilibria
from sdeid.analysis.escape import passage_time
from sdeid.analysis.predictive import residence_times, simulate_like
from sdeid.analysis.residuals import ResidualDiagnostics


@dataclass(frozen=True)
class StableState:
    state: tuple[float, ...]
    escape_time: float | None  # the mean time to reach another, where one was found


def stable_states(diagnostics: ResidualDiagnostics, seed: int) -> tuple[StableState, ...]:
    """The stable zeros of the Itô drift among the data, at the inputs' usual values. Each has the
    mean time to escape to another: exact for one state, else counted in a simulation. A model
    that depends on time has none."""
    model, structure = diagnostics.model, diagnostics.model.structure
    if structure.timed:
        return ()
    found = [e.state.tolist() for e in equilibria(model) if e.stability == "stable"]
    states = torch.tensor(found, dtype=torch.float64).view(-1, structure.dimension)
    widths = model.box.diff(dim=0)[0, : structure.dimension].tolist()
    digits = [4 - math.floor(math.log10(width)) for width in widths]
    found = [[round(x, k) + 0.0 for x, k in zip(state, digits, strict=True)] for state in found]
    times = [math.inf] * len(states)
    if len(states) > 1 and model.noise_functions and not structure.angles:
        if structure.dimension == 1:
            times = _between_wells(diagnostics, states[:, 0].tolist())
        elif not structure.inputs:
            simulation = simulate_like(diagnostics, seed)
            gap, spread = simulation.tracks.usual_step, diagnostics.visited.std(1)
            times = residence_times(simulation.states, gap, states.T, spread)
    pairs = zip(found, times, strict=True)
    return tuple(StableState(tuple(x), time if time < math.inf else None) for x, time in pairs)


def _between_wells(diagnostics: ResidualDiagnostics, wells: list[float]) -> list[float]:
    """The rates to the two neighbours add up. Each is taken with a mirror on the far side."""
    model = diagnostics.model
    tops = [float(e.state[0]) for e in equilibria(model) if e.stability == "unstable"]
    low, high = model.box[:, 0].tolist()
    times = []
    for k, well in enumerate(wells):
        left = max([low, *(top for top in tops if top < well)])
        right = min([high, *(top for top in tops if top > well)])
        ways = [(end, right) for end in wells[:k][-1:]] + [
            (end, left) for end in wells[k + 1 :][:1]
        ]
        rate = sum(1 / passage_time(model, well, end, behind) for end, behind in ways)
        times.append(1 / rate if rate else math.inf)
    return times
