import os
import shutil
import signal
import subprocess
import sys
import time

import numpy as np
import pandas as pd
import pytest
import torch
import torchsde
import yaml

import sdeid
from sdeid.runner.folders import CONF

QUICK = ("preset=smoke", "plots=false")
OWN_SYSTEM = """
states: [x]
parameters: {lambda: 1.0}
drift: {x: lambda * x - x^3}
diffusion: {x: 0.5}
domain: {x: [-2, 2]}
design: {horizon: 0.2}
"""


def figures(metrics):
    return {key: value for key, value in metrics.items() if isinstance(value, float)}


def test_kubo_meets_its_targets_and_writes_everything(kubo_run):
    assert kubo_run.metrics["eps_h0"] < 0.0025
    assert kubo_run.metrics["eps_h1"] < 0.003
    assert kubo_run.text.strip().endswith(str(kubo_run.folder))
    written = {str(path.relative_to(kubo_run.folder)) for path in kubo_run.folder.rglob("*.*")}
    names = "loss", "hamiltonians", "gradients", "paths", "energy", "symplectic"
    plots = {f"plots/{name}.png" for name in names}
    files = {"metrics.json", "history.csv", "config.yaml", "run.log", "model.safetensors"}
    assert written == plots | files | {"report.html"}


def test_a_loaded_model_serves_numpy_torch_and_torchsde(kubo_run):
    sde = sdeid.load(kubo_run.folder)
    x = np.array([[1.0, 0.0]])
    np.testing.assert_allclose(sde.drift(x), [[-0.045, 2]], atol=0.01)
    np.testing.assert_allclose(sde.covariance(x), [[[0, 0], [0, 0.09]]], atol=0.003)
    assert sde.hamiltonians(x).shape == (1, 2)
    assert sde.simulate(torch.ones(3, 2), [0, 0.5, 1]).dtype == torch.float32
    wiener = torchsde.BrownianInterval(
        0, 1, (4, 1), entropy=0, levy_area_approximation="space-time"
    )
    paths = torchsde.sdeint(sde, torch.ones(4, 2), torch.tensor([0.0, 1.0]), bm=wiener, dt=0.01)
    exact = (1 + 1j) * torch.exp(1j * (2 + wiener(0, 1)[:, 0] * sde.diffusion([1, 0])[1, 0]))
    assert (torch.view_as_complex(paths[-1]) - exact).abs().max() < 0.02
    with pytest.raises(sdeid.SdeidError, match=r"shape \(n, 2\)"):
        sde.drift(np.ones((4, 3)))


def test_evaluate_repeats_the_metrics_from_any_path(kubo_run, sdeid_command, tmp_path):
    moved = shutil.copytree(kubo_run.folder, tmp_path / "é (a=1, b)")
    again = sdeid_command("mode=evaluate", f"run={moved}", "plots=false")
    assert again.folder != moved
    assert figures(again.metrics).items() <= figures(kubo_run.metrics).items()
    assert "eps_h1" in again.metrics


def test_simulate_writes_tracks_of_a_system_or_a_model(kubo_run, sdeid_command):
    for source in ("system=kubo", f"run={kubo_run.folder}"):
        table = pd.read_csv(
            sdeid_command("mode=simulate", source, *QUICK).folder / "trajectories.csv"
        )
        assert list(table) == ["track", "t", "p", "q"]
        assert len(table) == 100 * 16 * 5
        assert np.hypot(table.p, table.q).groupby(table.track).std().max() < 0.02


def test_the_same_seed_gives_the_same_metrics_in_a_new_folder(sdeid_command):
    first, second, other = (sdeid_command(*QUICK, f"seed={seed}") for seed in (1, 1, 2))
    assert first.folder != second.folder
    assert figures(first.metrics) == figures(second.metrics) != figures(other.metrics)


def test_a_users_own_system_runs_with_overridden_parameters(sdeid_command, tmp_path):
    (tmp_path / "mine/system").mkdir(parents=True)
    (tmp_path / "mine/system/well.yaml").write_text(OWN_SYSTEM)
    run = sdeid_command("--config-dir", "mine", "system=well", "system.parameters.lambda=2")
    assert sdeid.load(run.folder).drift([1.0])[0] == pytest.approx(1, abs=0.05)
    (tmp_path / "mine/system/kubo.yaml").write_text(OWN_SYSTEM)
    assert "Rename it" in sdeid_command("--config-dir", "mine").text


def shipped_options():
    needs = {"learner=shnn": ["system=harmonic"], "optimizer=adam": ["optimizer.epochs=3"]}
    needs["model=formula"] = ["model.hamiltonian=a*(p^2+q^2)"]
    needs["model=torch"] = ["model.hamiltonian._target_=test_modules.Quadratic"]
    for file in sorted(CONF.glob("*/*.yaml")):
        option = f"{file.parent.name}={file.stem}"
        if file.parent.name not in ("preset", "experiment"):
            yield pytest.param([option, *needs.get(option, [])], id=option)


