"""One-step schemes. Each maps x at time t to the state a time h later, given the increments ΔW.

They see the SDE through a(t, x) = f(t, x) h + g(t, x) ΔW, with the Itô or the Stratonovich drift.
Strong orders are for one noise, or noises that commute. For others, no scheme that draws ΔW alone
passes strong order ½; the weak order, which is what moments depend on, is still 1.
"""

from collections.abc import Callable
from typing import Protocol

import torch
from torch import Tensor

from sdeid.sde.dynamics import Dynamics
from sdeid.sde.structure import advanced


class Increment(Protocol):
    def __call__(self, t: float, x: Tensor, h: float, dw: Tensor, ito: bool) -> Tensor: ...


def euler(a: Increment, t: float, x: Tensor, h: float, dw: Tensor) -> Tensor:
    """Euler–Maruyama: x + f h + g ΔW. Strong order ½, weak order 1; one evaluation."""
    return x + a(t, x, h, dw, ito=True)


def milstein(a: Increment, t: float, x: Tensor, h: float, dw: Tensor) -> Tensor:
    """Milstein: x + f° h + b + ½ (∇b) b, with b = g ΔW and the Stratonovich drift f°.

    The last term is taken as b(x + b/2) − b(x), which needs no derivative. Strong and weak
    order 1; two evaluations.
    """
    noise = a(t, x, 0.0, dw, ito=True)
    return x + a(t, torch.add(x, noise, alpha=0.5), h, dw, ito=False)


def midpoint(a: Increment, t: float, x: Tensor, h: float, dw: Tensor) -> Tensor:
    """Implicit midpoint: x' = x + a(t + h/2, (x + x') / 2), in Stratonovich form.

    It is symplectic for Hamiltonian systems and keeps quadratic invariants exactly. Strong order 1,
    and 2 without noise. Fixed-point iteration solves it to rounding error in about ten evaluations.
    A path on which it does not converge becomes NaN.
    """
    tolerance = 50 * torch.finfo(x.dtype).eps
    change = a(t + h / 2, x, h, dw, ito=False)
    sizes = (x.abs() + change.abs()).nan_to_num(0, 0)
    limit = tolerance * sizes.flatten(1).amax(1, keepdim=True)
    for _ in range(50):
        for _ in range(2):  # the test costs as much as an iteration
            middle = torch.add(x, change, alpha=0.5)
            previous, change = change, a(t + h / 2, middle, h, dw, ito=False)
        moved = (change - previous).abs().nan_to_num(0).flatten(1)  # NaN has nothing to settle
        if (moved.amax(1, keepdim=True) <= limit).all():
            return x + change
    return (x + change).masked_fill((moved > limit).any(0).view(x.shape[1:]), torch.nan)


def rk4(a: Increment, t: float, x: Tensor, h: float, dw: Tensor) -> Tensor:
    """Classical Runge–Kutta along a straight piece of the Wiener path (Wong–Zakai).

    Strong order 1 with a small constant, and 4 without noise; four evaluations.
    """
    k1 = a(t, x, h, dw, ito=False)
    k2 = a(t + h / 2, torch.add(x, k1, alpha=0.5), h, dw, ito=False)
    k3 = a(t + h / 2, torch.add(x, k2, alpha=0.5), h, dw, ito=False)
    k4 = a(t + h, x + k3, h, dw, ito=False)
    return torch.add(x, (k2 + k3).mul_(2).add_(k1).add_(k4), alpha=1 / 6)


def rk4_levy(a: Increment, t: float, x: Tensor, h: float, dw: Tensor) -> Tensor:
    """`rk4` along two straight pieces, bent so that ∫ W dt is the true path's.

    `dw` holds ΔW and then the space-time Lévy area ∫ (W − its chord) dt / h, which is N(0, h/12).
    Strong order 3/2 for additive noise, else 1 with a far smaller constant; eight evaluations.
    """
    change, area = dw[: len(dw) // 2], dw[len(dw) // 2 :]
    middle = rk4(a, t, x, h / 2, change / 2 + 2 * area)
    return rk4(a, t + h / 2, middle, h / 2, change / 2 - 2 * area)


def split(a: Increment, t: float, x: Tensor, h: float, dw: Tensor) -> Tensor:
    """Runge–Kutta on the Itô drift, between two halves of one kick g ΔW taken at mid-step.

    It needs no derivative of g, so it suits square-root noise and fitted covariances. Weak order 2
    for additive noise, else 1; strong order 1 for additive noise, else ½; six evaluations.
    """
    middle = torch.add(x, a(t, x, h, dw[:0], ito=True), alpha=0.5)
    kick = a(t + h / 2, middle, 0.0, dw, ito=True) / 2
    return rk4(lambda t, x, h, dw, ito: a(t, x, h, dw, ito=True), t, x + kick, h, dw[:0]) + kick


def drift_step(sde: Dynamics, points: Tensor, h: float) -> Tensor:
    """The points a time h later under the Itô drift alone, by one Runge–Kutta step."""
    x, u = points.tensor_split([sde.structure.dimension])
    timed = sde.structure.timed

    def a(t: float, x: Tensor, h: float, dw: Tensor, ito: bool) -> Tensor:
        return sde.increment(x, advanced(u, t, timed), h, dw, True)

    return torch.cat([rk4(a, 0.0, x, h, x[:0]), advanced(u, h, timed)])


METHODS: dict[str, Callable[[Increment, float, Tensor, float, Tensor], Tensor]] = {
    "euler": euler,
    "milstein": milstein,
    "midpoint": midpoint,
    "rk4": rk4,
    "rk4_levy": rk4_levy,
    "split": split,
}
# The default step, as a share of the system's own time scale.
RESOLUTION = {
    "euler": 0.002,
    "milstein": 0.002,
    "midpoint": 0.02,
    "rk4": 0.05,
    "rk4_levy": 0.1,
    "split": 0.05,
}
