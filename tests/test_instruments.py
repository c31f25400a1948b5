"""Noise, blur, hidden velocities, gaps and angles; and what the verdict says of bad data."""

from pathlib import Path

import numpy as np
import pytest
import scipy.signal
import torch
from helpers import recorded, system

import sdeid
from sdeid.analysis.residuals import ResidualDiagnostics
from sdeid.data.reading import read
from sdeid.models.printing import constants

PUBLIC = Path(__file__).parents[2] / "shared/data"
public = pytest.mark.skipif(not PUBLIC.exists(), reason="needs the public recordings")


def errors(name, **changes):
    case, table, visited = recorded(name, **changes)
    sde = sdeid.fit(table)
    assert not sde.summary["problems"]
    return sde, case.errors(sde.drift, sde.covariance, visited)


def autoregression(kicks, decay=0.9):
    return scipy.signal.lfilter([1], [1, -decay], kicks)


def test_measurement_noise_is_found_and_kept_out_of_g():
    sde, (drift, noise) = errors("well_noisy")
    assert sde.summary["measurement_noise"] == pytest.approx([0.1], rel=0.02)
    assert drift < 0.06
    assert noise < 0.025


def test_blur_is_found_with_its_exposure():
    sde, (drift, noise) = errors("well_blurred", tracks=10)
    assert sde.summary["exposure"] == pytest.approx(0.1, rel=0.05)
    assert drift < 0.08
    assert noise < 0.03


def test_positions_with_inertia_get_a_second_order_model():
    sde, (drift, noise) = errors("duffing_positions", tracks=10)
    assert sde.structure.states == ("x", "v")
    assert {c.term for c in constants(sde)} == {"x", "v", "x**3", "1"}
    assert max(drift, noise) < 0.05
    assert sdeid.fit(recorded("duffing_positions", tracks=1)[1], order=1).structure.states == ("x",)


def test_the_windowed_filter_gives_the_exact_kalman_innovations():
    _, table, _ = recorded("ou", tracks=1, points=3000, noise=0.4)
    sde = sdeid.fit(table)
    rate, variance = (c.value for c in constants(sde))
    decay, noise = np.exp(0.1 * rate), sde.summary["measurement_noise"][0] ** 2
    mean, spread, exact = 0.0, 1.0, []
    for y in table.x:
        mean, spread = decay * mean, decay**2 * spread + variance * (decay**2 - 1) / (2 * rate)
        exact.append((y - mean) / np.sqrt(spread + noise))
        mean, spread = (
            mean + spread / (spread + noise) * (y - mean),
            spread * noise / (spread + noise),
        )
    ours = ResidualDiagnostics.of(sde.state_space, read(table).tracks).innovations.whitened[0]
    np.testing.assert_allclose(ours[20:], exact[20:], atol=2e-3)


def test_rows_with_missing_components_are_used():
    case, table, visited = recorded("hopf_large", tracks=10, points=1500, step=0.1)
    hidden = np.random.default_rng(0).integers(3, size=len(table))
    sde = sdeid.fit(table.assign(x=table.x.mask(hidden == 0), y=table.y.mask(hidden == 1)))
    drift, noise = case.errors(sde.drift, sde.covariance, visited)
    assert drift < 0.03
    assert noise < 0.04


def test_an_angle_gives_the_same_fit_wrapped_or_not():
    true = system("q", drift=["0.8 - sin(q)"], diffusion=[0.8])
    angles = true.simulate(np.zeros((10, 1)), 0.1 * np.arange(1500), step=0.05).transpose(1, 0, 2)
    declared, noticed = sdeid.fit(angles, 0.1, angles="x"), sdeid.fit(angles % (2 * np.pi), 0.1)
    assert [c.term for c in constants(noticed)] == ["1", "sin(x)", "1"]
    np.testing.assert_allclose(declared.theta(), noticed.theta(), rtol=1e-3)
    np.testing.assert_allclose(noticed.theta(), [0.8, -1, 0.64], atol=0.07)
    smooth = sdeid.fit(angles, 0.1, angles="x", model="smooth")
    assert smooth.drift([1.0]) == pytest.approx(smooth.drift([1 + 20 * np.pi]))
    assert smooth.drift([1.0]) == pytest.approx(true.drift([1.0]), abs=0.1)
    for degrees in (np.degrees(angles) % 360, np.degrees(angles)):
        drift = sdeid.fit(degrees, 0.1).drift(np.degrees([[1.0], [40.0]]))
        np.testing.assert_allclose(np.radians(drift), noticed.drift([[1.0], [40.0]]), atol=2e-3)


def test_a_few_wild_values_change_nothing():
    _, table, _ = recorded("well_fine", tracks=6)
    spoilt = table.copy()
    spoilt.loc[[100, 7000, 20000], "x"] = [99.0, -40.0, 1e4]
    np.testing.assert_allclose(sdeid.fit(spoilt).theta(), sdeid.fit(table).theta(), rtol=0.01)


