"""One job, alone or in a sweep: from Hydra's configuration to a finished folder and a score."""

import contextlib
import math
import os
import sys
from pathlib import Path
from typing import Any

import torch
from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf

from sdeid.errors import SdeidError, is_number
from sdeid.report.tables import metrics_table, print_table
from sdeid.runner.modes import prepare
from sdeid.runner.record import Record, read_metrics
from sdeid.runner.schema import Config, typed


def run_job(node: DictConfig) -> float:
    """Return the metric that `score` names; infinity if the job failed or has no such metric."""
    hydra = HydraConfig.get()
    folder, in_sweep = Path(hydra.runtime.output_dir), hydra.mode == RunMode.MULTIRUN
    labels: dict[str, Any] = {name: hydra.runtime.choices[name] for name in ("system", "learner")}
    pairs = (override.lstrip("+").partition("=") for override in hydra.overrides.task)
    labels["overrides"] = {key: value.strip("'") for key, _, value in pairs}
    record = Record(folder, labels, in_sweep)
    if in_sweep:
        _run_in_sweep(node, record)
    else:
        try:
            _run(node, record)
        finally:
            with contextlib.suppress(OSError):
                folder.rmdir()  # succeeds only if a refusal left it empty
        print_table(metrics_table(read_metrics(folder)))
        print(folder)
    score = read_metrics(folder).get(node.score)
    return float(score) if is_number(score) else math.inf  # type: ignore[arg-type]


def _run(node: DictConfig, record: Record) -> None:
    config = typed(Config, OmegaConf.to_container(node, resolve=True), "")
    record.labels["seed"] = config.seed
    work = prepare(config, record)
    with record.opened(vars(config)):
        try:
            metrics = work()
        except (MemoryError, torch.OutOfMemoryError):
            raise SdeidError("Out of memory. Lower sampler.budget or design.paths.") from None
        record.write_metrics("finished", metrics)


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
        except Exception as error:
            record.write_metrics("failed", {"error": str(error) or type(error).__name__})
            outcome = f"failed: {error}"
    name = " ".join(f"{key}={value}" for key, value in record.labels["overrides"].items())
    print(f"{name}: {outcome}", file=sys.stderr, flush=True)
