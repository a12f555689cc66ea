"""The cases, their limits and their order. The scheduler imports this, so it does not import torch."""

from collections.abc import Iterator, Sequence
from itertools import product
from math import inf
from typing import NamedTuple

SMALL, MEDIUM, LARGE, HUGE = 207, 11_160, 100_000, 1_000_000
BATCH_SIZES = {SMALL: 64, MEDIUM: 16, LARGE: 2, HUGE: 1}
# A second batch size at MEDIUM, for the models whose peers do not fit at the first.
REDUCED_BATCH_SIZE = 2
PEMS08_STEPS, PEMS08_NODES = 17_856, 170
CPU_NODES = {PEMS08_NODES: 12, SMALL: 36, MEDIUM: 40, LARGE: 44, HUGE: 48}
PRECISIONS = ("float32", "tf32", "bfloat16")

FORECASTER, COMPILED, DEFAULT = "Forecaster", "Forecaster, compiled", "Forecaster, default"
MODULE, DROP_IN, CAPTURED = "module", "drop-in", ", captured"
EPOCH, FULL_RUN = "pems08-epoch", "pems08-100-epochs"
SPMM_CASES = ("spmm-shared", "spmm-per-sample")
BACKENDS = ("auto", "triton", "torch", "reference")
LAYERS = ("GConvGRU", "DCRNN", "TGCN", "GConvLSTM", "GCLSTM", "A3TGCN", "EvolveGCNO", "DyGrEncoder")
HEADLINE_MODELS = ("dcrnn", "stsgcn", "astgcn", "stgcn", "ccrnn", "agcrn", "gconvgru", "dgcn")

# The largest batch · nodes at which a peer runs. Beyond it, it needs over 80 GB or many seconds a step.
ONLY_SMALL = SMALL * BATCH_SIZES[SMALL]
UP_TO_REDUCED = MEDIUM * REDUCED_BATCH_SIZE
UP_TO_MEDIUM = MEDIUM * BATCH_SIZES[MEDIUM]
UP_TO_LARGE = LARGE * BATCH_SIZES[LARGE]


class Model(NamedTuple):
    """`gigabytes` is roughly a step's memory per 10,000 of batch · nodes; it only limits concurrent warm-ups.

    `speedup` is the target over the fastest eager peer on the small graph.
    """

    gigabytes: float
    speedup: int
    peers: dict[str, float]
    max_nodes: int = HUGE


# "PyG-T" takes a disjoint-union batch where the layer allows it, and "PyG-T, batched" takes `[B, N, F]`.
CHEBYSHEV_PEERS: dict[str, float] = {"PyG-T": UP_TO_LARGE, "PyG-T, batched": UP_TO_LARGE}
GCN_PEERS = {"PyG-T, CSR": inf} | CHEBYSHEV_PEERS
MODELS = {
    "dcrnn": Model(0.8, 5, {"dense": UP_TO_MEDIUM, "PyG-T": UP_TO_MEDIUM}),
    "stsgcn": Model(2.5, 5, {"dense": UP_TO_REDUCED}),
    "astgcn": Model(0.5, 2, {"dense": UP_TO_REDUCED, "PyG-T": ONLY_SMALL}),
    "stgcn": Model(0.3, 2, {"dense": UP_TO_MEDIUM}),
    "ccrnn": Model(0.5, 5, {"dense": UP_TO_MEDIUM}),
    "agcrn": Model(1.1, 5, {"dense": UP_TO_MEDIUM, "PyG-T": ONLY_SMALL}),
    "gconvgru": Model(0.3, 5, CHEBYSHEV_PEERS),
    "dgcn": Model(6, 2, {"dense": ONLY_SMALL}, LARGE),
    "mstgcn": Model(0.6, 2, {"PyG-T": UP_TO_REDUCED}),
    "tgcn": Model(0.3, 5, GCN_PEERS),
    "a3tgcn": Model(0.3, 5, GCN_PEERS),
    "gconvlstm": Model(0.4, 5, CHEBYSHEV_PEERS),
    "gcrn": Model(0.3, 5, {"dense": UP_TO_MEDIUM}),
    "gclstm": Model(0.4, 5, CHEBYSHEV_PEERS),
    "dygrae": Model(0.4, 5, {"PyG-T": inf, "PyG-T, CSR": inf}),
    "evolvegcno": Model(0.2, 5, {"PyG-T": inf}),
    "evolvegcnh": Model(0.2, 5, {"PyG-T": inf}),
    "staeformer": Model(6, 2, {"dense": UP_TO_REDUCED}, LARGE),
    "pdformer": Model(5, 2, {"dense": UP_TO_REDUCED}, LARGE),
    "stid": Model(0.1, 2, {}),
}


