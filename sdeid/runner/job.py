"""One job, alone or in a sweep: from Hydra's configuration to a finished folder and a score."""

import _thread
import contextlib
import errno
import json
import math
import os
import subprocess
import sys
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf

from sdeid.errors import SdeidError, is_number
from sdeid.report.prose import print_sections, sections
from sdeid.report.tables import metrics_table, print_table
from sdeid.runner.claim import FolderTaken
from sdeid.runner.escapes import restored
from sdeid.runner.fingerprints import fingerprints
from sdeid.runner.folders import ISOLATED, override_labels
from sdeid.runner.modes import prepare
from sdeid.runner.record import Record, read_metrics
from sdeid.runner.schema import Config
from sdeid.validation import typed

GAINS = ("held_out_score",)  # metrics for which more is better


def run_job(node: DictConfig) -> float:
    """Return the job's score, signed so that the sweeper moves towards better fits."""
    hydra = HydraConfig.get()
    folder, in_sweep = Path(hydra.runtime.output_dir), hydra.mode == RunMode.MULTIRUN
    labels: dict[str, Any] = {name: hydra.runtime.choices[name] for name in ("system", "learner")}
    labels["overrides"] = override_labels(hydra.overrides.task)
    record = Record(folder, labels, in_sweep)
    if in_sweep:
        if files := fingerprints(node):
            labels["fingerprints"] = files
        _run_in_sweep(node, record)
    else:
        _run(_values(node), record)
        metrics = read_metrics(folder)
        print_sections([s for s in sections(record.result, metrics) if s not in record.shown])
        print_table(metrics_table(metrics))
        print(folder)
    loss = _loss(read_metrics(folder), node.score)
    direction = str(hydra.sweeper.get("direction")).lower()  # Optuna's
    return -loss if direction.endswith("maximize") else loss


def _loss(metrics: dict[str, Any], score: str | None) -> float:
    """Infinity if the job failed or has no such metric."""
    name = score or next(filter(metrics.__contains__, ("rmse", "held_out_error")), "held_out_score")
    if is_number(metrics.get(name)):
        return -float(metrics[name]) if name in GAINS else float(metrics[name])
    if score and metrics["status"] == "finished":
        print(
            f"The job has no metric '{score}'. Set score= to a number in metrics.json.",
            file=sys.stderr,
        )
    return math.inf


def _values(node: DictConfig) -> dict[str, Any]:
    return restored(OmegaConf.to_container(node, resolve=True))


def _run(values: dict[str, Any], record: Record) -> None:
    config = typed(Config, values, "")
    record.labels["seed"] = config.seed
    with _interrupts_kept(), _shortages_worded(config):
        work = prepare(config, record)
        # Worded inside too, because metrics.json takes the message.
        with record.opened(vars(config)), _shortages_worded(config):
            record.finish(work())


@contextlib.contextmanager
def _interrupts_kept() -> Iterator[None]:
    """Python drops a Ctrl-C that lands in a finaliser, of which plots run many. Send it again."""

    def resend(dropped: Any) -> None:
        if dropped.exc_type is KeyboardInterrupt:
            threading.Timer(0.05, _thread.interrupt_main).start()
        else:
            usual(dropped)

    usual, sys.unraisablehook = sys.unraisablehook, resend
    try:
        yield
    finally:
        sys.unraisablehook = usual


@contextlib.contextmanager
def _shortages_worded(config: Config) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise
        raise SdeidError(
            f"Cannot write {error.filename or 'the results'}: {error.strerror}. Free some space, "
            "and run the command again with the same folder."
        ) from None
    except (MemoryError, RuntimeError) as error:
        # On a CPU, torch raises a plain RuntimeError.
        plain = any(sign in str(error) for sign in ("can't allocate memory", "bad_alloc"))
        if not plain and not isinstance(error, MemoryError | torch.OutOfMemoryError):
            raise
        less = "Give data= fewer rows" if config.data else "Lower sampler.budget or design.paths"
        raise SdeidError(f"Out of memory. {less}, or use a smaller model.") from None


def _run_in_sweep(node: DictConfig, record: Record) -> None:
    if "SUBMITIT_EXECUTOR" in os.environ and "OMP_NUM_THREADS" not in os.environ:
        # Torch would count the whole node's cores. Joblib shares them out by itself.
        torch.set_num_threads(int(os.environ.get("SLURM_CPUS_PER_TASK", 1)))
    if read_metrics(record.folder)["status"] == "finished":
        _announce(record, "finished earlier")
        return
    with _failure_noted(record):
        (_run_isolated if ISOLATED in os.environ else _finish)(_values(node), record)


def _finish(values: dict[str, Any], record: Record) -> None:
    _run(values, record)
    _announce(record, f"finished in {sum(record.seconds.values()):.1f} s")


def _run_isolated(values: dict[str, Any], record: Record) -> None:
    job = json.dumps([values, str(record.folder), record.labels])
    environment = os.environ | {"OMP_NUM_THREADS": str(torch.get_num_threads())}
    command = [sys.executable, "-c", f"import {__name__} as job; job.run_piped()"]
    if subprocess.run(command, input=job, text=True, env=environment).returncode:
        record.labels["seed"] = values["seed"]
        raise SdeidError("The job was killed, perhaps for its memory. Run fewer jobs at once.")


def run_piped() -> None:
    """Run the job of a sweep that standard input describes."""
    values, folder, labels = json.load(sys.stdin)
    record = Record(Path(folder), labels, in_sweep=True)
    with contextlib.suppress(KeyboardInterrupt), _failure_noted(record):  # the parent reports it
        _finish(values, record)


@contextlib.contextmanager
def _failure_noted(record: Record) -> Iterator[None]:
    """A failure is written down and goes no further, so that the other jobs finish."""
    try:
        yield
    except FolderTaken as error:
        _announce(record, f"skipped: {error}")
    except Exception as error:
        record.fail(error)  # if even this cannot be written, the sweep ends with that error
        _announce(record, f"failed: {error}")


def _announce(record: Record, outcome: str) -> None:
    name = " ".join(f"{key}={value}" for key, value in record.labels["overrides"].items())
    print(f"{name}: {outcome}", file=sys.stderr, flush=True)
