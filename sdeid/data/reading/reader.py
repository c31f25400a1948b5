"""From a source to a Recording: open, assign roles, order, time, and drop what cannot be used."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import torch

from sdeid.data.reading import cells, clock, headings, layouts, limits, sources, states
from sdeid.data.reading.ordering import Rows, arrange, changes, sort_tracks
from sdeid.data.reading.roles import Roles, assign
from sdeid.data.reading.table import FILE, PART, Column, Columns, Options, Table, counted, listed
from sdeid.data.recording import Recording
from sdeid.data.tracks import Tracks
from sdeid.errors import SdeidError
from sdeid.sde.structure import MAX_VARIABLES


def read(
    source: Any,
    dt: float | str | None = None,
    columns: Columns = Columns(),  # noqa: B008 (it is frozen)
    layout: str | None = None,
    **keys: Any,
) -> Recording:
    """Read a path, a glob, an array, a tensor, a list of tracks, or a pandas or xarray object.

    The other keys are sep, decimal, skiprows, timezone and metres. docs/files.md describes all.
    """
    options = Options(clock.interval(dt), columns, layout, **keys)
    table, roles = opened(source, options)
    if len(roles.states + roles.inputs) > MAX_VARIABLES:
        raise SdeidError(
            f"{table.name} has more than {MAX_VARIABLES} states and inputs. Choose some "
            "with columns.state=[...], or set layout=columns or layout=rows if they are tracks."
        )
    for column in roles.states + roles.inputs:
        table.frame[column] = table.numbers(column).astype(float, copy=False)
        if table[column].isna().all():
            raise SdeidError(f"In {table.name}, {column} has no values. Choose another column.")
    states.offer_metres(roles, table, options.metres)
    rows = arrange(table, roles)
    limits.require_steps(rows.first, table.name, options.for_fit)
    origin = clock.set_times(rows, roles, options, table)
    if options.for_fit:
        states.settle_constants(rows, roles, table)
    states.find_errors(columns.error, roles, table)
    _drop_unusable(rows, roles, table)
    limits.require_steps(rows.first, table.name, options.for_fit)
    if options.for_fit:
        states.question(rows, roles, table)
    return _record(rows, roles, table, options, origin)


def opened(source: Any, options: Options) -> tuple[Table, Roles]:
    tables = sources.open_tables(source, options)
    for table in tables:
        if options.layout in ("columns", "rows"):
            layouts.stack(table, options)
        elif options.columns.time is None:
            layouts.merge_channels(table)
    table = sources.concatenate(tables)
    if options.layout not in ("columns", "rows"):
        return table, assign(table, options)
    *clocks, state = table.columns
    is_counted = [column.heading for column in clocks] == ["frame"] and options.columns.time is None
    time = None if is_counted else [column.number for column in clocks]
    return table, assign(table, replace(options, columns=Columns(time, state.number, [])))


def _drop_unusable(rows: Rows, roles: Roles, table: Table) -> None:
    absent = np.stack([table[column].isna() for column in roles.states]).sum(0, np.int8)[rows.index]
    empty = absent == len(roles.states)
    table.note("Dropped {} with no state; the steps across them keep their true length.", empty)
    table.note("Kept {} with some states missing.", absent[~empty])
    rows.keep(~empty)
    alone = rows.first & np.roll(rows.first, -1)
    table.note("Dropped {} of a single row.", alone, "track")
    rows.keep(~alone)
    for column in roles.inputs:
        is_missing = table[column].isna() & table.frame.index.isin(rows.index)
        remedy = "Fill it in, or name the states without it in columns.state=[...]."
        table.refuse(is_missing, column, f"is an input that is missing. {remedy}")


def _ids(heads: np.ndarray, roles: Roles, table: Table) -> pd.Series:
    """The names of the tracks that begin in those rows: their file or array, and their labels."""
    if not (columns := table.having(FILE, PART) + roles.track):
        return pd.Series(heads.argsort().argsort()).astype("str")  # numbered in the file's order
    ids, whole = table.labels(columns, heads), table.labels(columns + roles.group, heads)
    return whole if whole.nunique() > ids.nunique() else ids  # groups may reuse ids


def _summary(rows: Rows, roles: Roles, table: Table, is_long: bool) -> list[str]:
    """What was read, the role of each column, and which columns were left out."""
    rows_read, tracks = counted(len(rows.index), "row"), counted(rows.first.sum(), "track")
    time, *notes = table.notes
    lines, used = [f"Read {rows_read} in {tracks}.", time], []
    named = roles.track, roles.group, roles.states, roles.inputs
    for role, columns in zip(("Track", "Group", "State", "Input"), named, strict=True):
        used += columns
        lines += [f"{role}: {listed(columns)}."] if columns and is_long else []
    lines += [f"Error of {state}: {column}." for state, column in roles.errors.items()]
    used += roles.errors.values()
    used += roles.stamps.columns if roles.stamps else []
    # A closing separator makes an empty column.
    unused = [c for c in table.columns if c not in used and (c.heading or table[c].notna().any())]
    if unused:
        lines.append(f"Left out {listed(unused)}.")
    for column in [c for c in unused + roles.track if cells.is_text(table[c]) and not roles.group]:
        labels = table.codes(column)[rows.index]
        is_steady = not (changes(labels) & ~rows.first).any()
        if is_steady and 0 < labels.max() < rows.first.sum() - (column in roles.track):
            lines.append(f"If {column} is each track's condition, set columns.group={column.key}.")
    return lines + notes


def _gathered(columns: Sequence[Column | None], rows: Rows, table: Table) -> torch.Tensor:
    """(columns, rows), with zeros for None."""
    values = np.zeros((len(columns), len(rows.index)))
    for row, column in zip(values, columns, strict=True):
        if column:
            table[column].to_numpy(float).take(rows.index, out=row, mode="clip")
    return torch.from_numpy(values)


def _record(rows: Rows, roles: Roles, table: Table, options: Options, origin: float) -> Recording:
    variables, count = roles.states + roles.inputs, len(roles.states)
    if rows.first[1:].any():
        sort_tracks(rows, [table[column].to_numpy() for column in variables])
    heads, earliest = rows.index[rows.first], float(rows.times.min())
    ids, errors = _ids(heads, roles, table), [roles.errors.get(state) for state in roles.states]
    tracks = Tracks(
        torch.from_numpy(rows.times - earliest),
        _gathered(roles.states, rows, table),
        _gathered(roles.inputs, rows, table),
        torch.from_numpy(rows.first),
        ids.to_numpy(object),
        origin + earliest,
        errors=_gathered(errors, rows, table).nan_to_num_().clamp_min_(0) if roles.errors else None,
        source_rows=torch.from_numpy(rows.index.astype(np.int32)),
        source_length=len(table.frame),
        groups=dict(zip(ids, table.labels(roles.group, heads), strict=True)) if roles.group else {},
    )
    names = headings.formula_names([column.heading for column in variables], count)
    labels = {name: column.heading or name for name, column in zip(names, variables, strict=True)}
    return Recording(
        tracks,
        tuple(names[:count]),
        tuple(names[count:]),
        labels,
        roles.stamps.unit if roles.stamps and options.dt is None else "",
        tuple(_summary(rows, roles, table, options.layout in (None, "long"))),
        {name: table.periods[label] for name, label in labels.items() if label in table.periods},
        dated=bool(roles.stamps and roles.stamps.has_dates and options.dt is None),
    )
