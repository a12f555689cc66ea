"""Time the work that is done once, each piece in a fresh process: `python -m benchmarks.preparation`."""

import os
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple
from unittest.mock import patch

from torch import Tensor

from benchmarks.contenders import on_random_inputs, ours
from benchmarks.graphs import GRAPHS, load_graph, stand_in_notes
from benchmarks.harness import Side, Stepper, medians, seconds_of
from benchmarks.processes import COMMAND, PeakMemory, in_fresh_process, run_program
from benchmarks.runner import Row, case_parser, run
from benchmarks.series import random_series
from benchmarks.task import HOPS, STEPS, STEPS_PER_DAY
from pyg_st_ext import build_model
from pyg_st_ext.graph import Graph, k_hop_pattern, scaled_laplacian

ROUNDS = 3
SIZES = {nodes: graph for nodes, graph in GRAPHS.items() if nodes > 20} | {100_000: "generated"}
FIRST_BATCH = 32, STEPS, 207, 1

type Edges = tuple[Tensor, Tensor]


def model_on(name: str, edges: Edges, nodes: int) -> Callable[[], object]:
    return partial(build_model, name, random_series((STEPS_PER_DAY, nodes, 1), *edges))


IMPORTS = "import torch_geometric", "import pyg_st_ext.nn", "from pyg_st_ext import Forecaster"
PROGRAMS = {code: (sys.executable, "-c", code) for code in IMPORTS} | {"pyg-st --help": (COMMAND, "--help")}
# Each makes what its work starts from, and returns the work.
ON_GRAPHS: dict[str, Callable[[Edges, int], Callable[[], object]]] = {
    "graph and its transpose": lambda edges, nodes: lambda: Graph(*edges, nodes).pattern.transposed,
    "largest eigenvalue": lambda edges, nodes: partial(scaled_laplacian, Graph(*edges, nodes), "sym", "exact"),
    "2-hop pattern": lambda edges, nodes: partial(k_hop_pattern, Graph(*edges, nodes).pattern, HOPS),
    "build ccrnn": partial(model_on, "ccrnn"),
    "build pdformer": partial(model_on, "pdformer"),
}
FIRST_STEPS = {
    f"first step of {model}, {cache} cache": (model, cache == "filled")
    for model in ("gconvgru", "stgcn")
    for cache in ("empty", "filled")
}


class Case(NamedTuple):
    """`nodes` is 0 where there is no graph."""

    work: str
    nodes: int


CASES = [
    *(Case(work, 0) for work in PROGRAMS),
    *(Case(work, nodes) for work in ON_GRAPHS for nodes in SIZES),
    *(Case(work, FIRST_BATCH[2]) for work in FIRST_STEPS),
]


def graph_row(work: str, nodes: int) -> Row:
    prepare, memory = ON_GRAPHS[work](load_graph(SIZES[nodes], nodes)[1:], nodes), PeakMemory()
    row = {"seconds": seconds_of(prepare), "GB": memory.growth()}
    return row | {"note": "; ".join(stand_in_notes(SIZES[nodes], nodes))}


def two_steps(model: str) -> Row:
    stepper = Stepper(Side(partial(on_random_inputs, ours(model), SIZES[FIRST_BATCH[2]], FIRST_BATCH)))
    return {"seconds": stepper.train(), "second step seconds": stepper.train()}


def first_step_row(model: str, filled: bool, caches: Path) -> Row:
    """The run on an empty cache fills it for the next. numba reads the variable on import, so nothing is preloaded."""
    cache = caches / model
    if filled and not cache.exists():
        first_step_row(model, False, caches)
    cache.mkdir(exist_ok=True)
    note = "the earlier run cached nothing" if filled and not any(cache.rglob("*.nbc")) else ""
    with patch.dict(os.environ, NUMBA_CACHE_DIR=str(cache)):
        return {"note": note} | in_fresh_process(partial(two_steps, model), "spawn")


def result_row(case: Case, caches: Path) -> Row:
    if case.work in PROGRAMS:
        row = {"seconds": medians(partial(run_program, *PROGRAMS[case.work]), rounds=ROUNDS)[0]}
    elif case.work in ON_GRAPHS:
        row = in_fresh_process(partial(graph_row, *case))
    else:
        row = first_step_row(*FIRST_STEPS[case.work], caches)
    return dict.fromkeys(["seconds", "second step seconds", "GB", "note"]) | row


def main() -> None:
    with tempfile.TemporaryDirectory() as caches:
        run(CASES, partial(result_row, caches=Path(caches)), case_parser(__doc__, CASES).parse_args())


if __name__ == "__main__":
    main()
