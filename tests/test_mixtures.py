"""Regimes, a volatility, jumps and outliers, against exact likelihoods and closed forms."""

import itertools

import numpy as np
import pandas as pd
import pytest
import torch
import yaml
from helpers import recorded, system
from scipy import linalg, stats

import sdeid
from sdeid.analysis.residuals import ResidualDiagnostics
from sdeid.data.measurements import Measurements, Source
from sdeid.errors import SdeidError
from sdeid.models import printing
from sdeid.sde.chains import Volatility
from sdeid.sde.definition import Definition
from sdeid.sde.system import System
from sdeid.statespace import mixture_passes
from sdeid.statespace.markov import Forward

REGIMES = {"regimes": [{}, {"parameters": {"s": 1.5}}]}
SWITCHING = REGIMES | {"switching": [[0, 0.3], [0.6, 0]]}
JUMPS = {"jumps": {"rate": 0.4, "mean": {"x": 0.5}, "sd": {"x": 2}}}


def relaxing(rate=1, **keys):
    parameters = {"k": rate, "s": 0.5}
    return system("x", drift=["-k*x"], diffusion=["s"], parameters=parameters, **keys)


def recording(sde, tracks=20, rows=300, dt=0.1, seed=0):
    times = dt * np.arange(rows)
    x = sde.simulate(np.zeros((tracks, 1)), times, seed, method="split", step=dt / 4)[..., 0]
    track = np.arange(tracks).repeat(rows)
    return pd.DataFrame({"track": track, "t": np.tile(times, tracks), "x": x.T.ravel()})


def inside(summary, name, truth):
    """Within one and a half times the 95% interval's reach."""
    low, high = np.moveaxis(summary[f"{name}_interval"], -1, 0)
    return np.all(np.abs(np.array(summary[name]) - truth) <= 0.75 * (high - low))


@pytest.fixture(scope="module")
def switching():
    table = recording(relaxing(**SWITCHING))
    return table, sdeid.fit(table)


@pytest.fixture(scope="module")
def jumping():
    table = recording(relaxing(0, **JUMPS))
    return table, sdeid.fit(table, drift="m + 0*x", diffusion="s")


def test_the_recursions_equal_a_sum_over_all_paths():
    generator = torch.Generator().manual_seed(0)
    moves, logs, terms = torch.randn(3, 5, 3, 3, generator=generator, dtype=torch.float64)
    forward = Forward(torch.tensor([0.2, 0.3, 0.5]).double(), moves.softmax(2), logs)
    paths = torch.tensor(list(itertools.product(range(3), repeat=6)))
    steps = torch.arange(5), paths[:, :-1], paths[:, 1:]
    weights = forward.start[paths[:, 0]] * (moves.softmax(2) * logs.exp())[steps].prod(1)
    assert float(forward.losses.sum()) == pytest.approx(-float(weights.sum().log()))
    weights /= weights.sum()
    smoothed = torch.einsum("p,pnk->nk", weights, torch.eye(3).double()[paths[:, 1:]])
    torch.testing.assert_close(forward.smoothed(forward.filtered[-1])[0], smoothed)
    averaged = (terms * forward.backward).sum(1)[..., None]
    scores = forward.scores(averaged, torch.zeros(3, 1).double())[0]
    assert float(scores.sum()) == pytest.approx(float(weights @ terms[steps].sum(1)))


def test_the_urn_has_the_variance_and_the_autocorrelation_of_its_process():
    chain = Volatility(0.3, 0.7)
    h, flow = chain.log_scales().numpy(), linalg.expm(2 * chain.generator().numpy())
    assert chain.shares().numpy() * h @ flow @ h == pytest.approx(0.49 * np.exp(-0.6))


def test_the_likelihood_of_jumps_is_mertons(jumping):
    table, sde = jumping
    (m, s), jumps = sde.theta().tolist(), sde.jumps
    changes, counts = table.groupby("track").x.diff().dropna().to_numpy(), np.arange(8)[:, None]
    spread = np.sqrt(0.1 * s * s + counts * jumps.variances[0])
    densities = stats.norm.pdf(changes, 0.1 * m + counts * jumps.means[0], spread)
    exact = -np.log((stats.poisson.pmf(counts, 0.1 * jumps.rate) * densities).sum(0) * 2.50662827)
    diagnostics = ResidualDiagnostics.of(sde.state_space, Measurements.of(Source(table)).tracks)
    assert float(diagnostics.innovations.loss.sum()) == pytest.approx(exact.sum(), abs=0.05)


def test_jumps_are_found_with_their_rate_and_size(jumping):
    summary = jumping[1].summary
    assert all(
        inside(summary, f"jump_{k}", v) for k, v in {"rate": 0.4, "mean": 0.5, "sd": 2}.items()
    )
    assert jumping[1].covariance([0.0])[0, 0] == pytest.approx(0.25, rel=0.06)
    assert not summary["problems"]


