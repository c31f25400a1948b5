"""Recover an even clock from stamps that were rounded."""

import numpy as np

from sdeid.data.digits import last_digit
from sdeid.data.reading.ordering import lengths_of

_EXACT = 1e-7  # of a step: smaller differences are those of floats
_FINE = 0.2  # of a step: rounding below this cannot be mistaken for a dropped frame


def usual_step(steps: np.ndarray) -> float:
    return float(np.quantile(steps[steps > 0], 0.5, method="lower"))


def even_clock(
    times: np.ndarray, first: np.ndarray, origin: float
) -> tuple[np.ndarray, float] | None:
    """The times and step of the even clock that rounds to `times`, if there is one."""
    steps, inside = np.diff(times), ~first[1:]
    usual, has_repeats = usual_step(steps[inside]), (steps[inside] == 0).mean() > 0.02
    is_off = inside & (np.abs(steps - usual) > _EXACT * usual)
    if not is_off.any():
        return None
    grain = last_digit(times, usual, origin)
    grain = np.maximum(grain, steps[steps > 0].min()) if has_repeats else grain
    regular = inside & (np.abs(steps - usual) <= 1.01 * np.maximum(grain[1:], usual * (steps == 0)))
    regular &= steps < 1.5 * np.maximum(grain[1:], usual) if has_repeats else True
    starts, lengths = lengths_of(np.r_[True, ~regular])
    # Steps of 1 and 2 may be dropped frames. Rounding is not rare, and holds over long runs.
    is_common = (is_off & regular).sum() > 0.1 * inside.sum() or (steps[inside] == 0).any()
    is_clear = grain.max() <= _FINE * usual or (is_common and lengths.max() >= 15)
    if not (is_clear and (is_off & regular).any() and regular.sum() > inside.sum() / 2):
        return None

    # Fit one slope to all the runs between gaps, each with its own intercept.
    ticks, weights = np.arange(len(times)) - starts.repeat(lengths), grain**-2
    middles = np.add.reduceat(weights * ticks, starts) / np.add.reduceat(weights, starts)
    levers = weights * (ticks - middles.repeat(lengths))
    fitted = float(levers @ (times - times[starts].repeat(lengths)) / (levers @ ticks))
    for step in (*_simpler(fitted, grain.max() / lengths.max()), fitted):
        reach = (0.55 if step == fitted else 0.5005) * grain
        earliest = np.maximum.reduceat(times - step * ticks - reach, starts)
        latest = np.minimum.reduceat(times - step * ticks + reach, starts)
        if step > 0 and (earliest <= latest).all():
            begins = (earliest + latest - (earliest + latest).min()) / (2 * step)
            is_whole = np.abs(begins - begins.round()) < grain[starts] / step
            even = step * (ticks + np.where(is_whole, begins.round(), begins).repeat(lengths))
            return (even, step) if (np.diff(even)[inside] > 0).all() else None
    return None


def _simpler(step: float, tolerance: float) -> list[float]:
    """Steps or rates of few digits, such as 1/30, that lie within the tolerance."""
    forms = [f".{digits}g" for digits in range(1, 5) if step > 0]
    near = [s for f in forms for s in (float(format(step, f)), 1 / float(format(1 / step, f)))]
    return [candidate for candidate in dict.fromkeys(near) if abs(candidate - step) <= tolerance]
