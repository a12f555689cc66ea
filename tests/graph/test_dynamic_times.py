"""Exact times, windows by a step, limits and bad input."""

import datetime
from math import inf, nan

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st
from torch_geometric.data import TemporalData

from pyg_st_ext.graph.dynamic import Contacts, EdgeOrientedGraph, Events, GraphSequence, Stream

EPOCH_NS = 1_700_000_000_000_000_001
DATES = np.array(["2024-03-01T06:00", "2024-03-03T06:00"], "datetime64[m]")


def loops(t):
    return Contacts([0] * len(t), [0] * len(t), t)


def weights(sequence):
    return [graph.edge_weight.sum().item() for graph in sequence]


@given(
    st.lists(st.integers(-300, 300), min_size=1), st.sampled_from([1, 0.1, 1 / 3]), st.sampled_from([1, 7, 0.1, 0.3])
)
@example([0, 43], 0.1, 0.1)
def test_a_step_loses_nothing_and_adds_no_window(ticks, unit, step):
    t = [tick * unit for tick in ticks]
    sequence = loops(t).to_snapshots(step=step)
    assert sequence.edges()[2].sum() == len(t)
    assert sequence.boundaries[0] == min(t)
    assert sequence.boundaries[-2] <= max(t) < sequence.boundaries[-1]


def test_steps_reach_every_finite_end():
    events = Events([0, 1], [1, 0], [1, 2], [5, inf])
    assert weights(events.to_snapshots(step=2, start=0, weight="overlap")) == [1, 4, 4]
    assert len(loops([]).to_snapshots(step=1)) == 0


@pytest.mark.parametrize("step", [1, 1.0])
def test_epoch_seconds_and_nanoseconds_stay_exact(step):
    for first in (1_700_000_001, 1_700_000_001.0, EPOCH_NS):
        assert weights(loops([first + 2, first, first + 2]).to_snapshots(step=step)) == [1, 0, 2]


def test_an_endless_event_rounds_no_time():
    events = Events([0, 1], [1, 0], [EPOCH_NS, EPOCH_NS + 1], [2**60 + 1, inf])
    for each in (events, events.to_stream().to_events(), Events.from_temporal_data(events.to_temporal_data())):
        assert each.t.tolist() == [EPOCH_NS, EPOCH_NS + 1]
        assert each.end.tolist() == [EPOCH_NS + 2**60 + 1, 2**63 - 1]
        assert each.duration[1] == inf
        assert weights(each.to_snapshots([EPOCH_NS, EPOCH_NS + 1, EPOCH_NS + 4], weight="overlap")) == [1, 6]


@pytest.mark.parametrize(
    "t",
    [
        DATES,
        DATES.tolist(),
        pd.Series(DATES),
        list(pd.Series(DATES)),
        pd.Series(DATES).dt.tz_localize("UTC").dt.tz_convert(datetime.timezone(datetime.timedelta(hours=9))),
    ],
)
@pytest.mark.parametrize("step", [np.timedelta64(1, "D"), datetime.timedelta(days=1), pd.Timedelta(hours=24)])
def test_dates_go_with_timedeltas(t, step):
    sequence = loops(t).to_snapshots(step=step, start=datetime.date(2024, 3, 1))
    assert weights(sequence) == weights(loops(t).to_snapshots(sequence.boundaries)) == [1, 0, 1]
    assert np.array_equal(sequence.to_stream().t, np.arange("2024-03-01", "2024-03-04", dtype="datetime64[D]"))
    assert np.array_equal(loops(t).to_events().t, DATES)


@pytest.mark.parametrize(
    "options",
    [
        {"duration": np.array([1, "NaT"], "timedelta64[h]")},
        {"duration": [datetime.timedelta(hours=1), pd.NaT]},
        {"duration": [pd.Timedelta(hours=1), inf]},
        {"end": pd.to_datetime(["2024-03-01 07:00", None])},
    ],
)
def test_dated_events_overlap_in_seconds(options):
    events = Events([0, 1], [1, 0], DATES, **options).to_stream().to_events()
    assert np.isnat(events.duration).tolist() == np.isnat(events.end).tolist() == [False, True]
    assert weights(events.to_snapshots(step=np.timedelta64(1, "D"), weight="overlap")) == [3600, 0, 86400]


