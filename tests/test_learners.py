import importlib.util
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import fit, observed, random_points, shipped, system

from sdeid.analysis.errors import field_errors, hamiltonian_errors
from sdeid.data.ensemble import Ensemble
from sdeid.learners.checked import Checked
from sdeid.learners.kramers_moyal import KramersMoyal
from sdeid.learners.likelihood import Likelihood
from sdeid.learners.quadrature import Quadrature
from sdeid.learners.regression import Regression
from sdeid.learners.shnn import SHNN
from sdeid.learners.spinode import Spinode
from sdeid.models.build import build_model
from sdeid.models.mlp import MLP
from sdeid.sde.rules import named_rule


@pytest.mark.parametrize(
    ("name", "degree"), [("simpson", 3), ("gauss2", 3), ("gauss3", 5), ("gauss7", 13)]
)
def test_rules_integrate_polynomials_exactly(name, degree):
    nodes, weights = named_rule(name)
    for power in range(degree + 1):
        assert weights @ nodes**power == pytest.approx(1 / (power + 1))


def test_roughness_is_the_variance_of_a_rules_error_on_brownian_motion():
    assert named_rule("gauss1").roughness().sum() == pytest.approx(1 / 12, rel=1e-3)
    assert named_rule("simpson").roughness().sum() == pytest.approx(1 / 36, rel=1e-3)


@pytest.mark.parametrize(
    ("learner", "minimisers"),
    [
        (SHNN(), (0.994003, 0.9996675)),
        (Quadrature("simpson"), (0.9975446, 0.999855)),
        (Quadrature("gauss2"), (1.001652, 1.0000968)),
        (Quadrature("gauss3"), (0.9999909, 0.9999999)),
    ],
    ids=str,
)
def test_harmonic_oscillator_reaches_each_exact_minimiser(learner, minimisers):
    true = shipped("harmonic").system
    x = random_points(true.box * 0.75, 20).T.numpy()
    for h, c in zip((0.8, 0.4), minimisers, strict=True):
        model = fit(true, learner, horizon=2 * h).model
        np.testing.assert_allclose(model.drift(x), c * true.drift(x), atol=2e-6)


@pytest.mark.parametrize(
    ("name", "limits"),
    [
        ("pendulum", (0.003, 0.0045)),
        ("rational", (0.003, 0.003)),
        ("coupled", (0.003, 0.003, 0.003)),
    ],
)
def test_default_runs_recover_the_hamiltonians(sdeid_command, name, limits):
    metrics = sdeid_command(f"system={name}", "plots=false", "seed=11").metrics
    for k, limit in enumerate(limits):
        assert metrics[f"eps_h{k}"] < limit
    assert metrics["misfit"] < 2
    taken = [trial["name"] for trial in metrics["candidates"] if trial["accepted"]]
    assert ("drift 2: mlp" in taken) == (name == "rational")


def test_a_noise_that_changes_sign_is_followed_through_its_zeros():
    true = system("pq", reach=4, hamiltonian="p^2/2 - cos(q)", noise_hamiltonians=["0.3*cos(q)"])
    model = fit(true, Quadrature(), seed=3).model
    assert hamiltonian_errors(true, model, true.box)["eps_h1"] < 0.005


@pytest.mark.parametrize("rule", ["gauss3", "simpson"])
def test_the_rules_own_variance_is_not_taken_for_noise(rule):
    """Left in, it would add 4% to G under gauss3 and 11% under simpson."""
    true = shipped("kubo").system
    model = fit(true, Quadrature(rule)).model
    x = random_points(true.box / 2, 100).T.numpy()
    ratio = np.trace(model.covariance(x).sum(0)) / np.trace(true.covariance(x).sum(0))
    assert ratio == pytest.approx(1, abs=0.02)


def test_a_network_fits_by_second_order_steps():
    true = shipped("kubo").system
    model = fit(true, Quadrature(), MLP(16), starts=400).model
    assert max(hamiltonian_errors(true, model, true.box / 4).values()) < 0.01


def test_plain_fields_with_an_input_are_learnt_whatever_the_units():
    errors = []
    for size in (1.0, 1e-7):
        true = system(
            "x", reach=2 * size, inputs={"D": 0.3}, domain={"D": [0.1, 0.5]},
            drift=[f"x - x^3 / {size**2}"], diffusion=[f"sqrt(D * {size**2} + 0.2*x^2)"],
        )  # fmt: skip
        errors.append(field_errors(true, fit(true, Quadrature(), horizon=0.3).model))
    for key in ("drift_error", "covariance_error"):
        assert errors[0][key] < 0.03
        assert errors[1][key] == pytest.approx(errors[0][key], rel=0.05)


