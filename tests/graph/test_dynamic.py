"""The specification's vectors, and every conversion against plain loops."""

import json
from collections import Counter
from itertools import pairwise
from math import inf

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch_geometric.data import TemporalData
from torch_geometric_temporal.dataset import EnglandCovidDatasetLoader, TwitterTennisDatasetLoader

from pyg_st_ext.graph.dynamic import Contacts, EdgeOrientedGraph, Events, GraphSequence, NodeOrientedGraph, Stream

NODES = 3
TAU = [0, 2, 4]

nodes = st.integers(0, NODES - 1)
# Few values, so that times often tie with each other and with the boundaries.
times = st.integers(-3, 8) | st.integers(-6, 16).map(lambda half: half / 2)
boundaries = st.lists(times, min_size=2, max_size=6, unique=True).map(sorted)


def rows(last):
    return st.lists(st.tuples(st.integers(0, 1), nodes, times, last), max_size=25)


contact_rows = rows(st.integers(-2, 5))
event_rows = rows(st.sampled_from([0, 1, 2, 5, 0.5, inf]))
stream_rows = rows(st.sampled_from([1, -1]))


def build(kind, rows, **options):
    return kind(*([row[column] for row in rows] for column in range(4)), num_nodes=NODES, **options)


def zipped(*columns):
    return list(zip(*(column.tolist() for column in columns), strict=True))


def matrices(sequence):
    """Each snapshot as `{(u, v): weight}`."""
    result = [Counter() for _ in range(len(sequence))]
    edge_index, steps, weights = sequence.edges()
    for u, v, step, weight in zipped(*edge_index, steps, weights):
        result[step][u, v] += weight
    return [dict(matrix) for matrix in result]


def binary(matrices):
    return [dict.fromkeys(matrix, 1) for matrix in matrices]


def in_time_order(rows):
    return sorted(rows, key=lambda row: row[2])


def merged(rows):
    intervals = []
    for u, v, t, duration in sorted(rows):
        if intervals and intervals[-1][:2] == [u, v] and t <= intervals[-1][3]:
            intervals[-1][3] = max(intervals[-1][3], t + duration)
        else:
            intervals.append([u, v, t, t + duration])
    return intervals


@st.composite
def sequences(draw):
    graphs = draw(st.lists(st.lists(st.tuples(nodes, nodes, st.integers(0, 3)), max_size=4), min_size=1, max_size=6))
    present = draw(st.sampled_from([None, "active", "span", "mask"]))
    if present == "mask":
        marked = [draw(st.sets(nodes)) | {node for edge in graph for node in edge[:2]} for graph in graphs]
        present = [[node in step for node in range(NODES + 1)] for step in marked]
    edges = [np.array(graph).reshape(-1, 3).T for graph in graphs]
    x = torch.randn(len(graphs), NODES + 1, 2)
    sequence = GraphSequence.from_graphs([e[:2] for e in edges], [e[2] for e in edges], present=present, x=x)
    return sequence[draw(st.integers(0, 1)) : draw(st.sampled_from([None, -1]))]


def masks(sequence):
    return [[True] * sequence.num_nodes] * len(sequence) if sequence.presence is None else sequence.present.tolist()


def test_the_vectors_for_contacts_and_events():
    assert matrices(Contacts([0, 0, 1], [1, 1, 2], [0, 1, 2]).to_snapshots(TAU)) == [{(0, 1): 2}, {(1, 2): 1}]
    assert matrices(Events([0], [1], [1], [2]).to_snapshots(TAU, weight="overlap")) == [{(0, 1): 1}, {(0, 1): 1}]
    assert matrices(Events([0], [1], [1], [1]).to_snapshots(TAU)) == [{(0, 1): 1}, {}]


def test_the_vectors_for_a_stream_and_the_static_graphs():
    sequence = Stream([0, 1, 0], [1, 2, 1], [0, 1, 3], [1, 1, -1]).to_snapshots(TAU)
    assert matrices(sequence) == [{(0, 1): 1, (1, 2): 1}, {(1, 2): 1}]
    union, copies = sequence.to_edge_oriented(), sequence.to_node_oriented()
    assert zipped(union.edge_index.T, union.to_dense()[0]) == [([0, 1], [1, 0]), ([1, 2], [1, 1])]
    assert zipped(*copies.to_graph(copies.SPATIAL).edge_index) == [(0, 1), (1, 2), (4, 5)]
    assert zipped(*copies.to_graph(copies.TEMPORAL).edge_index) == [(0, 3), (1, 4), (2, 5)]
    assert (copies.to_graph().num_nodes, copies.to_graph().num_edges) == (6, 6)


@given(contact_rows, boundaries, st.booleans())
def test_contacts_to_snapshots(rows, tau, cumulative):
    counts, sums = [], []
    for low, high in pairwise(tau):
        inside = [row for row in rows if (tau[0] if cumulative else low) <= row[2] < high]
        counts.append(dict(Counter(row[:2] for row in inside)))
        sums.append({pair: sum(row[3] for row in inside if row[:2] == pair) for pair in counts[-1]})
    contacts = build(Contacts, rows)
    for weight, expected in (("count", counts), ("binary", binary(counts)), ("sum", sums)):
        assert matrices(contacts.to_snapshots(tau, weight=weight, cumulative=cumulative)) == expected
    if not cumulative:
        assert matrices(contacts.to_events().to_snapshots(tau)) == binary(counts)


