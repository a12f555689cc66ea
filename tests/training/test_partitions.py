"""Training on graph partitions."""

import numpy as np
import pandas as pd
import pytest
import torch
from lightning import Callback
from torch_geometric.utils import k_hop_subgraph, to_undirected

from pyg_st_ext import Forecaster, GraphSeries
from pyg_st_ext.data import simulate_traffic
from pyg_st_ext.graph import Graph
from pyg_st_ext.graph.partitioning import assign_partitions, build_partitions
from pyg_st_ext.training import pipeline
from pyg_st_ext.training.loading import BatchLoader
from pyg_st_ext.training.matching import MatchedData
from tests.helpers import make_relay_series, make_ring, to_dense_adjacency
from tests.models.registered import build_variant, parametrize_models

QUIET = {"enable_progress_bar": False, "seed": 0, "max_epochs": 1}
RING_NODES = 48


def make_ring_series(step_count=16):
    """The nodes are shuffled, so that contiguous ranges are poor partitions."""
    rng = np.random.default_rng(0)
    edge_index = torch.from_numpy(rng.permutation(RING_NODES))[make_ring(RING_NODES, 1)]
    return GraphSeries(rng.normal(size=(step_count, RING_NODES)), edge_index, rng.random(RING_NODES) + 0.5)


def test_partitions_are_balanced_and_halos_are_k_hop_neighborhoods():
    graph = make_ring_series().graph
    assignment = assign_partitions(graph, 4)
    assert assignment.bincount().tolist() == [12] * 4
    assert (assignment[graph.edge_index[0]] != assignment[graph.edge_index[1]]).sum() <= 6
    adjacency = to_dense_adjacency(graph.edge_index, graph.edge_weight, RING_NODES)
    for index, (n_id, is_core, subgraph) in enumerate(build_partitions(graph, assignment, 2)):
        core = (assignment == index).nonzero().flatten()
        assert n_id[is_core].tolist() == core.tolist()
        assert n_id.tolist() == k_hop_subgraph(core, 2, to_undirected(graph.edge_index))[0].tolist()
        actual = to_dense_adjacency(subgraph.edge_index, subgraph.edge_weight, len(n_id))
        assert torch.equal(actual, adjacency[n_id][:, n_id])


