"""The coefficients of an SDE, in the form that integrators and learners evaluate."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable

import torch
from torch import Tensor

from sdeid.errors import SdeidError
from sdeid.sde.latent import Latent
from sdeid.sde.matrices import clipped_cholesky, outer
from sdeid.sde.structure import Structure


class Dynamics(ABC):
    """dx = f(t, x, u) dt + g(t, x, u) dW in Itô's sense. A subclass gives `coefficients`."""

    structure: Structure
    box: Tensor  # (2, variables): the corners of the domain, or of the data for a fitted model
    default_method = "rk4"
    latent = Latent()  # its jumps and its hidden chain

    @property
    def regimes(self) -> tuple[Dynamics, ...]:
        """The SDEs that the chain switches between; only this one if there is none."""
        return (self,)

    def averaged(self, points: Tensor) -> tuple[Tensor, Tensor]:
        """`coefficients`, with f and G averaged over the regimes that may hold at the points."""
        assert self.latent.chain
        weights = self.latent.chain.occupancy(points[-1]).unbind(-1)
        pairs = [regime.coefficients(points) for regime in self.regimes]
        f = torch.stack([w * f for w, (f, _) in zip(weights, pairs, strict=True)]).sum(0)
        covariance = torch.stack([w * outer(g) for w, (_, g) in zip(weights, pairs, strict=True)])
        return f, clipped_cholesky(covariance.sum(0))

    @abstractmethod
    def coefficients(self, points: Tensor) -> tuple[Tensor, Tensor]:
        """The Itô drift f, (d, ...), and the diffusion g, (d, noises, ...)."""

    def ito_drift(self, points: Tensor) -> Tensor:
        return self.coefficients(points)[0]

    def energies(self, points: Tensor) -> Tensor:
        """H0, H1, ... as (1 + noises, ...)."""
        raise SdeidError("This SDE is not Hamiltonian. Use its drift and covariance instead.")

    def force_field(self, points: Tensor) -> Tensor:
        """What no Hamiltonian gives to the momenta's drift, (d / 2, ...)."""
        raise SdeidError("This SDE has no forces beside a Hamiltonian. Use its drift instead.")

    def potential_field(self, points: Tensor) -> Tensor:
        """The U whose −∇U is the Itô drift, (...)."""
        raise SdeidError("This SDE's drift is not given as a gradient. Use its drift instead.")

    def stratonovich(self, points: Tensor) -> tuple[Tensor, Tensor]:
        """The Stratonovich drift f − ½ Σₖ (∇gₖ) gₖ, and g."""
        f, g = self.coefficients(points)
        if not g.numel():
            return f, g
        slopes = self.along_noise(lambda shifted: self.coefficients(shifted)[1], points, g)
        return f - slopes.diagonal(dim1=1, dim2=2).sum(-1) / 2, g

    def along_noise(self, field: Callable[[Tensor], Tensor], points: Tensor, g: Tensor) -> Tensor:
        """(∇field) gₖ for each noise k, by central differences; k follows the field's own axes."""
        d = len(g)
        width = (self.box[1] - self.box[0])[:d].to(g).view(d, *[1] * (g.ndim - 1))
        size = (g / width).abs().amax(0).clamp_min(torch.finfo(g.dtype).tiny ** 0.5)
        step = torch.finfo(g.dtype).eps ** (1 / 3) / size
        shift = torch.cat([g * step, g.new_zeros(len(points) - d, *g.shape[1:])])
        sides = field(points[:, None] + torch.cat([shift, -shift], dim=1))
        return torch.sub(*sides.chunk(2, dim=1 - g.ndim)) / (2 * step)

    def increment(self, x: Tensor, u: Tensor, h: float, dw: Tensor, ito: bool) -> Tensor:
        """f h + g ΔW, with the Itô or the Stratonovich drift: all that an integrator needs.

        `u` holds the inputs, and then the time if the SDE is timed.
        A ΔW with no rows stands for zero, and saves working out g.
        """
        points = torch.cat([x, u.expand(-1, *x.shape[1:])]) if u.numel() else x
        if not dw.numel():
            return (self.ito_drift(points) if ito else self.stratonovich(points)[0]) * h
        f, g = self.coefficients(points) if ito else self.stratonovich(points)
        return f * h + (g * dw).sum(1)
