"""Derived quantities against closed forms, and their intervals on fitted models."""

import math

import numpy as np
import pandas as pd
import pytest
import torch
from scipy import integrate, linalg, special

import sdeid
from sdeid.analysis import splitting
from sdeid.analysis.density import Density, stationary_density
from sdeid.analysis.entropy import _ends
from sdeid.analysis.held import Held
from sdeid.analysis.uncertainty import Quantity, Uncertainty
from sdeid.result.shown import TrueSystem
from sdeid.sde.definition import Definition


def system(states, reach=2.0, **keys):
    domain = {name: [-reach, reach] for name in states} | keys.pop("domain", {})
    return TrueSystem(Definition(states=list(states), domain=domain, **keys))


def recording(sde, start, rows, step, tracks=1, seed=0):
    times = step * np.arange(rows)
    paths = sde.simulate(np.tile(start, (tracks, 1)), times, seed, method="split", step=step / 4)
    columns = {name: paths[..., j].T.ravel() for j, name in enumerate(sde.structure.states)}
    index = {"track": np.arange(tracks).repeat(rows), "t": np.tile(times, tracks)}
    return pd.DataFrame(index | columns)


def gyrator(curl):
    return system("xy", 3, drift=[f"-x - {curl}*y", f"{curl}*x - y"], diffusion=[[1, 0], [0, 1]])


def well_to_well(variance):
    """From −1 to 1 for f = x − x³, by the double integral."""
    x = np.linspace(-2, 1, 30001)
    height = (x**2 - 1) ** 2 / (2 * variance)
    inner = integrate.cumulative_trapezoid(np.exp(-height), x, initial=0)
    return 2 / variance * integrate.trapezoid((np.exp(height) * inner)[10000:], x[10000:])


WELL = system("x", drift=["x - x^3"], diffusion=[0.5])
TWO_WELLS = system("xy", drift=["x - x^3", "x - y"], diffusion=[[0.5, 0], [0, 0.5]])
RING = system("x", math.pi, drift=["1 - 1.5*sin(x)"], diffusion=[1], angles=["x"])
FOLD = system("x", domain={"x": [0, 2], "t": [0, 85]}, drift=["1 - t/100 - x^2"], diffusion=[0.15])
PLAIN = dict.fromkeys(("hidden", "regimes", "jumps", "outliers", "volatility"), False)
PLAIN_KEYS = [f"{key}=false" for key in PLAIN]
POINTS = np.array([[0, 0], [1, 0], [-0.7, 1.3], [1.5, 1]])


def test_a_linear_sde_with_correlated_noise_has_its_gaussian():
    a, g = np.array([[-1, 2], [-0.5, -2]]), np.array([[1, 0], [0.8, 0.6]])
    sde = system("xy", drift=["-x + 2*y", "-0.5*x - 2*y"], diffusion=g.tolist())
    covariance = linalg.solve_continuous_lyapunov(a, -g @ g.T)
    precision, diffusivity = np.linalg.inv(covariance), g @ g.T / 2
    potential = ((POINTS @ precision) * POINTS).sum(1) / 2
    np.testing.assert_allclose(sde.potential(POINTS), potential, atol=0.02)
    flow = a + diffusivity @ precision
    density = np.exp(-potential) / math.tau / math.sqrt(np.linalg.det(covariance))
    np.testing.assert_allclose(sde.current(POINTS), POINTS @ flow.T * density[:, None], atol=2e-3)
    rate = np.trace(flow.T @ np.linalg.solve(diffusivity, flow) @ covariance)
    assert sde.entropy_production().value == pytest.approx(rate, rel=2e-3)


def test_inertia_gives_boltzmanns_density_and_no_entropy():
    sde = system("xv", 3, drift=["v", "x - x^3 - v/2"], diffusion={"v": 0.5})
    energy = 2 * POINTS[:, 1] ** 2 + (POINTS[:, 0] ** 2 - 1) ** 2
    np.testing.assert_allclose(sde.potential(POINTS), energy, atol=0.01)
    assert sde.entropy_production() == Quantity(0, 0, 0)
    assert sde.entropy_production(odd=[]).value == math.inf


def test_an_inertial_vortex_in_four_states_produces_two_thirds():
    drift = ["a", "b", "-x - y/2 - a", "x/2 - y - b"]
    sde = system("xyab", drift=drift, diffusion={"a": [1, 0], "b": [0, 1]})
    assert sde.entropy_production().value == pytest.approx(2 / 3, rel=1e-5)


def test_a_noise_that_depends_on_the_state_keeps_detailed_balance():
    for states in ("x", "xyzw"):
        drift, noise = [f"-{name}" for name in states], np.eye(len(states)).tolist()
        noise[0][0] = "sqrt(1 + x^2/4)"
        rate = system(states, drift=drift, diffusion=noise).entropy_production()
        assert rate.low == 0
        assert rate.high < 0.02


