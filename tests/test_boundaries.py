"""Walls and exits: the bounded transition against mathematics, and the fits that find them."""

import numpy as np
import pytest
import scipy.stats
import torch
from helpers import system

import sdeid
from sdeid.data.angles import wrapping_period
from sdeid.data.reading import read
from sdeid.errors import SdeidError
from sdeid.statespace.bounded_step import Boundary, BoundedStep

STEP = 0.02


def bounded(boundaries, start, mean, deviation, growth=0.0):
    values = torch.tensor([start, mean, deviation, growth], dtype=torch.float64)[:, None]
    return BoundedStep([Boundary(0, *boundary) for boundary in boundaries], *values)


def walk(shape, seed, step=STEP):
    return np.random.default_rng(seed).normal(0, step**0.5, shape).cumsum(-1)


def folded(seed, shape=(5, 1500)):
    """No drift and G = 1, between walls at 0 and 1."""
    return 1 - abs((walk(shape, seed) + 0.5) % 2 - 1)


def variance_at(sde, *point):
    return sde.covariance([point])[0].diagonal()


def test_an_exit_leaves_a_truncated_normal():
    moments = bounded([(-1, 1, False), (1, -1, False)], 0.7, 0.8, 0.5).moments
    true = scipy.stats.truncnorm(-3.6, 0.4, 0.8, 0.5)
    assert float(moments.mass) == pytest.approx(np.diff(scipy.stats.norm.cdf([-3.6, 0.4]))[0])
    assert (float(moments.mean), float(moments.variance)) == pytest.approx(true.stats())


def test_between_two_walls_the_mean_relaxes_as_the_cosine_series_says():
    odd, start, deviation = np.arange(1, 40, 2) * np.pi, 0.1, 0.6
    terms = 4 * np.cos(odd * start) * np.exp(-((odd * deviation) ** 2) / 2) / odd**2
    moments = bounded([(0, 1, True), (1, -1, True)], start, start, deviation).moments
    assert float(moments.mean) == pytest.approx(0.5 - terms.sum(), abs=1e-3)


@pytest.mark.parametrize("drift", [-1.0, 0.5])
def test_a_wall_with_a_drift_gives_skorokhods_reflection(drift):
    rng, start = np.random.default_rng(0), 0.4
    change = drift + rng.normal(size=400_000)
    lowest = (change - np.sqrt(change**2 + 2 * rng.exponential(size=len(change)))) / 2
    end = change + np.maximum(start, -lowest)
    moments = bounded([(0, 1, True)], start, start + drift, 1.0).moments
    found = [float(value) for value in moments[:3]]
    assert found == pytest.approx([1, end.mean(), end.var()], abs=4e-3)


def test_a_slope_of_g_makes_the_state_the_exponential_of_a_folded_normal():
    # log x has no drift, and starts on its wall.
    spread = 0.1
    mean = np.exp(spread**2 / 2)
    step = bounded([(1, 1, True)], 1.0, mean, mean * np.sqrt(np.expm1(spread**2)), 1 / mean)
    true = 2 * mean * scipy.stats.norm.cdf(spread)
    assert float(step.moments.mean) == pytest.approx(true, abs=1e-4)


@pytest.mark.parametrize("noise", [0.0, 0.3])
def test_a_rows_density_integrates_to_one(noise):
    rows, ones = torch.linspace(-3, 7, 4001, dtype=torch.float64), torch.ones(4001).double()
    step = BoundedStep([Boundary(0, 0, 1, True)], 0.3 * ones, 0.1 * ones, ones, 0.1 * ones)
    innovation, variance = rows - step.moments.mean, step.moments.variance + noise
    normal = (-innovation.square() / (2 * variance)).exp() / (2 * np.pi * variance).sqrt()
    density = normal * (-step.excess(innovation, noise * ones)).exp()
    assert float(torch.trapezoid(density, rows)) == pytest.approx(1, abs=3e-3)


def test_walls_are_found_in_any_units_and_the_model_bounces_off_them(tmp_path):
    sdeid.save(sdeid.fit(list(300 + 50 * folded(0)), STEP), tmp_path / "model.safetensors")
    sde = sdeid.load(tmp_path / "model.safetensors")
    assert sde.summary["walls"] == {"x": {"low": 300, "high": 350}}
    assert "reflecting walls at 300 and 350" in str(sde)
    assert not sde.summary["problems"]
    assert not sde.drift([[305.0]]).any()
    assert variance_at(sde, 305.0) == pytest.approx(2500, rel=0.05)
    paths = sde.simulate(np.full((200, 1), 310.0), [0, 2.0], step=0.01)
    assert 300 <= paths.min() < paths.max() <= 350


