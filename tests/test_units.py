"""Networks of many states, and interacting particles."""

import functools
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import scipy.linalg
import torch
from cases import CROWDS, Crowd, network, relative
from helpers import system
from units import crowd_errors, network_errors

import sdeid
from sdeid.models.particles import Neighbours
from sdeid.sde.structure import Structure

SMALL = Crowd(size=20, frames=600, dimension=1, step=0.1, stiffness=0.1)


@functools.cache
def recorded(coupling="linear", **changes):
    case = replace(network(14, coupling), **{"tracks": 40, "points": 250, "step": 0.1} | changes)
    recording = case.simulate(0)
    return case, pd.DataFrame(recording.table), recording.visited


@functools.cache
def crowded(crowd=SMALL):
    recording = crowd.simulate(0)
    return pd.DataFrame(recording.table), recording.visited


def linear_tracks(drift, step, rows, tracks=20, covariance=None):
    """Exact samples of dx = drift x dt + dW, as a list of arrays."""
    rng, flow = np.random.default_rng(0), scipy.linalg.expm(drift * step)
    covariance = np.eye(len(drift)) if covariance is None else covariance
    spread = scipy.linalg.solve_continuous_lyapunov(drift, -covariance)
    kicks = rng.multivariate_normal(0 * drift[0], spread - flow @ spread @ flow.T, (rows, tracks))
    path = [rng.multivariate_normal(0 * drift[0], spread, tracks)]
    for kick in kicks:
        path.append(path[-1] @ flow.T + kick)
    return list(np.stack(path, axis=1))


ERRORS = np.random.default_rng(1)
NAMES = [f"x{j + 1}" for j in range(14)]
RING = -np.eye(14) + 0.6 * np.roll(np.eye(14), 1, axis=0)


@pytest.mark.parametrize("coupling", ["linear", "sine", "product"])
def test_a_networks_edges_and_terms_are_found(coupling):
    case, table, visited = recorded(coupling)
    sde = sdeid.fit(table)
    errors = network_errors(case, sde, visited)
    assert errors["drift"] < 0.1
    assert errors["false_edges"] <= 1
    assert errors["missed_edges"] == 0
    assert errors["coverage"] > 0.85
    assert not sde.verdict.problems


def test_uneven_steps_and_missing_values_leave_the_network_as_it_is():
    case, table, visited = recorded(irregular=True, step=0.05, points=400)
    is_lost = np.random.default_rng(0).random((len(table), 14)) < 0.05
    sde = sdeid.fit(table.mask(np.pad(is_lost, ((0, 0), (2, 0)))))
    errors = network_errors(case, sde, visited)
    assert errors["drift"] < 0.12
    assert errors["missed_edges"] == 0
    assert not sde.verdict.problems


def test_long_steps_bias_neither_the_drift_nor_the_noise():
    """The trapezoidal rule alone would make the rate and G 2.4% and 2.6% too small."""
    sde = sdeid.fit(linear_tracks(-np.eye(14), 0.55, 1500), 0.55, layout="long")
    assert np.diag(sde.drift(np.eye(14))).mean() == pytest.approx(-1, abs=0.01)
    assert np.diag(sde.covariance(np.zeros(14))).mean() == pytest.approx(1, abs=0.01)


def test_an_input_holds_over_its_step():
    rng, keep, x = np.random.default_rng(0), np.exp(-0.1), np.zeros((3000, 14))
    u = rng.standard_normal(len(x))
    for k, kick in enumerate(rng.normal(0, np.sqrt((1 - keep**2) / 2), x[1:].shape)):
        x[k + 1] = keep * x[k] + (1 - keep) * 2 * u[k] + kick
    table = pd.DataFrame(x).add_prefix("x").assign(u=u)
    edges = sdeid.fit(table, 0.1, columns={"inputs": ["u"]}).network
    assert edges.slope[edges.source == "u"].to_numpy() == pytest.approx([2] * 14, abs=0.25)


