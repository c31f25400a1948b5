"""What each `mode=` does."""

import functools
import logging
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from sdeid.analysis.errors import field_errors, hamiltonian_errors
from sdeid.data.ensemble import Ensemble, observe
from sdeid.errors import SdeidError, unknown
from sdeid.models.storage import load_model
from sdeid.report.tables import metrics_table
from sdeid.runner.plan import Plan, Subject, saved_config
from sdeid.runner.record import Record, read_metrics
from sdeid.runner.schema import Config
from sdeid.sde.base import SDE

if TYPE_CHECKING:
    from matplotlib.figure import Figure

log = logging.getLogger(__name__)

Metrics = dict[str, Any]
POOR_MISFIT = 5.0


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
        return functools.partial(_simulate, config, Plan.of(config), model, record)
    assert model
    subject = Subject.of(config.system, config.evaluation)
    return functools.partial(_evaluate, config, subject, model, record, {})


def _open_run(config: Config, record: Record) -> SDE:
    """Load the run's model, and take over the system that it was fitted to."""
    run = Path(str(config.run))
    model, saved = load_model(run), saved_config(run)
    typed_keys = [key for key in record.labels["overrides"] if key.split(".")[0] == "system"]
    if typed_keys:
        raise SdeidError(f"A saved run brings its own system. Leave out {typed_keys[0]}.")
    config.system = saved["system"]
    config.evaluation = {
        key: (saved.get("evaluation") or {}).get(key) if value is None else value
        for key, value in config.evaluation.items()
    }
    source = read_metrics(run if run.is_dir() else run.parent)
    record.labels |= {key: source.get(key) for key in ("system", "learner")}
    record.labels["source_status"] = source["status"]
    if source["status"] != "finished":
        log.warning("The run in %s did not finish; its model is only the best so far.", run)
    if list(model.structure.states) != config.system.get("states"):
        raise SdeidError(f"The model and config.yaml in {run} differ in states. Restore the run.")
    return model


def _observe(config: Config, plan: Plan, sde: SDE, record: Record) -> Ensemble:
    with record.stage("simulate"):
        generator = torch.Generator().manual_seed(config.seed)
        low, high = plan.subject.system.box[..., None]
        starts = torch.lerp(low, high, plan.sampler.first(len(low), plan.design.starts, generator))
        return observe(sde, starts.to(plan.device), plan.design, plan.simulator, config.seed)


def _train(config: Config, plan: Plan, record: Record) -> Metrics:
    system = plan.subject.system
    data = _observe(config, plan, system, record)
    with record.stage("fit"):
        fit = plan.learner.fit(data, system.structure, replace(plan.training, report=record.note))
    record.model = fit.model
    record.save()
    if fit.misfit and fit.misfit > POOR_MISFIT:
        log.warning(
            "The residuals are %.3g times what noise explains, so the model is only rough. "
            "A shorter design.horizon or a smaller domain may help.",
            fit.misfit,
        )
    metrics = {"loss": fit.loss, "misfit": fit.misfit}
    metrics |= {"n_starts": data.starts, "n_observations": data.observations}
    return _evaluate(config, plan.subject, fit.model.to("cpu"), record, metrics)


def _simulate(config: Config, plan: Plan, model: SDE | None, record: Record) -> Metrics:
    from sdeid.data.files import write_csv  # late: other modes need not import pandas

    data = _observe(config, plan, model or plan.subject.system, record)
    with record.stage("write"):
        write_csv(data, plan.subject.system.structure, record.folder / "trajectories.csv")
    return {"n_starts": data.starts, "n_observations": data.observations}


def _evaluate(
    config: Config, subject: Subject, model: SDE, record: Record, known: Metrics
) -> Metrics:
    with record.stage("evaluate"):
        metrics: Metrics = field_errors(subject.system, model) | known
        if model.structure.hamiltonian:
            metrics = hamiltonian_errors(subject.system, model, subject.view.region) | metrics
    if config.plots:
        with record.stage("report"):
            _report(config, subject, model, record, metrics)
    return metrics


def _report(config: Config, subject: Subject, model: SDE, record: Record, metrics: Metrics) -> None:
    # Late: plots=false need not import matplotlib.
    from sdeid.report.comparison import Comparison
    from sdeid.report.history import loss_figure
    from sdeid.report.page import write_report

    def figures() -> Iterator[tuple[str, "Figure"]]:
        if record.history:
            stages, losses = ([row[key] for row in record.history] for key in ("stage", "loss"))
            yield "loss", loss_figure(stages, losses)
        models = {str(record.labels["learner"]): model}
        yield from Comparison(subject.system, models, subject.view, config.seed).figures()

    title = f"{record.labels['learner']} on {record.labels['system']}"
    table = metrics_table(metrics | {"seconds": record.seconds})
    write_report(record.folder, title, table, figures(), record.configuration)
