"""Figures of the analyses: escape, stationary density and P-bifurcation."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from sdeid.analysis.survey import Findings, Inputs
from sdeid.figures import style

NAMES = ("true", "learnt")


def figures(findings: Findings, states: tuple[str, ...]) -> Iterator[tuple[str, Figure]]:
    for name, found, draw in (
        ("escape", findings.escapes, _escape),
        ("stationary", findings.densities, _stationary),
        ("bifurcation", findings.scans, _bifurcation),
    ):
        if found:
            figure = draw(findings, states)
            if findings.frozen_at is not None:
                figure.supxlabel(f"Frozen at t = {findings.frozen_at:.10g}")
            yield name, figure


def _setting(u: Inputs) -> str:
    return ", ".join(f"{name} = {value:.3g}" for name, value in u.items())


def _maps(
    row: Iterable[Any], axes: dict[str, Any], fields: list[np.ndarray], quantity: str
) -> None:
    """Three panels: the two fields on one scale, and their difference."""
    (true, learnt), (x, y) = fields, axes
    maps = {"true": true, "learnt": learnt, "|error|": np.abs(learnt - true)}
    for panel, (title, values) in zip(row, maps.items(), strict=True):
        look = {"cmap": "magma"} if title == "|error|" else {"vmax": true.max()}
        shading = panel.pcolormesh(axes[x], axes[y], values, vmin=0, **look)
        panel.figure.colorbar(shading, ax=panel, label=quantity, format="%.4g")
        panel.set(title=title, xlabel=x, ylabel=y)


def _escape(findings: Findings, states: tuple[str, ...]) -> Figure:
    """Curves at the two ends of the input's range, with maps over all of it if there is one."""
    state, escapes, mapped = states[0], findings.escapes, len(findings.escapes) > 1
    figure, axes = style.panels(2, 4, widen=0.9) if mapped else style.panels(2, 1, widen=1.6)
    x, ends = escapes[0][1][0].x, escapes[:: max(1, len(escapes) - 1)]
    looks = style.looks(", ".join(filter(None, ["learnt", _setting(u)])) for u, _ in ends)
    quantities = {1: "P(lower end first)", 2: "mean exit time"}
    for (curves, *maps), (key, quantity) in zip(axes, quantities.items(), strict=True):
        for (_, (true, learnt)), look in zip(ends, looks, strict=True):
            curves.plot(x, true[key], label="true", **style.TRUE)
            curves.plot(x, learnt[key], **look)
        for _, one in findings.simulated_escapes:
            curves.plot(
                one.x, one[key], "o", color=style.COLOURS[2], ms=4, label="learnt, Monte Carlo"
            )
        curves.set(xlabel=state, ylabel=quantity)
        if mapped:
            (name,) = escapes[0][0]
            fields = [np.array([pair[k][key][::10] for _, pair in escapes]) for k in (0, 1)]
            _maps(maps, {state: x[::10], name: [u[name] for u, _ in escapes]}, fields, quantity)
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
            panel.set(title=_setting(u), xlabel=states[0], ylabel="density")
        style.legend(figure)
        return figure
    figure, axes = style.panels(count, 3, widen=1.05)
    for row, (u, pair) in zip(axes, findings.densities, strict=True):
        plane = dict(zip(states, pair[0].edges, strict=False))
        quantity = f"density at {_setting(u)}" if u else "density"
        _maps(row, plane, [density.values.T for density in pair], quantity)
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
