"""Systems, models and inputs that depend on time, and paths that diverge."""

import datetime
import math
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
import torchsde
import yaml
from helpers import fit, observed, random_points, system

import sdeid
from sdeid import SdeidError
from sdeid.analysis.density import Density, stationary_density
from sdeid.analysis.equilibria import equilibria
from sdeid.analysis.errors import field_errors, hamiltonian_errors
from sdeid.analysis.escape import simulate_escape, solve_escape
from sdeid.data.design import Design
from sdeid.data.ensemble import Ensemble
from sdeid.data.observe import observe, share_diverged
from sdeid.learners.base import Training
from sdeid.learners.kramers_moyal import KramersMoyal
from sdeid.learners.likelihood import Likelihood
from sdeid.learners.quadrature import Quadrature
from sdeid.learners.shnn import SHNN
from sdeid.learners.spinode import Spinode
from sdeid.models import printing
from sdeid.models.fields import FieldModel
from sdeid.models.mlp import MLP
from sdeid.models.smooth import Smooth
from sdeid.models.terms import Terms
from sdeid.optim.adam import Adam
from sdeid.sde.simulation import Simulator
from sdeid.sde.structure import Structure

FORCED = system("x", drift=["-x + 2*cos(2*t)"], diffusion=[0.3], domain={"t": [0, 3]})
FORCED_FILE = {
    "states": ["x"],
    "drift": ["-x + 2*cos(2*t)"],
    "diffusion": [0.3],
    "domain": {"x": [-2, 2], "t": [0, 3]},
    "design": {"horizon": 0.4},
}


def response(x0, t0, t, frequency=2):
    """The solution of x′ = −x + 2 cos(ωt)."""

    def steady(t):
        return 2 * (np.cos(frequency * t) + frequency * np.sin(frequency * t)) / (1 + frequency**2)

    return steady(t) + (x0 - steady(t0)) * np.exp(t0 - t)


def order(steps, errors):
    return -np.polyfit(np.log(steps), np.log(errors), 1)[0]


@pytest.fixture
def with_system(sdeid_command, tmp_path):
    def run(keys, *arguments):
        (tmp_path / "mine/system").mkdir(parents=True, exist_ok=True)
        (tmp_path / "mine/system/own.yaml").write_text(yaml.safe_dump(keys))
        done = sdeid_command("--config-dir", "mine", "system=own", *arguments)
        assert done.code == 0, done.text
        return done

    return run


@pytest.mark.parametrize(
    ("method", "expected"),
    [("euler", 1), ("milstein", 1), ("midpoint", 2), ("rk4", 4), ("rk4_levy", 4), ("split", 4)],
)
def test_forcing_keeps_the_order_without_noise(method, expected):
    sde, steps = system("x", drift=["-x + 2*cos(2*t)"]), [16, 32, 64]
    ends = [sde.simulate([1.0], [5, 6], method=method, step=1 / n)[1, 0] for n in steps]
    assert order(steps, abs(ends - response(1, 5, 6))) == pytest.approx(expected, abs=0.15)


@pytest.mark.parametrize("method", ["euler", "milstein", "midpoint", "rk4", "split"])
def test_a_noise_that_changes_with_time_keeps_strong_order_one(method):
    sde = system("x", drift=["-x + 2*cos(2*t)"], diffusion=["sin(3*t)"])
    fine = (
        torch.randn(2048, 1, 300, generator=torch.Generator().manual_seed(0)).double() / 2048**0.5
    )
    s = 5 + (torch.arange(2048.0).double()[:, None, None] + 0.5) / 2048
    exact = response(1, 5, 6) + ((s - 6).exp() * (3 * s).sin() * fine).sum(0)
    starts, steps, errors = sde.points(np.ones((300, 1)), t=5), [16, 32, 64], []
    for n in steps:
        pieces = iter(fine.view(n, -1, 1, 300).sum(1))
        *_, end = Simulator(method, 1 / n).walk(sde, starts, [0, 1], lambda h, p=pieces: next(p))
        errors.append((end - exact).abs().mean())
    assert order(steps, errors) == pytest.approx(1, abs=0.12)


