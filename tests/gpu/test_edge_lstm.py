"""The fused edge LSTM against the dense equations, and the inputs for which it falls back."""

import pytest
import torch
from functorch.compile import make_boxed_func
from torch._dynamo.backends.common import aot_autograd

from pyg_st_ext.nn import EdgeLSTM
from pyg_st_ext.ops import Pattern, record_kernels, use_backend
from pyg_st_ext.ops.config import MAX_EDGE_LSTM_ROW
from pyg_st_ext.ops.edge_lstm import edge_lstm
from tests.gpu.devices import DEVICE
from tests.helpers import assert_same_function


def make_inputs(row_lengths, rank, batch_size, frame_count, dtype):
    node_count = max(len(row_lengths), *row_lengths)
    source = torch.cat([torch.randperm(node_count)[:length] for length in row_lengths])
    target = torch.repeat_interleave(torch.tensor(row_lengths))
    pattern = Pattern.from_pairs(source.to(DEVICE), target.to(DEVICE), node_count, len(row_lengths))[0]
    frames = torch.rand(frame_count, batch_size, pattern.num_entries, dtype=dtype, device=DEVICE)
    return EdgeLSTM(node_count, rank).to(DEVICE, dtype), frames.transpose(0, 1).requires_grad_(), pattern


def compute_dense_lstm(lstm, frames, pattern):
    source, target = pattern.edge_index.as_tensor().long()
    dense = frames.new_zeros(*frames.shape[:2], pattern.num_targets, pattern.num_sources)
    mask = torch.zeros_like(dense[0, 0])
    dense[:, :, target, source] = frames
    mask[target, source] = 1
    input_weight = lstm.w.diag_embed() + lstm.P @ lstm.Gamma.T
    state_weight = lstm.u.diag_embed() + lstm.R @ lstm.Lambda.T
    h = cell_state = torch.zeros_like(dense[:, 0])
    for x in dense.unbind(1):
        gates = x[:, None] @ input_weight.mT + h[:, None] @ state_weight.mT + lstm.b[:, None]
        input_gate, forget_gate, candidate, output_gate = gates.unbind(1)
        cell_state = forget_gate.sigmoid() * cell_state + input_gate.sigmoid() * candidate.tanh()
        h = output_gate.sigmoid() * cell_state.tanh() * mask
    return h[:, target, source]


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-4), (torch.float64, 1e-9)], ids=str)
@pytest.mark.parametrize(
    ("row_lengths", "rank", "batch_size", "frame_count"),
    [([0, 3, 16, 0, 1], 1, 5, 2), ([17, 0, 2, 5, 9], 2, 1, 3), ([4, 2], 0, 2, 1), ([MAX_EDGE_LSTM_ROW, 1], 1, 1, 2)],
)
def test_edge_lstm_matches_dense_equations(row_lengths, rank, batch_size, frame_count, dtype, tolerance):
    lstm, frames, pattern = make_inputs(row_lengths, rank, batch_size, frame_count, dtype)
    with use_backend("triton"), record_kernels() as log:
        actual = lstm(frames, pattern)
    assert log == [("edge_lstm", "triton.edge_lstm")]
    assert_same_function(actual, compute_dense_lstm(lstm, frames, pattern), [frames, *lstm.parameters()], tolerance)


@pytest.mark.parametrize(("row_lengths", "rank"), [([MAX_EDGE_LSTM_ROW + 1, 0], 1), ([4, 0, 2], 9)])
def test_long_rows_and_large_ranks_take_native_form(row_lengths, rank):
    lstm, frames, pattern = make_inputs(row_lengths, rank, 2, 2, torch.float32)
    with use_backend("triton"):
        assert edge_lstm.select_kernel(pattern, frames, frames.new_zeros(12 + 10 * rank, pattern.num_sources)) is None
    expected = compute_dense_lstm(lstm, frames, pattern)
    assert_same_function(lstm(frames, pattern), expected, [frames, *lstm.parameters()], 1e-4)


@pytest.mark.parametrize(("rank", "is_fused"), [(4, True), (9, False)])
def test_compiler_traces_edge_lstm_only_without_kernel(rank, is_fused):
    lstm, frames, pattern = make_inputs([3, 0, 2], rank, 2, 2, torch.float32)
    graphs = []

    def record_graph(graph, _):
        graphs.append(graph.code)
        return make_boxed_func(graph)

    torch.compiler.reset()
    with use_backend("triton"):
        actual = torch.compile(lstm, backend=aot_autograd(fw_compiler=record_graph), fullgraph=True)(frames, pattern)
    assert_same_function(actual, compute_dense_lstm(lstm, frames, pattern), [frames, *lstm.parameters()], 1e-4)
    assert [code.count("pyg_st_ext.edge_lstm") for code in graphs] == [is_fused] * 2
