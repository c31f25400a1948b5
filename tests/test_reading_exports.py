"""Files as other programs write them: each gives the clean result, under its own names."""

import bz2
import gzip
import io
import lzma
import time
import zipfile

import h5py
import numpy as np
import pandas as pd
import pytest
import scipy.io
import scipy.signal
import xarray

from sdeid.data.reading import Columns, limits, read
from sdeid.errors import SdeidError

N = 300
ROW = np.arange(N)
RANDOM = np.random.default_rng(0)
X, Y = scipy.signal.lfilter([1], [1, -0.9], RANDOM.normal(size=(2, N))).round(4)
NOISE = RANDOM.random(N)
PLAIN = pd.DataFrame({"t": 10 + ROW / 2, "x": X, "y": Y})
DAYS = pd.date_range("2021-01-01", periods=N)


@pytest.fixture
def saved(tmp_path):
    def save(above, *columns, sep=",", name="a.csv"):
        rows = [sep.join(map(str, row)) for row in zip(*columns, strict=True)]
        (tmp_path / name).write_text("\n".join([*above, *rows, ""]), encoding="utf-8")
        return tmp_path / name

    return save


def holds(recording, states, step=0.5):
    assert dict(zip(recording.states, recording.tracks.states.tolist(), strict=True)) == {
        name: pytest.approx(list(values)) for name, values in states.items()
    }
    assert recording.tracks.steps.numpy() == pytest.approx(step)
    return True


def notes(recording):
    return " ".join(recording.notes)


def by_id(recording):
    tracks = recording.tracks
    parts = np.split(tracks.states[0].numpy(), tracks.first.nonzero()[1:, 0])
    return sorted(zip(tracks.ids, map(list, parts), strict=True))


def test_movebank(saved):
    header = "event-id,visible,timestamp,location-long,location-lat,external-temperature,"
    header += "tag-local-identifier,individual-local-identifier"
    hours = pd.date_range("2021-05-01", periods=N, freq="h").strftime("%Y-%m-%d %H:%M:%S.000")
    visible, animal = np.where(ROW == 7, "false", "true"), np.where(ROW < 200, "007", "012")
    columns = ROW + 900, visible, hours, 31 + X / 100, Y / 100 - 60, NOISE, ROW // 200, animal
    recording = read(saved([header], *columns))
    assert recording.states == ("location_long", "location_lat")
    assert (list(recording.tracks.ids), recording.tracks.observations) == (["007", "012"], N - 3)
    assert recording.tracks.origin == pd.Timestamp("2021-05-01").timestamp()
    for said in ("Left out columns 'event-id'", "'external-temperature'", "metres=true"):
        assert said in notes(recording)


@pytest.mark.parametrize("longitude", [31, 180])
def test_degrees_become_metres(longitude):
    table = PLAIN[["t"]].assign(lon=(longitude + X / 1000 + 180) % 360 - 180, lat=60 + Y / 1000)
    recording = read(table, metres=True)
    assert recording.labels == {"east": "east (m)", "north": "north (m)"}
    expected = 111.195 * np.diff([X / 2, Y])  # a thousandth of a degree; cos 60° is a half
    assert recording.tracks.changes().numpy() == pytest.approx(expected, abs=0.1)
    with pytest.raises(SdeidError, match="longitude and latitude"):
        read(PLAIN, metres=True)


def test_plumed(saved):
    above = ["#! FIELDS time phi d metad.bias", "#! SET min_phi -pi", "#! SET max_phi pi"]
    recording = read(saved([*above, "#! SET min_d -10"], ROW / 2, X, Y, NOISE, sep=" "))
    assert holds(recording, {"phi": X, "d": Y})
    assert recording.periods == {"phi": 2 * np.pi}


def test_gromacs(saved):
    above = ["# gmx", '@    xaxis  label "Time (ps)"', '@    yaxis  label "RMSD (nm)"', "@TYPE xy"]
    assert holds(read(saved(above, ROW / 2, X, sep="\t  ")), {"RMSD": X})
    above += ["@ legend on", '@ s0 legend "Rg"', '@ s1 legend "Kinetic En."']
    recording = read(saved(above, ROW / 2, X, Y, sep="   "))
    assert holds(recording, {"Rg": X, "Kinetic_En": Y})
    assert recording.time_unit == "ps"


