"""Files and other sources: whatever their form, the same numbers come back."""

import io
import zipfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st

from sdeid.data.reading import Columns, limits, read, text
from sdeid.errors import SdeidError
from sdeid.saving import write_table
from sdeid.sde import formulas

PUBLIC = Path(__file__).parents[2] / "shared" / "data"
QUICK = settings(
    max_examples=40,
    derandomize=True,
    deadline=None,
    phases=[Phase.generate],
    database=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture],
)


def walk(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).round(5)


def same(first, second):
    for name in ("times", "states", "inputs", "first"):
        values = getattr(first.tracks, name), getattr(second.tracks, name)
        torch.testing.assert_close(*values, rtol=1e-12, atol=1e-20, equal_nan=True)


def noted(recording, words):
    return any(words in note for note in recording.notes)


@pytest.fixture
def saved(tmp_path):
    def save(lines, name="a.csv"):
        (tmp_path / name).write_text("\n".join(map(str, lines)) + "\n", encoding="utf-8")
        return tmp_path / name

    return save


@QUICK
@given(
    dialect=st.sampled_from([",.", ";.", ";,", "\t.", "\t,", " .", " ,", "|.", "   .", ", ."]),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "cp1252"]),
    newline=st.sampled_from(["\n", "\r\n", "\r", "\n\n"]),
    above=st.sampled_from([[], ["Bead 3 in water at 25 °C", ""], ["# gain: 2", "# by A, B"]]),
    has_header=st.booleans(),
    time_column=st.integers(0, 3),
    shape=st.tuples(st.integers(1, 3), st.integers(25, 40), st.integers(1, 3)),
    scale=st.sampled_from([1e-8, 1.0, 1e6]),
    is_backwards=st.booleans(),
)
def test_any_dialect_reads_back(
    tmp_path, dialect, encoding, newline, above, has_header, time_column, shape, scale, is_backwards
):
    tracks = walk(*shape) * scale
    times = np.tile(np.arange(shape[1]) * 0.25, shape[0])
    time_column = min(time_column, shape[2])
    table = np.insert(tracks.reshape(-1, shape[2]), time_column, times, axis=1)
    rows = [[repr(x).replace(".", dialect[-1]) for x in row] for row in table.tolist()]
    header = ["x (µm)", "y", "z"][: shape[2]]
    header.insert(time_column, "time")
    rows = [header] * has_header + rows[:: -1 if is_backwards else 1]
    lines = above + [dialect[:-1].join(row) for row in rows]
    (tmp_path / "a.txt").write_bytes(newline.join(lines).encode(encoding))
    recording = read(tmp_path / "a.txt")
    same(recording, read(tracks, dt=0.25))
    assert recording.states == ("x", "y", "z")[: shape[2]]
    assert recording.labels["x"] == ("x (µm)" if has_header else "x")


@QUICK
@given(
    lengths=st.lists(st.integers(21, 30), min_size=2, max_size=9),
    layout=st.sampled_from(["long", "columns", "rows"]),
    seed=st.integers(0, 99),
)
def test_any_layout_in_any_order_reads_back(tmp_path, lengths, layout, seed):
    tracks = [walk(length, seed=k) for k, length in enumerate(lengths)]
    wide = pd.DataFrame(map(pd.Series, tracks)).sample(frac=1, random_state=seed, ignore_index=True)
    if layout == "long":
        table = wide.stack().dropna().rename_axis(["particle", "frame"]).rename("x").reset_index()
        table.sample(frac=1, random_state=seed).to_csv(tmp_path / "a.csv")
    else:
        (wide if layout == "rows" else wide.T).to_csv(tmp_path / "a.csv", header=False, index=False)
    same(read(tmp_path / "a.csv", dt=0.5, layout=layout), read(tracks, dt=0.5))