def test_a_networks_run_reopens_and_forecasts_as_a_linear_system_must(sdeid_command):
    tracks = linear_tracks(RING, 0.1, 600)
    table = pd.concat(pd.DataFrame(x, columns=NAMES).assign(track=k) for k, x in enumerate(tracks))
    table.to_csv("ring.csv", index=False)
    run = sdeid_command("data=ring.csv", "dt=0.1")
    edges, sde = pd.read_csv(run.folder / "network.csv"), sdeid.load(run.folder)
    true = {(NAMES[j - 1], NAMES[j]) for j in range(14)}
    assert {*zip(edges.source, edges.target, strict=True)} >= true
    assert run.metrics["n_edges"] == len(edges) <= 15
    assert (run.folder / "plots/network.png").exists()
    start, flow = tracks[0][-1], scipy.linalg.expm(RING)
    spread = scipy.linalg.solve_continuous_lyapunov(RING, -np.eye(14))
    forecast = sde.forecast(tracks[0], [61.0], paths=4000)[0]
    for paths in (forecast, sde.simulate(np.tile(start, (4000, 1)), [0, 1])[1]):
        assert paths.mean(0) == pytest.approx(flow @ start, abs=0.1)
        assert relative(np.cov(paths.T), spread - flow @ spread @ flow.T) < 0.12
    exported = sdeid.system(run.folder / "conf/system/fitted.yaml")
    np.testing.assert_allclose(exported.covariance(start), sde.covariance(start))
    with pytest.raises(sdeid.SdeidError, match="no smoother"):
        sde.smooth(tracks[0])


def _blurred(x):
    return (x[1:] + x[:-1]) / 2


def _noisy(x):
    return x + ERRORS.normal(0, 0.1, x.shape)


@pytest.mark.parametrize(
    ("keys", "sensor", "cause"),
    [
        ({}, _noisy, "measurement noise"),
        ({}, _blurred, "inertia"),
        ({"step": 1.5}, np.array, "too long"),
        ({"covariance": 0.9 * np.eye(14) + 0.1}, np.array, "share"),
        ({"drift": 0.9 / 14 - np.eye(14)}, np.array, "missing"),
    ],
    ids=["noise", "blur", "step", "shared", "dense"],
)
def test_a_fault_in_a_network_is_named(keys, sensor, cause):
    keys = {"drift": RING, "step": 0.1, "rows": 200} | keys
    sde = sdeid.fit([*map(sensor, linear_tracks(**keys))], keys["step"], layout="long")
    assert cause in sde.verdict.cause


def coupled(shape):
    """20 tracks of a ring whose edges all have that shape, at steps of 0.1."""
    rng, x, path = np.random.default_rng(0), np.zeros((20, 14)), []

    def drift(x):
        return -x + shape(np.roll(x, 1, -1)) * (-1) ** np.arange(14)

    for _ in range(4200):
        path.append(x := x + 0.01 * drift(x) + 0.08 * rng.standard_normal(x.shape))
    return np.stack(path[200::10], axis=1), drift


@pytest.mark.parametrize("scale", [0.01, np.geomspace(1, 100, 14)], ids=["alike", "mixed"])
def test_a_saturating_coupling_is_found_in_any_units(scale):
    tracks, drift = coupled(lambda y: 0.7 * np.tanh(3 * y))
    sde, x = sdeid.fit([*(scale * (tracks + 40))], 0.1, layout="long"), tracks[0]
    assert relative(sde.drift(scale * (x + 40)) / scale, drift(x)) < 0.1
    assert sde.network.terms.str.contains("tanh").sum() == 14
    assert not sde.verdict.problems


def test_a_faint_bend_that_all_edges_share_is_named():
    tracks = coupled(lambda y: 0.6 * y + 0.1 * np.sin(5 * y))[0]
    sde = sdeid.fit([*tracks], 0.1, layout="long", degree=1)
    assert "shape" in sde.verdict.cause


