"""A stochastic Hamiltonian system whose H0, H1, ... are fitted functions."""

import itertools
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from sdeid.models.fitted import Block, FittedSDE, Part
from sdeid.models.function import Function
from sdeid.sde.matrices import lower_triangle, outer


def flow(gradient: Tensor) -> Tensor:
    """J⁻¹∇H = (−∂H/∂q, ∂H/∂p), along the first axis."""
    by_momentum, by_position = gradient.chunk(2)
    return torch.cat([-by_position, by_momentum])


@dataclass(frozen=True, eq=False)
class HamiltonianModel(FittedSDE):
    """gₖ = J⁻¹∇Hₖ and f = J⁻¹∇H0 + ½ Σₖ J⁻¹∇²Hₖ gₖ (Cheng, Wang and Cao 2024, Eq. 10)."""

    linear_noise = False

    def energies(self, points: Tensor) -> Tensor:
        if all(function.symbolic for function in self.functions()):
            return torch.cat(self.evaluate(points, (0,), (0,)))
        # Beyond the data it is the gradient that is continued, so integrate that from the edge.
        d = self.structure.dimension
        edge = points.clamp(*self.box.to(points).view(2, -1, *[1] * (points.ndim - 1)))
        values = torch.cat(self.evaluate(edge, (0,), (0,)))
        slopes = torch.stack(self.evaluate((edge + points) / 2, (1,), (1,)))
        return values + (slopes * (points - edge)[:d]).sum(1)

    def stratonovich(self, points: Tensor) -> tuple[Tensor, Tensor]:
        gradients = self.evaluate(points, (1,), (1,))
        flows = flow(torch.stack(gradients, dim=1))
        return flows[:, 0], flows[:, 1:]

    def coefficients(self, points: Tensor) -> tuple[Tensor, Tensor]:
        if not self.noise_functions:
            return self.stratonovich(points)
        (gradient, *others), columns = self.evaluate(points, (1,), (1, 2)), []
        for derivatives in others:
            g, hessian = self._split(derivatives)
            gradient = torch.add(gradient, (hessian * g).sum(1), alpha=0.5)
            columns.append(g)
        return flow(gradient), torch.stack(columns, dim=1)

    def kramers_moyal(self, points: Tensor, part: Part = "both") -> Tensor:
        if part == "noise":
            gradients = self.evaluate(points, noise=(1,))
            return lower_triangle(outer(flow(torch.stack(gradients, dim=1))))
        f, g = self.coefficients(points)
        if part == "drift" or not self.noise_functions:
            return f
        return torch.cat([f, lower_triangle(outer(g))])

    def jacobian(self, points: Tensor, weights: Tensor, part: Part) -> list[Block]:
        d = self.structure.dimension
        blocks = []
        if part != "noise":
            gradient = self.drift_functions[0].sensitivity(points, (1,), weights)
            blocks.append(Block(slice(0, d), flow(gradient.transpose(0, 1)).transpose(0, 1)))
        if part != "drift":
            blocks += [self._noise_block(h, points, weights, part) for h in self.noise_functions]
        return blocks

    def with_constant_noise(self, points: Tensor, covariance: Tensor) -> Self:
        unit = (self.box[1] - self.box[0])[: len(covariance), None].to(covariance)
        values, vectors = torch.linalg.eigh(covariance / unit / unit.T)
        widest = (unit * vectors * values.clamp_min(1e-2 * values[-1]).sqrt()).flip(1)
        functions = [
            h.imitating(points, (1,), -flow(g))
            for h, g in zip(self.noise_functions, itertools.cycle(widest.T))
        ]
        return self.with_functions(functions, "noise")

    def _split(self, derivatives: Tensor) -> tuple[Tensor, Tensor]:
        d = self.structure.dimension
        gradient, hessian = derivatives.split([d, d * d])
        return flow(gradient), hessian.unflatten(0, (d, d))

    def _noise_block(self, h: Function, points: Tensor, weights: Tensor, part: Part) -> Block:
        """δG = δg gᵀ + g δgᵀ and δf = ½ J⁻¹ (∇²H δg + δ∇²H g), where δg = J⁻¹ δ∇H."""
        g, hessian = self._split(h.derivatives(points, (1, 2)))
        turn = flow(torch.eye(len(g)).to(g))
        half = torch.einsum("aj,bis->abjis", turn, g)
        cotangent = lower_triangle(half + half.transpose(0, 1))
        if part == "both":
            by_gradient = torch.einsum("ab,bcis,cj->ajis", turn, hessian, turn)
            by_hessian = torch.einsum("ab,cis->abcis", turn, g).flatten(1, 2)
            drift = torch.cat([by_gradient, by_hessian], dim=1) / 2
            padding = cotangent.new_zeros(len(cotangent), *by_hessian.shape[1:])
            cotangent = torch.cat([drift, torch.cat([cotangent, padding], dim=1)])
        orders = (1, 2) if part == "both" else (1,)
        values = h.pullback(points, orders, (cotangent * weights).permute(2, 0, 1, 3))
        return Block(slice(0, len(cotangent)), values)
