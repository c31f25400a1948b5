"""Weighted least squares for a model's Kramers–Moyal coefficients."""

from __future__ import annotations

import itertools
import sys
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from sdeid.models.fitted import FittedSDE, Part
from sdeid.optim.levenberg_marquardt import Quadratic
from sdeid.resources import chunks, parallel_map, parallel_sum

JACOBIAN_VALUES = 4_000_000  # in one chunk, of a function with many outputs


def weighed(precision: Tensor, residuals: Tensor) -> Tensor:
    """W r for residuals (rows, groups)."""
    if precision.shape[2] == 1:
        return precision[..., 0].T * residuals
    return (precision.permute(1, 2, 0) * residuals).sum(1)


@dataclass(frozen=True)
class Regression:
    """Σₛ weights[s] kramers_moyal(points[:, i, s]) ≈ targets[:, i], for independent groups i.

    The rows come in one or two *sets*, the drift's and the noise's, each with its own precision.
    """

    points: Tensor  # (variables, groups, s)
    weights: Tensor  # (s,)
    targets: tuple[Tensor, ...]  # (rows, groups) for each set
    precisions: tuple[
        Tensor, ...
    ]  # for each set: (groups, rows, rows), or (groups, rows, 1) if diagonal
    part: Part = "both"

    def only(self, part: Part) -> Regression:
        keep = {"drift": slice(0, 1), "noise": slice(1, 2), "both": slice(None)}[part]
        return replace(
            self, targets=self.targets[keep], precisions=self.precisions[keep], part=part
        )

    def among(self, groups: slice | Tensor) -> Regression:
        return replace(
            self,
            points=self.points[:, groups],
            targets=tuple(target[:, groups] for target in self.targets),
            precisions=tuple(precision[groups] for precision in self.precisions),
        )

    def rescaled(self, levels: list[float]) -> Regression:
        """With the variances of each set multiplied by its level."""
        pairs = zip(self.precisions, levels, strict=True)
        return replace(self, precisions=tuple(precision / level for precision, level in pairs))

    @property
    def counts(self) -> list[int]:
        return [target.numel() for target in self.targets]

    @property
    def variances(self) -> list[Tensor]:
        """(groups, rows) for each set."""
        return [
            1 / w[..., 0] if w.shape[2] == 1 else torch.linalg.inv(w).diagonal(dim1=1, dim2=2)
            for w in self.precisions
        ]

    @property
    def log_determinant(self) -> float:
        """Σᵢ log det Wᵢ, over all the sets."""
        logs = (w.log() if w.shape[2] == 1 else w.slogdet()[1] for w in self.precisions)
        return sum(float(values.sum()) for values in logs)

    def predict(self, model: FittedSDE) -> Tensor:
        """The left-hand sides, (rows, groups)."""
        pieces = parallel_map(
            lambda chunk: model.kramers_moyal(chunk.points, self.part) @ self.weights,
            self._chunks(model),
            self.points.device,
        )
        return torch.cat(pieces, dim=1)

    def chi_squared(self, residuals: Tensor) -> list[float]:
        """Σᵢ rᵢᵀ Wᵢ rᵢ for each set."""
        terms = (residuals * self._weigh(residuals)).split([len(rows) for rows in self.targets])
        return [float(term.sum()) for term in terms]

    def misses(self, model: FittedSDE) -> list[float]:
        return self.chi_squared(self.predict(model) - torch.cat(self.targets))

    def gradient(self, model: FittedSDE) -> Tensor:
        """Jᵀ W r alone, by one backward pass."""

        def of_chunk(chunk: Regression) -> tuple[Tensor, ...]:
            theta = model.theta(self.part).requires_grad_()
            predicted = (
                model.with_theta(theta, self.part).kramers_moyal(chunk.points, self.part)
                @ self.weights
            )
            weighted = chunk._weigh(predicted.detach() - torch.cat(chunk.targets))
            return torch.autograd.grad(predicted, theta, weighted)

        return parallel_sum(of_chunk, self._chunks(model), self.points.device)[0]

    def linearise(self, model: FittedSDE) -> Quadratic:
        """Jᵀ W r and Jᵀ W J, block by block: most functions touch only a few rows."""
        widest = max(len(f.scale) * len(f.theta) for f in model.functions(self.part))
        parts = self._chunks(model, JACOBIAN_VALUES // max(1, widest))
        loss, gradient, curvature = parallel_sum(
            lambda chunk: chunk._linearise(model), parts, self.points.device
        )
        return Quadratic(float(loss), gradient, curvature)

    def _weigh(self, residuals: Tensor) -> Tensor:
        sets = zip(
            residuals.split([len(rows) for rows in self.targets]), self.precisions, strict=True
        )
        return torch.cat([weighed(precision, r) for r, precision in sets])

    def _linearise(self, model: FittedSDE) -> tuple[Tensor, Tensor, Tensor]:
        residual = (
            model.kramers_moyal(self.points, self.part) @ self.weights - torch.cat(self.targets)
        ).T
        precision = residual.new_zeros(*residual.shape, residual.shape[1])
        edges = [0, *itertools.accumulate(len(target) for target in self.targets)]
        for (low, high), block in zip(itertools.pairwise(edges), self.precisions, strict=True):
            precision[:, low:high, low:high] = (
                block if block.shape[2] > 1 else block[..., 0].diag_embed()
            )
        weighted = self._weigh(residual.T).T

        blocks = model.jacobian(self.points, self.weights, self.part)
        flat = [block.values.flatten(0, 1) for block in blocks]
        gradient = [weighted[:, b.rows].flatten() @ j for b, j in zip(blocks, flat, strict=True)]
        products: dict[tuple[int, int], Tensor] = {}
        for k, m in itertools.combinations_with_replacement(range(len(blocks)), 2):
            link = precision[:, blocks[k].rows, blocks[m].rows]
            if k == m and link.shape[2] > 1 and self.precisions[0].shape[2] == len(edges) - 1 == 1:
                products[k, k] = _sparse_curvature(blocks[k].values, link.diagonal(dim1=1, dim2=2))
                continue
            right = link * blocks[m].values if link.shape[2] == 1 else link @ blocks[m].values
            products[k, m] = flat[k].T @ right.flatten(0, 1)
            products[m, k] = products[k, m].T
        order = range(len(blocks))
        curvature = torch.cat([torch.cat([products[k, m] for m in order], dim=1) for k in order])
        return (weighted * residual).sum() / 2, torch.cat(gradient), curvature

    def _chunks(self, model: FittedSDE, most: int = sys.maxsize) -> list[Regression]:
        _, groups, size = self.points.shape
        parts = chunks(groups, min(most, model.chunk_points(self.part) // size), self.points.device)
        return [self.among(part) for part in parts]


def _sparse_curvature(jacobian: Tensor, weights: Tensor) -> Tensor:
    """Jᵀ W J for a diagonal W, (groups, rows), from each row's nonzero columns alone. An entry of
    G = L Lᵀ depends on only two rows of L, and so on few of a network's last weights."""
    total = jacobian.new_zeros(jacobian.shape[2], jacobian.shape[2])
    for row, weight in zip(jacobian.unbind(1), weights.T, strict=True):
        used = row.abs().amax(0).nonzero()[:, 0]
        row = row.index_select(1, used).mul_(weight.sqrt()[:, None])
        total[used[:, None], used] += row.T @ row
    return total
