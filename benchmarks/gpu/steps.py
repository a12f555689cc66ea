"""The steps that run in a plain loop: bare modules, peers, the loop over snapshots, and SpMM."""

import importlib.util
import sys
import types
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial

import torch
import torch_geometric.typing
from torch import Tensor, nn

from benchmarks import peers
from benchmarks.gpu.cases import CAPTURED, DROP_IN, LAYERS, MODULE, SPMM_CASES, Case, is_peer
from benchmarks.gpu.inputs import DGCN_STEPS, get_channel_count, make_graph, make_model_options, make_series
from benchmarks.gpu.timing import Measurement
from benchmarks.task import HOPS, STEPS, Contender, Task
from pyg_st_ext import build_model, dropin
from pyg_st_ext.graph import Graph
from pyg_st_ext.ops import SparseMatrix, use_backend, weighted_sum
from pyg_st_ext.training.trainer import MAX_GRADIENT_NORM

type Step = Callable[[], object]

# The sizes of PyG-T's examples.
SNAPSHOTS, LAGS, LOOP_WIDTH = 20, 4, 32
SPMM_CHANNELS = 64
CELLS = {"gconvgru": "GConvGRU", "gconvlstm": "GConvLSTM", "gclstm": "GCLSTM", "tgcn": "TGCN"}
PYGT_PEERS: dict[str, dict[str, Callable[..., Contender]]] = {
    "PyG-T": {name: partial(peers.pygt_union_cell, cell) for name, cell in CELLS.items()}
    | {name: getattr(peers, f"pygt_{name}") for name in ("dcrnn", "astgcn", "mstgcn", "agcrn", "dygrae")}
    | {
        "a3tgcn": peers.pygt_union_a3tgcn,
        "evolvegcno": partial(peers.pygt_evolvegcn, normalize=False),
        "evolvegcnh": partial(peers.pygt_evolvegcn, top_nodes=True, normalize=False),
    },
    "PyG-T, batched": {name: partial(peers.pygt_cell, cell) for name, cell in (CELLS | {"tgcn": "TGCN2"}).items()}
    | {"a3tgcn": peers.pygt_a3tgcn},
}


class UnsupportedCase(Exception):
    """The case cannot run, for the reason in the message. This is no failure."""


def import_pygt() -> bool:
    """Return whether PyG-T is installed. It imports torch-sparse for one annotation only, which this supplies."""
    if importlib.util.find_spec("torch_geometric_temporal") is None:
        return False
    if not torch_geometric.typing.WITH_TORCH_SPARSE and "torch_geometric_temporal" not in sys.modules:
        sys.modules["torch_sparse"] = types.SimpleNamespace(SparseTensor=torch_geometric.typing.SparseTensor)  # type: ignore[assignment]
        try:
            importlib.import_module("torch_geometric_temporal")
        finally:
            del sys.modules["torch_sparse"]
    importlib.import_module("torch_geometric_temporal")
    return True


def measure_step(case: Case, measurement: Measurement) -> None:
    device = measurement.device
    is_captured = case.implementation.endswith(CAPTURED)
    if case.implementation.startswith("PyG-T") and not import_pygt():
        raise UnsupportedCase("PyG-T is not installed")
    if is_captured and not measurement.is_cuda:
        raise UnsupportedCase("cannot be captured: no GPU")
    make_graph(case.nodes)
    # The dense matrices of a peer are large. Our modules are built on the host.
    if is_peer(case.implementation):
        measurement.request("reserve")
    step = build_step(case, device)
    if not is_peer(case.implementation):
        measurement.request("reserve")
    if is_captured:
        # PyG-T allocates some tensors on the default device. The mode would slow down an eager step.
        with torch.device(device) if is_peer(case.implementation) else nullcontext():
            graph = capture_step(step)
        # `step` keeps alive the tensors that the graph reads.
        run_step: Step = graph.replay
    else:
        run_step = step
    start = measurement.read_clock()
    run_step()
    # The second step is the first with the optimizer's state. A slow step hides its allocations.
    if measurement.read_clock() - start < 1 or not is_peer(case.implementation):
        run_step()
    for _ in measurement.time_steps():
        run_step()


def build_step(case: Case, device: str) -> Step:
    if case.name in SPMM_CASES:
        return build_spmm_step(case, device)
    build = (
        build_snapshot_loop if case.name in LAYERS else build_module if case.implementation == MODULE else build_peer
    )
    module, forward = build(case, device)
    parameters = list(module.to(device).parameters())
    optimizer = torch.optim.Adam(parameters, fused=True, capturable=case.implementation.endswith(CAPTURED))

    def run_step() -> None:
        optimizer.zero_grad()
        with torch.autocast(device, torch.bfloat16, enabled=case.precision == "bfloat16"):
            loss = (forward().float() - 1).abs().mean()
        loss.backward()
        nn.utils.clip_grad_norm_(parameters, MAX_GRADIENT_NORM)
        optimizer.step()

    return run_step


