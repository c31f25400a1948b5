"""Score a model with no true drift to compare with: by paths from starts that it never saw."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

from sdeid.data.design import Design
from sdeid.data.ensemble import Ensemble
from sdeid.data.moments import Moments
from sdeid.data.observe import observe
from sdeid.data.tracks import Tracks
from sdeid.sde.base import SDE
from sdeid.sde.matrices import diagonal
from sdeid.sde.simulation import Simulator

MODEL_PATHS = 4  # for each one observed, so that their own sampling error hardly counts
MOST_MODEL_PATHS = 2000


@dataclass(frozen=True)
class HeldOut:
    """The mean displacement and the covariance at the horizon, observed and then predicted."""

    means: Tensor  # (2, d, starts)
    covariances: Tensor  # (2, d, d, starts)
    width: Tensor  # (d, 1): of the domain, by which each state is measured
    paths: tuple[int, int]

    @classmethod
    def of(cls, observed: Moments, model: SDE, box: Tensor, seed: int) -> HeldOut:
        starts = torch.cat([observed.means[..., 0], observed.inputs])
        starts = starts[: len(model.structure.variables)]
        if len(starts) < len(model.structure.variables):  # the model alone depends on time
            starts = torch.cat([starts, torch.zeros_like(starts[:1])])
        paths = min(MODEL_PATHS * observed.paths, MOST_MODEL_PATHS) if model.structure.noises else 1
        design = Design(observed.starts, paths, observed.times[-1])
        tracks = observe(model, starts, design, Simulator(), (seed, 0, 1))
        assert isinstance(tracks, Tracks)
        both = observed, Ensemble.of(tracks, model.structure.timed).reduced()
        means = torch.stack([x.means[..., -1] - x.means[..., 0] for x in both])
        covariances = torch.stack([x.covariances[..., -1] for x in both])
        return cls(means, covariances, box.diff(dim=0).T[: means.shape[1]], (observed.paths, paths))

    def metrics(self) -> dict[str, float]:
        """Relative RMS errors; what sampling noise alone would give for the first; and the χ² of
        the means for each comparison, which is near 1 for a model that these data cannot fault."""
        observed, predicted = self.means / self.width
        metrics = {"held_out_error": float((predicted - observed).norm() / observed.norm())}
        if self.paths[0] < 2:
            return metrics
        covariances = self.covariances / (self.width[:, None] * self.width)
        variances = diagonal(covariances[0]) * (1 / self.paths[0] + 1 / self.paths[1])
        misses = (predicted - observed).square()[variances > 0] / variances[variances > 0]
        change = covariances[1] - covariances[0]
        return metrics | {
            "held_out_floor": float(variances.sum().sqrt() / observed.norm()),
            "held_out_covariance_error": float(change.norm() / covariances[0].norm()),
            "held_out_misfit": float(misses.mean()),
        }
