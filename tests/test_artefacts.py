"""Filled-in rows, shared motion and conserved sums: found where they are, and only there."""

import numpy as np
import pandas as pd
import pytest
import scipy.signal

import sdeid
from sdeid.data.measurements import Measurements, Source

STEP = 0.1


def measured(data, **keys):
    return Measurements.of(Source(data, STEP, {}, None, None, False, None, None, **keys))


def findings(data, **keys):
    return [note for note in measured(data, **keys).notes if "=false" in note or "share" in note]


def relaxing(*shape, rate=1.0, seed=0):
    """Along the last axis, with G = 1 as the step goes to zero."""
    kicks = np.random.default_rng(seed).normal(0, STEP**0.5, shape)
    return scipy.signal.lfilter([1], [1, rate * STEP - 1], kicks)


def wells(tracks, rows, common=0.0):
    """Euler steps of f = x − x³ with G = 0.5, and a noise of G = `common` that all tracks feel."""
    random, x = np.random.default_rng(0), np.resize([-1.0, 1.0], (rows, tracks))
    for k in range(1, rows):
        kick = 0.5**0.5 * random.normal(size=tracks) + common**0.5 * random.normal()
        x[k] = x[k - 1] + STEP * (x[k - 1] - x[k - 1] ** 3) + STEP**0.5 * kick
    return x.T


def regression(data, *powers):
    """The coefficients of those powers in the drift, and G."""
    tracks = data.tracks
    x, changes = tracks.states[0, :-1][~tracks.first[1:]].numpy(), tracks.changes()[0].numpy()
    weights, squares, *_ = np.linalg.lstsq((x - x.mean())[:, None] ** np.array(powers), changes)
    return weights / STEP, squares[0] / len(x) / STEP


def outbreaks():
    """Counts that range from none to thousands, with the noise of a birth and death process."""
    random, x = np.random.default_rng(0), np.full(3000, 5.0)
    for k in range(1, len(x)):
        x[k] = random.poisson(0.1 + x[k - 1] * np.exp(0.4 * np.sin(k / 30) - x[k - 1] / 3000))
    return x[None]


def jumps(share):
    random = np.random.default_rng(0)
    return random.exponential(50, (1, 3000)) * (random.random(3000) < share)


SEASON = np.sin(np.arange(400) * STEP * 2 * np.pi / np.array([[0.47], [7.3]]))[:, None]
PLAIN = {
    "walks": lambda: relaxing(20, 400, rate=0),
    "rounded": lambda: (relaxing(4, 2000, rate=0.1) / 0.8).round() * 0.8,
    "finely rounded": lambda: relaxing(4, 2000).round(2),
    "rounded, then logarithms": lambda: np.log((4 + relaxing(4, 2000) / 4).round(2)),
    "three digits": lambda: np.char.mod("%.3g", np.exp(relaxing(4, 2000, rate=0) / 9)).astype(
        float
    ),
    "many decades": lambda: np.exp(relaxing(1, 4000, rate=0) / 9 + np.arange(4000) / 90),
    "clipped": lambda: relaxing(4, 2000).clip(max=0.5),
    "smooth": lambda: relaxing(4, 2000).cumsum(1).cumsum(1).round(1),
    "heavy tails": lambda: np.random.default_rng(0).standard_t(2.5, (20, 400)).cumsum(1),
    "fast forcing": lambda: relaxing(50, 400) + SEASON[0],
    "slow forcing": lambda: relaxing(50, 400) + 5 * SEASON[1],
    "one start": lambda: relaxing(500, 100) + 20 * 0.9 ** np.arange(100),
    "wells": lambda: wells(20, 400),
    "counts": outbreaks,
    "logarithms of counts": lambda: np.log1p(outbreaks()),
    "a price that waits": lambda: (
        (jumps(0.3) * np.sign(relaxing(3000, rate=10))).round().cumsum(1) / 4
    ),
    "one long rest": lambda: np.c_[np.zeros((1, 1000)), np.abs(relaxing(1, 2000))],
    "a dead band": lambda: np.where(np.abs(x := relaxing(1, 3000)) < 0.4, 0, x),
    "recessions": lambda: scipy.signal.lfilter([1], [1, -0.95], jumps(0.1)).round(1),
    "plateaus": lambda: np.tanh(4 * np.sin(np.cumsum(1 + relaxing(1, 3000) / 9, 1) / 20)).round(4),
    "rounded alike": lambda: (100 * np.cos(np.arange(400) / 9) + relaxing(20, 400) / 6).round(),
}


@pytest.mark.parametrize("name", PLAIN)
def test_nothing_is_found_in_plain_recordings(name):
    assert not findings(PLAIN[name]()[..., None])