def capture_step(step: Step) -> torch.cuda.CUDAGraph:
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step()
        # Unlike a failed capture, this check leaves the process usable.
        torch.cuda.set_sync_debug_mode("error")
        try:
            step()
        except RuntimeError as error:
            if "synchronizing CUDA operation" not in str(error):
                raise
            raise UnsupportedCase("cannot be captured: it synchronizes with the host") from None
        finally:
            torch.cuda.set_sync_debug_mode("default")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=stream):
        step()
    return graph


def make_task(case: Case, device: str) -> Task:
    shape = case.batch, DGCN_STEPS if case.name == "dgcn" else STEPS, case.nodes, get_channel_count(case.name)
    return Task(torch.randn(shape, device=device), *make_graph(case.nodes, device))


def build_module(case: Case, device: str) -> Contender:
    model = build_model(case.name, make_series(case, 1), **make_model_options(case))
    task = make_task(case, device)
    calendar = task.calendar().to(device) if model.uses_calendar else None
    return model, lambda: model(task.x, calendar=calendar)


def build_peer(case: Case, device: str) -> Contender:
    form = case.implementation.removesuffix(CAPTURED)
    task = make_task(case, device)
    with torch.device(device):
        if form == "dense":
            return getattr(peers, f"dense_{case.name}")(task)
        if form == "PyG-T, CSR":
            return PYGT_PEERS["PyG-T"][case.name](task, csr=True)
        return PYGT_PEERS[form][case.name](task)


def build_snapshot_loop(case: Case, device: str) -> Contender:
    """PyG-T's usual loop: a layer and a linear head on each snapshot of a static graph, then one backward pass."""
    is_ours = case.implementation.startswith(DROP_IN)
    cls = getattr(dropin if is_ours else importlib.import_module("torch_geometric_temporal.nn.recurrent"), case.name)
    build_layer, state_count = {
        "TGCN": (partial(cls, LAGS, LOOP_WIDTH, cached=True), 1),
        "A3TGCN": (partial(cls, 1, LOOP_WIDTH, LAGS, cached=True), 0),
        "EvolveGCNO": (partial(cls, LAGS), 0),
        "DyGrEncoder": (partial(cls, LAGS, 1, "mean", LOOP_WIDTH, 1), 2),
    }.get(case.name, (partial(cls, LAGS, LOOP_WIDTH, HOPS + 1), 2 if case.name.endswith("LSTM") else 1))
    layer = build_layer()
    head = nn.Linear(LAGS if case.name == "EvolveGCNO" else LOOP_WIDTH, 1)
    graph = make_graph(case.nodes, device)
    features = torch.randn(SNAPSHOTS, case.nodes, LAGS, device=device)
    snapshots = (features[:, :, None] if case.name == "A3TGCN" else features).unbind()
    # Without a state, PyG-T would allocate one on the host.
    zeros = features.new_zeros(case.nodes, LOOP_WIDTH)

    def forward() -> Tensor:
        if case.name == "EvolveGCNO":
            layer.reinitialize_weight()
        state = (zeros,) * (state_count or case.name == "A3TGCN")
        outputs = []
        for x in snapshots:
            out = layer(x, *graph, *state)
            out = out if isinstance(out, tuple) else (out,)
            state = out[-state_count:] if state_count else state
            outputs.append(head(out[0].relu()))
        return torch.stack(outputs)

    return nn.ModuleList([layer, head]), forward


def build_spmm_step(case: Case, device: str) -> Step:
    """A forward and a backward pass on `batch · 64` columns."""
    pattern = Graph(*make_graph(case.nodes, device), case.nodes).pattern
    dtype = torch.bfloat16 if case.precision == "bfloat16" else torch.float32
    is_shared = case.name == SPMM_CASES[0]
    shape = (case.nodes, case.batch * SPMM_CHANNELS) if is_shared else (case.batch, case.nodes, SPMM_CHANNELS)
    x = torch.randn(shape, dtype=dtype, device=device, requires_grad=True)
    grad_output = torch.randn_like(x)
    weight_shape = (pattern.num_entries,) if is_shared else (case.batch, pattern.num_entries)
    weight = torch.rand(weight_shape, dtype=dtype, device=device, requires_grad=not is_shared)
    shared = SparseMatrix(pattern, weight)

    def run_step() -> None:
        with use_backend(case.implementation):
            # Per-sample weights change in every step, so nothing that is derived from them may be reused.
            out = weighted_sum(shared if is_shared else SparseMatrix(pattern, weight), x)
            torch.autograd.grad(out, [x] if is_shared else [x, weight], grad_output)

    return run_step
