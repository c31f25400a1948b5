"""Figures of what models predict: single paths, and the spread of many."""

import numpy as np
import torch
from matplotlib.figure import Figure

from sdeid.analysis.paths import same_noise_paths
from sdeid.figures import style
from sdeid.report.view import View
from sdeid.sde.base import SDE
from sdeid.sde.simulation import Simulator, wiener

CLOUD_PATHS = 5000
MAX_SWINGS = 30


def _start_time(true: SDE, view: View) -> float:
    return float(view.start[-1]) if true.structure.timed else 0.0


def paths_figure(true: SDE, models: dict[str, SDE], view: View, seed: int) -> Figure:
    names = true.structure.states
    times, paths = same_noise_paths(
        true, [*models.values()], view.start[:, None], view.duration, seed
    )
    times, paths = times + _start_time(true, view), paths[..., 0]
    low, high = paths[0].nan_to_num().aminmax(dim=0)  # a runaway model must not flatten the rest
    room = 3 * (high - low) + 1e-3 * true.box.diff(dim=0)[0, : len(names)]
    paths = paths.masked_fill(((paths - (low + high) / 2).abs() > room).any(-1, True), np.nan)
    shown = [0] if len(names) == 1 else [0, len(names) // 2]
    figure = Figure(figsize=(10.5, 4.8), layout="constrained")
    layout = [["phase", str(j), str(j)][len(shown) == 1 :] for j in [*shown, "gap"]]
    axes = figure.subplot_mosaic(layout)  # type: ignore[arg-type]

    # A long prediction is judged by its end, where single swings can still be seen.
    track = paths[0, :, 0] - paths[0, :, 0].mean()
    swings = int((track[track.abs() > track.std()].sign().diff() != 0).sum())
    late = slice(-len(times) * 8 // swings if swings > MAX_SWINGS else 0, None)
    for index, look in enumerate(style.looks(["true", *models])):
        for j in shown:
            axes[str(j)].plot(times[late], paths[index, late, j], **look)
        if "phase" in axes:
            axes["phase"].plot(*paths[index][:, shown].T, **look)
        if index:
            axes["gap"].plot(times[1:], (paths[index] - paths[0]).norm(dim=1)[1:], **look)
    for j in shown:
        axes[str(j)].set(xlabel="t", ylabel=names[j])
    if "phase" in axes:
        axes["phase"].set(xlabel=names[shown[0]], ylabel=names[shown[1]])
    axes["gap"].set(xlabel="t", ylabel="distance\nfrom true")
    if len(models) > 1:
        style.log_axis(axes["gap"].yaxis)
    figure.align_ylabels()
    style.legend(figure)
    return figure


def cloud_figure(true: SDE, models: dict[str, SDE], view: View, seed: int) -> Figure:
    assert view.cloud
    mean, deviation, times = view.cloud.mean, view.cloud.deviation, view.cloud.times
    starts = np.random.default_rng(seed).normal(mean, np.abs(deviation), (CLOUD_PATHS, len(mean)))
    state = true.structure.dimension // 2
    sdes = {"true": true, **models}
    points = view.start[:, None].repeat(1, CLOUD_PATHS)
    points[: len(mean)] = torch.tensor(starts.T)
    simulator = Simulator("split").suited_to(true, points, [0, *times])
    ends = []
    for sde in sdes.values():  # paths that diverge are simply missing from the density
        noise = wiener(sde.structure.noises, points, seed)
        ends.append([x[state].numpy() for x in simulator.walk(sde, points, [0, *times], noise)][1:])
    figure, axes = style.panels(1, len(times))
    for k, panel in enumerate(axes[0]):
        low, high = np.nanquantile(ends[0][k], [0.005, 0.995])
        edges = style.padded_edges(low, high, 24, 3)
        for values, look in zip(ends, style.looks(sdes), strict=True):
            density = np.histogram(values[k], edges)[0] / CLOUD_PATHS / np.diff(edges)
            panel.plot((edges[1:] + edges[:-1]) / 2, density, **look)
        panel.set(
            title=f"t = {_start_time(true, view) + times[k]:g}",
            xlabel=true.structure.states[state],
            ylabel="density",
        )
    style.legend(figure)
    return figure