def test_a_tilted_ring_has_stratonovichs_density_and_current():
    x, ahead = np.linspace(0, math.tau, 401)[:-1], np.linspace(0, math.tau, 2001)
    tilted = lambda x: -2 * (x + 1.5 * np.cos(x))  # noqa: E731
    density = integrate.trapezoid(np.exp(tilted(x[:, None] + ahead) - tilted(x[:, None])), ahead)
    total = density.mean() * math.tau
    current = (1 - math.exp(-2 * math.tau)) / 2 / total
    potential = np.log(density.max() / density)
    np.testing.assert_allclose(RING.potential(x[:, None] + 3 * math.tau), potential, atol=1e-3)
    np.testing.assert_allclose(RING.current(x[:, None]), current, rtol=2e-3)
    assert RING.entropy_production().value == pytest.approx(2 * math.tau * current, rel=1e-3)
    assert RING.barriers()[0].height.value == pytest.approx(potential.max(), abs=1e-3)
    binned = stationary_density(RING, Density({"x": [0, math.tau]}, bins=8))
    centred = (density + np.roll(density, -1)).reshape(8, -1).mean(1) / 2
    np.testing.assert_allclose(binned.values, centred / total, rtol=1e-3)
    assert binned.beyond == 0


@pytest.mark.parametrize("drift", ["x^3", "0", "1"])
def test_a_process_that_runs_off_has_no_density(drift):
    with pytest.raises(sdeid.SdeidError, match="no stationary density"):
        stationary_density(system("x", drift=[drift], diffusion=[1]), Density({"x": [-1, 1]}))


def test_a_density_ends_at_a_natural_boundary():
    sde = system("x", domain={"x": [1, 3]}, drift=["x*(2 - x)"], diffusion=["x"])
    x = np.array([0.2, 1, 5])
    np.testing.assert_allclose(sde.potential(x[:, None]), 2 * (x - np.log(x) - 1), atol=1e-3)


@pytest.mark.parametrize("noise", [0.5, 0.1])
def test_passage_and_barrier_in_one_state_however_rare(noise):
    sde = system("x", drift=["x - x^3"], diffusion=[noise])
    time = sde.passage_time("x < -1", "x > 1")
    assert time.low == time.value == time.high == pytest.approx(well_to_well(noise**2), rel=2e-3)
    assert sde.stable_states()[0].escape_time == pytest.approx(time.value, rel=1e-3)
    assert sde.barriers()[0].height.value == pytest.approx(0.5 / noise**2, rel=1e-5)


def test_two_wells():
    rate = TWO_WELLS.transition_rate("x < -1", "x > 1").value
    assert 1 / rate == pytest.approx(well_to_well(0.25), rel=5e-3)
    x = np.linspace(-1, 1, 2001)
    exact = integrate.cumulative_trapezoid(np.exp(2 * (x**2 - 1) ** 2), x, initial=0)
    found = TWO_WELLS.committor(np.column_stack([x, -x])[::100], "x < -1", "x > 1")
    np.testing.assert_allclose(found, exact[::100] / exact[-1], atol=2e-3)
    forth, back = TWO_WELLS.barriers(states=["x"])
    assert (*forth.start, *forth.saddle, *forth.end) == pytest.approx((-1, 0, 1), abs=0.01)
    assert [forth.height.value, back.height.value] == pytest.approx([2, 2], abs=1e-3)


def test_curved_regions_and_walls():
    plane = system("xy", drift=[0, 0], diffusion=[[1, 0], [0, 1]])
    radius = np.array([0.55, 1, 1.7])
    found = plane.committor(np.outer(radius, [0.6, 0.8]), "x^2 + y^2 < 0.25", "x^2 + y^2 > 3.24")
    np.testing.assert_allclose(found, np.log(2 * radius) / np.log(3.6), atol=5e-3)
    line = system("x", domain={"x": [0, 1]}, drift=[0], diffusion=[0.5], walls={"x": {"low": 0}})
    assert line.passage_time("x < 0.5", "x > 2").value == pytest.approx(15, rel=1e-3)
    free = system("x", drift=[0], diffusion=[0.5])
    assert free.passage_time("x < 0.5", "x > 2").value == math.inf
    assert free.passage_time("-0.5 < x < 0.5", "(x > 2) or x < -2").value == pytest.approx(15, 1e-3)


def test_inputs_and_time_are_held_where_asked():
    keys = {"inputs": {"k": 1}, "domain": {"k": [1, 3], "t": [0, 1]}}
    sde = system("x", drift=["-k*(x - t)"], diffusion=[1], **keys)
    assert sde.potential([1.5], u={"k": 3}, t=0.5) == pytest.approx(3, abs=1e-4)
    assert sde.potential(torch.tensor([[1.0]]), t=0).item() == pytest.approx(1, abs=1e-4)


