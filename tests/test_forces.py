"""Damped, driven and gradient systems."""

import numpy as np
import pytest
from helpers import fit, system

import sdeid
from sdeid import SdeidError
from sdeid.analysis.errors import field_errors, structure_errors
from sdeid.learners.quadrature import Quadrature
from sdeid.learners.transition.learner import Transition
from sdeid.models import printing
from sdeid.models.sparse import Sparse
from sdeid.result.storage import save_model
from sdeid.sde.definition import Definition
from sdeid.sde.system import System

DUFFING = {
    "hamiltonian": "p^2/2 - q^2/2 + q^4/4",
    "noise_hamiltonians": ["0.35*q"],
    "forces": {"p": "-0.3*p + 0.4*cos(1.2*t)"},
}
POINTS = np.random.default_rng(0).uniform(-1.5, 1.5, (50, 2))


def test_forces_add_to_the_drift_of_the_momenta():
    p, q = POINTS.T
    expected = np.stack([q - q**3 - 0.3 * p + 0.4 * np.cos(2.4), p], axis=1)
    assert system("pq", **DUFFING).drift(POINTS, t=2.0) == pytest.approx(expected)


@pytest.mark.parametrize("noise", [{"diffusion": {"x": [1]}}, {"covariance": {"x": [1]}}, {}])
def test_a_potential_stands_for_its_negative_gradient(noise):
    x, y = POINTS.T
    expected = -np.stack([x**3 + y, x], axis=1)
    assert system("xy", potential="x^4/4 + x*y", **noise).drift(POINTS) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        (DUFFING | {"forces": {"q": "-q"}}, "Unknown momentum in system.forces 'q'"),
        ({"drift": ["q", "p"], "forces": {"p": "-p"}}, "write them into system.drift"),
        ({"drift": ["q", "p"], "potential": "q^2"}, "Leave out system.drift"),
        ({"hamiltonian": "p^2", "potential": "q^2"}, "one pair, not both"),
    ],
)
def test_keys_that_conflict_are_refused(keys, message):
    with pytest.raises(SdeidError, match=message):
        system("pq", **keys)


def reloaded(model, folder):
    save_model(model, folder)
    return sdeid.load(folder)


def test_a_driven_oscillator_splits_into_its_hamiltonian_and_its_forces(tmp_path):
    # The range of times ends in mid-period, where a plain mean of the forcing is not zero.
    true = system("pq", domain={"t": [0, 17]}, **DUFFING)
    model = reloaded(fit(true, Quadrature(), starts=600, paths=40, horizon=0.4).model, tmp_path)
    errors = structure_errors(true, model, true.box) | field_errors(true, model)
    assert errors["eps_h0"] < 0.008
    assert errors["drift_error"] < 0.015
    assert model.forces(POINTS, t=3.0) == pytest.approx(true.forces(POINTS, t=3.0), abs=0.08)
    assert model.forces(POINTS, t=40.0) == pytest.approx(true.forces(POINTS, t=40.0), abs=0.08)
    assert model.hamiltonians(POINTS, t=3.0) == pytest.approx(model.hamiltonians(POINTS, t=9.0))


def test_a_force_that_a_hamiltonian_could_give_goes_to_the_hamiltonian():
    true = system("pq", hamiltonian="p^2/2", forces={"p": "-q - 0.5*p"})
    model = fit(true, Quadrature(), starts=200, horizon=0.2).model
    assert model.forces(POINTS)[:, 0] == pytest.approx(-0.5 * POINTS[:, 0], abs=2e-3)
    assert np.ptp(model.hamiltonians(POINTS)[:, 0] - (POINTS**2).sum(1) / 2) < 2e-3


@pytest.mark.parametrize("learner", [Quadrature(), Transition()])
def test_a_gradient_system_gives_its_potential(learner, tmp_path):
    true = system("xy", potential="x^4/4 + y^2 + x*y/2", diffusion=[[0.4, 0], [0, 0.4]])
    family = Sparse() if isinstance(learner, Transition) else None
    model = reloaded(fit(true, learner, family, starts=300, paths=12, horizon=0.2).model, tmp_path)
    assert structure_errors(true, model, true.box)["potential_error"] < 0.03
    shift = np.array([1e-5, 0])
    slope = (model.potential_energy(POINTS + shift) - model.potential_energy(POINTS - shift)) / 2e-5
    assert model.drift(POINTS)[:, 0] == pytest.approx(-slope, abs=1e-6)


def test_formulas_for_a_hamiltonian_and_its_forces_are_fitted_and_exported():
    true = system("pq", hamiltonian="p^2/2 + q^2", noise_hamiltonians=["q/2"], forces=["-0.6*p"])
    paths = true.simulate(POINTS[:20], np.arange(200) * 0.05).transpose(1, 0, 2)
    table = {"p": paths[..., 0], "q": paths[..., 1], "t": np.arange(200) * 0.05}
    keys = {"hamiltonian": "p^2/2 + k*q^2", "noise_hamiltonians": ["s*q"], "forces": {"p": "-c*p"}}
    result = sdeid.fit(table, measurement_noise=0, exposure=0, period=False, trend=False, **keys)
    values = {constant["term"]: constant["value"] for constant in result.summary["constants"]}
    assert (values["k"], values["c"]) == pytest.approx((1, 0.6), abs=0.15)
    exported = System(Definition(**printing.definition(result.model)))
    assert exported.drift(POINTS) == pytest.approx(result.drift(POINTS))


@pytest.mark.parametrize(("friction", "places"), [("sign(v - 0.4)", [0.4]), ("v^3/4", [])])
def test_a_step_in_the_drift_is_found_only_where_there_is_one(friction, places, tmp_path):
    true = system("xv", drift=["v", f"-x - {friction}/2"], diffusion={"v": [0.3]})
    model = reloaded(fit(true, Quadrature(), starts=900, paths=60, horizon=0.3).model, tmp_path)
    steps = [step for f in model.drift_functions for step in getattr(f, "steps", ())]
    assert [place for _, place in steps] == pytest.approx(places, abs=0.03)
    assert field_errors(true, model)["drift_error"] < 0.02
