"""The observation model that the user states, or that the recorded values show without a fit."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from sdeid.data import sensors
from sdeid.data.tracks import Tracks
from sdeid.errors import SdeidError, is_number
from sdeid.statespace.model import StateSpaceModel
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
    parts, grains = list(_errors(tracks, noise)), _grains(tracks, resolution)
    if any(grains):
        parts.append(Rounding(tuple(grains), tuple(tracks.states.nanmedian(1).values.tolist())))
    if clipping in AUTO:
        limits = (sensors.limits(tracks, j, grain) for j, grain in enumerate(grains))
        lows, highs = zip(*limits, strict=True)
        if any(limit is not None for limit in lows + highs):
            parts.append(Clipping(lows, highs))
    return ObservationModel((*parts, MotionBlur(exposure)) if exposure else tuple(parts))


def start_within_grains(model: StateSpaceModel, tracks: Tracks) -> StateSpaceModel:
    """With the initial G lowered, where steps are shorter than the grain. The changes' mean square
    is then the grain times a step's mean length, and far more than a step's variance."""
    rounding, noise = model.observation.get(Rounding), model.sde.noise_functions
    if not (rounding and noise) or model.sde.structure.known:
        return model
    sizes, functions = tracks.changes().square().nanmean(1).tolist(), list(noise)
    for j, (size, grain) in enumerate(zip(sizes, rounding.grains, strict=True)):
        if (share := math.pi / 2 * size) < grain**2:
            own = functions[j * (j + 3) // 2]
            functions[j * (j + 3) // 2] = replace(own, theta=own.theta * share / grain**2)
    return replace(model, sde=model.sde.with_functions(functions, "noise"))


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


def _grains(tracks: Tracks, resolution: Any) -> list[float]:
    if resolution in AUTO:
        return [sensors.grain(tracks, j) for j in range(len(tracks.states))]
    return _for_each_state(tracks, "resolution", resolution or 0, "the grain of the values")


def _for_each_state(tracks: Tracks, key: str, stated: Any, meaning: str) -> list[float]:
    values = stated if isinstance(stated, list | tuple) else [stated] * len(tracks.states)
    if len(values) != len(tracks.states) or not all(is_number(v) and v >= 0 for v in values):
        raise SdeidError(
            f"{key} is {stated}. Give {meaning}, or a list with one for each state; "
            "or leave it out, and it is estimated."
        )
    return [float(value) for value in values]
