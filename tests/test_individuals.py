"""Constants that differ between tracks."""

import numpy as np
import pandas as pd
import pytest
import torch
from scipy import integrate, stats

import sdeid
from sdeid.analysis.individuals import draw_parameters
from sdeid.data.measurements import Measurements, Source
from sdeid.statespace.mixed_model import MixedModel, Sites

GROUPED = {"drift": "-k*x", "diffusion": "s", "vary": ["k"], "columns": {"group": "condition"}}


def traps(rng, rates, rows, step=0.05, noise=1.0):
    """Exact stationary samples of dx = −rate x dt + √noise dW, one track a row."""
    x, kept = rng.standard_normal((len(rates), rows)), np.exp(-rates * step)
    for k in range(1, rows):
        x[:, k] = kept * x[:, k - 1] + np.sqrt(1 - kept**2) * x[:, k]
    return x * np.sqrt(noise / (2 * rates))[:, None]


def table(x, step=0.05, **columns):
    tracks, rows = x.shape
    frame = {"track": np.arange(tracks).repeat(rows), "t": np.tile(step * np.arange(rows), tracks)}
    return pd.DataFrame(frame | {"x": x.ravel()} | {k: v.repeat(rows) for k, v in columns.items()})


@pytest.fixture(scope="module")
def beads():
    rng, treated = np.random.default_rng(0), np.arange(24) % 2
    rates = 2 * 1.5**treated * np.exp(0.3 * rng.standard_normal(24))
    data = table(traps(rng, rates, 1000), condition=np.where(treated, "treated", "control"))
    return data, rates, sdeid.fit(data, **GROUPED)


def test_a_balanced_mixed_model_is_the_analysis_of_variance():
    estimates = torch.randn(12, 1, generator=torch.Generator().manual_seed(0)).double() + 3
    zeros, precision = torch.zeros_like(estimates), 4.0
    curvatures = torch.full_like(estimates, precision)[..., None]
    sites = Sites(zeros, -precision * estimates, curvatures, zeros[0] + 1e-9)
    model = MixedModel(sites, zeros[..., None][..., :0], zeros[0, :0], zeros[:1], zeros).fitted()
    assert float(model.covariance) == pytest.approx(
        float(estimates.var()) - 1 / precision, rel=0.03
    )


def test_the_marginal_loss_of_a_skewed_posterior_is_its_integral():
    gradient, information, spread = 0.8, 1.5, 0.6
    one = torch.ones(1, 1, dtype=torch.float64)
    sites = Sites(0 * one, gradient * one, information * one[None], one[0])
    model = MixedModel(sites, one[..., None][..., :0], one[0, :0], spread**2 * one, 0 * one)

    def moment(power):
        def density(u):
            w = np.expm1(u)
            return np.exp(-gradient * w - information * w**2 / 2) * stats.norm.pdf(u, 0, spread)

        return integrate.quad(lambda u: u**power * density(u), -6, 4)[0]

    assert float(model.losses) == pytest.approx(-np.log(moment(0)), abs=2e-3)
    assert float(model.moments[0]) == pytest.approx(moment(1) / moment(0), abs=3e-3)


def test_the_criterion_is_the_exact_marginal_likelihood_of_individual_velocities():
    rng, step, rows = np.random.default_rng(1), 0.1, 40
    moves = step * rng.normal(1, 0.8, (50, 1)) + step**0.5 * rng.standard_normal((50, rows))
    data = table(np.pad(moves.cumsum(1), ((0, 0), (1, 0))), step)
    keys = {"drift": "c", "diffusion": "s", "trend": False, "regimes": 0, "period": False}
    with pytest.warns(sdeid.FitWarning):
        pooled = sdeid.fit(data, vary=False, **keys)
    fit = sdeid.fit(data, vary="c", **keys)

    within, between = moves.var(1, ddof=1).mean(), moves.mean(1).var(ddof=1)
    covariance = within * np.eye(rows) + between - within / rows
    gain = stats.multivariate_normal(np.full(rows, moves.mean()), covariance).logpdf(moves).sum()
    gain -= stats.norm(moves.mean(), moves.std()).logpdf(moves).sum()
    penalty = stats.norm.isf(0.0005) ** 2 / 2
    assert pooled.estimate.criterion - fit.estimate.criterion == pytest.approx(
        gain - penalty, abs=1
    )

    spread, mean = fit.summary["spread"]["c"], fit.summary["constants"][0]
    assert not spread["of_logarithm"]
    assert spread["value"] == pytest.approx((between - within / rows) ** 0.5 / step, rel=0.02)
    students = stats.ttest_1samp(moves.mean(1) / step, 0).confidence_interval()
    assert (mean["low"], mean["high"]) == pytest.approx(tuple(students), abs=0.005)


def test_each_track_gets_its_constant_and_the_groups_a_t_test(beads):
    _, rates, fit = beads
    tracks, treated = fit.per_track, fit.groups.iloc[1]
    assert list(tracks.track) == [str(k) for k in range(24)]
    assert np.sqrt(np.mean(np.log(tracks.k / rates) ** 2)) < 0.15
    assert ((tracks.k_low < rates) & (rates < tracks.k_high)).mean() > 0.85
    known = stats.ttest_ind(np.log(rates[1::2]), np.log(rates[::2])).confidence_interval()
    ends = np.log([treated.k_ratio_low, treated.k_ratio_high])
    assert ends == pytest.approx(tuple(known), abs=0.1)
    assert fit.summary["spread"]["k"]["low"] < 0.3 < fit.summary["spread"]["k"]["high"]
    assert not fit.summary["problems"]


