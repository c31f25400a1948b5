"""Turn arrays, lists and mappings of them, data frames and xarray objects into tables."""

import math
from itertools import product
from typing import Any

import numpy as np
import pandas as pd
import torch

from sdeid.data.reading import cells, header, headings, limits
from sdeid.data.reading.table import PART, Table, labelled, no_rows
from sdeid.errors import SdeidError

_STATE_DIMENSION = r"(space|state|variable|component|coord|coordinate|axis|channel|dim|xyz?)s?"


def _as_numbers(source: Any, name: str) -> np.ndarray:
    if isinstance(source, torch.Tensor):
        source = source.detach().cpu()
        source = source if source.is_complex() else source.double()
    try:
        array = np.asanyarray(source)
        if array.dtype.kind in "cmM":
            raise TypeError
        if array.dtype == np.int64 and not np.ma.is_masked(array):  # it may hold epoch stamps
            return np.asarray(array)
        return np.asarray(np.ma.filled(array.astype(float, copy=False), np.nan))
    except (TypeError, ValueError):
        raise SdeidError(
            f"{name} does not hold real numbers. Give a path, an array, a list of arrays "
            "or a DataFrame."
        ) from None


def from_array(source: Any, name: str) -> Table:
    if getattr(getattr(source, "dtype", None), "names", None):
        return from_frame(pd.DataFrame(source.ravel()), name)
    array = _as_numbers(source, name)
    if array.ndim not in (1, 2, 3) or not array.size:
        raise SdeidError(
            f"{name} has the shape {array.shape}. Give (n,), (n, states) or (tracks, n, states)."
        )
    rows = array.reshape(-1, array.shape[-1] if array.ndim > 1 else 1)
    limits.require_shape(len(rows), rows.shape[1], name)
    table = Table(name, labelled(pd.DataFrame(rows, copy=False), [""] * rows.shape[1]))
    return table.split(PART, range(len(array)), array.shape[1]) if array.ndim == 3 else table


def from_tracks(tracks: dict[Any, Any], name: str) -> Table:
    arrays = {key: np.c_[_as_numbers(track, name)] for key, track in tracks.items()}
    for key, array in arrays.items():
        if array.ndim > 2 or array.shape[1] != next(iter(arrays.values())).shape[1]:
            raise SdeidError(
                f"Track {key} of {name} has the shape {array.shape}. "
                "Give each track as (n,) or (n, states), with the same states."
            )
    table = from_array(np.concatenate(list(arrays.values())), name)
    return table.split(PART, arrays, list(map(len, arrays.values())))


def from_frame(frame: Any, name: str) -> Table:
    frame = frame.to_frame(frame.name or "") if isinstance(frame, pd.Series) else frame
    limits.require_shape(len(frame), len(frame.columns), name)
    names = [str(key) for key in frame.columns]
    if isinstance(frame.columns, pd.MultiIndex):
        levels = zip(frame.columns.names, *frame.columns, strict=True)
        names = header.combined([list(map(str, level)) for level in levels])[1:]
    elif list(frame.columns) == list(range(len(names))):
        names = [""] * len(names)
    columns = [values.array for _, values in frame.items()]
    # The index comes last, so that the columns keep their numbers.
    for level, key in enumerate(frame.index.names):
        index = frame.index.get_level_values(level)
        if key is not None or not index.equals(pd.RangeIndex(len(frame))):
            unnamed = "index" if level == frame.index.nlevels - 1 else "track"
            names.append(unnamed if key is None else str(key))
            columns.append(index.to_timestamp() if isinstance(index, pd.PeriodIndex) else index)
    tidied = {k: cells.tidied(pd.Series(values, copy=False)) for k, values in enumerate(columns)}
    return Table(name, labelled(pd.DataFrame(tidied, copy=False), names))


def from_mapping(variables: dict[str, Any], name: str) -> Table:
    """Named arrays, as in an npz file: columns, tracks, or tracks with the times they share."""
    arrays = {str(key): np.asarray(array) for key, array in variables.items()}
    scalars = [key for key, array in arrays.items() if array.size <= 1]
    arrays = {key: array for key, array in arrays.items() if key not in scalars}
    key, only = next(iter(arrays.items())) if len(arrays) == 1 else ("", np.zeros(0))
    if only.dtype == object and np.ndim(only.flat[0]):  # a cell array of MATLAB's
        table = from_tracks(dict(enumerate(only.flat, start=1)), name)
    elif only.ndim > 1 or only.dtype.names or key == "arr_0":
        table = from_array(only, name)
    elif arrays and all(headings.means(key, rf"arr \d+|{headings.ONE_TRACK}") for key in arrays):
        table = from_tracks(arrays, name)
    else:
        table = _sharing_rows(arrays, name)
    if scalars:
        table.notes.append(f"Left out the single values {', '.join(scalars)}.")
    return table