BAD = {
    "finite numbers in t, got nan at position 1": lambda: loops([0, nan]),
    "a time throughout t, got NaT": lambda: loops(np.array(["NaT"], "datetime64[s]")),
    "1678 to 2261.*got 9999": lambda: loops(np.array(["9999"], "datetime64[D]")),
    "t to fit int64": lambda: loops([2**63]),
    "t as int64 or float64 numbers, got dtype <U": lambda: loops(["monday"]),
    "only dates or only timedeltas in t, got 5": lambda: loops([datetime.date(2024, 3, 1), 5]),
    r"dst of shape \[2\], got \[1\]": lambda: Contacts([0, 1], [0], [0, 1]),
    r"weight of shape \[1, ...\], got \[2\]": lambda: Contacts([0], [0], [0], [1, 2]),
    "finite edge weights, got inf": lambda: Contacts([0], [0], [0], [inf]),
    "dst from 0 to 2, got 3": lambda: Contacts([0], [3], [0], num_nodes=3),
    "src from 0 to 1, got -1": lambda: Contacts([-1], [1], [0]),
    "whole numbers in src, got 0.5": lambda: Contacts([0.5], [1], [0]),
    "key fits int64": lambda: Contacts([2**40], [1], [0]),
    "columns of Contacts, got 't'": lambda: Contacts([0], [1], [0], attributes={"t": [0]}),
    "durations of 0 or more, got -1 at position 0": lambda: Events([0, 0], [1, 1], [5, 0], [-1, 1]),
    "finite numbers in duration, got nan": lambda: Events([0], [1], [0], [nan]),
    "ends no earlier than their starts, got 4": lambda: Events([0], [1], [5], end=[4]),
    "end and duration fit int64": lambda: Events([0], [1], [2**62 + 1], [2**62]),
    "either duration or end, got neither": lambda: Events([0], [1], [0]),
    "integer times that float64 holds exactly": lambda: Events([0], [1], [EPOCH_NS], 0.5),
    "sign of .1 or −1, got 0": lambda: Stream([0], [1], [0], [0]),
    "sign of .1 or −1, got False": lambda: Stream([0], [1], [0], [False]),
    "deletion of the absent edge 0 -> 1 at position 1": lambda: Stream([0, 0], [1, 1], [5, 0], [1, -1], strict=True),
    "with duration or end": lambda: Events.from_temporal_data(loops([0]).to_temporal_data()),
    "TemporalData with t,": lambda: Contacts.from_temporal_data(TemporalData(torch.ones(1), torch.ones(1))),
    "increasing boundaries, got 1 at position 2": lambda: loops([0]).to_snapshots([0, 2, 1]),
    "pass step=": lambda: loops([0]).to_snapshots(5),
    "got boundaries and step": lambda: loops([0]).to_snapshots([0, 1], step=1),
    "a step above 0, got 0": lambda: loops([0]).to_snapshots(step=0),
    "no later than the first time, 0, got 1": lambda: loops([0]).to_snapshots(step=1, start=1),
    "step as timedelta64, got dtype int": lambda: loops(DATES).to_snapshots(step=60),
    "boundaries as datetime64": lambda: loops(DATES).to_snapshots([0, 1]),
    "unit of fixed length": lambda: loops(DATES).to_snapshots(step=np.timedelta64(1, "M")),
    "resolve a step of 1": lambda: loops([1e18]).to_snapshots(step=1),
    "last boundary that fits": lambda: loops([2**63 - 5]).to_snapshots(step=10),
    "weights to sum": lambda: loops([0]).to_snapshots(step=1, weight="sum"),
    "absent node 0 in snapshot 0": lambda: loops([0]).to_snapshots(step=1, present=[[False]]),
    r"weight of shape \[1, 3\], got \[2, 3\]": lambda: EdgeOrientedGraph.from_dense([[0], [1]], np.ones((2, 3))),
    "windows, got 1.7e.18 for a step of 1 from 0 to": lambda: loops([0, EPOCH_NS]).to_snapshots(step=1),
    "windows, got inf": lambda: loops([0, 1e300]).to_snapshots(step=1e-300),
    "edges in all snapshots, got 100,000,000": lambda: Events(*[range(1000)] * 2, [0] * 1000, 10**5).to_snapshots(
        step=1
    ),
    "node copies.* got 3,000,000,000": lambda: GraphSequence.from_graphs([[]] * 3, None, 10**9).to_node_oriented(),
    "dense weights": lambda: Contacts(*[range(40_000)] * 3).to_snapshots(step=1).to_edge_oriented().to_dense(),
}


@pytest.mark.parametrize("message", BAD)
def test_bad_input_is_refused_with_its_cause(message):
    with pytest.raises((ValueError, TypeError), match=message):
        BAD[message]()


def test_a_decimal_step_keeps_decimal_times_in_their_own_windows():
    sequence = Contacts([0] * 30, [1] * 30, [tenths / 10 for tenths in range(30)]).to_snapshots(step=0.1)
    assert [graph.edge_weight.tolist() for graph in sequence] == [[1]] * 30
