"""An SDE whose drift and noise are fitted as plain fields."""

import functools
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from sdeid.models.fitted import Block, FittedSDE, Part, lower_triangle, symmetric
from sdeid.sde import formulas
from sdeid.sde.base import outer
from sdeid.sde.program import Program


def clipped_cholesky(matrix: Tensor) -> Tensor:
    """L with L Lᵀ = matrix, (d, d, ...), where that is positive semi-definite.

    Elsewhere L Lᵀ keeps the positive variances and caps the correlations, whatever the units.
    """
    d, tiny = len(matrix), torch.finfo(matrix.dtype).tiny
    rows: list[list[Tensor]] = []
    for i in range(d):
        row: list[Tensor] = []
        room = matrix[i, i].clamp_min(tiny).sqrt()
        for j in range(i):
            rest = matrix[i, j] - sum(a * b for a, b in zip(row, rows[j], strict=False))
            row.append((rest / rows[j][j]).clamp(-room, room))
            room = (room.square() - row[j].square()).clamp_min(tiny).sqrt()
        rows.append([*row, room, *[torch.zeros_like(room)] * (d - 1 - i)])
    return torch.stack([torch.stack(row) for row in rows])


@dataclass(frozen=True, eq=False)
class FieldModel(FittedSDE):
    """The Itô drift, and G for the states whose equations are not known.

    A linear family gives G's entries, which keeps the whole fit linear; G is made positive
    semi-definite when it is used. A network gives the entries of a triangular L with G = L Lᵀ.
    """

    positive: bool = False  # pass L's diagonal through a softplus; for Adam only

    default_method = "split"

    @property
    def linear_noise(self) -> bool:
        return all(function.linear for function in self.noise_functions)

    def coefficients(self, points: Tensor) -> tuple[Tensor, Tensor]:
        structure, d = self.structure, len(self.structure.unknown)
        values = torch.cat(self.evaluate(points, (0,), (0,)))
        f, entries = values[:d], values[d:]
        if not self.noise_functions:
            g = f.new_zeros(d, 0, *f.shape[1:])
        elif self.linear_noise:
            g = clipped_cholesky(symmetric(entries, d))
        else:
            g = self._triangular(entries)
        if not structure.known:
            return f, g
        names = [structure.states[i] for i in structure.unknown] + list(structure.known)
        order = [names.index(name) for name in structure.states]
        silent = g.new_zeros(len(structure.known), *g.shape[1:])
        return torch.cat([f, self._known(points.unbind())])[order], torch.cat([g, silent])[order]

    def ito_drift(self, points: Tensor) -> Tensor:
        return super().ito_drift(points) if self.structure.known else self.rates(points, "drift")

    def rates(self, points: Tensor, part: Part = "both") -> Tensor:
        if self.linear_noise or part == "drift":
            drift, noise = (() if part == other else (0,) for other in ("noise", "drift"))
            return torch.cat(self.evaluate(points, drift, noise))
        covariance = lower_triangle(outer(self._factor(points)))
        if part == "noise":
            return covariance
        return torch.cat([self.rates(points, "drift"), covariance])

    def jacobian(self, points: Tensor, weights: Tensor, part: Part) -> list[Block]:
        blocks, row = [], 0
        for function in self.functions(part):
            if function.linear or function in self.drift_functions:
                values = function.sensitivity(points, (0,), weights)
            else:  # δG = δL Lᵀ + L δLᵀ
                factor = self._factor(points)
                units = self._triangular(torch.eye(len(function.scale)).to(factor))
                half = torch.einsum("acj,bcis->abjis", units, factor)
                cotangent = lower_triangle(half + half.transpose(0, 1)) * weights
                values = function.pullback(points, (0,), cotangent.permute(2, 0, 1, 3))
            blocks.append(Block(slice(row, row + values.shape[1]), values))
            row += values.shape[1]
        return blocks

    def with_constant_noise(self, points: Tensor, covariance: Tensor) -> Self:
        if not self.linear_noise:  # a column of zeros could never grow
            covariance = clipped_cholesky(covariance + 1e-2 * covariance.diagonal().diag())
        entries = lower_triangle(covariance).split([len(f.scale) for f in self.noise_functions])
        pairs = zip(self.noise_functions, entries, strict=True)
        return self.with_functions([f.imitating(points, (0,), e) for f, e in pairs], "noise")

    def _factor(self, points: Tensor) -> Tensor:
        return self._triangular(torch.cat(self.evaluate(points, noise=(0,))))

    def _triangular(self, entries: Tensor) -> Tensor:
        d = len(self.structure.unknown)
        mask = torch.ones(d, d, dtype=entries.dtype, device=entries.device).tril()
        mask = mask.view(d, d, *[1] * (entries.ndim - 1))
        factor = symmetric(entries, d) * mask
        if not self.positive:
            return factor
        unit = symmetric(self.noise_functions[0].scale.to(factor), d).view(mask.shape)
        diagonal = mask * mask.transpose(0, 1) > 0
        return torch.where(diagonal, unit * torch.nn.functional.softplus(factor / unit), factor)

    @functools.cached_property
    def _known(self) -> Program:
        names = {name: formulas.symbol(name) for name in self.structure.variables}
        drifts = [formulas.parse(text, names, name) for name, text in self.structure.known.items()]
        return Program(list(names.values()), drifts)
