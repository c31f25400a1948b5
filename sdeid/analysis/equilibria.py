"""Zeros of the Itô drift, and their stability."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from sdeid.errors import SdeidError
from sdeid.sde.base import SDE
from sdeid.sde.boxes import contains, volume_points
from sdeid.sde.views import frozen

SEARCHES = 128
ITERATIONS = 25

Drift = Callable[[Tensor], Tensor]


class Equilibrium(NamedTuple):
    state: NDArray[np.float64]
    eigenvalues: NDArray[np.complex128]

    @property
    def stability(self) -> str:
        growth = self.eigenvalues.real
        if np.all(np.abs(growth) <= 1e-7 * np.abs(self.eigenvalues).max()):
            return "neutral"
        return "stable" if growth.max() < 0 else "unstable" if growth.min() > 0 else "saddle"


def equilibria(sde: SDE, u: Any = None, box: Any = None, t: Any = None) -> list[Equilibrium]:
    """The isolated equilibria in `box`, [lows, highs], by Newton's method from many points.

    The box defaults to a system's domain, or to the region that a model's data covered.
    A timed SDE is frozen at `t`.
    """
    sde = frozen(sde, t)
    d = sde.structure.dimension
    box = sde.box[:, :d] if box is None else torch.as_tensor(box, dtype=torch.float64)
    if box.shape != (2, d):
        raise SdeidError(f"Give box as [lows, highs], with {d} number(s) in each.")
    width = (box[1] - box[0])[:, None]
    x, inputs = sde.points(volume_points(box, SEARCHES).T, u).split([d, len(sde.structure.inputs)])

    def drift(x: Tensor) -> Tensor:
        return sde.ito_drift(torch.cat([x, inputs[:, None].expand(-1, x.shape[1], -1)]))

    x, jacobian, converged = newton(drift, x, width[:, 0], ITERATIONS)
    left = (converged & contains(box, x, 1e-7)).nonzero()[:, 0]
    found = []
    while len(left):
        found.append(
            Equilibrium(x[:, left[0]].numpy(), np.linalg.eigvals(jacobian[left[0]].numpy()))
        )
        left = left[((x[:, left] - x[:, left[:1]]) / width).abs().amax(0) > 1e-5]
    return sorted(found, key=lambda equilibrium: equilibrium.state.tolist())


def linearised(drift: Drift, x: Tensor, widths: Tensor) -> tuple[Tensor, Tensor]:
    """f, (n, d), and ∇f, (n, d, d), at the states (d, n). `drift` takes (d, shifts, n)."""
    d, shifts = len(x), 1e-6 * widths.diag()[..., None]
    f = drift(x[:, None] + torch.cat([0 * shifts[:, :1], shifts, -shifts], dim=1))
    slopes = (f[:, 1 : d + 1] - f[:, d + 1 :]) / (2e-6 * widths[:, None])
    return f[:, 0].T, slopes.permute(2, 0, 1)


def newton(
    drift: Drift, x: Tensor, widths: Tensor, iterations: int
) -> tuple[Tensor, Tensor, Tensor]:
    """Damped steps towards a zero from each state: the ends, ∇f there, and which converged."""
    for _ in range(iterations):
        f, jacobian = linearised(drift, x, widths)
        step = torch.linalg.solve_ex(jacobian, f)[0].T / widths[:, None]
        x = x - widths[:, None] * step / (4 * step.abs().amax(0)).clamp_min(1)
        if (converged := step.abs().amax(0) < 1e-8).all():
            break
    return x, jacobian, converged
