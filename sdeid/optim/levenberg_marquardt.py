"""Damped Gauss–Newton steps for penalised least squares."""

from dataclasses import dataclass
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from sdeid.errors import SdeidError, require_count, require_positive


class Quadratic(NamedTuple):
    """A loss ½ rᵀr near a point: its value, its gradient Jᵀr, and the curvature JᵀJ."""

    loss: float
    gradient: Tensor
    curvature: Tensor

    def moved(self, step: Tensor) -> "Quadratic":
        """The same quadratic, around the point a step away."""
        change = self.curvature @ step
        loss = self.loss + float(step @ (self.gradient + change / 2))
        return Quadratic(loss, self.gradient + change, self.curvature)


class LeastSquares(Protocol):
    def loss(self, theta: Tensor) -> float: ...

    def gradient(self, theta: Tensor) -> Tensor: ...

    def linearise(self, theta: Tensor) -> Quadratic: ...


def factorise(matrix: Tensor) -> Tensor:
    """The Cholesky factor of a matrix that is positive definite but for rounding."""
    for jitter in (0, 1e-13, 1e-10, 1e-7):
        factor, failed = torch.linalg.cholesky_ex(matrix + torch.diag(jitter * matrix.diagonal()))
        if not failed:
            return factor
    raise SdeidError(
        "The fit diverged: its equations are not finite. Check the system for paths that grow "
        "without bound, or shorten design.horizon."
    )


@dataclass(frozen=True)
class LevenbergMarquardt:
    """Minimise loss(θ) + ½ Σ λₖ θₖ² by steps (JᵀJ + Λ + μ D) δ = −(Jᵀr + Λθ).

    The damping μ follows the ratio of actual to predicted decrease. Residuals should be in units of
    their noise: `tolerance` is then a decrease of ½χ² too small to matter. An iteration costs one
    Jacobian and O(parameters³).
    """

    iterations: int = 30
    tolerance: float = 0.2

    def __post_init__(self) -> None:
        require_count("optimizer.iterations", self.iterations)
        require_positive("optimizer.tolerance", self.tolerance)

    def minimise(
        self,
        problem: LeastSquares,
        theta: Tensor,
        precision: Tensor,
        alike: Tensor | None = None,
    ) -> tuple[Tensor, Quadratic]:
        """Return the minimiser, and the unpenalised loss around it.

        D is the curvature's diagonal, averaged over each group of `alike` parameters (a matrix of
        ones and zeros). Without that, a network's idle units are hardly damped and run off.
        """
        damping = 1e-10
        for _ in range(self.iterations):
            local = problem.linearise(theta)
            gradient = local.gradient + precision * theta
            curvature = local.curvature + torch.diag(precision)
            value = local.loss + _penalty(theta, precision)
            scale = curvature.diagonal()
            if alike is not None:
                scale = alike @ scale / alike.sum(1)
            while True:
                factor = factorise(curvature + torch.diag(damping * scale))
                step = -torch.cholesky_solve(gradient[:, None], factor)[:, 0]
                predicted = -float(step @ (gradient + curvature @ step / 2))
                loss = problem.loss(theta + step)
                decrease = value - loss - _penalty(theta + step, precision)
                if decrease < predicted / 2 and predicted > self.tolerance:
                    # The step left a curved valley. A second one with the same matrix leads back.
                    slope = problem.gradient(theta + step) + precision * (theta + step)
                    bent = step - torch.cholesky_solve(slope[:, None], factor)[:, 0]
                    bent_loss = problem.loss(theta + bent)
                    if (gain := value - bent_loss - _penalty(theta + bent, precision)) > decrease:
                        step, loss, decrease = bent, bent_loss, gain
                if decrease > 0:
                    break
                if not predicted > self.tolerance / 100:
                    return theta, local
                damping = max(4 * damping, 1e-7)
            theta = theta + step
            local = local.moved(step)._replace(loss=loss)
            # A step that did just what was predicted has reached the bottom of a true quadratic.
            if decrease < self.tolerance or (
                damping <= 1e-10 and abs(decrease - predicted) < self.tolerance / 10
            ):
                break
            damping *= max(0.1, 1 - (2 * min(decrease / predicted, 1) - 1) ** 3)
        return theta, local


def _penalty(theta: Tensor, precision: Tensor) -> float:
    return float(precision @ theta.square()) / 2
