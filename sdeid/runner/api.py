"""`sdeid.fit`: what `data=` does, from Python."""

import time
import warnings
from dataclasses import replace
from os import PathLike
from typing import Any

from sdeid.data.measurements import Measurements, Source
from sdeid.errors import FitWarning, require_count, unknown
from sdeid.learners.base import Training
from sdeid.result.result import Result
from sdeid.result.views import as_json
from sdeid.runner.assessing import assessed, result_of
from sdeid.runner.choices import (
    MODEL_KEYS,
    TRANSITION_KEYS,
    build_families,
    build_learner,
    field_names,
    is_module,
)
from sdeid.runner.fitting import Fitting, fit_measurements
from sdeid.runner.schema import given
from sdeid.runner.snapshots import LAYOUT, SnapshotData


def fit(model_keys: dict[str, Any], settings: dict[str, Any]) -> Result:
    """`settings` holds every named argument of `sdeid.fit`."""
    if strays := set(model_keys) - MODEL_KEYS:
        raise unknown("keyword", min(strays), {*MODEL_KEYS, *settings})
    source = Source(**{key: settings[key] for key in field_names(Source)})
    for key in ("hamiltonian", "forces", "potential"):  # each may be the part itself
        if isinstance(part := getattr(source, key), str | list | dict) or is_module(part):
            model_keys, source = model_keys | {key: part}, replace(source, **{key: True})  # type: ignore[arg-type]
    usual = "spinode" if source.layout == LAYOUT else "transition"
    settings = settings | {"learner": settings["learner"] or usual}
    own = {key: settings[key] for key in sorted(TRANSITION_KEYS)}
    learner = build_learner(settings["learner"], given(own))
    require_count("seed", settings["seed"], least=0, most=2**62)
    families = build_families(settings["model"], model_keys, source.hamiltonian, settings["seed"])
    training = Training(families, seed=settings["seed"])
    began = time.perf_counter()
    data = SnapshotData.of(source, learner, families[0]) or Measurements.of(source)
    read, device = time.perf_counter(), str(settings["device"])
    if isinstance(data, SnapshotData):
        result, metrics = data.fitted(data.fitting(learner, training, device))
        fitted, warning = time.perf_counter(), data.warning(result.model, metrics["misfit"])
    else:
        fit = fit_measurements(Fitting.checked(learner, training, device, data.structure), data)
        fitted, metrics = time.perf_counter(), fit.metrics()
        result = assessed(result_of(fit, data), data, training.seed).result
        verdict = result.assessment and result.assessment.verdict
        warning = verdict.text if verdict and verdict.problems else None
    if warning:
        warnings.warn(warning, FitWarning, stacklevel=3)
    run = {
        "status": "finished",
        "system": None,
        "learner": str(settings["learner"]),
        "overrides": {key: str(value) for key, value in (given(own) | model_keys).items()},
        "seed": training.seed,
        "data": str(source.data) if isinstance(source.data, str | PathLike) else None,
        **metrics,
        "seconds": {
            "read": read - began,
            "fit": fitted - read,
            "evaluate": time.perf_counter() - fitted,
        },
    }
    return replace(result, run=as_json(run))