@pytest.mark.parametrize("parts", [["nose"], ["nose", "tail"]])
def test_deeplabcut(tmp_path, parts):
    levels = {"scorer": ["net"], "bodyparts": parts, "coords": ["x", "y", "likelihood"]}
    columns = pd.MultiIndex.from_product(list(levels.values()), names=list(levels))
    table = pd.DataFrame(np.c_[X, Y, NOISE, 2 * X, 2 * Y, NOISE][:, : len(columns)], None, columns)
    table.to_csv(tmp_path / "a.csv")
    expected = {"nose_x": X, "nose_y": Y} | (
        {"tail_x": 2 * X, "tail_y": 2 * Y} if parts[1:] else {}
    )
    for source in (table, tmp_path / "a.csv"):
        assert holds(read(source, 0.5), expected)


@pytest.mark.parametrize("tickers", [["ABC"], ["ABC", "XYZ"]])
def test_quotes(tmp_path, tickers):
    fields = ["Adj Close", "Close", "High", "Low", "Open", "Volume"]
    columns = {
        (field, ticker): values + k
        for k, field in enumerate(fields, start=-1)
        for ticker, values in zip(tickers, (X, Y), strict=False)
    }
    table = pd.DataFrame(columns, DAYS.rename("Date")).rename_axis(columns=["Price", "Ticker"])
    table.to_csv(tmp_path / "a.csv")
    expected = {"Close_ABC": X, "Close_XYZ": Y} if tickers[1:] else {"Close": X}
    for source in (table, tmp_path / "a.csv"):
        assert holds(read(source), expected, step=1)


@pytest.mark.parametrize(
    "above",
    [["t,x,y", "s,m,furlong"], ["Clock,Bead,", "t,x,y"], ["Rig,2,b", "t,x,y", "s,m,m", ",Avg,Avg"]],
)
def test_headers_of_several_rows(saved, above):
    assert holds(read(saved(above, ROW / 2, X, Y)), {"x": X, "y": Y})


@pytest.mark.parametrize("order", [slice(None), np.random.default_rng(1).permutation(N + 100)])
def test_a_track_that_divides(saved, order):
    frames, x = np.r_[ROW, 200:N], np.r_[X, Y[200:] + 30]
    header = "ID,TRACK_ID,QUALITY,POSITION_X,POSITION_T,FRAME"
    spots = np.arange(N + 100)
    columns = spots, 0 * spots + 4, np.sin(spots), x, frames * 2.0, frames
    recording = read(saved([header], *(column[order] for column in columns)))
    assert by_id(recording) == sorted(
        ("4", list(x[k:n])) for k, n in [(0, 200), (200, N), (N, 999)]
    )
    assert "Tracks divide" in notes(recording)


def test_daughters_that_cross_are_told_apart_by_the_order_of_the_rows():
    table = pd.DataFrame(
        {"TRACK_ID": 4, "FRAME": np.r_[ROW, 200:N], "POSITION_X": np.r_[X, Y[200:]]}
    )
    assert by_id(read(table, 1)) == sorted(("4", list(x)) for x in (X[:200], X[200:], Y[200:]))


def test_other_trackers_may_divide_too():
    table = pd.DataFrame({"cell": 1, "t": np.r_[ROW, 200:N] / 2, "x": np.r_[X, Y[200:] + 30]})
    assert read(table.sort_values("t", kind="stable")).tracks.starts == 3


@pytest.mark.parametrize("labels", ["321AB", "3333333321B"])
def test_an_error_class_is_left_out_by_name(labels):
    recording = read(
        PLAIN.assign(lc=RANDOM.choice(list(labels), N), x_err=NOISE), None, Columns(error=[])
    )
    assert holds(recording, {"x": X, "y": Y})
    assert "Left out columns 'lc', 'x_err'" in notes(recording)


@pytest.mark.parametrize("doses", [["none", "high"], ["1 mM", "5 mM"]])
@pytest.mark.parametrize("ids", [[1, 2, 3, 4], [1, 2, 1, 2]])
def test_a_condition_is_offered_as_a_group(saved, doses, ids):
    columns = np.repeat(ids, 75), np.repeat(doses, 150), ROW % 75 / 2, X
    order = np.argsort(ROW % 75, kind="stable")
    path = saved(["cell,dose,time,x"], *(column[order] for column in columns))
    assert "columns.group=dose" in notes(read(path))
    recording = read(path, columns=Columns(group="dose"))
    groups = {values[0]: recording.tracks.groups[name] for name, values in by_id(recording)}
    assert groups == dict(zip(X[::75], np.repeat(doses, 2), strict=True))


