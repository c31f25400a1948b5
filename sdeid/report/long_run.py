"""The data's density and autocorrelation, beside those of a simulation of the model."""

from typing import Any

import numpy as np
import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from torch import Tensor

from sdeid.analysis.predictive import PredictiveSimulation, autocorrelation, simulate_like
from sdeid.analysis.residuals import ResidualDiagnostics
from sdeid.analysis.stable_states import StableState
from sdeid.data.tracks import Tracks
from sdeid.report import style

LOOKS = {"data": style.TRUE, "simulated": style.MODEL | {"linestyle": "--"}}
STABLE: dict[str, Any] = {"color": style.COLOURS[0], "clip_on": False, "label": "stable state"}


def long_run_figure(
    diagnostics: ResidualDiagnostics,
    stable: tuple[StableState, ...],
    names: list[str],
    unit: str,
    seed: int,
) -> Figure:
    simulation, structure = simulate_like(diagnostics, seed), diagnostics.model.structure
    count = min(style.MAX_STATES, len(diagnostics.tracks.states))
    both = {"data": diagnostics.tracks, "simulated": simulation.tracks}
    values = {name: structure.wrapped(tracks.states)[:count] for name, tracks in both.items()}
    lags = _lags(simulation, diagnostics.tracks, values["data"])
    correlations = {name: autocorrelation(both[name], values[name], lags) for name in both}
    figure, axes = style.panels(count, 2, widen=1.15)
    for j, (density, memory) in enumerate(axes):
        _draw_densities(density, {name: some[j].numpy() for name, some in values.items()})
        if places := [entry.state[j] for entry in stable]:
            density.plot(places, [0] * len(places), "^", **STABLE)
        density.set(xlabel=names[j], ylabel="density")
        for name, curves in correlations.items():
            memory.plot(lags, curves[j], **LOOKS[name])
        memory.axhline(0, **style.GUIDE)
        memory.set(xlabel=f"lag{unit}", ylabel=f"autocorrelation of {structure.states[j]}")
    notes = _held_inputs(simulation.tracks, structure.inputs, bool(stable))
    if simulation.lost:
        notes.append(f"{simulation.lost:.1%} of the simulated paths ran far beyond the data.")
    if notes:
        figure.supxlabel("\n".join(notes), fontsize="medium")
    style.legend(figure)
    return figure


def _held_inputs(simulated: Tracks, usual: dict[str, float], marked: bool) -> list[str]:
    """A simulated path keeps the inputs of the row that it starts from."""
    notes = []
    for (name, value), held in zip(usual.items(), simulated.inputs, strict=True):
        low, high = (f"{float(end):.3g}" for end in held.aminmax())
        where = low if low == high else f"one of the data's values, from {low} to {high}"
        marks = f" Stable states are at {name} = {value:.3g}." if marked else ""
        notes.append(f"Each simulated path holds {name} at {where}.{marks}")
    return notes


def _draw_densities(panel: Axes, samples: dict[str, np.ndarray]) -> None:
    samples = {name: values[np.isfinite(values)] for name, values in samples.items()}
    data = samples["data"]
    bins = int(np.clip(len(data) ** 0.4, 8, 50))
    edges = style.padded_edges(data.min(), data.max(), bins, 1 + bins // 12)
    for name, values in samples.items():
        counts = np.histogram(values, len(edges) - 1, (edges[0], edges[-1]))[0]
        panel.stairs(counts / len(values) / np.diff(edges), edges, label=name, **LOOKS[name])


def _lags(simulation: PredictiveSimulation, tracks: Tracks, values: Tensor) -> Tensor:
    """Up to about where the data's correlation has died away."""
    longest, gap = max(1, simulation.states.shape[1] // 2), simulation.tracks.usual_step
    trial = torch.tensor([k for k in (12, 25, 50, 100, 200, 400) if k < longest] + [longest])
    dead = (autocorrelation(tracks, values, gap * trial.double()).abs() < 0.2).all(0)
    reach = int(trial[min(len(trial) - 1, int(dead.int().argmax()) + 1) if dead.any() else -1])
    return gap * torch.arange(0, reach + 1, 1 + reach // 100, dtype=torch.float64)
