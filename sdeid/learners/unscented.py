"""The unscented transform: carrying a mean and a covariance through a map with 2d + 1 points."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from sdeid.sde.matrices import clipped_cholesky
from sdeid.sde.sigma_points import sigma_points

MAX_SKEW = 2.0


class Cloud(NamedTuple):
    offsets: Tensor  # the points less their mean, (d, n, 2d + 1); the centre comes first
    weights: Tensor  # (n, 2d + 1)
    centre_weight: float  # added to the centre's weight in covariances

    def mean(self, values: Tensor) -> Tensor:
        return (values * self.weights).sum(-1)

    def change(self, moves: Tensor) -> tuple[Tensor, Tensor]:
        """The changes of the mean and the covariance when each point makes its move.

        Working with changes keeps their digits when the cloud is far wider than a move.
        """
        shift = self.mean(moves)
        moves = moves - shift[..., None]
        half = (self.offsets + moves / 2)[:, None] * moves[None]
        half = self.mean(half) + self.centre_weight * half[..., 0]
        return shift, half + half.transpose(0, 1)


@dataclass(frozen=True)
class SigmaPoints:
    """The points m and m ± the columns of chol(width · P), where width = d + λ (Eqs. 7 and 8).

    Means of cubics are then exact for a symmetric cloud. Multiplicative noise skews a cloud, so
    `skewed` moves and reweighs the two points on each axis until every state has its observed third
    moment too. P may be singular, or zero.
    """

    width: float
    centre_weight: float = 0.0
    skewed: bool = False

    def of(self, covariance: Tensor, third: Tensor) -> Cloud:
        """From (d, d, n), and each state's third central moment, (d, n)."""
        factor, skew = clipped_cholesky(covariance), torch.zeros_like(third)
        for j in range(len(third) if self.skewed else 0):  # thirdⱼ = Σₖ Lⱼₖ³ skewₖ
            rest = third[j] - (factor[j] ** 3 * skew).sum(0)
            skew[j] = (rest / (factor[j, j] ** 3 + 1e-300)).clamp(-MAX_SKEW, MAX_SKEW)
        # The kurtosis is that of a gamma distribution with this skew.
        ahead = skew / 2 + (self.width + 0.75 * skew**2).sqrt()
        behind = ahead - skew
        arms = sigma_points(0 * third, factor, torch.stack([ahead, -behind]), centre=True)
        weights = 1 / (torch.cat([ahead, behind]) * (ahead + behind).repeat(2, 1))
        weights = torch.cat([1 - weights.sum(0, keepdim=True), weights])
        return Cloud(arms.movedim(1, -1), weights.T, self.centre_weight)
