"""Figures of the analyses: escape, stationary density and P-bifurcation."""

from collections.abc import Iterator

import numpy as np
from matplotlib.figure import Figure

from sdeid.analysis.survey import Findings, Inputs
from sdeid.report import style

NAMES = ("true", "learnt")


def figures(findings: Findings, states: tuple[str, ...]) -> Iterator[tuple[str, Figure]]:
    if findings.escapes:
        yield "escape", _escape(findings, states[0])
    if findings.densities:
        yield "stationary", _stationary(findings, states)
    if findings.scans:
        yield "bifurcation", _bifurcation(findings, states)


def _setting(u: Inputs) -> str:
    return "".join(f", {name} = {value:.3g}" for name, value in u.items())


def _escape(findings: Findings, state: str) -> Figure:
    """Curves at the two ends of the input's range, with maps over all of it if there is one."""
    escapes = findings.escapes
    figure, axes = style.panels(
        2, 4 if len(escapes) > 1 else 1, widen=0.9 if len(escapes) > 1 else 1.6
    )
    x = escapes[0][1][0].x
    for row, (key, title) in zip(
        axes, [(1, "P(lower end first)"), (2, "mean exit time")], strict=True
    ):
        for _, pair in escapes[:: max(1, len(escapes) - 1)]:
            for one, look in zip(pair, style.looks(NAMES), strict=True):
                row[0].plot(x, one[key], **look)
        for _, one in findings.simulated_escapes:
            row[0].plot(
                one.x, one[key], "o", color=style.COLOURS[1], ms=4, label="learnt, Monte Carlo"
            )
        ends = " and ".join(_setting(u)[2:] for u, _ in escapes[:: max(1, len(escapes) - 1)])
        row[0].set(xlabel=state, ylabel=title, title=ends)
        if len(escapes) == 1:
            continue
        (name,) = escapes[0][0]
        true, learnt = (np.array([pair[k][key][::10] for _, pair in escapes]) for k in (0, 1))
        maps = {"true": true, "learnt": learnt, "|error|": np.abs(learnt - true)}
        for panel, (label, values) in zip(row[1:], maps.items(), strict=True):
            look = {"cmap": "magma"} if label == "|error|" else {"vmin": 0, "vmax": true.max()}
            shading = panel.pcolormesh(x[::10], [u[name] for u, _ in escapes], values, **look)
            figure.colorbar(shading, ax=panel)
            panel.set(title=label, xlabel=state, ylabel=name)
    style.legend(figure)
    return figure


def _stationary(findings: Findings, states: tuple[str, ...]) -> Figure:
    count = len(findings.densities)
    if len(states) == 1:
        figure, axes = style.panels(1, count, widen=1.3)
        for panel, (u, pair) in zip(axes[0], findings.densities, strict=True):
            for density, look in zip(pair, style.looks(NAMES), strict=True):
                edges = density.edges[0]
                panel.plot((edges[1:] + edges[:-1]) / 2, density.values, **look)
            panel.set(title=_setting(u)[2:], xlabel=states[0], ylabel="density")
        style.legend(figure)
        return figure
    figure, axes = style.panels(count, 3)
    for row, (u, (true, learnt)) in zip(axes, findings.densities, strict=True):
        maps = {
            "true": true.values,
            "learnt": learnt.values,
            "|error|": abs(learnt.values - true.values),
        }
        for panel, (label, values) in zip(row, maps.items(), strict=True):
            look = (
                {"cmap": "magma"} if label == "|error|" else {"vmin": 0, "vmax": true.values.max()}
            )
            figure.colorbar(panel.pcolormesh(*true.edges, values.T, **look), ax=panel)
            panel.set(title=label + _setting(u), xlabel=states[0], ylabel=states[1])
    return figure


def _bifurcation(findings: Findings, states: tuple[str, ...]) -> Figure:
    figure, axes = style.panels(1, 1, widen=1.7)
    for done, look in zip(findings.scans, style.looks(NAMES), strict=True):
        height = done.tops[:, 0] if len(states) == 1 else np.linalg.norm(done.tops, axis=1)
        axes[0, 0].plot(done.values, height, marker=".", **look)
        for value in done.changes:
            axes[0, 0].axvline(value, **look | {"label": None})
    quantity = states[0] if len(states) == 1 else f"|({states[0]}, {states[1]})|"
    axes[0, 0].set(
        xlabel=next(iter(findings.densities[0][0])), ylabel=f"{quantity} at the highest peak"
    )
    style.legend(figure)
    return figure