def test_every_source_gives_the_same(tmp_path):
    tracks, times = walk(3, 30, 2), np.arange(30) * 0.1
    frames = [pd.DataFrame({"t": times, "x": x[:, 0], "y": x[:, 1]}) for x in tracks]
    np.save(tmp_path / "a.npy", tracks)
    np.savez(tmp_path / "each.npz", *tracks)
    np.savez_compressed(tmp_path / "timed.npz", t=times, x=tracks)
    pd.concat(frames).to_parquet(tmp_path / "a.parquet")
    for k, frame in enumerate(frames):
        frame[["y", "t", "x"] if k else ["t", "x", "y"]].to_csv(tmp_path / f"{k}.csv", index=False)
    expected = read(tracks, dt=0.1)
    assert expected.tracks.states.dtype == torch.float64
    for source in (list(tracks), torch.tensor(tracks), tmp_path / "a.npy", tmp_path / "each.npz"):
        same(read(source, dt="1/10"), expected)
    for name in ("timed.npz", "a.parquet", "*.csv"):
        same(read(tmp_path / name), expected)
    for source in (frames, pd.concat(frames), pd.concat(frames).set_index("t")):
        same(read(source), expected)


def test_wide_tables_may_carry_their_times(tmp_path):
    tracks = walk(4, 30)
    wide = pd.DataFrame(tracks, columns=np.arange(30) * 0.5).rename_axis(index="id", columns="t")
    for layout, table in (("rows", wide), ("columns", wide.T)):
        table.to_csv(tmp_path / "a.csv")
        same(read(tmp_path / "a.csv", layout=layout), read(list(tracks), dt=0.5))


@pytest.mark.parametrize("above", [["Report,", ","], ["sep=,"], ["# Source: bench 2"], ["Report"]])
def test_a_title_is_not_a_header(saved, above):
    recording = read(saved(above + [f"{x},{y}" for x, y in walk(30, 2)]), dt=1)
    assert recording.states == ("x", "y")


def test_chunks_join_up(saved, monkeypatch):
    rows = [f"{k / 4},{x}" for k, x in enumerate(walk(3000))]
    rows[2000:2000] = ["", "# refocused"]
    whole = read(saved(["t,x", *rows]))
    monkeypatch.setattr(text, "_CHUNK", 1000)
    monkeypatch.setattr(text, "_BLOCK", 1000)
    same(read(saved(["t,x", *rows])), whole)
    rows[2500] = "624.5,oops"
    with pytest.raises(SdeidError, match="'oops' in column 'x', line 2502 of"):
        read(saved(["t,x", *rows]))


def test_order_of_tracks_depends_on_neither_ids_nor_units():
    tracks = walk(40, 6, 2)
    tracks[:, :3] = 0.0  # they start alike
    tracks[:20, :, 0] = tracks[0, :, 0]
    moved = read(tracks[::-1] * 1e-8 + 3e-7, dt=1).tracks.states
    torch.testing.assert_close((moved - 3e-7) / 1e-8, read(tracks, dt=1).tracks.states)


def test_simulated_tracks_need_no_option(tmp_path):
    table = pd.DataFrame({"track": np.arange(30).repeat(2), "t_": np.tile([0, 0.1], 30)})
    table = table.assign(t=walk(60), time=walk(60, seed=1), D=walk(30).repeat(2), fixed=1.5)
    write_table(table, tmp_path / "a.csv")
    recording = read(tmp_path / "a.csv")
    assert (recording.states, recording.inputs) == (("t", "time"), ("D",))
    assert recording.tracks.starts == 30


def test_names_fit_formulas_and_labels_stay(tmp_path):
    labels = ["=a<b", "pi", "x (µm)", "x [px]", "$", "lambda", "2θ", "µ"]
    write_table(pd.DataFrame(walk(30, 8), columns=labels), tmp_path / "a.csv")
    recording = read(tmp_path / "a.csv", dt=1)
    assert list(recording.labels.values()) == labels
    names = {name: formulas.symbol(name) for name in recording.states}
    assert len(formulas.parse("+".join([*names, "pi"]), names, "sum").args) == 9


def test_trackpy_export(tmp_path):
    table = pd.DataFrame(walk(60, 5), columns=["y", "x", "mass", "size", "ecc"])
    table.assign(frame=np.arange(30).repeat(2), particle=[4, 9] * 30).to_csv(tmp_path / "a.csv")
    with pytest.raises(SdeidError, match=r"dt=.*columns\.time=frame"):
        read(tmp_path / "a.csv")
    recording = read(tmp_path / "a.csv", columns=Columns(time="frame"))
    assert (recording.states, recording.tracks.starts) == (("y", "x"), 2)
    assert read(tmp_path / "a.csv", 1, Columns(state=["mass", 2])).states == ("mass", "x")


