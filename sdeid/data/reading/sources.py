"""Open whatever the user gave as tables: one a file. Nothing in a file is ever executed."""

import bz2
import glob
import gzip
import io
import lzma
import math
import os
import zipfile
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from sdeid.data.reading import arrays, limits
from sdeid.data.reading.table import FILE, Options, Table, no_rows
from sdeid.data.reading.text import read_text
from sdeid.errors import SdeidError

_IN_MEMORY = "the data"
_UNPACKERS: dict[str, Any] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}


def open_tables(source: Any, options: Options) -> list[Table]:
    items = list(source) if isinstance(source, list | tuple) and source else [source]
    if all(isinstance(item, str | os.PathLike) for item in items):
        paths = [path for item in items for path in matching_files(item)]
        return _open_files(list(dict.fromkeys(paths)), options)
    if all(isinstance(item, pd.DataFrame | pd.Series) for item in items):
        names = [f"frame {k}" for k in range(len(items))] if items[1:] else [_IN_MEMORY]
        return list(map(arrays.from_frame, items, names))
    if hasattr(source, "dims"):
        return [arrays.from_xarray(source, _IN_MEMORY)]
    if isinstance(source, dict):
        return [arrays.from_mapping(source, _IN_MEMORY)]
    is_nested = all(isinstance(item, list | tuple) for item in items)
    is_tracks = len(set(map(len, items))) > 1 if is_nested else getattr(items[0], "ndim", 0)
    if is_tracks and items[0] is not source:
        return [arrays.from_tracks(dict(enumerate(items)), _IN_MEMORY)]
    return [arrays.from_array(source, _IN_MEMORY)]


def matching_files(pattern: str | os.PathLike[str]) -> list[Path]:
    path = Path(os.path.expanduser(pattern))
    if os.path.isdir(path):
        raise SdeidError(f"{path} is a folder. Name its files, as in data='{path / '*.csv'}'.")
    names = [str(path)] if os.path.exists(path) else glob.glob(str(path), recursive=True)
    paths = [Path(name) for name in sorted(names) if os.path.isfile(name)]
    if not paths:
        raise SdeidError(f"No file matches '{pattern}'. Check data= and the current folder.")
    limits.require_at_most(len(paths), limits.MAX_FILES, "files", path.name)
    limits.require_at_most(sum(map(os.path.getsize, paths)), limits.MAX_BYTES, "bytes", path.name)
    return paths


def _open_files(paths: list[Path], options: Options) -> list[Table]:
    folder = os.path.commonpath([path.absolute().parent for path in paths])
    tables: list[Table] = []
    rows = 0
    for path in paths:
        name = path.absolute().relative_to(folder).as_posix()
        try:
            opened = _open_file(path, name, options)
        except SdeidError:
            raise
        except ImportError as error:
            remedy = "Install it with pip install 'sdeid[hdf]'"
            raise SdeidError(f"Reading {name} needs {error.name or 'h5py'}. {remedy}.") from None
        except Exception as error:  # each format's library has exceptions of its own
            guess = "it is damaged, too large, or holds Python objects, which are never loaded"
            cause = getattr(error, "strerror", None) or guess
            raise SdeidError(f"Cannot read {name}: {cause}. Check it, or save it again.") from error
        tables += opened
        rows += sum(len(table.frame) for table in opened)
        limits.require_shape(rows, len(opened[0].columns), name if not paths[1:] else "data=")
    return tables


def _open_file(path: Path, name: str, options: Options) -> list[Table]:
    suffix = path.suffix.lower()
    if suffix in (".npz", ".zip", ".xlsx", ".xlsm"):
        with zipfile.ZipFile(path) as archive:
            limits.require_unpacked(sum(member.file_size for member in archive.infolist()), name)
    match suffix:
        case ".npy":  # mapping refuses a header that promises more than the file holds
            return [arrays.from_array(np.load(path, "r", allow_pickle=False), name)]
        case ".npz":
            with np.load(path, allow_pickle=False) as members:
                return [arrays.from_mapping(dict(members), name)]
        case ".zip":
            return _open_zip(path, name, options)
        case ".xlsx" | ".xlsm":
            return [_open_workbook(path, name, options)]
        case ".parquet" | ".pq":
            return [_open_parquet(path, name)]
        case ".mat" if options.layout != "rows":
            return [arrays.from_matlab(_variables(path, name), name)]
        case ".mat" | ".h5" | ".hdf5" | ".hdf":
            return [arrays.from_mapping(_variables(path, name), name)]
        case ".nc" | ".nc4" | ".cdf":
            import xarray

            with xarray.open_dataset(path) as dataset:
                return [arrays.from_xarray(dataset, name)]
    with _UNPACKERS.get(suffix, open)(path, "rb") as stream:
        return [read_text(stream, name, options)]


