"""Integration of the layers and models with PyG's and PyG-T's containers, loaders and explainers."""

import copy
import pickle
from functools import partial

import numpy as np
import pytest
import torch
from torch_geometric import EdgeIndex
from torch_geometric.data import Batch, Data
from torch_geometric.explain import Explainer, GNNExplainer
from torch_geometric.explain.algorithm.utils import set_masks
from torch_geometric.loader import DataLoader, NeighborLoader, RandomNodeLoader
from torch_geometric.nn import Sequential
from torch_geometric.typing import WITH_TORCH_SPARSE, SparseTensor
from torch_geometric.utils import k_hop_subgraph, to_undirected
from torch_geometric_temporal.signal import StaticGraphTemporalSignal, StaticGraphTemporalSignalBatch
from torch_geometric_temporal.signal.index_dataset import IndexDataset

from pyg_st_ext import GraphSeries, SnapshotModel, build_model, dropin, nn
from pyg_st_ext.graph import Graph
from tests.helpers import (
    NODES,
    assert_same_function,
    make_edge_case_graph,
    make_leaf,
    make_ring,
    make_signal,
    randomize_parameters,
    to_dense_adjacency,
)
from tests.models.registered import WINDOW, build_random_model, build_variant, parametrize_models

REGRESSION = {"mode": "regression", "task_level": "node", "return_type": "raw"}
# Each layer with its receptive field in hops, including hops that only affect the degree normalization.
LAYERS = {
    "DiffusionConv": (partial(nn.DiffusionConv, 3, 3, K=3), 2),
    "ChebConv": (partial(nn.ChebConv, 3, 3, K=3), 3),
    "GCNConv": (partial(nn.GCNConv, 3, 3), 2),
    "AttentionChebConv": (partial(nn.AttentionChebConv, 3, 3, K=2, lambda_max=9), 1),
    "GatedGraphConv": (partial(nn.GatedGraphConv, 3, 2, "mean"), 2),
    "GatedGraphConv max": (partial(nn.GatedGraphConv, 3, 1, "max"), 1),
    "GConvGRU": (partial(dropin.GConvGRU, 3, 3, K=2), 2),
    "TGCN": (partial(dropin.TGCN, 3, 3), 2),
    "DCRNN": (partial(dropin.DCRNN, 3, 3, K=2), 1),
}

parametrize_layers = pytest.mark.parametrize("name", LAYERS)
needs_torch_sparse = pytest.mark.skipif(not WITH_TORCH_SPARSE, reason="needs torch-sparse: make test-full")


def build_layer(name):
    return randomize_parameters(LAYERS[name][0]())


def make_ring_data(nodes=60):
    """Undirected and weighted, with features and node IDs."""
    edge_index, weight = to_undirected(make_ring(nodes), torch.rand(2 * nodes, dtype=torch.float64))
    return Data(torch.randn(nodes, 3, dtype=torch.float64), edge_index, weight, n_id=torch.arange(nodes))


def apply_layer(layer, data):
    return layer(data.x, data.edge_index, data.edge_attr)


@parametrize_layers
def test_layer_works_in_pyg_sequential(name):
    first, second, x, graph = build_layer(name), build_layer(name), make_leaf(NODES, 3), make_edge_case_graph()
    call = "x, edge_index, edge_weight -> x"
    model = Sequential("x, edge_index, edge_weight", [(first, call), torch.nn.Tanh(), (second, call)])
    assert_same_function(model(x, *graph), second(first(x, *graph).tanh(), *graph), [x])
    for clone in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert torch.equal(clone(x, *graph), model(x, *graph))


@parametrize_layers
def test_layer_on_loader_and_signal_batches_matches_individual_graphs(name):
    layer, graphs = build_layer(name), [make_ring_data(nodes) for nodes in (7, 12, 7)]
    expected = torch.cat([apply_layer(layer, graph) for graph in graphs])
    (batch,) = DataLoader(graphs, batch_size=3)
    torch.testing.assert_close(apply_layer(layer, batch), expected)
    edges, weight, x, batch_index = (batch[key].numpy() for key in ("edge_index", "edge_attr", "x", "batch"))
    snapshot = StaticGraphTemporalSignalBatch(edges, weight, [x], [x], batch_index)[0]
    torch.testing.assert_close(apply_layer(layer.float(), snapshot), expected.float())


