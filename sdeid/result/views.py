"""The parts of a result, as sentences and as metrics."""

import math
from dataclasses import asdict
from typing import Any

from sdeid.chance import Z95
from sdeid.learners.estimate import Estimate
from sdeid.models import printing
from sdeid.models.fitted import FittedSDE
from sdeid.models.formula import Formula
from sdeid.models.mlp import Network
from sdeid.models.module import ModuleFunction
from sdeid.models.stepped import Stepped
from sdeid.models.terms import Terms
from sdeid.result import boundaries, spread, unrecorded
from sdeid.statespace.observation import (
    Clipping,
    MeasurementNoise,
    MotionBlur,
    Rounding,
    RowErrors,
    VaryingNoise,
)

FAMILIES = {
    Terms: "sparse",
    Formula: "formula",
    Network: "mlp",
    Stepped: "steps",
    ModuleFunction: "torch",
}


def families(model: FittedSDE) -> str:
    return "+".join(dict.fromkeys(FAMILIES.get(type(f), "smooth") for f in model.functions()))


def remarks(model: FittedSDE, estimate: Estimate) -> list[str]:
    notes, labels = printing.remarks(model), [own[0] for _, own in printing.labelled(model)]
    for k, term, other in estimate.rivals:
        notes.append(f"In {labels[k]}, {other} would fit almost as well as {term}.")
    if not estimate.confined:
        notes.append(
            "The drift turns outward just beyond the data, so simulated paths can explode."
        )
    return notes + unrecorded.readings(model, estimate.order == 2)


def parts(model: FittedSDE, estimate: Estimate) -> list[str]:
    structure, found = model.structure, estimate_metrics(model, estimate)
    lines = unrecorded.sentences(model, estimate.order == 2)
    if any(noise := found["measurement_noise"]):
        values = ", ".join(map(_measured, noise, found["measurement_noise_error"]))
        lines.append(f"Measurement noise, as a standard deviation: {values}. It is not part of G.")
    if found["varying_noise"]:
        lines.append("The measurement noise varies with the state. That figure is its usual size.")
    if estimate.observation.get(RowErrors):
        lines.append("Each value has the error that the file gives beside it.")
    for name, grain in zip(structure.states, found["resolution"], strict=False):
        if grain:
            lines.append(f"{name} was rounded to a grain of {grain:.6g}.")
    for name, limits in found["clipping"].items():
        ends = " and ".join(f"{limit:.6g}" for limit in limits if limit is not None)
        lines.append(f"The sensor of {name} reads no further than {ends}, and {name} goes beyond.")
    if found["exposure"]:
        exposure = _measured(found["exposure"], found["exposure_error"])
        lines.append(f"Motion blur: each value is a mean over a time of {exposure}.")
        noise = estimate.observation.get(MeasurementNoise)
        if found["exposure_error"] and noise and len(noise.fitted) == len(noise.variances):
            lines.append(
                "Only the way G varies tells the blur from the noise, and it leaves the exposure "
                "and G too small. State exposure if you know it."
            )
    for period, error in zip(structure.forcing, estimate.period_errors, strict=True):
        lines.append(f"The process is forced with a period of {_measured(period, error, 9)}.")
    if structure.timed and (structure.trend or structure.forcing):
        lines.append("The model depends on the time t, which is the data's own clock.")
    for name in structure.angles:
        turn = f"{structure.periods[name]:.7g}" if name in structure.periods else "2π"
        lines.append(f"The model is periodic in {name}, with a period of {turn}.")
    lines += boundaries.sentences(structure, estimate.observation)
    return lines + (spread.sentences(estimate.spread) if estimate.spread else [])


def equation_metrics(model: FittedSDE) -> dict[str, Any]:
    constants = printing.constants(model)
    return {
        "convention": "stratonovich" if model.structure.hamiltonian else "ito",
        "equations": printing.equations(model),
        "constants": [c._asdict() | {"determined": c.determined} for c in constants],
    }


def estimate_metrics(model: FittedSDE, estimate: Estimate) -> dict[str, Any]:
    structure, observation = model.structure, estimate.observation
    errors = {type(part): estimate.observation_errors[span] for part, span in observation.spans()}
    recorded = structure.without_hidden(estimate.order == 2).dimension
    noise = observation.get(MeasurementNoise) or MeasurementNoise((0.0,) * recorded)
    deviations = [math.sqrt(variance) for variance in noise.variances]
    noise_errors = dict(zip(noise.fitted, errors.get(MeasurementNoise, ()), strict=True))
    rounding, clipping = observation.get(Rounding), observation.get(Clipping) or Clipping((), ())
    return {
        "order": estimate.order,
        **unrecorded.metrics(model, estimate.order == 2),
        "measurement_noise": deviations,
        "measurement_noise_error": [
            noise_errors.get(j, 0.0) / (2 * s) if s else 0.0 for j, s in enumerate(deviations)
        ],
        "varying_noise": observation.get(VaryingNoise) is not None,
        "resolution": rounding.grains if rounding else (0.0,) * recorded,
        "clipping": clipping.by_state(structure.states),
        "exposure": observation.exposure,
        "exposure_error": sum(errors.get(MotionBlur, ()), 0.0),
        "period": _one_or_all(structure.forcing),
        "period_error": _one_or_all(estimate.period_errors),
        "trend": structure.timed and structure.trend,
        "periodic": {name: structure.period(name) for name in structure.angles},
        **boundaries.metrics(structure, observation),
        "spread": spread.metrics(estimate.spread) if estimate.spread else {},
        "converged": estimate.converged,
        "criterion": estimate.criterion,
        "candidates": [asdict(trial) for trial in estimate.trials],
        "term_candidates": [asdict(trial) for trial in estimate.term_trials],
    }


def as_json(value: Any) -> Any:
    """JSON has lists for tuples, and no NaN or infinity."""
    if isinstance(value, dict):
        return {key: as_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [as_json(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _one_or_all(values: tuple[float, ...]) -> float | tuple[float, ...] | None:
    return values if len(values) > 1 else next(iter(values), None)


def _measured(value: float, error: float, digits: int = 4) -> str:
    return f"{value:.{digits}g}" + (f" ± {Z95 * error:.2g}" if error else "")
