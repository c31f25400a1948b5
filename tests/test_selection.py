"""The selector's decisions: on made-up candidates, and on recordings that need a part or do not."""

import json
import re
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import scipy.signal
from helpers import system

import sdeid
from sdeid.errors import Diverged
from sdeid.models.printing import constants
from sdeid.optim.selector import Candidate, Selector


def select(*offers):
    """Each offer is a name, a promise, and the criterion that its fit reaches or an error."""

    def fitted(outcome):
        if isinstance(outcome, Exception):
            raise outcome
        return SimpleNamespace(criterion=outcome)

    def propose(fit):
        return [Candidate(name, promise, lambda c=c: fitted(c)) for name, promise, c in offers]

    selector = Selector()
    best = selector.select(SimpleNamespace(criterion=0), propose)
    return best.criterion, [(trial.name, trial.gain, trial.accepted) for trial in selector.trials]


def test_a_candidate_that_raises_the_criterion_is_never_taken_nor_tried_again():
    criterion, trials = select(("boastful", 100, 5), ("modest", 10, -8))
    assert criterion == -8
    assert trials == [("boastful", -5, False), ("modest", 8, True), ("modest", 0, False)]


def test_a_round_goes_on_only_while_a_candidate_promises_more_than_has_been_delivered():
    _, trials = select(("a", 100, -20), ("b", 50, -40), ("c", 30, -41), ("idle", 0, -999))
    assert trials[:2] == [("a", 20, False), ("b", 40, True)]
    assert "idle" not in [name for name, _, _ in trials]


def test_a_diverging_candidate_loses_and_any_other_error_is_the_users_to_see():
    assert select(("wild", 9, Diverged())) == (0, [("wild", None, False)])
    with pytest.raises(sdeid.SdeidError, match="memory"):
        select(("huge", 9, sdeid.SdeidError("memory")))


def taken(sde):
    return [trial["name"] for trial in sde.summary["candidates"] if trial["accepted"]]


def relaxing(times, rng, rate=1.0, G=0.5):
    """Exact samples of an Ornstein–Uhlenbeck process."""
    keep, x = np.exp(-rate * np.diff(times)), rng.normal(size=len(times))
    for k, share in enumerate(keep, 1):
        x[k] = share * x[k - 1] + np.sqrt(1 - share**2) * x[k]
    return x * np.sqrt(G / 2 / rate)


def recording(true, times, tracks=1, start=0.0, seed=0):
    paths = true.simulate(np.full((tracks, 1), start), times, seed, step=np.diff(times).min())
    columns = {"track": np.arange(tracks).repeat(len(times)), "t": np.tile(times, tracks)}
    return pd.DataFrame(columns | {"x": paths[..., 0].T.ravel()})


def drift_error(sde, true, table):
    x, t = table[["x"]].to_numpy(), table.t.to_numpy()
    return np.linalg.norm(sde.drift(x, t=t) - true.drift(x, t=t)) / np.linalg.norm(
        true.drift(x, t=t)
    )


def test_plain_recordings_get_no_part_and_intervals_that_cover():
    covered, extras = [], 0
    for seed in range(60):
        kicks = np.random.default_rng(seed).normal(size=1500) * np.sqrt(1 - np.exp(-0.6))
        sde = sdeid.fit(scipy.signal.lfilter([1], [1, -np.exp(-0.3)], kicks), 0.3)
        found = {(c.equation, c.term): c for c in constants(sde)}
        truth = {("f[x]", "x"): -1, ("G[x,x]", "1"): 2}
        covered += [
            key in found and found[key].low < v < found[key].high for key, v in truth.items()
        ]
        extras += bool(taken(sde)) or len(found) > 2
    assert 0.9 <= np.mean(covered) < 1
    assert extras <= 3


@pytest.fixture(scope="module")
def forced():
    true = system(
        "x", drift=["-(1 + 0.5*sin(2*pi*t/5.7 + 1))*x + cos(2*pi*t/5.7)"], diffusion=[0.5]
    )
    return true, recording(true, 300 + 0.1 * np.arange(1500), tracks=6)


