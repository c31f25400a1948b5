"""The look that all figures share."""

import io
import itertools
from collections.abc import Iterable
from typing import Any

import matplotlib
import numpy as np
from matplotlib.figure import Figure

# Okabe and Ito's colours, which colour-blind readers can tell apart; the dashes differ too.
COLOURS = ("#D55E00", "#0072B2", "#009E73", "#CC79A7", "#E69F00", "#56B4E9")
DASHES = ("--", "-.", ":", (0, (5, 1)), (0, (3, 1, 1, 1, 1, 1)))
TRUE: dict[str, Any] = {"color": "black", "linewidth": 1.0}
PANEL = (3.5, 2.8)  # inches

SETTINGS: Any = {
    "text.parse_math": False,  # users' names stay text
    "font.size": 9,
    "axes.titlesize": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.formatter.limits": (-3, 4),
    "legend.frameon": False,
    "image.cmap": "viridis",
}


def styled() -> Any:
    return matplotlib.rc_context(SETTINGS)


def looks(names: Iterable[str]) -> list[dict[str, Any]]:
    """A labelled line style for each name. The truth is always thin and black."""
    others = (
        {"color": colour, "linestyle": dashes, "linewidth": 1.3}
        for colour, dashes in zip(itertools.cycle(COLOURS), itertools.cycle(DASHES))
    )
    return [{**(TRUE if name == "true" else next(others)), "label": name} for name in names]


def panels(rows: int, columns: int, widen: float = 1) -> tuple[Figure, np.ndarray]:
    size = (PANEL[0] * columns * widen, PANEL[1] * rows + 0.3)
    figure = Figure(figsize=size, layout="constrained")
    return figure, figure.subplots(rows, columns, squeeze=False)


def log_axis(axis: Any) -> None:
    """A logarithmic scale with plain labels, since mathematical text is switched off."""
    axis.axes.set(**{f"{axis.axis_name}scale": "log"})
    axis.set_major_formatter("{x:g}")
    axis.get_major_locator().set_params(numticks=4 if axis.axis_name == "x" else 7)
    low, high = axis.get_view_interval()
    minor = matplotlib.ticker.FuncFormatter(
        lambda x, _: (
            f"{x:g}" if axis.axis_name == "y" and high < 100 * low and f"{x:e}"[0] in "25" else ""
        )
    )
    axis.set_minor_formatter(minor)


def legend(figure: Figure) -> None:
    """One legend above all the panels, where it hides nothing."""
    entries = {
        label: handle
        for axes in figure.axes
        for handle, label in zip(*axes.get_legend_handles_labels(), strict=True)
    }
    columns = max(1, int(figure.get_figwidth() / (0.7 + 0.075 * max(map(len, entries)))))
    figure.legend(entries.values(), entries, loc="outside upper center", ncols=columns)


def png(figure: Figure) -> bytes:
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=100, pil_kwargs={"compress_level": 3})
    return buffer.getvalue()
