"""Figures that compare the jobs of a sweep."""

import math

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from sdeid.figures import style
from sdeid.report.summary import Summary

MAX_COLUMNS = 4
ROUND_METRICS = ("rmse", "rrmse", "m_h", "held_out_error", "held_out_covariance_error")


def metrics_figure(summary: Summary) -> Figure:
    """A dot for each seed, and a bar at their mean."""
    metrics = [name for name in summary.metrics if not name.startswith("n_")]
    groups = [(row, jobs) for row, jobs in summary.groups() if (jobs["status"] == "finished").any()]
    labels = [style.wrapped(summary.label(row, summary.keys), 40, 2) for row, _ in groups]
    lines = [line for label in labels for line in label.splitlines()]
    rows = math.ceil(len(metrics) / MAX_COLUMNS)
    columns = math.ceil(len(metrics) / rows)
    height = 0.8 + len(groups) * (0.3 if len(lines) == len(labels) else 0.4)
    size = (0.5 + 0.08 * max(map(len, lines)) + 2.3 * columns, rows * height)
    figure = Figure(figsize=size, layout="constrained")
    for k, name in enumerate(metrics):
        panel = figure.add_subplot(rows, columns, k + 1, xlabel=name, xmargin=0.1)
        for place, (_, jobs) in enumerate(groups):
            values = jobs.loc[jobs["status"] == "finished", name].dropna()
            panel.plot(values, [place] * len(values), "o", color=style.COLOURS[1], alpha=0.5, ms=6)
            panel.plot(values.mean(), place, "|", color="black", ms=14)
        low, high = panel.dataLim.intervalx
        if 0 < 30 * low < high:
            style.log_axis(panel.xaxis)
        else:
            if 0 <= low <= high and high > 0:
                panel.set_xlim(0, 1.1 * high)
            panel.locator_params(axis="x", nbins=3)
            panel.xaxis.set_major_formatter("{x:g}")
        panel.grid(axis="y", color="0.9")
        panel.set_yticks(range(len(groups)), [""] * len(labels) if k % columns else labels)
        panel.set_ylim(len(groups) - 0.5, -0.5)
    return figure


def rounds_figure(summary: Summary, rounds: dict[str, pd.DataFrame]) -> Figure:
    """Errors against the number of starts, one row of panels a system.

    `rounds` holds each job's table by its folder. A job of one round is a level to compare with.
    """
    systems = list(summary.frame["system"].unique())
    metrics = [name for name in ROUND_METRICS if name in summary.frame][:3] or ["residual"]
    keys = [key for key in summary.keys if key != "system"] or ["learner"]
    labels = dict.fromkeys(summary.label(row, keys) for row, _ in summary.groups())
    looks = dict(zip(labels, style.looks(labels), strict=True))
    figure, axes = style.panels(len(systems), len(metrics), widen=1.1)
    for row, jobs in summary.groups():
        done, look = jobs[jobs["status"] == "finished"], looks[summary.label(row, keys)]
        tables = [rounds[name] for name in done["folder"] if name in rounds]
        for panel, name in zip(axes[systems.index(row["system"])], metrics, strict=True):
            panel.set(title=row["system"], xlabel="starts", ylabel=name)
            if tables and name in tables[0]:
                ends = np.array([table["n_starts"].iloc[[0, -1]] for table in tables])
                counts = np.geomspace(ends[:, 0].max(), ends[:, 1].min(), 40)
                curves = np.array([np.interp(counts, t["n_starts"], t[name]) for t in tables])
                mean, deviation = curves.mean(0), curves.std(0)
                panel.plot(counts, mean, **look)
                low = np.maximum(mean - deviation, curves.min(0))
                panel.fill_between(
                    counts, low, mean + deviation, color=look["color"], alpha=0.12, lw=0
                )
            elif name in done and done[name].notna().any():
                panel.axhline(done[name].mean(), **look)
    for panel in axes.flat:
        panel.xaxis.get_major_locator().set_params(integer=True)
        style.log_axis(panel.yaxis)
    style.legend(figure)
    return figure
