"""Time each model's training step and inference beside the peers: `python -m benchmarks.speed`."""

from functools import partial
from typing import NamedTuple

from benchmarks.comparison import compare
from benchmarks.contenders import WORKS
from benchmarks.graphs import GRAPHS
from benchmarks.harness import Budget
from benchmarks.runner import Row, case_parser, run

BATCHES = {20: 32, 207: 32, 2000: 4, 11_160: 1}


class Case(NamedTuple):
    work: str
    graph: str
    nodes: int


def cases_of(work: str) -> list[Case]:
    cases = [Case(work, graph, nodes) for nodes, graph in GRAPHS.items() if nodes == 207 or work != "STSGCN, no mask"]
    # Los-loop is undirected, which spares our diffusion half of its work; this graph is not.
    return [*cases, Case(work, "pems_11160", 207)] if work in ("DCGRU encoder", "DCRNN") else cases


CASES = [case for work in WORKS for case in cases_of(work)]


def result_row(case: Case, with_peers: bool = True) -> Row:
    work, batch = WORKS[case.work], BATCHES[case.nodes]
    peers, shape = work.peers_at(case.nodes) if with_peers else {}, (batch, work.steps, case.nodes, work.channels)
    return {"batch": batch} | compare(
        work.ours, peers, case.graph, shape, Budget(), recompute=case.nodes == max(GRAPHS)
    )


def main() -> None:
    parser = case_parser(__doc__, CASES)
    parser.add_argument("--no-peers", action="store_true")
    arguments = parser.parse_args()
    run(CASES, partial(result_row, with_peers=not arguments.no_peers), arguments)


if __name__ == "__main__":
    main()
