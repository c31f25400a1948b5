"""The two-point motion: a pair of paths from different starts, driven by one Wiener path.

Their increments have the covariance g(y) g(y′)ᵀ dt. Unlike G, that fixes g up to a constant
rotation. The fit is the quadrature learner's, in twice as many states and on half as many starts.
"""

import functools
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from sdeid.data.ensemble import Ensemble
from sdeid.models.fitted import Block, FittedSDE, Part
from sdeid.models.hamiltonian import flow
from sdeid.sde.matrices import lower_triangle, outer
from sdeid.sde.structure import Structure


def pair_structure(structure: Structure) -> Structure:
    """A pair's point is both states, the second's inputs and time less the first's, and those."""
    others = structure.variables[structure.dimension :]
    inputs = {f"Δ{name}": 0.0 for name in others} | structure.inputs
    states = (*structure.states, *(f"{name}′" for name in structure.states))
    return Structure(states, structure.noises, inputs=inputs, timed=structure.timed)


def pair_ensemble(data: Ensemble) -> Ensemble:
    first, second = data.inputs.tensor_split(2, dim=1)
    states, inputs = (
        torch.cat(data.states.chunk(2, dim=2), dim=1),
        torch.cat([second - first, first]),
    )
    gaps = data.gaps[: data.starts // 2]
    return Ensemble(data.times, data.horizon, states, inputs, gaps, data.timed)


@dataclass(frozen=True, eq=False)
class TwoPoint(FittedSDE):
    """The two-point motion of a Hamiltonian model, for fitting its noise."""

    original: FittedSDE

    linear_noise = False

    @classmethod
    def of(cls, model: FittedSDE, box: Tensor) -> Self:
        functions = model.drift_functions, model.noise_functions
        return cls(pair_structure(model.structure), box.cpu(), *functions, model)

    @functools.cached_property
    def single(self) -> FittedSDE:
        return self.original.with_functions(list(self.functions()))

    def coefficients(self, points: Tensor) -> tuple[Tensor, Tensor]:
        f, g = zip(*map(self.single.coefficients, self._members(points)), strict=True)
        return torch.cat(f), torch.cat(g)

    def kramers_moyal(self, points: Tensor, part: Part = "both") -> Tensor:
        f, g = self.coefficients(points)
        if part == "drift":
            return f
        covariance = lower_triangle(outer(g))
        return covariance if part == "noise" else torch.cat([f, covariance])

    def jacobian(self, points: Tensor, weights: Tensor, part: Part) -> list[Block]:
        """δG = δg gᵀ + g δgᵀ, where g stacks J⁻¹∇H at both members."""
        assert part == "noise"
        members, blocks = self._members(points), []
        turn = flow(torch.eye(self.original.structure.dimension).to(points))
        turns = torch.block_diag(turn, turn).chunk(2, dim=1)
        for h in self.noise_functions:
            g = torch.cat([flow(h.derivatives(member, (1,))) for member in members])
            shares = []
            for member, own in zip(members, turns, strict=True):
                half = torch.einsum("aj,bis->abjis", own, g)
                cotangent = lower_triangle(half + half.transpose(0, 1)) * weights
                shares.append(h.pullback(member, (1,), cotangent.permute(2, 0, 1, 3)))
            blocks.append(Block(slice(0, shares[0].shape[1]), shares[0] + shares[1]))
        return blocks

    def with_constant_noise(self, points: Tensor, covariance: Tensor) -> Self:
        d = self.original.structure.dimension
        single = self.single.with_constant_noise(self._members(points)[0], covariance[:d, :d])
        return replace(self, noise_functions=single.noise_functions)

    def _members(self, points: Tensor) -> tuple[Tensor, Tensor]:
        d = self.original.structure.dimension
        offset, others = points[2 * d :].tensor_split(2)
        return torch.cat([points[:d], others]), torch.cat([points[d : 2 * d], others + offset])
