"""A system that is given by the user's own simulator."""

import json
import sys

import numpy as np
import pandas as pd
import pytest

import sdeid
from sdeid import SdeidError

SIMULATOR = '''
import numpy as np

CALLS, FAIL_AT = [], None


def decay(x0, times, u, rng, unit=1.0):
    """dx = (u − x) dt + 0.2 dW, exactly."""
    CALLS.append(len(x0))
    if len(CALLS) == FAIL_AT:
        raise RuntimeError("the licence expired")
    rows = [x0]
    for left in np.exp(-np.diff(times) / unit):
        noise = 0.2 * np.sqrt((1 - left**2) / 2) * rng.standard_normal(x0.shape)
        rows.append(u + (rows[-1] - u) * left + noise)
    return np.array(rows)


def fast(*arguments):
    return decay(*arguments, unit=1e-6)


def clock(x0, times, u, rng):
    return x0 + (times**2 - times[0] ** 2)[:, None, None]


def turning(x0, times, u, rng):
    return (x0 + 3 * times[:, None, None]) % (2 * np.pi)


def transposed(*arguments):
    return decay(*arguments).transpose(1, 0, 2)


def explosive(x0, *arguments):
    paths = decay(x0, *arguments)
    paths[-1, x0[:, 0] > 0] = np.nan
    return paths


def shifted(*arguments):
    return decay(*arguments) + 1


def silent(*arguments):
    pass
'''
SYSTEM = "states: [x]\ninputs: {u: 0}\nsimulator: rig.decay\ndomain: {x: [-2, 2], u: [-1, 1]}\n"
X = np.linspace(-1.5, 1.5, 7)[:, None]


@pytest.fixture
def command(sdeid_command, tmp_path, monkeypatch):
    (tmp_path / "rig.py").write_text(SIMULATOR)
    (tmp_path / "own/system").mkdir(parents=True)
    (tmp_path / "own/system/rig.yaml").write_text(SYSTEM)
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield lambda *keys: sdeid_command("--config-dir", "own", *keys)
    sys.modules.pop("rig", None)


@pytest.mark.parametrize(
    "keys",
    [
        ["sampler=variance", "sampler.budget=14", "plots=true"],
        ["learner=transition", "sampler.budget=30", "design.paths=20"],
        ["learner=spinode", "sampler.budget=20", "design.paths=200", "learner.steps=4"],
        ["learner=likelihood", "sampler.budget=3000", "learner.lag=0.03"],
    ],
)
def test_each_kind_of_learner_finds_the_drift(command, keys):
    run = command("system=rig", "plots=false", *keys)
    assert sdeid.load(run.folder).drift(X, u=0.5) == pytest.approx(0.5 - X, abs=0.15)
    assert run.metrics["held_out_error"] < 0.08
    assert "drift_error" not in run.metrics
    assert (run.folder / "plots/held_out.png").exists() == ("plots=true" in keys)


def test_held_out_starts_expose_a_poor_model(command):
    keys = "learner=kramers_moyal", "learner.corrected=false", "learner.lag=2", "sampler.budget=20"
    run = command("system=rig", "plots=false", "design.horizon=2", *keys)
    # That learner takes (1 − e⁻²) / 2 for the rate, which leaves e^−0.865 of x where e⁻² is right.
    expected = (np.exp(np.exp(-2) - 1) - np.exp(-2)) / (1 - np.exp(-2))
    assert run.metrics["held_out_error"] == pytest.approx(expected, abs=0.1)  # its G is vast too
    assert run.metrics["held_out_misfit"] > 100


def test_the_horizon_follows_the_simulators_unit_of_time(command, tmp_path):
    (tmp_path / "fast.yaml").write_text(SYSTEM.replace("decay", "fast"))
    slow, fast = (sdeid.system(n).natural_horizon() for n in ("own/system/rig.yaml", "fast.yaml"))
    assert 0.2 <= slow <= 0.8
    assert fast == pytest.approx(1e-6 * slow, rel=0.5)


