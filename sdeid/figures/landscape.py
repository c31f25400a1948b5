"""The potential −ln p of the stationary density, and the drift field of a model of two states."""

import warnings
from typing import Any, NamedTuple

import numpy as np
import scipy
import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from sdeid.analysis import absorbed
from sdeid.analysis.domain import SIDES, Unconfined
from sdeid.analysis.generator import Generator
from sdeid.analysis.grid import Grid
from sdeid.analysis.held import Array, Held
from sdeid.analysis.landscape import Landscape, Stationary
from sdeid.analysis.uncertainty import Uncertainty
from sdeid.errors import SdeidError
from sdeid.figures import layout, style
from sdeid.figures.flow import draw_flow, draw_stable, has_drift, spanned
from sdeid.figures.scene import Scene
from sdeid.sde.base import SDE
from sdeid.sde.chains import Changes, Populations

POINTS, SIDE = 200, 48  # along a curve, and along each side of a map
LEVELS = np.arange(0, 5.1, 0.5)
CEILING = 7.0  # of a curve, unless the data or a barrier go higher
FORGOTTEN = 0.5  # the correlation below which simulated paths have forgotten where they were
FEWEST = 5  # rows in a bin, for its logarithm to mean something
MOST_MAPS = 3


class Frame(NamedTuple):
    """The model, or one regime of it, at one time."""

    name: str
    colour: str
    sde: Held
    uncertainty: Uncertainty


class Potential(NamedTuple):
    axes: list[Array]  # of the first state, or of the first two
    values: Array
    band: Array | None = None  # (2, ...)
    source: str = "model"


