"""Rows of a track that share a stamp: copies, different objects, or repeated measurements."""

import numpy as np

from sdeid.data.reading.ordering import Rows, changes, lengths_of, may_divide, split_families
from sdeid.data.reading.roles import Roles
from sdeid.data.reading.table import Table, counted
from sdeid.errors import SdeidError

_SIGNIFICANT = 3  # standard errors
_FEW = 10  # rows, too few to compare


def _repeats(rows: Rows) -> np.ndarray:
    return np.flatnonzero(~(rows.first | changes(rows.times)))


def separate(rows: Rows, roles: Roles, table: Table) -> None:
    """Drop rows that only copy the one before, and follow objects that share a track's id."""
    if not len(repeats := _repeats(rows)):
        return
    points = table.frame[roles.states].to_numpy()[rows.index]
    here, beside = points[repeats], points[repeats - 1]
    if ((here == beside) | np.isnan(here)).all():
        table.note("Dropped {} repeating the one before.", repeats)
        rows.keep(~np.isin(np.arange(len(points)), repeats))
        return
    # Different objects lie further apart than one moves from stamp to stamp.
    starts, sizes = lengths_of(rows.first | changes(rows.times))
    earlier = points[(repeats - sizes.repeat(sizes)[repeats]).clip(0)]
    apart, moved = (np.nansum(np.abs(here - other), axis=0) for other in (beside, earlier))
    if may_divide(roles, table) or (len(repeats) > _FEW and (apart > 2 * moved).any()):
        place, before = table.place(rows.index[repeats[0]]), rows.first.sum()
        fewest = np.minimum.reduceat(sizes, np.flatnonzero(rows.first[starts]))
        if not roles.track or (fewest > 1).any():  # a family has one member at some time
            raise _repeated(roles, place, "remove the column and give dt=.")
        split_families(rows, np.nan_to_num(points))
        table.notes.append(
            f"Tracks divide, first at {place}. Ended each mother there and followed each daughter, "
            f"which adds {counted(rows.first.sum() - before, 'track')}."
        )


def _repeated(roles: Roles, place: str, remedy: str) -> SdeidError:
    return SdeidError(
        f"The value in {roles.stamps} repeats at {place}. If the rows are of different tracks, "
        f"name the column that tells them apart with columns.track=; if not, {remedy} "
        "For unlinked samples, set layout=snapshots."
    )


def _changes(rows: Rows, roles: Roles, table: Table) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The states' scaled changes from row to row; which take no time; which take the least."""
    steps = np.where(rows.first[1:], np.nan, np.diff(rows.times))
    moves = np.nan_to_num(np.diff(table.frame[roles.states].to_numpy()[rows.index], axis=0))
    moves[rows.first[1:]] = 0
    is_tick = np.isclose(steps, steps[steps > 0].min(initial=np.inf), 1e-3, 0)
    return moves / moves.std(0).clip(np.finfo(float).tiny), steps == 0, is_tick


def are_close(rows: Rows, roles: Roles, table: Table) -> bool:
    """Whether rows of one stamp are too alike for its rounding to explain them.

    Even among random times, rounding leaves them a third of the mean square change of rows that
    are one tick apart.
    """
    if len(_repeats(rows)) <= _FEW:
        return False
    moves, is_shared, is_tick = _changes(rows, roles, table)
    return bool(is_tick.any() and (moves[is_shared] ** 2).mean() < (moves[is_tick] ** 2).mean() / 4)


def keep_as_measurements(rows: Rows, roles: Roles, table: Table) -> None:
    """Refuse the shared stamps if they may be rounded, or those of several tracks."""
    if not len(repeats := _repeats(rows)):
        return
    place = table.place(rows.index[repeats[0]])
    if roles.stamps and roles.stamps.is_counter:
        raise _repeated(roles, place, "remove one.")
    moves, is_shared, is_tick = _changes(rows, roles, table)
    squares, is_step = (moves**2).sum(1), ~rows.first[1:] & ~is_shared
    share = len(repeats) / np.count_nonzero(~rows.first)
    # Rounding that makes steps of no tick also makes steps of one tick, about as often or more.
    may_be_rounded = is_tick.sum() >= max(2, share * is_step.sum() / 2)
    # If errors make a repeat's change, its neighbours each undo half of it; if time does, none.
    around = np.pad(moves, [(1, 1), (0, 0)])
    undone = -(moves * (around[:-2] + around[2:]) / 2).sum(1)
    is_error = _is_positive((undone - squares / 4)[is_shared]) or are_close(rows, roles, table)
    # Tracks share most of their stamps, and are as far apart within a stamp as across two.
    may_be_tracks = share > 1 / 3 and not _is_positive(squares[is_step] - squares[is_shared].mean())
    if may_be_tracks or (may_be_rounded and not is_error):
        raise _repeated(roles, place, "give dt= for rounded stamps.")
    table.note(f"Kept {{}} of repeated measurements, first at {place}.", repeats)


def _is_positive(values: np.ndarray) -> bool:
    return len(values) > _FEW and values.mean() > _SIGNIFICANT * values.std() / len(values) ** 0.5
