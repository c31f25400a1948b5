"""Decide which columns of a long table are the time, the track, the states and the inputs."""

from dataclasses import dataclass, field

import numpy as np
import pandas as pd

from sdeid.data.reading import cells, dates, headings, limits
from sdeid.data.reading.stamps import Stamps, find_time, read_stamps, rises
from sdeid.data.reading.table import FILE, PART, Column, Options, Table, as_option
from sdeid.errors import SdeidError


@dataclass
class Roles:
    stamps: Stamps | None
    track: list[Column]
    group: list[Column]
    states: list[Column]
    inputs: list[Column]
    is_open: bool  # the states were not named, so some may yet prove to be none
    is_export: bool  # of a known program, which may write coordinates that it does not use
    errors: dict[Column, Column] = field(default_factory=dict)  # by state


def assign(table: Table, options: Options) -> Roles:
    given = options.columns
    chosen = {option: table.select(option, keys) for option, keys in vars(given).items()}
    group = chosen.pop("group")  # it may also be the track, or an input
    errors = chosen.pop("error")  # states may share one
    taken = [column for columns in chosen.values() for column in columns] + list(set(errors))
    if twice := [column for column in taken if taken.count(column) > 1]:
        raise SdeidError(f"The columns.* options name {twice[0]} twice. Give it one role.")
    free = [c for c in table.columns if c not in taken + group and table[c].notna().any()]
    is_simulated = [column.heading.rstrip("_") for column in table.columns[:2]] == ["track", "t"]
    track = chosen["track"]
    if given.track is None:
        track = [c for c in free if c.number == 0] if is_simulated else _named_tracks(free, table)
    free = [column for column in free if column not in track]
    time, is_counter = chosen["time"], False
    if given.time is None:
        time, is_counter = find_time(table, free, bool(track), options.dt is not None)
    stamps = read_stamps(table, time, is_counter, track, options) if time else None
    free = [column for column in free if column not in time]
    # A system's states may have any names, but they are never whole numbers throughout.
    free = [
        column
        for column in free
        if (is_simulated and not _is_label(table[column]))
        or not _is_bookkeeping(column, table, [*time, *track])
    ]
    if given.track is None and len(free + group + chosen["state"]) > 1:
        track = track + _unnamed_track(free, group, track, stamps, table, given.state is not None)
    states, exported = chosen["state"], []
    if given.state is None:
        states = [c for c in free if c not in track and cells.holds_quantities(table[c])]
        exported = [] if is_simulated else _exported_states(states, table)
        states = exported or states
        if options.layout is None and not table.having(PART):
            _refuse_doubtful(states, stamps, table, bool(track))
    if not states:
        raise SdeidError(f"Found no states in {table.name}. Name them with columns.state=[...].")
    is_open, is_export = given.state is None, bool(exported) or is_simulated
    return Roles(stamps, track, group, states, chosen["inputs"], is_open, is_export)


def _is_label(values: pd.Series) -> bool:
    if cells.is_text(values):
        return not (
            dates.is_date(values) or dates.is_duration(values) or cells.holds_quantities(values)
        )
    return cells.is_numeric(values) and not cells.has_fractions(values)


def _named_tracks(free: list[Column], table: Table) -> list[Column]:
    def repeats(values: pd.Series) -> bool:  # TrackMate's ID numbers the spots
        return any(some.nunique() < 0.9 * some.count() for some in (values.head(1000), values))

    named = [c for c in free if headings.means(c.heading, headings.TRACK) and repeats(table[c])]
    return [column for column in named if not _is_copy(column, named[: named.index(column)], table)]


def _is_copy(column: Column, others: list[Column], table: Table) -> bool:
    return any(table[column].equals(table[other]) for other in others)


