"""The checks behind the verdict."""

from typing import Any

import numpy as np
import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from sdeid.analysis.residuals import Lag
from sdeid.chance import Z95
from sdeid.figures import layout, style
from sdeid.figures.scene import Scene


def residuals_figure(scene: Scene) -> Figure | None:
    if not (checks := scene.evidence and scene.evidence.checks(scene.seed)):
        return None
    figure, ((memory, tails), (lags, periods)) = layout.panels(2, 2, widen=1.3, heighten=0.85)
    recorded, count = checks.whitened.shape
    normal = torch.linspace(-1, 1, 81).double() * -torch.special.ndtri(torch.tensor(1 / count))
    shares = torch.special.ndtr(normal)
    for j, look in enumerate(
        style.looks(f"residuals of {scene.label(j)}" for j in range(recorded))
    ):
        sizes = checks.autocorrelation[j]
        memory.plot(range(1, len(sizes) + 1), sizes, marker=".", **look)
        tails.plot(normal, np.nanquantile(checks.whitened[j].numpy(), shares.numpy()), **look)
    reach = Z95 / count**0.5
    memory.axhspan(-reach, reach, label="95% of white noise", **style.SHADE)
    memory.set(title="Is there memory?", xlabel="lag (rows)", ylabel="autocorrelation")
    memory.set_ylim(np.array([-1.2, 1.2]) * np.abs(memory.get_ylim()).max())
    tails.plot(normal, normal, **style.GUIDE)
    tails.set(title="Are there jumps?", xlabel="normal quantile", ylabel="residuals' quantile")

    _draw_refits(lags, checks.lags)
    times, levels, errors = checks.periods
    periods.errorbar(times * scene.clock_axis(periods), levels, Z95 * errors, **style.DATA)
    periods.axhline(1, **style.GUIDE)
    periods.set(title="Does the noise change?", ylabel="mean square residual")
    style.legend(figure)
    return figure


def _draw_refits(panel: Axes, lags: list[Lag]) -> None:
    places = np.arange(len(lags))
    for k, (name, marker, face) in enumerate([("drift", "o", "black"), ("G", "s", "white")]):
        ratios = np.array([float(lag.ratios[k]) for lag in lags])
        errors = np.array([float(lag.errors[k]) for lag in lags])
        if np.isfinite(ratios).any():  # a drift of zero has no ratio
            look: dict[str, Any] = style.DATA | {
                "fmt": marker,
                "markersize": 5,
                "markerfacecolor": face,
            }
            label = f"refitted {name}"
            panel.errorbar(places + (k - 0.5) / 8, ratios, Z95 * errors, label=label, **look)
    panel.axhline(1, **style.GUIDE)
    panel.set_xticks(places, [f"1 in {lag.stride}" if lag.stride > 1 else "all" for lag in lags])
    panel.set(
        title="Does the step matter?",
        xlabel="rows used" + {0: " (cannot refit)", 1: " (cannot thin)"}.get(len(lags), ""),
        ylabel="refit / model",
        xlim=(-0.5, max(1, len(lags)) - 0.5),
    )