def from_matlab(variables: dict[str, Any], name: str) -> Table:
    """MATLAB's users keep a few states in the rows of a matrix as often as in its columns."""
    key, *others = [key for key, array in variables.items() if np.ndim(array) > 1] or [""]
    rows, *rest = np.shape(variables.get(key, []))
    if others or len(rest) != 1 or not rows <= limits.MAX_UNNAMED_STATES < rest[0]:
        return from_mapping(variables, name)
    table = from_mapping(variables | {key: variables[key].T}, name)
    table.notes.append(f"Took the rows of {key} for columns: states, or tracks if layout=columns.")
    return table


def _sharing_rows(arrays: dict[str, np.ndarray], name: str) -> Table:
    """Arrays of (n,), (n, d), (tracks, n) or (tracks, n, d), of which the first kind tells n."""
    length = next((len(array) for array in arrays.values() if array.ndim == 1), 0)
    cubes = {
        key: a.reshape(1, length, -1) if a.ndim < 3 and len(a) == length else np.atleast_3d(a)
        for key, a in arrays.items()
    }
    tracks = max(map(len, cubes.values()), default=1)
    if not cubes or {cube.shape[:-1] for cube in cubes.values()} - {(1, length), (tracks, length)}:
        shapes = ", ".join(f"{key} {array.shape}" for key, array in list(arrays.items())[:8])
        raise SdeidError(
            f"Cannot line up the arrays of {name}: {shapes or 'none'}. Save one array, or times "
            "as t (n,) and states as (n, states) or (tracks, n, states)."
        )
    limits.require_shape(tracks * length, sum(cube.shape[2] for cube in cubes.values()), name)
    columns = {
        f"{key}{k + 1}" if cube.shape[2] > 1 else key: np.resize(values, tracks * length)
        for key, cube in cubes.items()
        for k, values in enumerate(np.moveaxis(cube, 2, 0))
    }
    table = from_frame(pd.DataFrame(columns), name)
    for key in [key for key, cube in cubes.items() if len(cube) > 1 and arrays[key].ndim == 2]:
        table.notes.append(f"Took the rows of {key} for tracks. Transpose it if they are states.")
    return table.split(PART, range(tracks), length) if tracks > 1 else table


def from_xarray(data: Any, name: str) -> Table:
    """Rows run along the time. Any other dimension numbers the tracks, unless it names states."""
    if not hasattr(data, "data_vars"):
        if all(headings.means(str(dim), r"dim \d") for dim in data.dims):
            return from_array(data.values, name)
        data = data.to_dataset(name=data.name or "")
    if not (sizes := dict(data.sizes)):
        raise no_rows(name)
    limits.require_shape(math.prod(sizes.values()), len(data.variables), name)
    rows = f"{headings.TIME}|{headings.COUNTER}|obs"
    along = max(sizes, key=lambda dim: (headings.means(str(dim), rows), sizes[dim]))
    for dim in [dim for dim in sizes if dim != along]:
        labels = list(map(str, data[dim].values))
        if headings.means(str(dim), _STATE_DIMENSION) or set(labels) <= set("xyz"):
            for key in [key for key in data.data_vars if dim in data[key].dims]:
                stem = f"{key} " if len(data.data_vars) > 1 or labels[0].isdecimal() else ""
                states = data[key].assign_coords({dim: [(stem + n).strip() for n in labels]})
                data = data.drop_vars(key).assign(states.to_dataset(dim).data_vars)
            data = data.drop_dims(dim, errors="ignore")
    across = [dim for dim in data.sizes if dim != along]
    frame = data.to_dataframe([*across, along]).droplevel(across)
    table = from_frame(frame if along in data.coords else frame.reset_index(drop=True), name)
    ids = map(":".join, product(*(map(str, data[dim].values) for dim in across)))
    return table.split(PART, ids, sizes[along]) if across else table
