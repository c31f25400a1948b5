"""The fan chart: a track's recent past, and the bands of its forecast."""

import warnings

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from sdeid.analysis.outlook import Outlook
from sdeid.errors import SdeidError
from sdeid.figures import layout, style
from sdeid.figures.scene import Scene
from sdeid.statespace.observation import FieldOfView

SHOWN_PATHS = 2
PAST = 2.0  # horizons
PATHS = 500


def forecast_figure(scene: Scene) -> Figure | None:
    """Of the last of the longest tracks, unless the run has made its own forecast."""
    assert scene.evidence
    evidence, outlook = scene.evidence, scene.evidence.outlook
    if not outlook:
        if evidence.forecaster.fitted.observation.get(FieldOfView):  # its tracks have no future
            return None
        tracks = evidence.data.tracks
        track = -1 - int(tracks.first.cumsum(0).bincount().flip(0).argmax())
        try:
            with warnings.catch_warnings(action="ignore"):
                outlook = Outlook.of(evidence.forecaster, tracks, track, None, PATHS, scene.seed)
        except SdeidError:  # nobody asked for it, so it must not fail the run
            return None
    count = min(outlook.draws.shape[2], style.MAX_STATES)
    figure, axes = layout.panels(count, 1, widen=2.6, heighten=0.85 if count == 1 else 0.6)
    for state, panel in enumerate(axes[:, 0]):
        draw_fan(panel, scene, outlook, state)
    style.legend(figure)
    return figure


def draw_fan(panel: Axes, scene: Scene, outlook: Outlook, state: int) -> None:
    past, colour, factor = outlook.past, style.MODEL["color"], scene.clock_axis(panel)
    clock, times = factor * (past.origin + past.times).numpy(), factor * outlook.times.numpy()
    values = past.states[state].numpy()
    shown = (clock >= clock[-1] - PAST * (times[-1] - clock[-1])) & np.isfinite(values)
    panel.plot(clock[shown], values[shown], color="black", linewidth=0.8, label="data")

    def from_last_row(ahead: np.ndarray) -> np.ndarray:
        return np.insert(ahead, 0, values[-1], axis=-1)

    times = np.insert(times, 0, clock[-1])
    lowest, low, median, high, highest = from_last_row(outlook.quantiles[..., state].numpy())
    panel.fill_between(times, lowest, highest, color=colour, alpha=0.18, linewidth=0, label="90%")
    panel.fill_between(times, low, high, color=colour, alpha=0.35, linewidth=0, label="50%")
    panel.plot(times, median, **style.MODEL, label="median")
    paths = from_last_row(outlook.draws[:, :SHOWN_PATHS, state].T.numpy())
    panel.plot(times, paths.T, color=style.COLOURS[0], linewidth=0.5)[0].set_label("some paths")
    panel.margins(x=0)
    scene.state_axis(panel.yaxis, state)
