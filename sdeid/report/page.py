"""Save a run's figures, and the one self-contained page that shows them."""

import base64
from collections.abc import Iterable
from importlib import resources
from pathlib import Path
from typing import Any

import jinja2
from matplotlib.figure import Figure

from sdeid.figures import style
from sdeid.figures.captions import CAPTIONS
from sdeid.models import printing
from sdeid.report import prose, tables
from sdeid.result.result import Result
from sdeid.saving import write_whole


def write_run_report(
    folder: Path,
    result: Result,
    figures: Iterable[tuple[str, Figure]],
    configuration: str,
    formats: Iterable[str] = (),
) -> None:
    run, equation, finding = result.run, None, []
    source = Path(run.get("data") or run["system"]).name
    title = source if run.get("data") else f"{run['learner']} on {source}"
    if (result.estimate or result.reading) and "next_starts" not in run:
        equation = {
            "heading": prose.equation_heading(result),
            "convention": printing.convention(result.structure),
            "regimes": [(own, tables.constants_table(own.constants)) for own in result.written],
        }
        finding = prose.finding(result)
    sections = [
        prose.stable_states(result),
        prose.derived(result),
        *reversed(prose.about_the_data(result)),
    ]
    write_report(
        folder,
        title,
        tables.metrics_table(result.summary),
        figures,
        formats,
        equation=equation,
        finding=finding,
        verdict=result.verdict,
        starts=tables.starts_table(run),
        starts_heading=prose.NEXT_HEADING,
        sections=[section for section in [*sections, prose.candidates(result)] if section.lines],
        configuration=configuration,
    )


def write_report(
    folder: Path,
    title: str,
    table: list[list[str]],
    figures: Iterable[tuple[str, Figure]],
    formats: Iterable[str] = (),
    **parts: Any,
) -> None:
    """`table` begins with its header, and `parts` are the optional ones of page.html.

    The figures go to plots/, as PNG and in the other `formats`, as well as into report.html.
    """
    (folder / "plots").mkdir(exist_ok=True)
    images = []
    with style.styled():
        for name, figure in figures:
            image = style.png(figure)
            write_whole(folder / "plots" / f"{name}.png", image)
            for kind in formats:
                write_whole(folder / "plots" / f"{name}.{kind}", style.vector(figure, kind))
            images.append((name, *CAPTIONS[name.split("-")[0]], base64.b64encode(image).decode()))
    source = resources.files("sdeid.report").joinpath("page.html").read_text(encoding="utf-8")
    template = jinja2.Template(source, autoescape=True, trim_blocks=True)
    page = template.render(title=title, metrics=table, images=images, **parts)
    write_whole(folder / "report.html", page)
