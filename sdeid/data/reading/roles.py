"""Decide which columns of a long table are the time, the track, the states and the inputs."""

from dataclasses import dataclass, field

import numpy as np

from sdeid.data.reading import cells, dates, headings
from sdeid.data.reading.stamps import Stamps, find_stamps, is_row_index, rises
from sdeid.data.reading.table import Column, Columns, Table, as_option, listed, no_states
from sdeid.errors import SdeidError

_MAX_UNNAMED_STATES = 6  # more columns than this are as likely to be tracks


@dataclass
class Roles:
    stamps: Stamps | None
    track: list[Column]
    states: list[Column]
    inputs: list[Column] = field(default_factory=list)
    is_open: bool = False  # the states were not named, so some may yet prove to be inputs
    may_drop_constants: bool = False


def assign(table: Table, given: Columns, has_dt: bool) -> Roles:
    if table.uneven_rows:
        raise SdeidError(table.uneven_rows)
    chosen = {option: table.select(option, keys) for option, keys in vars(given).items()}
    taken = [column for columns in chosen.values() for column in columns]
    if twice := [column for column in taken if taken.count(column) > 1]:
        raise SdeidError(f"The columns.* options name {twice[0]} twice. Give it one role.")
    free = [column for column in table.columns if column not in taken and not is_empty(column)]
    is_ours = [column.heading.rstrip("_") for column in table.columns[:2]] == ["track", "t"]
    is_tracker = _is_tracker_export(table) and not is_ours
    track = chosen["track"]
    if given.track is None:
        track = [c for c in free if c.number == 0] if is_ours else _named_tracks(free)
    free = [column for column in free if column not in track]
    stamps = find_stamps(table, free, given, bool(track), has_dt)
    free = [column for column in free if not stamps or column not in stamps.columns]
    # A system's states may have any names, but they are never whole numbers throughout.
    free = [c for c in free if (is_ours and not _is_label(c)) or not _is_bookkeeping(c)]
    if not track and given.track is None and len(free) + len(chosen["state"]) > 1:
        track = _unnamed_track(free, stamps, table, is_settled=given.state is not None)
    states = chosen["state"]
    if given.state is None:
        states = [c for c in free if c not in track and cells.holds_quantities(c)]
        if is_tracker:
            states = [c for c in states if headings.means(c.heading, headings.POSITION)]
        _refuse_doubtful(states, stamps, table, bool(track))
    if not states:
        raise no_states(table.name)
    used = {*taken, *track, *states, *(stamps.columns if stamps else [])}
    if ignored := [column for column in table.columns if column not in used]:
        table.notes.append(f"Ignored {listed(ignored)}.")
    is_open = given.state is None
    return Roles(stamps, track, states, chosen["inputs"], is_open, is_ours or is_tracker)


def is_empty(column: Column) -> bool:
    if not column.is_numeric:
        return False
    return bool(np.isnan(column.values[:100]).all() and np.isnan(column.values).all())


def _is_tracker_export(table: Table) -> bool:
    patterns = (headings.POSITION, headings.COUNTER, headings.TRACKER_EXTRA)
    return all(any(headings.means(c.heading, p) for c in table.columns) for p in patterns)


def _is_label(column: Column) -> bool:
    if column.is_text:
        return not dates.is_date(column) and not dates.is_duration(column)
    return column.is_numeric and not column.has_fractions


def _named_tracks(free: list[Column]) -> list[Column]:
    named = [c for c in free if headings.means(c.heading, headings.TRACK)]
    # TrackMate's ID numbers the spots.
    return [column for column in named if _repeats(cells.codes(column))]


def _repeats(values: np.ndarray) -> bool:
    return any(len(np.unique(some)) < 0.9 * len(some) for some in (values[:1000], values))


def _is_bookkeeping(column: Column) -> bool:
    """Whether a column is a row number or a second clock."""
    if is_row_index(column) or headings.means(column.heading, f"{headings.COUNTER}|id"):
        return True
    if headings.means(column.heading, f"{headings.TIME}|{headings.TIME_UNIT}"):
        return len(headings.words(column.heading)) > 1 or rises(column, share=0.0)
    return False


def _unnamed_track(
    free: list[Column], stamps: Stamps | None, table: Table, is_settled: bool
) -> list[Column]:
    """A column of labels that behaves as a track's, whatever its heading."""
    for column in filter(_is_label, free[:40]):
        if column.is_text and cells.holds_quantities(column):
            continue
        labels = cells.codes(column)
        distinct = len(np.unique(labels))
        if np.isnan(labels).any() or not 1 < distinct <= len(labels) / 2:
            continue
        is_grouped = np.count_nonzero(np.diff(labels)) + 1 == distinct
        if stamps is None and column.is_text and is_grouped:
            return [column]
        if stamps is None and (column.is_text or is_grouped) and not is_settled:
            raise SdeidError(
                f"Does {column} of {table.name} tell the tracks apart? If so, set "
                f"columns.track={column.key}; if not, name the states with columns.state=[...]."
            )
        # Numbers under a heading, one a track, are more likely a setting: an input.
        if stamps and (column.is_text or not column.heading or not is_grouped):
            moments = len(np.unique(stamps.values))
            pairs = len(np.unique(stamps.values + 1j * labels))
            is_steady = is_grouped or column.is_text or pairs > 0.5 * moments * distinct
            if pairs == len(labels) and is_steady and (moments < pairs or is_grouped):
                return [column]
    return []


def _refuse_doubtful(
    states: list[Column], stamps: Stamps | None, table: Table, has_tracks: bool
) -> None:
    is_unnamed = not any(headings.words(c.heading).strip("0123456789 ") for c in states)
    is_wide = len(states) > _MAX_UNNAMED_STATES and is_unnamed
    named_as_tracks = sum(headings.means(c.heading, headings.ONE_TRACK) for c in states) > 1
    named_as_tracks |= headings.are_replicates([c.heading for c in states])
    if (is_wide or named_as_tracks) and table.layout is None and not has_tracks:
        raise SdeidError(
            f"Cannot tell the layout of {table.name} ({len(table):,} × {len(table.columns):,}). "
            "Set layout=rows (a track per row), layout=columns (a track per column) "
            "or layout=long (a state per column)."
        )
    for column in states if stamps is None and len(states) > 1 and not table.layout else []:
        if rises(column):
            others = as_option([other for other in states if other is not column])
            raise SdeidError(
                f"The values in {column} run one way, as times do. Set columns.time={column.key}, "
                f"or name the states, as in columns.state={others}."
            )
