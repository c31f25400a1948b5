"""Read a long table whose rows are unlinked samples, many at each of a few times."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import torch

from sdeid.data.reading import clock, headings, limits
from sdeid.data.reading.reader import opened
from sdeid.data.reading.roles import Roles
from sdeid.data.reading.table import PART, Columns, Options, Table, counted, listed
from sdeid.data.snapshots import FEWEST_SAMPLES, Snapshots
from sdeid.errors import SdeidError
from sdeid.sde.structure import MAX_DENSE


@dataclass(frozen=True)
class SnapshotRecording:
    snapshots: Snapshots
    states: tuple[str, ...]
    inputs: tuple[str, ...]
    labels: dict[str, str]
    time_unit: str
    notes: tuple[str, ...]


def read_snapshots(
    source: Any, dt: Any, columns: Columns, surely: bool, **keys: Any
) -> SnapshotRecording | None:
    """Unless the rows are `surely` snapshots, None if they may be tracks.

    The rows that share their group and their inputs are one population.
    """
    options = Options(clock.interval(dt), columns, "long", **keys)
    table, roles = opened(source, options)
    if not surely and _may_be_tracks(table, roles):
        return None
    variables, d = roles.states + roles.inputs, len(roles.states)
    limits.require_at_most(len(variables), MAX_DENSE, "states and inputs", table.name)
    values = np.stack([table.numbers(column).astype(float) for column in variables])
    times, unit, line = _times(table, roles, options.dt)
    labels = np.stack([*map(table.codes, roles.group), *values[d:], times])
    is_whole = np.isfinite(values).all(0) & np.isfinite(times)
    frame = pd.DataFrame(labels.T)[is_whole]
    groups = [rows.index.to_numpy() for _, rows in frame.groupby(list(frame.columns))]
    large = [rows for rows in groups if len(rows) >= FEWEST_SAMPLES]
    heads = np.array([rows[0] for rows in large], dtype=int)
    first = np.r_[True, (np.diff(labels[:-1, heads]) != 0).any(0)]
    if first.all():
        raise SdeidError(
            f"{table.name} has no population with {FEWEST_SAMPLES} samples or more at each of two "
            "times. Check columns.time and columns.inputs; for tracks, use learner=transition."
        )
    clouds = [torch.from_numpy(values[:d, rows]) for rows in large]
    parts = map(torch.from_numpy, (times[heads], first, values[d:, heads]))
    snapshots = Snapshots.of(clouds, *parts)
    for column, (low, high) in zip(roles.states, snapshots.box.T, strict=True):
        if low == high:
            raise SdeidError(f"In {table.name}, {column} never changes. Set columns.state=[...].")

    notes = [
        f"Read {counted(snapshots.counts.sum(), 'unlinked sample')} in "
        f"{counted(len(large), 'snapshot')} of {counted(first.sum(), 'population')}.",
        line,
    ]
    named = {"Group": roles.group, "State": roles.states, "Input": roles.inputs}
    notes += [f"{role}: {listed(own)}." for role, own in named.items() if own]
    if not is_whole.all():
        notes.append(f"Dropped {counted((~is_whole).sum(), 'row')} with a value missing.")
    if small := len(groups) - len(large):
        notes.append(f"Dropped {counted(small, 'snapshot')} of under {FEWEST_SAMPLES} samples.")
    names = headings.formula_names([column.heading for column in variables], d)
    shown = {name: column.heading or name for name, column in zip(names, variables, strict=True)}
    return SnapshotRecording(
        snapshots, tuple(names[:d]), tuple(names[d:]), shown, unit, (*notes, *table.notes)
    )


def _may_be_tracks(table: Table, roles: Roles) -> bool:
    if roles.track or table.having(PART) or not roles.stamps:
        return True
    times = roles.stamps.values
    # Tracks that lie end to end never repeat a time in neighbouring rows. Sorted samples nearly
    # always do, and shuffled ones as often as chance has it.
    return len(times) < FEWEST_SAMPLES * len(np.unique(times)) or bool(np.diff(times).all())


def _times(table: Table, roles: Roles, dt: float | None) -> tuple[np.ndarray, str, str]:
    """Each row's time, its unit, and a note. With dt, the column counts steps."""
    stamps = roles.stamps
    if stamps is None or (stamps.is_counter and dt is None):
        raise SdeidError(
            f"Snapshots need each row's time, and {table.name} shows none. Name its column with "
            "columns.time=, and add dt= if that counts steps."
        )
    times = stamps.values + stamps.origin
    if dt is not None:
        return times * dt, "", f"Time: dt = {dt:.6g} for each count of {stamps}."
    return times, stamps.unit, f"Time: {stamps}{f', in {stamps.unit}' if stamps.unit else ''}."