def test_a_period_is_found_on_the_files_own_clock_and_saved(forced, tmp_path):
    true, table = forced
    sde = sdeid.fit(table)
    assert abs(sde.summary["period"] - 5.7) < 3 * sde.summary["period_error"] < 0.02
    assert drift_error(sde, true, table) < 0.13
    assert not sde.summary["problems"]
    sdeid.save(sde, tmp_path / "model")
    again = sdeid.load(tmp_path / "model")
    assert again.summary == sde.summary
    assert again.drift([0.3], t=401.0) == sde.drift([0.3], t=401.0)
    with pytest.raises(sdeid.SdeidError, match="depends on time"):
        sde.drift([0.3])


@pytest.mark.parametrize(
    "keys",
    [
        {"period": 5.7},
        {"model": "smooth"},
        {"drift": "-(k + a*sin(w*t + p))*x + b*cos(w*t)", "diffusion": "s"},
    ],
    ids=["given", "smooth", "formula"],
)
def test_every_model_can_follow_a_forcing(forced, keys):
    true, table = forced
    assert drift_error(sdeid.fit(table, **keys), true, table) < 0.13


def test_a_period_that_is_ruled_out_fails_the_verdict(forced):
    with pytest.warns(sdeid.FitWarning, match="does not fit"):
        sde = sdeid.fit(forced[1], period=False, order=1, exposure=0)
    assert not sde.structure.timed
    assert "does not fit" in str(sde)


@pytest.mark.parametrize(
    ("drift", "period"),
    [
        ("-x + 0.5*sin(2*pi*t/190)", 190),  # two cycles in the record
        ("-x + 6*sin(2*pi*t/3.1)", 3.1),  # far stronger than the noise
        ("-(1 + 0.8*sin(2*pi*t/9))*x", 9),  # in the rate alone
    ],
)
def test_a_forcing_is_found_whatever_its_length_strength_and_place(drift, period):
    true = system("x", drift=[drift], diffusion=[0.5])
    table = recording(true, 0.1 * np.arange(4000), tracks=3)
    sde = sdeid.fit(table)
    assert sde.summary["period"] == pytest.approx(period, rel=0.05)
    assert drift_error(sde, true, table) < 0.15


def test_a_resonance_is_no_forcing():
    kicks = np.random.default_rng(0).normal(size=4000)
    ringing = scipy.signal.lfilter([1], [1, -2 * 0.98 * np.cos(0.4), 0.98**2], kicks)
    with pytest.warns(sdeid.FitWarning, match="memory"):
        assert not sdeid.fit(ringing, 0.1, order=1, exposure=0).summary["period"]


def test_a_channel_that_is_sampled_slowly_is_fitted():
    times, rng = 0.1 * np.arange(6000), np.random.default_rng(0)
    table = pd.DataFrame({"t": times, "x": relaxing(times, rng), "y": relaxing(times, rng)})
    sde = sdeid.fit(table.assign(x=table.x.where(table.index % 5 == 0)))
    assert sde.drift([[0.5, 0.5]])[0] == pytest.approx(-0.5, rel=0.2)
    assert sde.covariance([[0.0, 0.0]])[0].diagonal() == pytest.approx(0.5, rel=0.15)


def test_a_year_is_recognised_in_dates():
    days = pd.date_range("1990-01-01", periods=4000)
    season = np.sin(2 * np.pi * (days - pd.Timestamp("1970-01-01")).days / 365.2425)
    kicks = np.random.default_rng(0).normal(size=len(days))
    sde = sdeid.fit(pd.Series(scipy.signal.lfilter([1], [1, -0.8], kicks + season), days, name="x"))
    assert sde.summary["period"] == pytest.approx(365.2425, rel=1e-12)
    spring, autumn = sde.drift([[0.0], [0.0]], t=["1995-04-02", "1995-10-01"])[:, 0]
    assert [spring, autumn] == pytest.approx([1.12, -1.12], abs=0.12)


