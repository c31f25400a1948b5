"""Put rows in order within their tracks, and tracks in an order of their own."""

from dataclasses import dataclass

import numpy as np

from sdeid.data.reading import headings
from sdeid.data.reading.roles import Roles
from sdeid.data.reading.table import BLOCK, FILE, PART, Table
from sdeid.errors import SdeidError


@dataclass
class Rows:
    """Some of a table's rows, track by track."""

    index: np.ndarray  # each one's row in the table
    first: np.ndarray  # whether it begins a track
    times: np.ndarray

    def keep(self, kept: np.ndarray) -> None:
        if not kept.all():
            self.first = changes(self.first.cumsum()[kept])
            self.index, self.times = self.index[kept], self.times[kept]

    def reorder(self, order: np.ndarray) -> None:
        self.index, self.times = self.index[order], self.times[order]


def changes(values: np.ndarray) -> np.ndarray:
    changed = np.ones(len(values), bool)
    changed[1:] = values[1:] != values[:-1]
    return changed


def lengths_of(first: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Where each track starts, and its number of rows."""
    starts = np.flatnonzero(first)
    return starts, np.diff(starts, append=len(first))


def arrange(table: Table, roles: Roles) -> Rows:
    """Group the rows by track and sort them by time. Without stamps, the times count rows."""
    keys = [table.codes(column) for column in roles.track + table.having(PART, FILE)]
    index = np.arange(len(table.frame))
    if any((key[1:] < key[:-1]).any() for key in keys):
        index = np.lexsort(keys)
    first, has_track = index == index[0], np.ones(len(index), bool)
    for key in keys:
        first |= changes(key := key[index])
        has_track &= key >= 0
    if roles.stamps:
        rows = Rows(index, first, roles.stamps.values[index])
    else:
        starts, lengths = lengths_of(first)
        rows = Rows(index, first, np.arange(len(index), dtype=float) - starts.repeat(lengths))
        if table.having(BLOCK):
            cuts = changes(table.codes(BLOCK)[index]) & ~first
            rows.first |= cuts
            where = f"first above {table.place(index[np.argmax(cuts)])}"
            table.note(
                f"Cut the track at {{}}, {where}. Write NaN for a missing value.",
                cuts,
                "blank line",
            )
    has_time = ~np.isnan(rows.times)
    table.note("Dropped {} with no track.", ~has_track & has_time)
    table.note("Dropped {} with no time.", ~has_time)
    rows.keep(has_track & has_time)
    if roles.stamps:
        _sort(rows, roles, table)
    for column in roles.group:
        rows.first |= changes(table.codes(column)[rows.index])
    return rows


def may_divide(roles: Roles, table: Table) -> bool:
    """Whether rows that share a track and a stamp are surely different objects."""
    has_frames = any(headings.means(column.heading, "frame") for column in table.columns)
    return bool(roles.track and roles.stamps and (has_frames or roles.stamps.is_counter))


def _sort(rows: Rows, roles: Roles, table: Table) -> None:
    steps, inside = np.diff(rows.times), ~rows.first[1:]
    back = (steps < 0) & inside
    if not back.any():
        return
    is_backwards = back.sum() > ((steps > 0) & inside).sum()
    against = (steps > 0) & inside if is_backwards else back
    is_shuffled = against.sum() > 0.3 * inside.sum()
    order = _by_time(rows, is_backwards)
    sorted_steps = np.diff(rows.times[order])[inside]
    # Tracks that overlap in time would be merged by sorting, which shows as shorter steps.
    is_merged = np.median(sorted_steps) < 0.9 * np.median(np.abs(steps[inside & ~against]))
    is_one_track = (sorted_steps > 0).all() and (is_shuffled or not is_merged)
    # TrackMate lists the spots of a family in no particular order.
    is_trackmate = any(headings.means(column.heading, "position x") for column in roles.states)
    is_family = may_divide(roles, table) and (is_shuffled or is_trackmate)
    if against.any() and not is_one_track and not is_family:
        if is_shuffled and np.ptp(rows.times[1:][against]) > 0:
            raise SdeidError(
                f"The times in {roles.stamps} repeat and are out of order, as at "
                f"{table.place(rows.index[np.argmax(against) + 1])}. "
                "Name the column that tells the tracks apart with columns.track=."
            )
        rows.first[1:] |= against
        table.note("Began a track where the time restarts, {}.", against, "time")
        if not is_backwards:
            return
        order = _by_time(rows, is_backwards)
    rows.reorder(order)
    table.notes.append("Sorted the rows by time.")


def _by_time(rows: Rows, is_backwards: bool) -> np.ndarray:
    # Among equal stamps, a backwards file has the later row first.
    ties = [-rows.index] if is_backwards else []
    return np.lexsort([*ties, rows.times, rows.first.cumsum()])


def split_families(rows: Rows, points: np.ndarray) -> None:
    """Follow each of the objects that share a track's id, by the least movement between frames.

    A mother's track ends where she divides, since that step is no diffusion.
    """
    from scipy.optimize import linear_sum_assignment
    from scipy.spatial.distance import cdist

    family = rows.first.cumsum()
    starts, sizes = lengths_of(rows.first | changes(rows.times))
    branch = np.where(np.isin(family, family[starts[sizes > 1]]), np.arange(len(family)), -family)
    for k in np.flatnonzero((branch[starts] >= 0) & ~rows.first[starts]):
        before, now = slice(starts[k - 1], starts[k]), slice(starts[k], starts[k] + sizes[k])
        distances = cdist(points[before], points[now], "sqeuclidean")
        # A file that lists each daughter's rows together tells more than the distances do.
        is_apart = rows.index[before, None] + 1 != rows.index[now]
        old, new = linear_sum_assignment(
            distances if is_apart.all(1).any() or len(is_apart) == 1 else is_apart
        )
        mothers = np.delete(distances, new, axis=1).argmin(axis=0)
        goes_on = (old[:, None] != mothers).all(axis=1)
        branch[now][new[goes_on]] = branch[before][old[goes_on]]
    order = np.argsort(branch, kind="stable")
    rows.reorder(order)
    rows.first = changes(branch[order])


def sort_tracks(rows: Rows, variables: list[np.ndarray]) -> None:
    """Put long tracks first, and equally long ones in the order of their values, not their ids."""
    starts, lengths = lengths_of(rows.first)
    keys = [-lengths, *(variables[0][rows.index[starts + k]] for k in (0, 1))]
    if len(np.unique(keys[1])) < len(starts):
        # Tracks that begin alike differ in a sum with irregular weights.
        weights = np.sqrt(np.arange(2, len(rows.index) + 2) - starts.repeat(lengths))
        contents = [*(np.nan_to_num(values[rows.index]) for values in variables), rows.times]
        keys += [np.add.reduceat(weights * values, starts) for values in contents]
    order = np.lexsort(keys[::-1])
    lengths = lengths[order]
    shifts = starts[order] - (lengths.cumsum() - lengths)
    rows.reorder(order := shifts.repeat(lengths) + np.arange(len(rows.index)))
    rows.first = rows.first[order]
