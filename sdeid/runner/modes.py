"""What each `mode=` does."""

import functools
import logging
from collections.abc import Callable
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

from sdeid.analysis.smoothing import smoothed_table
from sdeid.data.measurements import Measurements, Source
from sdeid.errors import SdeidError, unknown
from sdeid.learners.base import Training
from sdeid.models.printing import CONFOUNDED
from sdeid.result.result import Result
from sdeid.result.storage import load_model
from sdeid.result.units import UnitsResult
from sdeid.runner.answers import QUESTION_KEYS, Questions
from sdeid.runner.assessing import reading_of
from sdeid.runner.black_box import for_few_starts
from sdeid.runner.choices import TRANSITION_KEYS
from sdeid.runner.compare import prepare_comparison
from sdeid.runner.design_options import design_metrics
from sdeid.runner.evaluation import evaluate
from sdeid.runner.fitting import Fitting
from sdeid.runner.forecast import Forecast
from sdeid.runner.identify import appraise, identify, identify_snapshots
from sdeid.runner.modules import TorchModel
from sdeid.runner.plan import Plan, Subject, saved_config
from sdeid.runner.record import Record, read_metrics
from sdeid.runner.reporting import report, vector_formats
from sdeid.runner.schema import Config, component, given, merged
from sdeid.runner.simulate import divergence_metrics, prepare_simulation
from sdeid.runner.snapshots import LAYOUT, SnapshotData
from sdeid.runner.suggest import check_sampler, suggest
from sdeid.runner.training import train
from sdeid.runner.units import is_for_units, require_mode
from sdeid.saving import write_table
from sdeid.sde.boxes import place
from sdeid.sde.noise_rank import noises_are_confounded
from sdeid.sde.structure import MAX_DENSE

log = logging.getLogger(__name__)

Metrics = dict[str, Any]
MODES = ("train", "evaluate", "simulate", "smooth", "forecast", "compare", "suggest")
ON_SAVED_DATA = ("evaluate", "smooth", "forecast")  # without data=, these read the run's own
POOR_MISFIT = 3.0
SOURCE_KEYS = [field.name for field in fields(Source)]


def prepare(config: Config, record: Record) -> Callable[[], Metrics]:
    """Check everything that can be checked, and return the work to do."""
    _check_keys(config, [key.split(".")[0] for key in record.labels["overrides"]])
    vector_formats(config.plot_formats)
    if config.mode == "compare":
        return prepare_comparison(config.run, record)
    model = _open_run(config, record) if config.run else None
    if model:
        require_mode(config.mode, model.structure, isinstance(model, UnitsResult))
    if config.mode == "simulate":
        return prepare_simulation(config, model, record)
    if config.data:
        return _prepare_measured(config, model, record)
    if config.mode in ("smooth", "forecast"):
        raise SdeidError(f"mode={config.mode} needs measurements. Add data=<file>.")
    if model:
        subject = Subject.of(config.system, config.evaluation)
        subject = subject.with_horizon(config.design.get("horizon"), model)
        return functools.partial(evaluate, config, subject, model, record, {}, None)
    if config.system.get("simulator") and "sampler" not in record.labels["overrides"]:
        config.sampler = for_few_starts(config.sampler)
    if len(config.system.get("states") or ()) > MAX_DENSE:
        raise SdeidError(
            f"A system of over {MAX_DENSE} states is fitted from long tracks. Write some with "
            "mode=simulate, and give them as data=."
        )
    plan = Plan.simulating(config)
    Questions.of(config).check(plan.subject.system.structure)
    return functools.partial(_train, config, plan, record)


def _check_keys(config: Config, typed: list[str]) -> None:
    """A key that the mode would ignore is a mistake."""
    mode = config.mode
    if mode not in MODES:
        raise unknown("mode", mode, MODES)
    if config.run and mode in ("train", "suggest"):
        raise SdeidError("run= names a saved model. Add mode=evaluate or mode=simulate.")
    if isinstance(config.run, list) and mode != "compare":
        raise SdeidError("Only mode=compare takes a list of runs. Give one, or add -m to sweep.")
    if mode in ("evaluate", "smooth") and not config.run:
        raise SdeidError(f"mode={mode} needs a saved model. Add run=outputs/<run>.")
    if mode == "suggest" and not config.data:
        raise SdeidError("mode=suggest needs the measurements so far. Add data=<file>.")
    measured = bool(config.data) and mode not in ("simulate", "compare")
    for keys, apply, where in (
        (
            SOURCE_KEYS,
            measured or mode in ON_SAVED_DATA,
            "with data=<file>, outside mode=simulate and compare",
        ),
        (TRANSITION_KEYS, "order" in config.learner, "to learner=transition"),
        (QUESTION_KEYS, mode in ("train", "evaluate"), "to a fit and to mode=evaluate"),
        (["starts"], mode == "simulate", "to mode=simulate"),
        (["horizon", "paths"], mode == "forecast", "to mode=forecast"),
        (["domain"], mode == "suggest", "to mode=suggest"),
        (["sampler"], not measured or mode == "suggest", "to simulations and to mode=suggest"),
        (["design", "simulation"], not measured, "to simulations"),
    ):
        if not apply and (idle := set(keys) & set(typed)):
            raise SdeidError(f"{min(idle)} applies only {where}. Leave it out.")


