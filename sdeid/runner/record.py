"""A run's folder and what goes into it as the run proceeds: log, history, timings, metrics."""

import contextlib
import csv
import io
import json
import logging
import math
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml
from rich.console import Console
from rich.progress import Progress as Display
from rich.progress import SpinnerColumn, TextColumn, TimeElapsedColumn

from sdeid.errors import SdeidError
from sdeid.learners.equations import Progress
from sdeid.models.fitted import FittedSDE
from sdeid.models.storage import save_model
from sdeid.saving import write_whole

CONFIG_FILE = "config.yaml"
METRICS_FILE = "metrics.json"
LOG_EVERY = 5.0  # seconds

log = logging.getLogger("sdeid")


class Record:
    def __init__(self, folder: Path, labels: dict[str, Any], in_sweep: bool) -> None:
        self.folder, self.labels, self.in_sweep = folder, labels, in_sweep
        self.configuration = ""
        self.seconds: dict[str, float] = {}
        self.history: list[dict[str, Any]] = []
        self.model: FittedSDE | None = None
        self._began, self._logged = time.perf_counter(), 0.0
        self._console = Console(stderr=True)
        self._display = Display(
            SpinnerColumn(),
            TextColumn("{task.description}", markup=False),
            TimeElapsedColumn(),
            console=self._console,
            transient=True,
            disable=in_sweep or not self._console.is_terminal,
        )
        self._task = self._display.add_task("")

    @contextlib.contextmanager
    def opened(self, config: dict[str, Any]) -> Iterator[None]:
        """Claim the folder. Unless the run finishes, metrics.json holds a status and no figures."""
        self.configuration = yaml.safe_dump(config, sort_keys=False, allow_unicode=True)
        self._claim()
        handlers: list[logging.Handler] = [
            logging.FileHandler(self.folder / "run.log", encoding="utf-8"),
            logging.StreamHandler(),
        ]
        handlers[0].setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s"))
        handlers[1].setLevel(logging.WARNING if self.in_sweep or not self._display.disable else 0)
        log.handlers, log.propagate = list(handlers), False
        log.setLevel(logging.INFO)
        self.write_metrics("running", {})
        try:
            with self._display:
                yield
        except KeyboardInterrupt:
            self.save()
            self.write_metrics("interrupted", {})
            kept = "the history and the best model so far" if self.model else "the log"
            print(f"Kept {kept} in {self.folder}", file=sys.stderr)
            raise
        except Exception as error:
            log.removeHandler(handlers[1])
            log.error("%s", error, exc_info=not isinstance(error, SdeidError))
            self.model = None
            self.write_metrics("failed", {"error": str(error) or type(error).__name__})
            self.save()
            raise
        finally:
            log.handlers, log.propagate = [], True
            handlers[0].close()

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

    def write_metrics(self, status: str, metrics: dict[str, Any]) -> None:
        figures = {
            key: None if isinstance(value, float) and not math.isfinite(value) else value
            for key, value in metrics.items()
        }
        content = {"status": status, **self.labels, **figures, "seconds": self.seconds}
        write_whole(self.folder / METRICS_FILE, json.dumps(content, indent=2, allow_nan=False))

    def _claim(self) -> None:
        """A sweep's job may take up its own unfinished folder; a single run needs an empty one."""
        try:
            if not self.in_sweep and any(self.folder.iterdir()):
                raise FileExistsError
            with (self.folder / CONFIG_FILE).open(
                "w" if self.in_sweep else "x", encoding="utf-8"
            ) as file:
                file.write(self.configuration)
        except FileExistsError:
            raise SdeidError(
                f"{self.folder} is not empty. Give hydra.run.dir a new folder, or leave it out."
            ) from None


def read_metrics(folder: Path) -> dict[str, Any]:
    """A run's metrics.json; one that cannot be read counts as an unfinished run."""
    try:
        return dict(json.loads((folder / METRICS_FILE).read_text(encoding="utf-8")))
    except (OSError, ValueError, TypeError):
        return {"status": "unknown"}
