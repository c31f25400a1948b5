"""Choose a Gaussian prior by the evidence: the probability of the data under it."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from sdeid.optim.levenberg_marquardt import Quadratic, factorise

MAX_LOG_PRECISION = 80.0


@dataclass(frozen=True)
class Prior:
    """θₖ ~ N(0, 1/λₖ), with log λ = traits · settings.

    A trait is a property of a parameter, such as its polynomial degree; a setting is its price.
    """

    traits: Tensor  # (parameters, h)
    settings: Tensor  # (h,)
    floor: Tensor  # (h,): the least value of each setting

    @property
    def precision(self) -> Tensor:
        return (self.traits @ self.settings).clamp_max(MAX_LOG_PRECISION).exp()


class Posterior(NamedTuple):
    mean: Tensor
    covariance: Tensor
    determined: Tensor  # γₖ = 1 − λₖ Σₖₖ: how far the data, not the prior, fix each parameter
    cost: float  # −log evidence, up to a constant


def posterior(local: Quadratic, theta: Tensor, precision: Tensor) -> Posterior:
    """The Laplace approximation, given the loss around `theta`. Costs O(parameters³)."""
    factor = factorise(local.curvature + torch.diag(precision))
    covariance = torch.cholesky_inverse(factor)
    step = -covariance @ (local.gradient + precision * theta)
    mean = theta + step
    loss = local.moved(step).loss
    occam = factor.diagonal().log().sum() - precision.log().sum() / 2
    determined = (covariance * local.curvature).sum(1).clamp(0, 1)
    cost = loss + float(precision @ mean.square() / 2 + occam)
    return Posterior(mean, covariance, determined, cost)


def tune(prior: Prior, local: Quadratic, theta: Tensor, rounds: int) -> tuple[Prior, Posterior]:
    """Raise the evidence by MacKay's fixed point λₖ θₖ² = γₖ, pooled through the traits.

    Each round minimises the convex Σₖ λₖ θₖ² − γₖ log λₖ over the settings, whose gradient is that
    of the evidence. Rounds stop when they gain next to nothing.
    """
    best = posterior(local, theta, prior.precision)
    for _ in range(rounds):
        proposal = _pooled_update(prior, best.mean.square(), best.determined)
        for _ in range(3):
            trial = posterior(local, theta, proposal.precision)
            if trial.cost < best.cost:
                break
            proposal = replace(prior, settings=(prior.settings + proposal.settings) / 2)
        else:
            break
        gain, prior, best = best.cost - trial.cost, proposal, trial
        if gain < 0.1:
            break
    return prior, best


def _pooled_update(prior: Prior, squares: Tensor, determined: Tensor) -> Prior:
    """Projected Newton steps, held near the old settings where the data say nothing."""
    tether = 1e-3
    start = prior
    # A few dozen numbers: cheaper on the host than as GPU launches.
    traits, floor, old = prior.traits.cpu(), prior.floor.cpu(), prior.settings.cpu()
    squares, determined, settings = squares.cpu(), determined.cpu(), old

    def objective(settings: Tensor) -> tuple[float, Tensor]:
        logs = traits @ settings
        energy = logs.clamp_max(MAX_LOG_PRECISION).exp() * squares
        pull = tether * (settings - old).square().sum() / 2
        return float(energy.sum() - determined @ logs.clamp_max(MAX_LOG_PRECISION) + pull), energy

    value, energy = objective(settings)
    for _ in range(12):
        gradient = traits.T @ (energy - determined) + tether * (settings - old)
        free = (settings > floor) | (gradient < 0)
        loaded = traits[:, free]
        hessian = (loaded.T * energy) @ loaded + tether * torch.eye(loaded.shape[1])
        step = torch.zeros_like(settings)
        step[free] = -torch.cholesky_solve(gradient[free, None], factorise(hessian))[:, 0]
        for size in (1, 0.3, 0.1, 0.01, 1e-3):
            trial = torch.maximum(settings + size * step, floor)
            trial_value, trial_energy = objective(trial)
            if trial_value < value:
                break
        if not trial_value < value - 1e-3:
            break
        settings, value, energy = trial, trial_value, trial_energy
    return replace(start, settings=settings.to(start.settings))
