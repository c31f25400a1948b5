"""Ranking fits of the same data."""

import numpy as np
import pandas as pd
import pytest
from scipy import signal

import sdeid

STEP, ROWS = 0.1, 6000
PLAIN = {"regimes": 0, "volatility": False, "period": False, "trend": False}

pytestmark = pytest.mark.filterwarnings("ignore::sdeid.FitWarning")


def relaxing(seed, rate=1.0):
    kept = np.exp(-rate * STEP)
    kicks = np.random.default_rng(seed).standard_normal(ROWS) * np.sqrt((1 - kept**2) / (2 * rate))
    return signal.lfilter([1], [1, -kept], kicks)


@pytest.fixture(scope="module")
def fits():
    x = relaxing(0)
    return x, {f: sdeid.fit(x, STEP, drift=f, diffusion="s", **PLAIN) for f in ("0*x", "-k*x")}


def test_the_differences_and_their_errors_are_those_of_an_autoregression(fits):
    x, results = fits
    table = sdeid.compare(walk=results["0*x"], trap=results["-k*x"])
    assert list(table.index) == ["trap", "walk"]
    assert list(table.held_out_rank) == [1, 2]

    misses = x[1:] - x[:-1] * (x[1:] @ x[:-1]) / (x[:-1] @ x[:-1]), np.diff(x)
    trap, walk = ((np.log(np.mean(v**2)) + v**2 / np.mean(v**2)) / 2 for v in misses)
    behind, rows = table.loc["walk"], walk - trap
    assert behind.criterion_difference == pytest.approx(rows.sum() - np.log(ROWS) / 2, abs=1)
    held = np.arange(1, ROWS) // 50 % 5 == 4
    assert behind.held_out_difference == pytest.approx(rows[held].mean(), abs=0.002)
    # The sum is about ½ n log(2 / (1 + a)), and the slope a has the variance (1 − a²) / n.
    kept = np.exp(-STEP)
    assert behind.criterion_error == pytest.approx(
        np.sqrt(ROWS * (1 - kept) / (1 + kept)) / 2, rel=0.3
    )
    assert behind.held_out_error == pytest.approx(behind.criterion_error / ROWS * 5**0.5, rel=0.5)


@pytest.mark.parametrize("drift", ["-a*k*x", "k*tanh((m - x)/w)", "-k*x*(1 + c*x**2)**p"])
def test_a_constant_that_the_data_leave_open_costs_no_held_out_score(fits, drift):
    x, results = fits
    loose = sdeid.fit(x, STEP, drift=drift, diffusion="s", **PLAIN)
    expected = results["-k*x"].summary["held_out_score"]
    assert loose.summary["held_out_score"] == pytest.approx(expected, abs=0.003)
    assert loose.drift([[0.7]]) == pytest.approx(results["-k*x"].drift([[0.7]]), rel=0.15)


def test_the_rows_of_a_model_with_individuals_add_up_to_its_marginal_likelihood():
    rng = np.random.default_rng(1)
    moves = np.exp(0.4 * rng.standard_normal((300, 1))) * rng.standard_normal((300, 20))
    moves[:, 0] = 0
    tracks, keys = list(moves.cumsum(1)), {"drift": "0*x", "diffusion": "s", **PLAIN}
    pooled = sdeid.fit(tracks, 1.0, vary=False, jumps=False, outliers=False, **keys)
    varying = sdeid.fit(tracks, 1.0, vary="s", **keys)
    logs = np.linspace(-2.5, 2.5, 501)
    spread, squares = varying.summary["spread"]["s"]["value"], (moves[:, 1:, None] ** 2).sum(1)
    scales = varying.summary["constants"][0]["value"] * np.exp(logs)
    prior = np.exp(-((logs / spread) ** 2) / 2)
    exact = -np.log(np.exp(-squares / scales**2 / 2) / scales**19 @ prior / prior.sum()).sum()
    assert float(varying.assessment.rows.losses.nansum()) == pytest.approx(exact, abs=3)
    behind = sdeid.compare(pooled, varying).loc["0"]
    assert behind.held_out_difference > 2 * behind.held_out_error


def test_fits_of_different_data_are_refused(fits):
    x, results = fits
    other = sdeid.fit(np.where(np.arange(ROWS) == 77, x + 0.01, x), STEP)
    with pytest.raises(sdeid.SdeidError, match="same values"):
        sdeid.compare(results["-k*x"], other)
    with pytest.raises(sdeid.SdeidError, match="at least two"):
        sdeid.compare(other)
    with pytest.raises(sdeid.SdeidError, match="not a fit"):
        sdeid.compare(other, 3)


def test_the_command_ranks_saved_runs(fits, sdeid_command, tmp_path):
    for name, result in zip(("walk", "trap"), fits[1].values(), strict=True):
        (tmp_path / name).mkdir()
        sdeid.save(result, tmp_path / name / "model.safetensors")
    expected = sdeid.compare(**dict(zip(("walk", "trap"), fits[1].values(), strict=True)))
    for runs in ("[walk,trap]", "walk,trap"):
        run = sdeid_command("mode=compare", f"run={runs}")
        table = pd.read_csv(run.folder / "comparison.csv", index_col="model")
        assert table.criterion_error.to_dict() == pytest.approx(expected.criterion_error.to_dict())
        assert run.metrics["comparison"][0]["model"] == "trap"
    assert "no saved model" in sdeid_command("mode=compare", "run=[walk,none]").code
    assert "needs saved fits" in sdeid_command("mode=compare").code
