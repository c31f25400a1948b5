"""Time: stamps, dates, counters and dt."""

import numpy as np
import pandas as pd
import pytest

from sdeid.data.reading import Columns, read
from sdeid.errors import SdeidError


@pytest.fixture
def timed(tmp_path):
    """Read a file with these stamps and one erratic state."""

    def read_stamps(stamps, heading="t", rows=slice(None), **options):
        table = pd.DataFrame({heading: stamps, "x": np.sin(np.arange(len(stamps)) ** 2)})
        table.iloc[rows].to_csv(tmp_path / "a.csv", index=False)
        return read(tmp_path / "a.csv", **options)

    return read_stamps


def steps(recording):
    return recording.tracks.steps.numpy()


@pytest.mark.parametrize(
    ("rate", "decimals"), [(30, 3), (60, 2), (29.97, 4), (250, 2), (30, 0), (40, 2), (7, 6)]
)
@pytest.mark.parametrize("unit", [1, 1000])
def test_rounded_stamps_become_the_even_clock(timed, rate, decimals, unit):
    ticks = np.r_[0:600, 750:1500]
    recording = timed((ticks / rate + 1e-9).round(decimals) * unit)
    assert steps(recording) == pytest.approx(np.diff(ticks) / rate * unit, rel=1e-5)


@pytest.mark.parametrize(
    "gaps",
    [
        np.random.default_rng(0).exponential(size=200),
        np.random.default_rng(0).uniform(0.9, 1.1, size=200),
        np.random.default_rng(0).integers(1, 3, size=200) * 0.01,
        np.r_[[0.1] * 50, 0.2, [0.1] * 50],
        np.tile([0.25, 0.5], 50),
        np.r_[[0.1] * 50, [0.11] * 50],
    ],
)
def test_uneven_times_stay(timed, gaps):
    assert steps(timed(np.r_[0, gaps.cumsum()])) == pytest.approx(gaps)


def test_epoch_stamps_keep_their_digits(timed):
    gaps = np.random.default_rng(0).integers(1, 50, size=60)
    ticks = np.r_[0, gaps.cumsum()]
    assert steps(timed(1_700_000_000 * 10**9 + ticks)).tolist() == gaps.tolist()
    assert steps(timed(1.7e9 + ticks / 1000)) == pytest.approx(gaps / 1000, rel=1e-10)


@pytest.mark.parametrize(
    "rows",
    [
        slice(None, None, -1),
        np.random.default_rng(0).permutation(50),
        np.r_[0:10, 11, 10, 12:50],
        np.r_[25:50, 0:25],
        np.r_[0:10, 9:50],
    ],
)
def test_rows_out_of_order_are_sorted(timed, rows):
    times = np.arange(50) * 0.1
    recording = timed(times, rows=rows)
    assert recording.tracks.states.tolist() == timed(times).tracks.states.tolist()
    assert recording.tracks.starts == 1


def test_restarts_begin_tracks(timed):
    assert timed(np.r_[0:20, 0:15, 3:30] * 0.1).tracks.starts == 3
    assert timed(np.tile([0, 0.1], 30)).tracks.starts == 30
    uneven = np.random.default_rng(0).exponential(size=(3, 40)).cumsum(axis=1)
    assert timed(uneven.ravel()).tracks.starts == 3


def test_dt_overrides_but_gaps_remain(timed):
    recording = timed(np.r_[0:20, 22:40, 60.5:80] * 0.1, dt=2)
    assert recording.tracks.starts == 2
    assert sorted(set(steps(recording))) == [2, 6]


def test_dt_overrides_uneven_and_repeating_stamps(timed):
    uneven = np.random.default_rng(0).uniform(0.5, 2, 60).cumsum() + 100 * (np.arange(60) > 30)
    for stamps in (uneven, (uneven / 4).round()):
        recording = timed(stamps, dt=2)
        assert (recording.tracks.starts, set(steps(recording))) == (2, {2})


def test_a_counter_is_not_a_time(timed):
    frames = np.r_[0:20, 21:40]
    with pytest.raises(SdeidError, match="dt="):
        timed(frames, "frame")
    assert steps(timed(frames, "frame", dt=0.5)).tolist() == (np.diff(frames) / 2).tolist()
    assert steps(timed(frames, "frame", columns=Columns(time=0))).max() == 2


def test_a_row_index_shows_gaps_but_is_no_time():
    frame = pd.DataFrame({"x": np.sin(np.arange(80) ** 2)})
    assert steps(read(frame.drop(7), dt=1)).max() == 2
    with pytest.raises(SdeidError, match="dt="):
        read(frame.iloc[::2])


