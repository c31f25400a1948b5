"""A model's drift and noise, over estimates from bins of the data."""

from typing import Any

import numpy as np
import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from sdeid.analysis.residuals import Profile, ResidualDiagnostics
from sdeid.chance import Z95
from sdeid.report import style

CELLS = 30  # across the data's range, each grey if it is empty
TAIL = 0.005  # of the rows at each end, where the curve may leave the panel


def rates_figure(diagnostics: ResidualDiagnostics, names: list[str]) -> Figure:
    """Each state's drift along the variables, or along itself if there are many; then its G."""
    model, free = diagnostics.model, diagnostics.model.structure.unknown
    few, noisy = len(names) <= 3, bool(model.noise_functions)
    if model.structure.forcing and not model.structure.trend:
        names = [*names[:-1], "time within a period"]
    shown = free[: style.MAX_STATES]
    profiles = {j: diagnostics.profile(j) for j in (range(len(names)) if few else shown)}
    columns = (len(names) if few else 1) + noisy
    figure, axes = style.panels(len(shown), columns, widen={1: 1.7, 2: 1.15}.get(columns, 0.9))
    mean = "mean " if len(names) > 1 else ""
    for k, (row, state) in enumerate(zip(axes, shown, strict=True)):
        entries = [(k, j, "drift f") for j in (profiles if few else [state])]
        entries += [(len(free) + k, state, "noise G")] if noisy else []
        for panel, (rate, j, quantity) in zip(row, entries, strict=True):
            _draw_profile(panel, diagnostics, profiles[j], rate, j)
            panel.set(
                xlabel=names[j], ylabel=f"{mean}{quantity} of {model.structure.states[state]}"
            )
        # On a scale of its own, a mean that is all but zero would look wild.
        drifts = row[: columns - noisy]
        limits = np.array([panel.get_ylim() for panel in drifts])
        for panel in drifts:
            panel.set_ylim(limits.min(), limits.max())
            panel.axhline(0, **style.GUIDE)
    if len(shown) < len(free):
        figure.supxlabel(f"The first {len(shown)} of {len(free)} states.")
    style.legend(figure)
    return figure


def _draw_profile(
    panel: Axes, diagnostics: ResidualDiagnostics, profile: Profile, rate: int, j: int
) -> None:
    model = diagnostics.model
    visited = model.structure.folded(diagnostics.visited)[j].numpy()
    edges = _shade_empty(panel, visited)
    if (name := model.structure.variables[j]) in model.structure.angles:
        edges = edges.clip(-model.structure.period(name) / 2, model.structure.period(name) / 2)
    along, values, band = profile.along, profile.model[rate], profile.band[rate]
    if model.box.shape[1] == 1 and model.posterior is not None:
        along = torch.linspace(edges[0], edges[-1], 150, dtype=along.dtype)
        values, band = model.kramers_moyal(along[None])[rate], model.deviations(along[None])[rate]
    panel.plot(along, values, label="model", **style.MODEL)
    if band.any():
        look: dict[str, Any] = style.MODEL | {"alpha": 0.25, "linewidth": 0, "label": "95% band"}
        panel.fill_between(along, values - Z95 * band, values + Z95 * band, **look)
    observed, reach = profile.observed[rate], Z95 * profile.errors[rate]
    panel.errorbar(profile.along, observed, reach, label="data, binned", **style.DATA)

    low, high = np.quantile(visited, [TAIL, 1 - TAIL])
    ends = torch.cat([values[(along >= low) & (along <= high)], observed - reach, observed + reach])
    ends = ends.nan_to_num(0, 0, 0)
    bottom, top = min(0, float(ends.min())), max(0, float(ends.max()))
    margin = (top - bottom) / 5 or 1
    panel.set(xlim=(edges[0], edges[-1]), ylim=(bottom - margin * (bottom < 0), top + margin))


def _shade_empty(panel: Axes, visited: np.ndarray) -> np.ndarray:
    """Return the edges of the cells."""
    low, high, cells = visited.min(), visited.max(), int(np.clip(len(visited) // 8, 4, CELLS))
    extra = 1 + cells // 20
    edges = style.padded_edges(low, high, cells, extra)
    empty = np.pad(np.histogram(visited, cells)[0] == 0, (extra, extra + 1), constant_values=True)
    across = panel.get_xaxis_transform()
    panel.fill_between(
        edges, 0, empty, step="post", label="no data", transform=across, **style.SHADE
    )
    return edges
