"""Damped, driven and gradient systems."""

import numpy as np
import pytest
from helpers import system

from sdeid import SdeidError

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
