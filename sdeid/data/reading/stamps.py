"""Find the column that tells the time, and read it as numbers."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from sdeid.data.reading import cells, dates, fields, headings
from sdeid.data.reading.table import FILE, PART, Column, Options, Table, listed
from sdeid.errors import SdeidError

_LOOKED_AT = 20_000  # rows


@dataclass
class Stamps:
    columns: list[Column]  # one, or a date and a time of day
    values: np.ndarray  # less the earliest; NaN where missing
    origin: float  # the earliest; dates count from 1970
    unit: str = ""
    is_counter: bool = False  # it numbers the rows, in no unit of time
    is_calendar: bool = False  # dates a day or more apart
    skips_weekends: bool = False
    has_dates: bool = False  # and not only times of day

    def __str__(self) -> str:
        return listed(self.columns)


def find_time(
    table: Table, free: list[Column], has_tracks: bool, has_dt: bool
) -> tuple[list[Column], bool]:
    """The best of the `free` columns to order the rows by, and whether it only counts them."""
    named = [column for column in free if _is_named_time(column, table)]
    named.sort(key=lambda column: (column.heading != "t_", column.heading != "t"))
    for column in named:
        fields.spell_out(column, table)
    days = sorted((c for c in free if dates.is_date(table[c])), key=lambda c: c not in named)
    clocks = [column for column in free if dates.is_duration(table[column])]
    numeric = [column for column in named if column not in days + clocks]
    parts = fields.in_columns(table, free, bool(days))
    # Beside a date and its fields, a column such as `month` only repeats what they say.
    if numeric := [c for c in numeric if not parts or headings.means(c.heading, headings.TIME)]:
        return numeric[:1], False
    if days or clocks or parts:
        of_day = [column for key, column in parts.items() if key in "Ymd" or not clocks]
        return days[:1] + of_day + clocks[:1], False
    counters = [column for column in free if headings.means(column.heading, headings.COUNTER)]
    rising = [column for column in free if free[1:] and rises(table[column])]
    for column in rising:
        steps = table[column].head(_LOOKED_AT).diff()
        if is_index := headings.means(column.heading, headings.INDEX):
            is_time = cells.has_fractions(table[column])
        else:
            # Uneven steps may be those of a state that only grows, the more so if dt is given.
            is_even = np.isclose(steps, steps.quantile(0.5, "lower"), 1e-3, 0).mean() > 0.4
            is_time = is_even or (not column.heading and not has_dt and len(rising) == 1)
        if is_time and steps.abs().median() != 1 and column not in counters:
            return [column], False
        # A row index runs through all tracks at once, so its gaps are not theirs.
        if not has_tracks if is_index else is_time:
            counters.append(column)
    return counters[:1], True


def _is_named_time(column: Column, table: Table) -> bool:
    # A capital T is as often a temperature, and "days" may be what was measured.
    if column.heading.split(" ")[0] == "T" or headings.means(column.heading, headings.TIME_UNIT):
        return rises(table[column], share=0.0)
    return headings.means(column.heading, headings.TIME)


def rises(column: pd.Series, share: float = 0.5) -> bool:
    """Whether a column runs one way, as a clock does, in over `share` of its steps.

    It may stand still or start again. No noisy state does that.
    """
    values = column.to_numpy()[:_LOOKED_AT] if cells.is_numeric(column) else np.zeros(0)
    values = values[np.isfinite(values)]
    for forward in (values, -values):
        steps = np.diff(forward)
        if len(steps) < 10 or (steps > 0).mean() <= share:
            continue
        back = steps < 0
        restarts = forward[1:][back] == forward.min()
        is_leap = -steps[back] > 3 * np.median(steps[steps > 0])
        if (restarts.all() and back.mean() < 0.4) or (is_leap.all() and back.mean() < 0.05):
            return True
    return False


def read_stamps(
    table: Table, columns: list[Column], is_counter: bool, track: list[Column], options: Options
) -> Stamps:
    column, has_dt = columns[0], options.dt is not None
    if table[column].isna().all():
        raise SdeidError(f"The times in {column} are all missing. Remove it, and give dt=.")
    for each in columns:
        if not headings.means(each.heading, headings.COUNTER):
            fields.spell_out(each, table)
    if columns[1:] or dates.is_date(table[column]):
        moments, tracks = _moments(columns, table, has_dt), track + table.having(FILE, PART)
        return _from_dates(columns, dates.in_utc(moments, options.timezone, tracks, column, table))
    if dates.is_duration(table[column]):
        numbers, unit = dates.to_seconds(column, table, False, has_dt).to_numpy(), "s"
    else:
        numbers, unit = table.numbers(column, dates.UNREADABLE), headings.time_unit(column.heading)
    earliest = np.nanmin(numbers)
    if headings.means(column.heading, "date.*|time ?stamp") and 1e4 < earliest < 8e4:
        table.notes.append(f"If {column} holds a spreadsheet's dates, the time is days from 1900.")
    elapsed = (numbers - earliest).astype(float, copy=False)
    if numbers.dtype.kind == "f" and abs(earliest) > 100 * np.nanmax(elapsed):
        # An epoch's float is off in its last digits. The decimals that were written are not.
        error = np.spacing(abs(earliest))
        rounded = elapsed.round(int(-np.log10(4 * error)))
        elapsed = rounded if np.nanmax(np.abs(rounded - elapsed)) <= error else elapsed
    return Stamps(columns, elapsed, float(earliest), "" if is_counter else unit, is_counter)


def _moments(columns: list[Column], table: Table, has_dt: bool) -> pd.Series:
    """A date and perhaps a time of day, each in one column or in a column for each field."""
    has_date = dates.is_date(table[columns[0]])
    parts = fields.in_columns(table, columns, has_date)
    clock = columns[-1] if dates.is_duration(table[columns[-1]]) else None
    if len(columns) != has_date + len(parts) + bool(clock):
        raise SdeidError(
            "Give columns.time one column, a date and a time of day, or columns headed year, "
            "month, day, hour, minute and second."
        )
    if parts:
        moments = dates.assembled({key: fields.numbered(table[c]) for key, c in parts.items()})
        is_bad = moments.isna() & table.frame[list(parts.values())].notna().all(axis=1)
        table.refuse(is_bad, columns[0], f"begins no real time in {listed(columns)}. Correct it.")
        seconds = (moments - pd.Timestamp(0)).dt.total_seconds()
    if has_date:
        moments = dates.to_dates(columns[0], table)
    elif not parts.keys() & set("Ymd"):
        return np.datetime64(0, "us") + dates.as_duration(dates.counted_on(seconds, 86400))
    if clock:
        seconds = dates.to_seconds(clock, table, True, has_dt)
    elif not (has_date and parts and moments.equals(moments.dt.normalize())):
        return moments
    return moments.dt.normalize() + dates.as_duration(seconds)


def _from_dates(columns: list[Column], series: pd.Series) -> Stamps:
    moments, known = series.to_numpy(), series.dropna().to_numpy()
    steps = np.diff(np.unique(known[:100_000])) / np.timedelta64(1, "h")
    hours = np.median(steps) if len(steps) else 0
    unit = np.timedelta64(1, "s" if hours < 23 else "D")
    values, origin = (moments - known.min()) / unit, (known.min() - np.datetime64(0, "s")) / unit
    if hours < 23:
        return Stamps(columns, values, float(origin), "s", has_dates=abs(origin) >= 86400)
    # Local midnights fall on the day before in UTC, so any two days may be the weekend.
    weekdays = np.bincount(known.astype("M8[D]").astype(int) % 7, minlength=7)
    skips = bool((weekdays + np.roll(weekdays, 1)).min() <= 0.02 * len(known) and hours < 26)
    flags = {"is_calendar": True, "skips_weekends": skips, "has_dates": True}
    return Stamps(columns, values, float(origin), "days", **flags)