@pytest.mark.parametrize(
    ("learner", "steps"), [(KramersMoyal(), 600_000), (Likelihood(), 20_000)], ids=str
)
def test_short_step_learners_recover_ornstein_uhlenbeck_within_sampling_error(learner, steps):
    true = system("xy", drift=["-x + y", "-2*y"], diffusion=[[0.5, 0], [0.3, 0.4]])
    errors = field_errors(true, fit(true, learner).model)
    # Three standard errors of a fit with three terms a component; the Euler step adds its O(h).
    assert errors["drift_rmse"] < 3 * 0.5 * (3 / (steps * 0.01)) ** 0.5
    assert errors["covariance_error"] < 3 * (3 * 2 / steps) ** 0.5 + 0.02 * isinstance(
        learner, Likelihood
    )


@pytest.mark.parametrize(
    ("learner", "steps"), [(KramersMoyal(), 600_000), (Likelihood(), 20_000)], ids=str
)
def test_short_step_learners_recover_the_pendulum_within_sampling_error(learner, steps):
    true = shipped("pendulum").system
    model = fit(true, learner).model
    x = random_points(true.box, 500).T.numpy()
    b = model.drift(x)[:, 0] - true.drift(x)[:, 0]
    sigma = model.covariance(x)[:, 0, 0] ** 0.5 - true.covariance(x)[:, 0, 0] ** 0.5
    terms = 8
    assert np.sqrt(np.mean(b**2)) < 2 * 0.5 * (terms / (steps * 0.01)) ** 0.5
    assert np.sqrt(np.mean(sigma**2)) < 2 * 0.5 * (terms / (2 * steps)) ** 0.5


def test_likelihood_keeps_a_known_equation_exactly():
    true = shipped("pendulum").system
    model = fit(true, Likelihood(), starts=500).model
    np.testing.assert_array_equal(model.drift([[0.3, 1.0]])[:, 1], 0.3)
    np.testing.assert_array_equal(model.covariance([[0.3, 1.0]])[0, 1], 0)


def test_few_paths_a_start_leave_no_bias_that_many_starts_cannot_remove():
    true = system("x", reach=1.5, drift=["-x - x^3/2"], diffusion=["sqrt(0.4 + 0.15*x^2)"])
    model = fit(true, Quadrature("gauss3"), starts=10_000, paths=25, horizon=0.3).model
    errors = field_errors(true, model)
    assert errors["drift_error"] < 0.02
    assert errors["covariance_error"] < 0.04


def test_a_rules_own_error_is_not_fitted_as_detail_when_starts_are_many():
    true = shipped("kubo").system
    model = fit(true, Quadrature("simpson"), starts=8000).model
    assert field_errors(true, model)["covariance_error"] < 0.08


def test_many_states_find_their_own_cubes_from_few_starts():
    names = "abcdefghjk"
    drift = [f"{y}/2 - {x} - {x}^3/2" for x, y in zip(names, names[1:] + "a", strict=True)]
    true = system(names, reach=1.5, drift=drift)
    model = fit(true, Spinode(steps=5), starts=60, horizon=0.3).model
    assert field_errors(true, model)["drift_error"] < 0.001


def test_uncorrected_kramers_moyal_has_its_known_bias():
    true = shipped("kubo").system
    model = fit(true, KramersMoyal(corrected=False)).model
    x = [[2.0, 1.0]]
    assert np.trace(model.covariance(x)[0]) / np.trace(true.covariance(x)[0]) == pytest.approx(
        1.444, abs=0.04
    )


def test_published_likelihood_is_the_gaussian_one_of_slightly_jittered_data():
    true = system("xy", drift=["-x", "x"], diffusion=[[0.5, 0], [0.3, 0.4]])
    data = Ensemble.of(observed(true, Likelihood(), starts=50), timed=False)
    loss = Likelihood().equations(data, true.structure).published_loss(true, slice(None))
    first, last = data.states[..., 0].mT
    jitter = 0.01 * (last - first).square().mean(0).diag()
    covariance = 0.01 * true.covariance(first) + jitter
    law = torch.distributions.MultivariateNormal(first + 0.01 * true.drift(first), covariance)
    expected = -law.log_prob(last) + (law.precision_matrix * jitter).sum((1, 2)) / 2
    assert float(loss) == pytest.approx(float(expected.sum()), rel=1e-4)


