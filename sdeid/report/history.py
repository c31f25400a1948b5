"""The course of a fit."""

import numpy as np
from matplotlib.figure import Figure

from sdeid.report import style


def loss_figure(stages: list[str], losses: list[float]) -> Figure:
    figure, axes = style.panels(1, 1, widen=1.7)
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
        panel.set(xlabel="pass over the data", ylabel="χ² an equation")
        panel.xaxis.get_major_locator().set_params(integer=True)
        style.legend(figure)
    if values.min() > 0:
        style.log_axis(panel.yaxis)
    return figure
