import os
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
import scipy.signal
import yaml
from hydra import compose, initialize_config_dir

import sdeid
from sdeid.runner.folders import CONF
from sdeid.saving import write_table

QUICK = ("preset=smoke", "plots=false")


def summary(run):
    return pd.read_csv(run.folder / "summary.csv")


def test_a_sweep_summarises_and_overlays(sdeid_command):
    run = sdeid_command(
        "learner=gauss2,kramers_moyal", "-m", "seed=0,1", *QUICK, "sweep_plots=true"
    )
    assert run.code == 0
    table = summary(run)
    assert list(table.learner) == ["gauss2"] * 2 + ["kramers_moyal"] * 2
    assert f"{table.rmse[:2].mean():.3g} ± {table.rmse[:2].std():.2g}" in run.text
    assert {"metrics", "paths", "coefficients"} <= {p.stem for p in run.folder.glob("plots/*")}


def test_a_failed_job_is_a_row_and_the_others_finish(sdeid_command):
    run = sdeid_command("-m", "learner=shnn,gauss2", "system.parameters.sigma=0.1,0.2", *QUICK)
    assert run.code
    table = summary(run)
    assert list(table.status) == ["finished"] * 2 + ["failed"] * 2
    assert table.error[2:].str.contains("without noise").all()
    assert table.rmse[2:].isna().all()


def test_running_again_skips_only_the_finished_jobs(sdeid_command):
    first = sdeid_command("-m", "seed=0,1", *QUICK, "hydra.sweep.dir=again")
    kept, cut = (first.folder / name / "metrics.json" for name in summary(first).folder)
    stamp, before = kept.stat().st_mtime_ns, summary(first)
    cut.write_text('{"status": "running"}')
    second = sdeid_command("-m", "seed=0,1,2", *QUICK, "hydra.sweep.dir=again")
    assert second.text.count("finished earlier") == 1
    assert kept.stat().st_mtime_ns == stamp
    assert list(summary(second).rmse[:2]) == list(before.rmse)
    assert list(summary(second).status) == ["finished"] * 3


def test_learners_can_share_one_data_set(sdeid_command):
    learners = "learner=gauss3,simpson,kramers_moyal,likelihood"
    run = sdeid_command("-m", learners, "design=shared", "mode=simulate", *QUICK)
    assert len({path.read_bytes() for path in run.folder.glob("*/trajectories.csv")}) == 1
    table = summary(sdeid_command("-m", learners, "design=shared", *QUICK))
    assert list(table.n_observations) == [100 * 16 * 7] * 4


def test_a_job_returns_its_score(sdeid_command, monkeypatch):
    from sdeid.runner import job

    scores, run_job = [], job.run_job
    monkeypatch.setattr(job, "run_job", lambda config: scores.append(run_job(config)))
    run = sdeid_command("-m", "learner=gauss2,shnn", "score=eps_h1", *QUICK)
    assert scores == [pytest.approx(summary(run).eps_h1[0]), float("inf")]


def save_track(path, noise=1.0):
    kicks = noise * np.random.default_rng(0).normal(size=400)
    pd.DataFrame({"x": scipy.signal.lfilter([1], [1, -0.7], kicks)}).to_csv(path, index=False)


def test_a_sweep_fits_a_changed_file_again(sdeid_command, tmp_path):
    def run(noise):
        save_track(tmp_path / "a.csv", noise)
        done = sdeid_command("-m", "data=a*.csv", "dt=1", *QUICK, "hydra.sweep.dir=out")
        assert done.code == 0
        assert "1/1" in done.text
        table = summary(done).set_index("status")
        model = sdeid.load(done.folder / table.folder["finished"])
        return table, model.covariance([0.0]).item(), "finished earlier" in done.text

    _, variance, _ = run(1)
    table, changed, is_skipped = run(3)
    assert (changed, is_skipped) == (pytest.approx(9 * variance, rel=0.01), False)
    assert np.isnan(table.held_out_score["outdated"])
    assert run(1)[1:] == (variance, True)


@pytest.mark.parametrize("direction", ["minimize", "maximize"])
def test_a_sweeper_plugin_finds_the_better_model_of_a_file(sdeid_command, tmp_path, direction):
    save_track(tmp_path / "a.csv")
    run = sdeid_command(
        *("-m", "data=choice(a.csv)", "dt=1", "model.drift=choice(k*x**2, -k*x)", *QUICK),
        *("hydra/sweeper=optuna", "hydra/sweeper/sampler=grid", "hydra.sweeper.n_jobs=1"),
        f"hydra.sweeper.direction={direction}",
    )
    assert run.code == 0, run.text
    best = yaml.safe_load((run.folder / "optimization_results.yaml").read_text())
    scores = summary(run).set_index("model.drift").held_out_score
    assert best["best_params"]["model.drift"].strip("'") == scores.idxmax().strip("'") == "-k*x"
    assert abs(best["best_value"]) == pytest.approx(scores.max())


@pytest.mark.parametrize("launcher", ["joblib", "submitit_local"])
def test_launchers_give_the_same_results(sdeid_command, tmp_path, launcher):
    arguments = ["-m", "seed=0,1", "learner=gauss2,shnn", *QUICK]
    command = [sys.executable, "-m", "sdeid", *arguments, f"hydra/launcher={launcher}"]
    environment = {key: value for key, value in os.environ.items() if not key.startswith("HYDRA")}
    done = subprocess.run(
        [*command, "hydra.sweep.dir=out"], capture_output=True, text=True, env=environment
    )
    assert done.returncode == 1, done.stderr
    assert "Traceback" not in done.stderr
    launched, plain = pd.read_csv(tmp_path / "out/summary.csv"), summary(sdeid_command(*arguments))
    assert list(launched.status) == list(plain.status)
    assert list(launched.rmse[:2]) == pytest.approx(list(plain.rmse[:2]), rel=0.05)


@pytest.mark.parametrize("name", [file.stem for file in sorted(CONF.glob("experiment/*.yaml"))])
def test_every_experiment_runs_at_smoke_size(sdeid_command, name):
    with initialize_config_dir(str(CONF), version_base="1.3"):
        swept = compose(
            "config", [f"experiment={name}"], return_hydra_config=True
        ).hydra.sweeper.params
    # Two learners or samplers, and one value of every other key, exercise the same code.
    firsts = {key: str(values).split(",") for key, values in swept.items() if key != "preset"}
    firsts = {k: v[-2:] if k in ("learner", "sampler") else v[:1] for k, v in firsts.items()}
    fewer = [f"{key}={0 if key == 'seed' else ','.join(v)}" for key, v in firsts.items()]
    if name.startswith("fewshot"):  # each job's own figures are slow, and have tests of their own
        fewer += ["plots=false", "sweep_plots=true"]
    if name == "fewshot_density":
        fewer += ["evaluation.density.scan=0", "evaluation.density.at.D2=[0.05]"]
    run = sdeid_command(f"experiment={name}", "preset=smoke", *fewer)
    assert run.code == 0, run.text
    assert len(summary(run)) > 1
    assert (run.folder / "plots/metrics.png").exists()


def test_text_never_becomes_a_spreadsheet_formula(tmp_path):
    write_table(pd.DataFrame({"=a": ["=1+1", "-0.5", "-x"], "b": [-1, 2, 3]}), tmp_path / "t.csv")
    assert (tmp_path / "t.csv").read_text().split() == ["'=a,b", "'=1+1,-1", "-0.5,2", "'-x,3"]