def test_single_precision_stamps_become_the_even_clock(timed):
    stamps = (np.arange(5000) / 30).astype(np.float32)
    assert steps(timed(stamps.astype(float))) == pytest.approx(1 / 30, rel=1e-9)


def test_a_capital_t_may_be_a_temperature(timed):
    assert timed(np.cos(np.arange(40) ** 2), "T", dt=1).states == ("T", "x")
    assert timed(np.arange(40) * 0.5, "T").states == ("x",)


@pytest.mark.parametrize("form", ["%Y-%m-%d", "%m/%d/%Y", "%d.%m.%y", "%d %b %Y", "%Y%m%d"])
def test_daily_dates(timed, form):
    days = pd.bdate_range("2024-01-01", periods=60).delete(20)
    assert steps(timed(days.strftime(form), "Date", dt="1/252")) == pytest.approx(1 / 252)
    recording = timed(days.strftime(form), "Date")
    assert recording.time_unit == "days"
    assert steps(recording).tolist() == days.diff().days[1:].tolist()


@pytest.mark.parametrize(
    "form",
    [
        "%Y-%m-%d %H:%M:%S,%f UTC",
        "%Y-%m-%d %H:%M:%S.%f",
        "%Y-%m-%dT%H:%M:%S%z",
        "%m/%d/%Y %I:%M:%S %p",
        "%H:%M:%S",
    ],
)
def test_times_of_day(timed, form):
    moments = pd.date_range("2024-03-04 11:59:30", periods=40, freq="2s", tz="UTC")
    recording = timed(moments.strftime(form), "when")
    assert (recording.time_unit, set(steps(recording))) == ("s", {2})


def test_a_clock_runs_on_past_midnight(timed):
    moments = pd.date_range("2024-03-04 23:59:30", periods=40, freq="2s")
    recording = timed(moments.strftime("%H:%M:%S"))
    assert recording.tracks.times.tolist() == list(range(0, 80, 2))
    assert recording.tracks.states[0, 0] == 0


def test_a_series_is_timed_by_its_index():
    series = pd.Series(np.sin(np.arange(40)), pd.date_range("2024", periods=40, freq="min"))
    assert set(steps(read(series))) == {60}


def test_doubtful_dates_are_refused(timed):
    months = pd.date_range("2020-01-01", periods=30, freq="MS").strftime("%d/%m/%Y")
    with pytest.raises(SdeidError, match=r"'01/02/2020'.*line 3.*day or the month"):
        timed(months)
    days = list(pd.date_range("2020-01-01", periods=30).strftime("%Y-%m-%d"))
    with pytest.raises(SdeidError, match=r"'2020-02-31'.*line 32"):
        timed([*days, "2020-02-31"])


def test_interleaved_tracks_are_not_taken_for_rounded_stamps(timed):
    with pytest.raises(SdeidError, match=r"columns\.track="):
        timed(np.arange(40).repeat(3), "frame", dt=1)
    times = np.arange(40).repeat(2) * 0.1
    positions = np.sin(times) + np.tile([0, 5], 40)
    with pytest.raises(SdeidError, match=r"columns\.track="):
        read(pd.DataFrame({"t": times, "x": positions}))
    assert read(pd.DataFrame({"t": times, "x": positions, "fish": [3, 8] * 40})).tracks.starts == 2


def clock(recording):
    return recording.tracks.origin + recording.tracks.times.numpy()


def test_times_are_on_the_files_own_clock(timed):
    ticks = np.arange(40, 80)
    assert clock(timed(ticks / 4)).tolist() == list(ticks / 4)
    assert clock(timed(ticks / 4, dt=0.25)).tolist() == list(ticks / 4)
    assert clock(timed(ticks, "frame", dt=0.5)).tolist() == list(ticks / 2)
    assert clock(timed(pd.to_datetime(ticks, unit="D"))).tolist() == list(ticks)
    assert clock(timed(pd.to_datetime(ticks, unit="s"))).tolist() == list(ticks)
    assert clock(read(np.r_[np.nan, np.sin(ticks)], dt=2)).tolist() == list(range(2, 82, 2))


def test_minutes_and_seconds(timed):
    seconds = np.arange(3000, 4200, 10)
    stamps = [f"{k // 60}:{k % 60:02}" for k in seconds]
    with pytest.raises(SdeidError, match=r"'50:00'.*line 2.*minutes and seconds, or hours"):
        timed(stamps)
    assert clock(timed(stamps, "time (mm:ss)")).tolist() == list(seconds)
    assert clock(timed(stamps, "time (hh:mm)")).tolist() == list(60 * seconds)
    assert set(steps(timed(stamps, dt=3))) == {3}
    # A spreadsheet drops the hours, and a stopwatch adds them when it needs them.
    assert clock(timed([f"{k // 60 % 60:02}:{k % 60:02}.0" for k in seconds])).tolist() == list(
        seconds
    )
    stamps[60:] = [f"1:{k // 60 - 60:02}:{k % 60:02}" for k in seconds[60:]]
    assert clock(timed(stamps)).tolist() == list(seconds)


