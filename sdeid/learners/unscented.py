"""The unscented transform: carrying a mean and a covariance through a map with 2d + 1 points."""

from dataclasses import dataclass

import torch
from torch import Tensor

from sdeid.models.fields import clipped_cholesky


@dataclass(frozen=True)
class SigmaPoints:
    """The points m and m ± the columns of chol(width · P), where width = d + λ.

    Each outer point weighs 1 / (2 width), and the centre the rest. Means of polynomials are exact
    up to degree 3 for a symmetric cloud. P may be singular, or zero.
    """

    d: int
    width: float
    centre_weight: float = 0.0  # added to the centre's weight in covariances

    def offsets(self, covariance: Tensor) -> Tensor:
        """The points less their mean: (d, d, n) to (d, n, 2d + 1)."""
        arms = clipped_cholesky(self.width * covariance).movedim(1, -1)
        return torch.cat([torch.zeros_like(arms[..., :1]), arms, -arms], dim=-1)

    def mean(self, values: Tensor) -> Tensor:
        return values[..., 0] * (1 - self.d / self.width) + values[..., 1:].sum(-1) / (
            2 * self.width
        )

    def change(self, offsets: Tensor, moves: Tensor) -> tuple[Tensor, Tensor]:
        """The changes of the mean and the covariance when each point makes its move.

        Working with changes keeps their digits when the cloud is far wider than a move.
        """
        shift = self.mean(moves)
        moves = moves - shift[..., None]
        half = (offsets + moves / 2)[:, None] * moves[None]
        half = self.mean(half) + self.centre_weight * half[..., 0]
        return shift, half + half.transpose(0, 1)
