"""Read dates and times of day. Where a spelling could mean two things, stop and say so."""

import calendar
import datetime
import re

import numpy as np
import pandas as pd
import pyarrow as pa

from sdeid.data.reading import cells
from sdeid.data.reading.table import Column, Table
from sdeid.errors import SdeidError

_CLOCK = (
    r"^(?:(?P<days>\d+) days?,? )?(?P<a>\d+):(?P<b>\d\d(?:[.,]\d+)?)(?::(?P<c>\d\d(?:[.,]\d+)?))?"
    r" ?(?:(?P<half>[AaPp])[Mm])?$"
)
MONTHS = {name.lower(): str(k) for k, name in enumerate(calendar.month_abbr) if k}
_MONTH = rf"(?i:{'|'.join(MONTHS)})"
_DATE = r"\d{1,4}([-/.])\d\d?\1\d{1,4}(\b|T)|\d{8}T|\d{4}-\d\d$"
_DATE += rf"|(.*\W)?{_MONTH}[a-z]*\.?[- ,]+\d"
_YEAR_LAST = (
    rf"^(?P<a>\d\d?)[-/. ](?P<b>\d\d?|{_MONTH})[-/. ](?P<c>\d{{4}}|\d\d)(?:[T, ]+(?P<clock>.*))?$"
)
UNREADABLE = (
    "is not a time that can be read. Write the times all alike: as numbers, as YYYY-MM-DD "
    "hh:mm:ss.fff, or as either half of that."
)
# Each field's range, without its end. An hour of 24 ends the day.
_RANGES = {"Y": (0, 10_000), "m": (1, 13), "d": (0, 367), "H": (0, 24.001), "M": (0, 60)}
_RANGES |= {"S": (0, 60), "f": (0, 1000)}
_SECONDS = {"H": 3600, "M": 60, "S": 1, "f": 1e-3}
_HOUR = pd.Timedelta(hours=1)


def _mostly(values: pd.Series, pattern: str) -> bool:
    sample = cells.sample(values)
    return 2 * sum(bool(re.match(pattern, cell)) for cell in sample) > len(sample)


def is_date(values: pd.Series) -> bool:
    return values.dtype.kind == "M" or _mostly(values, _DATE)


def is_duration(values: pd.Series) -> bool:
    return values.dtype.kind == "m" or _mostly(values, _CLOCK)


def in_range(key: str, values: pd.Series) -> pd.Series:
    return values.between(*_RANGES[key], inclusive="left")


def assembled(fields: dict[str, pd.Series]) -> pd.Series:
    """Dates from their fields, NaT where there is no such date. Without a year they are in 1970."""
    given = pd.DataFrame({k: v.where(in_range(k, v)) for k, v in fields.items()})
    years = _with_century(given.Y) if "Y" in given and given.Y.max() < 100 else given.get("Y", 1970)
    given = given.assign(Y=years, m=given.get("m", 1), d=given.get("d", 1))
    months = (12 * (given.Y - 1970) + given.m - 1).to_numpy().astype("M8[M]")
    days = months + (given.d - 1).to_numpy().astype("m8[D]")
    exists = days.astype("M8[M]") == months if "m" in fields else True
    seconds = 86400 * (given.d % 1) + sum(given.get(k, 0) * unit for k, unit in _SECONDS.items())
    return (days.astype("M8[us]") + as_duration(seconds)).where(seconds.notna() & exists)


def as_duration(seconds: pd.Series) -> pd.Series:
    return pd.Series((seconds * 1e6).round().to_numpy().astype("m8[us]"), seconds.index)


def _fields(text: pd.Series, pattern: str) -> pd.DataFrame:
    """A pattern's named groups, with NaN for those that are empty. Arrow finds them fastest."""
    fields = text.astype(pd.ArrowDtype(pa.string())).str.extract(pattern).astype("str")
    return fields.mask(fields == "")