def test_trackmate_export(saved):
    header = [
        "LABEL,ID,TRACK_ID,QUALITY,POSITION_X,POSITION_Y,POSITION_Z,POSITION_T,FRAME",
        "Label,Spot ID,Track ID,Quality,X,Y,Z,T,Frame",
        "Label,Spot ID,Track ID,Quality,X,Y,Z,T,Frame",
        ",,,(quality),(micron),(micron),(micron),(sec),",
    ]
    rows = [
        f"ID{k},{k},{k % 2 if k < 60 else ''},{q},{x},{y},0.0,{k // 2 * 0.5},{k // 2}"
        for k, (q, x, y) in enumerate(walk(62, 3))
    ]
    recording = read(saved(header + rows))
    assert recording.states == ("POSITION_X", "POSITION_Y")
    assert (recording.time_unit, recording.tracks.starts) == ("s", 2)
    assert noted(recording, "Dropped 2 rows with no track")


def test_missing_values_keep_their_interval(saved):
    rows = [f"{x},{y}" for x, y in walk(30, 2)]
    rows[5], rows[9] = "NaN,NaN", ",1.5"
    tracks = read(saved(rows), dt=0.5).tracks
    assert tracks.steps.tolist() == [0.5] * 4 + [1.0] + [0.5] * 23
    assert tracks.states.isnan().sum() == 1


def test_a_blank_line_is_not_bridged(saved):
    values = list(walk(40))
    recording = read(saved([*values[:25], "", *values[25:39], "", values[39]]), dt=1)
    assert recording.tracks.starts == 2
    assert noted(recording, "blank line")
    assert noted(recording, "1 track of a single row")


@pytest.mark.parametrize("header", [[], ["x"], ["x (µm)"], ["Bead position"], ["# x"], ["0"]])
@pytest.mark.parametrize("mark", ".,")
def test_a_single_column(saved, header, mark):
    values = (walk(60) + 100).round(5)
    recording = read(saved(header + [str(x).replace(".", mark) for x in values]), dt=1)
    assert recording.tracks.states.tolist() == [values.tolist()]


@pytest.mark.parametrize(
    ("lines", "options", "message"),
    [
        ([], {}, "is empty"),
        (["t,x"], {}, "no rows"),
        (walk(30), {"dt": None}, "dt="),
        (walk(30), {"dt": -1}, "positive"),
        (walk(30), {"layout": "row"}, "Did you mean 'rows'"),
        (walk(20), {}, "19 steps"),
        (["x", *walk(30), "inf"], {}, "'inf' in column 'x', line 32"),
        (["x,y", "abc,0.5", *(f"{x},{-x}" for x in walk(30))], {}, "'abc' in column 'x', line 2"),
        (["x,c", *(f"{x},7" for x in walk(30))], {}, r"'c' is constant.*columns.state=\[x\]"),
        (["x", *walk(30)], {"columns": Columns(state="y")}, "Choose from: x"),
        (["x,note", '0.5,"a', *(f"{x},b" for x in walk(30))], {}, "quote on line 2"),
        (["x,n", '0.5,"a', *(f"{x},b" for x in walk(30)), '1,c"', "2,d"], {}, "quote on line 2"),
        (
            ["x,u", *(f"{x},{x + 1}" for x in walk(30)), "1,"],
            {"columns": Columns(inputs="u")},
            "'u', line 32.*missing",
        ),
        (["#DIV/0!,0.5", *(f"{x},{-x}" for x in walk(30))], {}, "column 0, line 1"),
        ([f"{1.1**k},{x}" for k, x in enumerate(walk(30))], {}, "columns.time=0"),
        (["x y", *(f"{x} {-x}" for x in walk(30)), "1.5"], {}, "Line 32"),
        ([" ".join(map(str, row)) for row in walk(30, 12)], {}, "layout=rows"),
        (
            ["Flask A,Flask B,Flask C", *(",".join(map(str, row)) for row in walk(30, 3))],
            {},
            "layout=columns",
        ),
        ([f"{k // 10},{x}" for k, x in enumerate(walk(30))], {}, "columns.track=0"),
        (["x\ty", *(f"1,{k + 100}\t{k % 7}" for k in range(30))], {}, "decimals or thousands"),
    ],
)
def test_messages_name_the_cause(saved, lines, options, message):
    with pytest.raises(SdeidError, match=message):
        read(saved(lines), **{"dt": 1, **options})


