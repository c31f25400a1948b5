"""The last stage of a run."""

from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

from sdeid.errors import unknown
from sdeid.runner.record import Record
from sdeid.runner.schema import Config

if TYPE_CHECKING:
    from matplotlib.figure import Figure

Figures = Iterable[tuple[str, "Figure"]]
FORMATS = ("png", "pdf", "svg")


def vector_formats(value: Any) -> list[str]:
    """Those that `plot_formats` asks for. PNG is always written, since the page needs it."""
    formats = value if isinstance(value, list) else [value] if value else []
    for kind in formats:
        if kind not in FORMATS:
            raise unknown("format in plot_formats", kind, FORMATS)
    return [kind for kind in formats if kind != "png"]


def report(
    config: Config, record: Record, metrics: dict[str, Any], draw: Callable[[], Figures]
) -> None:
    """`draw` imports what it needs itself, so that plots=false never loads matplotlib."""
    if not config.plots:
        return
    with record.stage("report"):
        from sdeid.report.page import write_run_report

        assert record.result
        result = record.completed(record.result, metrics)
        write_run_report(
            record.folder, result, draw(), record.configuration, vector_formats(config.plot_formats)
        )
