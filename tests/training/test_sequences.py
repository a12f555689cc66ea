"""Several sequences, PyG-T's index loaders, and signals with masks or integer targets."""

import numpy as np
import pandas as pd
import pytest
import torch
from torch.utils.data import DataLoader, DistributedSampler, SubsetRandomSampler, TensorDataset
from torch_geometric_temporal.signal import StaticGraphTemporalSignal
from torch_geometric_temporal.signal.index_dataset import IndexDataset

from pyg_st_ext import Forecaster, GraphSeries
from pyg_st_ext.graph import GraphSequence
from tests.helpers import NODES, make_dynamic_graph, make_edge_case_graph, make_ring
from tests.training.linear_model import (
    FIT_OPTIONS,
    FULL_BATCH_SGD,
    HORIZON,
    NODE_IDS,
    PERMUTATION,
    SGD_LR,
    WINDOW,
    compute_absolute_error,
    compute_windows,
    initialize_forecaster,
    make_linear_forecaster,
    make_series,
    make_values,
    run_gradient_descent,
    standardize,
)

LAGS = 3
EDGES = dict(zip(("edge_index", "edge_weight"), make_edge_case_graph(), strict=True))


def make_index_loader(indices, lags=LAGS, **options):
    return DataLoader(IndexDataset(np.array(indices), make_values(channel_count=2), lags), 4, **options)


def make_window_signal(values, **attributes):
    x, y = (list(tensor[..., 0].transpose(1, 2).numpy()) for tensor in compute_windows(values))
    return StaticGraphTemporalSignal(make_ring(NODES).numpy(), None, x, y, **attributes)


def test_fit_on_sequences_uses_pooled_scaler_and_no_window_across_boundary():
    arrays = [make_values(20), make_values(9, seed=1) + 15]
    second = make_series(arrays[1]).select_nodes(np.array(NODE_IDS)[PERMUTATION])
    forecaster = make_linear_forecaster().fit([make_series(arrays[0]), second], max_epochs=2, **FULL_BATCH_SGD)
    windows = compute_windows(*(standardize(values, np.concatenate(arrays)) for values in arrays))
    weight, losses = run_gradient_descent(*windows, compute_absolute_error, [SGD_LR] * 2)
    torch.testing.assert_close(forecaster.model.weight.detach(), weight)
    assert forecaster.history["train_loss"].tolist() == pytest.approx(losses)


def test_evaluate_on_sequences_matches_nodes_and_channels_by_name():
    arrays = [make_values(20, 2), make_values(9, 2, seed=1) * np.arange(1, NODES + 1)[:, None] * [1, 5]]
    first, second = (make_series(values, channel_names="xy") for values in arrays)
    sequences = [first, second.reordered(PERMUTATION, np.array([1, 0]))]
    scores = initialize_forecaster("last", sequences).evaluate(sequences, by_node=True, by_channel=True)
    x, y = compute_windows(*arrays)
    np.testing.assert_allclose(scores["mae"], (y - x[:, -1:]).abs().mean(dim=(0, 1)).T.flatten())
    assert scores.loc[0].index.tolist() == NODE_IDS


def test_sequence_without_graph_uses_graph_of_first_sequence():
    forecaster = initialize_forecaster("gcrn", make_series(), hidden_channels=4)
    first, second = (make_series(make_values(9, seed=seed), (make_ring(NODES),)) for seed in (1, 2))
    expected = (forecaster.evaluate(first).mae["all"] + forecaster.evaluate(second).mae["all"]) / 2
    sequences = [first.select_nodes(np.array(NODE_IDS)[PERMUTATION]), GraphSeries(second.to_frame())]
    assert forecaster.evaluate(sequences).mae["all"] == pytest.approx(expected)
    table = forecaster.backtest(sequences)
    assert (table.forecast - table.actual).abs().mean() == pytest.approx(expected)


@pytest.mark.parametrize("kind", ["signals", "dynamic graphs"])
def test_validation_on_sequences_weights_each_sample_equally(kind):
    edges, weights, _ = make_dynamic_graph(20)
    data = GraphSeries(make_values(20), GraphSequence.from_graphs(edges, weights))
    sequences = [data[:12], data[12:]]
    if kind == "signals":
        sequences = [make_window_signal(each.values) for each in sequences]
    forecaster = Forecaster("gcrn", WINDOW, HORIZON, hidden_channels=4)
    forecaster.fit(sequences, sequences, max_epochs=1, batch_size=5, **FIT_OPTIONS)
    expected = np.average([forecaster.evaluate(each).mae["all"] for each in sequences], weights=[8, 4])
    assert forecaster.history["val_mae"].tolist() == pytest.approx([expected])


