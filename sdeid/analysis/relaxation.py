"""What the data fix of a model with unrecorded states: its rates, and which readings fit alike."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from sdeid.chance import Z95
from sdeid.models.fitted import FittedSDE
from sdeid.sde.boxes import volume_points

POINTS = 64
DIFFERENCE = 1e-3  # of a width of the box, or of a standard error
ALIKE = 0.15  # the relative miss in the damping within which two readings count as one


class Mode(NamedTuple):
    """A disturbance that dies out as exp(−rate t) cos(frequency t)."""

    rate: float
    low: float  # of the rate's 95% interval
    high: float
    frequency: float  # angular


def modes(model: FittedSDE) -> list[Mode]:
    """Of a drift that is linear, from the fastest; none for any other. They are the eigenvalues of
    its matrix, so no choice of a hidden state's coordinate changes them. The intervals are those of
    the delta method."""
    if model.posterior is None or not all(f.symbolic for f in model.drift_functions):
        return []
    slopes = _slopes(model, _inner_points(model))
    if not torch.allclose(
        slopes, slopes[..., :1], rtol=1e-6, atol=1e-9 * float(slopes.abs().max())
    ):
        return []

    def eigenvalues(theta: Tensor) -> Tensor:
        matrix = _slopes(model.with_theta(theta, "drift"), model.box.mean(0)[:, None])[..., 0]
        values = torch.linalg.eigvals(-matrix)
        return values[values.real.argsort(descending=True)]

    theta = model.theta("drift")
    covariance = model.posterior[: len(theta), : len(theta)]
    values, steps = eigenvalues(theta), DIFFERENCE * covariance.diagonal().sqrt().clamp_min(1e-150)
    gradient = values.real.new_zeros(len(values), len(theta))
    for k, move in enumerate(steps.diag()):
        gradient[:, k] = (eigenvalues(theta + move) - values).real / steps[k]
    reaches = Z95 * ((gradient @ covariance) * gradient).sum(1).clamp_min(0).sqrt()
    return [
        Mode(value.real + 0.0, *_interval(value.real, reach), value.imag)
        for value, reach in zip(values.tolist(), reaches.tolist(), strict=True)
        if value.imag >= 0
    ]


def _interval(rate: float, reach: float) -> tuple[float, float]:
    """A rate's error grows with its size, so one clear of zero is taken by its logarithm."""
    if rate <= reach:
        return rate - reach, rate + reach
    return rate * math.exp(-reach / rate), rate * math.exp(reach / rate)


def first_order_times(model: FittedSDE, position: str) -> tuple[float | None, float | None]:
    """The time τ of a coloured noise, and of a low-pass filter, that would give a first-order
    process this position's equation x″ = F(x, v) + noise; None where none would.

    With noise of that correlation time, τ ∂F/∂x(x, 0) − 1/τ = ∂F/∂v(x, v) everywhere. Behind a
    filter the same holds with ∂F/∂x(x, v). A linear F can meet both, if it is overdamped.
    """
    structure, points = model.structure, _inner_points(model)
    x, v = (structure.states.index(name) for name in (position, structure.known[position]))
    at_rest = points.index_fill(0, torch.tensor(v), 0)
    stiffness, damping = _slopes(model, points)[v, [x, v]]
    size = float(damping.square().mean().sqrt())
    if not size:
        return None, None
    times = torch.logspace(-1, 2, 1500, dtype=torch.float64)[:, None] / size

    def time(stiffness: Tensor) -> float | None:
        misses = (times * stiffness - 1 / times - damping).square().mean(1).sqrt() / size
        dips = (misses < misses.roll(1)) & (misses < misses.roll(-1)) & (misses < ALIKE)
        return float(times[dips][0]) if dips.any() else None

    return time(_slopes(model, at_rest)[v, x]), time(stiffness)


def _inner_points(model: FittedSDE) -> Tensor:
    """Spread over the box, but for its edges, where data are few."""
    low, high = model.box
    return volume_points(torch.stack([low.lerp(high, 0.15), high.lerp(low, 0.15)]), POINTS)


def _slopes(model: FittedSDE, points: Tensor) -> Tensor:
    """The drift's Jacobian, (states, states, n)."""
    d = model.structure.dimension
    reach = DIFFERENCE * model.box.diff(dim=0).T[:d]
    shifts = torch.eye(len(points), d).to(points)[..., None] * reach
    ahead, behind = (model.ito_drift(points[:, None] + sign * shifts) for sign in (1, -1))
    return (ahead - behind) / (2 * reach)
