"""What the figures draw, against the equations that they are drawn from."""

import numpy as np
import pandas as pd
import pytest
import torch

import sdeid
from sdeid.analysis.replay import replay
from sdeid.figures import style
from sdeid.figures.forecast import forecast_figure
from sdeid.figures.landscape import landscape_figure
from sdeid.figures.rates import rates_figure
from sdeid.figures.recording import recording_figure
from sdeid.figures.scene import Evidence, Scene
from sdeid.result.shown import TrueSystem
from sdeid.sde.definition import Definition

PLAIN = {"regimes": 0, "hidden": 0, "jumps": False, "outliers": False, "volatility": False}
PLAIN |= {"order": 1, "period": False, "trend": False}


def true_system(states, **keys):
    domain = {name: [-2, 2] for name in states}
    return TrueSystem(Definition(states=list(states), domain=domain, **keys))


def scene_of(data, *arguments, **keys):
    sde = sdeid.fit(data, *arguments, **PLAIN | keys)
    return Scene(sde, Evidence(sde.measurements, sde.forecaster))


def line(panel, label):
    return next(own for own in panel.lines if own.get_label() == label).get_xydata().T


def band(panel):
    return next(c for c in panel.collections if c.get_label() == "95% band").get_paths()[0].vertices


def relaxing(rows, centre=0.0, seed=0):
    """f = centre − x and G = 1, at steps of 0.1."""
    centres, x, keep = np.broadcast_to(centre, rows), np.zeros(rows), np.exp(-0.1)
    kicks = np.random.default_rng(seed).normal(0, np.sqrt((1 - keep**2) / 2), rows)
    for k in range(1, rows):
        x[k] = centres[k] + keep * (x[k - 1] - centres[k]) + kicks[k]
    return x


def test_the_potential_is_minus_the_log_density():
    (panel,) = true_system("x", drift=["x - x^3"], diffusion=[1]).plot()["landscape"].axes
    x, potential = line(panel, "model")
    assert potential == pytest.approx((x**2 - 1) ** 2 / 2, abs=0.01)
    assert line(panel, "stable state")[0] == pytest.approx([-1, 1])


def test_a_well_that_paths_can_leave_still_has_its_potential():
    sde = true_system("x", drift=["1 - x^2"], diffusion=[1])
    x, potential = line(landscape_figure(Scene(sde)).axes[0], "model")
    assert potential == pytest.approx(2 * (x**3 / 3 - x) + 4 / 3, abs=0.02)


def test_the_drift_field_has_its_nullclines_and_equilibria():
    sde = true_system("xy", drift=["x - x^3", "x/2 - y"], diffusion=[[0], [0]])
    (panel,) = landscape_figure(Scene(sde)).axes
    arrows, first, second = panel.collections
    x, y = second.get_paths()[0].vertices.T
    assert y == pytest.approx(x / 2, abs=1e-9)
    assert set(first.get_paths()[0].vertices[:, 0].round(2)) == {-1, 0, 1}
    assert line(panel, "stable state") == pytest.approx(np.array([[-1, 1], [-0.5, 0.5]]))
    assert line(panel, "saddle") == pytest.approx(0, abs=1e-9)
    f = sde.drift(arrows.get_offsets())
    assert arrows.U * f[:, 1] == pytest.approx(arrows.V * f[:, 0])
    assert (arrows.U * f[:, 0] >= 0).all()


def test_a_random_walk_has_a_band_for_its_dropped_drift_and_no_landscape():
    walk = np.random.default_rng(0).normal(size=2000).cumsum()
    figures = sdeid.fit(walk, 1, **PLAIN).plot()
    assert list(figures) == ["recording", "forecast", "rates", "residuals"]
    drift = figures["rates"].axes[0]
    assert not line(drift, "model")[1].any()
    x, ends = band(drift).T
    middle = ends[x == x[np.abs(x - walk.mean()).argmin()]]
    assert np.ptp(middle) / 2 == pytest.approx(1.96 / np.sqrt(2000), rel=0.15)
    assert drift.get_xlim()[0] < walk.min() < walk.max() < drift.get_xlim()[1]


def test_each_regime_has_its_curve_and_its_stretch_of_the_recording():
    scene = scene_of(relaxing(2000, 6.0 * (np.arange(2000) >= 800)), 0.1, regimes="auto")
    drift, (potential,) = rates_figure(scene).axes[0], landscape_figure(scene).axes
    recorded, simulated = recording_figure(scene).axes
    for k, (centre, span) in enumerate([(0, (0, 80)), (6, (80, 200))]):
        x, f = line(drift, f"regime {k}")
        assert x[np.abs(f).argmin()] == pytest.approx(centre, abs=0.3)
        x, height = line(potential, f"regime {k}")
        assert x[np.nanargmin(height)] == pytest.approx(centre, abs=0.3)
        for panel in recorded, simulated:
            t, x = line(panel, f"regime {k}")
            assert t[np.isfinite(x)][[0, -1]] == pytest.approx(span, abs=1.5)
            assert np.nanmedian(x) == pytest.approx(centre, abs=0.5)
    assert "changes abruptly at t = " in scene.sde.finding[1]


def test_a_simulation_follows_the_recorded_inputs():
    u = 5 * np.sign(np.sin(np.arange(1500) / 60))
    table = pd.DataFrame({"x": relaxing(1500, np.roll(u, 1)), "u": u})
    scene = scene_of(table, 0.1, columns={"inputs": ["u"]})
    sde, diagnostics = scene.sde, scene.evidence.diagnostics
    data, simulation, _ = replay(sde.state_space, sde.measurements.tracks, diagnostics, 0)
    assert torch.equal(data.seen[:, 0], simulation.seen[:, 0])
    # Two independent paths of variance 1/2 about one mean.
    assert (data.seen - simulation.seen).var() == pytest.approx(1, abs=0.5)


def test_many_decades_get_a_log_axis_and_relative_rates():
    growth = np.exp((0.005 + 0.05 * np.random.default_rng(0).normal(size=3000)).cumsum())
    scene = scene_of(growth, 0.01)
    drift, noise = rates_figure(scene).axes
    assert drift.get_xscale() == recording_figure(scene).axes[0].get_yscale() == "log"
    assert line(noise, "model")[1] == pytest.approx(0.25, rel=0.1)


def test_dates_stay_dates():
    days = pd.date_range("1961-03-01", periods=400)
    scene = scene_of(pd.DataFrame({"date": days, "x": relaxing(400)}))
    with style.styled():
        style.png(figure := forecast_figure(scene))
    (panel,) = figure.axes
    assert line(panel, "data")[0, -1] == (days[-1] - pd.Timestamp(0)).days
    assert "Apr" in [label.get_text() for label in panel.get_xticklabels()]


def test_a_saved_model_draws_itself_and_takes_data(tmp_path):
    x = relaxing(1000)
    sdeid.save(sdeid.fit(x, 0.1, **PLAIN), tmp_path / "model")
    sde = sdeid.load(tmp_path / "model")
    assert list(sde.plot()) == ["landscape", "rates"]
    assert sde.plot(x)._repr_html_().count("<img") == 6
    with pytest.raises(sdeid.SdeidError, match="Give data too"):
        sde.plot(dt=0.1)


def test_tracks_of_a_single_step_are_drawn():
    pairs = relaxing(400).reshape(-1, 2, 1)
    recorded = sdeid.fit(list(pairs), 0.1, **PLAIN).plot()["recording"].axes[0]
    values = recorded.lines[0].get_ydata()
    assert np.isin(values[np.isfinite(values)], pairs).sum() > 100
