"""Whole commands on files."""

import numpy as np
import pandas as pd
import pytest
from helpers import recorded

import sdeid
from sdeid.models.printing import equations
from sdeid.sde import formulas

RIG = """
states: [x]
drift: [x - x^3]
diffusion: [0.4]
domain: {x: [-2, 2]}
design: {horizon: 0.2}
"""


@pytest.fixture
def well(tmp_path):
    recorded("well_coarse", tracks=8)[1].to_csv(tmp_path / "well (a=1, é).csv", index=False)
    return "data=well (a=1, é).csv"


@pytest.mark.parametrize(
    ("case", "options"),
    [
        ("well_coarse", []),
        ("well_coarse", ["model.drift=a*x - b*x^3", "model.diffusion=sqrt(c + d*x**2)"]),
        ("duffing_positions", ["order=2"]),
        ("lorenz", []),
    ],
    ids=["sparse", "formula", "second order", "three states"],
)
def test_the_printed_the_saved_and_the_exported_equation_agree(
    sdeid_command, tmp_path, case, options
):
    _, table, visited = recorded(case, tracks=5, points=1000)
    table.to_csv(tmp_path / "a.csv", index=False)
    run = sdeid_command("data=a.csv", "plots=false", *options)
    saved, exported = sdeid.load(run.folder), sdeid.system(run.folder / "conf/system/fitted.yaml")
    x, states = visited[::500], saved.structure.states
    np.testing.assert_allclose(exported.drift(x), saved.drift(x), rtol=1e-10, atol=1e-12)
    np.testing.assert_allclose(exported.covariance(x), saved.covariance(x), rtol=1e-10, atol=1e-12)
    for j, state in enumerate(states):
        printed = run.metrics["equations"][f"f[{state}]"]
        assert f"f[{state}] = {printed}" in run.text
        value = formulas.read(printed, states).subs(
            zip(map(formulas.symbol, states), x[1], strict=True)
        )
        assert float(value) == pytest.approx(saved.drift(x[1])[j], rel=1e-3, abs=1e-4)
    again = sdeid_command(
        "-cd", run.folder / "conf", "system=fitted", "preset=smoke", "plots=false"
    )
    assert again.code == 0, again.text


def test_a_run_on_a_file_reports_reopens_and_simulates(sdeid_command, well, tmp_path):
    run = sdeid_command(well)
    figures = {"recording", "landscape", "forecast", "rates", "long_run", "residuals"}
    assert {path.stem for path in run.folder.glob("plots/*")} == figures
    assert run.metrics["verdict"] in (run.folder / "report.html").read_text()
    assert run.metrics["held_out_score"] > 0.05
    wells = run.metrics["stable_states"]
    assert [entry["state"][0] for entry in wells] == pytest.approx([-1, 1], abs=0.05)
    assert wells[0]["escape_time"] == pytest.approx(19, rel=0.25)
    assert equations(sdeid.fit(tmp_path / well[5:])) == run.metrics["equations"]

    again = sdeid_command("mode=evaluate", f"run={run.folder}", "plots=false").metrics
    assert again["held_out_score"] == run.metrics["held_out_score"]
    simulated = sdeid_command("mode=simulate", f"run={run.folder}", "simulation.step=0.125")
    copy = simulated.folder / "trajectories.csv"
    other = sdeid_command("mode=evaluate", f"run={run.folder}", f"data={copy}", "plots=false")
    assert other.metrics["n_observations"] == 20_000
    assert other.metrics["misfit"] == pytest.approx(1, abs=0.05)


@pytest.mark.parametrize("learner", ["gauss3", "simpson", "spinode", "kramers_moyal", "likelihood"])
def test_every_learner_takes_a_file_of_its_own_design(sdeid_command, tmp_path, learner):
    (tmp_path / "mine/system").mkdir(parents=True)
    (tmp_path / "mine/system/rig.yaml").write_text(RIG)
    chosen = "-cd", "mine", "system=rig", f"learner={learner}"
    sizes = ("design.paths=100", "sampler.budget=100") * (learner != "likelihood")
    file = sdeid_command(*chosen, "mode=simulate", *sizes).folder / "trajectories.csv"
    metrics = sdeid_command(*chosen, f"data={file}", "plots=false").metrics
    assert metrics["drift_error"] < 0.2
    assert metrics["covariance_error"] < 0.1


