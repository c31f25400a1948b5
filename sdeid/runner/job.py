"""One job, alone or in a sweep: from Hydra's configuration to a finished folder and a score."""

import _thread
import contextlib
import errno
import math
import os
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
from sdeid.runner.folders import override_labels
from sdeid.runner.modes import prepare
from sdeid.runner.record import Record, read_metrics
from sdeid.runner.schema import Config
from sdeid.runner.validation import typed


def run_job(node: DictConfig) -> float:
    """Return the metric that `score` names; infinity if the job failed or has no such metric."""
    hydra = HydraConfig.get()
    folder, in_sweep = Path(hydra.runtime.output_dir), hydra.mode == RunMode.MULTIRUN
    labels: dict[str, Any] = {name: hydra.runtime.choices[name] for name in ("system", "learner")}
    labels["overrides"] = override_labels(hydra.overrides.task)
    record = Record(folder, labels, in_sweep)
    if in_sweep:
        _run_in_sweep(node, record)
    else:
        try:
            _run(node, record)
        finally:
            with contextlib.suppress(OSError):
                folder.rmdir()  # succeeds only if a refusal left it empty
        metrics = read_metrics(folder)
        print_sections(sections(record.result, metrics))
        print_table(metrics_table(metrics))
        print(folder)
    score = read_metrics(folder).get(node.score)
    return float(score) if is_number(score) else math.inf  # type: ignore[arg-type]


def _run(node: DictConfig, record: Record) -> None:
    config = typed(Config, OmegaConf.to_container(node, resolve=True), "")
    record.labels["seed"] = config.seed
    with _interrupts_kept(), _shortages_worded():
        work = prepare(config, record)
        # Worded inside too, because metrics.json takes the message.
        with record.opened(vars(config)), _shortages_worded():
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
def _shortages_worded() -> Iterator[None]:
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
        raise SdeidError(
            "Out of memory. Lower sampler.budget or design.paths, or use a smaller model."
        ) from None


def _run_in_sweep(node: DictConfig, record: Record) -> None:
    """A failure is written down and goes no further, so that the other jobs finish."""
    if "SUBMITIT_EXECUTOR" in os.environ and "OMP_NUM_THREADS" not in os.environ:
        # Torch would count the whole node's cores. Joblib shares them out by itself.
        torch.set_num_threads(int(os.environ.get("SLURM_CPUS_PER_TASK", 1)))
    outcome = "finished earlier"
    if read_metrics(record.folder)["status"] != "finished":
        try:
            _run(node, record)
            outcome = f"finished in {sum(record.seconds.values()):.1f} s"
        except FolderTaken as error:
            outcome = f"skipped: {error}"
        except Exception as error:
            record.fail(error)  # if even this cannot be written, the sweep ends with that error
            outcome = f"failed: {error}"
    name = " ".join(f"{key}={value}" for key, value in record.labels["overrides"].items())
    print(f"{name}: {outcome}", file=sys.stderr, flush=True)
