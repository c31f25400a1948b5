"""Unlinked samples of a population at a few times, as cytometry gives, and their moments."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

from sdeid.data.moments import skewed_moments
from sdeid.sde.matrices import lower_triangle

FEWEST_SAMPLES = 10  # in a snapshot, for the sampling error of its covariance


@dataclass(frozen=True)
class Snapshots:
    """Sorted by population, and then by time."""

    times: Tensor  # (snapshots,)
    first: Tensor  # (snapshots,): whether it is a population's first
    counts: Tensor  # (snapshots,): of samples
    moments: Tensor  # (q, snapshots): the mean, and then the covariance's lower triangle
    errors: Tensor  # (snapshots, q, q): the sampling covariance of those
    thirds: Tensor  # (d, snapshots)
    inputs: Tensor  # (inputs, snapshots)
    box: Tensor  # (2, d): around all the samples
    samples: tuple[Tensor, ...]  # each (d, n), shuffled so that the first few are a fair sample

    @classmethod
    def of(cls, clouds: list[Tensor], times: Tensor, first: Tensor, inputs: Tensor) -> Snapshots:
        """From each snapshot's samples, (d, n)."""
        means, covariances, thirds = zip(*map(skewed_moments, clouds), strict=True)
        errors = []
        for cloud, mean in zip(clouds, means, strict=True):
            centred = cloud - mean[:, None]
            terms = torch.cat([centred, lower_triangle(centred[:, None] * centred)])
            errors.append(terms.cov() / cloud.shape[1])
        moments = torch.cat([torch.stack(means, 1), lower_triangle(torch.stack(covariances, 2))])
        counts = torch.tensor([cloud.shape[1] for cloud in clouds])
        box = torch.stack(torch.cat(clouds, dim=1).aminmax(dim=1))
        summaries = moments, torch.stack(errors), torch.stack(thirds, 1)
        generator = torch.Generator().manual_seed(0)
        samples = tuple(x[:, torch.randperm(x.shape[1], generator=generator)] for x in clouds)
        return cls(times, first, counts, *summaries, inputs, box, samples)

    @property
    def beginnings(self) -> Tensor:
        """The snapshots that another of the same population follows."""
        return (~self.first[1:]).nonzero()[:, 0]