def test_one_wall_leaves_the_drift_and_the_other_state_alone():
    # The absolute value of an Ornstein–Uhlenbeck process is that process, reflected at zero.
    true = system("xy", drift=["-2*x", "-y"], diffusion=[[1, 0], [0, 1]])
    paths = true.simulate(np.zeros((40, 2)), STEP * np.arange(400), step=STEP).swapaxes(0, 1)
    paths[..., 0] = abs(paths[..., 0])
    sde = sdeid.fit(list(paths[:, 1:]), STEP)
    assert list(sde.summary["walls"].values()) == [{"low": 0}]
    assert sde.drift([[1.0, 1.0]])[0] == pytest.approx([-2, -1], rel=0.15)
    assert variance_at(sde, 0.1, 0.0) == pytest.approx(1, rel=0.05)


def test_walls_are_found_under_measurement_noise():
    rows = folded(1) + np.random.default_rng(2).normal(0, 0.05, (5, 1500))
    sde = sdeid.fit(list(rows), STEP)
    assert sde.summary["walls"]["x"] == pytest.approx({"low": 0, "high": 1}, abs=0.02)
    assert sde.summary["measurement_noise"] == pytest.approx([0.05], rel=0.15)
    assert variance_at(sde, 0.5) == pytest.approx(1, rel=0.1)


def test_tracks_that_leave_the_view_feel_no_restoring_force():
    paths = walk((500, 200), 3, 0.04) + np.linspace(-0.5, 0.5, 500)[:, None]
    sde = sdeid.fit([x[np.logical_and.accumulate(abs(x) < 1)] for x in paths], 0.04)
    assert sde.summary["exits"]["x"] == pytest.approx({"low": -1, "high": 1}, abs=0.005)
    assert "field of view" in str(sde)
    assert (sde.summary["walls"], sde.summary["problems"]) == ({}, [])
    assert not sde.drift([[0.9]]).any()
    assert variance_at(sde, 0.9) == pytest.approx(1, rel=0.05)


def test_a_periodic_box_is_no_wall():
    sde = sdeid.fit(list(walk((10, 1000), 4, 0.1) % 5), 0.1)
    assert (sde.summary["periodic"], sde.summary["walls"]) == ({"x": 5}, {})
    assert variance_at(sde, 1.0) == pytest.approx(1, rel=0.05)


def test_steep_wells_square_roots_and_tracks_that_just_end_are_no_boundaries():
    steep = system("x", drift=["-6*x^11"], diffusion=[1])
    well = steep.simulate(np.zeros((50, 1)), STEP * np.arange(150), step=STEP / 10).swapaxes(0, 1)
    relaxing = system("x", drift=["-x"], diffusion=[1])
    squares = relaxing.simulate(np.ones((80, 1)), 0.05 * np.arange(150), step=0.05) ** 2
    root = (squares[:, :40] + squares[:, 40:]).swapaxes(0, 1)  # its density is highest at zero
    brief = walk((800, 8), 5) + np.linspace(0, 1, 800)[:, None]
    for tracks, step in ((well, STEP), (root, 0.05), (brief, STEP)):
        summary = sdeid.fit(list(tracks), step, model="sparse").summary
        assert (summary["walls"], summary["exits"]) == ({}, {})


def test_walls_can_be_stated_or_ruled_out():
    rows, keys = list(folded(6, (4, 1000))), {"drift": "-k*x", "diffusion": "s"}
    sde = sdeid.fit(rows, STEP, walls={"x": {"low": 0, "high": 1}}, **keys)
    assert all(
        c["low"] < true < c["high"]
        for c, true in zip(sde.summary["constants"], (0, 1), strict=True)
    )
    assert not sdeid.fit(rows, STEP, walls=False, model="sparse").summary["walls"]
    for walls, words in (
        ({"x": {"low": 5}}, "behind its wall"),
        ({"y": {"low": 0}}, "y"),
        (3, "Give"),
    ):
        with pytest.raises(SdeidError, match=words):
            sdeid.fit(rows, STEP, walls=walls)


@pytest.mark.parametrize(
    ("side", "noise", "grain"),
    [
        (6, 0, 0),
        (6.5, 0, 0),
        (7, 0, 0),
        (350, 0, 0),
        (2 * np.pi, 0, 0),
        (2 * np.pi, 0.05, 0),
        (360, 0, 10),
    ],
)
def test_a_box_of_about_one_turn_is_no_angle(side, noise, grain):
    rng = np.random.default_rng(0)
    walk = rng.normal(0, side / 25, 20_000).cumsum()
    values = (np.round(walk / grain) * grain if grain else walk) % side
    tracks = read(values + rng.normal(0, noise, len(walk)), dt=1).tracks
    assert wrapping_period(tracks, 0) == pytest.approx(side)