def test_a_date_with_a_time_of_day():
    moments = pd.date_range("2024-01-13 23:00", periods=40, freq="5min")
    table = pd.DataFrame({"Date": moments.strftime("%d/%m/%Y"), "Time": moments.strftime("%H:%M")})
    recording = read(table.assign(x=np.sin(np.arange(40))))
    assert clock(recording).tolist() == [moment.timestamp() for moment in moments]


@pytest.mark.parametrize(
    ("start", "step", "form"),
    [
        ("1500-01-01", 3000, "%Y-%m-%d"),
        ("1500-01-01", 3000, "%d/%m/%Y"),
        ("1962-01-15", 100, "%m/%d/%y"),
        ("1950-01-15", 300, "%d-%b-%y"),
        ("1941-01-15", 30, "%d.%m.%y"),
    ],
)
def test_dates_over_centuries_and_with_short_years(timed, start, step, form):
    days = np.datetime64(start) + step * np.arange(80)
    assert clock(timed([day.strftime(form) for day in days.tolist()])).tolist() == list(
        days.astype(int)
    )


def test_a_spreadsheets_serial_dates_are_pointed_out(timed):
    assert "spreadsheet's dates" in timed(45292 + np.arange(40), "Date").notes[-1]


def test_a_short_year_may_come_first(timed):
    with pytest.raises(SdeidError, match="the day or the year"):
        timed(pd.date_range("2024-01-01", periods=50).strftime("%y-%m-%d"))


@pytest.mark.parametrize("day", ["2023-03-25", "2023-10-28"])
@pytest.mark.parametrize("minutes", [10, 60])
@pytest.mark.parametrize("rows", [slice(None), slice(None, None, -1)])
def test_local_times_across_a_change_of_daylight_saving(timed, day, minutes, rows):
    moments = pd.date_range(f"{day} 20:00", periods=90, freq=f"{minutes}min", tz="Europe/Berlin")
    expected, local = [moment.timestamp() for moment in moments], moments.tz_localize(None)
    assert clock(timed(moments, rows=rows)).tolist() == expected
    assert clock(timed(local, rows=rows, timezone="Europe/Berlin")).tolist() == expected
    with pytest.raises(SdeidError, match=r"daylight saving.*timezone="):
        timed(local, rows=rows)


@pytest.mark.parametrize(("step", "digits"), [(0.02, 4), (1 / 30, 4), (0.25, 3), (0.004, 3)])
def test_stamps_of_a_few_significant_digits(timed, step, digits):
    times = np.arange(8000) * step
    assert clock(timed([f"{t:.{digits}g}" for t in times])) == pytest.approx(times, abs=step / 100)


def since_1970(moments, recording):
    unit = pd.Timedelta(1, "D" if recording.time_unit == "days" else "s")
    return pytest.approx(((moments - pd.Timestamp(0)) / unit).to_numpy(), abs=1e-5, rel=0)


@pytest.mark.parametrize(
    ("form", "start", "step"),
    [
        ("%Y%m%d", "2024-01-10", "D"),
        ("%Y%m%d", "2024-01-10", "B"),
        ("%Y%m%d", "1900-01-01", "MS"),
        ("%Y%m%d%H", "2024-01-10", "6h"),
        ("%Y%m%d%H%M", "2024-01-10", "10min"),
        ("%Y%m%d%H%M%S", "2024-01-10", "7s"),
        ("%y%m%d%H%M%S", "2020-01-10 10:00", "45s"),
        ("%Y%m", "1850-01-01", "MS"),
        ("%Y%m", "2001-01-01", "QS"),
        ("%y%m%d", "2009-11-10", "D"),
        ("%y%m%d", "1999-10-10", "D"),
        ("%Y%j", "2023-11-10", "D"),
        ("%d%m%Y", "2023-11-10", "D"),
        ("%m%d%y", "2023-11-10", "D"),
    ],
)
@pytest.mark.parametrize("is_even", [True, False])
def test_compact_dates(timed, form, start, step, is_even):
    moments = pd.date_range(start, periods=300, freq=step)
    moments = moments[np.random.default_rng(0).random(300) < (1 if is_even else 0.6)]
    recording = timed(moments.strftime(form), "time")
    assert clock(recording) == since_1970(moments, recording)