def test_a_position_does_not_share_its_velocitys_noise():
    rng, x, v, path = np.random.default_rng(0), np.zeros((20, 6)), np.zeros((20, 6)), []
    for _ in range(4000):
        x, v = x + 0.01 * v, v - 0.01 * (2 * x + v) + 0.1 * rng.standard_normal(v.shape)
        path.append(np.hstack([x, v]))
    sde = sdeid.fit([*np.stack(path[500::10], axis=1)], 0.1, layout="long")
    assert not sde.verdict.problems


def test_a_large_systems_formulas_are_evaluated_and_simulated():
    names = [f"x{i}" for i in range(40)]
    drift = [f"-1.5*{x} + 0.5*{names[i - 1]}" for i, x in enumerate(names)]
    sde = system(names, drift=drift, covariance=dict.fromkeys(names, 0.25))
    matrix, start = -1.5 * np.eye(40) + 0.5 * np.roll(np.eye(40), 1, axis=0), np.linspace(-2, 2, 40)
    np.testing.assert_allclose(sde.drift(start), matrix @ start, atol=1e-12)
    np.testing.assert_allclose(sde.covariance(start), np.eye(40) / 4)
    ends = sde.simulate(np.tile(start, (1000, 1)), [0, 0.5])[1]
    assert ends.mean(0) == pytest.approx(scipy.linalg.expm(matrix / 2) @ start, abs=0.04)


def test_neighbours_are_the_nearest_images_in_the_same_frame():
    x, frames = np.random.default_rng(0).uniform(-9, 9, (2, 90)), np.arange(90) % 3
    structure = Structure(("x", "y"), 2).with_angle("x", 5.0)
    neighbours = Neighbours(torch.tensor(x), torch.tensor(frames), structure)
    found = torch.cat([pairs[-1].norm(dim=0) for pairs in neighbours.pairs(2.0)])
    dx, dy = x[:, :, None] - x[:, None]
    distances = np.hypot((dx + 2.5) % 5 - 2.5, dy)[np.triu(frames[:, None] == frames, 1)]
    np.testing.assert_allclose(found.sort().values, np.sort(distances[distances < 2]))


@pytest.mark.parametrize(
    "crowd",
    [
        replace(CROWDS["boxed"], size=20, side=7.0, frames=1500, turnover=0.3),
        replace(
            SMALL, force=lambda r: -0.4 * r * np.exp(-r * r / 4), dimension=3, size=12, variance=0.5
        ),
    ],
    ids=["periodic, with turnover", "attracting"],
)
def test_a_pair_force_is_found(crowd):
    table, distances = crowded(crowd)
    sde = sdeid.fit(table, interacting=True)
    errors = crowd_errors(crowd, sde, distances)
    assert errors["pair_force"] < 0.12
    assert errors["coverage"] > 0.7
    assert not sde.verdict.problems


@pytest.mark.parametrize("dimension", [1, 3])
def test_a_trap_is_not_taken_for_an_attraction(dimension):
    table, distances = crowded(Crowd(np.zeros_like, 12, dimension, frames=600, stiffness=0.5))
    sde = sdeid.fit(table, interacting=True)
    assert not sde.pair_force(distances).any()
    assert sde.outer_field([1.0] * dimension) == pytest.approx(-0.5, abs=0.15)


def cropped(force, width):
    """The middle of a periodic box of side 10."""
    crowd = Crowd(force, size=15, dimension=1, frames=2000, side=10.0)
    table = crowded(crowd)[0]
    return sdeid.fit(table[(table.x - 5).abs() < width / 2], interacting=True)


