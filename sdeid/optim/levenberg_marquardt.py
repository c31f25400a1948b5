"""The solver: damped Gauss–Newton steps, for least squares and for likelihoods alike."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from sdeid.errors import Diverged, require_count, require_positive

UNDAMPED = 1e-10
RIDGE = 1e-12
MOST_CONSTRAINT_ROUNDS = 20


class Quadratic(NamedTuple):
    """A loss near a point: its value, its gradient, and its curvature, which is JᵀJ for a sum of
    squares and Fisher's information for a likelihood."""

    loss: float
    gradient: Tensor
    curvature: Tensor

    def moved(self, step: Tensor) -> "Quadratic":
        """The same quadratic, around the point a step away."""
        change = self.curvature @ step
        loss = self.loss + float(step @ (self.gradient + change / 2))
        return Quadratic(loss, self.gradient + change, self.curvature)

    def along(self, directions: Tensor) -> "Quadratic":
        """In the coordinates z of the steps directions · z."""
        curvature = directions.T @ self.curvature @ directions
        return Quadratic(self.loss, directions.T @ self.gradient, curvature)


class Constraints(NamedTuple):
    """A step δ must keep rows · δ ≥ least."""

    rows: Tensor
    least: Tensor


class Objective(ABC):
    """A loss in units of ½χ², or of log-likelihood."""

    @abstractmethod
    def linearise(self, theta: Tensor) -> Quadratic:
        """The solver calls this only where it has arrived, and `loss` where it might go."""

    def loss(self, theta: Tensor) -> float:
        return self.linearise(theta).loss

    def gradient(self, theta: Tensor) -> Tensor:
        return self.linearise(theta).gradient

    def constraints(self, theta: Tensor) -> Constraints | None:
        return None

    def metric(self, curvature: Tensor) -> Tensor:
        """The matrix by which steps are damped. Marquardt's does not depend on units."""
        return curvature.diagonal().diag()


def factorise(matrix: Tensor) -> Tensor:
    """The Cholesky factor of a matrix that is positive definite but for rounding."""
    for jitter in (0, 1e-13, 1e-10, 1e-7):
        raised = matrix + torch.diag(jitter * matrix.diagonal()) if jitter else matrix
        factor, failed = torch.linalg.cholesky_ex(raised)
        if not failed and factor.diagonal().isfinite().all():
            return factor
    raise Diverged(
        "The fit diverged: its equations are not finite. Check the system for paths that grow "
        "without bound, or shorten design.horizon."
    )


def inverse(matrix: Tensor) -> Tensor:
    """Of an information matrix, in any units. What the data leave open gets a vast variance."""
    size = matrix.diagonal().abs().sqrt().clamp_min(1e-100)
    scaled = matrix / size / size[:, None] + RIDGE * torch.eye(len(size)).to(size)
    return torch.linalg.inv_ex(scaled)[0] / size / size[:, None]


def newton_step(factor: Tensor, gradient: Tensor, constraints: Constraints | None) -> Tensor:
    """The δ that minimises gᵀδ + ½ δᵀ L Lᵀ δ within the constraints.

    The multipliers solve a non-negative least-squares problem (Lawson and Hanson, chapter 23), to
    which the most violated constraint is added until none is left.
    """
    free = -torch.cholesky_solve(gradient[:, None], factor)[:, 0]
    if constraints is None or (constraints.rows @ free >= constraints.least).all():
        return free
    from scipy.optimize import nnls  # late: most fits never reach a constraint

    rows = torch.linalg.solve_triangular(factor, constraints.rows.T, upper=False)
    lengths = rows.norm(dim=0).clamp_min(1e-300)
    rows, needed = rows / lengths, (constraints.least - constraints.rows @ free) / lengths
    unit = float(needed.max())
    needed, move, active = needed / unit, torch.zeros_like(free), []
    target = torch.cat([torch.zeros_like(free), free.new_ones(1)]).cpu().numpy()
    for _ in range(MOST_CONSTRAINT_ROUNDS):
        shortfall, worst = (needed - move @ rows).max(0)
        if not shortfall > 1e-10 or int(worst) in active:
            break
        active.append(int(worst))
        matrix = torch.cat([rows[:, active], needed[None, active]]).cpu().numpy()
        residual = free.new_tensor(matrix @ nnls(matrix, target)[0] - target)
        if residual[-1] > -1e-12:  # the constraints contradict each other
            break
        move = residual[:-1] / -residual[-1]
    return free + unit * torch.linalg.solve_triangular(factor.T, move[:, None], upper=True)[:, 0]