def test_the_weighted_ensemble_finds_a_rare_passage(monkeypatch):
    monkeypatch.setattr(splitting, "WALKERS", 20)
    monkeypatch.setattr(splitting, "RUNS", 4)
    sde, start = system("x", 1.5, drift=["x - x^3"], diffusion=[0.25]), np.array([[-1.0]])
    certain = sde.parameter_uncertainty
    time = splitting.passage_time(Held(sde), start, None, lambda x: 1 - x[0], certain, 0)
    assert time.low < well_to_well(0.0625) < time.high < 2 * time.low


def test_a_committor_in_four_states_is_simulated():
    sde = system("xyzw", drift=["0", "-y", "-z", "-w"], diffusion=np.eye(4).tolist())
    assert sde.committor([0.25, 0, 0, 0], "x < 0", "x > 1") == pytest.approx(0.25, abs=0.03)


def test_jumps_and_a_hidden_chain_are_part_of_the_density():
    def variance(sde):
        density = stationary_density(sde, Density({"x": [-12, 12]}, bins=600))
        x = density.edges[0][:-1] + 0.02
        return 0.04 * density.values @ x**2

    keys = {"drift": ["-x"], "diffusion": ["s"], "parameters": {"s": 1}}
    assert variance(system("x", **keys, jumps={"rate": 2, "sd": 1})) == pytest.approx(1.5, 1e-3)
    volatile = system("x", **keys, volatility={"rate": 1, "sd": 0.3})
    assert variance(volatile) == pytest.approx(math.cosh(0.15) ** 16 / 2, rel=2e-3)
    regimes = {"regimes": [{}, {"parameters": {"s": 2}}]}
    switching = system("x", **keys, **regimes, switching=[[0, 1], [2, 0]])
    assert variance(switching) == pytest.approx(1, rel=1e-3)
    assert switching.regimes[1].potential([2.0]) == pytest.approx(1, abs=1e-4)
    with pytest.raises(sdeid.SdeidError, match="Each regime"):
        switching.stable_states()
    with pytest.raises(sdeid.SdeidError, match="populations"):
        system("x", **keys, **regimes, shares=[0.5, 0.5]).potential([0.0])


def test_a_cycle_of_regimes_produces_entropy():
    rates = [[0, 2, 1], [1, 0, 2], [2, 1, 0]]
    sde = system("x", drift=["-x"], diffusion=[1], regimes=[{}, {}, {}], switching=rates)
    assert sde.entropy_production().value == pytest.approx(math.log(2), rel=1e-4)


def test_tipping_is_a_fold_or_a_loss_of_stability():
    assert FOLD.tipping_time().value == pytest.approx(100, rel=1e-5)
    times = {"domain": {"t": [0, 10]}, "diffusion": [[0.1, 0], [0, 0.1]]}
    hopf = system("xy", drift=["(t/20 - 1)*x - y", "x + (t/20 - 1)*y"], **times)
    assert hopf.tipping_time().value == pytest.approx(20, rel=1e-5)
    assert system("xy", drift=["t - x - x^3", "-y"], **times).tipping_time() is None
    assert WELL.tipping_time() is None
    tilted = system("x", domain={"t": [0, 10]}, drift=["x - x^3 - t/100"], diffusion=[0.1])
    assert tilted.tipping_time([1]).value == pytest.approx(200 / 27**0.5, rel=1e-5)
    assert tilted.tipping_time([-1]) is None


def test_the_chance_of_tipping():
    free = system("x", 6, drift=[0], diffusion=[1], walls={"x": {"low": -6}})
    chance = free.tipping_chance(2, target="x > 1", x0=[0]).value
    assert chance == pytest.approx(special.erfc(0.5), abs=2e-3)
    with pytest.warns(RuntimeWarning, match="diverged"):
        paths = FOLD.simulate(np.full((4000, 1), 0.15**0.5), [85, 101], step=0.02)
    fallen = 1 - np.mean(paths[-1] > -1)
    assert FOLD.tipping_chance(101, "x < -1", t=85).value == pytest.approx(fallen, abs=0.025)


@pytest.mark.parametrize(
    ("source", "target", "message"),
    [
        ("x", "x > 1", "no inequality"),
        ("z < 0", "x > 1", "Unknown name"),
        ("x < 1", "x > 0", "overlap"),
        ("x^2 < -1", "x > 0", "No state"),
        (3, "x > 0", "inequality"),
    ],
)
def test_a_bad_region_is_named(source, target, message):
    with pytest.raises(sdeid.SdeidError, match=message):
        WELL.passage_time(source, target)


