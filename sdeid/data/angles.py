"""Periodic states that were recorded wrapped: noticing them, and undoing their wrapping."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from sdeid.data.tracks import Tracks

DEGREES = 360.0
STANDARD_TURNS = (math.tau, DEGREES)


def wrapping_period(tracks: Tracks, state: int, may_be_angle: bool = True) -> float | None:
    """The width of the range that a state leaps across between small steps, if it does.

    The period is a little more than that. It is the standard or the roundest number that fits.
    """
    values = tracks.states[state]
    steps = values.diff()[~tracks.first[1:]].abs()
    span = float(values.nan_to_num(-math.inf).max() - values.nan_to_num(math.inf).min())
    leaps, strides = int((steps > 0.75 * span).sum()), int((abs(steps / span - 0.5) < 0.25).sum())
    # A signal that switches between two levels leaps too, but it does not fill the range.
    middle = (values - values.nan_to_num(math.inf).min() - span / 2).abs() < span / 4
    # The rows around the leaps lie within a step of the ends, so their gaps shrink as 1 / leaps.
    slack = 10 * float(steps.nanmedian()) / max(1, leaps) + 1e-9 * span
    for turn in STANDARD_TURNS if may_be_angle and leaps > 2 + strides else ():
        if 0.9 * turn < span < 1.15 * turn and _could_fill(values, turn, slack):
            return turn
    if leaps <= 10 + 10 * strides or middle.sum() < len(values) / 20:
        return None
    digits = -math.floor(math.log10(span))
    while not -1e-9 * span <= round(span + slack / 2, digits) - span <= slack:
        digits += 1
    return round(span + slack / 2, digits)


def _could_fill(values: Tensor, turn: float, slack: float) -> bool:
    """Whether values that wrap around could have this period, and are no box of a similar side.
    They may fall short of it by their rounding, and noise may take a thin tail beyond it."""
    values = values[values.isfinite()].sort().values
    beyond, gaps = float(values[-1] - values[0]) - turn, values.diff()
    if beyond <= slack:
        return -beyond <= 2 * slack + 1.01 * float(gaps[gaps > 0].median())
    depths = (values - values[0]).minimum(values[-1] - values)
    return bool((depths < beyond / 4).sum() <= 3 + (depths < beyond / 2).sum() / 3)


def unwrapped(tracks: Tracks, periods: dict[int, float]) -> Tracks:
    """With each of these states continued by the shorter way round, if it was wrapped."""
    states = tracks.states.clone() if periods else tracks.states
    for j, period in periods.items():
        present = states[j].isfinite()
        values = states[j, present]
        if values.max() - values.min() < 1.25 * period:
            turns = (values.diff(prepend=values[:1]) / period).round().cumsum(0)
            owners = tracks.first.cumsum(0)[present]
            heads = torch.searchsorted(owners, owners)
            states[j, present] = values - period * (turns - turns[heads])
    return replace(tracks, states=states)
