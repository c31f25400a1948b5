"""Give each row its time, from the stamps, from dt, or from both."""

from typing import Any

import numpy as np

from sdeid.data.reading import limits, repeats
from sdeid.data.reading.ordering import Rows, lengths_of
from sdeid.data.reading.roles import Roles
from sdeid.data.reading.rounding import even_clock, usual_step
from sdeid.data.reading.stamps import Stamps
from sdeid.data.reading.table import Options, Table
from sdeid.errors import SdeidError, require_positive

_LONGEST_HOLIDAY = 7  # days from one working day to the next
_PAUSE = 5  # usual steps, where the steps are uneven anyway


def interval(dt: Any) -> float | None:
    """The value of dt=, which may be arithmetic such as 1/252."""
    if dt is None:
        return None
    if isinstance(dt, str):
        from sdeid.sde.formulas import parse  # late: SymPy is slow to import

        dt = float(parse(dt, {}, "dt"))
    require_positive("dt", dt)
    return float(dt)


def set_times(rows: Rows, roles: Roles, options: Options, table: Table) -> float:
    """Return the time on the file's clock at which the rows' times are zero."""
    stamps, dt = roles.stamps, options.dt
    if dt is None and (stamps is None or stamps.is_counter):
        cause, key = f"Found no times in {table.name}.", ""
        if stamps:
            cause, key = f"In {table.name}, {stamps} counts rows.", stamps.columns[0].key
        raise SdeidError(
            f"{cause} Give the time between rows, as in dt=0.01, or name a time column: "
            f"columns.time={key}"
        )
    if stamps is None:
        rows.times *= dt
        table.notes.insert(0, f"Time: dt = {dt:.6g} a row.")
        return 0.0
    own = f"{stamps}, in {stamps.unit}" if stamps.unit else stamps
    table.notes.insert(
        0, f"Time: dt = {dt:.6g}, in the order of {stamps}." if dt else f"Time: {own}."
    )
    repeats.separate(rows, roles, table)
    limits.require_steps(rows.first, table.name, options.for_fit)
    moves = (np.diff(rows.times)[~rows.first[1:]] > 0).any()
    may_be_rounded = moves and not stamps.is_counter and not stamps.is_calendar
    may_be_rounded = may_be_rounded and not repeats.are_close(rows, roles, table)
    if may_be_rounded and (even := even_clock(rows.times, rows.first, stamps.origin)):
        if np.abs(even[0] - rows.times).max() > 1e-3 * even[1]:
            table.notes.append(f"The stamps look rounded. Took even steps of {even[1]:.6g}.")
        rows.times = even[0]
    if dt is None or stamps.is_counter:
        repeats.keep_as_measurements(rows, roles, table)
    return stamps.origin if dt is None else _apply(dt, rows, stamps, table)


def _apply(dt: float, rows: Rows, stamps: Stamps, table: Table) -> float:
    """Make each usual step one dt, and return the origin in that unit.

    A gap keeps its multiple of dt, or else ends the track.
    """
    steps, inside = np.diff(rows.times), ~rows.first[1:]
    steps = steps if steps[inside].any() else np.ones(len(steps))
    usual = float(steps[inside].min()) if stamps.is_counter else usual_step(steps[inside])
    if stamps.is_counter and usual != 1:
        table.notes.append(f"Took {usual:g} counts of {stamps} for one dt.")
    ratios = steps / usual
    multiples = ratios.round().clip(min=1)
    is_single, is_whole = ratios < 1.5, np.abs(ratios - multiples) < 0.15
    if stamps.skips_weekends:
        is_single, is_whole[:] = steps < _LONGEST_HOLIDAY + 0.5, False
        table.notes.append("Weekends and holidays count as no time.")
    elif (steps[inside] == 0).any():  # how many rows a gap in such stamps hides is unknown
        is_whole[:] = False
    elif is_whole[inside].mean() < 0.7:
        is_single, is_whole[:] = ratios < _PAUSE, False
        table.notes.append(f"The steps of {stamps} are uneven, and dt overrides them.")
    table.note(f"Kept {{}} in {stamps} as multiples of dt.", inside & ~is_single & is_whole, "gap")
    cuts = inside & ~is_single & ~is_whole
    table.note(f"Cut the tracks at {{}} in {stamps}.", cuts, "pause")
    ticks = np.r_[0, np.where(is_single, 1, multiples).cumsum()]
    starts, lengths = lengths_of(rows.first)
    offsets = (rows.times[starts] / usual).round() - ticks[starts]
    rows.times = dt * (ticks + offsets.repeat(lengths))
    rows.first[1:] |= cuts
    return 0.0 if stamps.skips_weekends else stamps.origin * dt / usual