@dataclass(frozen=True)
class LevenbergMarquardt:
    """Minimise loss(θ) + ½ Σ λₖ θₖ² by steps (H + Λ + μ D) δ = −(g + Λθ), within any constraints.

    The damping μ follows the ratio of actual to predicted decrease. `tolerance` is a decrease too
    small to matter. An iteration costs one linearisation and O(parameters³).
    """

    iterations: int = 30
    tolerance: float = 0.2

    def __post_init__(self) -> None:
        require_count("optimizer.iterations", self.iterations)
        require_positive("optimizer.tolerance", self.tolerance)

    def minimise(
        self, objective: Objective, theta: Tensor, precision: Tensor, enough: float = 0.0
    ) -> tuple[Tensor, Quadratic]:
        """Return the minimiser, and the unpenalised loss around it.

        Where evaluations are costly, set `enough`. The solver then stops one step early, once it
        expects that step to leave less than this to gain.
        """
        damping, last = UNDAMPED, 0.0
        for _ in range(self.iterations):
            local = objective.linearise(theta)
            steps = _Steps(objective, theta, local, precision)
            step, shrink = steps.damped(damping), 2.0
            while True:
                predicted = steps.predicted(step)
                if enough and leftover(predicted, last) < enough:
                    return theta, local
                loss, decrease = steps.tried(step)
                if math.isfinite(loss) and decrease < predicted / 2 and predicted > self.tolerance:
                    # The step left a curved valley. A second one with the same matrix leads back.
                    corrected = steps.corrected(step, damping)
                    if (second := steps.tried(corrected))[1] > decrease:
                        step, (loss, decrease) = corrected, second
                if decrease > 0:
                    break
                if not predicted > self.tolerance / 100:
                    return theta, local
                longest, shrink = steps.length(step) / shrink, 2 * shrink
                while steps.length(step) > longest and damping < 1 / UNDAMPED:
                    damping = max(3 * damping, 1e-7)
                    step = steps.damped(damping)
                if steps.length(step) > longest:  # a constraint asks for a step that does not pay
                    return theta, local
            theta, last = theta + step, predicted if damping <= UNDAMPED else 0.0
            local = local.moved(step)._replace(loss=loss)
            # A step that did just what was predicted has reached the bottom of a true quadratic.
            exact = last and abs(decrease - predicted) < self.tolerance / 10
            if decrease < self.tolerance or exact:
                break
            ratio = min(decrease / predicted, 1) if predicted > 0 else 1
            damping = max(UNDAMPED, damping * max(0.1, 1 - (2 * ratio - 1) ** 3))
        return theta, local


def leftover(predicted: float, last: float) -> float:
    """What a step will leave to gain, if the gains go on shrinking at about their last rate."""
    return predicted * min(1, max(0.02, 3 * predicted / last)) if last > 0 else predicted


class _Steps:
    """The steps that can be taken from one point."""

    def __init__(self, objective: Objective, theta: Tensor, local: Quadratic, precision: Tensor):
        self._objective, self._theta, self._precision = objective, theta, precision
        self._value = local.loss + float(precision @ theta.square()) / 2
        self._gradient = local.gradient + precision * theta
        self._curvature = local.curvature + torch.diag(precision + 1e-200)
        self._metric = objective.metric(self._curvature)
        self._constraints = objective.constraints(theta)

    def damped(self, damping: float) -> Tensor:
        factor = factorise(self._curvature + damping * self._metric)
        return newton_step(factor, self._gradient, self._constraints)

    def corrected(self, step: Tensor, damping: float) -> Tensor:
        """The step, and another from where it ends."""
        matrix, theta = self._curvature + damping * self._metric, self._theta + step
        slope = self._objective.gradient(theta) + self._precision * theta
        return newton_step(factorise(matrix), slope - matrix @ step, self._constraints)

    def predicted(self, step: Tensor) -> float:
        return -float(step @ (self._gradient + self._curvature @ step / 2))

    def tried(self, step: Tensor) -> tuple[float, float]:
        """The loss after the step, and the decrease of the penalised loss."""
        theta = self._theta + step
        loss = self._objective.loss(theta)
        return loss, self._value - loss - float(self._precision @ theta.square()) / 2

    def length(self, step: Tensor) -> float:
        return float((step @ self._metric @ step).sqrt())
