"""Make a long table of one with a track a column, a track a row, or a clock for each channel."""

import re
from typing import Any

import numpy as np
import pandas as pd

from sdeid.data.reading import cells, headings
from sdeid.data.reading.stamps import find_time, rises
from sdeid.data.reading.table import BLOCK, LINE, PART, Column, Options, Table, labelled, listed
from sdeid.errors import SdeidError


def stack(table: Table, options: Options) -> None:
    """Leave the state as the last column, after the time if there is one."""
    given, layout = options.columns, str(options.layout)
    if table.having(PART):
        raise SdeidError(f"{table.name} is split into tracks already. Leave out layout=.")
    for option in ("inputs", "group", "error", "track" if layout == "columns" else "time"):
        if getattr(given, option) not in (None, [], ()):
            raise SdeidError(f"layout={layout} has no place for columns.{option}. Leave it out.")
    table.notes.append(f"Tracks: one a {layout[:-1]}.")
    (_stack_columns if layout == "columns" else _stack_rows)(table, options)


def _values(table: Table, options: Options, aside: list[Column]) -> pd.DataFrame:
    """The columns that hold the state."""
    numeric = set(table.frame.select_dtypes("number"))
    columns = table.select("state", options.columns.state) or [
        column
        for column in table.columns
        if not headings.means(column.heading, f"{headings.INDEX}|{headings.ROLE}")
        and column not in aside
        and (column in numeric or cells.holds_quantities(table[column]))
    ]
    if not columns:
        raise SdeidError(f"Found no tracks in {table.name}. Name them with columns.state=[...].")
    if unused := sorted(set(table.columns) - {*columns, *aside}, key=lambda c: c.number):
        table.notes.append(f"Left out {listed(unused)}.")
    values = table.frame[columns]
    for column in values.select_dtypes(exclude="number"):
        values[column] = table.numbers(column)  # type: ignore[arg-type]
    return values


def _stack_columns(table: Table, options: Options) -> None:
    time, is_counter = table.select("time", options.columns.time), False
    clocks = [] if time else _channel_clocks(table)
    if not time and not clocks:
        # Among many short tracks some run one way by chance, so only the edges may be a clock.
        every, chosen = table.columns, table.select("state", options.columns.state)
        edges = set(every[:2] + every[-1:]) - set(chosen)
        free = [c for c in every if c in edges or headings.means(c.heading, headings.TIME)]
        time, is_counter = find_time(table, free, False, options.dt is not None)
    values = _values(table, options, time + clocks)
    tracks = list(values.columns.to_numpy())
    long = table.frame[time + table.having(LINE, BLOCK)].loc[np.tile(values.index, len(tracks))]
    if clocks:
        own = [table[clocks[column.number // clocks[1].number]] for column in tracks]
        long.insert(0, clocks[0], pd.concat(own).array)
    ids = [column.heading or str(column.number) for column in tracks]
    ids = ids if len(set(ids)) == len(ids) else [str(column.number) for column in tracks]
    names = ["frame" if is_counter else column.heading or "time" for column in time or clocks[:1]]
    _lengthen(table, long, names, values.to_numpy().T, ids)


def _stack_rows(table: Table, options: Options) -> None:
    first, labels = table.columns[0], table.select("track", options.columns.track)
    is_numbered = cells.is_numeric(table[first]) and (table[first].diff()[1:] == 1).all()
    is_label = headings.means(first.heading, f"{headings.INDEX}|{headings.TRACK}")
    is_label = is_label or not cells.holds_quantities(table[first])
    if is_label or (is_numbered and len(table.frame) > 3):
        labels = labels or [first]
        table.notes.append(f"Took {listed(labels)} for the tracks' ids.")
    values, times = _values(table, options, labels), None
    names = pd.Series([column.heading for column in values.columns.to_numpy()])
    if all(map(cells.is_number, names)):
        times = cells.to_numbers(names)[0]
    elif len(values) > 1 and len(names) >= 20 and rises(values.iloc[0], share=0.999):
        times, values = values.iloc[0], values[1:]
        table.notes.append(f"Took {table.place(0)} for the times.")
    rows, clock = values.index, []
    long = table.frame[table.having(LINE)].loc[rows.repeat(len(names))]
    if times is not None:
        long.insert(0, "time", np.tile(times, len(values)))
        clock = ["frame" if (np.diff(times) == 1).all() else "t"]
    ids = table.labels(labels, rows) if labels else rows.astype(str)
    if ids.duplicated().any():
        ids = ids + ":" + rows.astype(str).to_numpy()
    _lengthen(table, long, clock, values.to_numpy(), ids)


def _lengthen(table: Table, long: pd.DataFrame, clock: list[str], tracks: Any, ids: Any) -> None:
    """`long` holds the columns of the clock, and then each row's place in the file."""
    long.insert(len(clock), "state", tracks.ravel())
    table.frame = labelled(long, [*clock, ""])
    table.split(PART, ids, tracks.shape[1])


def _channel_clocks(table: Table) -> list[Column]:
    """The time columns, if one of the same name comes before each channel."""
    columns = table.columns
    clocks = [c for c in columns[:-1] if headings.means(c.heading, headings.CHANNEL_TIME)]
    if len(clocks) < 2 or clocks[1].number < 2 or clocks != columns[:: clocks[1].number]:
        return []

    def stem(clock: Column) -> tuple[str, ...]:
        own, channel = (re.findall(r"[^\W\d_]+", columns[clock.number + k].heading) for k in (0, 1))
        return tuple(word for word in own if word not in channel)

    return clocks if len(set(map(stem, clocks))) == 1 else []


def merge_channels(table: Table) -> None:
    """Give a data logger's channels, each with times of its own, rows at all of those times."""
    clocks, columns = _channel_clocks(table), table.columns
    if all(table[clock].equals(table[clocks[0]]) for clock in clocks):
        return
    channels = [
        table.frame[columns[clock.number :][: clocks[1].number] + table.having(LINE)]
        for clock in clocks
    ]
    rows = pd.concat(c.rename(columns={c.columns[0]: clocks[0]}) for c in channels)
    if any(table[clock].dropna().duplicated().any() for clock in clocks):
        raise SdeidError(f"The times in {listed(clocks)} differ, and repeat. Set columns.time=.")
    merged = rows.groupby(clocks[:1], as_index=False).first()
    table.frame = merged.reindex(columns=columns + table.having(LINE))
    table.notes.append(f"Merged the channels by their own times, in {listed(clocks)}.")