def test_halo_of_hub_is_at_most_as_large_as_core():
    graph = Graph(torch.stack([torch.zeros(99, dtype=torch.long), torch.arange(1, 100)]))
    partitions = build_partitions(graph, torch.arange(100) // 10, 2)
    assert [len(partition.n_id) for partition in partitions] == [20] * 10


@pytest.mark.parametrize("world_size", [1, 2, 3])
def test_epoch_covers_each_target_once_over_all_processes(world_size):
    values = np.arange(16.0 * RING_NODES).reshape(16, RING_NODES)
    graph = make_ring_series().graph
    data = MatchedData(GraphSeries(values).windows(3, 1), graph, None, [])
    partitions = build_partitions(graph, assign_partitions(graph, 4), 1)
    options = {"shuffle": True, "pad": True, "partitions": partitions}
    shards = [list(BatchLoader(data, 6, rank, world_size, **options)) for rank in range(world_size)]
    targets = torch.cat([batch.y.flatten() for shard in shards for batch in shard])
    assert targets[~targets.isnan()].sort().values.tolist() == values[3:].ravel().tolist()
    for shard in shards:
        assert len(shard) == len(shards[0])
        assert len({id(batch.graph) for batch in shard}) == (4 if world_size == 1 else 2)
        assert all((batch.x[..., 0] % RING_NODES == batch.n_id).all() for batch in shard)


def test_training_step_reads_only_partition_from_memory_map(tmp_path):
    sizes = []

    class RecordingMemmap(np.memmap):
        def __getitem__(self, key):
            result = super().__getitem__(key)
            if isinstance(result, np.ndarray) and not np.shares_memory(result, self):
                sizes.append(result.size)
            return result

    class ResetSizes(Callback):
        def on_train_start(self, *_):
            sizes.clear()

    data = make_ring_series()
    np.save(tmp_path / "values.npy", data.values)
    values = np.load(tmp_path / "values.npy", mmap_mode="r").view(RecordingMemmap)
    options = {"num_partitions": 4, "halo_hops": 1, "batch_size": 1, "callbacks": [ResetSizes()]}
    Forecaster("gcrn", 3, 3, hidden_channels=4).fit(GraphSeries(values, data.graph), **options, **QUIET)
    assert len(sizes) == 2 * 4 * 11
    assert max(sizes) <= 3 * 16


@parametrize_models(is_trainable=True)
def test_every_model_returns_validated_weights_and_reloads(name, tmp_path):
    data = make_ring_series(9)
    forecaster = build_variant(Forecaster, name, 5, 2).fit(data, data, num_partitions=2, **QUIET)
    forecaster.save(tmp_path / "model")
    scores = Forecaster.load(tmp_path / "model").evaluate(data)
    assert scores.loc["all", "mae"] == pytest.approx(forecaster.history["val_mae"].min(), rel=1e-6)


def test_partition_gradients_sum_to_whole_graph_gradient_when_halo_suffices():
    class GradientSum(Callback):
        def __init__(self):
            self.total = 0

        def on_after_backward(self, trainer, module):
            self.total = self.total + torch.cat([parameter.grad.flatten() for parameter in module.parameters()])

    def compute_mean_gradient(num_partitions):
        callback = GradientSum()
        options = {"num_partitions": num_partitions, "halo_hops": 3, "precision": "64-true", "callbacks": [callback]}
        options["optimizer"] = lambda parameters: torch.optim.SGD(parameters, lr=0)
        Forecaster("gconvgru", 1, 1, context=False, hidden_channels=4, K=2).fit(make_ring_series(), **options, **QUIET)
        return callback.total / num_partitions

    torch.testing.assert_close(compute_mean_gradient(3), compute_mean_gradient(1))


def test_partitioned_inference_equals_whole_graph_when_halo_suffices(monkeypatch):
    data = make_ring_series(60)
    forecaster = Forecaster("gconvgru", 1, 2, hidden_channels=4, K=2).fit(data, num_partitions=3, halo_hops=3, **QUIET)
    other = data.select_nodes(range(40))
    expected = [forecaster.predict(series).values for series in (data, other)]
    node_counts = []
    forecaster.model.register_forward_pre_hook(lambda _, args: node_counts.append(args[0].size(2)))
    monkeypatch.setattr(pipeline, "MAX_UNPARTITIONED_NODES", 30)
    for series, values in zip((data, other), expected, strict=True):
        np.testing.assert_allclose(forecaster.predict(series).values, values, atol=1e-6)
    assert len(node_counts) == 6
    assert max(node_counts) < 30


def test_edge_attention_of_partitioned_model_sums_to_one_per_target():
    data = make_ring_series()
    attention = Forecaster("astgcn", 4, 2, hidden_channels=4).fit(data, num_partitions=3, **QUIET).edge_attention(data)
    totals = attention.groupby("target")["attention"].sum()
    pd.testing.assert_series_equal(totals, pd.Series(1.0, range(RING_NODES)), check_names=False, check_dtype=False)


@pytest.mark.parametrize("as_signal", [False, True])
def test_dynamic_graph_trains_on_partitions(as_signal):
    train, val, _ = make_relay_series().split()
    train, val = (part.to_signal(1, 1) if as_signal else part for part in (train, val))
    forecaster = Forecaster("gconvgru", 1, 1, hidden_channels=8)
    forecaster.fit(train, val, num_partitions=2, **QUIET | {"max_epochs": 6})
    baseline = Forecaster("last", 1, 1).fit(train).evaluate(val).loc["all", "mae"]
    assert forecaster.evaluate(val).loc["all", "mae"] == pytest.approx(forecaster.history["val_mae"].min())
    assert forecaster.history["val_mae"].min() < baseline


def test_warm_start_without_partitions_forecasts_on_whole_graph():
    data = simulate_traffic(side=3, days=1)[:30]
    forecaster = Forecaster("astgcn", 4, 2, hidden_channels=4).fit(data, num_partitions=2, **QUIET)
    assert forecaster.fit(data, warm_start=True, **QUIET).to_module().partitioner is None


@pytest.mark.parametrize(("count", "message"), [(49, "at most the 48 nodes, got 49"), (0, "num_partitions to be")])
def test_fit_rejects_invalid_num_partitions(count, message):
    with pytest.raises(ValueError, match=message):
        Forecaster("gcrn", 4, 2).fit(make_ring_series(), num_partitions=count, **QUIET)


@pytest.mark.parametrize(("budget", "expected"), [(1, True), (10**9, False)])
def test_partition_above_activation_budget_is_recomputed(budget, expected, monkeypatch):
    monkeypatch.setattr(pipeline, "MAX_PARTITION_ACTIVATION_BYTES", budget)
    data = make_ring_series()
    module = Forecaster("gcrn", 3, 2, hidden_channels=4).fit(data, num_partitions=2, **QUIET).to_module().train()
    decisions = []
    module.model.register_forward_pre_hook(lambda model, _: decisions.append(model.recomputes(1, RING_NODES)))
    module.forecast_batch(data.windows(3, 2).get_batch([0]))
    assert decisions == [expected]
