"""Figures that compare the jobs of a sweep."""

from matplotlib.figure import Figure

from sdeid.report import style
from sdeid.report.summary import Summary


def metrics_figure(summary: Summary) -> Figure:
    """A dot for each seed, and a bar at their mean."""
    metrics = [name for name in summary.metrics if not name.startswith("n_")]
    groups = list(summary.groups())
    figure = Figure(figsize=(2 + 2.1 * len(metrics), 1.2 + 0.3 * len(groups)), layout="constrained")
    axes = figure.subplots(1, len(metrics), sharey=True, squeeze=False)[0]
    for panel, name in zip(axes, metrics, strict=True):
        for place, (_, jobs) in enumerate(groups):
            values = jobs.loc[jobs["status"] == "finished", name].dropna()
            panel.plot(values, [place] * len(values), "o", color=style.COLOURS[1], alpha=0.5, ms=4)
            panel.plot(values.mean(), place, "|", color="black", ms=14)
        panel.set(xlabel=name)
        low, high = panel.dataLim.intervalx
        if 0 < 30 * low < high:
            style.log_axis(panel.xaxis)
        else:
            panel.set_xlim(left=0)
            panel.locator_params(axis="x", nbins=3)
        panel.grid(axis="y", color="0.9")
    axes[0].set_yticks(range(len(groups)), [summary.label(row, summary.keys) for row, _ in groups])
    axes[0].set_ylim(len(groups) - 0.5, -0.5)
    return figure
