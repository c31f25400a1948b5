import math

import pytest
import torch

from sdeid.optim import evidence
from sdeid.optim.adam import Adam
from sdeid.optim.levenberg_marquardt import LevenbergMarquardt, Objective, Quadratic


class Residuals(Objective):
    def __init__(self, function):
        self.function = function

    def loss(self, theta):
        return float(self.function(theta).square().sum()) / 2

    def gradient(self, theta):
        return self.linearise(theta).gradient

    def linearise(self, theta):
        jacobian = torch.autograd.functional.jacobian(self.function, theta)
        return Quadratic(self.loss(theta), jacobian.T @ self.function(theta), jacobian.T @ jacobian)


def test_levenberg_marquardt_follows_rosenbrocks_valley():
    problem = Residuals(lambda t: torch.stack([10 * (t[1] - t[0] ** 2), 1 - t[0]]))
    start = torch.tensor([-1.2, 1.0]).double()
    theta, _ = LevenbergMarquardt(100, 1e-14).minimise(problem, start, torch.zeros(2).double())
    torch.testing.assert_close(theta, torch.ones(2).double())


def test_evidence_matches_the_gaussian_marginal_and_is_maximised():
    generator = torch.Generator().manual_seed(0)
    design = torch.randn(300, 60, generator=generator).double()
    y = design @ (0.1 * torch.randn(60, generator=generator).double())
    y += torch.randn(300, generator=generator)
    zero = torch.zeros(60).double()
    local = Residuals(lambda theta: design @ theta - y).linearise(zero)

    def prior(log_precision):
        setting = torch.tensor([log_precision]).double()
        return evidence.Prior(torch.ones(60, 1).double(), setting, setting - math.inf)

    def cost(log_precision):
        covariance = torch.eye(300) + design @ design.T * math.exp(-log_precision)
        law = torch.distributions.MultivariateNormal(0 * y, covariance)
        tether = evidence.HYPERPRECISION * log_precision**2 / 2
        return -float(law.log_prob(y)) - 150 * math.log(2 * math.pi) + tether

    assert evidence.posterior(local, zero, prior(2.0)).cost == pytest.approx(cost(2.0))
    tuned, posterior = evidence.tune(prior(0.0), local, zero, rounds=20)
    assert posterior.cost < min(cost(k / 4) for k in range(32)) + 0.1
    assert float(tuned.settings) == pytest.approx(math.log(100), abs=0.5)


def test_adam_in_chunks_matches_torch():
    targets = torch.arange(12.0).view(6, 2)

    def loss(theta, items):
        return (theta - targets[items]).abs().pow(3).sum()

    ours = Adam(25, 0.1).minimise(loss, torch.zeros(2), 6, 2, torch.Generator(), lambda *_: None)
    theta = torch.zeros(2, requires_grad=True)
    reference = torch.optim.Adam([theta], lr=0.1)
    for _ in range(25):
        reference.zero_grad()
        (loss(theta, slice(None)) / 6).backward()
        reference.step()
    torch.testing.assert_close(ours, theta.detach())
