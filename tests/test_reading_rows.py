"""What is kept of each row: its errors, a time that it shares, and its place in the source."""

import numpy as np
import pandas as pd
import pytest

from sdeid.data.reading import Columns, read
from sdeid.data.spikes import without_spikes
from sdeid.errors import SdeidError


@pytest.fixture
def table():
    random = np.random.default_rng(0)
    x, y = random.normal(size=(2, 300)).cumsum(1)
    return pd.DataFrame({"t": np.arange(300) / 2, "x": x, "y": y, "e": random.random(300)})


@pytest.mark.parametrize(
    ("heading", "key", "owners"),
    [
        ("y_error", None, [0, 1]),
        ("x_sd (m)", None, [1, 0]),
        ("sigma_y", "sigma_y", [0, 1]),
        ("accuracy", ["accuracy", "accuracy"], [1, 1]),
        ("accuracy", [None, 3], [0, 1]),
    ],
)
def test_errors_go_with_their_states(table, heading, key, owners):
    recording = read(table.rename(columns={"e": heading})[::-1], columns=Columns(error=key))
    assert recording.states == ("x", "y")
    assert recording.tracks.errors.tolist() == np.outer(owners, table.e).tolist()


def test_bad_errors_are_refused_beside_a_value(table):
    with pytest.raises(SdeidError, match=r"for each state in \[x,y\]"):
        read(table, columns=Columns(error="e"))
    table = table.rename(columns={"e": "x_sd"})
    for value, message in ((np.nan, "has no error in column 'x_sd'"), (-1, "is a negative error")):
        table.loc[7, "x_sd"] = value
        with pytest.raises(SdeidError, match=rf"row 7.*{message}.*columns.error=\[\]"):
            read(table)
    assert read(table, columns=Columns(error=[])).tracks.errors is None
    table.loc[7, "x"] = np.nan
    assert read(table).tracks.errors[0, 7] == 0


def measured(times, noise, seed=0):
    random = np.random.default_rng(seed)
    path = (np.sqrt(np.diff(times, prepend=0)) * random.normal(size=len(times))).cumsum()
    return pd.DataFrame({"t": times, "x": path + noise * random.normal(size=len(times))})


@pytest.mark.parametrize(
    ("is_even", "share", "noise"),
    [(False, 0.002, 0.2), (False, 0.15, 2), (False, 1, 0.2), (True, 0.15, 1), (True, 1, 0.2)],
)
def test_repeated_measurements_are_steps_of_no_length(is_even, share, noise):
    random = np.random.default_rng(1)
    times = np.arange(3000.0) if is_even else random.exponential(size=3000).cumsum()
    times = times.repeat(1 + (random.random(3000) < share))
    recording = read(measured(times, noise))
    assert recording.tracks.steps.numpy() == pytest.approx(np.diff(times))
    assert "repeated measurements" in recording.notes[-1]


@pytest.mark.parametrize("step", [0.1, 0.7, 3])
def test_rounded_uneven_stamps_are_no_repeated_measurements(step):
    table = measured(np.random.default_rng(1).exponential(step, 5000).cumsum(), 0)
    with pytest.raises(SdeidError, match="dt= for rounded stamps"):
        read(table.assign(t=table.t.round()))


@pytest.mark.parametrize("is_shuffled", [False, True])
def test_tracks_with_no_column_are_no_repeated_measurements(is_shuffled):
    times = np.random.default_rng(1).exponential(size=500).cumsum()
    table = pd.concat([measured(times, 0, seed) for seed in range(5)])
    table = table.sample(frac=1, random_state=0) if is_shuffled else table
    with pytest.raises(SdeidError, match=r"columns\.track="):
        read(table.sort_values("t", kind="stable", ignore_index=True))


def test_rows_know_their_place_in_the_source(table):
    table = table.drop(columns="e").assign(track=np.arange(300) // 100)
    table.loc[40, "x"], table.loc[150, ["x", "y"]] = 999, np.nan
    table = table.sample(frac=1, random_state=0, ignore_index=True)
    tracks, spikes = without_spikes(read(table).tracks)
    assert (spikes, len(tracks.times), tracks.source_length) == (1, 298, 300)
    assert table.x[tracks.source_rows.numpy()].tolist() == tracks.states[0].tolist()
