"""A run's folder and what goes into it as the run proceeds: log, history, timings, metrics."""

import contextlib
import csv
import io
import json
import logging
import shlex
import sys
import time
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import yaml
from rich.console import Console
from rich.progress import Progress as Display
from rich.progress import SpinnerColumn, TextColumn, TimeElapsedColumn

from sdeid.errors import SdeidError
from sdeid.learners.equations import Progress
from sdeid.models.fitted import FittedSDE
from sdeid.report.prose import Section, print_sections
from sdeid.result.result import Result
from sdeid.result.storage import save_model
from sdeid.result.views import as_json
from sdeid.runner.claim import ELSEWHERE, LOG_FILE, FolderTaken, claimed
from sdeid.saving import write_whole

CHECKPOINT_FILE = "checkpoint.json"
METRICS_FILE = "metrics.json"
LOG_EVERY = 5.0  # seconds

log = logging.getLogger("sdeid")


class _LogFile(logging.FileHandler):
    """A full disk stops the run at its next result, not with a traceback for each line lost."""

    def handleError(self, record: logging.LogRecord) -> None:
        if not isinstance(sys.exception(), OSError):
            super().handleError(record)

    def close(self) -> None:
        with contextlib.suppress(OSError):
            super().close()


class Record:
    def __init__(self, folder: Path, labels: dict[str, Any], in_sweep: bool) -> None:
        self.folder, self.labels, self.in_sweep = folder, labels, in_sweep
        self.configuration = ""
        self.shown: list[Section] = []
        self.seconds: dict[str, float] = {}
        self.history: list[dict[str, Any]] = []
        self.model: Result | FittedSDE | None = None  # the best so far, if this run fits one
        self.result: Result | None = None
        self._began, self._logged = time.perf_counter(), 0.0
        self._console = Console(stderr=True)
        self._display = Display(
            SpinnerColumn(),
            TextColumn("{task.description}", markup=False),
            TimeElapsedColumn(),
            console=self._console,
            transient=True,
            redirect_stdout=sys.stdout.isatty(),
            disable=in_sweep or not self._console.is_terminal,
        )
        self._task = self._display.add_task("")

    @contextlib.contextmanager
    def opened(self, config: dict[str, Any]) -> Iterator[None]:
        """Claim the folder. Unless the run finishes, metrics.json holds a status and no figures."""
        self.configuration = yaml.safe_dump(config, sort_keys=False, allow_unicode=True)
        with claimed(self.folder, self.configuration, self.in_sweep):
            if self._finished():
                raise FolderTaken(f"{self.folder} holds a finished run. {ELSEWHERE}")
            with self._logging() as screen:
                try:
                    self.write_metrics("running", {})
                    with self._display:
                        yield
                except KeyboardInterrupt:
                    self._interrupted()
                    raise
                except Exception as error:
                    log.removeHandler(screen)
                    log.error("%s", error, exc_info=not isinstance(error, SdeidError))
                    self.model = None
                    with contextlib.suppress(OSError):  # a full disk must not hide the cause
                        self.fail(error)
                        self.save()
                    raise
            (self.folder / CHECKPOINT_FILE).unlink(missing_ok=True)

    @contextlib.contextmanager
    def stage(self, name: str) -> Iterator[None]:
        if name not in self.seconds:
            log.info("%s ...", name)
        self._display.update(self._task, description=name)
        began, before = time.perf_counter(), sum(self.seconds.values())
        self.seconds.setdefault(name, 0.0)
        yield
        inner = sum(self.seconds.values()) - before  # stages may nest
        self.seconds[name] += time.perf_counter() - began - inner

    def show_reading(self, notes: list[str]) -> None:
        """Say how the data were read now, and not again with the results."""
        for note in notes:
            log.debug("%s", note)
        if not self.in_sweep:
            self.shown = [Section("Data", notes)]
            print_sections(self.shown)
            sys.stdout.flush()

    def note(self, progress: Progress) -> None:
        seconds, step = time.perf_counter() - self._began, len(self.history) + 1
        self.model = progress.model
        row = {"step": step, "stage": progress.stage, "loss": progress.loss}
        self.history.append(row | {"misfit": progress.misfit, "seconds": round(seconds, 3)})
        message = f"fit: step {step} ({progress.stage}), loss {progress.loss:.4g}"
        self._display.update(self._task, description=message)
        if step == 1:
            self._logged = seconds
        elif seconds > self._logged + LOG_EVERY:
            log.info("%s", message)
            self._logged = seconds

    def carry_over(
        self, history: list[dict[str, Any]], seconds: dict[str, float], model: FittedSDE
    ) -> None:
        """Go on from what an earlier process had done."""
        self._began -= sum(seconds.values())
        self.history, self.seconds, self.model = history, seconds, model

    def fail(self, error: Exception) -> None:
        if not self._finished():
            self.write_metrics("failed", {"error": str(error) or type(error).__name__})

    def save(self) -> None:
        if self.model:
            save_model(self.model, self.folder)
        if self.history:
            self.write_rows("history.csv", self.history)

    def write_rows(self, name: str, rows: list[dict[str, Any]]) -> None:
        text = io.StringIO()
        writer = csv.DictWriter(text, list(rows[0]))
        writer.writeheader()
        writer.writerows(rows)
        write_whole(self.folder / name, text.getvalue())

    def completed(self, result: Result, metrics: dict[str, Any]) -> Result:
        return replace(result, run=self._facts("finished", metrics))

    def finish(self, metrics: dict[str, Any]) -> None:
        """Save the result with the run's own metrics, and then write its summary."""
        if self.result:
            self.result = self.completed(self.result, metrics)
            if self.model:
                save_model(self.result, self.folder)
        self.write_metrics("finished", self.result.summary if self.result else metrics)

    def write_metrics(self, status: str, metrics: dict[str, Any]) -> None:
        content = self._facts(status, metrics)
        write_whole(self.folder / METRICS_FILE, json.dumps(content, indent=2, allow_nan=False))

    def _facts(self, status: str, metrics: dict[str, Any]) -> dict[str, Any]:
        return as_json({"status": status, **self.labels, **metrics, "seconds": self.seconds})

    def _finished(self) -> bool:
        return read_metrics(self.folder).get("status") == "finished"

    def _interrupted(self) -> None:
        if self._finished():
            return
        with contextlib.suppress(OSError):
            self.write_metrics("interrupted", {})
            self.save()
            kept = "the history and the best model so far" if self.model else "the log"
            print(f"Kept {kept} in {self.folder}", file=sys.stderr)
        if (self.folder / CHECKPOINT_FILE).exists() and not self.in_sweep:
            option = f"hydra.run.dir={shlex.quote(str(self.folder))}"
            print(f"To resume, run the same command with {option}", file=sys.stderr)

    @contextlib.contextmanager
    def _logging(self) -> Iterator[logging.Handler]:
        """Log to the file and to the screen, and yield the screen's handler."""
        file, screen = _LogFile(self.folder / LOG_FILE, encoding="utf-8"), logging.StreamHandler()
        file.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s"))
        is_quiet = self.in_sweep or not self._display.disable
        screen.setLevel(logging.WARNING if is_quiet else logging.INFO)
        log.handlers, log.propagate = [file, screen], False
        log.setLevel(logging.DEBUG)
        try:
            yield screen
        finally:
            log.handlers, log.propagate = [], True
            file.close()


def read_metrics(folder: Path) -> dict[str, Any]:
    """A run's metrics.json; one that cannot be read counts as an unfinished run."""
    try:
        return dict(json.loads((folder / METRICS_FILE).read_text(encoding="utf-8")))
    except (OSError, ValueError, TypeError):
        return {"status": "unknown"}
