"""Time each model beside the peers on shapes that nothing was tuned for: `python -m benchmarks.shapes`."""

from typing import NamedTuple

from benchmarks.comparison import compare
from benchmarks.contenders import WORKS
from benchmarks.harness import Budget
from benchmarks.runner import Row, case_parser, run

BUDGET = Budget(1, 0.4)


class Shape(NamedTuple):
    """None keeps the work's own size. `without` names the works whose dense baseline has that size fixed."""

    batch: int
    graph: str = "los_loop"
    nodes: int = 207
    steps: int | None = None
    channels: int | None = None
    width: int | None = None
    without: tuple[str, ...] = ()


SHAPES = {
    "hub graph": Shape(4, "hub", 500),
    "odd widths": Shape(7, channels=3, width=37, without=("DGCN", "STAEformer", "PDFormer")),
    "batch of one": Shape(1),
    "long window": Shape(4, steps=48, without=("DGCN",)),
}


class Case(NamedTuple):
    work: str
    shape: str


CASES = [
    Case(work, name)
    for work in WORKS
    for name, shape in SHAPES.items()
    if WORKS[work].peers and work not in ("STSGCN, no mask", *shape.without)
]


def result_row(case: Case) -> Row:
    work, shape = WORKS[case.work], SHAPES[case.shape]
    sizes = shape.batch, shape.steps or work.steps, shape.nodes, shape.channels or work.channels
    row = dict(zip(["batch", "steps", "nodes", "channels"], sizes, strict=True))
    return row | compare(work.ours, work.peers, shape.graph, sizes, BUDGET, shape.width)


def main() -> None:
    run(CASES, result_row, case_parser(__doc__, CASES).parse_args())


if __name__ == "__main__":
    main()
