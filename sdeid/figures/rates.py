"""A model's drift and noise, over estimates from bins of the data."""

from typing import Any

import numpy as np
import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from torch import Tensor

from sdeid.analysis.profiles import Profile, band_offsets, binned, cut
from sdeid.chance import Z95
from sdeid.figures import layout, style
from sdeid.figures.scene import Scene

CELLS = 30  # across the data's range, each grey if it is empty
TAIL = 0.005  # of the rows at each end, where the curve may leave the panel
POINTS = 121


def rates_figure(scene: Scene) -> Figure:
    """Each state's drift along the variables, or along itself if there are many; then its G."""
    sde, structure, count = scene.sde, scene.sde.structure, len(scene.variables)
    free, few, noisy = structure.unknown, count <= 3, structure.noises > 0
    shown = free[: style.MAX_STATES]
    variables = [j for j in (range(count) if few else shown) if sde.box[1, j] > sde.box[0, j]]
    bins, averaged = {}, bool(scene.evidence) and count > 1
    if scene.evidence:
        bins = binned(scene.evidence.diagnostics, scene.visited, variables)
    curves = bins if averaged else {j: _cuts(scene, j) for j in variables}
    offsets = iter(band_offsets(sde, [curve for own in curves.values() for curve in own]))
    drawn = {j: [(c, c.rates(sde), next(offsets)) for c in own] for j, own in curves.items()}

    columns = (len(variables) if few else 1) + noisy
    widen = {1: 1.7, 2: 1.3}.get(columns, 0.87 if columns == 3 else 0.75)
    figure, axes = layout.panels(len(shown), columns, widen, 1 if len(shown) == 1 else 0.8)
    mean, size = "mean " if averaged else "", "median G" if sde.volatility else "noise G"
    for k, (row, state) in enumerate(zip(axes, shown, strict=True)):
        entries = [(k, j, "drift f") for j in (variables if few else [state])]
        entries += [(len(free) + k, state, size)] if noisy else []
        for panel, (rate, j, quantity) in zip(row, entries, strict=True):
            # Over many decades only the rates relative to the state can be read.
            power = (1 if rate < len(free) else 2) if j == state and scene.logarithmic[j] else 0
            ends = [
                _draw_curve(
                    panel, scene, j, c, v[rate] / c.along**power, o[:, rate] / c.along**power
                )
                for c, v, o in drawn[j]
            ]
            ends += [_draw_bins(panel, scene, profile, rate, power) for profile in bins.get(j, ())]
            _frame(panel, scene, j, torch.cat(ends).nan_to_num(0, 0, 0), rate >= len(free))
            name = structure.states[state]
            over = ("", f", over {name}", f", over {name}²")[power]
            panel.set_ylabel(f"{mean}{quantity} of {name}{over}")
        # On a scale of its own, a mean that is all but zero would look wild.
        if not any(scene.logarithmic):
            style.same_limits(row[: columns - noisy], "y")
        for panel in row[: columns - noisy]:
            panel.axhline(0, **style.GUIDE)
    notes = [f"The first {len(shown)} of {len(free)} states."] if len(shown) < len(free) else []
    if count > 1 and not averaged:
        notes.append("Each cut passes through the middle of the other variables' ranges.")
    if notes:
        figure.supxlabel(" ".join(notes))
    style.legend(figure)
    return figure


def _cuts(scene: Scene, j: int) -> list[Profile]:
    """One for each regime, over the range of the data or of the domain."""
    sde, structure = scene.sde, scene.sde.structure
    low, high = scene.visited[j].aminmax() if scene.evidence else sde.box[:, j]
    if j == len(sde.box.T) - 1 and structure.forcing and not structure.trend:
        high = low + structure.forcing[0]
    along = torch.from_numpy(scene.spaced(j, float(low), float(high), POINTS))
    return [cut(k, sde.box.mean(0), j, along) for k in range(sde.latent.regimes)]


def _draw_curve(
    panel: Axes, scene: Scene, j: int, profile: Profile, values: Tensor, offsets: Tensor
) -> Tensor:
    """Return the values that the panel must show."""
    colour, along = style.regime_colour(profile.regime), profile.along
    look: dict[str, Any] = style.MODEL | {"color": colour}
    panel.plot(along, values, label=scene.regime_name(profile.regime), **look)
    if offsets.any():
        look = style.BAND | {"color": colour, "label": None if profile.regime else "95% band"}
        panel.fill_between(along, *(values + offsets), **look)
    if not scene.evidence:
        return torch.cat([values, (values + offsets).median(1).values])
    low, high = np.quantile(scene.sde.structure.folded(scene.visited)[j], [TAIL, 1 - TAIL])
    return torch.cat([values[None], values + offsets])[:, (along >= low) & (along <= high)].ravel()


def _draw_bins(panel: Axes, scene: Scene, profile: Profile, rate: int, power: int) -> Tensor:
    """Return the values that the panel must show."""
    assert profile.misses is not None
    assert profile.errors is not None
    observed = (profile.rates(scene.sde)[rate] + profile.misses[rate]) / profile.along**power
    reach, look = Z95 * profile.errors[rate] / profile.along**power, style.DATA
    if scene.sde.latent.regimes > 1:
        look = look | {"color": style.regime_colour(profile.regime)}
    label = None if profile.regime else "data, binned"
    panel.errorbar(profile.along, observed, reach, label=label, **look)
    return torch.cat([observed - reach, observed + reach])


def _frame(panel: Axes, scene: Scene, j: int, ends: Tensor, is_noise: bool) -> None:
    structure = scene.sde.structure
    scene.state_axis(panel.xaxis, j)
    if j == len(structure.variables) - 1 and structure.forcing and not structure.trend:
        panel.set_xlabel(scene.timed("time within a period" if scene.evidence else "time"))
    if scene.evidence:
        _shade_empty(panel, structure.folded(scene.visited)[j].numpy(), scene.logarithmic[j])
    bottom, top = min(0, float(ends.min())), max(0, float(ends.max()))
    if is_noise and scene.logarithmic[j] and top > 100 * (least := float(ends.abs().min())) > 0:
        style.log_axis(panel.yaxis)
        panel.set_ylim(least / 2, 2 * top)
        return
    margin = (top - bottom) / 6 or 1
    panel.set_ylim(0 if is_noise else bottom - margin, top + margin)


def _shade_empty(panel: Axes, visited: np.ndarray, logarithmic: bool) -> None:
    visited = np.log(visited) if logarithmic else visited
    cells = int(np.clip(len(visited) // 8, 4, CELLS))
    edges = style.padded_edges(visited.min(), visited.max(), cells, 1)
    edges = np.exp(edges) if logarithmic else edges
    empty = np.pad(np.histogram(visited, cells)[0] == 0, (1, 2), constant_values=True)
    across = panel.get_xaxis_transform()
    panel.fill_between(
        edges, 0, empty, step="post", label="no data", transform=across, **style.SHADE
    )
    panel.set_xlim(edges[0], edges[-1])