def test_regimes_are_found_and_share_what_does_not_differ(switching):
    _, sde = switching
    assert [r.covariance([0.0])[0, 0] for r in sde.regimes] == pytest.approx([0.25, 2.25], rel=0.1)
    assert sde.regimes[0].drift([1.0]) == sde.regimes[1].drift([1.0]) == pytest.approx(-1, abs=0.15)
    assert inside(sde.summary, "switching", [[0, 0.3], [0.6, 0]])
    assert sde.switching.sum(1) == pytest.approx(0)
    assert not sde.summary["problems"]


def test_the_score_is_the_likelihoods_slope_however_the_rows_are_cut(switching, monkeypatch):
    table, sde = switching
    model = sde.state_space
    model = model.with_theta(1.2 * model.theta())
    passes = ResidualDiagnostics.of(model, Measurements.of(Source(table)).tracks)
    whole = passes.likelihood.at(model, passes.discretisation)
    for k in range(1, len(model.theta()) - 2):  # the drift's score is not its slope, by design
        theta = model.theta()
        theta[k] += 1e-6
        moved = passes.likelihood.at(model.with_theta(theta), passes.discretisation)
        assert float(whole.gradients[0, k]) == pytest.approx((moved.loss - whole.loss) / 1e-6, 0.01)
    monkeypatch.setattr(mixture_passes, "TABLE_VALUES", 20_000)
    monkeypatch.setattr(mixture_passes, "SCAN_VALUES", 1)
    cut = passes.likelihood.at(model, passes.discretisation)
    assert cut.loss == pytest.approx(whole.loss)
    torch.testing.assert_close(cut.informations, whole.informations)


def test_a_model_with_regimes_is_saved_and_exported_whole(switching, tmp_path):
    table, sde = switching
    sdeid.save(sde, tmp_path / "model")
    again = sdeid.load(tmp_path / "model")
    assert str(again) == str(sde)
    pd.testing.assert_frame_equal(again.smooth(table), sde.smooth(table))
    keys = yaml.safe_load(yaml.safe_dump(printing.definition(sde.model)))
    exported = System(Definition(**keys))
    np.testing.assert_allclose(exported.switching, sde.switching)
    np.testing.assert_allclose(exported.covariance([[0.3]]), sde.covariance([[0.3]]))


def test_populations_are_labelled_track_by_track():
    table = recording(relaxing(**REGIMES, shares=[0.7, 0.3]), tracks=60, rows=60)
    sde = sdeid.fit(table)
    loud = table.groupby("track").x.transform(lambda x: x.diff().var()) > 0.1
    assert sde.smooth(table).regime.eq(loud).all()
    assert not sde.switching.any()


def test_a_change_of_resting_point_is_no_double_well():
    moved = {"regimes": [{}, {"drift": ["6 - x"]}], "changes": [150]}
    sde = sdeid.fit(recording(relaxing(**moved), tracks=1, rows=2000, dt=0.2))
    assert sde.summary["change_times"] == pytest.approx([150], abs=0.5)
    assert [r.drift([3.0])[0] for r in sde.regimes] == pytest.approx([-3, 3], abs=0.6)
    assert sde.drift([3.0], t=200) == pytest.approx(sde.regimes[1].drift([3.0]))
    with pytest.raises(SdeidError, match="Give t"):
        sde.drift([3.0])


def test_a_volatility_is_found():
    table = recording(relaxing(volatility={"rate": 0.3, "sd": 0.5}), tracks=10)
    sde = sdeid.fit(table)
    assert inside(sde.summary, "volatility_rate", 0.3)
    assert inside(sde.summary, "volatility_sd", 0.5)
    assert 0.15 < sde.smooth(table).h_sd.mean() < 0.35


def test_outliers_are_told_from_jumps():
    table, generator = recording(relaxing(), tracks=10), np.random.default_rng(0)
    errors = (generator.random(len(table)) < 0.03) * generator.normal(size=len(table))
    noisy = table.assign(x=table.x + errors)
    sde = sdeid.fit(noisy)
    assert sde.jumps is None
    assert inside(sde.summary, "outlier_share", 0.03)
    assert (sde.smooth(noisy).x - table.x).std() < errors.std() / 3


def test_the_skewed_steps_of_a_plain_diffusion_are_no_jumps():
    logs = np.random.default_rng(0).normal(0, 0.25, (200, 30)).cumsum(1)
    sde = sdeid.fit(list(np.exp(logs)), 1.0)
    assert not sde.latent


