"""Fit a user's data, or set a saved model against them, and report with no truth to lean on."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch

from sdeid.analysis.appraisal import Appraisal
from sdeid.analysis.diagnostics import Diagnostics
from sdeid.analysis.errors import field_errors, hamiltonian_errors
from sdeid.analysis.stable_states import stable_states
from sdeid.learners.equations import Progress
from sdeid.models.fitted import FittedSDE
from sdeid.runner.export import export_equations
from sdeid.runner.measurements import Measurements
from sdeid.runner.plan import Fitting, Subject
from sdeid.runner.record import Record
from sdeid.runner.reporting import Figures, report
from sdeid.runner.schema import Config

Metrics = dict[str, Any]


def fit_measurements(fitting: Fitting, data: Measurements, final: bool = True) -> Progress:
    tracks = data.tracks.to(fitting.device)
    fit = fitting.learner.fit(tracks, data.structure, fitting.training, final=final)
    summary = fit.model.summary | {"step": float(tracks.steps.median())}
    return fit._replace(model=replace(fit.model.to("cpu"), summary=summary))


def identify(
    config: Config, fitting: Fitting, data: Measurements, subject: Subject | None, record: Record
) -> Metrics:
    record.show_reading(data.notes)  # before the fit, so that a misread file is not waited for
    with record.stage("fit"):
        training = replace(fitting.training, report=record.note)
        fit = fit_measurements(replace(fitting, training=training), data)
        record.model = fit.model
        record.save()
    return appraise(config, fit.model, data, subject, record, {"loss": fit.loss})


def appraise(
    config: Config,
    model: FittedSDE,
    data: Measurements,
    subject: Subject | None,
    record: Record,
    known: Metrics,
) -> Metrics:
    """`subject` is the true system, if the command named one beside the data."""
    with record.stage("evaluate"):
        metrics = known | data_metrics(data) | export_equations(model, record.folder)
        metrics |= instrument_metrics(model)
        if subject and subject.system.structure.states == model.structure.states:
            metrics |= field_errors(subject.system, model)
            if model.structure.hamiltonian:
                metrics |= hamiltonian_errors(subject.system, model, subject.view.region)
        appraisal = Appraisal.of(model, data.tracks)
        metrics["misfit"] = float(appraisal.innovations.mean_square())
        metrics["stable_states"] = stable = stable_states(appraisal, config.seed)
        diagnostics = Diagnostics.of(appraisal, config.seed) if model.noise_functions else None
        if diagnostics:
            unseen = config.mode == "evaluate" and "data" in record.labels["overrides"]
            metrics["held_out_score"] = appraisal.gain() if unseen else appraisal.held_out()
            metrics |= diagnostics.metrics()
        else:  # with no noise there is nothing to measure the residuals by
            metrics["misfit"] = None

    def figures() -> Figures:
        from sdeid.report import measured

        return measured.figures(
            appraisal, diagnostics, stable, data.labels, data.time_unit, config.seed
        )

    report(config, record, metrics, figures)
    return metrics


def data_metrics(data: Measurements) -> Metrics:
    tracks = data.tracks
    return {
        "reading": data.notes,
        "time_unit": data.time_unit,
        "n_tracks": tracks.starts,
        "n_starts": len(distinct_starts(data)),
        "n_observations": tracks.observations,
    }


def distinct_starts(data: Measurements) -> torch.Tensor:
    """(starts, variables)."""
    return torch.from_numpy(np.unique(data.tracks.beginnings().T.nan_to_num().numpy(), axis=0))


def instrument_metrics(model: FittedSDE) -> Metrics:
    keys = "order", "measurement_noise", "measurement_noise_error", "exposure", "exposure_error"
    return {key: model.summary[key] for key in keys if key in model.summary}
