"""An SDE with its inputs and its time held fixed, which is what a long-run quantity belongs to."""

import bisect
import functools
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from sdeid.analysis.equilibria import equilibria
from sdeid.errors import SdeidError
from sdeid.sde.base import SDE
from sdeid.sde.chains import Changes, Populations
from sdeid.sde.dynamics import Dynamics
from sdeid.sde.matrices import outer
from sdeid.sde.views import analysis_time

Array = NDArray[Any]


class Held(SDE):
    """Its points are the states alone. An input that `u` leaves out has its default, and a timed
    SDE is frozen at `t`, in the regime that holds then."""

    def __init__(self, sde: SDE, u: Any = None, t: Any = None) -> None:
        d, t = sde.structure.dimension, analysis_time(sde, t)
        self.default_method, self.box = sde.default_method, sde.box[:, :d]
        self.structure = replace(sde.structure, inputs={}, timed=False)
        self.conditions = sde.points(self.box[:1], u, t)[d:, 0]
        self._hold(sde)

    def like(self, sde: Dynamics) -> "Held":
        """Another model of the same variables, under the same conditions."""
        other = object.__new__(Held)
        other.conditions, other.box = self.conditions, self.box
        other.structure, other.default_method = self.structure, self.default_method
        other._hold(sde)
        return other

    def _hold(self, sde: Dynamics) -> None:
        if isinstance(chain := sde.latent.chain, Changes):
            sde = sde.regimes[bisect.bisect_left(chain.times, float(self.conditions[-1]))]
        if isinstance(chain, Populations):
            raise SdeidError(
                "The tracks fall into populations, each with a long run of its own. Ask one of "
                "them, as in sde.regimes[0]."
            )
        self.source, self.latent = sde, sde.latent

    @functools.cached_property
    def regimes(self) -> tuple["Held", ...]:
        return (self,) if self.latent.regimes == 1 else tuple(map(self.like, self.source.regimes))

    @property
    def layers(self) -> list[tuple["Held", float]]:
        """For each state of the hidden chain: its regime, and the factor on G."""
        if not (chain := self.latent.chain):
            return [(self, 1.0)]
        regimes = self.regimes * (chain.size // len(self.regimes))
        return list(zip(regimes, (2 * chain.log_scales()).exp().tolist(), strict=True))

    def coefficients(self, points: Tensor) -> tuple[Tensor, Tensor]:
        return self.source.coefficients(self._whole(points))

    def ito_drift(self, points: Tensor) -> Tensor:
        return self.source.ito_drift(self._whole(points))

    def increment(self, x: Tensor, u: Tensor, h: float, dw: Tensor, ito: bool) -> Tensor:
        return self.source.increment(x, self.conditions.view(-1, *[1] * (x.ndim - 1)), h, dw, ito)

    def fields(self, x: Array) -> tuple[Array, Array]:
        """f, (d, n), and D = G / 2, (d, d, n), at the states (d, n)."""
        f, g = self.coefficients(torch.from_numpy(np.ascontiguousarray(x)))
        return f.detach().numpy(), outer(g).detach().numpy() / 2

    @functools.cached_property
    def wells(self) -> Array:
        """The stable equilibria in the box, (d, k), of every regime."""
        if len(self.regimes) > 1:
            return np.hstack([regime.wells for regime in self.regimes])
        found = [point.state for point in equilibria(self) if point.stability == "stable"]
        wells = np.reshape(found, (-1, self.structure.dimension)).T
        # A well at the seam of a periodic state is found at both ends of the box.
        apart = self.structure.wrapped(torch.from_numpy(wells[:, None] - wells[..., None]))
        same = (apart.abs() < 1e-5 * self.box.diff(dim=0).T[..., None]).all(0)
        return wells[:, ~same.tril(-1).any(1).numpy()]

    def require_noise(self, quantity: str) -> None:
        if not (self.structure.noises or self.latent):
            raise SdeidError(f"An SDE without noise has no {quantity}. Use its equilibria.")

    def require_one_regime(self, quantity: str) -> None:
        if len(self.regimes) > 1:
            raise SdeidError(f"Each regime has its own {quantity}. Ask one, as in sde.regimes[0].")

    def require_no_jumps(self, quantity: str) -> None:
        if self.latent.jumps:
            raise SdeidError(f"With jumps, {quantity} is not defined here. Fit with jumps=false.")

    def _whole(self, points: Tensor) -> Tensor:
        rows = self.conditions.view(-1, *[1] * (points.ndim - 1))
        return torch.cat([points, rows.expand(-1, *points.shape[1:])])