def to_dates(column: Column, table: Table) -> pd.Series:
    """Dates, in UTC if they state their offset and otherwise with no time zone."""
    text = table[column]
    if text.dtype.kind == "M":
        return text
    if _mostly(text := text.mask(text.isin(cells.MISSING)), _YEAR_LAST):
        dates = _with_year_last(_fields(text, _YEAR_LAST), column, table)
    else:
        form = "mixed" if _mostly(text, f".*({_MONTH}|[AP]M)") else "ISO8601"
        is_zoned = _mostly(text, r".*:.*(Z|UTC|GMT|[-+]\d\d:?\d*)$")
        if _mostly(text, r".*:\d\d,|.* (UTC|GMT)$"):
            text = text.replace({r"(:\d\d),": r"\1.", " UTC| GMT": "Z"}, regex=True)
        dates = pd.to_datetime(text, format=form, errors="coerce", utc=True, cache=False)
        dates = dates if is_zoned else dates.dt.tz_localize(None)
    table.refuse(dates.isna() & text.notna(), column, UNREADABLE)
    return dates


def _with_year_last(fields: pd.DataFrame, column: Column, table: Table) -> pd.Series:
    """Dates such as 01/02/24, in the one order of day, month and year that all of them allow."""
    is_named = fields.b.str.isalpha().any()
    fields["b"] = fields.b.str.lower().replace(MONTHS) if is_named else fields.b
    a, b, c = (fields[key].astype(float) for key in "abc")

    if c.nunique() == 100 and c.max() < 100:
        raise SdeidError(f"The years in {column} span a century. Write them with four digits.")

    def reading(year: pd.Series, month: pd.Series, day: pd.Series) -> pd.Series:
        return assembled({"Y": year, "m": month, "d": day})

    readings = [reading(c, b, a)] if is_named else [reading(c, a, b), reading(c, b, a)]
    fewest = min(dates.isna().sum() for dates in readings)
    dates, *others = [dates for dates in readings if dates.isna().sum() == fewest]
    ambiguous = "first, and no other row tells. Write the dates as YYYY-MM-DD."
    # Within one day, both readings give the same intervals.
    if others and not fewest > a.isna().sum() and (dates - others[0]).nunique() > 1:
        table.refuse(a.notna() & (a != b), column, f"may have the day or the month {ambiguous}")
    if c.max() < 100 and not is_named:
        other = reading(a, b, c)
        is_shorter = other.max() - other.min() < dates.max() - dates.min()
        if other.isna().sum() <= fewest and is_shorter:
            table.refuse(a.notna(), column, f"may have the day or the year {ambiguous}")
    if fields.clock.isna().all():
        return dates
    seconds = _seconds(_fields(fields.clock.fillna("0:00"), _CLOCK), in_minutes=False)
    return dates + as_duration(seconds)


def _with_century(years: pd.Series) -> pd.Series:
    """Years of two digits, as close together as they can be, and the last not in the future."""
    seen = np.unique(years.dropna())
    last, now = seen[np.argmax(np.diff(seen, append=seen[0] + 100))], datetime.date.today().year
    return now - (now - last) % 100 - (last - years) % 100


def _seconds(fields: pd.DataFrame, in_minutes: bool) -> pd.Series:
    days, a, b, c = (fields[k].str.replace(",", ".").astype(float) for k in ("days", "a", "b", "c"))
    a = a.where(fields.half.isna(), a % 12 + 12 * fields.half.isin(["P", "p"]))
    short = 60 * a + b if in_minutes else 3600 * a + 60 * b
    return 86400 * days.fillna(0) + (3600 * a + 60 * b + c).fillna(short)


