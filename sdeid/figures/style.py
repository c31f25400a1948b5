"""The look that all figures share."""

import contextlib
import io
import itertools
import math
import textwrap
import warnings
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import matplotlib
import numpy as np
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from matplotlib.font_manager import fontManager

# Okabe and Ito's colours, which colour-blind readers can tell apart; the dashes differ too.
COLOURS = ("#D55E00", "#0072B2", "#009E73", "#CC79A7", "#E69F00", "#56B4E9")
DASHES = ("--", "-.", ":", (0, (5, 1)), (0, (3, 1, 1, 1, 1, 1)))
TRUE: dict[str, Any] = {"color": "black", "linewidth": 1.0}
MODEL: dict[str, Any] = {"color": COLOURS[1], "linewidth": 1.4}
DATA: dict[str, Any] = {"color": "black", "fmt": "o", "markersize": 2.5, "elinewidth": 0.7}
GUIDE: dict[str, Any] = {"color": "0.6", "linewidth": 0.7, "zorder": 1}
SHADE: dict[str, Any] = {"color": "0.9", "linewidth": 0, "zorder": 0}
BAND: dict[str, Any] = {"alpha": 0.25, "linewidth": 0}
WALL: dict[str, Any] = {"color": "0.45", "linewidth": 2.5, "zorder": 1}
PANEL = (3.5, 2.8)  # inches
MAX_STATES = 4  # shown side by side
LINE = 28  # the characters that fit under a panel
# For names in scripts that matplotlib's own font lacks.
SPARE_FONTS = {"Noto Sans CJK JP", "Microsoft YaHei", "Arial Unicode MS"}

SETTINGS: Any = {
    "text.parse_math": False,  # users' names stay text
    "font.family": ["DejaVu Sans", *sorted(SPARE_FONTS & {f.name for f in fontManager.ttflist})],
    "font.size": 9,
    "figure.dpi": 100,
    "figure.labelsize": 10,
    "figure.constrained_layout.w_pad": 0.07,
    "axes.titley": 1.0,  # or each draw measures the axes again to place the title
    "axes.titlesize": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.formatter.limits": (-4, 5),
    "legend.frameon": False,
    "image.cmap": "viridis",
    "pdf.fonttype": 42,  # journals refuse Type 3 fonts
    "svg.hashsalt": "sdeid",  # so that the same figure gives the same file
}


@contextlib.contextmanager
def styled() -> Iterator[None]:
    with matplotlib.rc_context(SETTINGS), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # the page still has the name
        yield


def looks(names: Iterable[str]) -> list[dict[str, Any]]:
    """A labelled line style for each name. The truth is always thin and black."""
    others = (
        {"color": colour, "linestyle": dashes, "linewidth": 1.3}
        for colour, dashes in zip(itertools.cycle(COLOURS), itertools.cycle(DASHES))
    )
    return [{**(TRUE if name == "true" else next(others)), "label": name} for name in names]


def regime_colour(k: int) -> str:
    """The first is a lone model's."""
    return (COLOURS[1], COLOURS[4], *COLOURS[2:4], COLOURS[5])[k % 5]


def panels(
    rows: int, columns: int, widen: float = 1, heighten: float = 1, layout: Any = "constrained"
) -> tuple[Figure, np.ndarray]:
    size = (PANEL[0] * columns * widen, PANEL[1] * rows * heighten + 0.3)
    figure = Figure(figsize=size, layout=layout)
    return figure, figure.subplots(rows, columns, squeeze=False)


def same_limits(axes: Sequence[Any] | np.ndarray, name: str) -> None:
    """Give the panels one range of x or of y, which holds all of theirs."""
    limits = np.array([getattr(panel, f"get_{name}lim")() for panel in axes])
    for panel in axes:
        getattr(panel, f"set_{name}lim")(limits.min(), limits.max())


def padded_edges(low: float, high: float, bins: int, extra: int) -> np.ndarray:
    """Bins from low to high, and some more on each side. None is half outside the range."""
    return low + (high - low or 1) * np.arange(-extra, bins + extra + 1) / bins


def wrapped(text: str, width: int, most: int = 3) -> str:
    """On a few lines. A longer text loses its middle, since units and numbers come last."""
    lines = [line for part in text.splitlines() for line in textwrap.wrap(part, width)]
    if len(lines) > most:
        lines[most - 1 :] = ["…" + text.replace("\n", " ")[1 - width :]]
    return "\n".join(lines)


def log_axis(axis: Any) -> None:
    """A logarithmic scale with plain labels, since mathematical text is switched off."""
    low, high = axis.get_data_interval()
    if high <= 5 * max(low, 0):  # so narrow a range might have no label at all
        return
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
    if not entries:
        return
    labels = [wrapped(label, 2 * LINE, 2) for label in entries]
    widths = sorted((0.65 + 0.075 * min(len(label), 2 * LINE) for label in labels), reverse=True)
    columns = max(1, int((np.cumsum(widths) < figure.get_figwidth()).sum()))
    lines = math.ceil(len(labels) / columns) * (1 + any("\n" in label for label in labels))
    figure.set_figheight(figure.get_figheight() + 0.18 * (lines - 1))  # not at the panels' cost
    figure.legend(entries.values(), labels, loc="outside upper center", ncols=columns)


def vector(figure: Figure, kind: str) -> bytes:
    """As PDF or SVG, after `png` has wrapped its labels."""
    buffer = io.BytesIO()
    figure.savefig(
        buffer, format=kind, metadata={"Date" if kind == "svg" else "CreationDate": None}
    )
    return buffer.getvalue()


def png(figure: Figure) -> bytes:
    added = 0  # lines under the panels, which are not to come at their cost
    for axes in figure.axes:
        rows = getattr(axes.get_gridspec(), "nrows", 1)
        beside = int(np.clip(figure.get_figheight() / rows / 0.1, 16, 24))  # characters
        texts = (axes.xaxis.label, LINE), (axes.yaxis.label, beside), (axes.title, LINE)
        before = axes.get_xlabel().count("\n")
        for text, width in texts:
            text.set_text(wrapped(text.get_text(), width))
        added = max(added, rows * (axes.get_xlabel().count("\n") - before))
        if axes.get_title():
            formatter = axes.yaxis.get_major_formatter()
            formatter.set_locs(list(axes.yaxis.get_majorticklocs()))
            if formatter.get_offset():  # a factor such as 1e−7 stands on the title's line
                axes.title.set_y(1.07)
    figure.set_figheight(figure.get_figheight() + 0.25 * added)
    buffer = io.BytesIO()
    # savefig would draw it twice.
    FigureCanvasAgg(figure).print_png(buffer, pil_kwargs={"compress_level": 3})
    return buffer.getvalue()