def test_well_placed_draws_give_exact_quantiles():
    covariance = torch.tensor([[4.0, 1], [1, 1]], dtype=torch.float64)
    uncertainty = Uncertainty.of(lambda theta: theta, torch.zeros(2).double(), covariance)
    ends = uncertainty.ends(lambda theta: float((theta.sum() / 7**0.5).exp()))
    np.testing.assert_allclose(ends, np.exp([-1.96, 1.96]), rtol=1e-3)
    np.testing.assert_allclose(torch.stack(uncertainty.draws(4000, 0)).T.cov(), covariance, 0.1)


@pytest.mark.parametrize("length", [0, 1, 3, 30])
def test_the_interval_of_a_square_covers_near_zero_too(length):
    vectors = np.random.default_rng(0).normal([length, 0], size=(400, 2))
    ends = np.array([_ends(square, 4 * square, 2) for square in (vectors**2).sum(1)])
    assert 0.92 < np.mean((ends[:, 0] <= length**2) & (length**2 <= ends[:, 1])) < 0.995


def test_a_dropped_rotation_stays_in_the_interval(tmp_path):
    sde = sdeid.fit(recording(gyrator(0.05), [0, 0], 200, 0.4, tracks=20), **PLAIN)
    rate = sde.entropy_production()
    assert rate.value == rate.low == 0
    assert 0.005 < rate.high < 0.1
    assert np.std([model.drift([0, 1])[0] for model in sde.draws(50)]) == pytest.approx(0.04, 0.4)
    sdeid.save(sde, tmp_path / "model")
    assert sdeid.load(tmp_path / "model").entropy_production().high == pytest.approx(rate.high)


def test_a_run_answers_its_keys(sdeid_command, tmp_path):
    recording(WELL, [1], 500, 0.1, tracks=40).to_csv(tmp_path / "well.csv", index=False)
    asked = "source=x < -1", "target=x > 1", "quantities=[potential]", "plots=false"
    run = sdeid_command("data=well.csv", *asked, *PLAIN_KEYS)
    time, well = run.metrics["passage_time"], run.metrics["stable_states"][1]
    assert time["low"] < 41.03 < time["high"] < 3 * time["low"]
    assert well["low"][0] < 1 < well["high"][0]
    assert well["escape_low"] < 41.03 < well["escape_high"]
    assert "The passage from x < -1 to x > 1 takes" in run.text
    assert "The barrier from" in run.text
    table = pd.read_csv(run.folder / "landscape.csv")
    assert list(table) == ["x", "potential", "current_x", "committor"]
    again = sdeid_command("mode=evaluate", f"run={run.folder}", *asked)
    assert again.metrics["passage_time"] == pytest.approx(time)
    for keys, message in ((["source=x < 0"], "needs a target"), (["at={k:1}"], "Unknown name")):
        refused = sdeid_command("data=well.csv", *keys)
        assert refused.code
        assert message in refused.text


def test_a_run_dates_a_tipping_point(sdeid_command, tmp_path):
    table = recording(FOLD, [1], 600, 0.125, tracks=10)
    table["t"] = pd.Timestamp("2000-01-01") + pd.to_timedelta(8 * table.t, "D")
    table.to_csv(tmp_path / "fold.csv", index=False)
    run = sdeid_command("data=fold.csv", "before=2001-09-01", *PLAIN_KEYS, "plots=false")
    time, truth = run.metrics["tipping_time"], 10957 + 800
    assert time["low"] < truth < time["high"] < time["low"] + 600
    assert run.metrics["tipping_chance"]["value"] < 0.1
    assert "that is 2002-" in run.text


def test_an_angles_region_may_be_written_from_zero_or_around_it():
    keys = {"drift": ["-60*sin(pi*x/90)"], "diffusion": ["50"], "periodic": {"x": 360}}
    ring = system("x", 180, **keys)
    around = ring.passage_time("x > 170 or x < -170", "-10 < x < 10").value
    assert ring.passage_time("170 < x < 190", "x > 350 or x < 10").value == pytest.approx(
        around, 0.01
    )


def test_a_passage_to_where_the_data_never_were_says_so():
    sde = sdeid.fit(recording(system("x", drift=["-x"], diffusion=["1"]), [0], 2000, 0.1))
    with pytest.warns(sdeid.FitWarning, match="never reached x > 5"):
        sde.passage_time("x < 0", "x > 5")


def test_a_trend_towards_a_fold_is_no_hidden_state():
    falling = system("x", drift=["1 - t/1000 - x^2"], diffusion=["0.15"])
    sde = sdeid.fit(recording(falling, [1], 3500, 0.2, seed=1))
    assert sde.structure.states == ("x",)
    assert sde.summary["trend"]