def to_seconds(column: Column, table: Table, is_time_of_day: bool, has_dt: bool) -> pd.Series:
    """Durations or times of day. Alone, these count on past midnight, and mm:ss past the hour."""
    text, heading = table[column], column.heading.lower()
    if text.dtype.kind == "m":
        return text.dt.total_seconds()
    fields = _fields(text, _CLOCK)
    table.refuse(fields.a.isna() & text.notna() & ~text.isin(cells.MISSING), column, UNREADABLE)
    is_short = fields.a.notna() & fields.c.isna()
    # A stopwatch goes from 59:59 to 1:00:00, and only seconds have a fraction.
    has_seconds = fields.b.str.contains("[.,]").any() or fields.c.notna().any()
    in_minutes = bool(has_seconds or re.search(r"(?<!:)\bm+:?ss|\bmin", heading))
    in_hours = (
        is_time_of_day or fields.half.notna().any() or re.search(r"h:?mm(?!:|ss)|hour", heading)
    )
    if not (in_minutes or in_hours or has_dt):
        remedy = "Head the column 'time (mm:ss)' or 'time (hh:mm)', or give dt=."
        table.refuse(
            is_short, column, f"may be minutes and seconds, or hours and minutes. {remedy}"
        )
    in_minutes = not in_hours and (in_minutes or float(fields.a.astype(float).max()) > 23)
    seconds = _seconds(fields, in_minutes)
    turn = 3600 if in_minutes and fields.c.isna().all() else 86400
    return seconds if is_time_of_day else counted_on(seconds, turn)


def counted_on(seconds: pd.Series, turn: int) -> pd.Series:
    """The readings of a clock that starts again after so many seconds, as if it did not."""
    steps = seconds.dropna().diff() / turn
    if steps.abs().median() > 1 / 24 or seconds.max() >= turn:
        return seconds
    return seconds - turn * steps.round().where(steps.abs() > 0.95, 0).cumsum()


def in_utc(
    dates: pd.Series, timezone: str | None, tracks: list[Column], column: Column, table: Table
) -> pd.Series:
    """Local times, with the hour that daylight saving skips or repeats put right."""
    if dates.dt.tz is None and timezone is None:
        _refuse_clock_change(dates.dropna(), column, table)
        return dates
    if dates.dt.tz is None:
        is_twice = dates.dt.tz_localize(timezone, "NaT", "shift_forward").isna() & dates.notna()
        is_summer = pd.Series(True, dates.index)
        direction = -1 if dates.diff().median() < pd.Timedelta(0) else 1
        keys = [dates[is_twice].dt.date, *(table[track][is_twice] for track in tracks)]
        for _, hour in dates[is_twice].groupby(keys):
            is_summer.update(~(hour[::direction].diff() <= pd.Timedelta(0)).cummax())
        local = dates.dt.tz_localize(timezone, is_summer.to_numpy(), "NaT")
        complaint = f"is a time that the clocks skip in {timezone}. Check timezone=."
        table.refuse(local.isna() & dates.notna(), column, complaint)
        dates = local
    return dates.dt.tz_convert(None)


def _refuse_clock_change(dates: pd.Series, column: Column, table: Table) -> None:
    """Clocks change in spring and autumn, in the small hours of a Sunday."""
    steps = dates.diff()
    some = steps.head(10_000)
    usual = some[some != pd.Timedelta(0)].median()
    if pd.isna(usual) or abs(usual) > 12 * _HOUR:
        return
    shifted = dates[((steps - usual).abs() - _HOUR).abs() < min(abs(usual), _HOUR) / 2]
    is_night = (shifted.dt.day_of_week == 6) & (shifted.dt.hour <= 3 + abs(usual) / _HOUR)
    changes = shifted.index[is_night & shifted.dt.month.isin([3, 4, 9, 10, 11])]
    if 2 * len(changes) > len(shifted):  # otherwise, gaps of an hour are common in these data
        table.refuse(
            table.frame.index.isin(changes),
            column,
            "is an hour off, as at a change of daylight saving. Name the time zone, as in "
            "timezone=Europe/Berlin, or set timezone=UTC if the clock did not change.",
        )
