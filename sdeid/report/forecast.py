"""The fan chart: a track's recent past, and the bands of its forecast."""

from typing import Any

import numpy as np
from matplotlib.figure import Figure

from sdeid.analysis.outlook import Outlook
from sdeid.report import style

SHOWN_PATHS = 2
PAST = 2.0  # horizons


def forecast_figure(outlook: Outlook, names: list[str], unit: str) -> Figure:
    count = min(outlook.draws.shape[2], style.MAX_STATES)
    figure, axes = style.panels(count, 1, widen=2.2, heighten=1 if count == 1 else 0.7)
    for state, panel in enumerate(axes[:, 0]):
        fan(panel, outlook, state)
        panel.set_ylabel(names[state])
    axes[-1, 0].set_xlabel(f"t{unit}")
    style.legend(figure)
    return figure


def fan(axes: Any, outlook: Outlook, state: int) -> None:
    past, times, colour = outlook.past, outlook.times.numpy(), style.MODEL["color"]
    clock, values = (past.origin + past.times).numpy(), past.states[state].numpy()
    shown = (clock >= clock[-1] - PAST * (times[-1] - clock[-1])) & np.isfinite(values)
    lowest, low, median, high, highest = outlook.quantiles[..., state].numpy()
    axes.plot(clock[shown], values[shown], color="black", linewidth=0.8, label="data")
    axes.fill_between(times, lowest, highest, color=colour, alpha=0.18, linewidth=0, label="90%")
    axes.fill_between(times, low, high, color=colour, alpha=0.35, linewidth=0, label="50%")
    axes.plot(times, median, **style.MODEL, label="median")
    paths = outlook.draws[:, :SHOWN_PATHS, state].numpy()
    axes.plot(times, paths, color=style.COLOURS[0], linewidth=0.5)[0].set_label("some paths")
