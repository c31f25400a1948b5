"""Where the rows of a text file begin, and what its header or its comments call the columns."""

import math
import re
from itertools import zip_longest

import numpy as np
import pandas as pd

from sdeid.data.reading import cells, headings

Row = list[str]
SPREADSHEET_ERROR = r"#[A-Z/0]+[!?]"
_is_stamp = re.compile(rf"\d+[-/.:]\w+[-/.:]\d+.*|\d+:\d\d.*|{SPREADSHEET_ERROR}").fullmatch


def is_value(cell: str) -> bool:
    return bool(cell in cells.MISSING or cells.is_number(cell) or _is_stamp(cell))


def first_row(rows: list[Row], late: list[Row]) -> int | None:
    """The first of the rows that has values where the `late` ones, below any title, do."""
    columns = zip_longest(*(row[:50] for row in late), fillvalue="")
    numeric = [k for k, some in enumerate(columns) if 2 * sum(map(is_value, some)) > len(late)]
    shortest = len(late[0]) if len(set(map(len, late))) == 1 else 1
    for start, row in enumerate(rows):
        found = [row[k] for k in numeric if k < len(row) and row[k]]
        if len(row) >= shortest and found and all(map(is_value, found)):
            if _numbers_the_columns(row, rows[start + 1 :]):
                continue
            # A row with a slip among its numbers must not pass for a header.
            while start and len(rows[start - 1]) == len(row) and _has_slip(rows[:start]):
                start -= 1
            return start
    return None


def _has_slip(above: list[Row]) -> bool:
    *before, row = above
    values = [cell for cell in row if cell not in cells.MISSING and is_value(cell)]
    # A wide table may be headed "time, 0.5, 1.0" or "year, 2020, 2021".
    is_header = not row[0] or headings.means(row[0], f"{headings.ROLE}|{headings.TIME_UNIT}")
    if not values or is_header or _counts_up(row):
        return False
    is_below_header = before and len(before[-1]) == len(row) and not any(map(is_value, before[-1]))
    return bool(is_below_header or not all(map(str.isdecimal, values)))


def _counts_up(row: Row) -> bool:
    return row == [str(k) for k in range(len(row))]


def _numbers_the_columns(row: Row, below: list[Row]) -> bool:
    """pandas heads unnamed columns 0,1,2. They are no values if the rows below are unlike them."""
    if not _counts_up(row):
        return not row[0] and _counts_up(row[1:])
    if len(row) > 2 and below and "." in "".join(below[0]):
        return True
    for column in zip(row, *below, strict=False):
        plain = [cell.replace(",", ".") for cell in column if re.fullmatch(r"-?\d+[.,]?\d*", cell)]
        jumps = np.abs(np.diff(np.array(plain, float)))
        if len(jumps) > 10 and jumps[0] > 2 * jumps[1:].max():
            return True
    return False


def from_rows(above: list[Row], body: list[Row]) -> Row:
    """The headings in those of the rows above the body that are as wide as it is."""
    width = max(map(len, body[:3]))
    fitting: list[Row] = []
    for row in reversed(above):
        if len(row) == width - 1 and not fitting:
            if not any(below[width - 1 :] != [""] for below in body[:3]):  # a closing separator
                row = [*row, ""]
            elif _counts_up(["0", *(below[0] for below in body)]):  # R's row names
                row = ["", *row]
        if len(row) < width or (fitting and len(row) != len(fitting[0])):
            break
        if any(cell.strip("-=") for cell in row) and not _counts_up(row):
            fitting.insert(0, row)
    is_titled = fitting and not any(fitting[-1][1:]) and any(body[0][1:])
    if is_titled and not any(any(row[1:]) for row in fitting[-2:]):
        return []  # a title, padded by a spreadsheet
    return combined(fitting) if fitting else []


def combined(rows: list[Row]) -> Row:
    """One heading a column from rows of names, units, or the levels of a pandas MultiIndex."""
    index = ""
    if len(rows) > 1 and not any(rows[-1][1:]):  # pandas names the index on a row of its own
        *rows, (index, *_) = rows
    rows = [row for row in rows if any(row[1:])] or rows[-1:]

    def merit(row: Row) -> tuple[bool, int, int]:
        is_names = not all(map(headings.is_unit, row)) and not any(map(_is_stamp, row))
        return is_names, sum(headings.means(c, headings.ROLE) for c in row), len(set(row))

    names = best = max(reversed(rows), key=merit)
    below = rows[rows.index(best) + 1 :]
    units = next((row for row in below if all(map(headings.is_unit, row))), [])
    is_pose = rows[-1][0] == "coords"  # DeepLabCut
    if is_pose or len(set(best)) < len(best):
        # A merged cell names the columns up to the next one.
        levels = [
            pd.Series(row).replace("", None).ffill().fillna("")
            for row in rows
            if row is not units and (len(set(row[1:])) > 1 or row[0] == "bodyparts")
        ]
        names = [
            name if not name or headings.means(name, headings.ROLE) else " ".join(words) or name
            for name, *words in zip(best, *levels, strict=True)
        ]
    names = [index or ("frame" if is_pose else names[0] or headings.UNNAMED), *names[1:]]
    pairs = zip_longest(names, (unit.strip("()[]") for unit in units))
    return [headings.as_written(_with_unit(name, unit)) for name, unit in pairs]


def _with_unit(name: str, unit: str) -> str:
    return f"{name} ({unit})" if unit and not name.endswith((f"({unit})", f"[{unit}]")) else name


def from_comments(comments: str, width: int) -> Row:
    """The headings in PLUMED's FIELDS line, or in the axes and legends of GROMACS's xvg."""
    if fields := re.search(r"^#! FIELDS (.*)", comments, re.MULTILINE):
        return fields[1].split()
    labels = dict(re.findall(r'^@ *([xy]axis|s\d+) +(?:label|legend) +"(.*)"', comments, re.M))
    if width == 2:
        labels.setdefault("s0", labels.get("yaxis", ""))
    names = [labels.get(key, "") for key in ("xaxis", *(f"s{k}" for k in range(width - 1)))]
    return names if any(names) else []


def periods(comments: str) -> dict[str, float]:
    """The lengths of the ranges in PLUMED's SET lines, which it writes for periodic variables."""
    number = r"([-+]?)(\d+\.?\d*(?:[eE][-+]?\d+)?)?\*?(pi)?\s*$"
    ends = {
        (end, name): float(sign + (digits or "1")) * (math.pi if pi else 1)
        for end, name, sign, digits, pi in re.findall(
            rf"^#! SET (min|max)_(\S+) +{number}", comments, re.MULTILINE
        )
    }
    both = [name for end, name in ends if end == "max" and ("min", name) in ends]
    return {name: ends["max", name] - ends["min", name] for name in both}
