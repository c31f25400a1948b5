"""`sdeid.fit`: what `data=` does, from Python."""

from dataclasses import replace
from typing import Any

from sdeid.analysis.appraisal import Appraisal
from sdeid.analysis.diagnostics import Diagnostics
from sdeid.errors import unknown
from sdeid.learners.base import Training
from sdeid.models.fitted import FittedSDE
from sdeid.runner.choices import MODEL_KEYS, build_families, build_learner
from sdeid.runner.fitting import Fitting, fit_measurements
from sdeid.runner.measurements import Measurements, Source
from sdeid.runner.schema import given


def fit(source: Source, settings: dict[str, Any], model_keys: dict[str, Any]) -> FittedSDE:
    """`settings` holds the learner, the model, the seed, the device and the learner's keys."""
    if strays := set(model_keys) - MODEL_KEYS:
        raise unknown("keyword", min(strays), {*MODEL_KEYS, *settings, *vars(source)})
    if isinstance(source.hamiltonian, str):
        model_keys = model_keys | {"hamiltonian": source.hamiltonian}
        source = replace(source, hamiltonian=True)
    own = {key: settings[key] for key in settings.keys() - {"learner", "model", "seed", "device"}}
    learner = build_learner(settings["learner"], given(own))
    training = Training(build_families(settings["model"], model_keys), seed=settings["seed"])
    data = Measurements.of(source)
    fitting = Fitting.checked(learner, training, str(settings["device"]), data.structure)
    fitted = fit_measurements(fitting, data).model
    summary = fitted.summary | {"reading": data.notes}
    if fitted.noise_functions:
        summary |= Diagnostics.of(Appraisal.of(fitted, data.tracks), training.seed).metrics()
    return replace(fitted, summary=summary)
