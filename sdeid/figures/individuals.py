"""Each track's own constants."""

import numpy as np
from matplotlib.figure import Figure

from sdeid.figures import style
from sdeid.figures.scene import Scene

MOST_TRACKS = 150  # of each group; more are thinned evenly in rank


def individuals_figure(scene: Scene) -> Figure | None:
    """The tracks in the order of their values, group by group, over each group's median."""
    if not (spread := scene.evidence and scene.evidence.forecaster.estimate.spread):
        return None
    groups = spread.individuals.covariates.groups
    labels = np.array(spread.track_groups if groups else [""] * len(spread.tracks))
    figure, axes = style.panels(len(spread.names), 1, widen=2.6)
    for k, (panel,) in enumerate(axes):
        middles, start = [], 0.0
        for group, medians in zip(groups or ("",), spread.group_values.numpy(), strict=True):
            own = spread.track_values.numpy()[labels == group, k]
            value, low, high = own[own[:, 0].argsort()][:: 1 + len(own) // MOST_TRACKS].T
            places, (median, *ends) = start + np.arange(len(value)), medians[k]
            panel.errorbar(places, value, [value - low, high - value], label="track", **style.DATA)
            span = [places[0] - 0.5, places[-1] + 0.5]
            panel.plot(span, [median] * 2, label="median", **style.MODEL)
            panel.fill_between(span, *ends, color=style.MODEL["color"], alpha=0.25, linewidth=0)
            middles.append(places.mean())
            start += 1.1 * len(value) + 1
        names = [style.wrapped(group, 3 * style.LINE // len(groups) + 1) for group in groups]
        panel.set_xticks(middles[: len(names)], names)
        panel.set(xlabel="tracks, in the order of their values", ylabel=spread.names[k])
    style.legend(figure)
    return figure