@pytest.mark.parametrize("strength", [0, 2])
def test_the_edge_of_a_field_of_view_is_not_taken_for_a_force(strength):
    sde = cropped(lambda r: strength * r * np.exp(-2 * r * r), 7)
    r = np.linspace(0.3, 2, 9)
    assert not sde.outer_field([[1.6], [5.0], [8.4]]).any()
    true, (low, high) = strength * r * np.exp(-2 * r * r), sde.pair_force_band(r)
    assert (np.abs(sde.pair_force(r) - true) <= high - low).all()
    assert bool(sde.summary["pair_range"]) == bool(strength)
    assert not sde.verdict.problems


@pytest.mark.parametrize("width", [1.6, 2.5])
def test_a_field_of_view_that_is_too_small_is_named(width):
    assert "field of view" in cropped(lambda r: 2 * r * np.exp(-r * r / 2), width).verdict.cause


def test_the_band_of_a_far_reaching_force_widens_where_pairs_are_few():
    crowd = Crowd(lambda r: -0.1 + 0 * r, 10, 1, frames=3000, variance=0.5, stiffness=0.3)
    table, distances = crowded(crowd)
    low, high = sdeid.fit(table, interacting=True).pair_force_band(
        np.quantile(distances, [0.5, 0.99, 1])
    )
    assert (low < -0.1).all()
    assert (high > -0.1).all()
    assert (np.diff(high - low) > 0).all()


def test_a_pair_force_does_not_depend_on_the_units():
    table, distances = crowded()
    plain = sdeid.fit(table, interacting=True).pair_force(distances)
    scaled = sdeid.fit(table.assign(x=1e-6 * table.x, t=60 * table.t), interacting=True)
    assert relative(scaled.pair_force(1e-6 * distances) * 60e6, plain) < 1e-3


@pytest.mark.parametrize(("sensor", "cause"), [(_noisy, "measurement"), (_blurred, "inertia")])
def test_a_fault_among_particles_is_named(sensor, cause):
    positions = sensor(crowded()[0].x.to_numpy().reshape(SMALL.size, -1).T)
    sde = sdeid.fit(positions, SMALL.step, layout="columns", interacting=True)
    assert cause in sde.verdict.cause


def test_a_run_of_particles_reopens_and_never_treats_them_as_free(sdeid_command):
    (table, _), x = crowded(), np.array([[-0.4], [0.4]])
    table.to_csv("crowd.csv", index=False)
    run = sdeid_command("data=crowd.csv", "interacting=true")
    sde, force = sdeid.load(run.folder), pd.read_csv(run.folder / "pair_force.csv")
    np.testing.assert_allclose(sde.pair_force(force.distance), force.force, atol=1e-9)
    assert (run.folder / "plots/pair_force.png").exists()
    assert not (run.folder / "conf").exists()
    pushes = sde.pair_force(0.8) * np.sign(x)
    np.testing.assert_allclose(sde.drift(x), sde.outer_field(x) + pushes)
    last = table[table.t == table.t.max()][["x"]].to_numpy()
    assert sde.simulate(last, [0, 20])[1].std() == pytest.approx(table.x.std(), rel=0.15)
    for call in (lambda: sde.forecast(x, [1.0]), lambda: sde.potential(x), sde.barriers):
        with pytest.raises(sdeid.SdeidError, match="one track alone"):
            call()
    assert "one track alone" in sdeid_command("mode=simulate", f"run={run.folder}").text


@pytest.mark.parametrize(
    ("shape", "keys", "message"),
    [
        ((200, 40), {"hidden": 1}, "cannot have hidden"),
        ((50, 40), {}, "needs 100"),
        ((200, 2), {"interacting": True}, "same times"),
        ((200, 4), {"interacting": True}, "three coordinates"),
        ((200, 2), {"interacting": True, "order": 2}, "with order"),
    ],
    ids=str,
)
def test_what_many_units_cannot_have_is_refused(shape, keys, message):
    with pytest.raises(sdeid.SdeidError, match=message):
        sdeid.fit(np.random.default_rng(0).normal(size=shape).cumsum(0), 1, layout="long", **keys)