def test_a_spread_is_found_unasked_and_no_term_stands_in_for_it(beads):
    data = beads[0].assign(dose=beads[0].track // 2 % 2).drop(columns="condition")
    fit = sdeid.fit(data, columns={"inputs": ["dose"]})
    assert [f.library for f in fit.model.functions()] == [("x",), ("1",)]
    assert list(fit.summary["spread"]) == ["x in f[x]"]
    assert "The coefficient of x in f[x] differs between the tracks" in str(fit)


def test_tracks_that_are_alike_get_no_spread():
    fit = sdeid.fit(table(traps(np.random.default_rng(2), np.full(30, 2.0), 300)))
    assert (fit.summary["spread"], fit.per_track, fit.summary["candidates"]) == ({}, None, [])


def test_thousands_of_short_tracks_give_the_median_and_the_spread_of_their_noise():
    rng = np.random.default_rng(3)
    moves = np.exp(0.3 * rng.standard_normal((2000, 1))) * rng.standard_normal((2000, 9))
    fit = sdeid.fit(table(moves.cumsum(1), 1.0), drift="0*x", diffusion="s", vary=["s"])
    assert fit.summary["constants"][0]["value"] == pytest.approx(1, abs=0.025)
    assert fit.summary["spread"]["s"]["value"] == pytest.approx(0.3, abs=0.02)


def test_traps_at_different_places_and_of_different_stiffness_under_measurement_noise():
    rng = np.random.default_rng(4)
    rates, centres = 2 * np.exp(0.4 * rng.standard_normal(12)), rng.normal(0, 4, 12)
    x = traps(rng, rates, 600) + centres[:, None]
    data = table(x + 0.1 * rng.standard_normal(x.shape))
    fit = sdeid.fit(data, drift="-k*(x - m)", vary=["k", "m"], measurement_noise=0.1)
    assert fit.per_track.m.to_numpy() == pytest.approx(centres, abs=0.6)
    assert np.sqrt(np.mean(np.log(fit.per_track.k / rates) ** 2)) < 0.25
    smoothed = fit.smooth(data)
    assert ((smoothed.x - x.ravel()) / smoothed.x_sd).std() == pytest.approx(1, abs=0.05)


def test_a_saved_model_gives_a_new_track_its_own_constant(beads, tmp_path):
    sdeid.save(beads[2], tmp_path / "model")
    fit = sdeid.load(tmp_path / "model")
    assert fit.summary == beads[2].summary
    pd.testing.assert_frame_equal(fit.groups, beads[2].groups)

    x = traps(np.random.default_rng(5), np.array([4.5]), 8000)[0]
    typical, generator = fit.state_space.theta().repeat(2000, 1), torch.Generator().manual_seed(0)
    whole, logs = Measurements.of(Source(x, 0.05), fit.recorded).tracks, {}
    for rows in (3, 8000):
        track = whole.among(torch.arange(rows), whole.first[:rows])
        logs[rows] = draw_parameters(fit.state_space, track, typical, generator)[1][:, 0].log()
    own = -np.log(x[1:] @ x[:-1] / (x[:-1] @ x[:-1])) / 0.05
    assert float(logs[8000].mean()) == pytest.approx(np.log(own), abs=0.03)
    assert float(logs[8000].std()) == pytest.approx((2 / 4.5 / 400) ** 0.5, rel=0.25)
    assert float(logs[3].std()) == pytest.approx(np.log(beads[1]).std(), rel=0.2)


@pytest.mark.parametrize(
    ("rows", "keys", "message"),
    [
        (2000, {"vary": ["k"]}, "your own formulas"),
        (2000, {"drift": "-k*x", "vary": ["kk"]}, "Did you mean 'k'"),
        (1000, {"drift": "-k*x", "vary": ["k"]}, "at least two"),
        (2000, {"drift": "-k*x", "vary": ["k"], "regimes": 2}, "cannot be combined"),
    ],
)
def test_a_vary_that_cannot_work_is_refused(beads, rows, keys, message):
    with pytest.raises(sdeid.SdeidError, match=message):
        sdeid.fit(beads[0][:rows].drop(columns="condition"), **keys)


def test_a_run_writes_the_tables_and_judges_the_tracks_by_their_own_constants(beads, sdeid_command):
    beads[0][:14_000].to_csv("beads.csv", index=False)
    keys = "model.drift=-k*x", "vary=[k]", "columns.group=condition", "plots=false"
    run = sdeid_command("data=beads.csv", *keys)
    assert list(pd.read_csv(run.folder / "per_track.csv")) == [
        "track",
        "group",
        "k",
        "k_low",
        "k_high",
    ]
    assert list(pd.read_csv(run.folder / "groups.csv").group) == ["control", "treated"]
    beads[0][14_000:].to_csv("others.csv", index=False)
    others = sdeid_command("mode=evaluate", f"run={run.folder}", "data=others.csv", "plots=false")
    assert others.metrics["problems"] == []