def _is_bookkeeping(column: Column, table: Table, used: list[Column]) -> bool:
    """Whether a column is a row number, an id, a second clock, a copy or a value's error."""
    heading, values = column.heading, table[column]
    if headings.means(heading, rf"{headings.INDEX}|{headings.COUNTER}|(event |spot )?id"):
        return True
    if headings.means(heading, f"{headings.TIME}|{headings.TIME_UNIT}"):
        return len(headings.words(heading)) > 1 or rises(values, share=0.0)
    if headings.means(heading, headings.CHANNEL_TIME) and rises(values):
        return True
    if used and values.dtype.kind == "i" and (values.head(1000).diff()[1:] == 1).all():
        return True
    others = [c for c in table.frame.columns[:100].to_numpy() if c.number >= 0 and c.heading]
    stems = "|".join(headings.words(other.heading) for other in others)
    is_error = headings.is_error_of(heading, stems)
    is_bias = heading.endswith((".bias", ".rbias", ".rct"))  # of PLUMED's
    earlier = [other for other in others if other.number < column.number]
    return is_error or is_bias or _is_copy(column, used + earlier, table)


def _exported_states(candidates: list[Column], table: Table) -> list[Column]:
    """The states of a kind of export whose other columns only describe them."""
    for wanted, *signs in headings.EXPORTS:
        states = [column for column in candidates if headings.means(column.heading, wanted)]
        is_known = all(any(headings.means(c.heading, s) for c in table.columns) for s in signs)
        # A weather station has a longitude too, but stays there.
        if is_known and any(table[column].head(20_000).nunique() > 1 for column in states):
            _hide_outliers(states, table)
            return states
    return []


def _hide_outliers(states: list[Column], table: Table) -> None:
    """Movebank keeps the fixes that were marked as outliers, with visible = false."""
    for column in [column for column in table.columns if column.heading == "visible"]:
        is_hidden = table[column].isin([0, "false", "False", "FALSE"])
        for state in states:
            table.frame[state] = table[state].mask(is_hidden)
        table.note("Emptied {} marked as not visible.", is_hidden)


def _unnamed_track(
    free: list[Column],
    group: list[Column],
    track: list[Column],
    stamps: Stamps | None,
    table: Table,
    is_settled: bool,
) -> list[Column]:
    """A column of labels that behaves as a track's, or tells apart tracks that share an id."""
    labelled = [
        c for c in free[:40] if _is_label(table[c]) and (cells.is_text(table[c]) or not track)
    ]
    for column in [c for c in group if stamps and c not in track] + labelled:
        labels, is_text = table.codes(column), cells.is_text(table[column])
        distinct = labels.max() + 1
        if labels.min() < 0 or not 1 < distinct <= len(labels) / 2:
            continue
        is_grouped = np.count_nonzero(np.diff(labels)) + 1 == distinct
        if stamps is None and not track:
            if is_text and is_grouped:
                return [column]
            if (is_text or is_grouped) and not is_settled:
                raise SdeidError(
                    f"Does {column} of {table.name} tell the tracks apart? If so, set "
                    f"columns.track={column.key}; if not, name the states with columns.state=[...]."
                )
        # Numbers under a heading, one a track, are more likely a setting: an input.
        if stamps and (is_text or not column.heading or not is_grouped or column in group):
            keys = table.frame[track + table.having(FILE, PART)].assign(time=stamps.values)
            moments = len(keys.drop_duplicates())
            is_steady = is_grouped or is_text or len(labels) > 0.5 * moments * distinct
            is_needed = moments < len(labels) or (is_grouped and not track)
            if is_steady and is_needed and not keys.assign(label=labels).duplicated().any():
                return [column]
    return []


def _refuse_doubtful(
    states: list[Column], stamps: Stamps | None, table: Table, has_tracks: bool
) -> None:
    is_unnamed = not any(headings.words(c.heading).strip("0123456789 ") for c in states)
    is_wide = len(states) > limits.MAX_UNNAMED_STATES and is_unnamed
    named_as_tracks = sum(headings.means(c.heading, headings.ONE_TRACK) for c in states) > 1
    named_as_tracks |= headings.are_replicates([c.heading for c in states])
    if (is_wide or named_as_tracks) and not has_tracks:
        raise SdeidError(
            f"Cannot tell the layout of {table.name}, with {len(table.columns):,} columns. "
            "Set layout=rows (a track per row), layout=columns (a track per column) "
            "or layout=long (a state per column)."
        )
    for column in states if stamps is None and states[1:] else []:
        if rises(table[column]):
            others = as_option([other for other in states if other != column])
            raise SdeidError(
                f"The values in {column} run one way, as times do. Set columns.time={column.key}, "
                f"or name the states, as in columns.state={others}."
            )