def test_daily_average_on_sequences_pools_values_by_time_of_day():
    arrays = [make_values(8), make_values(12, seed=1)]
    times = pd.date_range("2024-03-01 12:00", periods=12, freq="6h")
    forecaster = Forecaster("average", 1, 4).fit([make_series(arrays[0]), make_series(arrays[1], times=times)])
    expected = np.concatenate([arrays[0], np.roll(arrays[1], 2, axis=0)]).reshape(5, 4, NODES, 1).mean(axis=0)
    np.testing.assert_allclose(forecaster.predict(make_series()).values, expected, rtol=1e-6)


@pytest.mark.parametrize("name", ["ccrnn", "pdformer"])
def test_data_dependent_initialization_reads_all_sequences_in_any_node_order(name):
    first, second, other = (make_series(make_values(20, seed=seed)) for seed in range(3))
    permuted = second.select_nodes(np.array(NODE_IDS)[PERMUTATION])
    expected, actual, different = (
        initialize_forecaster(name, [first, each]).model.state_dict() for each in (second, permuted, other)
    )
    torch.testing.assert_close(actual, expected)
    assert not all(torch.equal(value, different[key]) for key, value in expected.items())


@pytest.mark.parametrize(
    ("second", "message"),
    [
        (make_series(node_ids="abcdefgz"), "Sequence 1 does not match.*lacks 'h' and has the unknown 'z'"),
        (make_series().select_nodes(["a"]), "num_nodes: 8, got 1"),
        (make_series(make_values(channel_count=2)), "num_channels: 1, got 2"),
        (make_series(covariates=np.ones((60, 1))), "num_covariates: 0, got 1"),
        (make_series(times=None), "times: True, got False"),
        (make_series(times=pd.date_range("2024", periods=60)), "steps of 6h.*got D"),
        (make_series(graph=(make_ring(NODES),)), "same edges and weights"),
        (make_series(graph=(EDGES["edge_index"], 2 * EDGES["edge_weight"])), "same edges and weights"),
        (make_series().to_signal(WINDOW, HORIZON), "type: GraphSeries, got"),
        (make_series()[:4], "In sequence 1: A sample needs 3 steps of history and 2 to forecast"),
    ],
)
def test_fit_rejects_mismatched_sequence(second, message):
    with pytest.raises(ValueError, match=message):
        make_linear_forecaster().fit([make_series(), second])


@pytest.fixture(scope="module")
def loader_forecaster():
    loaders = make_index_loader(range(40), shuffle=True), make_index_loader(range(40, 46))
    return Forecaster("gcrn", hidden_channels=4).fit(*loaders, max_epochs=1, **EDGES, **FIT_OPTIONS)


def test_fit_on_index_loader_equals_fit_on_its_series(loader_forecaster):
    data = GraphSeries(make_values(channel_count=2), *make_edge_case_graph())
    expected = Forecaster("gcrn", LAGS, LAGS, hidden_channels=4)
    expected.fit(data[:45].since(LAGS), data[40:51], max_epochs=1, batch_size=4, **FIT_OPTIONS)
    pd.testing.assert_frame_equal(loader_forecaster.history, expected.history, check_exact=True)


@pytest.mark.parametrize("indices", [range(46, 55), [54, 2, 3, 9, 20, 4]], ids=["contiguous", "scattered"])
def test_evaluate_and_backtest_on_index_loader_cover_exactly_its_samples(loader_forecaster, indices):
    x, y = map(torch.cat, zip(*make_index_loader(sorted(indices)), strict=True))
    forecast = loader_forecaster.to_module()(x).detach()
    loader = make_index_loader(indices)
    assert loader_forecaster.evaluate(loader).mae["all"] == pytest.approx((forecast - y).abs().mean().item())
    table = loader_forecaster.backtest(loader, stride=2)
    assert "sequence" not in table
    assert table.origin.unique().tolist() == [index + LAGS for index in sorted(indices)[::2]]
    np.testing.assert_allclose(table.forecast, forecast[::2].flatten(), rtol=1e-6)
    np.testing.assert_array_equal(table.actual, make_values(channel_count=2)[table.time, table.node, table.channel])


def test_evaluate_and_backtest_on_index_loader_use_edge_index_argument(loader_forecaster):
    loader = make_index_loader(range(4))
    ((x, y),) = loader
    forecast = loader_forecaster.to_module()(x, make_ring(NODES)).detach()
    scores = loader_forecaster.evaluate(loader, edge_index=make_ring(NODES))
    assert scores.mae["all"] == pytest.approx((forecast - y).abs().mean().item())
    table = loader_forecaster.backtest(loader, edge_index=make_ring(NODES))
    np.testing.assert_allclose(table.forecast, forecast.flatten(), rtol=1e-6)


