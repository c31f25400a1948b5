"""What the user says of a source, and the form that every source takes once it is open."""

import zoneinfo
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd

from sdeid.data.reading import cells, limits
from sdeid.errors import SdeidError, require_count, unknown

_NO_NUMBER = (
    "is not a finite number. Correct or empty it, or choose other columns with columns.state=[...]."
)


@dataclass(frozen=True)
class Columns:
    """What the user says of the columns: one or a list, each by its name or 0-based number."""

    time: Any = None
    state: Any = None
    track: Any = None
    inputs: Any = None
    group: Any = None  # the condition of each track
    error: Any = None  # each value's error deviation: a column, or None, for each state


@dataclass
class Options:
    dt: float | None
    columns: Columns
    layout: str | None
    sep: str | None = None
    decimal: str | None = None
    skiprows: int = 0
    timezone: str | None = None
    metres: bool = False
    for_fit: bool = True  # the past of a forecast may be short, and need not move

    def __post_init__(self) -> None:
        self.sep = {"tab": "\t", "\\t": "\t", "space": " "}.get(str(self.sep), self.sep)
        if self.sep is not None and not (len(str(self.sep)) == 1 and str(self.sep).isascii()):
            raise SdeidError(f"sep is {self.sep!r}. Set it to one character, tab or space.")
        if self.decimal not in (None, ".", ","):
            raise SdeidError(f"decimal is {self.decimal!r}. Set it to a point or a comma.")
        if self.layout not in (None, *(layouts := ("long", "columns", "rows"))):
            raise unknown("layout", self.layout, (*layouts, "snapshots"))
        if self.timezone is not None and self.timezone not in zoneinfo.available_timezones():
            raise SdeidError(f"Unknown timezone '{self.timezone}'. Write it like Europe/Berlin.")
        require_count("skiprows", self.skiprows, least=0, most=limits.MAX_ROWS)


@dataclass(frozen=True)
class Column:
    """The label of a column in a table's frame. Headings alone may repeat, or be empty."""

    number: int
    heading: str

    @property
    def key(self) -> str:
        """What names the column in an option."""
        return self.heading if self.heading.replace("-", "_").isidentifier() else str(self.number)

    def __str__(self) -> str:
        return f"column '{self.heading[:60]}'" if self.heading else f"column {self.number}"


# Where a row comes from travels with it, in columns that a table has only if it needs them.
FILE = Column(-1, "file")
PART = Column(-2, "part")  # the array, or the column or row of a wide table
LINE = Column(-3, "line")  # of text
BLOCK = Column(-4, "block")  # how many blank lines lie above


@dataclass
class Table:
    name: str
    frame: pd.DataFrame
    notes: list[str] = field(default_factory=list)
    periods: dict[str, float] = field(default_factory=dict)  # by heading

    def __post_init__(self) -> None:
        if self.frame.empty:
            raise no_rows(self.name)

    def __getitem__(self, column: Column) -> pd.Series:
        return self.frame[column]

    @property
    def columns(self) -> list[Any]:
        return [column for column in self.frame.columns.to_numpy() if column.number >= 0]

    def having(self, *columns: Column) -> list[Column]:
        return [column for column in columns if column in self.frame]

    def place(self, row: int) -> str:
        """Where the user finds a row, such as "line 7 of a.csv"."""
        source = self.frame.iloc[row].to_dict()
        name = source.get(FILE, self.name)
        if LINE in source:
            return f"line {int(source[LINE])} of {name}"
        keys = self.frame[self.having(FILE, PART)].iloc[: row + 1]
        track = f" of track {source[PART]}" if PART in source else ""
        return f"row {(keys == keys.iloc[-1]).all(axis=1).sum() - 1}{track} of {name}"

    def codes(self, column: Column) -> np.ndarray:
        """A number for each distinct label in a column, and -1 where it is missing."""
        values = self[column]
        return values.cat.codes.to_numpy() if values.dtype == "category" else values.factorize()[0]

    def note(self, text: str, is_counted: Any, noun: str = "row") -> None:
        """Note how many are marked, if any are, in the place of {}."""
        if count := np.count_nonzero(is_counted):
            self.notes.append(text.replace("{}", counted(count, noun), 1))

    def split(self, column: Column, names: Any, lengths: Any) -> "Table":
        """Mark so many rows after each other with each name."""
        labels = list(map(str, names))
        self.frame[column] = pd.Categorical(labels, list(dict.fromkeys(labels))).repeat(lengths)
        return self

    def labels(self, columns: list[Column], rows: Any) -> pd.Series:
        """What the columns together say in those rows, as text."""
        first, *others = (cells.as_text(self[column].iloc[rows]) for column in columns)
        return sum((":" + text for text in others), first)

    def numbers(self, column: Column, complaint: str = _NO_NUMBER) -> np.ndarray:
        """A column that must hold finite numbers, with NaN where they are missing."""
        values = self[column]
        values, is_stray = cells.to_numbers(values) if cells.is_text(values) else (values, False)
        is_bad = np.isinf(values) | is_stray if cells.is_numeric(values) else values.notna()
        self.refuse(is_bad, column, complaint)
        return values.to_numpy()

    def refuse(self, is_bad: Any, column: Column, complaint: str) -> None:
        if is_bad.any():
            row = int(np.argmax(is_bad))
            cell = str(self[column].iloc[row])[:40]
            raise SdeidError(f"'{cell}' in {column}, {self.place(row)}, {complaint}")

    def select(self, option: str, keys: Any) -> list[Column]:
        """The columns that the value of `columns.<option>` names."""
        keys = keys if pd.api.types.is_list_like(keys) else [keys]
        return [self._find(option, key) for key in keys if key is not None]

    def _find(self, option: str, key: Any) -> Column:
        columns = self.columns
        for spell in (str.strip, lambda name: name.split("(")[0].strip().replace(" ", "_").lower()):
            found = [
                c for c in columns if isinstance(key, str) and spell(c.heading) == spell(key) != ""
            ]
            if found and all(self[other].equals(self[found[0]]) for other in found[1:]):
                return found[0]
            if found:
                choices = " or ".join(str(column.number) for column in found)
                raise SdeidError(f"Several columns are '{key}'. Set columns.{option} to {choices}.")
        if str(key).isdecimal() and int(key) < len(columns):
            return columns[int(key)]
        names = [column.heading or str(column.number) for column in columns[:40]]
        raise unknown(f"column in columns.{option}:", key, names)


def labelled(frame: pd.DataFrame, headings: list[str]) -> pd.DataFrame:
    labels: list[Any] = [Column(k, heading) for k, heading in enumerate(headings)]
    labels += list(frame.columns[len(labels) :])
    return frame.set_axis(labels, axis=1).reset_index(drop=True)


def listed(columns: list[Column]) -> str:
    """Columns as a note names them."""
    names = ", ".join(str(column).removeprefix("column ") for column in columns)
    return f"columns {names}" if len(columns) > 1 else f"column {names}"


def as_option(columns: list[Column]) -> str:
    return f"[{','.join(column.key for column in columns[:8])}{',...' if columns[8:] else ''}]"


def counted(count: Any, noun: str) -> str:
    return f"1 {noun}" if count == 1 else f"{int(count):,} {noun}s"


def no_rows(name: str) -> SdeidError:
    return SdeidError(f"{name} is empty, or has no rows of numbers. Give data= a table of numbers.")