def test_nothing_is_unpickled_or_unpacked_without_limit(tmp_path, monkeypatch):
    np.save(tmp_path / "objects.npy", np.array([{}, []], dtype=object))
    with pytest.raises(SdeidError, match="never loaded"):
        read(tmp_path / "objects.npy", dt=1)
    header = io.BytesIO()
    about = {"descr": "<f8", "fortran_order": False, "shape": (10**13,)}
    np.lib.format.write_array_header_1_0(header, about)
    with zipfile.ZipFile(tmp_path / "cut.npz", "w") as archive:
        archive.writestr("x.npy", header.getvalue())
    with pytest.raises(SdeidError, match="damaged"):
        read(tmp_path / "cut.npz", dt=1)
    with pytest.raises(SdeidError, match="more than 256 states"):
        read(walk(50, 257), dt=1, layout="long")
    monkeypatch.setattr(limits, "MAX_BYTES", 10_000)
    np.savez_compressed(tmp_path / "zeros.npz", np.zeros(10_000))
    with pytest.raises(SdeidError, match="when unpacked"):
        read(tmp_path / "zeros.npz", dt=1)


def test_a_slip_anywhere_is_refused_or_spoils_only_its_row(saved):
    values, outcomes = walk(40).tolist(), []

    @settings(QUICK, max_examples=120)
    @given(
        sep=st.sampled_from(",; \t"),
        row=st.integers(0, 39),
        place=st.integers(0, 12),
        slip=st.lists(st.sampled_from([*'03,;. \t\n"#-ex/:', "NaN"]), min_size=1, max_size=3),
    )
    def check(sep, row, place, slip):
        lines = [f"{k / 2}{sep}{x}" for k, x in enumerate(values)]
        lines[row] = lines[row][:place] + "".join(slip) + lines[row][place:]
        try:
            tracks = read(saved([f"t{sep}x", *lines])).tracks
        except SdeidError:
            outcomes.append("refused")
            return
        outcomes.append("read")
        found = set(
            zip((tracks.origin + tracks.times).tolist(), tracks.states[0].tolist(), strict=True)
        )
        assert (tracks.steps >= 0).all()
        # A time that leaps ahead may leave its neighbour in a track of a single row.
        assert found >= {(k / 2, x) for k, x in enumerate(values) if abs(k - row) > 1}

    check()
    assert min(outcomes.count("read"), outcomes.count("refused")) > 15


@pytest.mark.skipif(not PUBLIC.is_dir(), reason="the public recordings are absent")
@pytest.mark.parametrize(
    ("name", "options", "shape", "starts", "longest_step"),
    [
        ("10yrCMrate.csv", {"dt": "1/252"}, (1, 14802), 1, 1 / 252),
        ("ectropus.csv", {"dt": 0.12}, (2, 24620), 1, None),
        ("trajectories_x_pattern5.txt", {"dt": 1 / 6, "layout": "rows"}, (1, 35103), 149, None),
        ("tweezers_blurred.csv", {"dt": 0.0025}, (1, 102400), 1, 0.0025),
    ],
)
def test_public_recordings(name, options, shape, starts, longest_step):
    tracks = read(PUBLIC / name, **options).tracks
    assert (tracks.states.shape, tracks.starts) == (shape, starts)
    assert longest_step is None or tracks.steps.max() == pytest.approx(longest_step)


def test_a_glob_of_arrays_keeps_their_tracks(tmp_path):
    np.save(tmp_path / "a.npy", walk(2, 30, 1))
    np.save(tmp_path / "b.npy", walk(3, 30, 1, seed=1))
    ids = sorted(read(tmp_path / "*.npy", dt=1).tracks.ids)
    assert ids == ["a.npy:0", "a.npy:1", "b.npy:0", "b.npy:1", "b.npy:2"]