@pytest.mark.parametrize("start", [0, 1.7e9])
def test_the_default_step_resolves_a_fast_forcing(start):
    sde = system("x", drift=[f"-x + 2*cos(300*(t - {start}))"])
    end = sde.simulate([0.0], [start, start + 0.25])[1, 0]
    assert end == pytest.approx(response(0, 0, 0.25, 300), abs=1e-6)


def test_the_default_step_resolves_a_fast_input():
    sde = system("x", inputs={"F": 0}, drift=["-x + F"], domain={"F": [-2, 2]})
    end = sde.simulate([0.0], [1, 1.25], u=lambda t: 2 * math.cos(300 * t))[1, 0]
    assert end == pytest.approx(response(0, 1, 1.25, 300), abs=1e-6)


def test_t_is_one_time_or_one_a_row_and_is_never_guessed():
    np.testing.assert_allclose(FORCED.drift([[1], [1]], t=[0, math.pi / 2]), [[1], [-3]])
    np.testing.assert_allclose(FORCED.drift([[1], [0]], t=0), [[1], [2]])
    for t, message in [(None, "Give t"), ([0, 1, 2], "3 times"), (math.nan, "finite")]:
        with pytest.raises(SdeidError, match=message):
            FORCED.covariance([[1], [1]], t=t)
    assert system("x", drift=["-x"]).drift([1], t=7) == -1


def test_a_name_t_of_the_users_own_is_not_the_time():
    for sde in (system("t", drift=["-2*t"]), system("x", parameters={"t": 2}, drift=["-t*x"])):
        assert not sde.structure.timed
        assert sde.drift([1]) == -2


def test_torchsde_passes_the_time_on():
    sde, times = system("x", drift=["-x + 2*cos(2*t)"]), torch.tensor([5.0, 6.0]).double()
    end = torchsde.sdeint(sde, torch.ones(1, 1).double(), times, method="euler", dt=0.005)[-1]
    assert float(end) == pytest.approx(response(1, 5, 6), abs=0.02)


@pytest.mark.parametrize(
    "date",
    [
        "2024-01-31T12:00",
        "2024-01-31T13:00+01:00",
        datetime.datetime(2024, 1, 31, 12),
        np.datetime64("2024-01-31T12"),
        pd.Timestamp("2024-01-31 07:00", tz="US/Eastern"),
        pd.Series(pd.to_datetime(["2024-01-31 12:00"])),
    ],
    ids=lambda date: type(date).__name__,
)
def test_dates_count_from_1970_in_the_time_unit(date):
    assert system("x", drift=["t"], time_unit="days").drift([0], t=date) == 19753.5
    with pytest.raises(SdeidError, match="cannot take dates"):
        FORCED.drift([0], t=date)


def test_a_model_on_an_epoch_clock_is_saved_exported_and_simulated(tmp_path):
    box = torch.tensor([[-2, 1.7e9], [2, 1.7e9 + 100]], dtype=torch.float64)
    names, one = ("x", "t"), box.new_ones(1)
    drift = Terms(1, box, one, box.new_tensor([-1, 2]), one[:0], names, ("x", "cos(2*t)"))
    model = FieldModel(Structure(("x",), 0, timed=True, time_unit="s"), box, (drift,), ())
    sdeid.save(model, tmp_path / "model")
    (tmp_path / "own.yaml").write_text(yaml.safe_dump(printing.definition(model)))
    dates = pd.to_datetime([1.7e9, 1.7e9 + 2], unit="s")
    for sde in (sdeid.load(tmp_path / "model"), sdeid.system(tmp_path / "own.yaml")):
        assert sde.structure.timed
        end = sde.simulate([1.0], dates)[1, 0]
        assert end == pytest.approx(response(1, 1.7e9, 1.7e9 + 2), abs=1e-5)