def test_long_tracks_suit_the_short_step_learners_and_are_refused_by_the_others():
    case, table, visited = recorded("well_fine", tracks=10)
    for learner in ("likelihood", "kramers_moyal"):
        sde = sdeid.fit(table, learner=learner)
        drift, noise = case.errors(sde.drift, sde.covariance, visited)
        assert drift < 0.25
        assert noise < 0.05
    with pytest.raises(sdeid.SdeidError, match="use learner=transition"):
        sdeid.fit(table, learner="gauss3")


@pytest.mark.parametrize("sampler", ["variance", "rmas"])
def test_a_campaign_through_files_alone_improves_the_model(sdeid_command, tmp_path, sampler):
    (tmp_path / "mine/system").mkdir(parents=True)
    (tmp_path / "mine/system/rig.yaml").write_text(RIG)
    starts, line, errors = tmp_path / "first.csv", np.linspace(-2, 2, 21)[:, None], []
    starts.write_text("x\n-0.3\n0\n0.3\n")
    for number in range(3):
        rig = "-cd", "mine", "system=rig", "mode=simulate", "design.paths=50"
        sdeid_command(*rig, f"starts={starts}", f"hydra.run.dir=lab/{number}")
        run = sdeid_command(
            "mode=suggest", "data=lab/*/trajectories.csv", "domain={x:[-2,2]}",
            f"sampler={sampler}", f"plots={not number}",
        )  # fmt: skip
        starts = run.folder / "next_starts.csv"
        assert pd.read_csv(starts).x.between(-2, 2).all()
        errors.append(np.std(sdeid.load(run.folder).drift(line) - (line - line**3)))
    assert errors[-1] < min(0.3, errors[0] / 3)


def test_column_names_stay_text_everywhere(sdeid_command, tmp_path):
    names = {"x": "=cmd|<script>$\\frac{$", "y": "<b>$y$ (µm)"}
    recorded("hopf_large", tracks=2, points=1000)[1].rename(columns=names).to_csv(
        tmp_path / "a.csv", index=False
    )
    run = sdeid_command("data=a.csv")
    page = (run.folder / "report.html").read_text()
    assert "&lt;script&gt;" in page
    assert "<script>" not in page
    assert "<b>" not in page
    for mode in (["mode=suggest", "data=a.csv"], ["mode=simulate", f"run={run.folder}"]):
        for file in sdeid_command(*mode).folder.glob("*.csv"):
            assert not any(name[0] in "=+-@" for name in pd.read_csv(file))


def test_a_sweep_over_files_and_models_is_summarised(sdeid_command, tmp_path):
    for seed in range(2):
        recorded("ou", seed, tracks=2)[1].to_csv(tmp_path / f"{seed}.csv", index=False)
    run = sdeid_command(
        "-m", "data=0.csv,1.csv", "model=sparse,smooth", "plots=false", "sweep_plots=true"
    )
    assert run.code == 0, run.text
    summary = pd.read_csv(run.folder / "summary.csv")
    assert (summary.held_out_score > 0).sum() == 4
    assert set(summary.problems) == {"none"}
    assert "problems" in run.text


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ("order=3", "order is 3"),
        ("exposure=2", "longer than the step"),
        ("angles=[y]", "Unknown state in angles"),
        ("hamiltonian=true", "even number of states"),
        ("measurement_noise=[1,2]", "one for each state"),
        ("model.drift=a*y", "Unknown state"),
        ("model.terms=[log(x)]", "not finite over the data"),
        ("sampler=rmas", "applies only to simulations"),
        ("system=kubo", "Set columns.state"),
    ],
)
def test_a_bad_option_is_named(sdeid_command, well, option, message):
    run = sdeid_command(well, option)
    assert run.code
    assert message in run.text
    assert "Traceback" not in run.text


def test_the_smallest_file_allowed_gets_a_report(sdeid_command, tmp_path):
    recorded("ou", tracks=1, points=22)[1].to_csv(tmp_path / "a.csv", index=False)
    run = sdeid_command("data=a.csv")
    assert "few rows" in run.metrics["verdict"]
    assert run.metrics["held_out_score"] is None


def test_a_saved_model_is_scored_on_new_data_as_it_is(sdeid_command, tmp_path):
    table = recorded("ou", tracks=2)[1]
    table.to_csv(tmp_path / "a.csv", index=False)
    table.assign(x=3 * table.x).to_csv(tmp_path / "b.csv", index=False)
    run = sdeid_command("data=a.csv", "plots=false").folder
    metrics = sdeid_command("mode=evaluate", f"run={run}", "data=b.csv", "plots=false").metrics
    assert metrics["held_out_score"] == pytest.approx(np.log(3) + 0.5 - 4.5, abs=0.3)
