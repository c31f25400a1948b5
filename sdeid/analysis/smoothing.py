"""The smoothed states of a recording, as a table in the order of its rows."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from sdeid.analysis.residuals import ResidualDiagnostics
from sdeid.data.tracks import Tracks
from sdeid.statespace.model import StateSpaceModel
from sdeid.statespace.smoother import smooth

if TYPE_CHECKING:
    from pandas import DataFrame


def smoothed_table(model: StateSpaceModel, tracks: Tracks, like: Any = None) -> DataFrame:
    """Each state's mean and `<state>_sd`. A row of the source that was not used is left empty.
    The table takes the index of `like`, if that is the pandas object that was read."""
    import pandas as pd  # late: a simulation need not import it

    assert tracks.source_rows is not None
    passes = ResidualDiagnostics.of_all(model, tracks)
    means, variances = smooth(passes.likelihood, passes.state_space, passes.discretisation)
    states = model.sde.structure.states
    values = np.full((tracks.source_length, len(states), 2), np.nan)
    values[tracks.source_rows] = np.stack([means.T, variances.sqrt().T], axis=2)
    names = [name + suffix for name in states for suffix in ("", "_sd")]
    indexed = isinstance(like, pd.DataFrame | pd.Series) and len(like) == len(values)
    return pd.DataFrame(values.reshape(len(values), -1), like.index if indexed else None, names)