@pytest.mark.parametrize(
    ("column", "doubt"), [(NOISE, "white noise"), (7 + 10.0 * ROW, "a counter")]
)
def test_a_state_that_is_no_process_is_questioned(column, doubt):
    with pytest.raises(SdeidError, match=rf"'q'.*{doubt}.*columns.state=\[x,y\]"):
        read(PLAIN.assign(q=column))
    assert doubt in notes(read(PLAIN.assign(q=column), columns=Columns(state=["x", "q"])))


@pytest.mark.parametrize("header", ["Time,x,Time,y", "t1,x,t2,y", "time_x,x,time_y,y"])
def test_a_clock_for_each_channel(saved, header):
    assert holds(read(saved([header], ROW / 2, X, ROW / 2, Y)), {"x": X, "y": Y})
    path = saved([header], ROW / 2, X, ROW * 1.0, Y)
    tracks = read(path).tracks
    for values, expected, step in zip(tracks.states, (X, Y), (0.5, 1), strict=True):
        assert values[values.isfinite()].tolist() == list(expected)
        assert tracks.times[values.isfinite()].tolist() == list(step * ROW)
    recording = read(path, layout="columns")
    assert by_id(recording) == [("x", list(X)), ("y", list(Y))]
    assert set(recording.tracks.steps.tolist()) == {0.5, 1}


@pytest.mark.parametrize("index", ["frame", "t", "particle", None])
def test_an_index_that_repeats_a_column_or_counts_rows(tmp_path, index):
    table = PLAIN.assign(frame=ROW, particle=3)
    table = table.set_index(index, drop=False) if index else table.set_axis(ROW**2)
    table.to_csv(tmp_path / "a.csv")
    table.to_parquet(tmp_path / "a.parquet")
    for source in (table, tmp_path / "a.csv", tmp_path / "a.parquet"):
        recording = read(source)
        assert holds(recording, {"x": X, "y": Y})
        assert list(recording.tracks.ids) == ["3"]


def test_containers(tmp_path):
    text, arrays = PLAIN.to_csv(index=False).encode(), {k: v.to_numpy() for k, v in PLAIN.items()}
    for suffix, packer in {"gz": gzip, "bz2": bz2, "xz": lzma}.items():
        (tmp_path / f"a.csv.{suffix}").write_bytes(packer.compress(text))
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        for name, content in {"a/b.csv": text, "__MACOSX/._b.csv": b"\0", "README": b"?"}.items():
            archive.writestr(name, content)
    PLAIN.to_excel(tmp_path / "a.xlsx", startrow=2, startcol=1, index=False)
    scipy.io.savemat(tmp_path / "a.mat", arrays | {"gain": 2})
    scipy.io.savemat(tmp_path / "struct.mat", {"run": arrays}, do_compression=True)
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.update({f"run/{key}": values for key, values in arrays.items()})
    with h5py.File(tmp_path / "new.mat", "w", userblock_size=512) as file:
        file.update({key: values[None] for key, values in arrays.items()})
    with (tmp_path / "new.mat").open("r+b") as file:
        file.write(b"MATLAB 7.3 MAT-file".ljust(124) + b"\0\2IM")
    dataset = PLAIN.set_index("t").to_xarray()
    dataset.to_netcdf(tmp_path / "a.nc", engine="h5netcdf")
    dataset.to_netcdf(tmp_path / "classic.nc", engine="scipy")
    for source in (*tmp_path.iterdir(), dataset, dataset.to_dataarray("space")):
        recording = read(source)
        assert holds(recording, {"x": X, "y": Y}), source
        assert recording.tracks.origin == 10


def test_containers_of_several_tracks(tmp_path):
    cube = xarray.DataArray([X, Y], {"fish": ["a", "b"], "time": DAYS}, name="depth")
    assert by_id(read(cube.T)) == [("a", list(X)), ("b", list(Y))]
    assert (read(cube).states, read(cube).time_unit) == (("depth",), "days")
    with pytest.raises(SdeidError, match="dt="):
        read(cube.drop_vars("time"))
    scipy.io.savemat(tmp_path / "a.mat", {"tracks": np.array([X, Y[:50]], dtype=object)})
    assert by_id(read(tmp_path / "a.mat", 1)) == [("1", list(X)), ("2", list(Y[:50]))]


