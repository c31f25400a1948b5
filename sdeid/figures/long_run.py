"""The data's density and autocorrelation, beside those of a simulation of the model."""

import numpy as np
import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from torch import Tensor

from sdeid.analysis.predictive import PredictiveSimulation, autocorrelation
from sdeid.data.tracks import Tracks
from sdeid.figures import layout, style
from sdeid.figures.flow import has_drift
from sdeid.figures.scene import Scene

FEW_TRACKS = 10
LOOKS = {"data": style.TRUE, "simulated": style.MODEL | {"linestyle": "--"}}


def long_run_figure(scene: Scene) -> Figure | None:
    """None for a few free random walks, whose density and autocorrelation are mere chance."""
    assert scene.evidence
    diagnostics, structure = scene.evidence.diagnostics, scene.sde.structure
    is_free = not (structure.walls or structure.angles or has_drift(scene.sde))
    if is_free and diagnostics.tracks.starts < FEW_TRACKS:
        return None
    simulation = scene.simulation
    count = min(style.MAX_STATES, len(diagnostics.tracks.states))
    both = {"data": diagnostics.tracks, "simulated": simulation.tracks}
    values = {name: structure.wrapped(tracks.states)[:count] for name, tracks in both.items()}
    logarithmic = torch.tensor(scene.logarithmic[:count])[:, None]
    values = {name: some.log().where(logarithmic, some) for name, some in values.items()}
    lags = _lags(simulation, diagnostics.tracks, values["data"])
    correlations = {name: autocorrelation(both[name], values[name], lags) for name in both}
    figure, axes = layout.panels(count, 2, widen=1.3, heighten=0.85 if count == 1 else 0.7)
    for j, (density, memory) in enumerate(axes):
        samples = {name: some[j].numpy() for name, some in values.items()}
        _draw_densities(density, samples, scene.logarithmic[j])
        scene.state_axis(density.xaxis, j)
        shown = f"ln {structure.states[j]}" if scene.logarithmic[j] else structure.states[j]
        density.set_ylabel(f"density of {shown}" if scene.logarithmic[j] else "density")
        for name, curves in correlations.items():
            memory.plot(lags, curves[j], **LOOKS[name])
        memory.axhline(0, **style.GUIDE)
        memory.set(xlabel=scene.timed("lag"), ylabel=f"autocorrelation of {shown}")
    held = dict(zip(diagnostics.model.structure.inputs, simulation.tracks.inputs, strict=True))
    notes = [_held_input(name, held[name]) for name in structure.inputs]
    if simulation.lost:
        notes.append(f"{simulation.lost:.1%} of the simulated paths ran far beyond the data.")
    if notes:
        figure.supxlabel("\n".join(style.wrapped(note, 4 * style.LINE) for note in notes))
    style.legend(figure)
    return figure


def _held_input(name: str, held: Tensor) -> str:
    """A simulated path keeps the inputs of the row that it starts from."""
    low, high = (f"{float(end):.3g}" for end in held.aminmax())
    where = low if low == high else f"one of the data's values, from {low} to {high}"
    return f"Each simulated path holds {name} at {where}."


def _draw_densities(panel: Axes, samples: dict[str, np.ndarray], logarithmic: bool) -> None:
    samples = {name: values[np.isfinite(values)] for name, values in samples.items()}
    data = samples["data"]
    bins = int(np.clip(len(data) ** 0.4, 8, 50))
    edges = style.padded_edges(data.min(), data.max(), bins, 1 + bins // 12)
    for name, values in samples.items():
        counts = np.histogram(values, len(edges) - 1, (edges[0], edges[-1]))[0]
        density = counts / max(1, len(values)) / np.diff(edges)
        panel.stairs(density, np.exp(edges) if logarithmic else edges, label=name, **LOOKS[name])


def _lags(simulation: PredictiveSimulation, tracks: Tracks, values: Tensor) -> Tensor:
    """Up to about where the data's correlation has died away."""
    longest, gap = max(1, simulation.states.shape[1] // 2), simulation.tracks.usual_step
    trial = torch.tensor([k for k in (12, 25, 50, 100, 200, 400) if k < longest] + [longest])
    dead = (autocorrelation(tracks, values, gap * trial.double()).abs() < 0.2).all(0)
    reach = int(trial[min(len(trial) - 1, int(dead.int().argmax()) + 1) if dead.any() else -1])
    return gap * torch.arange(0, reach + 1, 1 + reach // 60, dtype=torch.float64)