@pytest.mark.filterwarnings("ignore:Sparse CS")
@pytest.mark.parametrize("name", ["GCNConv", "GatedGraphConv", "GConvGRU", "TGCN", "DCRNN"])
def test_layer_output_is_equal_for_all_graph_formats(name):
    layer, data = build_layer(name), make_ring_data(9)
    data.edge_index, data.edge_attr = data.edge_index[:, 3:], data.edge_attr[3:]
    edges, weight, adj_t = data.edge_index, data.edge_attr, to_dense_adjacency(data.edge_index, data.edge_attr, 9).T
    formats = [(EdgeIndex(edges), weight), (adj_t.to_sparse(),), (adj_t.to_sparse_csr(),), (Graph(edges, weight),)]
    for graph in formats + ([(SparseTensor.from_dense(adj_t),)] if WITH_TORCH_SPARSE else []):
        torch.testing.assert_close(layer(data.x, *graph), apply_layer(layer, data))


@pytest.mark.parametrize("name", ["dcrnn", "stgcn", "BatchedDCRNN"])
def test_model_accepts_index_dataset_batches(name):
    values, graph = np.random.default_rng(0).normal(size=(30, NODES, 2)), make_edge_case_graph()
    model = (
        dropin.BatchedDCRNN(2, 2, 2) if name == "BatchedDCRNN" else build_model(name, GraphSeries(values, *graph), 5, 5)
    )
    x, y = next(iter(torch.utils.data.DataLoader(IndexDataset(np.arange(20), values, horizon=5), batch_size=4)))
    out = model(x, *graph)
    assert (x.dtype, out.shape) == (torch.float64, y.shape)
    assert torch.equal(
        out, model(torch.tensor(np.stack([values[first : first + 5] for first in range(4)])).float(), *graph)
    )
    (out - y).abs().mean().backward()


def make_neighbor_loader(data, hops):
    return NeighborLoader(data, [-1] * hops, batch_size=5, subgraph_type="induced")


@needs_torch_sparse
@parametrize_layers
def test_neighbor_loader_is_exact_with_enough_hops(name):
    layer, data, hops = build_layer(name), make_ring_data(), LAYERS[name][1]

    def compute_seed_outputs(hops):
        return torch.cat([apply_layer(layer, batch)[: batch.batch_size] for batch in make_neighbor_loader(data, hops)])

    torch.testing.assert_close(compute_seed_outputs(hops), apply_layer(layer, data))
    assert hops == 1 or not torch.allclose(compute_seed_outputs(hops - 1), apply_layer(layer, data))


@needs_torch_sparse
def test_neighbor_loader_selects_node_parameters_by_n_id():
    data = make_ring_data()
    signal = StaticGraphTemporalSignal(data.edge_index.numpy(), None, [data.x.numpy()], [data.x[:, 0].numpy()])
    model = randomize_parameters(SnapshotModel("stsgcn", signal), 0.1)
    outputs = [
        model(batch.x, batch.edge_index, n_id=batch.n_id)[: batch.batch_size] for batch in make_neighbor_loader(data, 3)
    ]
    assert_same_function(torch.cat(outputs), model(data.x, data.edge_index), list(model.parameters()))


@parametrize_layers
def test_random_node_loader_is_exact_when_partition_covers_receptive_field(name):
    layer, data, hops = build_layer(name), make_ring_data(), LAYERS[name][1]
    data.edge_index, data.edge_attr = to_undirected(make_ring(60, 1), data.edge_attr[:60])
    expected, num_compared = apply_layer(layer, data), 0
    for partition in (partition for _ in range(30) for partition in RandomNodeLoader(data, num_parts=2, shuffle=True)):
        for node, out in zip(partition.n_id.tolist(), apply_layer(layer, partition), strict=True):
            if torch.isin(torch.arange(node - hops, node + hops + 1) % 60, partition.n_id).all():
                torch.testing.assert_close(out, expected[node])
                num_compared += 1
    assert num_compared


@parametrize_models()
def test_model_output_is_equal_after_pickle(name):
    model, x = build_random_model(name), make_leaf(2, WINDOW, NODES, 3)
    expected = model(x)
    assert torch.equal(pickle.loads(pickle.dumps(model))(x), expected)


