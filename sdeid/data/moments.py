"""Ensembles reduced to their moments, so that any number of paths fits in memory."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor


def moments(cloud: Tensor) -> tuple[Tensor, Tensor]:
    """The mean (d, ...) and unbiased covariance (d, d, ...) of (d, ..., paths)."""
    return _central(cloud)[:2]


def skewed_moments(cloud: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """`moments`, and then each state's third central moment, (d, ...)."""
    mean, covariance, centred = _central(cloud)
    return mean, covariance, centred.pow_(3).mean(-1)


def summarised(cloud: Tensor) -> list[Tensor]:
    """The `skewed_moments` of all the paths, and then those of the first half."""
    return [*skewed_moments(cloud), *skewed_moments(cloud[..., : (cloud.shape[-1] + 1) // 2])]


def _central(cloud: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The mean and the covariance, with the centred paths."""
    mean = cloud.mean(-1)
    centred = cloud - mean[..., None]
    sums = centred.new_empty(len(cloud), *mean.shape)
    for j, row in enumerate(centred):  # all rows at once would take d times the memory
        sums[j, : j + 1] = sums[: j + 1, j] = (row * centred[: j + 1]).sum(-1)
    return mean, sums / max(1, cloud.shape[-1] - 1), centred


@dataclass(frozen=True)
class Moments:
    times: tuple[float, ...]
    means: Tensor  # (d, starts, times)
    covariances: Tensor  # (d, d, starts, times)
    thirds: Tensor  # (d, starts, times)
    inputs: Tensor  # (inputs, starts), and then each start's time if the SDE is timed
    gaps: Tensor  # (starts, intervals): whether any path hit a wall or had diverged
    paths: int
    diverged: float = 0.0  # the share of the paths
    half: Moments | None = None  # of half the paths, which shows the size of the sampling error

    @classmethod
    def of(
        cls,
        times: tuple[float, ...],
        summaries: list[Tensor],
        inputs: Tensor,
        gaps: Tensor,
        paths: int,
        diverged: float = 0.0,
    ) -> Moments:
        """From what `summarised` gives."""
        means, covariances, thirds, *of_half = summaries
        half = None
        if of_half and paths >= 4:
            half = cls.of(times, of_half, inputs, gaps, (paths + 1) // 2)
        return cls(times, means, covariances, thirds, inputs, gaps, paths, diverged, half)

    @property
    def starts(self) -> int:
        return self.means.shape[1]

    def joined(self, more: Moments) -> Moments:
        return Moments(
            self.times,
            torch.cat([self.means, more.means], dim=1),
            torch.cat([self.covariances, more.covariances], dim=2),
            torch.cat([self.thirds, more.thirds], dim=1),
            torch.cat([self.inputs, more.inputs], dim=1),
            torch.cat([self.gaps, more.gaps]),
            self.paths,
            (self.diverged * self.starts + more.diverged * more.starts)
            / (self.starts + more.starts),
            self.half.joined(more.half) if self.half and more.half else None,
        )
