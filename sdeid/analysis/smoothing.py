"""The smoothed states of a recording, as a table in the order of its rows."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np
from torch import Tensor

from sdeid.analysis.residuals import ResidualDiagnostics
from sdeid.data.tracks import Tracks
from sdeid.sde.chains import Chain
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
    columns: dict[str, Tensor] = {}
    for name, mean, variance in zip(model.sde.structure.states, means, variances, strict=True):
        columns |= {name: mean, f"{name}_sd": variance.sqrt()}
    if chain := model.sde.latent.chain:
        mixture = passes.likelihood.mixture(passes.state_space, passes.discretisation)
        columns |= _chain_columns(chain, mixture.posterior.smoothed, set(columns))
    values = np.full((tracks.source_length, len(columns)), np.nan)
    values[tracks.source_rows] = np.stack(list(columns.values()), axis=1)
    indexed = isinstance(like, pd.DataFrame | pd.Series) and len(like) == len(values)
    return pd.DataFrame(values, like.index if indexed else None, list(columns))


def _chain_columns(chain: Chain, chances: Tensor, taken: set[str]) -> dict[str, Tensor]:
    name = "regime" if chain.switches_regimes else "h"
    while name in taken:
        name += "_"
    if chain.switches_regimes:
        each = {f"{name}_{k}": values for k, values in enumerate(chances.T)}
        return {name: chances.argmax(1)} | each
    levels = chain.log_scales()
    mean = chances @ levels
    return {
        name: mean,
        f"{name}_sd": (chances @ levels.square() - mean.square()).clamp_min(0).sqrt(),
    }
