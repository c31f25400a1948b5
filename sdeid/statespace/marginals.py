"""What the filter knows of the states before it has seen a row, and how soon it forgets that."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from sdeid.data.tracks import Tracks
from sdeid.sde.matrices import identity, outer, product
from sdeid.statespace.linearisation import Linearisation
from sdeid.statespace.model import StateSpaceModel

PRECISION = 3e-4  # of a predicted change: the integration is not asked to do better
LONG_STEP = 20  # usual steps; a model is always followed across a shorter gap
MOST_ROWS = 200_000
LINEARISED_ROWS = 500
UNEXPLAINED = 2.0  # the data's variance over that of the linearised model


class Marginals(NamedTuple):
    """The states are mean + loadings · s, for independent s. Only hidden states have loadings on
    others, so for the rest `variance` is their own."""

    mean: Tensor  # (states,)
    variance: Tensor  # of s
    precision: Tensor  # (recorded,): the deviation below which an innovation is rounding error
    long_step: float
    loadings: Tensor  # (states, states): lower triangular, with ones on the diagonal
    memory: int = 0  # the rows in which the filter forgets its first guess at the hidden states

    @classmethod
    def of(cls, tracks: Tracks, model: StateSpaceModel) -> Marginals:
        """A velocity's moments are those of its position's differences. Other hidden states get
        theirs from the model."""
        tracks, structure = tracks.some(MOST_ROWS), model.sde.structure
        changes, usual = tracks.changes(), tracks.usual_step
        mean, variance = _moments(tracks.states)
        speed, spread = _moments(changes / tracks.steps.clamp_min(usual))
        noise = model.observation.variance(mean[:, None])[:, 0]
        if structure.dimension > len(tracks.states):
            moving, spread = (
                structure.positions,
                (spread - 2 * noise / usual**2).maximum(spread / 20),
            )
            mean, variance = torch.cat([mean, speed[moving]]), torch.cat([variance, spread[moving]])
        precision, loadings = PRECISION * changes.abs().nanmean(1), identity(len(mean), mean)
        marginals = cls(mean, variance, precision, LONG_STEP * usual, loadings[..., 0])
        return (
            marginals._with_hidden(tracks, model, speed, noise) if structure.hidden else marginals
        )

    @property
    def covariance(self) -> Tensor:
        return self.loadings * self.variance @ self.loadings.T

    def joint(self, mean: Tensor, variance: Tensor) -> tuple[Tensor, Tensor]:
        """The states' mean and covariance, once a row has narrowed down some of the independent
        parts. The arguments are (states, n), and hold this object's own values for the others."""
        loadings, centre = self.loadings[..., None], self.mean[:, None]
        return centre + product(loadings, mean - centre), outer(loadings * variance.sqrt())

    def _with_hidden(
        self, tracks: Tracks, model: StateSpaceModel, speed: Tensor, noise: Tensor
    ) -> Marginals:
        """From the stationary law of the model, linearised over the data."""
        sde, recorded, shown = model.sde, len(tracks.states), len(self.mean)
        d, box = sde.structure.dimension, sde.box.to(self.mean)
        rows = torch.arange(0, len(tracks.times), 1 + len(tracks.times) // LINEARISED_ROWS)
        seen = tracks.points(rows.to(box.device), sde.structure.timed)
        mean = torch.cat([self.mean, box[:, shown:d].mean(0)])
        points = torch.cat([seen[:recorded], mean[recorded:, None].expand(-1, len(rows))])
        points = torch.cat([points.where(points.isfinite(), mean[:, None]), seen[recorded:]])
        widths = box.diff(dim=0)[0, :d]
        linear = Linearisation.of(sde, points, widths / 8)

        # On average the recorded states move as they were seen to, and the others do not move.
        misses = torch.cat([speed, speed.new_zeros(d - recorded)]) - linear.drift
        slopes = linear.jacobian[:, shown:] * widths[shown:] / widths[:, None]
        mean[shown:] += widths[shown:] * (torch.linalg.pinv(slopes) @ (misses / widths))
        mean[shown:] = mean[shown:].clamp(*box[:, shown:d])

        covariance = linear.stationary(float(tracks.steps.sum()) / tracks.starts)
        # A limit cycle, or hops between wells, spread the states further than the noise does. The
        # linear law then says little, and the hidden states may be anywhere in their box.
        if (
            self.variance[:recorded] > UNEXPLAINED * (covariance.diagonal()[:recorded] + noise)
        ).any():
            covariance = (widths / 4).square().diag()
        # A state that wanders has no stationary law, and the box then bounds it.
        narrowing = (widths / 3 / covariance.diagonal().sqrt()).nan_to_num(1).clamp_max(1)
        covariance *= narrowing * narrowing[:, None]
        factor = torch.linalg.cholesky_ex(covariance + (1e-12 * widths**2).diag())[0]
        loadings = factor / factor.diagonal()
        loadings[shown:, :shown] = loadings[shown:, :shown] @ loadings[:shown, :shown].inverse()
        loadings[:shown, :shown] = self.loadings
        variance = torch.cat([self.variance, factor.diagonal()[shown:].square()])
        marginals = self._replace(mean=mean, variance=variance, loadings=loadings)
        memory = linear.memory(marginals.covariance, noise, tracks.usual_step)
        return marginals._replace(memory=memory)


def _moments(values: Tensor) -> tuple[Tensor, Tensor]:
    mean = values.nanmean(1)
    return mean, (values - mean[:, None]).square().nanmean(1)