@given(event_rows, boundaries)
def test_events_to_snapshots(rows, tau):
    expected = []
    for low, high in pairwise(tau):
        expected.append({(u, v): 0 for u, v, t, length in rows if low <= t < high or t < low < t + length})
        for moment in np.arange(low, high, 0.5):
            for pair in {(u, v) for u, v, t, length in rows if t <= moment < t + length}:
                expected[-1][pair] += 0.5
    events = build(Events, rows)
    assert matrices(events.to_snapshots(tau, weight="overlap")) == expected
    assert matrices(events.to_snapshots(tau)) == binary(expected)


def test_an_instant_at_the_end_of_an_event_reaches_the_next_window():
    assert matrices(Events([0, 0], [1, 1], [0, 2], [2, 0]).to_snapshots(TAU)) == [{(0, 1): 1}, {(0, 1): 1}]


@given(stream_rows, boundaries)
def test_a_stream_to_snapshots(rows, tau):
    latest = [{(u, v): sign for u, v, t, sign in in_time_order(rows) if t < high} for high in tau[1:]]
    expected = [{pair: 1 for pair, sign in signs.items() if sign > 0} for signs in latest]
    stream = build(Stream, rows)
    assert matrices(stream.to_snapshots(tau)) == expected
    assert matrices(stream.to_events().to_stream().to_snapshots(tau)) == expected


@given(stream_rows)
def test_a_stream_to_events_and_its_strict_mode(rows):
    since, expected, effective = {}, [], []
    for u, v, t, sign in in_time_order(rows):
        if (sign > 0) != ((u, v) in since):
            effective.append((u, v, t, sign))
            if sign > 0:
                since[u, v] = t
            else:
                expected.append((u, v, since[u, v], t - since.pop((u, v))))
    expected += [(u, v, t, inf) for (u, v), t in since.items()]
    for stream in (build(Stream, rows), build(Stream, effective, strict=True)):
        events = stream.to_events()
        assert sorted(zipped(events.src, events.dst, events.t, events.duration)) == sorted(expected)
    if len(effective) < len(rows):
        with pytest.raises(ValueError, match="each update to change the graph"):
            build(Stream, rows, strict=True)


@given(event_rows)
def test_events_to_a_stream_and_back(rows):
    intervals = merged(rows)
    updates = [(u, v, t, sign) for u, v, *ends in intervals for t, sign in zip(ends, (1, -1), strict=True) if t < inf]
    stream = build(Events, rows).to_stream()
    assert zipped(stream.src, stream.dst, stream.t, stream.sign) == in_time_order(updates)
    back = stream.to_events()
    assert sorted(zipped(back.src, back.dst, back.t, back.duration)) == [(u, v, t, e - t) for u, v, t, e in intervals]


@given(sequences())
def test_snapshots_to_each_log_and_back(sequence):
    expected, tau = matrices(sequence), [k * k / 10 for k in range(len(sequence) + 1)]
    updates = [
        (*pair, t, 1 if pair in now else -1)
        for t, (before, now) in zip(tau, pairwise([{}, *expected]), strict=False)
        for pair in sorted(before.keys() ^ now.keys())
    ]
    stream = sequence.to_stream(tau)
    assert zipped(stream.src, stream.dst, stream.t, stream.sign) == updates
    if expected:
        assert matrices(stream.to_snapshots(tau)) == binary(expected)
        assert matrices(sequence.to_events(tau).to_snapshots(tau)) == binary(expected)
        assert matrices(sequence.to_contacts().to_snapshots(range(len(tau)), weight="sum")) == expected


@given(sequences())
def test_the_static_graphs_and_the_signal_are_lossless(sequence):
    union, copies = sequence.to_edge_oriented(), sequence.to_node_oriented(cross=True)
    assert torch.equal(union.x, sequence.x.transpose(0, 1))
    returned = [(union.to_snapshots(), sequence.x)]
    returned.append((copies.to_snapshots(), sequence.x * torch.tensor(masks(sequence)).view(-1, NODES + 1, 1)))
    if len(sequence):
        returned.append((GraphSequence.from_signal(sequence.to_signal()), sequence.x))
    for back, x in returned:
        assert (matrices(back), masks(back), back.num_nodes) == (matrices(sequence), masks(sequence), NODES + 1)
        assert torch.equal(back.x, x)
    assert matrices(EdgeOrientedGraph.from_dense(union.edge_index, *union.to_dense()).to_snapshots()) == matrices(
        sequence
    )