def test_simulated_jumps_and_regimes_have_their_moments():
    sde = relaxing(**SWITCHING, **JUMPS)
    x = sde.simulate(np.zeros((20_000, 1)), [0, 5], method="split")[-1]
    assert x.mean() == pytest.approx(0.4 * 0.5, abs=0.03)
    assert x.var() == pytest.approx((0.25 * 2 / 3 + 2.25 / 3 + 0.4 * 4.25) / 2, rel=0.05)


def test_a_part_can_be_demanded_or_ruled_out(switching):
    assert sdeid.fit(recording(relaxing(), tracks=3), jumps=True).jumps
    with pytest.warns(sdeid.FitWarning):
        assert not sdeid.fit(switching[0], regimes=0, volatility=False, jumps=False).latent


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        (REGIMES, "one of switching"),
        (REGIMES | {"switching": [[0, 1], [0, 0]]}, "never left"),
        (REGIMES | {"shares": [1]}, "list of 2"),
        ({"regimes": [{}, {"parameters": {"q": 1}}], "shares": [1, 1]}, "'q'"),
        ({"jumps": {"sd": {"x": 1}}}, "no rate"),
    ],
)
def test_a_system_with_a_faulty_chain_is_refused(keys, message):
    with pytest.raises(SdeidError, match=message):
        relaxing(**keys)


def test_a_few_huge_jumps_of_one_size_leave_the_rest_alone():
    table = recording(relaxing(), tracks=1, rows=4000)
    since = table.t.to_numpy()[:, None] - [50.05, 150.05, 250.05, 350.05]
    table["x"] += (90 * np.exp(-since.clip(0)) * (since > 0)).sum(1)
    sde = sdeid.fit(table, drift="-k*x")
    assert inside(sde.summary, "jump_mean", 90)
    assert sde.covariance([0.0])[0, 0] == pytest.approx(0.25, rel=0.1)


def test_jumps_among_regimes_are_no_further_regime():
    sde = sdeid.fit(recording(relaxing(**SWITCHING, jumps={"rate": 0.2, "sd": {"x": 3}})))
    assert len(sde.regimes) == 2
    assert inside(sde.summary, "jump_rate", 0.2)


def test_a_smooth_drift_with_one_well_is_not_taken_for_regimes():
    sde = sdeid.fit(recorded("saturating")[1])
    assert [trial["name"] for trial in sde.summary["candidates"]] == ["smooth drift"]


@pytest.mark.parametrize("seed", [0, 5])
def test_large_outliers_leave_no_false_term(seed):
    rng = np.random.default_rng(seed)
    table = recording(relaxing(), tracks=1, rows=8000, dt=0.05, seed=seed)
    table["x"] += (rng.random(len(table)) < 0.02) * rng.normal(0, 1.5, len(table))
    terms = {c.term: c.value for c in printing.constants(sdeid.fit(table))}
    assert terms == {"x": pytest.approx(-1, rel=0.25), "1": pytest.approx(0.25, rel=0.06)}


def test_a_jump_near_a_wall_keeps_its_size():
    jumps, walls = {"rate": 0.5, "sd": {"x": 1}}, {"x": {"low": 0}}
    true = system(
        "x", drift=["-1"], diffusion=["0.8"], jumps=jumps, walls=walls, domain={"x": [0, 3]}
    )
    table = recording(true, tracks=10, rows=1500, dt=0.02)
    summary = sdeid.fit(table, drift="-a", diffusion="s", walls=walls, jumps=True).summary
    assert np.ravel(summary["jump_sd"]) == pytest.approx([1], abs=0.2)


def test_populations_that_leave_the_view_are_two_and_feel_no_drift():
    rng = np.random.default_rng(1)
    noises = np.where(rng.random((400, 1)) < 0.5, 0.2, 2.0)
    walks = rng.uniform(0, 6, (400, 1)) + (
        rng.normal(size=(400, 80)) * (0.05 * noises) ** 0.5
    ).cumsum(1)
    tracks = [x[np.logical_and.accumulate((x > 0) & (x < 6))] for x in walks]
    sde = sdeid.fit([x for x in tracks if len(x) > 1], dt=0.05)
    found = [[(c.term, c.value) for c in printing.constants(regime)] for regime in sde.regimes]
    assert found == [[("1", pytest.approx(g, rel=0.06))] for g in (0.2, 2.0)]


def test_outliers_among_positions_are_no_jumps_of_the_velocity():
    true = system("xv", drift=["v", "-4*x - 0.8*v"], diffusion=[[0], [1]])
    x = true.simulate(np.zeros((10, 2)), 0.1 * np.arange(600), step=0.025)[..., 0].T
    rng = np.random.default_rng(0)
    struck = rng.random(x.shape) < 0.005
    x += struck * rng.normal(0, 0.3, x.shape)
    summary = sdeid.fit(list(x), dt=0.1, order=2).summary
    assert summary["jump_rate"] is None
    assert inside(summary, "outlier_share", struck.mean())
