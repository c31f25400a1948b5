"""Look at the would-be states, track by track: is each one a process?"""

from itertools import product
from typing import Any

import numpy as np
import pandas as pd

from sdeid.data.reading import cells, headings
from sdeid.data.reading.ordering import Rows
from sdeid.data.reading.roles import Roles
from sdeid.data.reading.table import Column, Table, as_option, listed
from sdeid.errors import SdeidError

EARTH_RADIUS = 6_371_008.8  # metres, the mean
_SIGNIFICANT = 3  # standard errors of a correlation
_FEWEST_STEPS = 200  # for that to be well below a process's correlation
_LOOKED_AT = 10_000  # rows


def settle_constants(rows: Rows, roles: Roles, table: Table) -> None:
    """A state must move. One that differs only between tracks is an input."""
    starts = np.flatnonzero(rows.first)
    for column in list(roles.states):
        values = table[column].to_numpy()[rows.index]
        low, high = np.fmin.reduceat(values, starts), np.fmax.reduceat(values, starts)
        if (low < high).any():
            continue
        roles.states.remove(column)
        differs = np.fmin.reduce(low) < np.fmax.reduce(high)
        if not roles.states:
            raise SdeidError(
                f"In {table.name}, {column} is constant. Check columns.state= and layout=."
            )
        if differs and roles.is_open:
            roles.inputs.append(column)
            table.notes.append(f"Took {column} for an input: it is constant within each track.")
        elif not (roles.is_open and roles.is_export):
            remedy = f". Leave it out: columns.state={as_option(roles.states)}."
            if differs:
                remedy = f" within each track. Move it to columns.inputs=[{column.key}]."
            raise SdeidError(f"In {table.name}, {column} is constant{remedy}")


def find_errors(keys: Any, roles: Roles, table: Table) -> None:
    """Pair the states with the columns of their errors: in the order given, or by heading."""
    named = table.select("error", keys)
    listing = keys if isinstance(keys, list | tuple) else [keys]
    if named and len(listing) == len(roles.states):
        owners = [s for s, key in zip(roles.states, listing, strict=True) if key is not None]
        roles.errors = dict(zip(owners, named, strict=True))
    else:
        free = [c for c in table.columns if c not in roles.states + roles.inputs]
        for state, column in product(roles.states, free if keys is None else named):
            is_its = headings.is_error_of(column.heading, headings.words(state.heading))
            if is_its and cells.holds_quantities(table[column]) and table[column].notna().any():
                roles.errors.setdefault(state, column)
    if set(named) - set(roles.errors.values()):
        raise SdeidError(
            f"Give columns.error a column, or null, for each state in {as_option(roles.states)}."
        )
    for state, column in roles.errors.items():
        errors, is_present = table.numbers(column), table[state].notna()
        remedy = "Correct it, or leave the errors out with columns.error=[]."
        table.refuse(is_present & (errors < 0), column, f"is a negative error. {remedy}")
        table.refuse(is_present & np.isnan(errors), state, f"has no error in {column}. {remedy}")
        table.frame[column] = errors


def question(rows: Rows, roles: Roles, table: Table) -> None:
    """Stop at a counter or white noise beside a real process, unless the user named the states."""
    index, inside = rows.index[:_LOOKED_AT], ~rows.first[1:_LOOKED_AT]
    doubts, processes = {}, []
    for column in roles.states:
        values = table[column].to_numpy()[index]
        pairs = pd.DataFrame({"now": values[1:][inside], "before": values[:-1][inside]}).dropna()
        # Of ranks, since one wild value would hide a process's memory.
        steps, correlation = pairs.now - pairs.before, pairs.corr("spearman").to_numpy()[0, 1]
        if ((steps / steps.median() - 1).abs() < 1e-6).mean() > 0.95:
            doubts[column] = "moves in equal steps, like a counter"
        elif len(pairs) >= _FEWEST_STEPS and abs(correlation) < _SIGNIFICANT / len(pairs) ** 0.5:
            doubts[column] = "has no memory from row to row, like white noise"
        elif abs(correlation) > 0.5:
            processes.append(column)
    for column, doubt in doubts.items():
        if processes and roles.is_open and not roles.is_export:
            others = as_option([other for other in roles.states if other not in doubts])
            raise SdeidError(
                f"In {table.name}, {column} {doubt}. Leave it out with columns.state={others}, "
                f"or keep it with columns.state={as_option(roles.states)}."
            )
        table.notes.append(f"The state in {column} {doubt}.")


def offer_metres(roles: Roles, table: Table, is_wanted: bool) -> None:
    pair = [
        next((column for column in roles.states if headings.means(column.heading, pattern)), None)
        for pattern in (headings.LONGITUDE, headings.LATITUDE)
    ]
    if pair[0] and pair[1] and is_wanted:
        _project([pair[0], pair[1]], roles, table)
    elif all(pair):
        table.notes.append("The positions are in degrees; metres=true projects them to metres.")
    elif is_wanted:
        raise SdeidError("metres=true needs states headed longitude and latitude. Rename them.")


def _project(pair: list[Column], roles: Roles, table: Table) -> None:
    """So that distances from the positions' centre are true."""
    for column, limit in zip(pair, (360, 90), strict=True):
        table.refuse(table[column].abs() > limit, column, "is not in degrees. Leave out metres=.")
    longitude, latitude = (np.radians(table[column].to_numpy()) for column in pair)
    middle, level = np.angle(np.nanmean(np.exp(1j * longitude))), np.nanmean(latitude)
    east, meridian = np.cos(latitude) * [np.sin(longitude - middle), np.cos(longitude - middle)]
    north = np.cos(level) * np.sin(latitude) - np.sin(level) * meridian
    up = np.sin(level) * np.sin(latitude) + np.cos(level) * meridian
    scale = EARTH_RADIUS / np.sinc(np.arctan2(np.hypot(east, north), up) / np.pi)
    for column, heading, values in zip(pair, ("east (m)", "north (m)"), (east, north), strict=True):
        projected = Column(column.number, heading)
        table.frame = table.frame.rename(columns={column: projected})
        table.frame[projected] = scale * values
        roles.states[roles.states.index(column)] = projected
    table.notes.append(
        f"Projected {listed(pair)} to metres from longitude {np.degrees(middle):.6f}, "
        f"latitude {np.degrees(level):.6f}."
    )
