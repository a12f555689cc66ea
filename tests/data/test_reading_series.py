"""Series files as people save them give the clean file's result, or a message that names the cause."""

import datetime
import pickle

import h5py
import numpy as np
import pandas as pd
import pytest

from pyg_st_ext import GraphSeries

TIMES = pd.date_range("2024-01-31 23:00", periods=4, freq="30min")
CLEAN = pd.DataFrame({"007": [1.5, 2, np.nan, 4], "NA": [0, 1200.25, -3, 8]}, TIMES)
WIDE = "time,007,NA\n2024-01-31 23:00,1.5,0\n2024-01-31 23:30,2,1200.25\n2024-02-01 00:00,,-3\n2024-02-01 00:30,4,8\n"
HEADER, *ROWS = WIDE.splitlines()
LONG = CLEAN.rename_axis("Time").melt(var_name="Sensor ID", value_name="speed", ignore_index=False).reset_index()


def dated(spelling):
    return "\n".join([HEADER, *(f'"{spelling(time)}"{row[16:]}' for time, row in zip(TIMES, ROWS, strict=True))])


SPELLINGS = {
    "clean": WIDE,
    "semicolons and decimal commas": WIDE.replace(",", ";").replace(".", ","),
    "semicolons and points": WIDE.replace(",", ";"),
    "thousands": WIDE.replace(",", ";").replace(".", ",").replace("1200", "1.200"),
    "quoted thousands": WIDE.replace("1200.25", '"1,200.25"'),
    "tabs": WIDE.replace(",", "\t"),
    "byte-order mark and CRLF": "\ufeff" + WIDE.replace("\n", "\r\n"),
    "title": "Speeds, as measured\n\nExported by us,,\n" + WIDE,
    "separator line": "sep=;\n" + WIDE.replace(",", ";"),
    "units row": WIDE.replace("NA\n", "NA\n,km/h,km/h\n"),
    "blank rows": WIDE.replace("\n2024-02", "\n\n,,\n2024-02") + ",,\n\n",
    "trailing separators": WIDE.replace("\n", ",\n"),
    "spaces and case": WIDE.replace(",", " , ").replace("time", "TimeStamp (local)"),
    "unnamed times": WIDE.replace("time", ""),
    "unsorted and repeated": "\n".join([HEADER, *ROWS[::-1], ROWS[1], ROWS[1].replace(",2,", ",,")]),
    "date and time apart": WIDE.replace("time", "Date,Time").replace(" ", ","),
    "other missing marks": WIDE.replace(",,", ",#N/A,").replace(",-3", ",−3"),
    "day first": dated(lambda time: f"{time:%d/%m/%Y %H:%M}"),
    "month first, 12 hours": dated(lambda time: f"{time.month}/{time.day}/{time:%y %I:%M %p}"),
    "dots": dated(lambda time: f"{time:%d.%m.%Y %H:%M:%S}"),
    "month names": dated(lambda time: f"{time:%b %d, %Y %H:%M}"),
    "compact": dated(lambda time: f"{time:%Y%m%d%H%M}"),
    "epoch seconds": dated(lambda time: time.value // 10**9),
    "epoch milliseconds": dated(lambda time: time.value // 10**6),
    "spreadsheet days": dated(lambda time: f"{(time - pd.Timestamp('1899-12-30')) / pd.Timedelta(days=1):.8f}"),
    "a column of notes": WIDE.replace("\n", ",fine\n"),
    "long, one id in another case": LONG.to_csv(index=False).replace("NA", "na", 1),
    "long": LONG.to_csv(index=False),
    "long, shuffled, with notes and row numbers": LONG.dropna()
    .assign(note="fine")[::-1]
    .iloc[:, ::-1]
    .to_csv(sep=";", decimal=","),
}


@pytest.fixture
def read(tmp_path):
    def read(text, **options):
        (tmp_path / "series.CSV").write_bytes(text if isinstance(text, bytes) else text.encode())
        return GraphSeries.read(tmp_path / "series.CSV", **options)

    return read


def assert_clean(data, expected=CLEAN):
    assert data.node_ids == list(expected.columns)
    assert data.times.equals(expected.index)
    np.testing.assert_array_equal(data.values[..., 0], expected)


@pytest.mark.parametrize("name", SPELLINGS)
def test_spellings(read, name):
    assert_clean(read(SPELLINGS[name]))


MISTAKES = {
    "file is empty": ("\n\n", {}),
    "only a header": (HEADER, {}),
    "got 'broken' in column '007', row 2": (WIDE.replace(",2,", ",broken,"), {}),
    "infinite one for node NA at 2024-02-01 00:30": (WIDE.replace(",8", ",inf"), {}),
    "Node '007' has both 2 and 9 at 2024-01-31 23:30": (WIDE + ROWS[1].replace(",2,", ",9,"), {}),
    "Node 'NA' has both 1 and 8 at 2024-02-01 00:30": (SPELLINGS["long"] + "2024-02-01 00:30:00,NA,1", {}),
    "distinct column names, got '007' twice": (WIDE.replace("NA", "007"), {}),
    "got '773869' twice": ("773869,773869\n60.5,3\n61,4", {}),
    "date in column 'time', got 'Total'": (WIDE + "Total,7.5,1205", {}),
    "has nothing in column 'time'": (WIDE + ",1,2", {}),
    "mistyped.*from 2024-02-01 00:00:00 to 2204-02-01": (WIDE.replace("2024-02-01 00:30", "2204-02-01 00:30"), {}),
    "steps of 30min.*got 2024-02-01 00:31": (WIDE.replace("00:30", "00:31"), {"step": "30min"}),
    "'01/02/2024' may have the day or the month first": ("date,a\n01/01/2024,1\n01/02/2024,2\n01/03/2024,3", {}),
    "got '31/13/2024'": ("date,a\n30/12/2024,1\n31/13/2024,2", {}),
    "got '00:05'": ("time,a\n00:05,1\n00:10,2", {}),
    "'1.200' may have decimals or thousands": ("a;b\n5;1.200\n7;8", {}),
    "may hold node ids or readings": ("5,3,9\n4,4,2\n7,1,0", {}),
    "Line 3 may be a missing step or a blank row": ("a,b\n1,2\n,\n3,4", {}),
    "Choose from 'speed', 'flow' with `values": (LONG.assign(flow=1).to_csv(index=False), {}),
    "no column of times": ("sensor,value\n1,2\n2,3", {}),
    "Found no 'when' among 'time'": (WIDE, {"time": "when"}),
    "has its own times": (WIDE, {"start": "2020"}),
    "time zone such as": (WIDE, {"timezone": "Berlin"}),
    "not in the expected encoding": ("a,é\n1,2".encode("cp1252"), {}),
    "Column 3 has values": ("a,b\n" + "1,2,\n" * 70 + "1,2,3", {}),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_mistakes_are_named_with_their_file(read, message):
    text, options = MISTAKES[message]
    with pytest.raises(ValueError, match=f"series.CSV.*{message}"):
        read(text, **options)


def test_ids_that_look_like_numbers_stay_as_they_are(read):
    assert read("date,node,value\n2024-01-01,007,1\n2024-01-01,7,2\n2024-01-01,1.10,3").node_ids == ["007", "7", "1.10"]
    assert read("date,node,value\n2024-01-01,a,1\n2024-01-01,A,2").node_ids == ["A", "a"]


def test_options_settle_what_is_ambiguous(read):
    dates = "date,a\n01/01/2024,1\n01/02/2024,2\n01/03/2024,3"
    assert [read(dates, day_first=first).times.freqstr for first in (True, False)] == ["MS", "D"]
    assert [read("a;b\n5;1.200\n7;8", decimal=mark).values.max() for mark in ",."] == [1200, 8]
    assert [len(read("5,3,9\n4,4,2\n7,1,0", header=header)) for header in (True, False)] == [2, 3]
    assert read("a,é\n1,2".encode("cp1252"), encoding="cp1252").node_ids == ["a", "é"]
    both = read(LONG.assign(flow=0).to_csv(index=False), values=["FLOW", "speed"], missing=0)
    assert (both.channel_names, np.isnan(both.values[..., 0]).all(), both.values[0, 0, 1]) == (
        ["flow", "speed"],
        True,
        1.5,
    )
    with pytest.raises(TypeError, match="Did you mean 'timezone'"):
        read(WIDE, time_zone="UTC")


@pytest.mark.parametrize(
    ("text", "ids", "steps"),
    [
        ("60.5,3\n61,4\n", None, 2),
        ("773869,767541\n60.5,3\n61,4\n,\n", ["773869", "767541"], 2),
        ("0,1,2\n5,6,7\nNaN,NaN,NaN\n5,6,7\n", ["0", "1", "2"], 3),
        (",4,9\n0,1,2\n1,3,4\n", ["4", "9"], 2),
        ("a b\n1.5 2\n3 4\n", ["a", "b"], 2),
        ("# a,b\nNaN,NaN\n3,4\n", ["a", "b"], 2),
        ("step,a\n10,1\n40,2\n20,3\n", ["a"], 4),
    ],
)
def test_files_without_times(read, text, ids, steps):
    data = read(text)
    assert (data.node_ids, len(data), data.times) == (ids, steps, None)
    assert read(text, start="2024-01-01", step="1h").steps_per_day == 24


@pytest.mark.parametrize("frequency", ["5min", "D", "7D", "MS", "3ME"])
def test_absent_steps_become_missing(read, frequency):
    frame = pd.DataFrame({"a": np.arange(9.0)}, pd.date_range("2024-01-01", periods=9, freq=frequency))
    frame.iloc[[2, 5, 6]] = np.nan
    assert_clean(read(frame.dropna().to_csv()), frame)


@pytest.mark.parametrize("day", ["2024-03-30", "2024-10-26"])
@pytest.mark.parametrize("form", ["offsets", "local", "local, descending", "local, long", "UTC"])
def test_a_daylight_saving_change_does_not_shift_the_time_of_day(read, day, form):
    frame = pd.DataFrame({"a": np.arange(60.0), "b": 1.0}, pd.date_range(day, periods=60, freq="h", tz="Europe/Berlin"))
    local = frame.tz_localize(None)
    written = {"offsets": frame, "local": local, "local, descending": local[::-1], "UTC": frame.tz_convert("UTC")}
    written["local, long"] = local.melt(var_name="node", ignore_index=False)
    data = read(written[form].to_csv(), **({} if form == "offsets" else {"timezone": "Europe/Berlin"}))
    np.testing.assert_array_equal(data.values[..., 0], frame)
    assert (data.times == frame.index).all()
    np.testing.assert_allclose(24 * data.windows([-1], 1).calendar[:, 0], frame.index.hour, atol=1e-4)


def test_days_stay_days_across_a_daylight_saving_change(read):
    frame = pd.DataFrame(
        {"a": np.arange(9.0)}, pd.date_range("2024-03-27", periods=9, tz="America/New_York").shift(-20)
    )
    assert read(frame.to_csv()).steps_per_day == 1


@pytest.mark.parametrize(("first", "step"), [("2024-01-04", "B"), ("2024-01-06", "B"), ("2024-01-01", "D")])
def test_weekends_are_no_gaps_in_working_days(read, first, step):
    days = pd.date_range(first, periods=8, freq=step)
    data = read(pd.DataFrame({"a": np.arange(8.0)}, days).to_csv())
    assert (data.times.tolist(), data.values.ravel().tolist()) == (days.tolist(), list(range(8)))


def test_a_long_table_that_would_be_nearly_all_gaps_is_refused():
    frame = pd.DataFrame({"time": pd.date_range("2024", periods=50_000, freq="min"), "id": range(50_000), "value": 1})
    with pytest.raises(ValueError, match="Does 'id' hold the node ids"):
        GraphSeries.from_frame(frame)


@pytest.mark.parametrize("frame", [CLEAN, CLEAN.reset_index(), LONG, LONG.set_index(["Time", "Sensor ID"])])
def test_frames_and_parquet(frame, tmp_path):
    before = frame.copy()
    frame.to_parquet(tmp_path / "series.parquet")
    assert_clean(GraphSeries.from_frame(frame))
    assert_clean(GraphSeries.read(tmp_path / "series.parquet"))
    pd.testing.assert_frame_equal(frame, before)


@pytest.mark.parametrize("channels", [1, 2])
def test_written_files_and_frames_read_back_and_formulas_stay_text(channels, tmp_path):
    ids = sorted(["=A1", "+1", "@x", "-x", "a,b", "é"])
    data = GraphSeries(np.random.default_rng(0).random((4, 6, channels)), times=TIMES, node_ids=ids)
    data.to_csv(tmp_path / "out.csv")
    cells = pd.read_csv(tmp_path / "out.csv", header=None, dtype=str).to_numpy().ravel()
    assert not any(cell.startswith(("=", "+", "@")) for cell in cells)
    options = {"values": ["channel 0", "channel 1"]} if channels > 1 else {}
    for again in (GraphSeries.read(tmp_path / "out.csv", **options), GraphSeries.from_frame(data.to_frame())):
        assert again.node_ids == ids
        np.testing.assert_allclose(again.values, data.values)


def test_numpy_files(tmp_path):
    values = np.arange(12.0).reshape(4, 3)
    np.save(tmp_path / "a.npy", values)
    np.savez(tmp_path / "b.npz", flow=values, speed=-values)
    (tmp_path / "ids.txt").write_text("x\r\ny\r\nz\r\n")
    mapped = GraphSeries.read(tmp_path / "a.npy", node_ids=tmp_path / "ids.txt")
    assert (type(mapped.values), mapped.node_ids) == (np.memmap, ["x", "y", "z"])
    np.testing.assert_array_equal(GraphSeries.read(tmp_path / "b.npz", values="speed").values, -mapped.values)
    with pytest.raises(ValueError, match="Choose from 'flow', 'speed'"):
        GraphSeries.read(tmp_path / "b.npz")


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("form", ["fixed", "table"])
@pytest.mark.parametrize("zone", [None, "UTC", "Europe/Berlin", datetime.timezone(datetime.timedelta(hours=-3))])
def test_pandas_hdf(form, zone, tmp_path):
    frame = CLEAN.assign(count=[1, 2, 3, 4])[["007", "count", "NA"]].tz_localize(zone)
    frame.to_hdf(tmp_path / "series.h5", key="t", format=form)
    data = GraphSeries.read(tmp_path / "series.h5")
    assert data.times.tz_localize(None).equals(TIMES)
    assert_clean(data, frame.tz_convert(data.times.tz) if zone else frame)


def test_plain_hdf_arrays_are_channels_and_a_vast_one_is_refused(tmp_path):
    with h5py.File(tmp_path / "bike.h5", "w") as file:
        file["bike_pick"], file["bike_drop"] = np.ones((4, 3)), np.zeros((4, 3))
    data = GraphSeries.read(tmp_path / "bike.h5")
    assert (data.channel_names, data.values[0, 0].tolist()) == (["bike_drop", "bike_pick"], [0, 1])
    with h5py.File(tmp_path / "vast.h5", "w") as file:
        file.create_dataset("data", (10**7, 10**5), "f4", chunks=(10, 10))
    with pytest.raises(ValueError, match="at most 8,589,934,592 values"):
        GraphSeries.read(tmp_path / "vast.h5")


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


@pytest.mark.filterwarnings("ignore")
def test_no_file_runs_code(tmp_path):
    trap = Trap(tmp_path / "sprung")
    np.save(tmp_path / "a.npy", np.array([[trap]]))
    np.savez(tmp_path / "a.npz", data=np.array([[trap]]))
    (tmp_path / "a.pkl").write_bytes(pickle.dumps([["007", "NA"], {}, trap]))
    CLEAN.to_hdf(tmp_path / "clean.h5", key="df")
    CLEAN.assign(other=trap).to_hdf(tmp_path / "a.h5", key="df")
    with h5py.File(tmp_path / "clean.h5", "a") as file:
        file["df/axis1"].attrs["freq"] = np.bytes_(pickle.dumps(trap, 0))
    assert_clean(GraphSeries.read(tmp_path / "clean.h5"))
    for name in ("a.npy", "a.npz", "a.h5", "a.pkl"):
        for files in ((tmp_path / name,), (tmp_path / "clean.h5", tmp_path / name)):
            with pytest.raises(ValueError, match=name):
                GraphSeries.read(*files)
    assert not trap.path.exists()


@pytest.mark.parametrize("suffix", [".npy", ".npz", ".h5", ".parquet", ".xlsx"])
def test_a_file_of_another_kind_is_named(suffix, tmp_path):
    (tmp_path / f"a{suffix}").write_text(WIDE)
    with pytest.raises(ValueError, match=f"a{suffix}: "):
        GraphSeries.read(tmp_path / f"a{suffix}")


NUMBERED = CLEAN.rename_axis("time").reset_index()


@pytest.mark.parametrize("label", [None, "index", "Unnamed: 0", "X"])
def test_row_numbers_beside_the_times_are_no_node(read, label):
    assert_clean(read(NUMBERED.set_axis(range(5, 9)).to_csv(index_label=label)))


def test_row_numbers_from_anywhere_show_a_header(read):
    data = read(",101,102\n7,1,2\n8,3,4\n9,5,6\n")
    assert (data.node_ids, data.values[..., 0].tolist()) == (["101", "102"], [[1, 2], [3, 4], [5, 6]])


def test_numpys_header(tmp_path):
    np.savetxt(tmp_path / "series.txt", [[1, 2], [3, 4]], header="A B")
    data = GraphSeries.read(tmp_path / "series.txt")
    assert (data.node_ids, data.values[..., 0].tolist()) == (["A", "B"], [[1, 2], [3, 4]])


@pytest.mark.parametrize(("step", "spelling"), [("MS", "%Y%m"), ("W-MON", "%G%V")])
def test_compact_months_and_weeks(read, step, spelling):
    frame = CLEAN.set_axis(pd.date_range("2020-12-10", periods=4, freq=step) - pd.DateOffset(months=2 * (step == "MS")))
    assert_clean(read(frame.to_csv(index_label="time", date_format=spelling)), frame)


def test_months_with_dots_are_not_taken_as_days(read):
    frame = CLEAN.set_axis(pd.date_range("2020-11", periods=4, freq="MS"))
    with pytest.raises(ValueError, match="the day or the month first"):
        read(frame.to_csv(date_format="%m.%d.%Y"))


def test_levels_are_found_by_name():
    data = GraphSeries.from_frame(pd.concat({"speed": CLEAN, "flow": 2 * CLEAN}, axis=1, names=[None, "sensor"]))
    assert (data.node_ids, data.channel_names) == (["007", "NA"], ["speed", "flow"])
    np.testing.assert_array_equal(data.values[..., 1], 2 * CLEAN)
