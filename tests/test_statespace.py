"""The filter, the smoother, the score and the solver's constraints, against exact results."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import scipy.optimize
import scipy.signal
import scipy.stats
import torch
from helpers import recorded

import sdeid
from sdeid.data.reading import read
from sdeid.learners.transition.initial import data_box, initial_guess
from sdeid.models.sparse import Sparse
from sdeid.optim.levenberg_marquardt import Constraints, factorise, newton_step
from sdeid.sde.structure import Structure
from sdeid.statespace.discretisation import Discretisation
from sdeid.statespace.likelihood import Likelihood
from sdeid.statespace.observation import MeasurementNoise, MotionBlur, ObservationModel
from sdeid.statespace.smoother import smooth
from sdeid.statespace.sums import Summer

RATE, G, NOISE = 0.8, 1.5, 0.09


@pytest.fixture(scope="module")
def linear():
    """Noisy rows of a linear process at uneven times, their covariance, and the true model."""
    rng = np.random.default_rng(0)
    times = rng.uniform(0.05, 0.3, 400).cumsum()
    prior = G / 2 / RATE * np.exp(-RATE * abs(times - times[:, None]))
    y = rng.multivariate_normal(0 * times, prior + NOISE * np.eye(len(times)))
    table = pd.DataFrame({"t": times, "x": y})
    model = sdeid.fit(table, drift="-k*x", diffusion="sqrt(G)", measurement_noise=0.3).state_space
    model = model.with_theta(torch.tensor([RATE, G]).double())
    likelihood = Likelihood.of(read(table).tracks, model)
    # The filter begins from the data's own moments, and the exact one from the stationary law.
    moments = {"mean": torch.zeros(1).double(), "variance": torch.tensor([prior[0, 0] + NOISE])}
    return y, prior, model, replace(likelihood, marginals=likelihood.marginals._replace(**moments))


def test_the_likelihood_is_the_joint_gaussian_density(linear):
    y, prior, model, likelihood = linear
    joint = scipy.stats.multivariate_normal(cov=prior + NOISE * np.eye(len(y))).logpdf(y)
    first = scipy.stats.norm(scale=np.sqrt(prior[0, 0] + NOISE)).logpdf(y[0])
    loss = likelihood.at(model, Discretisation(step=0.1)).loss
    assert -loss - (len(y) - 1) / 2 * np.log(2 * np.pi) == pytest.approx(joint - first, abs=0.5)


def test_the_smoother_is_the_gaussian_conditional(linear):
    y, prior, model, likelihood = linear
    gain = prior @ np.linalg.inv(prior + NOISE * np.eye(len(y)))
    means, variances = smooth(likelihood, model, Discretisation(step=0.1))
    np.testing.assert_allclose(means[0, 5:], (gain @ y)[5:], atol=2e-3)
    np.testing.assert_allclose(variances[0, 5:], np.diag(prior - gain @ prior)[5:], rtol=1e-2)


def test_over_short_steps_the_score_is_the_likelihoods_gradient():
    _, table, _ = recorded("well_fine", tracks=2, points=2000, step=0.001)
    model = sdeid.fit(table, drift="a*x - b*x**3", diffusion="s").state_space
    likelihood, theta = Likelihood.of(read(table).tracks, model), torch.tensor([9, 3, 0.6]).double()

    def at(theta):
        return likelihood.at(model.with_theta(theta), Discretisation())

    point = at(theta)
    slopes = torch.stack(
        [
            point.gradients.new_tensor(at(theta + h).loss - at(theta - h).loss)
            for h in 1e-5 * theta.diag()
        ]
    )
    miss = (slopes / (2e-5 * theta) - point.gradients.sum(0)) / point.informations.sum(
        0
    ).diagonal().sqrt()
    assert (
        miss.abs().max()
        < 0.1 * (point.gradients.sum(0) / point.informations.sum(0).diagonal().sqrt()).abs().max()
    )


@pytest.mark.parametrize("seed", range(5))
def test_a_constrained_step_is_the_quadratic_programmes_solution(seed):
    rng = np.random.default_rng(seed)
    root, gradient, rows = rng.normal(size=(9, 4)), 5 * rng.normal(size=4), rng.normal(size=(30, 4))
    least, curvature = -rng.random(30), root.T @ root
    exact = scipy.optimize.minimize(
        lambda x: gradient @ x + x @ curvature @ x / 2,
        np.zeros(4),
        constraints=scipy.optimize.LinearConstraint(rows, least),
        tol=1e-12,
    ).x
    constraints = Constraints(torch.tensor(rows), torch.tensor(least))
    step = newton_step(factorise(torch.tensor(curvature)), torch.tensor(gradient), constraints)
    assert np.isclose(rows @ exact, least).any()
    np.testing.assert_allclose(step, exact, atol=1e-5)


def _with_terms(d, glitch=0, **parts):
    """A sparse model with every kind of slope, away from its best fit, and its likelihood."""
    rng = np.random.default_rng(d)
    rows = scipy.signal.lfilter([0.3], [1, -0.9], rng.normal(size=(400, d)), axis=0)
    rows[200:] += glitch
    tracks = read(rows, dt=0.1).tracks
    structure = Structure(tuple(f"x{j}" for j in range(d)), d)
    structure = structure.with_velocities(parts.pop("inertial", ()))
    observation = ObservationModel(tuple(parts.values()))
    model = initial_guess(tracks, structure, data_box(tracks, structure), Sparse(2), observation)
    theta, drift = model.theta(), len(model.sde.theta("drift"))
    theta[:drift] = torch.tensor(rng.normal(0, 0.1, drift))
    return model.with_theta(theta), Likelihood.of(tracks, model)


@pytest.mark.parametrize(
    ("d", "parts"),
    [
        (4, {}),
        (2, {"noise": MeasurementNoise((0.01, 0.02), (0, 1)), "blur": MotionBlur(0.06, 0.1)}),
        (2, {"noise": MeasurementNoise((0.01, 0.02), (1,)), "inertial": ("x0",)}),
    ],
)
def test_the_adjoint_and_the_factored_information_agree_with_the_responses(d, parts):
    model, likelihood = _with_terms(d, **parts)
    filter = likelihood.filter(model, Discretisation(rotation=1.0, wide=True))
    forward, backward, informed = (
        Summer(filter, wanted)(likelihood.windows)
        for wanted in ("responses", "score", "information")
    )
    assert forward.gradient.any(1).all()
    torch.testing.assert_close(backward.gradient, forward.gradient)
    torch.testing.assert_close(informed.information, forward.information)


def test_the_score_for_the_exposure_is_the_likelihoods_slope():
    model, likelihood = _with_terms(2, blur=MotionBlur(0.06, 0.1))
    theta, step = model.theta(), 1e-6 * torch.eye(len(model.theta()))[-1]
    up, down = (likelihood.at(model.with_theta(theta + h), Discretisation()) for h in (step, -step))
    # The closed form is of first order in the exposure times the rate, which is about 1.
    assert float(up.gradients[:, -1].sum()) == pytest.approx((up.loss - down.loss) / 2e-6, rel=0.06)


def test_the_velocity_that_a_glitch_implies_does_not_rule_the_fit():
    model, clean = _with_terms(1, inertial=("x0",))
    _, glitched = _with_terms(1, glitch=8, inertial=("x0",))
    model = replace(model, sde=replace(model.sde, box=100 * model.sde.box))
    square = model.sde.drift_functions[0].library.index("v**2")
    before, after = (
        likelihood.at(model, Discretisation()).informations[0, square, square]
        for likelihood in (clean, glitched)
    )
    assert after < 20 * before  # the row after it alone would give 400 times as much
