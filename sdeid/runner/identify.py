"""Fit a user's data, or set a saved model against them, and report with no truth to lean on."""

from dataclasses import replace
from typing import Any

from sdeid.analysis.errors import field_errors, structure_errors
from sdeid.data.measurements import Measurements
from sdeid.learners.snapshots import misfit_of
from sdeid.result.result import Result
from sdeid.runner.answers import answer
from sdeid.runner.assessing import assessed, reading_of, result_of
from sdeid.runner.export import export_equations
from sdeid.runner.fitting import Fitting, fit_measurements
from sdeid.runner.forecast import Forecast
from sdeid.runner.plan import Subject
from sdeid.runner.record import Record, log
from sdeid.runner.reporting import Figures, report
from sdeid.runner.schema import Config
from sdeid.runner.snapshots import SnapshotData
from sdeid.saving import write_table
from sdeid.sde.structure import MAX_DENSE

Metrics = dict[str, Any]


def identify(
    config: Config,
    fitting: Fitting,
    data: Measurements,
    subject: Subject | None,
    record: Record,
    forecast: Forecast | None = None,
) -> Metrics:
    record.show_reading(data.notes)  # before the fit, so that a misread file is not waited for
    with record.stage("fit"):
        training = replace(fitting.training, report=record.note)
        fit = fit_measurements(replace(fitting, training=training), data)
        record.model = result = result_of(fit, data)
        record.save()
        for name, table in result.tables.items():
            write_table(table, record.folder / f"{name}.csv")
    metrics = fit.metrics() | (forecast.write(result, record) if forecast else {})
    return appraise(config, result, data, subject, record, metrics, forecast)


def appraise(
    config: Config,
    result: Result,
    data: Measurements,
    subject: Subject | None,
    record: Record,
    metrics: Metrics,
    forecast: Forecast | None = None,
) -> Metrics:
    """`subject` is the true system, if the command named one beside the data."""
    with record.stage("evaluate"):
        model = result.model
        export_equations(model, record.folder)
        if (
            subject
            and subject.has_truth
            and model.structure.dimension <= MAX_DENSE  # its G on the grid would not fit in memory
            and subject.system.structure.states == model.structure.states
        ):
            metrics = metrics | field_errors(subject.system, model)
            metrics |= structure_errors(subject.system, model, subject.view.region)
        unseen = config.mode == "evaluate" and "data" in record.labels["overrides"]
        result = replace(result, reading=reading_of(data))
        record.result, checked = assessed(result, data, config.seed, unseen)
        metrics = metrics | answer(config, record)

    def figures() -> Figures:
        from sdeid.figures import overview
        from sdeid.figures.scene import Evidence, Scene

        assert record.result
        outlook = forecast.last if forecast else None
        evidence = Evidence(data, record.result.forecaster, checked, outlook)
        return overview.figures(Scene(record.result, evidence, config.seed))

    report(config, record, metrics, figures)
    return metrics


def identify_snapshots(
    config: Config,
    given: Fitting | Result,
    data: SnapshotData,
    subject: Subject | None,
    record: Record,
) -> dict[str, Any]:
    """Fit the snapshots, or set a saved model against them."""
    record.show_reading(data.notes)
    if isinstance(given, Fitting):
        with record.stage("fit"):
            training = replace(given.training, report=record.note)
            result, metrics = data.fitted(replace(given, training=training))
            record.model = result
            record.save()
    else:
        result = Result(given.model, reading=data.reading)
        metrics = {"misfit": misfit_of(given.model, data.snapshots)}
    with record.stage("evaluate"):
        model, record.result = result.model, result
        metrics |= answer(config, record)
        export_equations(model, record.folder)
        if subject and subject.has_truth:
            metrics |= field_errors(subject.system, model)
    if warning := data.warning(model, metrics["misfit"]):
        log.warning("%s", warning)

    def figures() -> Figures:
        from sdeid.report.snapshots import snapshots_figure

        yield "snapshots", snapshots_figure(model, data.snapshots, data.labels)

    report(config, record, metrics, figures)
    return metrics
