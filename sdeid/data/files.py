"""The files that `mode=simulate` takes and writes."""

from pathlib import Path

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from sdeid.data.tracks import Tracks
from sdeid.errors import SdeidError
from sdeid.saving import write_table
from sdeid.sde.structure import TIME, Structure

MAX_STARTS = 1_000_000


def write_csv(tracks: Tracks, structure: Structure, path: Path) -> int:
    """Write a simulation with one row an observation: track, time, states, inputs. A path that
    diverged has fewer rows. Return their number."""
    assert tracks.design is not None
    length = len(tracks.design.times)
    # The file keeps the paths of one start together.
    rows = torch.arange(len(tracks.times)).view(tracks.design.paths, -1, length).transpose(0, 1)
    *columns, clock = tracks.points(rows.flatten(), timed=True).cpu().numpy()
    table = pd.DataFrame(dict(zip(structure.variables, columns, strict=False)))
    for name, column in (("t", clock), ("track", np.arange(len(clock)) // length)):
        table.insert(0, name + "_" if name in table else name, column)
    table = table.dropna(ignore_index=True)
    write_table(table, path)
    return len(table)


def read_starts(path: str, structure: Structure) -> Tensor:
    """(variables, starts), from CSV with a column for each state. Inputs and t may be left out."""
    try:
        table = pd.read_csv(path, skipinitialspace=True, nrows=MAX_STARTS + 1)
        defaults = structure.inputs | ({TIME: 0.0} if structure.timed else {})
        table = table.assign(**{k: v for k, v in defaults.items() if k not in table})
        starts = torch.tensor(table[list(structure.variables)].to_numpy(dtype=float).T.copy())
        if not 0 < len(table) <= MAX_STARTS or not starts.isfinite().all():
            raise ValueError
    except (ValueError, KeyError):
        raise SdeidError(
            f"Cannot read the starts in {path}. Give the header {','.join(structure.variables)}, "
            f"and from 1 to {MAX_STARTS:,} rows of numbers."
        ) from None
    return starts
