"""The figures of a network and of interacting particles."""

from collections.abc import Iterator

import numpy as np
import torch
from matplotlib.figure import Figure

from sdeid.analysis.units import assessment
from sdeid.analysis.verdict import Verdict
from sdeid.chance import Z95
from sdeid.figures import layout, style
from sdeid.figures.forecast import forecast_figure
from sdeid.figures.scene import Scene
from sdeid.learners.units.steps import Steps
from sdeid.models.network import NetworkModel
from sdeid.models.particles import Neighbours, ParticleModel

TICKS = 12
FRAMES = 100  # in which the distances are counted


def unit_figures(scene: Scene, model: NetworkModel) -> Iterator[tuple[str, Figure]]:
    data, verdict = scene.evidence and scene.evidence.data, getattr(scene.sde, "verdict", None)
    steps = Steps.of(data.tracks, model.structure) if data else None
    if isinstance(model, ParticleModel):
        yield "pair_force", _pair_force(scene, model, steps)
    else:
        yield "network", _network(model)
        if data and (figure := forecast_figure(scene)):
            yield "forecast", figure
    if data and data is not getattr(scene.sde, "measurements", None):
        verdict = assessment(model, data.tracks, True).verdict
    if verdict:
        yield "unit_residuals", _residuals(verdict)


def _network(model: NetworkModel) -> Figure:
    figure, ((panel,),) = style.panels(1, 1, 2.2, 2.1)
    names, d = model.structure.variables, model.structure.dimension
    sources, targets, slopes, strengths = (
        np.zeros((4, 0)) if model.edges is None else model.edges.T.numpy()
    )
    top = float(np.quantile(strengths, 0.9)) if len(strengths) else 1.0
    look = {"cmap": "coolwarm", "vmin": -top, "vmax": top, "edgecolors": "0.25", "linewidths": 0.3}
    size = max(3, 330 / len(names)) ** 2
    dots = panel.scatter(sources, targets, size, np.copysign(strengths, slopes), marker="s", **look)
    figure.colorbar(dots, shrink=0.6, extend="both", label="RMS of ∂f/∂source, signed as its mean")
    panel.plot([0, d - 1], [0, d - 1], **style.GUIDE)
    for axis, count in ((panel.xaxis, len(names)), (panel.yaxis, d)):
        places = range(0, count, -(-count // TICKS))
        axis.set_ticks(places, [style.wrapped(names[j], 12, 1) for j in places])
    panel.tick_params("x", labelrotation=90)
    panel.set(xlabel="source", ylabel="target", xlim=(-1, len(names)), ylim=(d, -1))
    return figure


def _pair_force(scene: Scene, model: ParticleModel, steps: Steps | None) -> Figure:
    figure, axes = layout.panels(1 + bool(steps), 1, widen=2, heighten=0.8 if steps else 1.2)
    pair, panel = model.pair, axes[0, 0]
    distances = torch.linspace(pair.least, pair.reach, 300).double()
    force, reach = pair(distances), Z95 * pair.deviations(distances)
    panel.axhline(0, **style.GUIDE)
    panel.plot(distances, force, label="pair force", **style.MODEL)
    look = style.BAND | {"color": style.MODEL["color"], "label": "95% band"}
    panel.fill_between(distances, force - reach, force + reach, **look)
    # The band is vast at distances that hardly occur.
    ends = torch.cat([force - 3 * reach.median(), force + 3 * reach.median()])
    panel.set_ylim(*np.array([[1.08, -0.08], [-0.08, 1.08]]) @ [ends.min(), ends.max()])
    panel.set_ylabel("pair force (positive repels)")
    if steps and steps.frames is not None:
        rows = steps.frames % (1 + int(steps.frames.max()) // FRAMES) == 0
        near = Neighbours(steps.points[:, rows], steps.frames[rows], model.structure)
        seen = torch.cat([pairs[-1].norm(dim=0) for pairs in near.pairs(pair.reach)])
        counts, edges = np.histogram(seen, 60, (0, pair.reach))
        axes[1, 0].stairs(2 * counts / np.diff(edges) / int(rows.sum()), edges, color="black")
        axes[1, 0].set_ylabel("neighbours for each unit of distance")
    for panel in axes[:, 0]:
        panel.set(xlabel="distance", xlim=(0, pair.reach))
    style.legend(figure)
    return figure


def _residuals(verdict: Verdict) -> Figure:
    figure, ((memory, tails),) = layout.panels(1, 2, widen=1.3)
    sizes = np.array(verdict.autocorrelation)
    lags = 1 + np.arange(sizes.shape[1])
    memory.plot(lags, sizes.T, color="0.75", linewidth=0.5)[0].set_label("each state")
    memory.plot(lags, sizes.mean(0), marker=".", label="their mean", **style.MODEL)
    memory.axhline(0, **style.GUIDE)
    memory.set(title="Is there memory?", xlabel="lag (rows)", ylabel="autocorrelation")
    tails.plot(1 + np.arange(len(sizes)), verdict.kurtosis, ".", color="black")
    tails.axhline(3, label="white, normal noise", **style.GUIDE)
    tails.set(title="Are there jumps?", xlabel="state", ylabel="kurtosis")
    tails.set_ylim(min(2.5, *verdict.kurtosis), 1.05 * max(3.5, *verdict.kurtosis))
    tails.set_xticks(range(1, len(sizes) + 1, -(-len(sizes) // 5)))
    style.legend(figure)
    return figure
