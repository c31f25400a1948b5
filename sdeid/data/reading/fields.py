"""Times that are written as plain numbers: fields run together, or a column for each field."""

from itertools import groupby

import numpy as np
import pandas as pd

from sdeid.chance import critical_gain
from sdeid.data.reading import cells, dates, headings
from sdeid.data.reading.table import Column, Table

_FORMS = ["YYYYmmdd", "YYYYmmddHH", "YYYYmmddHHMM", "YYYYmmddHHMMSS", "YYYYmmddHHMMSSfff"]
_FORMS += ["YYYYmm", "YYYYddd", "YYmmdd", "YYmmddHH", "YYmmddHHMM", "YYmmddHHMMSS"]
_FORMS += ["ddmmYYYY", "mmddYYYY", "ddmmYY", "mmddYY", "HHMMSS", "MMSS"]
_HEADINGS = {
    "Y": "year|yr|yy|yyyy",
    "m": "month|mon?|mm",
    "d": "day|dy|dd|doy|day of year|(julian |j)day",
    "H": "hour|hr|hh",
    "M": "minute|min|mn|mm",
    "S": "second|sec|ss",
}
_NAMES = {f"^{name}.*": number for name, number in dates.MONTHS.items()}
_LEVEL = 1e-4  # of the test that the steps are more even as dates than as numbers


def in_columns(table: Table, columns: list[Column], has_date: bool) -> dict[str, Column]:
    """Fields that follow each other, such as year, month and day, or the hour beside a date."""
    if any(headings.means(column.heading, "max") for column in columns):
        columns = [column for column in columns if not headings.means(column.heading, "min")]
    found: dict[str, Column] = {}
    for key in "HMS" if has_date else _HEADINGS:
        named = (c for c in columns if headings.means(c.heading, _HEADINGS[key]))
        column = next((c for c in named if c not in found.values()), None)
        if (
            column
            and dates.in_range(key, (values := numbered(table[column])).dropna()).mean() > 0.9
        ):
            found[key] = column
            if cells.has_fractions(values):
                break
        elif key != "m":  # without a month, the day is that of the year
            if has_date or len(found) > 1:
                break
            found = {}
    return found if has_date or len(found) > 1 else {}


def numbered(values: pd.Series) -> pd.Series:
    """A field as numbers, where it is written as 01 or Jan."""
    if cells.is_numeric(values):
        return values
    return cells.to_numbers(values.astype("str").str.lower().replace(_NAMES, regex=True))[0]


def spell_out(column: Column, table: Table) -> None:
    """Turn a column of stamps such as 202401311200 into dates, or of 235950 into 23:59:50."""
    numbers, some, width = table[column], cells.sample(table[column]), 0
    if some and all(map(cells.is_number, some)):  # leading zeros have kept it as text
        width = len(some[0].partition(".")[0])
        numbers, is_stray = cells.to_numbers(numbers)
        table.refuse(is_stray, column, dates.UNREADABLE)
    if not cells.is_numeric(numbers) or not 0 <= numbers.min() < numbers.max() < np.inf:
        return
    width = max(width, len(str(int(numbers.max()))))
    forms = [form for form in _FORMS if len(form) - width in (0, 1)]
    gains = {form: _gain(numbers, form, column) for form in forms}
    if not gains or gains[form := max(gains, key=gains.__getitem__)] <= 0:
        return
    if "Y" in form:
        spelled = _read(numbers, form)
        table.refuse(spelled.isna() & numbers.notna(), column, dates.UNREADABLE)
    else:  # as text, whose reader knows of midnight, and asks whether 12:34 is in hours
        digits = (numbers + 10 ** len(form)).round(6).astype("str").str.removesuffix(".0")
        spelled = digits.str.replace(r"^1(\d\d)(\d\d)", r"\1:\2:", regex=True)
        spelled = spelled.str.replace(r":(\.|$)", r"\1", regex=True)
    table.notes.append(
        f"Read {numbers.dropna().iloc[0]} in {column} as {spelled.dropna().iloc[0]}."
    )
    table.frame[column] = spelled


def _read(numbers: pd.Series, form: str) -> pd.Series:
    fields, rest = {}, numbers
    for key, digits in groupby(reversed(form)):
        rest, field = divmod(rest, 10 ** len(list(digits)))
        fields[key] = field.round(6)
    if "YYYY" in form:
        fields["Y"] = fields["Y"].where(fields["Y"].between(1000, 2999))
    return dates.assembled(fields)


def _gain(numbers: pd.Series, form: str, column: Column) -> float:
    """How far the evidence that the numbers are stamps of this form exceeds what is asked of it.

    It is the log-likelihood ratio of log-normal steps, read as dates and as numbers. Bursts that
    begin at round numbers would gain too, but their pauses do not vanish at the fields' carries.
    """
    heading, is_long = column.heading.lower(), form.startswith("YYYYmmdd")
    is_declared = "dat" in heading if "Y" in form else "hhmm" in heading
    if "Y" not in form and headings.time_unit(heading):
        return 0
    slips = 0.05 if is_long or is_declared else 0
    if _read(numbers.iloc[:: 1 + len(numbers) // 1000].dropna(), form).isna().mean() > slips:
        return 0
    distinct = pd.Series(np.unique(numbers.dropna()))
    moments = _read(distinct, form).dropna().drop_duplicates().sort_values()
    if len(moments) < max(3, (1 - slips) * len(distinct)):
        return 0
    steps = moments.diff().dt.total_seconds().to_numpy()[1:]
    spreads = [np.log(some).std() + 1e-3 for some in (np.diff(distinct), steps)]
    gain = len(steps) * np.log(spreads[0] / spreads[1])
    if is_declared and (is_long or "Y" not in form):
        return max(gain, 0) + 1
    jumps = np.abs(np.diff(distinct[moments.index]))
    is_carry = jumps / steps > 1.001 * jumps.sum() / steps.sum()
    is_seamless = is_carry.any() and (
        np.median(steps[is_carry]) < 1.1 * np.quantile(steps[~is_carry], 0.99)
    )
    return gain - critical_gain(_LEVEL) if is_long or is_declared or is_seamless else 0
