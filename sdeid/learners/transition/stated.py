"""The observation model that the user states, or that the recorded values show without a fit."""

from collections.abc import Iterator
from typing import Any

from sdeid.data import sensors
from sdeid.data.tracks import Tracks
from sdeid.errors import SdeidError, is_number
from sdeid.statespace.observation import (
    Clipping,
    MeasurementNoise,
    MotionBlur,
    Observation,
    ObservationModel,
    Rounding,
    RowErrors,
)

AUTO = (None, "auto")


def stated_observation(
    tracks: Tracks, noise: Any, exposure: float | None, resolution: Any, clipping: Any
) -> ObservationModel:
    """Rounding and clipping turn a row's density into a probability, so the selector could not
    compare models with and without them. Every candidate has them."""
    if clipping not in (*AUTO, False):
        raise SdeidError(f"clipping is {clipping}. Set it to auto or false.")
    if exposure and exposure > 1.001 * tracks.usual_step:
        raise SdeidError(
            f"exposure={exposure:g} is longer than the step, {tracks.usual_step:g}. "
            "Give it in the units of the time."
        )
    parts = [*_errors(tracks, noise), *_rounding(tracks, resolution)]
    if clipping in AUTO:
        lows, highs = zip(
            *(sensors.limits(tracks, j) for j in range(len(tracks.states))), strict=True
        )
        if any(limit is not None for limit in lows + highs):
            parts.append(Clipping(lows, highs))
    return ObservationModel((*parts, MotionBlur(exposure)) if exposure else tuple(parts))


def _errors(tracks: Tracks, stated: Any) -> Iterator[Observation]:
    if tracks.errors is not None:
        yield RowErrors(tuple(tracks.errors.square().nanmedian(1).values.tolist()))
    deviations = _for_each_state(tracks, "measurement_noise", stated or 0, "its standard deviation")
    variances, repeated = tracks.times.new_tensor(deviations).square(), tracks.steps == 0
    if variances.any():
        if (2 * variances > 1.3 * tracks.changes().square().nanmean(1)).any():
            raise SdeidError(
                f"measurement_noise={stated} is more than the data change from row to row. "
                "Give it in the states' units, or leave it out."
            )
        yield MeasurementNoise(tuple(variances.tolist()))
    elif tracks.errors is None and repeated.any():  # two values at one time differ by errors alone
        variances = tracks.changes()[:, repeated].square().nanmean(1).nan_to_num() / 2
        if variances.any() and stated is not None:
            raise SdeidError(
                "Rows with the same time differ, so there is measurement noise. "
                "Leave out measurement_noise, or give its size."
            )
        if variances.any():
            yield MeasurementNoise(tuple(variances.tolist()), tuple(range(len(variances))))


def _rounding(tracks: Tracks, resolution: Any) -> Iterator[Observation]:
    if resolution in AUTO:
        grains = [sensors.grain(tracks, j) for j in range(len(tracks.states))]
    else:
        grains = _for_each_state(tracks, "resolution", resolution or 0, "the grain of the values")
    if any(grains):
        yield Rounding(tuple(grains), tuple(tracks.states.nanmedian(1).values.tolist()))


def _for_each_state(tracks: Tracks, key: str, stated: Any, meaning: str) -> list[float]:
    values = stated if isinstance(stated, list | tuple) else [stated] * len(tracks.states)
    if len(values) != len(tracks.states) or not all(is_number(v) and v >= 0 for v in values):
        raise SdeidError(
            f"{key} is {stated}. Give {meaning}, or a list with one for each state; "
            "or leave it out, and it is estimated."
        )
    return [float(value) for value in values]