def _open_zip(path: Path, name: str, options: Options) -> list[Table]:
    with zipfile.ZipFile(path) as archive:
        # macOS adds hidden files of its own.
        members = [m for m in sorted(archive.namelist()) if m.split("/")[-1][:1] not in ("", ".")]
        chosen = [m for m in members if m.lower().endswith((".csv", ".tsv"))] or members
        if not chosen:
            raise no_rows(name)
        limits.require_at_most(len(chosen), limits.MAX_FILES, "files", name)
        tables = [read_text(archive.open(m), f"{name}/{m}", options) for m in chosen]
    if others := sorted(set(members) - set(chosen)):
        tables[0].notes.append(f"Left out {', '.join(others)} in {name}.")
    return tables


def _open_workbook(path: Path, name: str, options: Options) -> Table:
    """A sheet has titles and headers as text has, so it is read as the CSV that it would save."""
    with pd.ExcelFile(path, engine="openpyxl") as book:
        sheet, *others = book.book.worksheets
        limits.require_shape(sheet.max_row or 0, sheet.max_column or 0, name)
        frame = pd.read_excel(book, sheet.title, header=None, dtype=object, na_filter=False)
    text = frame.to_csv(header=False, index=False, sep=options.sep or ";")
    table = read_text(io.BytesIO(text.encode("utf-8-sig")), name, options)
    if others:
        table.notes.append(f"Read only the first sheet of {name}, '{sheet.title}'.")
    return table


def _open_parquet(path: Path, name: str) -> Table:
    import pyarrow.parquet

    file = pyarrow.parquet.ParquetFile(
        path
    )  # pandas' own reader takes longer to import than to read
    about = file.metadata
    limits.require_shape(about.num_rows, about.num_columns, name)
    groups = map(about.row_group, range(about.num_row_groups))
    limits.require_unpacked(sum(group.total_byte_size for group in groups), name)
    return arrays.from_frame(file.read().to_pandas(), name)


def _variables(path: Path, name: str) -> dict[str, Any]:
    """The arrays in a MATLAB or HDF5 file, by name. MATLAB's version 7.3 is HDF5, transposed."""
    import scipy.io

    is_matlab = path.suffix.lower() == ".mat"
    if is_matlab and scipy.io.matlab.matfile_version(path)[0] < 2:
        limits.require_unpacked(sum(8 * math.prod(v[1]) for v in scipy.io.whosmat(path)), name)
        variables = pd.json_normalize(scipy.io.loadmat(path, simplify_cells=True)).iloc[0]
        return {str(k).split(".")[-1]: v for k, v in variables.items() if str(k)[:2] != "__"}
    import h5py

    with h5py.File(path) as file:
        keys: list[str] = []
        file.visit(keys.append)
        if any("pandas_type" in file[key].attrs for key in keys):
            raise SdeidError(f"pandas pickled parts of {name}. Save it as CSV or Parquet.")
        found = {key: file[key] for key in keys if isinstance(file[key], h5py.Dataset)}
        if any(data.external or data.is_virtual for data in found.values()):
            raise SdeidError(f"{name} points to other files. Save the arrays themselves in it.")
        limits.require_unpacked(sum(data.nbytes for data in found.values()), name)
        # Names keep their groups only if they need them to differ.
        short = {key.split("/")[-1]: data for key, data in found.items()}
        found = short if len(short) == len(found) else found
        return {k: data[()].T.squeeze() if is_matlab else data[()] for k, data in found.items()}


def concatenate(tables: list[Table]) -> Table:
    """One table from several with the same columns, in any order if they have headings."""
    first = tables[0]
    if len(tables) == 1:
        return first
    frames, labels = [], sorted(first.columns, key=lambda column: column.heading)
    for table in tables:
        own = sorted(table.columns, key=lambda column: column.heading)
        if [column.heading for column in own] != [column.heading for column in labels]:
            raise SdeidError(
                f"{table.name} and {first.name} have different columns. "
                "Narrow data= to the files that share theirs."
            )
        frames.append(table.frame.rename(columns=dict(zip(own, labels, strict=True))))
    frame = pd.concat(frames, ignore_index=True)
    frame = frame.astype(dict.fromkeys(frame.select_dtypes(["object", "str"]), "str"))
    notes = [f"Read {len(tables):,} tables; no track runs from one into the next."]
    notes += list(dict.fromkeys(note for table in tables for note in table.notes))[:8]
    whole = Table(f"{first.name} and the rest", frame, notes, first.periods)
    return whole.split(FILE, [table.name for table in tables], list(map(len, frames)))
