"""`learner=transition` on recordings whose answer is known."""

import itertools

import numpy as np
import pandas as pd
import pytest
import scipy.linalg
import scipy.signal
from helpers import recorded, system

import sdeid
from sdeid.data.reading import read
from sdeid.models.printing import constants, equations
from sdeid.optim.subsets import best_subset
from sdeid.statespace.discretisation import Discretisation
from sdeid.statespace.likelihood import Likelihood

LINE = np.linspace(-1.2, 1.2, 7)[:, None]


def terms(sde):
    return {(c.equation, c.term): c for c in constants(sde)}


def walk(true, steps, step, tracks=20, seed=0, u=None):
    start = np.full((tracks, true.structure.dimension), 0.5)
    paths = true.simulate(start, step * np.arange(steps), seed, u, "rk4_levy", step / 4)
    return paths.transpose(1, 0, 2)


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("well_fine", {}),
        ("well_coarse", {}),
        ("well_irregular", {}),
        ("square_root", {}),
        ("lorenz", {}),
        ("hopf_large", {"tracks": 10}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_the_true_terms_are_chosen_and_lie_within_their_errors(name, changes):
    case, table, _ = recorded(name, seed=1, **changes)
    sde = sdeid.fit(table)
    truth = {(side, term): v for side, row in case.terms.items() for term, v in row.items()}
    assert set(terms(sde)) == set(truth)
    for key, found in terms(sde).items():
        assert abs(found.value - truth[key]) < found.high - found.low
    assert not sde.summary["problems"]
    assert not any(sde.summary["measurement_noise"])
    assert not sde.summary["exposure"]


def test_an_ornstein_uhlenbeck_fit_is_the_exact_maximum_likelihood_with_its_exact_errors():
    _, table, _ = recorded("ou", step=0.8)
    x = table.x.to_numpy().reshape(10, -1)
    before, after = x[:, :-1].ravel(), x[:, 1:].ravel()
    decay = before @ after / (before @ before)
    rate = -np.log(decay) / 0.8
    noise = np.mean((after - decay * before) ** 2) * 2 * rate / (1 - decay**2)
    drift, variance = constants(sdeid.fit(table))
    assert [drift.value, variance.value] == pytest.approx([-rate, noise], rel=3e-3)
    error = np.sqrt((1 - decay**2) / len(before)) / decay / 0.8
    assert (drift.high - drift.low) / 2 == pytest.approx(1.96 * error, rel=0.05)


def test_passes_over_samples_end_where_passes_over_all_the_rows_do(monkeypatch):
    _, table, _ = recorded("well_coarse", tracks=200)
    sampled = terms(sdeid.fit(table))
    monkeypatch.setattr("sdeid.learners.transition.objective.MANY_WINDOWS", 10**9)
    whole = terms(sdeid.fit(table))
    assert set(sampled) == set(whole)
    for key, found in whole.items():
        assert 0 < abs(sampled[key].value - found.value) < 0.1 * (found.high - found.low)


def test_units_offsets_and_the_order_of_the_tracks_do_not_matter():
    _, table, _ = recorded("well_coarse", tracks=10)
    plain = sdeid.fit(table)
    other = sdeid.fit(
        table.assign(x=table.x * 1e-8, t=table.t * 1e3 + 5e6, track=9 - table.track)[::-1]
    )
    np.testing.assert_allclose(other.drift(LINE * 1e-8) * 1e11, plain.drift(LINE), atol=1e-5)
    np.testing.assert_allclose(other.covariance(LINE * 1e-8) * 1e19, plain.covariance(LINE), 1e-5)
    shifted = sdeid.fit(table.assign(x=table.x + 1e6))
    np.testing.assert_allclose(shifted.drift(LINE + 1e6), plain.drift(LINE), atol=0.03)


def test_a_drift_with_no_short_formula_is_smooth_until_its_term_is_offered():
    true = system("x", drift=["-x + 1.5 * sin(4 * x)"], diffusion=[1.0])
    data = walk(true, 1500, 0.02)
    smooth, offered = sdeid.fit(data, 0.02), sdeid.fit(data, 0.02, terms=["sin(4*x)", "tanh(x)"])
    assert equations(smooth)["f[x]"] is None
    np.testing.assert_allclose(smooth.drift(LINE), true.drift(LINE), atol=0.4)
    assert {term for side, term in terms(offered) if side == "f[x]"} == {"x", "sin(4*x)"}


def test_a_formulas_shared_constants_are_found_in_any_units_and_convention():
    true = system("x", drift=["2 - x"], diffusion=["0.5 * x"], convention="stratonovich")
    data = 1e-6 * walk(true, 1000, 0.1)
    sde = sdeid.fit(data, 100.0, drift="a - k * x", diffusion="s * x", convention="stratonovich")
    found = {c.term: c for c in constants(sde)}
    for name, value in {"a": 2e-9, "k": 1e-3, "s": 0.5 / 1e3**0.5}.items():
        assert abs(abs(found[name].value) - value) < found[name].high - found[name].low < value / 4


def test_constants_that_the_data_cannot_tell_apart_are_called_undetermined():
    _, table, _ = recorded("ou", tracks=2)
    sde = sdeid.fit(table, drift="-a * b * x", diffusion="s")
    assert {c.term: c.determined for c in constants(sde)} == {"a": False, "b": False, "s": True}
    assert "do not determine a, b" in str(sde)
    assert sde.drift([1.0])[0] == pytest.approx(-1, abs=0.2)


def test_inputs_and_correlated_noise_are_learnt():
    true = system(
        "xy", inputs={"u": 1.0}, domain={"u": [0, 3]}, drift=["-u * x", "x - y"],
        diffusion={"x": [0.5, 0], "y": [0.3, 0.4]},
    )  # fmt: skip
    inputs = np.linspace(0.5, 3, 20)
    x, y = walk(true, 600, 0.1, u=inputs).reshape(-1, 2).T
    table = pd.DataFrame(
        {"track": np.arange(20).repeat(600), "x": x, "y": y, "u": inputs.repeat(600)}
    )
    sde = sdeid.fit(table, 0.1)
    assert sde.drift([1.0, 0.0], {"u": 2.0}) == pytest.approx([-2, 1], abs=0.15)
    np.testing.assert_allclose(sde.covariance([0.0, 0.0]), [[0.25, 0.15], [0.15, 0.25]], atol=0.015)


def test_a_noise_that_spans_decades_stays_positive_and_is_followed():
    true = system("x", drift=["-x"], diffusion=["0.8 * exp(-x^2 * 2) + 0.08"])
    sde = sdeid.fit(walk(true, 1500, 0.01), 0.01)
    points = LINE * 0.6
    np.testing.assert_allclose(sde.covariance(points), true.covariance(points), rtol=0.2)


@pytest.mark.parametrize(("name", "count"), [("kubo", 4), ("pendulum", 4), ("harmonic", 2)])
def test_hamiltonians_come_out_as_their_true_terms(sdeid_command, name, count):
    run = sdeid_command(
        f"system={name}", "model=sparse", "sampler.budget=200", "design.paths=20", "plots=false"
    )
    assert len(run.metrics["constants"]) == count
    assert max(run.metrics["eps_h0"], run.metrics.get("eps_h1", 0)) < 0.005


@pytest.mark.parametrize("seed", range(5))
def test_the_subset_search_finds_what_trying_every_subset_finds(seed):
    rng = np.random.default_rng(seed)
    features = rng.uniform(-1, 2, (200, 1)) ** np.arange(7)
    values = features @ (rng.normal(size=7) * (rng.random(7) < 0.4)) + rng.normal(size=200) / 3
    curvature, pull, prices = 9 * features.T @ features, 9 * features.T @ values, np.full(7, 4.0)

    def worth(chosen):
        k = np.flatnonzero(chosen)
        return pull[k] @ np.linalg.solve(curvature[np.ix_(k, k)], pull[k]) / 2 - prices[k].sum()

    best = max(map(worth, itertools.product([False, True], repeat=7)))
    assert worth(best_subset(curvature, pull, prices, np.zeros(7, bool))) == pytest.approx(best)


def test_the_information_of_a_sample_holds_for_terms_felt_only_in_the_tails(monkeypatch):
    _, table, _ = recorded("ou", tracks=20, points=2000)
    sde = sdeid.fit(table, drift="a*x + b*x**7 + c*x**8 + d*x**9 + e*x**10")
    likelihood = Likelihood.of(read(table).tracks, sde.state_space)

    def information():
        return likelihood.at(sde.state_space, Discretisation()).quadratic.curvature

    whole = information()
    monkeypatch.setattr("sdeid.statespace.likelihood.INFORMATION_WORK", 1)
    sampled = information()
    assert not sampled.equal(whole)
    assert scipy.linalg.eigvalsh(sampled, whole) == pytest.approx(1, abs=0.1)


def test_a_state_far_from_zero_does_not_stand_in_for_another_ones_constant():
    for seed in range(12):
        kicks = np.random.default_rng(seed).normal(size=(2, 3000))
        x, y = scipy.signal.lfilter([1], [1, -0.9], kicks) + np.array([[4.0], [20.0]])
        chosen = terms(sdeid.fit(pd.DataFrame({"x": x, "y": y}), dt=0.1))
        assert not [term for side, term in chosen if side == "f[x]" and "y" in term]


@pytest.mark.parametrize(
    ("keywords", "message"),
    [({"drfit": "x"}, "mean 'drift'"), ({"drift": "k*(m - c)"}, "no state")],
)
def test_a_slip_in_a_keyword_or_a_state_is_named(keywords, message):
    with pytest.raises(sdeid.SdeidError, match=message):
        sdeid.fit(recorded("ou", tracks=1)[1], **keywords)
