"""How fast an SDE moves, so that a step can be chosen for it in any units."""

from collections.abc import Callable

import torch
from torch import Tensor

from sdeid.sde.boxes import volume_points
from sdeid.sde.dynamics import Dynamics
from sdeid.sde.integrators import drift_step
from sdeid.sde.structure import MAX_DENSE, advanced

PROBES = 128
ITERATIONS = 12


def pace(sde: Dynamics, starts: Tensor) -> float:
    """1 / (the shortest time scale that matters), judged at the starts and across the box."""
    some_starts = starts[:, :: max(1, starts.shape[1] // PROBES)].detach().cpu().double()
    points = torch.cat([volume_points(sde.box, PROBES), some_starts], dim=1)
    rate = max(_typical(_linear_rates(sde, points)), _typical(_crossing_rates(sde, points)), 1e-100)
    if sde.structure.timed and rate > 1e-100:
        # The probes are spread in time, since at one instant a sinusoid may be flat.
        points = advanced(points, torch.linspace(0, 1, points.shape[1]).double() / rate, True)

        def coefficients(shift: float) -> Tensor:
            f, g = sde.coefficients(advanced(points, shift, True))
            return torch.cat([f, g.flatten(0, 1)])

        rate = with_frequency(rate, coefficients)
    return max(rate, _typical(_bending_rates(sde, points, 0.05 / rate)))


def local_rates(sde: Dynamics, points: Tensor) -> Tensor:
    """1 / (the time scale) at each of the points."""
    return _linear_rates(sde, points).maximum(_crossing_rates(sde, points))


def with_frequency(rate: float, signals: Callable[[float], Tensor]) -> float:
    """The larger of `rate` and the angular frequency ‖s″‖ / ‖s′‖ of the fastest signal.

    `signals` gives their values, (signals, probes), after a shift in time.
    """
    for _ in range(8):  # a frequency near 1 / h is aliased, and is measured again with a finer h
        h = 0.01 / rate
        behind, centre, ahead = (signals(shift).nan_to_num(0, 0, 0) for shift in (-h, 0.0, h))
        slope = (ahead - behind).norm(dim=1) / 2 + 1e-9 * centre.norm(dim=1) + 1e-300
        ratio = float(((ahead - 2 * centre + behind).norm(dim=1) / slope).max())
        rate = max(rate, min(ratio, 2) / h)
        if ratio < 0.1:
            break
    return rate


def _typical(rates: Tensor) -> float:
    """The mean square sets the accuracy; the largest rate must only keep a scheme stable."""
    rates = rates[rates.isfinite()]
    if not len(rates):
        return 0.0
    rates = rates.clamp_max(30 * rates.quantile(0.9))  # ignore singular points
    return float(max(rates.square().mean().sqrt(), rates.max() / 10))


def _linear_rates(sde: Dynamics, points: Tensor) -> Tensor:
    """ρ(∇f) + Σₖ ρ(∇gₖ)², with ρ the spectral radius."""
    if sde.structure.dimension > MAX_DENSE:
        return _drift_radii(sde, points)
    shift = torch.diag(1e-6 * (sde.box[1] - sde.box[0]))[:, : sde.structure.dimension, None]
    ahead, behind = (sde.coefficients(points[:, None] + sign * shift) for sign in (1, -1))
    change = torch.cat([(ahead[0] - behind[0])[:, None], ahead[1] - behind[1]], dim=1)
    jacobians = (change / (2 * shift.sum(0))).permute(3, 1, 0, 2)
    radius = torch.linalg.eigvals(jacobians.nan_to_num(0, 0, 0)).abs().amax(-1)
    return radius[:, 0] + radius[:, 1:].square().sum(1)


def _drift_radii(sde: Dynamics, points: Tensor) -> Tensor:
    """ρ(∇f) alone, by power iteration, since the Jacobians of many states would take d³ values."""
    x, u = points.tensor_split([sde.structure.dimension])
    nudge, f = 1e-6 * sde.box.diff(dim=0).T[: len(x)], sde.increment(x, u, 1.0, x[:0], True)
    direction, growths = torch.arange(x.numel()).view_as(x).to(x).sin(), []
    for _ in range(ITERATIONS):
        direction = direction / direction.norm(dim=0).clamp_min(1e-300)
        direction = (sde.increment(x + nudge * direction, u, 1.0, x[:0], True) - f) / nudge
        growths.append(direction.norm(dim=0))
    return (growths[-1] * growths[-2]).sqrt()  # an oscillator's growths alternate


def _crossing_rates(sde: Dynamics, points: Tensor) -> Tensor:
    """How often the drift or the noise would carry a path across a quarter of the box."""
    f, g = sde.coefficients(points)
    width = (sde.box[1] - sde.box[0])[: len(f), None]
    return 4 * (f.abs() / width + g.square().sum(1) / width**2).amax(0)


def _bending_rates(sde: Dynamics, points: Tensor, h: float) -> Tensor:
    """The λ for which dx = λx dt has the same Runge–Kutta error, (λh)⁴/120 of a step.

    It is large where a path sweeps through fine features, which a Jacobian does not show.
    """
    d = sde.structure.dimension
    x, coarse = points[:d], drift_step(sde, points, h)[:d]
    fine = drift_step(sde, drift_step(sde, points, h / 2), h / 2)[:d]
    move = (fine - x).square().nanmean(1, keepdim=True).sqrt().clamp_min(1e-150)
    # A kink in the drift spoils the order at a few points; they should not set the step for all.
    return ((120 * (coarse - fine).abs() / move).amax(0) ** 0.25 / h).clamp_max(1 / h)
