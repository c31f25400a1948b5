"""A model's drift and G along one variable, with their uncertainty and the data's own estimates."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from sdeid.analysis.quantities import Analysable
from sdeid.analysis.residuals import ResidualDiagnostics
from sdeid.sde.dynamics import Dynamics
from sdeid.statespace.cells import counted_rows, pooled

BINS, ROWS_A_BIN = 24, 30
MEAN_POINTS, BAND_POINTS = 200, 12  # in a bin, over which the model and its draws are averaged


class Profile(NamedTuple):
    """Groups of points of one regime, in their order along a variable."""

    regime: int
    along: Tensor  # (groups,)
    points: Tensor  # (variables, groups, points in each)
    misses: Tensor | None = None  # (rates, groups): what the data would add to the model
    errors: Tensor | None = None

    def rates(self, sde: Dynamics, most: int = MEAN_POINTS) -> Tensor:
        """The groups' means of f and then of diag G, for the states whose equations are learnt."""
        points, free = self.points[..., :: 1 + self.points.shape[2] // most], sde.structure.unknown
        f, g = sde.regimes[self.regime].coefficients(points)
        return torch.cat([f[free], g[free].square().sum(1)]).mean(2)


def binned(
    diagnostics: ResidualDiagnostics, visited: Tensor, variables: Sequence[int]
) -> dict[int, list[Profile]]:
    """For each variable, the profile of each regime. `visited` holds the counted rows' points.

    A row goes to the regime that the rows before it make likeliest. Its own step has no say, or the
    large steps would gather in one regime and its G would look too large.
    """
    model, innovations = diagnostics.model, diagnostics.innovations
    rows, folded = counted_rows(innovations), model.structure.folded(visited)
    regimes = torch.zeros_like(rows)
    if model.latent.regimes > 1:
        mixture = diagnostics.likelihood.mixture(
            diagnostics.state_space, diagnostics.discretisation
        )
        regimes = (mixture.posterior.predicted[:, rows].T @ mixture.filter.courses.regimes).argmax(
            1
        )
    profiles: dict[int, list[Profile]] = {j: [] for j in variables}
    for k in regimes.unique().tolist():
        own = (regimes == k).nonzero()[:, 0]
        bins = min(max(2, min(BINS, len(own) // ROWS_A_BIN)), len(own))
        for j, found in profiles.items():
            some = own[: len(own) // bins * bins]
            members = some[folded[j, some].argsort()].view(bins, -1)
            cells, kept = pooled(innovations, rows, visited, members), model.reported_rows
            along, points = folded[j, members].mean(1), visited[:, members]
            found.append(Profile(k, along, points, cells.misses[kept], cells.errors[kept]))
    return profiles


def cut(regime: int, through: Tensor, variable: int, along: Tensor) -> Profile:
    """Along a line through one point."""
    points = through[:, None, None].repeat(1, len(along), 1)
    points[variable, :, 0] = along
    return Profile(regime, along, points)


def band_offsets(sde: Analysable, profiles: Sequence[Profile]) -> list[Tensor]:
    """The ends of the 95% bands less the rates, (2, rates, groups), from the drawn models. Those
    have the dropped terms too, so a drift of zero has a band, which need not be centred on it."""

    def rates(model: Dynamics) -> np.ndarray:
        return torch.cat([profile.rates(model, BAND_POINTS) for profile in profiles], 1).numpy()

    ends = torch.from_numpy(sde.parameter_uncertainty.linear_ends(rates) - rates(sde))
    return list(ends.split([len(profile.along) for profile in profiles], dim=2))
