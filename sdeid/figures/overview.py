"""All the figures of one model, in the order in which they are shown."""

import base64
import html
from collections.abc import Iterator
from typing import Self

from matplotlib.figure import Figure

from sdeid.figures import style
from sdeid.figures.captions import CAPTIONS
from sdeid.figures.forecast import forecast_figure
from sdeid.figures.individuals import individuals_figure
from sdeid.figures.landscape import landscape_figure
from sdeid.figures.long_run import long_run_figure
from sdeid.figures.rates import rates_figure
from sdeid.figures.recording import recording_figure
from sdeid.figures.residuals import residuals_figure
from sdeid.figures.scene import Scene
from sdeid.models.network import NetworkModel

DRAWINGS = {
    "recording": recording_figure,
    "landscape": landscape_figure,
    "individuals": individuals_figure,
    "forecast": forecast_figure,
    "rates": rates_figure,
    "long_run": long_run_figure,
    "residuals": residuals_figure,
}
WITHOUT_DATA = ("landscape", "rates")


def figures(scene: Scene) -> Iterator[tuple[str, Figure]]:
    """One that would mean nothing for this model is left out."""
    if isinstance(model := getattr(scene.sde, "model", None), NetworkModel):
        from sdeid.figures.units import unit_figures  # late: few runs need it

        yield from unit_figures(scene, model)
        return
    for name in DRAWINGS if scene.evidence else WITHOUT_DATA:
        if figure := DRAWINGS[name](scene):
            yield name, figure


class Figures(dict[str, Figure]):
    """Matplotlib figures by name. A notebook shows them all, with their captions."""

    @classmethod
    def of(cls, scene: Scene) -> Self:
        with style.styled():
            found = cls(figures(scene))
            for figure in found.values():
                style.png(figure)  # ticks and labels take the style when they are first drawn
        return found

    def _repr_html_(self) -> str:
        pieces = []
        with style.styled():
            for name, figure in self.items():
                heading, caption = map(html.escape, CAPTIONS.get(name, (name, "")))
                image = f"data:image/png;base64,{base64.b64encode(style.png(figure)).decode()}"
                pieces.append(
                    f'<p><b>{heading}.</b> {caption}</p><img alt="{heading}" src="{image}">'
                )
        return "".join(pieces)
