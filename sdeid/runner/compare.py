"""`mode=compare` and `sdeid.compare`."""

from __future__ import annotations

import functools
import glob
from collections.abc import Callable
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

from sdeid.errors import SdeidError
from sdeid.report.tables import print_table
from sdeid.result.comparison import ranking
from sdeid.result.result import Result
from sdeid.result.storage import MODEL_FILE, load_model
from sdeid.runner.record import Record, log, read_metrics
from sdeid.saving import write_table

if TYPE_CHECKING:
    from pandas import DataFrame

TABLE_FILE = "comparison.csv"
SHOWN = ["model", "criterion", "behind by", "held-out score", "behind by", "problems"]


def compare(fits: tuple[Any, ...], named: dict[str, Any]) -> DataFrame:
    """A run goes by its path, and a result by its keyword or else its place, from 0."""
    fits = tuple(fits[0]) if len(fits) == 1 and isinstance(fits[0], list | tuple) else fits
    results: dict[str, Result] = {}
    for place, fit in enumerate(fits):
        if isinstance(fit, str | PathLike):
            results |= {str(run): _loaded(run) for run in _runs(fit)}
        else:
            results[str(place)] = fit
    for name, fit in named.items():
        results[name] = _loaded(Path(fit)) if isinstance(fit, str | PathLike) else fit
    return ranking(results)


def prepare_comparison(runs: Any, record: Record) -> Callable[[], dict[str, Any]]:
    if not runs:
        raise SdeidError("mode=compare needs saved fits. Add run=[outputs/<run>,outputs/<other>].")
    record.labels |= {"system": None, "learner": None}
    table = compare(tuple(map(str, runs if isinstance(runs, list) else [runs])), {})
    return functools.partial(_written, table.reset_index(), record)


def _runs(given: str | PathLike[str]) -> list[Path]:
    """A run, the jobs of a sweep, or what a pattern matches."""
    path = Path(given).expanduser()
    if path.is_file() or (path / MODEL_FILE).exists():
        return [path]
    matches = path.iterdir() if path.is_dir() else map(Path, glob.glob(str(path)))
    runs = sorted(run for run in matches if (run / MODEL_FILE).exists())
    finished = [run for run in runs if read_metrics(run)["status"] == "finished"]
    if len(finished) < len(runs):
        log.warning(
            "Left out %d run(s) of %s that did not finish.", len(runs) - len(finished), path
        )
    return finished or [path]


def _loaded(run: Path) -> Result:
    return load_model(run, evaluated=False)


def _written(table: DataFrame, record: Record) -> dict[str, Any]:
    write_table(table, record.folder / TABLE_FILE)
    rows = table.to_dict("records")
    cells = [
        [
            row["model"],
            f"{row['criterion']:.1f}",
            f"{row['criterion_difference']:.1f} ± {row['criterion_error']:.1f}" if k else "",
            f"{row['held_out_score']:.4f}",
            f"{row['held_out_difference']:.2g} ± {row['held_out_error']:.2g}" if k else "",
            row["problems"],
        ]
        for k, row in enumerate(rows)
    ]
    if not record.in_sweep:
        print_table([SHOWN, *cells])
        print("Each ± is one standard error. A fit that is behind by less than two is as good.")
    return {"comparison": rows}