@pytest.mark.parametrize("options", list(shipped_options()))
def test_every_shipped_option_runs_at_smoke_size(sdeid_command, options):
    run = sdeid_command(*options, "preset=smoke")
    assert run.code == 0, run.text
    assert np.isfinite(run.metrics["rmse"])
    assert (run.folder / "report.html").exists()


@pytest.mark.parametrize(
    "learner", sorted({file.stem for file in CONF.glob("learner/*.yaml")} - {"transition"})
)
def test_every_published_loss_leads_towards_the_true_drift(sdeid_command, learner):
    system = "harmonic" if learner == "shnn" else "pendulum"
    sizes = ["sampler.budget=64", "design.paths=8", "simulation.step=0.01"]
    # The published rates take hundreds or thousands of epochs.
    hurried = ["optimizer.epochs=60", "optimizer.learning_rate=0.05"]
    brief = ["optimizer.epochs=15", "optimizer.learning_rate=0.01", "optimizer.patience=null"]
    sizes += brief if learner == "spinode" else hurried
    run = sdeid_command(
        f"system={system}", f"learner={learner}", "preset=paper", "plots=false", *sizes
    )
    assert run.metrics["drift_error"] < 0.6  # an untrained network's is from 0.74 to 1.13


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["system=kubbo"], "Did you mean 'kubo'"),
        (["lerner=gauss3"], "Did you mean 'learner'"),
        (["system.parameters.sigam=1"], "Did you mean 'system.parameters.sigma'"),
        (["+learner.typo=1"], "Unknown key 'learner.typo'"),
        (["+typo=1"], "Unknown key 'typo'"),
        (["mode=trian"], "Did you mean 'train'"),
        (["seed=abc"], "seed cannot be 'abc'"),
        (["seed=0,1"], "Add -m"),
        (["system.hamiltonian='p^2 + z'"], "Unknown name 'z'"),
        (["system.states=[p,q,r]", "+system.domain.r=[0,1]"], "even number of states"),
        (["evaluation.start=[1]"], "one number each for p, q"),
        (["sampler.budget=10000000000"], "GB of memory"),
        (["design.paths=1"], "design.paths is 1"),
        (["design.fractions=[1.0]"], "needs an observation at t = 0.11"),
        (["device=tpu"], "Unknown device"),
        (["mode=evaluate"], "needs a saved model"),
        (["mode=evaluate", "run=nowhere"], "no saved model"),
        (["learner=shnn"], "use learner=gauss3"),
        (["learner=likelihood", "system=harmonic"], "Use learner=gauss3"),
        (["model=mlp", "model.activation=tan"], "Did you mean 'tanh'"),
        (["learner=transition", "preset=paper"], "no published schedule"),
        (["learner=gauss3", "model=sparse"], "use learner=transition"),
        (["model=formula"], "Give model.hamiltonian"),
        (["dt=0.1"], "applies only with data="),
        (["order=2"], "applies only to learner=transition"),
        (["mode=suggest"], "Add data="),
        (["data=nowhere.csv"], "nowhere.csv"),
        ([f"sampler.budget={'9' * 400}"], "sampler.budget"),
    ],
    ids=str,
)
def test_bad_input_is_refused_before_any_work(sdeid_command, tmp_path, arguments, message):
    run = sdeid_command(*arguments)
    assert run.code
    assert message in run.text
    assert len(run.text) < 400 + len(arguments[0])
    assert not list(tmp_path.rglob("*.json"))


@pytest.mark.parametrize(
    "arguments",
    [
        ["system.hamiltonian='9*p*(1 + q^2)'"],
        ["model=smooth", "optimizer=adam", "optimizer.learning_rate=1e30", "optimizer.epochs=9"],
    ],
    ids=["simulation", "fit"],
)
def test_divergence_leaves_no_figures(sdeid_command, tmp_path, arguments):
    run = sdeid_command(*QUICK, *arguments, "hydra.run.dir=out")._replace(folder=tmp_path / "out")
    assert run.code
    assert "diverged" in run.text
    assert run.metrics["status"] == "failed"
    assert not figures(run.metrics)
    assert not (run.folder / "model.safetensors").exists()


def test_a_used_folder_is_never_overwritten(sdeid_command, tmp_path):
    (tmp_path / "out").mkdir()
    (tmp_path / "out/metrics.json").write_text("mine")
    assert "not empty" in sdeid_command(*QUICK, "hydra.run.dir=out").text
    assert [path.read_text() for path in (tmp_path / "out").iterdir()] == ["mine"]