def test_a_random_walk_has_no_drift_and_says_so():
    sde = sdeid.fit(np.random.default_rng(0).normal(size=5000).cumsum(), 0.5)
    assert "cannot tell f[x] from zero" in str(sde)
    assert sde.covariance([0.0])[0, 0] == pytest.approx(2, rel=0.06)


@public
def test_the_optical_trap_has_its_published_rate_and_noise():
    sde = sdeid.fit(PUBLIC / "tweezers_blurred.csv", 0.0025)
    torch.testing.assert_close(
        sde.theta(), sde.theta().new_tensor([-63.3, 8.16e5]), rtol=0.05, atol=0
    )


@public
def test_the_interest_rate_has_its_published_noise():
    plain = {"volatility": False, "regimes": 0, "jumps": False, "outliers": False, "hidden": 0}
    sde = sdeid.fit(PUBLIC / "10yrCMrate.csv", "1/252", diffusion="s*x**b", **plain)
    for found, published in zip(constants(sde), (0.559, 0.338), strict=True):
        assert found.low < published < found.high
    assert "jumps" in sde.summary["problems"]


def relaxing(rows, seed=0):
    """f = −0.7 (x − 3) and G = 0.25, at a step of 0.2."""
    decay = np.exp(-0.14)
    kicks = np.random.default_rng(seed).normal(size=rows) * np.sqrt(0.25 / 1.4 * (1 - decay**2))
    return 3 + autoregression(kicks, decay)


def test_noise_larger_than_the_signal_is_still_noise():
    sde = sdeid.fit(relaxing(4000) + 0.6 * np.random.default_rng(9).normal(size=4000), 0.2)
    assert sde.summary["order"] == 1
    assert sde.summary["measurement_noise"] == pytest.approx([0.6], rel=0.06)
    assert sde.covariance([3.0])[0, 0] == pytest.approx(0.25, rel=0.35)


def test_noise_on_one_state_of_two_is_not_taken_for_blur():
    _, table, _ = recorded("duffing_positions", tracks=4, points=1500, hidden=())
    sde = sdeid.fit(table.assign(v=table.v + 0.15 * np.random.default_rng(0).normal(size=6000)))
    assert not sde.summary["exposure"]
    assert sde.summary["measurement_noise"] == pytest.approx([0, 0.15], abs=0.006)


def test_a_short_track_off_centre_mostly_keeps_its_restoring_drift():
    fits = [sdeid.fit(relaxing(200, seed), 0.2) for seed in range(8)]
    assert sum(sde.drift([3.5])[0] < -0.1 for sde in fits) >= 6
    assert not any(sde.summary["problems"] for sde in fits)


def test_a_set_point_that_moves_is_a_changing_process():
    summary = sdeid.fit(
        relaxing(6000) + 1.2 * (np.arange(6000) > 3000), 0.2, regimes=0, hidden=0
    ).summary
    assert "changing" in summary["problems"]


def test_geometric_brownian_motion_is_weighed_alike_over_decades():
    logs = (0.17 * 0.01 + 0.04 * np.random.default_rng(1).normal(size=6000)).cumsum()
    sde = sdeid.fit(np.exp(logs), 0.01, drift="m*x", diffusion="s*x")
    rate, size = sde.theta().tolist()
    assert np.ptp(logs) > 6
    assert rate == pytest.approx(np.log(np.exp(np.diff(logs)).mean()) / 0.01, abs=0.01)
    assert size == pytest.approx(np.diff(logs).std() / 0.1, rel=0.01)
    assert not sde.summary["problems"]


def test_white_noise_is_called_independent():
    assert (
        "independent" in sdeid.fit(np.random.default_rng(0).normal(size=2000), 1).summary["verdict"]
    )


def test_a_formula_that_is_slightly_wrong_is_not_taken_for_blur():
    _, table, _ = recorded("hopf_large", tracks=30)
    sde = sdeid.fit(
        table, drift=["a*x*(1 - x**2 - y**2) - 1.55*y", "a*y*(1 - x**2 - y**2) + 1.55*x"]
    )
    assert sde.summary["exposure"] == 0
    assert "form" in sde.summary["problems"]


def test_a_run_of_one_wild_value_is_dropped_like_a_single_one():
    _, table, _ = recorded("ou", tracks=2)
    rows = [0, 1, 500, 501, 502, 900, 2000, 2001]
    coded = table.assign(x=table.x.where(~table.index.isin(rows), -999))
    assert str(sdeid.fit(coded)) == str(sdeid.fit(table.drop(rows)))


def test_noise_and_blur_are_both_found_where_g_varies():
    true = system("x", drift=["-x"], diffusion=["sqrt(0.1 + 0.8*x**2)"])
    fine = true.simulate(np.zeros((40, 1)), 0.01 * np.arange(7501), method="euler", step=0.01)
    frames = ((fine[1:] + fine[:-1]) / 2).reshape(-1, 5, 40).mean(1)
    frames += np.random.default_rng(0).normal(0, 0.05, frames.shape)
    summary = sdeid.fit(list(frames.T), dt=0.05).summary
    assert 0.02 < summary["exposure"] <= 0.05
    assert summary["measurement_noise"] == pytest.approx([0.05], rel=0.15)
