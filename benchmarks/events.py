"""Time the conversions of a million events between the forms of a changing graph: `python -m benchmarks.events`."""

import statistics
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from benchmarks.runner import Row, case_parser, run
from pyg_st_ext.graph import Contacts, Events, Stream

FIRST_SECOND, STEP, EVENTS_PER_PAIR = 1_700_000_000, 3600, 5


class Case(NamedTuple):
    conversion: str


def conversions(count: int, nodes: int, windows: int) -> dict[str, Callable[[], Any]]:
    """The rows come unsorted, at random epoch seconds. An event lasts up to two windows."""
    torch.manual_seed(0)
    pairs = torch.randint(nodes, (2, max(1, count // EVENTS_PER_PAIR)))
    src, dst = pairs[:, torch.randint(pairs.size(1), (count,))]
    t, duration = FIRST_SECOND + torch.randint(windows * STEP, (count,)), torch.randint(2 * STEP, (count,))
    events = Events(src, dst, t, duration)
    # The stream inserts and deletes the edges of half as many events.
    half = count // 2
    sign = torch.tensor([1, -1]).repeat_interleave(half)
    updates = src[:half].repeat(2), dst[:half].repeat(2), torch.cat([t[:half], (t + duration)[:half]]), sign
    stream = Stream(*updates)
    snapshots, active = (Contacts(src, dst, t).to_snapshots(step=STEP, present=rule) for rule in (None, "active"))
    union, copies = snapshots.to_edge_oriented(), active.to_node_oriented()
    return {
        "contacts to snapshots": lambda: Contacts(src, dst, t).to_snapshots(step=STEP),
        "contacts to snapshots, active nodes": lambda: Contacts(src, dst, t).to_snapshots(step=STEP, present="active"),
        "events to snapshots": lambda: Events(src, dst, t, duration).to_snapshots(step=STEP, weight="overlap"),
        "stream to snapshots": lambda: Stream(*updates).to_snapshots(step=STEP),
        "events to stream": events.to_stream,
        "stream to events": stream.to_events,
        "snapshots to stream": snapshots.to_stream,
        "snapshots to edge-oriented": snapshots.to_edge_oriented,
        "edge-oriented to snapshots": union.to_snapshots,
        "snapshots to node-oriented, all nodes": snapshots.to_node_oriented,
        "snapshots to node-oriented, active nodes": active.to_node_oriented,
        "node-oriented to snapshots, active nodes": copies.to_snapshots,
    }


def result_row(convert: Callable[[], Any], repeats: int) -> Row:
    seconds = []
    for _ in range(repeats):
        start = time.perf_counter()
        result = convert()
        seconds.append(time.perf_counter() - start)
    edges = result.edge_index.size(1) if hasattr(result, "edge_index") else result.num_edges
    return {"edges out": edges, "seconds": statistics.median(seconds)}


def main() -> None:
    parser = case_parser(__doc__)
    parser.add_argument("--events", type=int, default=1_000_000)
    parser.add_argument("--nodes", type=int, default=10_000)
    parser.add_argument("--windows", type=int, default=1000)
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    converters = conversions(arguments.events, arguments.nodes, arguments.windows)
    run([*map(Case, converters)], lambda case: result_row(converters[case.conversion], arguments.repeats), arguments)


if __name__ == "__main__":
    main()
