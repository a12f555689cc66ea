import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from pyg_st_ext import GraphSeries
from pyg_st_ext.graph import Graph, GraphSequence

NODES = 8

# On small test inputs, "auto" selects the dense kernels and "numba" those of large graphs on a CPU.
parametrize_backends = pytest.mark.parametrize("backend", ["auto", "numba"], indirect=True)


def make_edge_case_graph():
    """Directed, weighted and unsorted, with a self-loop, a duplicate edge, source 0, sink 6 and isolated node 7."""
    edge_index = torch.tensor([[3, 0, 1, 2, 4, 5, 2, 3, 1, 5, 4, 1], [1, 1, 2, 3, 5, 3, 2, 4, 2, 6, 2, 4]])
    generator = torch.Generator().manual_seed(1)
    return edge_index, torch.rand(edge_index.size(1), dtype=torch.float64, generator=generator) + 0.2


def make_undirected_graph():
    edge_index, weight = make_edge_case_graph()
    return torch.cat([edge_index, edge_index.flip(0)], dim=1), ((weight * 8).round() / 8).repeat(2)


def make_dynamic_graph(steps, absences=False):
    """Per-step edges and weights from the permuted edge-case graph, and a `[steps, N]` node mask if `absences`."""
    generator = torch.Generator().manual_seed(2)
    edges = []
    weights = []
    present = torch.rand(steps, NODES, generator=generator) > (0.25 if absences else -1)
    for step in range(steps):
        edge_index = torch.randperm(NODES, generator=generator)[make_edge_case_graph()[0]]
        edges.append(edge_index[:, present[step][edge_index].all(dim=0)])
        weights.append(torch.rand(edges[-1].size(1), dtype=torch.float64, generator=generator) + 0.2)
    return edges, weights, present if absences else None


def make_ring(num_nodes, reach=2):
    source = torch.arange(num_nodes).repeat(reach)
    return torch.stack([source, (source + torch.arange(1, reach + 1).repeat_interleave(num_nodes)) % num_nodes])


def to_dense_adjacency(edge_index, weight, num_nodes=NODES):
    """W[s, t], differentiable in the weights."""
    return weight.new_zeros(num_nodes, num_nodes).index_put(tuple(edge_index), weight, accumulate=True)


def to_dense_matrix(pattern, values):
    """Values on a pattern as a dense matrix with a row per target."""
    matrix = values.new_zeros(*values.shape[:-1], pattern.num_targets, pattern.num_sources)
    matrix[..., pattern.target, pattern.source] = values
    return matrix


def randomize_parameters(module, std=0.3):
    """Convert to float64 and resample every parameter, because initial values such as 0 or 1 can hide a bug."""
    module.double()
    for parameter in module.parameters():
        torch.nn.init.normal_(parameter, std=std)
    return module


def make_random_model(model, window, horizon, graph=make_edge_case_graph, **options):
    """A randomized model with 3 input and 2 output channels."""
    return randomize_parameters(model(3, 2, window, horizon, Graph(*graph(), NODES), **options))


def make_calendar(samples, steps, steps_per_day):
    slot, weekday = torch.randint(steps_per_day, (samples, steps)), torch.randint(7, (samples, steps))
    return torch.stack([slot / steps_per_day, weekday], dim=2)


def make_leaf(*shape):
    return torch.randn(shape, dtype=torch.float64, requires_grad=True)


def assert_same_function(actual, expected, inputs, tolerance=1e-9):
    """Assert equal values and equal gradients. Both outputs must depend on every input that requires a gradient."""
    inputs = [tensor for tensor in inputs if tensor.requires_grad and tensor.numel()]
    grad_output = torch.randn_like(expected)
    pairs = [(actual, expected)]
    if inputs:
        gradients = (torch.autograd.grad(out, inputs, grad_output, retain_graph=True) for out in (actual, expected))
        pairs += zip(*gradients, strict=True)
    for actual_value, expected_value in pairs:
        scale = expected_value.detach().abs().max().item() if expected_value.numel() else 0
        torch.testing.assert_close(actual_value, expected_value, rtol=tolerance, atol=tolerance * scale + 1e-13)


def make_signal(x_shape=(4,), y_shape=(), snapshots=12):
    # The GPU tests use these helpers without PyG-T.
    from torch_geometric_temporal.signal import StaticGraphTemporalSignal

    rng = np.random.default_rng(0)
    edge_index, weight = make_edge_case_graph()
    features = [rng.normal(size=(NODES, *x_shape)) for _ in range(snapshots)]
    targets = [rng.normal(size=(NODES, *y_shape)) for _ in range(snapshots)]
    return StaticGraphTemporalSignal(edge_index.numpy(), weight.numpy(), features, targets)


class OpRecorder(TorchDispatchMode):
    """Records the names of the dispatched torch ops, and the largest `numel` of their dense outputs.

    uint8 tensors are ignored, because Triton's interpreter copies its arguments as raw bytes.
    """

    def __init__(self):
        super().__init__()
        self.op_names = set()
        self.max_numel = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        self.op_names.add(op.overloadpacket.__name__)
        for tensor in tree_leaves(result):
            if type(tensor) is torch.Tensor and tensor.layout == torch.strided and tensor.dtype != torch.uint8:
                self.max_numel = max(self.max_numel, tensor.numel())
        return result


def make_relay_series(steps=150):
    """A series in which each target node copies its source node with a lag of 1. The edges change at every step."""
    rng = np.random.default_rng(0)
    half = NODES // 2
    values = rng.normal(size=(steps, NODES))
    values[:, :half] = values[0, :half] + 0.1 * values[:, :half].cumsum(axis=0)
    edges = [np.stack([rng.permutation(half), np.arange(half, NODES)]) for _ in range(steps)]
    for step, (source, target) in enumerate(edges[:-1]):
        values[step + 1, target] = values[step, source]
    return GraphSeries(values, GraphSequence.from_graphs([np.hstack([pairs, pairs[::-1]]) for pairs in edges]))
