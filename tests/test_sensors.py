"""Sensors that round, clip, repeat or state their errors; and the states behind their rows."""

import numpy as np
import pandas as pd
import pytest
import torch
from scipy.signal import lfilter

import sdeid
from sdeid.data import sensors
from sdeid.data.reading import read
from sdeid.errors import SdeidError
from sdeid.learners.transition.stated import stated_observation
from sdeid.statespace.censoring import Shape, pseudo_observation

STEP = 0.1


def relaxing(rows, seed=0):
    """dx = −x dt + dW, exactly."""
    decay, noise = np.exp(-STEP), np.random.default_rng(seed).normal(size=rows)
    return lfilter([np.sqrt((1 - decay**2) / 2)], [1, -decay], noise)


def rate_and_variance(sde):
    return -float(sde.drift([[0.5]])[0, 0] - sde.drift([[-0.5]])[0, 0]), float(
        sde.diffusion([[0.0]])[0, 0, 0] ** 2
    )


def test_rounding_is_taken_out_of_g():
    x = relaxing(6000)
    sde = sdeid.fit(np.round(2 * x) / 2, STEP)
    assert sde.summary["resolution"] == pytest.approx([0.5])
    assert rate_and_variance(sde) == pytest.approx(rate_and_variance(sdeid.fit(x, STEP)), rel=0.06)


def test_a_state_that_is_spread_over_its_grain_leaves_it_at_the_exact_rate():
    # Half the mean length of a step crosses each edge. A normal density would give a third more.
    step, one = 0.1, torch.ones(1, 1, dtype=torch.float64)
    variance = one * (1 / 12 + step**2)
    row, shape = pseudo_observation(one / 2, 1.5 * one, variance, one / 2, Shape.even(one))
    spread = variance + row.variance
    loss = row.loss + (spread.log() + row.innovation.square() / spread) / 2
    assert float((-loss).exp()) == pytest.approx(step / np.sqrt(2 * np.pi), rel=0.01)
    # It then lies against the edge by which it came in.
    assert float(row.innovation * variance / spread) == pytest.approx(
        0.5 + step * np.sqrt(np.pi / 8), abs=1e-3
    )
    assert float(shape.variance()) == pytest.approx(step**2 * (2 / 3 - np.pi / 8), rel=0.1)


@pytest.mark.parametrize("clipped_first", [True, False])
def test_clipping_is_found_on_a_coarse_grid(clipped_first):
    x = relaxing(8000)
    rows = (
        np.round(4 * x.clip(max=0.7)) / 4 if clipped_first else (np.round(4 * x) / 4).clip(max=0.7)
    )
    observation = stated_observation(read(rows, STEP).tracks, None, None, None, None)
    low, high = observation.interval(torch.tensor([[rows.max(), 0.5]]))
    assert (low.tolist(), high.tolist()) == ([[0.625, 0.375]], [[np.inf, 0.625]])


@pytest.mark.filterwarnings("ignore::sdeid.errors.FitWarning")  # it does move in jumps
def test_a_count_is_not_a_rounded_value():
    rng, counts = np.random.default_rng(2), [2]
    for _ in range(5000):
        counts.append(rng.poisson(0.2) + rng.binomial(counts[-1], np.exp(-STEP)))
    assert not sdeid.fit(np.array(counts, float), STEP).parts


def test_a_clipping_sensor_is_named_and_its_pile_is_not_a_drift():
    x = relaxing(12_000)
    sde = sdeid.fit(np.minimum(x, 0.7), STEP)
    assert "no further than 0.7" in str(sde)
    assert rate_and_variance(sde) == pytest.approx(rate_and_variance(sdeid.fit(x, STEP)), rel=0.1)


def test_errors_that_grow_with_the_state_are_not_a_varying_g():
    x = relaxing(6000)
    sde = sdeid.fit(x + 0.15 * np.exp(x / 2) * np.random.default_rng(1).normal(size=6000), STEP)
    assert "varies with the state" in str(sde)
    assert np.square(sde.diffusion([[-1.0], [1.0]])).ravel() == pytest.approx(1, rel=0.1)


def test_relative_errors_do_not_pass_for_a_double_well():
    x = relaxing(10_000)
    seen = x * (1 + 0.3 * np.random.default_rng(1).normal(size=len(x)))
    with pytest.warns(sdeid.FitWarning, match="does not fit"):
        sdeid.fit(seen, STEP, model="sparse", regimes=0, hidden=0)


def test_repeated_measurements_show_their_error():
    x = relaxing(3000).repeat(2) + 0.3 * np.random.default_rng(1).normal(size=6000)
    sde = sdeid.fit(pd.DataFrame({"t": STEP * np.arange(3000).repeat(2), "x": x}))
    assert sde.summary["measurement_noise"] == pytest.approx([0.3], rel=0.05)
    assert rate_and_variance(sde)[1] == pytest.approx(1, rel=0.12)


@pytest.fixture(scope="module")
def with_errors():
    rng, x = np.random.default_rng(1), relaxing(3000)
    error = rng.choice([0.05, 0.3, 1.5], len(x))
    table = pd.DataFrame({"t": STEP * np.arange(len(x)), "x": x + error * rng.normal(size=len(x))})
    return table.assign(x_error=error), x


def test_the_smoother_gives_bands_that_cover_in_the_order_of_the_rows(with_errors):
    table, x = with_errors
    shuffled = table.sample(frac=1, random_state=0)
    smoothed = sdeid.fit(table).smooth(shuffled)
    assert smoothed.index.equals(shuffled.index)
    scores = ((smoothed.x - pd.Series(x)) / smoothed.x_sd).to_numpy()
    assert np.mean(abs(scores) < 1.96) == pytest.approx(0.95, abs=0.02)


def test_the_command_writes_what_python_returns(with_errors, sdeid_command, tmp_path):
    table, file = with_errors[0][:600], tmp_path / "fixes.csv"
    table.to_csv(file, index=False)
    fitted = sdeid_command(f"data={file}", "plots=false").folder
    written = pd.read_csv(sdeid_command("mode=smooth", f"run={fitted}").folder / "smoothed.csv")
    pd.testing.assert_frame_equal(written, sdeid.load(fitted).smooth(file), atol=1e-5)
    with pytest.raises(SdeidError, match="colums"):
        sdeid.load(fitted).smooth(file, colums={})


def test_outliers_do_not_hide_a_grain():
    rng = np.random.default_rng(0)
    walk = rng.normal(0, 0.2, 20_000).cumsum() + (rng.random(20_000) < 0.01) * rng.normal(
        0, 3, 20_000
    )
    tracks = read(np.round(walk / 0.15) * 0.15, dt=1).tracks
    assert sensors.grain(tracks, 0) == pytest.approx(0.15)