def test_inputs_vary_along_a_path():
    sde = system("x", inputs={"F": 0}, drift=["F"], domain={"F": [-2, 2]})
    starts, times, held = np.zeros((3, 1)), [1, 2, 4], np.array([3.0, 5, 7])
    for u in ({"F": held[:, None]}, held[:, None, None]):
        np.testing.assert_allclose(sde.simulate(starts, times, u=u)[:, 1, 0], [0, 3, 13])
    np.testing.assert_allclose(sde.simulate(starts, times, u=held)[1, :, 0], held)  # one a path
    for u in ({"F": lambda t: t * held}, lambda t: {"F": t * held}):
        np.testing.assert_allclose(sde.simulate(starts, times, u=u)[2, :, 0], 7.5 * held)
    with pytest.raises(SdeidError, match="one for each time"):
        sde.simulate(starts, [0, 1], u={"F": held[:, None]})


def test_a_file_has_the_true_clock_and_an_input_that_is_a_formula(with_system):
    keys = {"states": ["x"], "inputs": {"F": "2*cos(2*t)"}, "drift": ["-x + F"]}
    for times in ({}, {"t": [10, 20]}):
        domain = {"domain": {"x": [-1, 1], "F": [-2, 2]} | times}
        run = with_system(keys | domain, "mode=simulate", "sampler.budget=3", "design.steps=5")
        table = pd.read_csv(run.folder / "trajectories.csv")
        first = table.groupby("track").transform("first")
        assert list(table) == ["track", "t", "x", "F"]
        assert first.t.between(*times.get("t", [0, 0])).all()
        np.testing.assert_allclose(table.F, 2 * np.cos(2 * table.t), atol=1e-12)
        np.testing.assert_allclose(table.x, response(first.x, first.t, table.t), atol=1e-6)


def test_analyses_freeze_the_time():
    assert equilibria(FORCED, t=math.pi / 6)[0].state == pytest.approx([1])
    with pytest.warns(UserWarning, match=r"frozen at t = 1\.5"):
        assert equilibria(FORCED)[0].state == pytest.approx([2 * math.cos(3)])
    density = stationary_density(FORCED, Density({"x": [0, 2]}, bins=101), t=math.pi / 6)
    assert density.values[50] == pytest.approx((math.pi * 0.09) ** -0.5, rel=0.01)
    assert solve_escape(FORCED, [0.5, 1.5], t=math.pi / 6).probability[500] == pytest.approx(0.5)
    ramp = system("x", drift=["2*t"], diffusion=[0.01], domain={"t": [0, 2]})
    assert simulate_escape(ramp, [0], [-1, 3], paths=20, t=1).time == pytest.approx([1], rel=0.02)


@pytest.mark.parametrize(
    ("learner", "design", "limit"),
    [
        (Quadrature(), {"starts": 300}, 0.02),
        (Quadrature(rule="gauss2"), {"starts": 300}, 0.02),
        (Quadrature(rule="simpson"), {"starts": 300}, 0.02),
        (KramersMoyal(lag=0.1), {"starts": 300}, 0.03),
        (Likelihood(lag=0.05), {"starts": 8000}, 0.08),
        (Spinode(steps=4), {"starts": 60}, 0.02),
    ],
    ids=["gauss3", "gauss2", "simpson", "kramers_moyal", "likelihood", "spinode"],
)
def test_a_learner_finds_the_forcing(learner, design, limit):
    errors = field_errors(FORCED, fit(FORCED, learner, horizon=0.4, **design).model)
    assert errors["drift_error"] < limit
    assert errors["covariance_error"] < 0.08


@pytest.mark.parametrize(
    ("learner", "noises"), [(Quadrature(), ["0.3*q"]), (SHNN(), None)], ids=str
)
def test_a_driven_hamiltonian_is_found(learner, noises):
    energy = "p^2/2 + q^2/2 - q*cos(t)"
    true = system("pq", hamiltonian=energy, noise_hamiltonians=noises, domain={"t": [0, 3]})
    model = fit(true, learner, starts=300, horizon=0.3).model
    assert max(hamiltonian_errors(true, model, true.box).values()) < 0.02


def test_a_clock_far_from_zero_costs_no_accuracy_and_adam_refuses_it():
    clock = {"t": [1.7e9, 1.7e9 + 3]}
    true = system("x", drift=["-x + 2*cos(2*t)"], diffusion=[0.3], domain=clock)
    data = observed(true, Quadrature(), starts=300, horizon=0.4)
    model = Quadrature().fit(data, true.structure, Training((Smooth(),))).model
    assert field_errors(true, model)["drift_error"] < 0.02
    with pytest.raises(SdeidError, match="optimizer=lm"):
        Quadrature().fit(data, true.structure, Training((Smooth(),), Adam()))


