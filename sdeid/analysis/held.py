"""An SDE with its inputs and its time held fixed, which is what a long-run quantity belongs to."""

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
from sdeid.sde.matrices import outer
from sdeid.sde.views import analysis_time

Array = NDArray[Any]


class Held(SDE):
    """Its points are the states alone. An input that `u` leaves out has its default, and a timed
    SDE is frozen at `t`."""

    def __init__(self, sde: SDE, u: Any = None, t: Any = None) -> None:
        d, t = sde.structure.dimension, analysis_time(sde, t)
        self.source, self.default_method, self.box = sde, sde.default_method, sde.box[:, :d]
        self.structure = replace(sde.structure, inputs={}, timed=False)
        self.conditions = sde.points(self.box[:1], u, t)[d:, 0]

    def like(self, sde: SDE) -> "Held":
        """Another model of the same variables, under the same conditions."""
        other = object.__new__(Held)
        other.source, other.conditions, other.box = sde, self.conditions, self.box
        other.structure, other.default_method = self.structure, self.default_method
        return other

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
        """The stable equilibria in the box, (d, k)."""
        found = [point.state for point in equilibria(self) if point.stability == "stable"]
        wells = np.reshape(found, (-1, self.structure.dimension)).T
        # A well at the seam of a periodic state is found at both ends of the box.
        apart = self.structure.wrapped(torch.from_numpy(wells[:, None] - wells[..., None]))
        same = (apart.abs() < 1e-5 * self.box.diff(dim=0).T[..., None]).all(0)
        return wells[:, ~same.tril(-1).any(1).numpy()]

    def require_noise(self, quantity: str) -> None:
        if not self.structure.noises:
            raise SdeidError(f"An SDE without noise has no {quantity}. Use its equilibria.")

    def _whole(self, points: Tensor) -> Tensor:
        rows = self.conditions.view(-1, *[1] * (points.ndim - 1))
        return torch.cat([points, rows.expand(-1, *points.shape[1:])])