def test_evaluate_on_index_loader_with_distributed_sampler_scores_all_samples(loader_forecaster):
    loader = make_index_loader(range(9), sampler=DistributedSampler(range(9), 2, 0))
    expected = loader_forecaster.evaluate(make_index_loader(range(9)))
    pd.testing.assert_frame_equal(loader_forecaster.evaluate(loader), expected)


def test_forecaster_rejects_index_loader_with_other_lags(loader_forecaster):
    loader = make_index_loader(range(9), lags=4)
    message = "window and horizon are 3 and 3.*loader's are both 4"
    for method in (loader_forecaster.evaluate, loader_forecaster.backtest):
        with pytest.raises(ValueError, match=message):
            method(loader)
    with pytest.raises(ValueError, match=message):
        loader_forecaster.fit(loader, warm_start=True, max_epochs=1)
    with pytest.raises(ValueError, match=f"validation data.*{message}"):
        Forecaster("last").fit(make_index_loader(range(9)), loader)


@pytest.mark.parametrize(
    ("train", "options", "message"),
    [
        ([], {}, "at least one sequence"),
        (make_series().split(), {}, "as a list, got a tuple"),
        ([make_values()], {}, "Expected a GraphSeries.*got ndarray"),
        (make_series(), EDGES, "for index loaders"),
        (make_index_loader(range(9)), {}, "needs a graph.*edge_index"),
        (make_index_loader([55]), EDGES, "within its 60 steps"),
        (make_index_loader(range(9), sampler=SubsetRandomSampler([0, 1])), EDGES, "SubsetRandomSampler"),
        (DataLoader(TensorDataset(torch.ones(3))), {}, "IndexDataset, got one over TensorDataset"),
    ],
)
def test_fit_rejects_invalid_data_arguments(train, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        Forecaster("gcrn").fit(train, max_epochs=1, **options)


@pytest.mark.parametrize("mask_shape", [(NODES, HORIZON), (NODES,)])
def test_signal_mask_excludes_targets_from_scaler_loss_and_scores(mask_shape):
    masks = np.random.default_rng(0).random((56, *mask_shape)) < 0.7
    is_valid = np.broadcast_to(masks.reshape(56, NODES, -1), (56, NODES, HORIZON))
    signal = make_window_signal(make_values(), mask=list(masks))
    targets = np.where(is_valid, signal.targets, np.nan)
    signal.targets = list(np.nan_to_num(targets, nan=1e6))
    forecaster = make_linear_forecaster().fit(signal, max_epochs=1, **FULL_BATCH_SGD)
    x, y = (torch.tensor(standardize(np.array(each))).mT[..., None] for each in (signal.features, targets))
    weight, _ = run_gradient_descent(x, y, compute_absolute_error, [SGD_LR])
    torch.testing.assert_close(forecaster.model.weight.detach(), weight)
    errors = np.stack([forecaster.predict(snapshot) for snapshot in signal]) - targets
    assert forecaster.evaluate(signal).mae["all"] == pytest.approx(np.nanmean(np.abs(errors)))
    assert forecaster.backtest(signal).actual.count() == is_valid.sum()


@pytest.mark.parametrize("dtype", [np.int64, np.uint8, bool])
def test_fit_rejects_signal_with_class_labels(dtype):
    signal = make_window_signal(make_values())
    signal.targets = [(target[:, 0] > 50).astype(dtype) for target in signal.targets]
    with pytest.raises(ValueError, match=r"class labels.*SnapshotModel"):
        make_linear_forecaster().fit(signal)


def test_signal_with_integer_counts_is_scored_as_regression():
    counts = np.random.default_rng(0).poisson(3, (20, NODES, 1))
    signal = make_window_signal(counts)
    forecaster = Forecaster("last").fit(signal, signal[-1:])
    x, y = compute_windows(counts)
    errors = (y - x[:, -1:]).abs().double()
    assert forecaster.evaluate(signal).mae["all"] == pytest.approx(errors.mean().item())
    assert forecaster.evaluate(signal[-1:]).mae["all"] == pytest.approx(errors[-1].mean().item())


@pytest.mark.parametrize(("name", "nodes"), [("stid", PERMUTATION), ("astgcn", PERMUTATION), ("gcrn", range(7))])
def test_model_trained_without_ids_matches_selected_nodes_by_index(name, nodes):
    """Node 7 is isolated, so leaving it out changes no other forecast."""
    data = make_series(node_ids=None)
    forecaster = initialize_forecaster(name, data)
    expected = forecaster.predict(data).values[:, list(nodes)]
    np.testing.assert_allclose(forecaster.predict(data.select_nodes(nodes)).values, expected, rtol=1e-5)
