"""The recording beside a simulation of the model, with what the model infers behind it."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from torch import Tensor

from sdeid.analysis.replay import Course, replay
from sdeid.chance import Z95
from sdeid.errors import SdeidError
from sdeid.figures import layout, style
from sdeid.figures.scene import Scene

MOST_RECORDED, MOST_HIDDEN = 3, 2


def recording_figure(scene: Scene) -> Figure | None:
    assert scene.evidence
    evidence, structure, volatility = scene.evidence, scene.sde.structure, scene.sde.volatility
    model, tracks = evidence.forecaster.fitted, evidence.data.tracks
    try:
        *courses, is_whole = replay(model, tracks, evidence.diagnostics, scene.seed)
    except SdeidError:  # the few tracks that fit a panel are too short for the filter
        return None
    recorded, count = len(courses[0].seen), courses[0].times.shape[1]
    shown = [*range(recorded)][:MOST_RECORDED] + [*range(recorded, structure.dimension)][
        :MOST_HIDDEN
    ]
    rows = len(shown) + bool(volatility)
    figure, axes = layout.panels(rows, 2, widen=1.3, heighten=0.9 if rows == 1 else 0.68)
    for column, course, colour in zip(
        axes.T, courses, ("black", style.MODEL["color"]), strict=True
    ):
        times = _times(scene, column, course)
        for panel, j in zip(column, shown, strict=False):
            if j < recorded:
                _draw_measured(panel, scene, times, course.seen[j], course.chain, colour)
            else:
                _draw_inferred(panel, times, course.states[j], course.deviations[j], colour)
            scene.state_axis(panel.yaxis, j)
            if j >= recorded:
                panel.set_ylabel(f"{structure.states[j]}, not recorded")
        if volatility:
            levels = volatility.log_scales()[:, None, None]
            mean = (levels * course.chain).sum(0)
            deviation = ((levels - mean).square() * course.chain).sum(0).sqrt()
            _draw_inferred(column[-1], times, mean, deviation, colour)
            column[-1].set_ylabel("log volatility h")
    for row in axes:
        style.same_limits(row, "y")
    style.same_limits(axes.ravel(), "x")
    total = evidence.data.tracks.starts
    which = f"{count} of the {total:,} tracks" if count < total else "each track"
    if count < total or not is_whole:
        which = which if total > 1 else "the recording"
        figure.supxlabel(f"This is {which}." if is_whole else f"This is the start of {which}.")
    axes[0, 0].set_title("recorded")
    axes[0, 1].set_title("simulated")
    style.legend(figure)
    return figure


def _times(scene: Scene, column: np.ndarray, course: Course) -> np.ndarray:
    """Several tracks of a steady model are laid over one another."""
    times = course.times
    for panel in column:
        panel.margins(x=0)
        if times.shape[1] > 1 and not scene.sde.structure.timed:
            panel.set_xlabel(scene.timed("time from the start"))
            times = course.times - course.times[0]
        else:
            times = course.times * scene.clock_axis(panel)
    return _joined(times)


def _joined(values: Tensor) -> np.ndarray:
    """Tracks, (times, tracks), as one line with a gap after each."""
    return np.pad(values.numpy().T, [(0, 0), (0, 1)], constant_values=np.nan).ravel()


def _draw_measured(
    panel: Axes, scene: Scene, times: np.ndarray, seen: Tensor, chain: Tensor, colour: str
) -> None:
    values = _joined(seen)
    there = np.isfinite(values) | np.isnan(times)  # a line goes on over a missing value
    times, values = times[there], values[there]
    if scene.sde.latent.regimes == 1:
        panel.plot(times, values, color=colour, linewidth=0.7)
        return
    regimes = _joined(chain.nan_to_num().argmax(0).double())[there]
    for k in range(len(chain)):
        # A step belongs to the regime of the row that ends it.
        own = np.where((regimes == k) | (np.roll(regimes, -1) == k), values, np.nan)
        panel.plot(
            times, own, color=style.regime_colour(k), linewidth=0.7, label=scene.regime_name(k)
        )


def _draw_inferred(
    panel: Axes, times: np.ndarray, mean: Tensor, deviation: Tensor, colour: str
) -> None:
    middle, reach = _joined(mean), Z95 * _joined(deviation)
    panel.plot(times, middle, color=colour, linewidth=0.7)
    if np.nanmax(reach, initial=0):
        look: dict[str, Any] = style.BAND | {"color": colour, "label": "95% band of the smoother"}
        panel.fill_between(times, middle - reach, middle + reach, **look)
