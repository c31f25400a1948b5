"""The course of a fit and of a sampling loop, and where to sample next."""

import numpy as np
import torch
from matplotlib.figure import Figure
from torch import Tensor

from sdeid.figures import layout, style
from sdeid.report.view import Trace
from sdeid.sampling.situation import Situation
from sdeid.sde.base import SDE
from sdeid.sde.boxes import free_variables, grid, place
from sdeid.sde.views import comparable

ROUND_ERRORS = {"rmse": "RMSE", "held_out_error": "held-out error", "residual": "RMS residual"}


def loss_figure(stages: list[str], losses: list[float]) -> Figure:
    figure, axes = layout.panels(1, 1, widen=1.7)
    panel, steps, values = axes[0, 0], np.arange(1, len(losses) + 1), np.array(losses)
    panel.plot(steps, values, color="grey", linewidth=1)
    if set(stages) == {"adam"}:
        panel.set(xlabel="epoch", ylabel="published loss")
    else:
        for stage, colour, marker in zip(
            dict.fromkeys(stages), style.COLOURS, "osD^v", strict=False
        ):
            chosen = np.array(stages) == stage
            panel.plot(steps[chosen], values[chosen], marker, color=colour, label=stage)
        panel.set(
            xlabel="pass over the data",
            ylabel="χ² per equation" if "start" in stages else "−log likelihood per row",
        )
        panel.xaxis.get_major_locator().set_params(integer=True)
        style.legend(figure)
    if values.min() > 0:
        style.log_axis(panel.yaxis)
    return figure


def sampling_figure(true: SDE, trace: Trace, model: SDE | None = None) -> Figure:
    """The error by round; the starts on the drift field; the cumulative residual.

    The maps show the first two variables. The drift is the model's, if one is given.
    """
    figure, ((errors, field, summed),) = style.panels(1, 3, widen=1.15)
    counts = [row["n_starts"] for row in trace.rounds]
    labels = {key: label for key, label in ROUND_ERRORS.items() if key in trace.rounds[0]}
    for key, look in zip(labels, style.looks(labels.values()), strict=True):
        errors.plot(counts, [row[key] for row in trace.rounds], marker=".", **look)
    errors.set(xlabel="starts", ylabel="error")
    style.log_axis(errors.yaxis)
    errors.legend()

    names = true.structure.variables[: free_variables(true.box)]
    order = np.arange(trace.starts.shape[1])
    if len(names) == 1:
        field.plot(trace.starts[0], order, "k.")
        field.set(xlabel=names[0], ylabel="order picked")
        summed.plot(trace.candidates[0], trace.cumulative, "k")
        summed.set(xlabel=names[0], ylabel="cumulative residual")
        return figure
    mesh = grid(true.box[:, :2], 15)
    true, drawn = comparable(true, model or true)
    points = true.box.mean(0)[:, None, None].repeat(1, *mesh.shape[1:])
    points[:2] = mesh
    drift = drawn.ito_drift(points)
    field.quiver(*mesh, drift[0], drift[1] if len(drift) > 1 else 0 * drift[0], color="0.6")
    dots = field.scatter(*trace.starts[:2], c=order, s=12, clip_on=False)
    figure.colorbar(dots, ax=field, label="order picked")
    if len(names) == 2:
        dots = summed.scatter(
            *trace.candidates[:2], c=trace.cumulative, s=22, marker="s", cmap="magma"
        )
    else:
        dots = summed.hexbin(*trace.candidates[:2], trace.cumulative, gridsize=12, cmap="magma")
        field.set_title("other variables at the centre")
        summed.set_title("mean over the other variables")
    figure.colorbar(dots, ax=summed, label="cumulative residual")
    for panel in (field, summed):
        panel.set(xlabel=names[0], ylabel=names[1])
    return figure


def suggestion_figure(situation: Situation, picks: Tensor, labels: list[str]) -> Figure:
    """On the first two variables. Each cell shows the largest error along any others."""
    figure, ((panel,),) = style.panels(1, 1, widen=1.7, heighten=1.25)
    points, residual = situation.points, situation.residual
    taken = place(situation.box, situation.starts)
    if len(labels) == 1:
        panel.plot(points[0], residual, color="0.3")
        taken, picks = (torch.cat([x, 0 * x]) for x in (taken, picks))
        panel.set(xlabel=labels[0], ylabel="estimated error")
    else:
        cells = panel.hexbin(
            *points[:2], residual, gridsize=18, reduce_C_function=max, cmap="Blues"
        )
        figure.colorbar(cells, ax=panel, label="estimated error")
        panel.set(xlabel=labels[0], ylabel=labels[1])
    panel.plot(*taken[:2], "k.", markersize=4, label="starts so far", clip_on=False)
    look = {"color": style.COLOURS[0], "markeredgecolor": "white", "markersize": 9}
    panel.plot(*picks[:2], "D", label=f"the next {picks.shape[1]}", clip_on=False, **look)
    style.legend(figure)
    return figure
