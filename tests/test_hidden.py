"""States that were not recorded, against linear theory and against known systems."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import scipy.linalg
import scipy.signal
import scipy.stats
import torch

import sdeid
from sdeid.data.reading import read
from sdeid.statespace.discretisation import Discretisation
from sdeid.statespace.likelihood import Likelihood
from sdeid.statespace.linearisation import FORGOTTEN, Linearisation
from sdeid.statespace.smoother import smooth

STEP, FAST, SLOW = 0.1, 4.0, 0.4


def simulated(drift, noise, rows, tracks, recorded, seed=0):
    """By Heun's method. The last state is returned beside the table of the first ones."""
    rng, h, path = np.random.default_rng(seed), STEP / 4, []
    x = np.zeros((len(noise), tracks))
    for _ in range(4 * (rows + 100)):
        kick = np.reshape(noise, (-1, 1)) * rng.normal(size=x.shape) * h**0.5
        f = np.array(drift(*x))
        path.append(x := x + h / 2 * (f + np.array(drift(*(x + h * f + kick)))) + kick)
    states = np.array(path[400::4]).transpose(1, 2, 0).reshape(len(noise), -1)
    clock = {"track": np.arange(tracks).repeat(rows), "t": np.tile(STEP * np.arange(rows), tracks)}
    return pd.DataFrame(clock | dict(zip(recorded, states, strict=False))), states[-1]


@pytest.fixture(scope="module")
def two_rates():
    """The sum of two linear processes, each with a variance of 1, and its fit."""
    rng, kept = np.random.default_rng(0), np.exp(-STEP * np.array([FAST, SLOW]))
    x = sum(
        scipy.signal.lfilter([np.sqrt(1 - k * k)], [1, -k], rng.normal(size=9000)) for k in kept
    )
    return x[200:], sdeid.fit(x[200:], STEP)


@pytest.fixture(scope="module")
def excitable():
    def drift(v, w):
        return 3 * (v - v**3 / 3 - w), 0.5 * v + 0.2 - 0.3 * w

    return simulated(drift, (0.4, 0.4), 400, 12, "v")


def test_both_rates_are_found_within_their_intervals(two_rates):
    _, sde = two_rates
    assert sde.structure.states == ("x", "h")
    assert sde.recorded.states == ("x",)
    assert not sde.summary["problems"]
    for mode, rate in zip(sde.summary["relaxation_rates"], (FAST, SLOW), strict=True):
        assert mode["low"] < rate < mode["high"] < 1.6 * rate
    assert "The relaxation rates" in str(sde)


def test_the_likelihood_and_the_smoother_are_the_exact_gaussian_ones(two_rates):
    x, model = two_rates[0][:300], two_rates[1].state_space
    origin, unit = model.sde.drift([[0.0, 0.0]])[0], model.sde.drift(np.eye(2))
    a, g = (unit - origin).T, model.sde.covariance([[0.0, 0.0]])[0]
    mean, stationary = -np.linalg.solve(a, origin), scipy.linalg.solve_continuous_lyapunov(a, -g)
    lagged = np.array([scipy.linalg.expm(a * STEP * k) @ stationary for k in range(len(x))])
    own = scipy.linalg.toeplitz(lagged[:, 0, 0])
    cross = scipy.linalg.toeplitz(lagged[:, 1, 0], lagged[:, 0, 1])
    exact = scipy.stats.multivariate_normal(cov=own).logpdf(x - mean[0])
    exact -= scipy.stats.norm(mean[0], np.sqrt(own[0, 0])).logpdf(x[0])

    likelihood, fine = Likelihood.of(read(x, dt=STEP).tracks, model), Discretisation(step=STEP / 2)
    loss = likelihood.at(model, fine).loss + (len(x) - 1) / 2 * np.log(2 * np.pi)
    assert -loss == pytest.approx(exact, abs=0.5)
    means, variances = smooth(likelihood, model, fine)
    gain = cross @ np.linalg.inv(own)
    spread = stationary[1, 1] - (gain * cross).sum(1)
    misses = means[1].numpy() - mean[1] - gain @ (x - mean[0])
    assert np.mean(misses**2 / spread) < 0.01
    np.testing.assert_allclose(variances[1, 20:], spread[20:], rtol=0.02)


def test_the_score_of_a_linear_model_is_the_likelihoods_gradient(two_rates):
    x, model = two_rates[0][:1500], two_rates[1].state_space
    likelihood = Likelihood.of(read(x, dt=STEP).tracks, model)
    theta, flow = model.theta() * 1.2, Discretisation(step=STEP / 3, rotation=1.0)
    point = likelihood.at(model.with_theta(theta), flow)
    errors = point.informations.sum(0).diagonal().rsqrt()
    losses = [likelihood.at(model.with_theta(theta + h), flow).loss for h in 1e-4 * errors.diag()]
    slopes = (np.array(losses) - point.loss) / 1e-4
    assert abs(slopes).max() > 1
    np.testing.assert_allclose(point.gradients.sum(0) * errors, slopes, atol=0.3)  # standard errors


