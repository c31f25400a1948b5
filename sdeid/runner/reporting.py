"""The last stage of a run."""

from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

from sdeid.runner.record import Record
from sdeid.runner.schema import Config

if TYPE_CHECKING:
    from matplotlib.figure import Figure

Figures = Iterable[tuple[str, "Figure"]]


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
        write_run_report(record.folder, result, draw(), record.configuration)