def test_published_loss_and_gradient_match_plain_autograd():
    spec = importlib.util.spec_from_file_location(
        "baseline", Path(__file__).parents[1] / "benchmarks/baseline.py"
    )
    baseline = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(baseline)
    torch.manual_seed(0)
    paths, h0, h1 = baseline.kubo_paths(30, 8), baseline.network(), baseline.network()
    parameters = [*h0.parameters(), *h1.parameters()]
    expected = baseline.loss(h0, h1, paths)
    gradients = torch.autograd.grad(expected, parameters, materialize_grads=True)

    times = (0.0, *baseline.NODES.tolist(), 1.0)
    data = Ensemble(
        times,
        1.0,
        paths.permute(0, 3, 1, 2).double(),
        torch.empty(0, 30),
        torch.zeros(30, 4).bool(),
    )
    equations = Quadrature().equations(data, shipped("kubo").system.structure)
    model = equations.new_model(MLP(16, initialisation="quadrature"), torch.Generator())
    theta = torch.cat([p.detach().flatten() for p in parameters]).requires_grad_()
    loss = (
        equations.published_loss(model.to("cpu", torch.float32).with_theta(theta), slice(None)) / 30
    )
    torch.testing.assert_close(loss, expected)
    torch.testing.assert_close(
        torch.autograd.grad(loss, theta)[0],
        torch.cat([g.flatten() for g in gradients]),
        atol=1e-3,
        rtol=1e-3,
    )


def test_errors_ignore_constants_and_rotations_of_the_noises():
    true = system("pq", hamiltonian="p^2", noise_hamiltonians=["q", "p*q"])
    same = system(
        "pq", hamiltonian="p^2 + 3", noise_hamiltonians=["0.6*q + 0.8*p*q", "0.8*q - 0.6*p*q + 1"]
    )
    assert max(hamiltonian_errors(true, same, true.box).values()) < 1e-12
    tilted = system("pq", hamiltonian="p^2 + 0.1*q", noise_hamiltonians=["q", "p*q"])
    assert hamiltonian_errors(true, tilted, true.box)["eps_h0"] == pytest.approx(0.1, rel=1e-3)


def test_a_drift_too_fine_for_low_degrees_is_still_found():
    true = system("x", reach=6, drift=["sin(8*x)"], diffusion=[0.7])
    found = fit(true, Quadrature(), horizon=0.03)
    assert field_errors(true, found.model)["drift_error"] < 0.2
    assert [trial.name for trial in found.trials if trial.accepted] == ["widest basis"]


def test_the_criterion_is_the_gaussian_likelihood_of_the_residuals_at_their_best_level():
    true = system("x", drift=["-x"], diffusion=["sqrt(1 + x^2)"])
    data = Ensemble.of(observed(true, Quadrature(), starts=50), timed=False)
    model = fit(true, Quadrature(), starts=50).model
    equations = Quadrature().equations(data, true.structure)
    checked = Checked(equations, model, 7.0, equations.mismatch(model))
    expected = 7.0
    for row, variances in enumerate(checked.regression.variances):
        residuals, deviations = checked.mismatch.residuals[row], variances[:, 0].sqrt()
        level = (residuals / deviations).square().mean().sqrt()
        expected -= torch.distributions.Normal(0, level * deviations).log_prob(residuals).sum()
    assert checked.criterion + 50 * np.log(2 * np.pi * np.e) == pytest.approx(float(expected))


def test_entries_of_a_large_covariance_vary_only_if_the_data_do():
    states = "abcde"
    g = [[0.6 * (j == k) for k in range(5)] for j in range(5)]
    g[1][0] = "0.4*c"  # G[b,a] = 0.24 c and G[b,b] = 0.36 + 0.16 c²
    true = system(states, 1.0, drift=[f"-{x}" for x in states], diffusion=g)
    model = fit(true, Quadrature(), starts=150, paths=60, horizon=0.2).model
    varying = {row for row, f in enumerate(model.noise_functions) if len(f.theta) > 1}
    assert {1, 2} <= varying
    assert len(varying) <= 3  # of 13 constant entries, each tested at 1%
    assert field_errors(true, model)["covariance_error"] < 0.06


def test_the_curvature_of_a_network_for_many_states_is_that_of_its_jacobian():
    true = system("abcde", drift=[0] * 5, diffusion=np.eye(5).tolist())
    ones, generator = torch.ones(5).double(), torch.Generator().manual_seed(0)
    model = build_model(MLP(3), true.structure, true.box, ones, ones, generator)
    points, weights = random_points(true.box, 8).view(5, 4, 2), ones[:2] / 2
    precisions = torch.rand(4, 15, 1, generator=generator).double()
    noise = Regression(points, weights, (torch.zeros(15, 4).double(),), (precisions,), "noise")
    jacobian = torch.autograd.functional.jacobian(
        lambda theta: noise.predict(model.with_theta(theta, "noise")).T, model.theta("noise")
    )
    expected = jacobian.flatten(0, 1).T @ (precisions * jacobian).flatten(0, 1)
    torch.testing.assert_close(noise.linearise(model).curvature, expected)
