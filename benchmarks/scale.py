"""Time and weigh our models on generated graphs of up to a million nodes: `python -m benchmarks.scale`."""

import ctypes
import gc
import statistics
from functools import partial
from typing import NamedTuple

from benchmarks.contenders import TRAINABLE, on_random_inputs, ours
from benchmarks.harness import Side, Stepper, recomputation
from benchmarks.processes import PeakMemory, in_fresh_process
from benchmarks.runner import Row, case_parser, run
from benchmarks.task import STEPS
from pyg_st_ext.ops import empty_cache

# A slower step is run once.
SLOW_SECONDS = 60
MAX_REPEATS, REPEAT_SECONDS = 3, 1.5
# Enough for the sparse modes and the kernels of large graphs.
WARM_UP_NODES = 2000
MODELS = {name: ours(name) for name in TRAINABLE} | {"stgcn, channel norms": ours("stgcn", norm="channels")}


class Case(NamedTuple):
    model: str
    nodes: int
    mode: str = "default"
    step: str = "training"


AT_A_MILLION = dict.fromkeys(["dcrnn", "tgcn", "gconvgru", "stgcn, channel norms"], "training")
AT_A_MILLION |= dict.fromkeys(["astgcn", "stsgcn"], "forecast")
CASES = [
    *(Case(model, *size) for model in MODELS for size in [(10_000,), (10_000, "recompute"), (100_000,)]),
    *(Case(model, 1_000_000, step=step) for model, step in AT_A_MILLION.items()),
]


def measured_row(case: Case) -> Row:
    """`GB` is the growth of the peak memory in the steps; `whole GB` is the peak since the process started."""

    def stepper_on(nodes: int, recompute: bool) -> Stepper:
        return Stepper(
            Side(partial(on_random_inputs, MODELS[case.model], "generated", (1, STEPS, nodes, 1)), recompute)
        )

    trains = case.step == "training"
    step = partial(Stepper.train, with_optimizer=True) if trains else Stepper.infer
    stepper = stepper_on(case.nodes, case.mode == "recompute")
    with recomputation(stepper.recompute):
        recomputes = trains and stepper.module.recomputes(1, case.nodes)
    step(stepper_on(WARM_UP_NODES, recomputes))  # Compiles.
    # Memory that was freed but kept would hide some of the growth.
    gc.collect()
    empty_cache()
    ctypes.CDLL(None).malloc_trim(0)
    memory, first, later = PeakMemory(), step(stepper), []
    while first <= SLOW_SECONDS and len(later) < MAX_REPEATS and sum(later) < REPEAT_SECONDS:
        later.append(step(stepper))
    return {
        "recomputed": recomputes,
        "seconds": statistics.median(later or [first]),
        "first step seconds": first,
        "GB": memory.growth(),
        "whole GB": memory.whole(),
        "note": "" if later else "run once, with no warm-up",
    }


def main() -> None:
    run(CASES, lambda case: in_fresh_process(partial(measured_row, case)), case_parser(__doc__, CASES).parse_args())


if __name__ == "__main__":
    main()