def test_ids_are_those_of_the_file(tmp_path):
    for folder, values in {"p": X, "q": Y}.items():
        (tmp_path / folder).mkdir()
        table = pd.DataFrame({"track": np.where(ROW < 100, 12, 5), "t": ROW, "x": values})
        table.to_csv(tmp_path / folder / "a.csv", index=False)
    assert by_id(read(tmp_path / "*/a.csv"))[1:3] == [
        ("p/a.csv:5", list(X[100:])),
        ("q/a.csv:12", list(Y[:100])),
    ]
    wide = pd.DataFrame({"left": X, "right": Y})
    for layout, table in (("columns", wide), ("rows", wide.T)):
        table.to_csv(tmp_path / "wide.csv")
        assert by_id(read(tmp_path / "wide.csv", 1, layout=layout)) == list(
            wide.to_dict("list").items()
        )


def test_keys_settle_what_a_file_leaves_open(saved):
    whole = (1000 * X).round().astype(int) % 900 + 100
    path = saved(["t\tx"], ROW / 2, [f"1,{k}" for k in whole], sep="\t")
    assert holds(read(path, decimal=","), {"x": 1 + whole / 1000})
    assert holds(read(path, decimal=".", sep="tab"), {"x": 1000 + whole})
    path = saved(["1.5:2.5", "t:x"], ROW / 2, X, sep=":")
    assert holds(read(path, sep=":", skiprows=1), {"x": X})


@pytest.mark.parametrize("content", [b"\n", b"1,2\n", b"1"])
@pytest.mark.parametrize("suffix", [".gz", ".zip", ".xlsx"])
def test_an_archive_that_unpacks_past_a_limit_is_refused(tmp_path, monkeypatch, content, suffix):
    monkeypatch.setattr(limits, "MAX_BYTES", 10**6)
    path, content = tmp_path / f"a{suffix}", content * 2_000_000
    with zipfile.ZipFile(packed := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("a.csv", content)
    path.write_bytes(gzip.compress(content, 1) if suffix == ".gz" else packed.getvalue())
    began = time.process_time()
    with pytest.raises(SdeidError, match="bytes when unpacked"):
        read(path, 1)
    assert time.process_time() - began < 1


def test_hdf5_is_neither_unpickled_nor_unpacked_without_limit(tmp_path):
    def refusal(fill):
        with h5py.File(tmp_path / "a.h5", "w") as file:
            fill(file)
        with pytest.raises(SdeidError) as caught:
            read(tmp_path / "a.h5", 1)
        return str(caught.value)

    assert "when unpacked" in refusal(lambda f: f.create_dataset("x", (10**10,), "f8", chunks=True))
    assert "pickled" in refusal(lambda f: f.create_group("df").attrs.create("pandas_type", "frame"))
    outside = [(str(tmp_path / "other"), 0, 800)]
    assert "other files" in refusal(lambda f: f.create_dataset("x", (100,), "f8", external=outside))


@pytest.mark.parametrize("suffix", ["gz", "zip", "xlsx", "mat", "h5", "nc", "parquet", "npy"])
def test_a_damaged_container_is_refused(tmp_path, suffix):
    (tmp_path / f"a.{suffix}").write_bytes(b"half of a download")
    with pytest.raises(SdeidError, match=f"Cannot read a.{suffix}"):
        read(tmp_path / f"a.{suffix}", 1)


def test_the_rows_of_a_matrix(tmp_path):
    arrays = {"t": PLAIN.t.to_numpy(), "X": np.stack([X, Y])}
    scipy.io.savemat(tmp_path / "a.mat", arrays)
    assert holds(read(tmp_path / "a.mat"), {"X1": X, "X2": Y})
    assert read(tmp_path / "a.mat", layout="columns").tracks.starts == 2
    assert "rows of X for tracks" in " ".join(read(arrays).notes)


def test_a_unit_in_the_name_and_below_it_stands_once(tmp_path):
    rows = PLAIN.to_csv(header=False, index=False)
    (tmp_path / "a.csv").write_text(f"t,x (mm),y\ns,mm,N\n{rows}")
    assert read(tmp_path / "a.csv").labels == {"x": "x (mm)", "y": "y (N)"}
