"""What each `mode=` does."""

import functools
import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from sdeid.data.ensemble import Ensemble
from sdeid.data.observe import observe
from sdeid.errors import SdeidError, unknown
from sdeid.models.storage import load_model
from sdeid.runner.evaluation import evaluate
from sdeid.runner.plan import Plan, Subject, saved_config
from sdeid.runner.record import Record, read_metrics
from sdeid.runner.schema import Config, given, merged
from sdeid.runner.training import train
from sdeid.sampling.base import FixedSampler
from sdeid.sde.base import SDE
from sdeid.sde.boxes import place

log = logging.getLogger(__name__)

Metrics = dict[str, Any]
POOR_MISFIT = 3.0
MAX_ROWS = 20_000_000


def prepare(config: Config, record: Record) -> Callable[[], Metrics]:
    """Check everything that can be checked, and return the work to do."""
    if config.mode not in (modes := ("train", "evaluate", "simulate")):
        raise unknown("mode", config.mode, modes)
    if config.mode == "train":
        if config.run:
            raise SdeidError("run= names a saved model. Add mode=evaluate or mode=simulate.")
        return functools.partial(_train, config, Plan.of(config), record)
    if config.mode == "evaluate" and not config.run:
        raise SdeidError("mode=evaluate needs a saved model. Add run=outputs/<run>.")
    model = _open_run(config, record) if config.run else None
    if config.mode == "simulate":
        return _prepare_simulation(config, model, record)
    assert model
    subject = Subject.of(config.system, config.evaluation)
    return functools.partial(evaluate, config, subject, model, record, {}, None)


def _open_run(config: Config, record: Record) -> SDE:
    """Load the run's model, and take over the system that it was fitted to."""
    run = Path(str(config.run))
    model, saved = load_model(run), saved_config(run)
    typed_keys = [key for key in record.labels["overrides"] if key.split(".")[0] == "system"]
    if typed_keys:
        raise SdeidError(f"A saved run brings its own system. Leave out {typed_keys[0]}.")
    config.system = saved["system"]
    config.evaluation = merged(given(saved.get("evaluation") or {}), config.evaluation)
    source = read_metrics(run if run.is_dir() else run.parent)
    record.labels |= {key: source.get(key) for key in ("system", "learner")}
    record.labels["source_status"] = source["status"]
    if source["status"] != "finished":
        log.warning("The run in %s did not finish; its model is only the best so far.", run)
    if list(model.structure.states) != config.system.get("states"):
        raise SdeidError(f"The model and config.yaml in {run} differ in states. Restore the run.")
    return model


def _train(config: Config, plan: Plan, record: Record) -> Metrics:
    last, trace = train(config, plan, record)
    fit = last.situation.fit
    if fit.misfit and fit.misfit > POOR_MISFIT:
        log.warning(
            "The residuals are %.3g times what noise explains, so the model is only rough. "
            "A shorter design.horizon or a smaller domain may help.",
            fit.misfit,
        )
    families = dict.fromkeys("smooth" if f.linear else "mlp" for f in fit.model.functions())
    metrics: Metrics = {
        "fitted": "+".join(families),
        "loss": fit.loss,
        "misfit": fit.misfit,
        "n_rounds": last.number,
    }
    metrics |= {"n_starts": last.data.starts, "n_observations": last.data.observations}
    return evaluate(config, plan.subject, last.situation.model, record, metrics, trace)


def _prepare_simulation(config: Config, model: SDE | None, record: Record) -> Callable[[], Metrics]:
    plan = Plan.of(config)
    design, system, sampler = plan.design, plan.subject.system, plan.sampler
    if not isinstance(sampler, FixedSampler):
        raise SdeidError("An adaptive sampler needs a fit. Use sampler=uniform, sobol or grid.")
    if design.starts * design.paths * len(design.times) > MAX_ROWS:
        raise SdeidError(
            f"The file would pass {MAX_ROWS:,} rows. Lower sampler.budget or design.paths."
        )

    def simulate() -> Metrics:
        from sdeid.data.files import write_csv  # late: other modes need not import pandas

        with record.stage("simulate"):
            generator = torch.Generator().manual_seed(config.seed)
            starts = place(
                system.box, sampler.points(system.box.shape[1], design.starts, generator)
            )
            starts = starts.to(plan.device)
            data = observe(model or system, starts, design, plan.simulator, (config.seed, 1))
        assert isinstance(data, Ensemble)
        with record.stage("write"):
            write_csv(data, system.structure, record.folder / "trajectories.csv")
        return {"n_starts": data.starts, "n_observations": data.observations}

    return simulate