def test_a_trend_is_a_candidate_and_wandering_is_none():
    times, rng = 0.2 * np.arange(5000), np.random.default_rng(0)
    x = relaxing(times, rng)
    sde = sdeid.fit(pd.DataFrame({"t": times, "x": x + times / 500}))
    assert taken(sde) == ["trend"]
    assert sde.drift([[0.0], [2.0]], t=[0, 1000]) == pytest.approx(np.zeros((2, 1)), abs=0.15)
    slow = relaxing(times, rng, rate=0.02, G=0.01)
    assert not sdeid.fit(x + slow, 0.2).structure.timed


@pytest.mark.parametrize("turn", [2 * np.pi, 360, 11.3])
def test_an_unwrapped_angle_is_noticed_in_any_unit(turn):
    true = system("x", drift=["0.9 - 1.2*sin(x)"], diffusion=[0.9])
    table = recording(true, 0.1 * np.arange(1500), tracks=8)
    sde, unit = sdeid.fit(table.assign(x=table.x * turn / 2 / np.pi)), turn / 2 / np.pi
    assert sde.summary["periodic"] == {"x": pytest.approx(turn, rel=5e-3)}
    x = table[["x"]].to_numpy()[::50]
    assert np.sqrt(np.mean((sde.drift(x * unit) / unit - true.drift(x)) ** 2)) < 0.12


def test_a_box_of_any_size_is_unwrapped():
    walk = np.random.default_rng(0).normal(size=(20, 1000, 1)).cumsum(1) * 0.3
    sde = sdeid.fit(walk % 7.5, 1)
    assert sde.summary["periodic"] == {"x": 7.5}
    assert sde.theta().tolist() == pytest.approx([0.09], rel=0.03)


@pytest.mark.parametrize("seed", range(4))
def test_growth_over_many_decades_keeps_its_noise_and_its_rows(seed):
    x = np.exp((0.006 + 0.06 * np.random.default_rng(seed).normal(size=3000)).cumsum())
    sde = sdeid.fit(x, 0.01)
    np.testing.assert_allclose(sde.covariance(x[:, None])[:, 0, 0], 0.36 * x**2, rtol=0.1)
    assert sde.summary["n_observations"] == len(x) - 1
    assert not sde.summary["problems"]


def test_a_polynomial_noise_is_positive_at_every_row():
    true = system("x", drift=["-x"], diffusion=["exp(-x^2) + 0.05"])
    table = recording(true, 0.02 * np.arange(500), tracks=20, start=2.0)
    sde = sdeid.fit(table, model="sparse", regimes=0, volatility=False, jumps=False, vary=False)
    assert sde.covariance(table[["x"]].to_numpy()).min() > 0


def test_a_confined_recording_gives_a_confined_model():
    true = system("x", drift=["-tanh(3*x)"], diffusion=[1])
    tables = recording(true, 0.1 * np.arange(3000), tracks=5).groupby("track")
    fits = [sdeid.fit(table[["t", "x"]]) for _, table in tables]
    assert any(sde.summary["candidates"] for sde in fits)
    for sde in fits:
        assert np.abs(sde.simulate(np.zeros((200, 1)), [0, 100], step=0.1)).max() < 20


@pytest.mark.parametrize(("rate", "every"), [(0.2, 3.0), (20.0, 500.0)], ids=["slow", "forgotten"])
def test_a_long_gap_counts_for_what_it_still_shows(rate, every):
    times = (every * np.arange(800)[:, None] + np.arange(8) / 100).ravel()
    sde = sdeid.fit(
        pd.DataFrame({"t": times, "x": relaxing(times, np.random.default_rng(0), rate)})
    )
    assert sde.theta().tolist() == pytest.approx([-rate, 0.5], rel=0.2)
    assert not sde.summary["problems"]


def test_a_run_lists_its_candidates_and_python_holds_all_of_its_metrics(sdeid_command, forced):
    forced[1].to_csv("forced.csv", index=False)
    run = sdeid_command("data=forced.csv")
    assert "forced with a period" in run.text
    assert re.search(r"period 5\.\d+: \+[\d.]+, taken", run.text)
    assert ", taken" in (run.folder / "report.html").read_text()
    assert sdeid.load(run.folder).summary == run.metrics
    summary = json.loads(json.dumps(sdeid.fit("forced.csv").summary))
    assert set(summary) == set(run.metrics)
    assert summary["equations"] == run.metrics["equations"]
