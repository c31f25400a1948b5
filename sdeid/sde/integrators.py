"""One-step schemes. Each maps x to the state a time h later, given the Wiener increments ΔW.

They see the SDE through a(x) = f(x) h + g(x) ΔW, with the Itô or the Stratonovich drift.
Strong orders are for one noise, or noises that commute. For others, no scheme that draws ΔW alone
passes strong order ½; the weak order, which is what moments depend on, is still 1.
"""

from collections.abc import Callable
from typing import Protocol

import torch
from torch import Tensor

from sdeid.errors import SdeidError


class Increment(Protocol):
    def __call__(self, x: Tensor, h: float, dw: Tensor, ito: bool) -> Tensor: ...


def euler(a: Increment, x: Tensor, h: float, dw: Tensor) -> Tensor:
    """Euler–Maruyama: x + f h + g ΔW. Strong order ½, weak order 1; one evaluation."""
    return x + a(x, h, dw, ito=True)


def milstein(a: Increment, x: Tensor, h: float, dw: Tensor) -> Tensor:
    """Milstein: x + f° h + b + ½ (∇b) b, with b = g ΔW and the Stratonovich drift f°.

    The last term is taken as b(x + b/2) − b(x), which needs no derivative. Strong and weak
    order 1; two evaluations.
    """
    noise = a(x, 0.0, dw, ito=True)
    return x + a(torch.add(x, noise, alpha=0.5), h, dw, ito=False)


def midpoint(a: Increment, x: Tensor, h: float, dw: Tensor) -> Tensor:
    """Implicit midpoint: x' = x + a((x + x') / 2), in Stratonovich form.

    It is symplectic for Hamiltonian systems and keeps quadratic invariants exactly. Strong order 1,
    and 2 without noise. Fixed-point iteration solves it to rounding error in about ten evaluations.
    """
    tolerance = 50 * torch.finfo(x.dtype).eps
    change = a(x, h, dw, ito=False)
    scale = (x.abs() + change.abs()).amax(-1, keepdim=True)
    for _ in range(50):
        for _ in range(2):  # the test costs as much as an iteration
            previous, change = change, a(torch.add(x, change, alpha=0.5), h, dw, ito=False)
        if ((change - previous).abs().amax(-1, keepdim=True) <= tolerance * scale).all():
            return x + change
    raise SdeidError(
        f"The midpoint rule did not converge with a step of {h:.3g}. "
        "Lower simulation.step, or check that the system does not blow up."
    )


def rk4(a: Increment, x: Tensor, h: float, dw: Tensor) -> Tensor:
    """Classical Runge–Kutta along a straight piece of the Wiener path (Wong–Zakai).

    Strong order 1 with a small constant, and 4 without noise; four evaluations.
    """
    k1 = a(x, h, dw, ito=False)
    k2 = a(torch.add(x, k1, alpha=0.5), h, dw, ito=False)
    k3 = a(torch.add(x, k2, alpha=0.5), h, dw, ito=False)
    k4 = a(x + k3, h, dw, ito=False)
    return torch.add(x, (k2 + k3).mul_(2).add_(k1).add_(k4), alpha=1 / 6)


def rk4_levy(a: Increment, x: Tensor, h: float, dw: Tensor) -> Tensor:
    """`rk4` along two straight pieces, bent so that ∫ W dt is the true path's.

    `dw` holds ΔW and then the space-time Lévy area ∫ (W − its chord) dt / h, which is N(0, h/12).
    Strong order 3/2 for additive noise, else 1 with a far smaller constant; eight evaluations.
    """
    change, area = dw[: len(dw) // 2], dw[len(dw) // 2 :]
    return rk4(a, rk4(a, x, h / 2, change / 2 + 2 * area), h / 2, change / 2 - 2 * area)


def split(a: Increment, x: Tensor, h: float, dw: Tensor) -> Tensor:
    """Runge–Kutta on the Itô drift, between two halves of one kick g ΔW taken at mid-step.

    It needs no derivative of g, so it suits square-root noise and fitted covariances. Weak order 2
    for additive noise, else 1; strong order 1 for additive noise, else ½; six evaluations.
    """
    calm = dw[:0]
    kick = a(torch.add(x, a(x, h, calm, ito=True), alpha=0.5), 0.0, dw, ito=True) / 2
    return rk4(lambda x, h, dw, ito: a(x, h, dw, ito=True), x + kick, h, calm) + kick


METHODS: dict[str, Callable[[Increment, Tensor, float, Tensor], Tensor]] = {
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