class Case(NamedTuple):
    """`name` is a model, a drop-in layer (in PyG-T's spelling), an SpMM or a run on PEMS08."""

    name: str
    nodes: int
    batch: int
    precision: str
    implementation: str


class Job(NamedTuple):
    """A lower `stage` runs first. `gigabytes` is reserved on the device, and `timeout` is in seconds."""

    case: Case
    stage: int
    gigabytes: float
    timeout: float


def is_peer(implementation: str) -> bool:
    return implementation.startswith(("dense", "PyG-T"))


def list_jobs(precisions: Sequence[str], device: str) -> list[Job]:
    """In order of importance. The first of `precisions` takes precedence."""
    jobs = []
    for precision in precisions:
        for name, nodes, batch, implementation in _iterate_cases():
            case = Case(name, nodes, batch, precision, implementation)
            timeout = 900 if name == FULL_RUN else 180 if implementation == COMPILED else 60
            job = Job(case, _get_stage(case, precision == precisions[0]), _estimate_gigabytes(case), timeout)
            if device == "cpu":
                job = job._replace(case=case._replace(nodes=CPU_NODES[nodes], batch=1 + (batch > REDUCED_BATCH_SIZE)))
            jobs.append(job)
    # Compilation takes longest, so it starts first.
    return sorted(jobs, key=lambda job: (job.stage, job.case.implementation != COMPILED))


def _iterate_cases() -> Iterator[tuple[str, int, int, str]]:
    yield FULL_RUN, PEMS08_NODES, 64, DEFAULT
    yield from product([EPOCH], [PEMS08_NODES], [64], [FORECASTER, COMPILED])
    for name, model in MODELS.items():
        sizes = [size for size in BATCH_SIZES.items() if size[0] <= model.max_nodes]
        if UP_TO_REDUCED in model.peers.values():
            sizes.insert(1, (MEDIUM, REDUCED_BATCH_SIZE))
        for nodes, batch in sizes:
            peers = [peer for peer, limit in model.peers.items() if batch * nodes <= limit]
            captured = [peer + CAPTURED for peer in peers if nodes <= MEDIUM]
            yield from product([name], [nodes], [batch], [FORECASTER, COMPILED, MODULE, *peers, *captured])
    yield from product(LAYERS, [SMALL, MEDIUM], [1], [DROP_IN, "PyG-T", DROP_IN + CAPTURED, "PyG-T" + CAPTURED])
    yield from product(SPMM_CASES, [MEDIUM, LARGE], [16], BACKENDS)


def _get_stage(case: Case, is_first_precision: bool) -> int:
    is_headline = case.name in HEADLINE_MODELS + LAYERS
    is_compiled = case.implementation == COMPILED
    is_captured = case.implementation.endswith(CAPTURED)
    if case.name == FULL_RUN:
        return 0
    if case.name in (EPOCH, *SPMM_CASES):
        return 2 if is_first_precision else 5
    if case.nodes == SMALL:
        return [[7, 3], [4, 0]][is_headline][is_first_precision]
    # A large step is bound by its kernels, so a capture changes little.
    if case.nodes == MEDIUM and not is_captured:
        return [[9, 5], [6, 1]][is_headline][is_first_precision] + is_compiled
    return 10 + is_compiled if is_captured or not is_first_precision else 6 + 2 * (case.nodes == HUGE) + 3 * is_compiled


def _estimate_gigabytes(case: Case) -> float:
    row_count = case.batch * case.nodes
    if case.name in SPMM_CASES:
        return 1 + row_count * (1.2e-5 if case.implementation == "reference" else 2e-6)
    if case.name in LAYERS:
        return 1 if case.nodes == SMALL else 5
    if case.name == FULL_RUN or (is_peer(case.implementation) and case.nodes > SMALL):
        return inf
    # A captured step has its own memory pool beside that of eager steps.
    factor = 1.2 if case.implementation == MODULE else 3 if is_peer(case.implementation) else 2
    return 1 + factor * MODELS.get(case.name, MODELS["dcrnn"]).gigabytes * row_count / 10_000
