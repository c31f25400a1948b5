"""Save a run's figures, and the one self-contained page that shows them."""

import base64
from collections.abc import Iterable
from importlib import resources
from pathlib import Path
from typing import Any

import jinja2
from matplotlib.figure import Figure

from sdeid.models import printing
from sdeid.report import prose, style, tables
from sdeid.report.captions import CAPTIONS
from sdeid.result.result import Result
from sdeid.saving import write_whole


def write_run_report(
    folder: Path,
    result: Result,
    figures: Iterable[tuple[str, Figure]],
    configuration: str,
    formats: Iterable[str] = (),
) -> None:
    run, model = result.run, result.model
    title = f"{run['learner']} on {Path(run.get('data') or run['system']).name}"
    verdict, equation = result.assessment and result.assessment.verdict, None
    if (result.estimate or result.reading) and "next_starts" not in run:
        equation = {
            "heading": prose.equation_heading(result),
            "formulas": printing.formula_lines(model),
            "notes": [printing.convention(model), *result.remarks],
            "constants": tables.constants_table(printing.constants(model)),
        }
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
        verdict=verdict,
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