@pytest.mark.parametrize("form", ["%.17g", "%.6g", "%.3f"])
@pytest.mark.parametrize("factor", [2, 7])
@pytest.mark.parametrize("is_held", [False, True])
def test_filled_rows_are_dropped(form, factor, is_held):
    rows = np.arange(1000 * factor + 1)
    true = 3 * relaxing(1001)
    values = true[rows // factor] if is_held else np.interp(rows, rows[::factor], true)
    values = np.char.mod(form, values).astype(float)
    kept = measured(values).tracks.source_rows
    assert not (kept % factor).any()
    assert len(kept) > 0.97 * len(true)
    assert not findings(values, filled=False)


def test_values_that_were_held_at_random_are_dropped():
    table = pd.Series(relaxing(2000)).mask(np.random.default_rng(1).random(2000) < 0.3).iloc[1:]
    kept = measured(table.ffill().to_numpy()).tracks.states[0]
    assert kept.tolist() == table.dropna().tolist()


def test_coarse_states_that_are_only_close_are_both_kept():
    x = 10 * relaxing(3000, rate=0.1)
    assert not findings(np.c_[x, x + relaxing(3000, seed=1)].round())


def test_filled_gaps_and_a_slow_channel():
    table = pd.DataFrame(relaxing(2, 1000).T, columns=["x", "y"])
    table.loc[100:129], table.loc[table.index % 4 > 0, "y"] = np.nan, np.nan
    tracks = measured(table.assign(x=table.x.interpolate(), y=table.y.ffill())).tracks
    np.testing.assert_array_equal(tracks.states.T, table.loc[tracks.source_rows.tolist()])
    assert len(tracks.times) > 965


@pytest.mark.parametrize(
    ("tracks", "rate", "shared"), [(2, 0, 1), (40, 0, 0.1), (5, 1, 3), (30, 1, 0.5)]
)
def test_a_stage_is_told_from_the_tracks_own_motion(tracks, rate, shared):
    rows = 40_000 // tracks
    own, stage = relaxing(tracks, rows, rate=rate), shared**0.5 * relaxing(rows, rate=0, seed=1)
    data = measured((own + stage)[..., None])
    (slope,), variance = regression(data, 1)
    assert (-slope, variance) == pytest.approx((rate, 1), abs=0.06)
    assert variance == pytest.approx(1, abs=0.025)
    assert data.shared_motion["x"]["low"] < shared < data.shared_motion["x"]["high"]
    assert not findings((own + stage)[..., None], shared_motion=False)


def test_a_stage_under_tracks_that_come_and_go():
    x = relaxing(300, 600, rate=0) + relaxing(600, rate=0, seed=1)
    age = np.arange(600) - np.random.default_rng(2).integers(-50, 600, (300, 1))
    x[(age < 0) | (age > 60)] = np.nan
    assert regression(measured(x[..., None]), 0)[1] == pytest.approx(1, abs=0.03)


def test_a_stage_leaves_wells_and_a_forcing_as_they_are():
    x, stage = wells(30, 2000), relaxing(2000, rate=0, seed=1)
    expected, found = (regression(measured(v[..., None]), 0, 1, 2, 3) for v in (x, x + stage))
    assert found[0][1::2] == pytest.approx(expected[0][1::2], rel=0.15)
    assert found[1] == pytest.approx(0.5, rel=0.03)
    forced = relaxing(30, 2000) + 5 * (season := np.sin(np.arange(2000) / 11.6)) + stage
    means = measured(forced[..., None]).tracks.states.view(30, 2000).mean(0)
    assert np.polyfit(season, means, 1)[0] == pytest.approx(5, rel=0.1)


def test_a_common_noise_that_the_drift_feels_is_only_named():
    x = wells(30, 1000, common=0.3)
    data = measured(x[..., None])
    assert "stays in the fitted G" in data.notes[-1]
    assert sorted(data.tracks.states[0].tolist()) == sorted(x.ravel())


@pytest.mark.parametrize("form", ["%.17g", "%.4g", "%.2f"])
def test_a_conserved_sum_is_named_and_one_state_left_out(form):
    a, b, other = relaxing(3, 500)
    values = np.char.mod(form, np.c_[a, other, b, 7 - 2 * a + b]).astype(float)
    table = pd.DataFrame(values, columns=list("aubc"))
    data = measured(table)
    assert data.structure.states == ("a", "u", "b")
    assert "2*a - b + c = 7 in every row" in data.notes[-1]
    assert not findings(table, conserved=False)
    assert not findings(table.assign(c=table.c + relaxing(500, seed=1) / 20))


def test_a_sum_that_differs_between_tracks_is_an_input():
    a = relaxing(3, 200)
    data = measured(np.stack([a, np.c_[[1.0, 2.0, 6.0]] - a], axis=2))
    assert (data.structure.states, data.structure.inputs) == (("x",), {"y_total": pytest.approx(3)})


def test_a_saved_fit_keeps_what_was_found(tmp_path):
    x = relaxing(10, 200, rate=0) + relaxing(200, rate=0, seed=1)
    sde = sdeid.fit(np.stack([x, 1 - x], axis=2), STEP)
    sdeid.save(sde, tmp_path / "a.safetensors")
    summary = sdeid.load(tmp_path / "a.safetensors").summary
    assert summary["shared_motion"]["x"]["value"] == pytest.approx(1, abs=0.3)
    assert "x + y = 1" in " ".join(summary["reading"])
    with pytest.raises(sdeid.SdeidError, match="auto or false"):
        sdeid.fit(x[0], STEP, filled="no")
