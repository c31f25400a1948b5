"""`sdeid.fit`: what `data=` does, from Python."""

from dataclasses import fields, replace
from typing import Any

from omegaconf import OmegaConf

from sdeid.analysis.appraisal import Appraisal
from sdeid.analysis.diagnostics import Diagnostics
from sdeid.errors import SdeidError, unknown
from sdeid.models.fitted import FittedSDE
from sdeid.models.formula import Formulas
from sdeid.models.mlp import MLP
from sdeid.models.smooth import Smooth
from sdeid.models.sparse import Sparse
from sdeid.runner.identify import fit_measurements
from sdeid.runner.measurements import Measurements, Source
from sdeid.runner.options import read_option
from sdeid.runner.plan import Fitting
from sdeid.runner.schema import Choices, given


def fit(source: Source, settings: dict[str, Any], model_keys: dict[str, Any]) -> FittedSDE:
    """`settings` holds the learner, the model, the seed, the device and the instrument's keys."""
    keys = {entry.name for family in (Formulas, Sparse, Smooth, MLP) for entry in fields(family)}
    if strays := set(model_keys) - keys:
        raise unknown("keyword", min(strays), {*keys, *settings, *vars(source)})
    if isinstance(source.hamiltonian, str):
        model_keys = model_keys | {"hamiltonian": source.hamiltonian}
        source = replace(source, hamiltonian=True)
    formula = {"drift", "diffusion", "hamiltonian"} & set(model_keys)
    model = settings["model"] or ("formula" if formula else "sparse" if model_keys else "auto")
    groups = {"learner": settings["learner"], "model": model, "optimizer": "lm"}
    options = {group: read_option(group, name) for group, name in groups.items()}
    instrument = {key: settings[key] for key in ("order", "exposure", "measurement_noise")}
    if given(instrument) and "order" not in options["learner"]:
        raise SdeidError(f"{min(given(instrument))} applies only to learner='transition'.")
    tree = OmegaConf.create(options | dict.fromkeys(instrument) | {"preset": "default"})
    chosen: Any = OmegaConf.to_container(tree, resolve=True)
    choices = Choices(
        settings["seed"],
        str(settings["device"]),
        chosen["learner"] | given(instrument),
        chosen["model"] | model_keys,
        chosen["optimizer"],
    )
    data = Measurements.of(source)
    fitted = fit_measurements(Fitting.of(choices, data.structure), data).model
    summary = fitted.summary | {"reading": data.notes}
    if fitted.noise_functions:
        summary |= Diagnostics.of(Appraisal.of(fitted, data.tracks), choices.seed).metrics()
    return replace(fitted, summary=summary)