def _open_run(config: Config, record: Record) -> Result:
    """Load the run's model, and take over the system or the data that it was fitted to."""
    run, typed = Path(str(config.run)), record.labels["overrides"]
    model = load_model(run, TorchModel.named_in(config.model).for_loading())
    saved = saved_config(run)
    typed_keys = [key for key in typed if key.split(".")[0] == "system"]
    if saved["system"].get("simulator") is not None:
        # Only the command may name code to run, so the saved name is dropped.
        saved["system"]["simulator"] = config.system.get("simulator") or ""
        naming = ("system", "system.simulator") if saved["system"]["simulator"] else ()
        typed_keys = [key for key in typed_keys if key not in naming]
    if typed_keys:
        raise SdeidError(f"A saved run brings its own system. Leave out {typed_keys[0]}.")
    config.system = saved["system"]
    config.evaluation = merged(given(saved.get("evaluation") or {}), config.evaluation)
    if saved.get("data") and config.mode in ON_SAVED_DATA:
        for key in set(SOURCE_KEYS) - {key.split(".")[0] for key in typed}:
            setattr(config, key, saved.get(key, getattr(config, key)))
    source = read_metrics(run if run.is_dir() else run.parent)
    record.labels |= {key: source.get(key) for key in ("system", "learner")}
    record.labels["source_status"] = source["status"]
    if source["status"] != "finished":
        log.warning("The run in %s did not finish; its model is only the best so far.", run)
    if not saved.get("data") and list(model.structure.states) != config.system.get("states"):
        raise SdeidError(f"The model and config.yaml in {run} differ in states. Restore the run.")
    return model


def _prepare_measured(
    config: Config, model: Result | None, record: Record
) -> Callable[[], Metrics]:
    """A system that is named beside the data declares their structure, and scores the fit."""
    if not model and "system" not in record.labels["overrides"]:
        if any(key.startswith(("system.", "evaluation.")) for key in record.labels["overrides"]):
            raise SdeidError("With data=, system and evaluation keys need system=<name>. Add it.")
        config.system, record.labels["system"] = {}, None
    subject = Subject.of(config.system, config.evaluation) if config.system else None
    structure = model.recorded if model else subject.system.structure if subject else None
    record.labels["data"], config.data = config.data, str(Path(str(config.data)).absolute())
    source = Source(**{key: getattr(config, key) for key in SOURCE_KEYS})
    source = replace(source, data=record.labels["data"])
    learner, training = Fitting.parts(config) if not model else (None, Training((None,)))
    with record.stage("read"):
        samples = SnapshotData.of(source, learner, training.families[0], structure)
        data = samples or Measurements.of(source, structure)
    Questions.of(config).check(model.structure if model else data.structure)
    if isinstance(data, SnapshotData):
        if config.mode in ("suggest", "smooth", "forecast"):
            raise SdeidError(f"mode={config.mode} needs tracks, not snapshots.")
        config.layout = LAYOUT  # so that the saved run reads them the same way
        work = data.fitting(learner, training, config.device) if learner else model
        assert work
        return functools.partial(identify_snapshots, config, work, data, subject, record)
    if model and config.mode == "smooth":
        return functools.partial(_smooth, model, data, record)
    forecast = Forecast(config, data) if config.mode == "forecast" else None
    if model and forecast:
        return functools.partial(_forecast, config, model, forecast, record)
    if model:
        return functools.partial(appraise, config, model, data, subject, record, {})
    assert learner
    fitting = Fitting.checked(learner, training, config.device, data.structure)
    require_mode(config.mode, data.structure, is_for_units(learner, training, data))
    if config.mode != "suggest":
        return functools.partial(identify, config, fitting, data, subject, record, forecast)
    sampler = component(config.sampler, "sampler")
    check_sampler(sampler, subject)
    return functools.partial(suggest, config, fitting, sampler, data, subject, record)


def _smooth(model: Result, data: Measurements, record: Record) -> Metrics:
    with record.stage("smooth"):
        table = smoothed_table(model.state_space, data.tracks)
    with record.stage("write"):
        write_table(table, record.folder / "smoothed.csv")
    return {"n_observations": data.tracks.observations, "reading": data.notes}


def _forecast(config: Config, model: Result, forecast: Forecast, record: Record) -> Metrics:
    record.result = replace(model, reading=reading_of(forecast.data))
    metrics = forecast.write(model, record)
    report(config, record, metrics, functools.partial(forecast.figures, model))
    return metrics


def _train(config: Config, plan: Plan, record: Record) -> Metrics:
    last, trace = train(config, plan, record)
    fit = last.situation.fit
    if fit.misfit and fit.misfit > POOR_MISFIT and not fit.estimate:
        log.warning(
            "The residuals are %.3g times what noise explains, so the model is only rough. "
            "A shorter design.horizon or a smaller domain may help.",
            fit.misfit,
        )
    metrics = fit.metrics() | {"misfit": fit.misfit, "n_rounds": last.number}
    observations = last.starts * plan.design.paths * (len(plan.design.times) - 1)
    metrics |= {"n_starts": last.starts, "n_observations": observations}
    metrics |= divergence_metrics(last.data)
    starts = place(last.situation.box, last.situation.starts)
    metrics["design"] = design_metrics(plan.design, plan.subject.system, starts)
    if noises_are_confounded(last.situation.model) and not plan.design.common_noise:
        metrics["unidentified"] = CONFOUNDED
        log.warning("%s", CONFOUNDED)
    result = Result(last.situation.model, fit.estimate)
    return evaluate(config, plan.subject, result, record, metrics, trace)
