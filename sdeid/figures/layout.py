"""A grid of panels whose margins follow from counting characters.

Matplotlib's constrained layout measures every label twice, which takes as long as the drawing.
"""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.figure import Figure
from matplotlib.layout_engine import LayoutEngine
from matplotlib.text import Text
from matplotlib.ticker import AutoLocator
from matplotlib.transforms import ScaledTranslation

from sdeid.figures import style

# In inches, for the font in `style`.
DIGIT, LINE, TICK, GAP = 0.08, 0.165, 0.16, 0.08
MOST_TICKS = 6


def panels(
    rows: int, columns: int, widen: float = 1, heighten: float = 1
) -> tuple[Figure, np.ndarray]:
    """As `style.panels`, for figures that have no colour bar."""
    return style.panels(rows, columns, widen, heighten, Margins())


class Margins(LayoutEngine):
    _adjust_compatible, _colorbar_gridspec = False, False

    def execute(self, fig: Figure) -> None:
        places = np.array([_place(axes) for axes in fig.axes])
        needs = np.array([_margins(axes) for axes in fig.axes])
        width, height = fig.get_size_inches()
        head = sum(legend.get_window_extent().height / fig.dpi + GAP for legend in fig.legends)
        foot = sum(_height(text) + GAP for text in fig.texts)
        xs = _spans(places[:, 1], needs[:, :2], GAP, width - GAP) / width
        ys = 1 - _spans(places[:, 0], needs[:, 2:], head + GAP, height - foot - GAP) / height
        for axes, (left, right), (top, bottom) in zip(fig.axes, xs, ys, strict=True):
            axes.set_position((left, bottom, right - left, top - bottom))

    def set(self, **keys: Any) -> None:
        """It has no settings."""


def _place(axes: Axes) -> tuple[int, int]:
    spec = axes.get_subplotspec()
    assert spec
    return spec.rowspan.start, spec.colspan.start


def _spans(places: np.ndarray, needs: np.ndarray, start: float, end: float) -> np.ndarray:
    """Each panel's two edges along one direction. A row or column gets its widest margins."""
    margins = np.zeros((places.max() + 1, 2))
    np.maximum.at(margins, places, needs)
    size = (end - start - margins.sum()) / len(margins)
    far = start + (margins.sum(1) + size).cumsum() - margins[:, 1]
    return np.stack([far - size, far], axis=1)[places]


def _margins(axes: Axes) -> tuple[float, float, float, float]:
    """Left, right, above and below. It also places the axes' labels."""
    room = axes.figure.bbox.width / axes.figure.dpi / axes.get_gridspec().ncols - 1  # type: ignore[union-attr]
    across, factor = _tick_width(axes.xaxis, MOST_TICKS)
    across, factor = _tick_width(axes.xaxis, min(MOST_TICKS, int(room / (across + 2 * GAP))))
    beside, raised = _tick_width(axes.yaxis, MOST_TICKS - 1)
    left, below = TICK + beside, TICK + LINE * (1 + factor)
    inches = axes.figure.dpi_scale_trans
    axes.xaxis.set_label_coords(0.5, 0, axes.transAxes + ScaledTranslation(0, -below, inches))  # type: ignore[arg-type]
    axes.yaxis.set_label_coords(0, 0.5, axes.transAxes + ScaledTranslation(-left, 0, inches))  # type: ignore[arg-type]
    above = _height(axes.title) + LINE * raised + GAP
    left, below = left + _height(axes.yaxis.label), below + _height(axes.xaxis.label)
    return left + GAP, across / 2 + GAP, above, below + GAP


def _tick_width(axis: Axis, most: int) -> tuple[float, bool]:
    """That of the longest label, and whether the labels share a factor or an offset."""
    locator, formatter = axis.get_major_locator(), axis.get_major_formatter()
    if isinstance(locator, AutoLocator):
        locator.set_params(nbins=max(2, most), steps=[1, 2, 5, 10])
    labels = formatter.format_ticks(list(locator()))
    widths = (len(label) + 0.4 * sum(map(label.count, "+−")) for label in labels)
    return DIGIT * max(widths, default=0), bool(formatter.get_offset())


def _height(text: Text) -> float:
    return LINE * len(text.get_text().splitlines())