@parametrize_models(uses_graph=True)
def test_model_applies_explainer_mask_in_input_edge_order(name):
    model, x, (edge_index, weight) = build_random_model(name), make_leaf(2, WINDOW, NODES, 3), make_edge_case_graph()
    if isinstance(getattr(model, "embedding", None), torch.Tensor):
        model.embedding.data.abs_()
    expected, mask, order = model(x), torch.rand_like(weight).requires_grad_(), torch.randperm(len(weight))
    set_masks(model, torch.ones_like(weight), edge_index, apply_sigmoid=False)
    torch.testing.assert_close(model(x, edge_index, weight), expected)
    set_masks(model, mask, edge_index, apply_sigmoid=False)
    masked = model(x, edge_index, weight)
    assert torch.autograd.grad(masked.sum(), mask, retain_graph=True)[0][7] != 0
    set_masks(model, mask[order], edge_index[:, order], apply_sigmoid=False)
    assert_same_function(model(x, edge_index[:, order], weight[order]), masked, [mask])


@pytest.mark.parametrize("name", ["dcrnn", "astgcn", "stsgcn", "tgcn"])
def test_explainer_ranks_causal_edge_first(name):
    """Node 0 copies node 1 with a lag of 1. Its other neighbors are constant, so they carry no information."""
    nodes, rng = 10, np.random.default_rng(0)
    values = rng.normal(size=(400, nodes)) * ~np.isin(np.arange(nodes), [2, 3])
    values[1:, 0] = values[:-1, 1]
    edge_index = torch.tensor([[2, 4, 1, 5, 3, 6, 7, 7, 8, 9], [0, 2, 0, 3, 0, 5, 4, 9, 6, 8]])
    data = GraphSeries(values, edge_index)
    model = SnapshotModel(name, data.to_signal(5, 1), hidden_channels=16)
    batch = data.windows(range(-5, 0), 1).get_batch(range(395))
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    for indices in torch.randint(395, (120, 32)):
        optimizer.zero_grad()
        loss = (model.model(batch.x[indices]) - batch.y[indices])[:, :, 0].square().mean()
        loss.backward()
        optimizer.step()
    assert loss < 0.2
    snapshot = data.to_signal(5, 1)[int(batch.y[:, 0, 0, 0].argmax())]
    explainer = Explainer(
        model, GNNExplainer(epochs=60, lr=0.1, edge_size=0.1, edge_ent=0), "model", REGRESSION, edge_mask_type="object"
    )
    importance = explainer(snapshot.x[:, 0], edge_index, index=0).edge_mask
    assert edge_index[:, importance.argmax()].tolist() == [1, 0], importance


@parametrize_layers
def test_explainer_mask_is_zero_outside_receptive_field(name):
    layer, data = build_layer(name).float(), make_ring_data(20)
    explainer = Explainer(layer, GNNExplainer(epochs=3), "model", REGRESSION, "attributes", "object")
    mask = explainer(data.x.float(), data.edge_index, edge_weight=data.edge_attr, index=4).edge_mask
    assert mask[data.edge_index[1] == 4].any()
    assert not mask[~k_hop_subgraph(4, LAYERS[name][1], data.edge_index)[3]].any()


def test_explainer_on_multichannel_batch_masks_only_target_graph():
    signal = make_signal((2, 4), (3,), snapshots=2)
    batch = Batch.from_data_list(list(signal))

    def compute_edge_mask(name):
        # GNNExplainer takes only a 2-D x.
        unflatten, call = (torch.nn.Unflatten(1, (2, 4)), "x -> x"), "x, edge_index, edge_weight"
        model = Sequential(call, [unflatten, (build_variant(SnapshotModel, name, signal), f"{call} -> x")])
        explainer = Explainer(model, GNNExplainer(epochs=2), "model", REGRESSION, None, "object")
        return explainer(batch.x.flatten(1), batch.edge_index, edge_weight=batch.edge_attr, index=NODES + 2).edge_mask

    first, second = compute_edge_mask("dcrnn").chunk(2)
    assert second.any()
    assert not first.any()
    with pytest.raises(ValueError, match="cannot take a batch under an explainer"):
        compute_edge_mask("astgcn")