def test_the_filter_forgets_at_the_rate_of_the_spectrums_zero():
    a, g = torch.tensor([[[-5, 1], [0, -0.1]], [[10, 0], [0, 5]]], dtype=torch.float64)
    linear, rate = Linearisation(0 * a[0], a, g), np.sqrt(0.1**2 + 5 / 10)
    start = linear.stationary(1e9)
    np.testing.assert_allclose(start, scipy.linalg.solve_continuous_lyapunov(a, -g))
    rows = [linear.memory(start, 0 * a[0, :1], step) for step in (0.05, 0.1)]
    assert rows[0] == pytest.approx(2 * rows[1], rel=0.2)
    assert 0.3 < rows[0] * 0.05 * 2 * rate / -np.log(FORGOTTEN) < 1


def test_an_excitable_cell_gets_its_recovery_variable(excitable, tmp_path):
    table, w = excitable
    sde = sdeid.fit(table)
    assert not sde.summary["problems"]
    found = {(c["equation"], c["term"]): c for c in sde.summary["constants"]}
    terms = {"f[v]": {"v": 3, "v**3": -1}, "f[h]": {"1": -0.6, "v": -1.5, "h": -0.3}}  # h = −3 w
    terms |= {"G[v,v]": {"1": 0.16}, "G[h,h]": {"1": 1.44}}
    assert set(found) == {(equation, term) for equation in terms for term in terms[equation]}
    for (equation, term), c in found.items():
        assert abs(c["value"] - terms[equation][term]) < c["high"] - c["low"]
    assert np.corrcoef(sde.smooth(table).h, w)[0, 1] ** 2 > 0.9
    sdeid.save(sde, tmp_path / "model")
    again = sdeid.load(tmp_path / "model")
    assert again.summary == sde.summary
    np.testing.assert_array_equal(again.drift([[1.0, 1.0]]), sde.drift([[1.0, 1.0]]))


def test_a_formula_gives_a_hidden_state_its_own_name_and_units(excitable):
    table, w = excitable
    drift = {"v": "a*(v - v**3/3 - w)", "w": "b*v + c - k*w"}
    sde = sdeid.fit(table, hidden=1, drift=drift)
    found = {c["term"]: c for c in sde.summary["constants"]}
    for name, value in {"a": 3, "b": 0.5, "c": 0.2, "k": 0.3}.items():
        assert abs(found[name]["value"] - value) < found[name]["high"] - found[name]["low"]
    states = sde.smooth(table)
    assert (abs(states.w - w) < 1.96 * states.w_sd).mean() == pytest.approx(0.95, abs=0.04)


def test_one_state_may_have_inertia_and_another_none():
    table, _ = simulated(lambda x, y, v: (v, x - y, -x - v / 2), (0, 0.5, 0.6), 300, 10, "xy")
    sde = sdeid.fit(table)
    assert sde.structure.states == ("x", "y", "v_x")
    assert sde.recorded == replace(sde.structure, states=("x", "y"), known={})
    np.testing.assert_allclose(sde.drift([[1.0, 0.0, 1.0]])[0], [1, 1, -1.5], rtol=0.2)
    assert not any("cannot tell inertia" in remark for remark in sde.remarks)


def test_coloured_noise_is_named_beside_inertia_and_a_key_chooses_it():
    table, _ = simulated(lambda x, h: (x - x**3 + h, -2 * h), (0, 1.6), 300, 8, "x")
    remark = next(line for line in sdeid.fit(table).remarks if "coloured noise" in line)
    time = float(remark.partition("correlation time of ")[2].split()[0].rstrip("."))
    assert time == pytest.approx(0.5, rel=0.2)
    sde = sdeid.fit(table, hidden=1)
    np.testing.assert_allclose(sde.drift([[1.0, 1.0]])[0], [1, -2], rtol=0.15)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"hidden": -1}, "hidden is -1"),
        ({"hidden": 1, "model": "smooth"}, "hidden=1 is for"),
        ({"order": [2, 1]}, "one for each of x"),
    ],
)
def test_keys_that_cannot_hold_are_refused(keys, message):
    with pytest.raises(sdeid.SdeidError, match=message):
        sdeid.fit(np.random.default_rng(0).normal(size=300).cumsum(), STEP, **keys)
