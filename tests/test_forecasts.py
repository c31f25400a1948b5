"""Forecasts, against the closed forms of linear processes."""

import re
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from scipy import signal
from test_mixtures import SWITCHING, recording, relaxing

import sdeid
from sdeid.errors import SdeidError


def autoregression(rows, seed=0):
    """dx = −x dt + √2 dW, at a step of 0.1."""
    keep = np.exp(-0.1)
    shocks = np.random.default_rng(seed).normal(0, (1 - keep**2) ** 0.5, rows)
    return signal.lfilter([1], [1, -keep], shocks)


@pytest.fixture(scope="module")
def linear():
    return sdeid.fit(autoregression(20_000), 0.1)


def test_the_mean_and_the_variance_are_those_of_the_process(linear):
    leads = np.array([0.1, 1, 4])
    draws = linear.forecast(np.array([0.0, 0.5, 2.0]), 0.2 + leads, paths=20_000)[..., 0]
    rate, size = -linear.drift([1.0])[0], linear.covariance([0.0])[0, 0]
    assert draws.mean(1) == pytest.approx(2 * np.exp(-rate * leads), abs=0.03)
    assert draws.var(1) == pytest.approx(size / 2 / rate * -np.expm1(-2 * rate * leads), rel=0.05)


def test_a_noisy_past_is_filtered_as_kalman_would():
    seen = autoregression(8000) + np.random.default_rng(1).normal(0, 0.6, 8000)
    sde = sdeid.fit(seen, 0.1, drift="-k*x", diffusion="s")
    (rate, size), noise = sde.theta().tolist(), sde.summary["measurement_noise"][0] ** 2
    keep, mean, variance = np.exp(-0.1 * rate), 0.0, 1.0
    for value in seen[:200]:
        gain = variance / (variance + noise)
        mean = keep * (mean + gain * (value - mean))
        variance = keep**2 * (1 - gain) * variance + size**2 / 2 / rate * (1 - keep**2)
    draws = sde.forecast(seen[:200], [20.0], paths=20_000)
    assert draws.mean() == pytest.approx(mean, abs=0.02)
    assert draws.var() == pytest.approx(variance + noise, rel=0.04)


def test_an_uncertain_drift_widens_the_bands_as_the_square_of_the_lead():
    walk = np.random.default_rng(0).normal(0.5, 1, 100).cumsum()
    sde = sdeid.fit(walk, 1.0, drift="m + 0*x", diffusion="s")
    draws = sde.forecast(walk, [199], paths=10_000)
    size, error = sde.covariance([0.0])[0, 0], sde.uncertainty([0.0])[0, 0]
    assert draws.var() == pytest.approx(100 * size + (100 * error) ** 2, rel=0.06)


def test_a_dropped_weak_drift_still_counts():
    walk = np.random.default_rng(3).normal(size=400)
    walk = (walk - walk.mean() + 0.11).cumsum()
    sde = sdeid.fit(walk, 1.0)
    assert sde.drift([0.0]) == 0
    assert 0.02 < (sde.forecast(walk, [419], paths=10_000).mean() - walk[-1]) / 20 < 0.11


def test_the_present_regime_sets_the_first_spread():
    sde, normal = sdeid.fit(recording(relaxing(**SWITCHING))), np.random.default_rng(0).normal
    calm, wild = (np.append(normal(0, size, 30), 0) for size in (0.1, 0.4))
    spreads = [sde.forecast(past, [3.1], paths=4000).std() for past in (calm, wild)]
    assert spreads == pytest.approx([0.5 * 0.1**0.5, 1.5 * 0.1**0.5], rel=0.15)


def test_a_polynomial_does_not_explode_beyond_its_data():
    sde = sdeid.fit(autoregression(2000), 0.1, model="sparse")
    terms = replace(sde.drift_functions[0], library=("x**3",), theta=sde.theta()[:1] * 0 + 1)
    outward = replace(sde, model=sde.model.with_functions([terms], "drift"))
    assert np.isfinite(outward.forecast(np.array([2.9, 3.0]), [1.0], paths=50)).all()


def test_a_seed_repeats_and_a_saved_model_agrees(linear, tmp_path):
    sdeid.save(linear, tmp_path / "model")
    past = autoregression(20)
    draws = [sde.forecast(past, [2, 3], 10) for sde in (linear, sdeid.load(tmp_path / "model"))]
    assert draws[0].shape == (2, 10, 1)
    np.testing.assert_array_equal(*draws)


@pytest.mark.parametrize(
    ("times", "message"), [([1.0], "past ends"), ([4, 3], "increasing"), ([1e9], "nearer")]
)
def test_times_that_cannot_be_forecast_are_refused(linear, times, message):
    with pytest.raises(SdeidError, match=message):
        linear.forecast(autoregression(20), times)


def test_the_command_writes_bands_for_each_track(sdeid_command, tmp_path):
    recording(relaxing(), tracks=3).to_csv(tmp_path / "tracks.csv", index=False)
    run = sdeid_command("mode=forecast", f"data={tmp_path}/tracks.csv", "horizon=1", "plots=false")
    bands = pd.read_csv(run.folder / "forecast.csv")
    assert bands.groupby("track").t.max().tolist() == pytest.approx([30.9] * 3)
    widths = (bands.x_95 - bands.x_05)[bands.t > 30.85]
    assert widths.mean() == pytest.approx(3.29 * (0.125 * -np.expm1(-2)) ** 0.5, rel=0.15)


def test_a_past_in_another_unit_of_time_is_converted():
    dates = pd.date_range("2024-01-01", periods=3000, freq="h")
    table = pd.DataFrame({"date": dates, "x": autoregression(3000)})
    sde, daily = sdeid.fit(table), table[::24]
    ahead = [daily.date.iloc[-1] + pd.Timedelta("5h")]
    hourly = table[: daily.index[-1] + 1]
    np.testing.assert_allclose(sde.forecast(daily, ahead, 20), sde.forecast(hourly, ahead, 20))


def test_latex_keeps_the_digits_that_a_far_origin_needs():
    sde = sdeid.fit(1550.125 + 0.01 * autoregression(3000), 0.1)
    slope, level = (
        re.search(r"- ([\d.]+) x", sde.latex()),
        re.search(r"= ([\d.]+) -|\+ ([\d.]+)", sde.latex()),
    )
    assert float(level[1] or level[2]) / float(slope[1]) == pytest.approx(1550.125, abs=0.003)
