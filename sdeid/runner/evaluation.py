"""Score a model against the true system, run the analyses, and write the report."""

import logging
from typing import Any

from sdeid.analysis.errors import field_errors, structure_errors
from sdeid.analysis.survey import Findings
from sdeid.report.view import Trace
from sdeid.result.result import Result
from sdeid.runner.answers import answer
from sdeid.runner.black_box import Judge
from sdeid.runner.export import export_equations
from sdeid.runner.plan import Subject
from sdeid.runner.record import Record
from sdeid.runner.reporting import Figures, report
from sdeid.runner.schema import Config
from sdeid.sde.base import SDE

log = logging.getLogger(__name__)

POOR_ERROR = 0.15


def evaluate(
    config: Config,
    subject: Subject,
    result: Result,
    record: Record,
    known: dict[str, Any],
    trace: Trace | None,
) -> dict[str, Any]:
    """Return the metrics, the `known` ones included."""
    if not subject.has_truth:
        return _evaluate_held_out(config, subject, result, record, known, trace)
    with record.stage("evaluate"):
        model, record.result = result.model, result
        export_equations(model, record.folder)
        metrics = field_errors(subject.system, model) | known
        metrics = structure_errors(subject.system, model, subject.view.region) | metrics
        survey = subject.survey.tiny() if config.preset == "smoke" else subject.survey
        findings = survey.of(subject.system, model, config.seed)
        metrics |= findings.metrics() | answer(config, record)
    worst = max(metrics["drift_error"], metrics.get("covariance_error", 0))
    if worst > POOR_ERROR and config.preset != "smoke":
        log.warning(
            "The drift or G is off by %.0f%% over the domain. More starts, a shorter "
            "design.horizon or another learner may help.",
            100 * worst,
        )
    for text in findings.beyond_data:
        log.warning("Beyond the data: %s", text)
    report(
        config, record, metrics, lambda: _figures(config, subject, model, record, findings, trace)
    )
    return metrics


def _evaluate_held_out(
    config: Config,
    subject: Subject,
    result: Result,
    record: Record,
    known: dict[str, Any],
    trace: Trace | None,
) -> dict[str, Any]:
    with record.stage("evaluate"):
        model, record.result = result.model, result
        export_equations(model, record.folder)
        held_out = Judge(config, subject, record.folder).compare(model)
        metrics = (held_out.metrics() if held_out else {}) | known | answer(config, record)
    if not held_out and config.run:
        log.warning("The run kept no held-out paths. To score it, add system.simulator=<name>.")
    excess = metrics.get("held_out_error", 0) - metrics.get("held_out_floor", 0)
    if not excess < POOR_ERROR and config.preset != "smoke":
        log.warning(
            "The model misses the held-out paths' mean displacement by %.0f%%. More starts, a "
            "shorter design.horizon or another learner may help.",
            100 * metrics["held_out_error"],
        )

    def figures() -> Figures:
        from sdeid.report.held_out import held_out_figure

        yield from _course(subject.system, record, trace, model)
        if held_out:
            yield "held_out", held_out_figure(held_out, model.structure.states)

    report(config, record, metrics, figures)
    return metrics


def _course(system: SDE, record: Record, trace: Trace | None, drawn: SDE | None = None) -> Figures:
    from sdeid.report import history

    if record.history:
        stages, losses = ([row[key] for row in record.history] for key in ("stage", "loss"))
        yield "loss", history.loss_figure(stages, losses)
    if trace:
        yield "sampling", history.sampling_figure(system, trace, drawn)


def _figures(
    config: Config,
    subject: Subject,
    model: SDE,
    record: Record,
    findings: Findings,
    trace: Trace | None,
) -> Figures:
    from sdeid.report import analyses, perturbation
    from sdeid.report.comparison import Comparison

    yield from _course(subject.system, record, trace)
    if deviation := config.design.get("perturbation"):
        horizon = config.design.get("horizon") or subject.design.horizon
        where = subject.system, subject.view.start, horizon
        yield "moments", perturbation.moments_figure(*where, deviation, config.seed)
    models = {str(record.labels["learner"]): model}
    yield from Comparison(subject.system, models, subject.view, config.seed).figures()
    yield from analyses.figures(findings, model.structure.states)