@pytest.mark.parametrize("sweep", [False, True])
def test_a_refusal_removes_only_a_folder_that_it_made(sdeid_command, tmp_path, sweep):
    (tmp_path / "mine").mkdir()
    for name in ("mine", "new"):
        refused = ["-m", "seed=interval(0,1)", f"hydra.sweep.dir={name}"]
        assert sdeid_command(*(refused if sweep else ["mode=trian", f"hydra.run.dir={name}"])).code
    assert (tmp_path / "mine").is_dir()
    assert sweep or not (tmp_path / "new").exists()


def test_greek_names_serve_as_keys(sdeid_command, tmp_path):
    (tmp_path / "mine/system").mkdir(parents=True)
    greek = OWN_SYSTEM.replace("x", "θ").replace("lambda", "λ")
    (tmp_path / "mine/system/well.yaml").write_text(greek, encoding="utf-8")
    command = "-cd", "mine", "system=well", "mode=simulate", *QUICK
    keys = "system.parameters.λ=2", "system.domain={θ:[0,1]}", "system.drift.θ=-λ*θ"
    run = sdeid_command(*command, *keys)
    system = yaml.safe_load((run.folder / "config.yaml").read_text(encoding="utf-8"))["system"]
    assert [system[key] for key in ("parameters", "domain", "drift")] == [
        {"λ": 2},
        {"θ": [0, 1]},
        {"θ": "-λ*θ"},
    ]
    assert run.metrics["overrides"]["system.parameters.λ"] == "2"
    assert "Unknown key 'μ'" in sdeid_command(*command, "system.parameters.μ=2").code


def test_a_file_is_described_once_and_under_any_code_page(tmp_path):
    x = np.random.default_rng(0).normal(size=200).cumsum()
    pd.DataFrame({"θ": x, "note": "a"}).to_csv(tmp_path / "a.csv", sep=":", decimal=",")
    keys = "data=a.csv", "dt=1", "sep=:", "decimal=,", "model.drift={θ:a-k*θ}", *QUICK
    done = subprocess.run(
        [sys.executable, "-m", "sdeid", *keys],
        capture_output=True,
        encoding="cp1252",
        cwd=tmp_path,
        env=os.environ | {"PYTHONIOENCODING": "cp1252"},
    )
    assert done.returncode == 0, done.stderr
    assert (done.stdout + done.stderr).count("Left out column 'note'") == 1
    assert done.stdout.index("Left out") < done.stdout.index(r"f[\u03b8]")


def test_ctrl_c_keeps_the_history_and_the_best_model(kubo_run, tmp_path):
    arguments = [
        "preset=paper",
        "sampler.budget=50",
        "simulation.step=0.05",
        f"hydra.run.dir={tmp_path}",
    ]
    process = subprocess.Popen(
        [sys.executable, "-m", "sdeid", *arguments], stderr=subprocess.PIPE, text=True
    )
    log, deadline = tmp_path / "run.log", time.monotonic() + 120
    while not (log.exists() and "(adam)" in log.read_text()) and time.monotonic() < deadline:
        time.sleep(0.1)
    process.send_signal(signal.SIGINT)
    assert "Traceback" not in process.communicate(timeout=60)[1]
    assert process.returncode == 130
    metrics = kubo_run._replace(folder=tmp_path).metrics
    assert metrics["status"] == "interrupted"
    assert not figures(metrics)
    assert len(pd.read_csv(tmp_path / "history.csv")) > 0
    assert np.isfinite(sdeid.load(tmp_path).drift([1.0, 0.0])).all()


def test_help_does_not_import_torch():
    command = [sys.executable, "-X", "importtime", "-m", "sdeid", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "system: " in done.stdout
    assert "torch" not in done.stderr


def test_no_unit_of_time_is_assumed(sdeid_command, tmp_path):
    (tmp_path / "mine/system").mkdir(parents=True)
    fast = "{states: [P], drift: [5e4 * (1e5 - P)], diffusion: [300], domain: {P: [99995, 100005]}}"
    (tmp_path / "mine/system/fast.yaml").write_text(fast)
    for learner in ("gauss3", "likelihood"):
        run = sdeid_command("-cd", "mine", "system=fast", f"learner={learner}", "plots=false")
        assert max(run.metrics["drift_error"], run.metrics["covariance_error"]) < 0.07


def test_a_sweep_never_writes_into_a_runs_folder(kubo_run, sdeid_command):
    before = sorted(kubo_run.folder.rglob("*"))
    assert "is in use" in sdeid_command("-m", *QUICK, f"hydra.sweep.dir={kubo_run.folder}").text
    assert sorted(kubo_run.folder.rglob("*")) == before
