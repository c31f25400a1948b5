"""Choose a Gaussian prior by the evidence: the probability of the data under it."""

import functools
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from sdeid.optim.levenberg_marquardt import Quadratic, factorise, newton_step

MAX_LOG_PRECISION = 80.0
# A weak N(0, 10²) prior on the settings. Without it, terms once shrunk away could never return.
HYPERPRECISION = 1e-2


@dataclass(frozen=True)
class Prior:
    """θₖ ~ N(0, 1/λₖ), with log λ = features · settings.

    A hyperprior feature is a property of a parameter, such as its polynomial degree, and a setting
    is that feature's weight.
    """

    features: Tensor  # (parameters, h)
    settings: Tensor  # (h,)
    floor: Tensor  # (h,): the least value of each setting

    @property
    def precision(self) -> Tensor:
        return (self.features @ self.settings).clamp_max(MAX_LOG_PRECISION).exp()

    def loosened(self) -> "Prior":
        return replace(self, settings=self.settings / 4)


@dataclass(frozen=True)
class Posterior:
    """The inverse is taken only on demand: most priors are tried for their cost alone."""

    mean: Tensor
    cost: float  # −log evidence, up to a constant
    factor: Tensor  # Cholesky's, of the inverse of the covariance
    curvature: Tensor  # of the loss

    @functools.cached_property
    def covariance(self) -> Tensor:
        return torch.cholesky_inverse(self.factor)

    @functools.cached_property
    def determined(self) -> Tensor:
        """γₖ = 1 − λₖ Σₖₖ: how far the data, not the prior, fix each parameter."""
        return (self.covariance * self.curvature).sum(1).clamp(0, 1)


def posterior(local: Quadratic, theta: Tensor, prior: Prior) -> Posterior:
    """The Laplace approximation, given the loss around `theta`. Costs O(parameters³)."""
    precision = prior.precision
    factor = factorise(local.curvature + torch.diag(precision))
    step = newton_step(factor, local.gradient + precision * theta, None)
    mean = theta + step
    loss = local.moved(step).loss
    occam = factor.diagonal().log().sum() - precision.log().sum() / 2
    cost = loss + float(
        precision @ mean.square() / 2 + occam + HYPERPRECISION * prior.settings.square().sum() / 2
    )
    return Posterior(mean, cost, factor, local.curvature)


def tune(prior: Prior, local: Quadratic, theta: Tensor, rounds: int) -> tuple[Prior, Posterior]:
    """Raise the evidence by MacKay's fixed point λₖ θₖ² = γₖ, pooled through the features.

    Each round minimises the convex Σₖ λₖ θₖ² − γₖ log λₖ over the settings, whose gradient is that
    of the evidence. Rounds stop when they gain next to nothing.
    """
    best = posterior(local, theta, prior)
    for _ in range(rounds):
        proposal = _pooled_update(prior, best.mean.square(), best.determined)
        for _ in range(3):
            trial = posterior(local, theta, proposal)
            if trial.cost < best.cost:
                break
            proposal = replace(prior, settings=(prior.settings + proposal.settings) / 2)
        else:
            break
        for _ in range(3):  # the fixed point creeps when terms are on their way out; stride ahead
            further = (2 * proposal.settings - prior.settings).maximum(prior.floor)
            bolder = posterior(local, theta, replace(prior, settings=further))
            if not bolder.cost < trial.cost - 0.1:
                break
            proposal, trial = replace(prior, settings=further), bolder
        gain, prior, best = best.cost - trial.cost, proposal, trial
        if gain < 0.1:
            break
    return prior, best


def reestimate(prior: Prior, local: Quadratic, theta: Tensor) -> tuple[Prior, Posterior]:
    """One round of `tune`, which trusts the quadratic only near `theta`."""
    here = posterior(local, theta, prior)
    prior = _pooled_update(prior, here.mean.square(), here.determined)
    return prior, posterior(local, theta, prior)


def _pooled_update(prior: Prior, squares: Tensor, determined: Tensor) -> Prior:
    """Projected Newton steps on the convex problem that `tune` describes."""
    # A few dozen numbers: cheaper on the host than as GPU launches.
    features, floor, settings = prior.features.cpu(), prior.floor.cpu(), prior.settings.cpu()
    squares, determined = squares.cpu(), determined.cpu()

    def objective(settings: Tensor) -> tuple[float, Tensor]:
        logs = features @ settings
        energy = logs.clamp_max(MAX_LOG_PRECISION).exp() * squares
        hyperprior = HYPERPRECISION * settings.square().sum() / 2
        return float(
            energy.sum() - determined @ logs.clamp_max(MAX_LOG_PRECISION) + hyperprior
        ), energy

    value, energy = objective(settings)
    used = features.any(0)  # with many functions, most settings act on no term
    for _ in range(8):
        gradient = features.T @ (energy - determined) + HYPERPRECISION * settings
        free = ((settings > floor) | (gradient < 0)) & used
        loaded = features[:, free]
        bend = energy.maximum(determined / 2)  # the true curvature vanishes far from the minimum
        hessian = (loaded.T * bend) @ loaded + HYPERPRECISION * torch.eye(loaded.shape[1])
        step = -settings * ~used
        step[free] = -torch.cholesky_solve(gradient[free, None], factorise(hessian))[:, 0]
        for size in (1, 0.25, 0.05):
            trial = torch.maximum(settings + size * step, floor)
            trial_value, trial_energy = objective(trial)
            if trial_value < value:
                break
        if not trial_value < value - 1e-3:
            break
        settings, value, energy = trial, trial_value, trial_energy
    return replace(prior, settings=settings.to(prior.settings))
