"""The drift of a model of two states: its direction, its nullclines and its equilibria."""

from typing import Any

import numpy as np
import torch
from matplotlib.axes import Axes

from sdeid.analysis.domain import first_box
from sdeid.analysis.equilibria import equilibria
from sdeid.analysis.held import Array, Held
from sdeid.figures import style
from sdeid.figures.scene import Scene
from sdeid.sde.boxes import volume_points
from sdeid.sde.dynamics import Dynamics

SIDE, ARROW_EVERY = 75, 5
DOTS = 1500
EQUILIBRIUM: dict[str, Any] = {
    "markeredgecolor": "black",
    "markersize": 8,
    "zorder": 4,
    "linestyle": "",
}


def spanned(scene: Scene, sde: Held) -> Array:
    """The box of the states that a figure shows: the data's or the domain, with one whole turn of
    an angle, and up to the walls."""
    box = first_box(sde)
    for j, name in enumerate(sde.structure.states if scene.evidence else ()):
        if name not in sde.structure.angles:
            box[:, j] = [float(end) for end in scene.visited[j].aminmax()]
    return box


def has_drift(sde: Dynamics) -> bool:
    return bool(sde.ito_drift(volume_points(sde.box, 16)).any())


def draw_stable(panel: Axes, x: Array, y: Array) -> None:
    if len(x):
        panel.plot(x, y, "o", color=style.COLOURS[0], label="stable state", **EQUILIBRIUM)


def draw_flow(panel: Axes, scene: Scene, sde: Held) -> None:
    box = spanned(scene, sde)
    x = np.array(np.meshgrid(*(scene.spaced(j, box[0, j], box[1, j], SIDE) for j in (0, 1))))
    f = sde.ito_drift(torch.from_numpy(x)).numpy()
    if scene.evidence:
        dots = scene.visited[:2, :: 1 + scene.visited.shape[1] // DOTS]
        panel.plot(*dots, ".", color="0.78", markersize=2, zorder=0, label="data")
    # Each arrow is one cell of the grid long, so it shows the direction alone.
    cells = np.array([np.gradient(x[0], axis=1), np.gradient(x[1], axis=0)])
    arrows = 0.7 * ARROW_EVERY * f / (np.hypot(*(f / cells)) + 1e-300)
    some: Any = (..., *[slice(ARROW_EVERY // 2, None, ARROW_EVERY)] * 2)
    look: dict[str, Any] = {"angles": "xy", "scale_units": "xy", "scale": 1, "width": 0.003}
    panel.quiver(*x[some], *arrows[some], color="0.3", headwidth=4, **look)
    for name, rate, colour in zip(sde.structure.states, f, style.COLOURS[1:], strict=False):
        if np.nanmin(rate) < 0 < np.nanmax(rate):
            panel.contour(*x, rate, [0], colors=colour, linewidths=1.4)
            panel.plot([], [], color=colour, label=f"f[{name}] = 0")
    found = equilibria(sde, box=box)
    draw_stable(panel, *np.reshape([e.state for e in found if e.stability == "stable"], (-1, 2)).T)
    for kind, marker in ("saddle", "X"), ("unstable", "o"), ("neutral", "D"):
        if states := [e.state for e in found if e.stability == kind]:
            label = kind if kind == "saddle" else f"{kind} state"
            panel.plot(
                *np.transpose(states), marker=marker, color="white", label=label, **EQUILIBRIUM
            )
    panel.set(xlim=box[:, 0], ylim=box[:, 1])
    scene.state_axis(panel.xaxis, 0)
    scene.state_axis(panel.yaxis, 1)