def test_an_ensemble_is_a_view_of_tracks_on_the_true_clock():
    tracks = observed(FORCED, Quadrature(), starts=5, paths=4)
    ensemble = Ensemble.of(tracks, timed=True)
    assert ensemble.states.data_ptr() == tracks.states.data_ptr()
    last = ensemble.with_inputs(ensemble.states[-1], ensemble.times[-1])
    torch.testing.assert_close(last.mT.flatten(1), tracks.points(slice(4, None, 5), timed=True))


def test_a_run_with_no_range_of_times_is_judged_over_its_data(with_system):
    keys = FORCED_FILE | {"domain": {"x": [-2, 2]}}
    options = "learner=spinode", "learner.steps=8", "design.paths=500", "sampler.budget=10"
    run = with_system(keys, *options, "sampler=variance", "plots=false")
    assert run.metrics["drift_error"] < 0.03
    assert run.metrics["frozen_at"] == pytest.approx(0.2, abs=0.03)


@pytest.mark.parametrize(
    ("learner", "design"),
    [
        (Quadrature(), Quadrature().design(Design(150, 30, 0.4), FORCED.structure)),
        (KramersMoyal(), Design(1000, 1, 0.4).evenly(20)),
        (Likelihood(), Design(1000, 1, 0.4).evenly(20)),
    ],
    ids=["gauss3", "kramers_moyal", "likelihood"],
)
def test_measured_tracks_are_fitted_on_their_own_clock(learner, design):
    tracks = observe(FORCED, random_points(FORCED.box, design.starts), design, Simulator(), (0,))
    measured = replace(tracks, times=tracks.times - 1, origin=1.0, design=None)
    model = learner.fit(measured, FORCED.structure, Training((Smooth(),))).model
    assert field_errors(FORCED, model)["drift_error"] < 0.07


def test_adam_finds_the_forcing():
    learner = KramersMoyal(lag=0.05)
    training = Training((MLP(),), Adam(epochs=150, learning_rate=0.01, batch_size=50))
    model = learner.fit(observed(FORCED, learner, starts=300), FORCED.structure, training).model
    assert field_errors(FORCED, model)["drift_error"] < 0.1


@pytest.mark.parametrize("method", ["rk4", "midpoint"])
def test_a_diverging_path_ends_and_leaves_the_others_alone(method):
    with pytest.warns(RuntimeWarning, match="50% of the paths diverged"):
        paths = system("x", drift=["x^3"]).simulate([[2.0], [0.5]], [0, 0.1, 0.5, 1], method=method)
    assert np.isnan(paths[:, 0, 0]).tolist() == [False, False, True, True]
    assert paths[-1, 1, 0] == pytest.approx(0.5**0.5, rel=1e-4)


@pytest.mark.parametrize("learner", [Quadrature(), Spinode()], ids=["gauss3", "spinode"])
def test_diverging_paths_stay_out_of_the_fit(learner):
    true = system("x", reach=2.5, drift=["x^3 - x"], diffusion=[0.2])
    data = observed(true, learner, starts=60, horizon=0.15)
    assert 0.1 < share_diverged(data) < 0.4
    model = learner.fit(data, true.structure, Training((Smooth(),))).model
    x = np.linspace(-1.5, 1.5, 31)[:, None]
    np.testing.assert_allclose(model.drift(x), x**3 - x, atol=0.08)
    np.testing.assert_allclose(model.covariance(x), 0.04, rtol=0.1)


def test_a_file_holds_shorter_tracks_where_paths_diverged(with_system):
    keys = {"states": ["x"], "drift": ["x^3"], "domain": {"x": [0.5, 2]}}
    options = "sampler=grid", "sampler.budget=2", "design.steps=10", "design.horizon=1"
    run = with_system(keys, "mode=simulate", *options)
    assert run.metrics["diverged"] == 0.5
    assert "50% of the paths diverged" in run.text
    table = pd.read_csv(run.folder / "trajectories.csv")
    assert sorted(table.groupby("track").size()) == [2, 11]
