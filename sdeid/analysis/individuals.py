"""The tracks' own constants: tables of those that were fitted, and draws for a new track."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from sdeid.analysis.residuals import posterior_of
from sdeid.data.tracks import Tracks
from sdeid.models.effects import own_parameters, with_their_terms
from sdeid.statespace.individuals import Spread
from sdeid.statespace.marginal_likelihood import drawn
from sdeid.statespace.model import StateSpaceModel

if TYPE_CHECKING:
    from pandas import DataFrame

ENDS = ("", "_low", "_high")


def per_track_table(spread: Spread) -> DataFrame:
    """A row for each track, in the natural order of their names."""
    import pandas as pd  # late: a simulation need not import it

    columns: dict[str, Any] = {"track": spread.tracks}
    columns |= {"group": spread.track_groups} if spread.track_groups else {}
    table = pd.DataFrame(columns | _columns(spread.names, spread.track_values))
    numbers = pd.to_numeric(table["track"], errors="coerce")
    order = (numbers if numbers.notna().all() else table["track"]).argsort(kind="stable")
    return table.iloc[order].reset_index(drop=True)


def groups_table(spread: Spread) -> DataFrame | None:
    """Each group's medians, and their ratios to the first group's, or differences from them."""
    import pandas as pd  # late: a simulation need not import it

    if not (groups := spread.individuals.covariates.groups):
        return None
    pairs = zip(spread.names, spread.individuals.effects, strict=True)
    contrasts = [f"{name}_{'difference' if effect.signed else 'ratio'}" for name, effect in pairs]
    columns = {"group": groups, "tracks": [spread.track_groups.count(group) for group in groups]}
    columns |= _columns(spread.names, spread.group_values)
    return pd.DataFrame(columns | _columns(contrasts, spread.group_contrasts))


def _columns(names: Any, table: Tensor) -> dict[str, Any]:
    return {
        name + end: values.numpy()
        for name, own in zip(names, table.permute(1, 2, 0), strict=True)
        for end, values in zip(ENDS, own, strict=True)
    }


def draw_parameters(
    model: StateSpaceModel, track: Tracks, typical: Tensor, generator: torch.Generator
) -> tuple[StateSpaceModel, Tensor]:
    """A model without individuals, and draws of its θ that stand for one track, given its rows.

    `typical`, (draws, parameters), are draws of `model.theta()` from the fit's uncertainty, or
    copies of it. The model that is returned is at the track's posterior mean. It may have more
    terms than the given one: those that are zero in the typical track alone.
    """
    if not (individuals := model.individuals):
        return model, typical
    posterior, effects = posterior_of(model, track), individuals.effects
    means = posterior.means[0] + (typical - posterior.theta) @ posterior.slopes[0].T
    deviations = drawn(means, posterior.covariances[:1], generator)

    sde, pieces = with_their_terms(model.sde, effects), []
    for function, (_, span) in zip(sde.functions(), model.spans(), strict=True):
        added = len(function.theta) - (span.stop - span.start)
        pieces.append(torch.nn.functional.pad(typical[:, span], (0, added)))
    own = own_parameters(sde, effects, torch.cat(pieces, dim=1), deviations)
    usual = sde.with_theta(own_parameters(sde, effects, sde.theta(), posterior.means[0]))
    others = typical[:, len(model.sde.theta()) :]
    return replace(model, sde=usual, individuals=None), torch.cat([own, others], dim=1)
