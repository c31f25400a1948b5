"""Results from files of format versions 1 and 2, which hold a model with a plain `summary`."""

from typing import Any

from sdeid.analysis.assessment import Assessment
from sdeid.analysis.verdict import Verdict
from sdeid.learners.estimate import Estimate
from sdeid.models.fitted import FittedSDE
from sdeid.result.result import Reading, Result
from sdeid.statespace.observation import MeasurementNoise, MotionBlur, ObservationModel


def from_summary(model: FittedSDE, summary: dict[str, Any]) -> Result:
    reading = None
    if "step" in summary:
        reading = Reading(tuple(summary.get("reading", ())), summary["step"])
    return Result(model, _estimate(summary), reading, _assessment(summary))


def _estimate(summary: dict[str, Any]) -> Estimate | None:
    if "order" not in summary:
        return None
    deviations, spreads = summary["measurement_noise"], summary["measurement_noise_error"]
    fitted = tuple(j for j, spread in enumerate(spreads) if spread)
    observation, errors = ObservationModel(), [2 * deviations[j] * spreads[j] for j in fitted]
    if any(deviations):
        observation = observation.with_part(
            MeasurementNoise(tuple(s * s for s in deviations), fitted)
        )
    if exposure := summary["exposure"]:
        error = summary["exposure_error"]
        longest = max(exposure, summary.get("step", 0)) if error else 0.0
        observation = observation.with_part(MotionBlur(exposure, longest))
        errors += [error] if error else []
    rivals = tuple(map(tuple, summary["rivals"]))
    return Estimate(
        observation, tuple(errors), (), summary["order"], summary["converged"], True, rivals
    )


def _assessment(summary: dict[str, Any]) -> Assessment | None:
    if "verdict" not in summary:
        return None
    verdict = Verdict(
        summary["verdict"],
        tuple(summary["problems"]),
        tuple(map(tuple, summary["residual_autocorrelation"])),
        tuple(summary["residual_kurtosis"]),
        summary["residual_tail_share"],
        tuple((lag["stride"], lag["drift"], lag["covariance"]) for lag in summary["lag_stability"]),
        tuple(summary["noise_by_period"]),
    )
    return Assessment(verdict=verdict)