@given(sequences())
def test_the_node_oriented_graph(sequence):
    copies = [(node, step) for step, mask in enumerate(masks(sequence)) for node in range(NODES + 1) if mask[node]]
    expected = []
    edge_index, steps, weights = sequence.edges()
    for u, v, step, weight in zipped(*edge_index, steps, weights):
        for kind, target in ((NodeOrientedGraph.SPATIAL, (v, step)), (NodeOrientedGraph.CROSS, (v, step + 1))):
            if target in copies:
                expected.append((copies.index((u, step)), copies.index(target), weight, kind))
    for node in range(NODES + 1):
        own = [number for number, copy in enumerate(copies) if copy[0] == node]
        expected += [(*pair, 1, NodeOrientedGraph.TEMPORAL) for pair in pairwise(own)]
    graph = sequence.to_node_oriented(cross=True)
    assert zipped(graph.node, graph.step) == copies
    assert sorted(zipped(*graph.edge_index, graph.edge_weight, graph.edge_type)) == sorted(expected)


@given(event_rows, boundaries, st.sampled_from(["active", "span"]))
def test_presence_follows_the_edges(rows, tau, rule):
    sequence = build(Events, rows).to_snapshots(tau, present=rule)
    active = np.array(
        [[any(node in pair for pair in matrix) for node in range(NODES)] for matrix in matrices(sequence)]
    )
    span = (active.cumsum(0) > 0) & (active[::-1].cumsum(0)[::-1] > 0)
    assert [graph.present.tolist() for graph in sequence] == (active if rule == "active" else span).tolist()
    assert sequence[1:].to_edge_oriented().to_snapshots().boundaries.tolist() == tau[1:]


@pytest.mark.parametrize(
    ("kind", "column", "values"),
    [(Contacts, "weight", contact_rows), (Events, "duration", event_rows), (Stream, "sign", stream_rows)],
)
@given(st.data())
def test_temporal_data_comes_back_whole_in_time_order(kind, column, values, data):
    rows = data.draw(values)
    src, dst, t, last = torch.tensor(rows, dtype=torch.float64).view(-1, 4).T
    given = TemporalData(
        src.long(), dst.long(), t, torch.randn(len(rows), 2), y=torch.arange(len(rows)), **{column: last}
    )
    given.n_id = torch.arange(99)
    before = given.clone()
    back = kind.from_temporal_data(given).to_temporal_data()
    expected = before[torch.tensor(sorted(range(len(rows)), key=lambda row: rows[row][2]), dtype=torch.long)]
    assert sorted(back.keys()) == sorted(before.keys())
    for name in before.to_dict():
        assert torch.equal(back[name], expected[name])
        assert torch.equal(given[name], before[name])


def test_attributes_follow_their_contacts():
    contacts = Contacts([0, 1], [1, 0], [5, 2], [1.5, 2.5], attributes={"label": ["late", "early"]})
    back = Contacts.from_temporal_data(contacts.to_events(3).to_contacts().to_temporal_data())
    assert zipped(back.t, back.weight, back.attributes["label"]) == [(2, 2.5, "early"), (5, 1.5, "late")]


def test_a_heavy_edge_does_not_round_a_light_one():
    contacts = Contacts([0, 1, 1], [1, 0, 0], [0, 0, 2], [1e30, 1, 2])
    assert matrices(contacts.to_snapshots(TAU, weight="sum", cumulative=True))[1] == {(0, 1): 1e30, (1, 0): 3}


def test_many_contacts_among_vast_node_numbers():
    # Enough rows for torch's radix sort. Anything of size N or T × N would not fit in memory.
    src, dst = torch.randint(3_000_000_000 - 30, 3_000_000_000, (2, 40_000))
    t = torch.randint(-500, 500, (40_000,))
    sequence = Contacts(src, dst, t).to_snapshots(step=10, start=-500, present="active")
    edge_index, step, weight = sequence.to_node_oriented().to_snapshots().to_edge_oriented().to_snapshots().edges()
    assert dict(zip(zipped(*edge_index, step), weight.tolist(), strict=True)) == Counter(zipped(src, dst, t // 10 + 50))


@pytest.mark.parametrize(
    ("loader", "name", "options"),
    [
        (EnglandCovidDatasetLoader, "england_covid.json", {}),
        (TwitterTennisDatasetLoader, "twitter_tennis_rg17.json", {"feature_mode": None}),
    ],
)
def test_real_signals_survive_every_form(real_data, monkeypatch, loader, name, options):
    content = json.loads((real_data("pygt") / name).read_text())
    monkeypatch.setattr(loader, "_read_web_data", lambda self: setattr(self, "_dataset", content))
    signal = loader(**options).get_dataset()
    sequence, tau = GraphSequence.from_signal(signal), range(signal.snapshot_count + 1)
    expected = matrices(sequence)
    for own, theirs in zip(
        sequence.to_node_oriented().to_snapshots().to_signal(targets=signal.targets), signal, strict=True
    ):
        assert all(torch.equal(own[key], theirs[key]) for key in ("x", "edge_index", "edge_attr", "y"))
    contacts = Contacts.from_temporal_data(sequence.to_contacts().to_temporal_data())
    assert matrices(contacts.to_snapshots(tau, weight="sum").to_edge_oriented().to_snapshots()) == expected
    assert matrices(sequence.to_stream().to_events().to_snapshots(tau)) == binary(expected)