def landscape_figure(scene: Scene) -> Figure | None:
    """None where the paths spread without end and there is no drift field to show."""
    sde, d = scene.sde, scene.sde.structure.dimension
    shown = min(2, len(scene.evidence.data.tracks.states) if scene.evidence else d)
    frames = _frames(scene, isinstance(sde.latent.chain, Changes | Populations))
    found = [(frame, own) for frame in frames if (own := _potential(scene, frame, shown))]
    flows = [frame for frame in _frames(scene, True) if d == 2 and has_drift(frame.sde)]
    groups = [found] if found and shown == 1 else [[pair] for pair in found[:MOST_MAPS]]
    count = len(groups) + len(flows := flows[:MOST_MAPS])
    if not count:
        return None
    columns = count if count <= 3 else max(len(groups), len(flows))
    rows, widen = -(-count // columns), {1: 1.7, 2: 1.3}.get(columns, 0.87)
    figure, axes = layout.panels(rows, columns, widen, 1.3 if d > 1 and columns < 3 else 1)
    panels = iter(axes.ravel())
    for group, panel in zip(groups, panels, strict=False):
        (_draw_curves if shown == 1 else _draw_map)(panel, scene, group)
    for frame, panel in zip(flows, panels, strict=False):
        draw_flow(panel, scene, frame.sde)
        panel.set_title(f"drift\n{frame.name}".strip())
    for panel in panels:
        panel.remove()
    if inputs := sde.structure.inputs:
        held = ", ".join(f"{name} = {value:.4g}" for name, value in inputs.items())
        figure.supxlabel(style.wrapped(f"With {held}", 2 * style.LINE))
    style.legend(figure)
    return figure


def _frames(scene: Scene, each_regime: bool) -> list[Frame]:
    sde, structure, whole = scene.sde, scene.sde.structure, scene.sde.parameter_uncertainty
    first, last = sde.box[:, -1].tolist()
    times: list[Any] = [last if structure.timed else None]
    several = each_regime and sde.latent.regimes > 1
    if scene.varies_in_time and not several and last > first:
        cyclic = structure.forcing and not structure.trend
        times = list(np.linspace(first, last, 3) if structure.dimension == 1 else [first, last])
        if cyclic:
            times = list(first + structure.forcing[0] * np.arange(len(times)) / len(times))
    frames: list[Frame] = []
    for k in range(sde.latent.regimes if several else 1):

        def part(model: Any, k: int = k) -> SDE:
            return model.regimes[k] if several else model

        uncertainty = Uncertainty(lambda z, part=part: part(whole.model(z)), whole.rank)  # type: ignore[misc]
        for time in times:
            names = [scene.regime_name(k)] if several else []
            names += [f"frozen at {scene.instant(time)}"] if scene.varies_in_time else []
            colour = style.regime_colour(len(frames))
            frames.append(Frame(", ".join(names), colour, Held(part(sde), t=time), uncertainty))
    return frames


def _potential(scene: Scene, frame: Frame, shown: int) -> Potential | None:
    """Of the first states. With several, the long run's simulation saves a costly solve."""
    structure, d = scene.sde.structure, scene.sde.structure.dimension
    if not structure.noises:
        return None
    box = spanned(scene, frame.sde)
    axes = [
        scene.spaced(j, box[0, j], box[1, j], POINTS if shown == 1 else SIDE) for j in range(shown)
    ]
    is_steady = not (frame.name or structure.inputs or any(scene.logarithmic))
    if d > 1 and scene.evidence and is_steady and (simulated := _simulated(scene, axes)):
        return simulated
    is_bounded = structure.walls or structure.angles or has_drift(frame.sde)
    if d + bool(frame.sde.latent) > 2 or not is_bounded:
        return None
    x, kept = np.reshape(np.meshgrid(*axes, indexing="ij"), (shown, -1)), list(range(shown))
    try:
        with warnings.catch_warnings(action="ignore"):
            stationary = _stationary(frame.sde, box)
            values, band = stationary.marginal(kept).potential(x), None
            if d == 1 and frame.uncertainty.rank and not frame.sde.latent:
                band = values + _band_offsets(stationary, frame, x)
    except SdeidError:  # it has no stationary density, or none that a grid resolves
        return None
    values = values.reshape([len(axis) for axis in axes])
    return Potential(axes, values, band) if np.isfinite(values).sum() > 2 else None


def _stationary(sde: Held, box: Array) -> Stationary:
    """A well that paths can leave for good, as before it tips, is closed at the box's ends."""
    try:
        return Stationary.of(sde)
    except Unconfined:
        if sde.structure.dimension > 1 or not sde.wells.size:
            raise
    grids = [Grid(sde.structure, box, side) for side in SIDES[1][1::-1]]
    return Stationary(sde, *(Landscape(g, absorbed.stationary(Generator(sde, g))) for g in grids))


def _band_offsets(stationary: Stationary, frame: Frame, x: Array) -> Array:
    reading = stationary.rough.grid.interpolation(x)

    def heights(model: SDE) -> Array:
        return reading @ stationary.redone(frame.sde.like(model)).heights

    return frame.uncertainty.linear_ends(heights) - reading @ stationary.rough.heights


def _simulated(scene: Scene, axes: list[Array]) -> Potential | None:
    """From a smoothed histogram, if the paths are long enough to have forgotten their past."""
    states = scene.sde.structure.wrapped(scene.simulation.states)[: len(axes)]
    states = states[:, states.shape[1] // 4 :, states[0, -1].isfinite()]
    if scene.simulation.lost > 0.1 or states.shape[1] < 10:
        return None
    if not all(torch.corrcoef(own[[len(own) // 3, -1]])[0, 1] < FORGOTTEN for own in states):
        return None
    ranges = [(axis[0], axis[-1]) for axis in axes]
    counts, edges = np.histogramdd(states.flatten(1).T.numpy(), SIDE, ranges)
    counts = scipy.ndimage.gaussian_filter(counts, 0.8 * (len(axes) - 1), mode="nearest")
    values = -np.log(np.where(counts > 1, counts, np.nan) / max(counts.max(), 1))
    centres = [(own[1:] + own[:-1]) / 2 for own in edges]
    is_seen = np.isfinite(values).sum() > 2
    return Potential(centres, values, source="model, simulated") if is_seen else None


def _draw_curves(panel: Axes, scene: Scene, found: list[tuple[Frame, Potential]]) -> None:
    bottom, top = 0.0, 1.0
    for k, (frame, ((x,), values, band, source)) in enumerate(found):
        colour, known = frame.colour, np.isfinite(values)
        look: dict[str, Any] = style.MODEL | {"color": colour}
        panel.plot(x, np.where(known, values, np.nan), label=frame.name or source, **look)
        if band is not None:
            look = style.BAND | {"color": colour, "label": None if k else "95% band"}
            panel.fill_between(x, *np.where(known, band, np.nan), **look)
        if frame.sde.latent.regimes == 1:
            wells = frame.sde.wells[0]
            draw_stable(panel, wells, np.interp(wells, x[known], values[known]))
        level = values[known]
        passes = level[1:-1][(level[1:-1] > level[2:]) & (level[1:-1] > level[:-2])]
        top = max(top, min(level.max(), CEILING), passes.max(initial=0))
    if scene.evidence and not (frame.name or scene.sde.structure.inputs):
        heights = _draw_histogram(panel, scene, x[known], values[known])
        bottom, top = heights.min(initial=bottom), heights.max(initial=top)
    panel.set(ylabel="potential, −ln density", ylim=(bottom - 0.1 * top, 1.1 * top))
    scene.state_axis(panel.xaxis, 0)


def _draw_histogram(panel: Axes, scene: Scene, x: Array, values: Array) -> Array:
    """The data's own −ln density, on the model's scale."""
    visited = scene.visited[0].numpy()
    bins = int(np.clip(len(visited) ** 0.4, 8, 40))
    counts, edges = np.histogram(visited, scene.spaced(0, visited.min(), visited.max(), bins + 1))
    centres, kept = (edges[1:] + edges[:-1]) / 2, counts >= FEWEST
    density = counts[kept] / len(visited) / np.diff(edges)[kept]
    heights = -np.log(density * scipy.integrate.trapezoid(np.exp(-values), x))
    panel.plot(centres[kept], heights, "o", color="black", markersize=2.5, label="data")
    return heights


def _draw_map(panel: Axes, scene: Scene, found: list[tuple[Frame, Potential]]) -> None:
    ((frame, (axes, values, _, source)),) = found
    heights = np.nan_to_num(values.T, nan=2 * LEVELS[-1]).clip(0, 2 * LEVELS[-1])
    panel.contourf(*axes, heights, LEVELS, cmap="viridis")
    if frame.sde.latent.regimes == 1:
        draw_stable(panel, *frame.sde.wells[:2])
    which = frame.name or ("" if source == "model" else "simulated")
    panel.set_title(f"potential, 0 (dark) to {LEVELS[-1]:g}\n{which}".strip())
    box = spanned(scene, frame.sde)
    panel.set(xlim=box[:, 0], ylim=box[:, 1])
    scene.state_axis(panel.xaxis, 0)
    scene.state_axis(panel.yaxis, 1)