@pytest.mark.parametrize(("start", "step"), [("0:00", 10), ("9:00", 90), ("23:55", 2.25)])
@pytest.mark.parametrize("kind", [str, float])
def test_compact_times_of_day(timed, start, step, kind):
    moments = pd.date_range(f"1970-01-01 {start}", periods=400, freq=f"{step}s")
    recording = timed(moments.strftime("%H%M%S.%f").astype(kind), "time")
    assert clock(recording) == since_1970(moments, recording)


def test_compact_times_that_are_doubtful_or_wrong(timed):
    stamps = pd.date_range("2024-01-01", periods=100, freq="5min").strftime("%H%M").astype(int)
    with pytest.raises(SdeidError, match="minutes and seconds, or hours"):
        timed(stamps, "time")
    assert set(steps(timed(stamps, "time (hh:mm)"))) == set(steps(timed(stamps, "hhmm"))) == {300}
    assert set(steps(timed(stamps, "time (ms)"))) == {5, 45}
    days = pd.date_range("2024-01-01", periods=60).strftime("%Y%m%d")
    with pytest.raises(SdeidError, match=r"'20240231'.*line 62.*not a time"):
        timed([*days, "20240231"], "time")


@pytest.mark.parametrize(
    "times",
    [
        100_000 + np.arange(60),
        2_024_001 + np.r_[0:100, 150:300],
        1_701_010_100 + np.arange(24),
        1_700_000_000 + 600 * np.arange(500),
        10_000_101 + 10_000 * np.r_[0:100, 150:300],
        50 * np.r_[0:40, 45:100],
        (100 * np.arange(50)[:, None] + np.arange(50)).ravel(),
        (10_000 * np.arange(20)[:, None] + np.arange(30)).ravel(),
        (100_001 + 100 * np.arange(50)[:, None] + np.arange(10)).ravel(),
        np.r_[0:10, 10:55:5, 100:600:50],
    ],
)
def test_numbers_that_could_be_compact_stamps_stay(timed, times):
    assert clock(timed(times, "time")).tolist() == times.tolist()


@pytest.mark.parametrize(
    ("forms", "step"),
    [
        ({"year": "%Y", "month": "%-m"}, "MS"),
        ({"year": "%Y", "month": "%B", "day": "%d"}, "D"),
        ({"Day": "%d", "Month": "%m", "Year": "%Y"}, "D"),
        ({"year": "%Y", "doy": "%j", "hhmm": "%H%M"}, "h"),
        ({"YY": "%y", "MM": "%m", "DD": "%d", "hh": "%H", "mm": "%M"}, "10min"),
        ({"year": "%Y", "month": "%-m", "day": "%-d", "time": "%H:%M"}, "10min"),
        ({"date": "%Y-%m-%d", "hour": "%-H"}, "h"),
        ({"date": "%Y-%m-%d %H:%M", "hour": "%-H"}, "10min"),
        ({"date": "%Y%m%d", "time": "%H%M%S"}, "10min"),
    ],
)
def test_a_time_in_several_columns(tmp_path, forms, step):
    moments = pd.date_range("2023-12-31", periods=300, freq=step).delete([7, 100, 101])
    table = pd.DataFrame({heading: moments.strftime(form) for heading, form in forms.items()})
    table.assign(x=np.sin(np.arange(297) ** 2)).to_csv(tmp_path / "a.csv", index=False)
    for columns in (Columns(), Columns(time=list(forms))):
        recording = read(tmp_path / "a.csv", columns=columns)
        assert (recording.states, clock(recording)) == (("x",), since_1970(moments, recording))


def test_fields_of_a_time_and_what_only_resembles_them():
    ticks, x = np.arange(86_000, 87_000, 10), np.sin(np.arange(100) ** 2)
    table = pd.DataFrame({"hour": ticks // 3600 % 24, "min": ticks // 60 % 60, "sec": ticks % 60})
    assert clock(read(table.assign(x=x))).tolist() == list(ticks)
    table = pd.DataFrame({"day": np.arange(100) / 24, "hour": np.arange(100), "x": x})
    assert clock(read(table)) == pytest.approx(table.day)
    table = pd.DataFrame({"year": 2023, "month": 2, "day": np.arange(1, 30), "x": x[:29]})
    with pytest.raises(SdeidError, match=r"row 28 .*no real time"):
        read(table)


@pytest.mark.parametrize("form", ["%H:%M:%S:000", "%Y-%j", "week %U, %a"])
def test_times_in_an_unknown_spelling(timed, form):
    with pytest.raises(SdeidError, match=r"line 2 .*not a time.*YYYY-MM-DD hh:mm:ss"):
        timed(pd.date_range("2024-01-10", periods=40).strftime(form), "time")