def test_a_wrapped_angle_is_continued(command, tmp_path):
    text = "states: [x]\nsimulator: rig.turning\nangles: [x]\ndomain: {x: [-3.2, 3.2]}"
    (tmp_path / "turning.yaml").write_text(text)
    rig, times = sdeid.system("turning.yaml"), np.linspace(0, 5, 11)
    assert rig.simulate(X, times) == pytest.approx(X + 3 * times[:, None, None])
    with pytest.raises(SdeidError, match="too far between two times"):
        rig.simulate(X, [0, 1])


def test_a_count_of_noises_that_no_fit_imposes_is_refused(tmp_path):
    text = "states: [x, y]\nsimulator: rig.decay\nnoises: 1\ndomain: {x: [0, 1], y: [0, 1]}"
    (tmp_path / "one.yaml").write_text(text)
    with pytest.raises(SdeidError, match="cannot be imposed"):
        sdeid.system(str(tmp_path / "one.yaml"))


def test_a_simulator_gets_each_starts_own_times(command, tmp_path):
    text = "states: [x]\nsimulator: rig.clock\nnoises: 0\ndomain: {x: [0, 1], t: [2, 5]}"
    (tmp_path / "own/system/clock.yaml").write_text(text)
    run = command("system=clock", "mode=simulate", "sampler.budget=5", "design.horizon=1")
    table = pd.read_csv(run.folder / "trajectories.csv")
    assert table["t"].groupby(table["track"]).first().nunique() == 5
    assert (table["x"] - table["t"] ** 2).groupby(table["track"]).std().max() < 1e-4


def test_a_failed_run_resumes_without_repeating_a_call(command, tmp_path):
    keys = "system=rig", "sampler=random", "sampler.budget=14", "design.horizon=0.4", "plots=false"
    whole = command(*keys)
    rig = sys.modules["rig"]
    calls, rig.CALLS, rig.FAIL_AT = rig.CALLS, [], 4
    failed = command(*keys, "hydra.run.dir=again")
    assert failed.code
    assert "raised RuntimeError at line 11 of rig.py: the licence expired" in failed.text
    rig.CALLS, rig.FAIL_AT = [], None
    command(*keys, "hydra.run.dir=again")
    assert calls[3:] == rig.CALLS
    resumed = json.loads((tmp_path / "again/metrics.json").read_text())
    assert resumed["held_out_error"] == pytest.approx(whole.metrics["held_out_error"])


def test_a_saved_run_imports_its_simulator_only_if_the_command_names_it(command):
    run = command("system=rig", "sampler.budget=20", "plots=false")
    del sys.modules["rig"]
    saved = f"run={run.folder}", "plots=false"
    again = command("mode=evaluate", *saved)
    assert again.metrics["held_out_error"] == pytest.approx(run.metrics["held_out_error"])
    assert not command("mode=simulate", "sampler.budget=2", *saved).code
    assert "rig" not in sys.modules
    fresh = command("mode=evaluate", "system.simulator=rig.decay", "seed=1", *saved)
    assert sys.modules["rig"].CALLS
    assert fresh.metrics["held_out_error"] != run.metrics["held_out_error"]


@pytest.mark.parametrize(
    ("key", "message"),
    [
        ("system.simulator=rig.transposed", "Return real numbers of the shape (times, n, states)"),
        ("system.simulator=rig.silent", "returned NoneType"),
        ("system.simulator=rig.explosive", "returned NaN or infinity at t ="),
        ("system.simulator=rig.shifted", "did not return x0"),
        ("system.simulator=rig.missing", "Cannot import system.simulator"),
        ("+system.drift=[x]", "takes the place of system.drift"),
        ("sampler.residual=truth", "no true residual"),
        ("simulation.step=0.1", "takes its own steps"),
    ],
)
def test_mistakes_are_named(command, key, message):
    run = command("system=rig", "sampler.budget=10", key)
    assert run.code
    assert message in run.text


def test_from_python_a_simulator_has_paths_and_no_drift(command):
    rig = sdeid.system("own/system/rig.yaml")
    ends = rig.simulate(np.ones((4000, 1)), [0, 1], u=0.5)[-1]
    assert ends.mean() == pytest.approx(0.5 + 0.5 / np.e, abs=0.01)
    with pytest.raises(SdeidError, match="no drift"):
        rig.drift(X)
