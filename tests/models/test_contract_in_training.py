"""The contract of every registered model under `SnapshotModel` and `Forecaster`."""

import numpy as np
import pytest
import torch
from torch_geometric.data import Batch, Data
from torch_geometric.loader import DataLoader
from torch_geometric_temporal.signal import StaticGraphTemporalSignalBatch

from pyg_st_ext import Forecaster, GraphSeries, SnapshotModel
from tests.helpers import NODES, make_edge_case_graph, make_ring, make_signal, randomize_parameters
from tests.models.registered import (
    HORIZON,
    WINDOW,
    build_variant,
    make_series,
    parametrize_models,
)


@parametrize_models()
@pytest.mark.parametrize(
    ("x_shape", "y_shape", "features"),
    [((4,), (), False), ((2, 6), (3,), False), ((2, 6), (2, 3), False), ((16,), (), True), ((4,), (1,), False)],
)
def test_snapshot_model_output_has_target_shape(name, x_shape, y_shape, features):
    signal = make_signal(x_shape, y_shape)
    model, snapshot = build_variant(SnapshotModel, name, signal, features=features), signal[0]
    assert model(snapshot.x, snapshot.edge_index, snapshot.edge_attr).shape == snapshot.y.shape


@parametrize_models()
def test_snapshot_model_matches_wrapped_model(name):
    data = make_series()
    signal = data.to_signal(WINDOW, HORIZON)
    model, snapshot = randomize_parameters(build_variant(SnapshotModel, name, signal), 0.1).eval(), signal[0]
    expected = model.model(data.windows(range(-WINDOW, 0), HORIZON).get_batch([0]).x)[0].permute(1, 2, 0)
    out = model(snapshot.x, snapshot.edge_index, snapshot.edge_attr)
    torch.testing.assert_close(out.double(), expected, rtol=1e-5, atol=1e-6)


@parametrize_models()
def test_batched_snapshots_match_individual_snapshots(name):
    signal = make_signal((2, 6), (3,), snapshots=3)
    model = randomize_parameters(build_variant(SnapshotModel, name, signal), 0.1).eval()
    expected = torch.cat([model(snapshot.x, snapshot.edge_index, snapshot.edge_attr) for snapshot in signal])
    batch = next(iter(DataLoader(list(signal), batch_size=3)))
    torch.testing.assert_close(model(batch.x, batch.edge_index, batch.edge_attr), expected)
    arrays = batch.edge_index.numpy(), batch.edge_attr.numpy(), [batch.x.numpy()], [batch.y.numpy()]
    batched = StaticGraphTemporalSignalBatch(*arrays, batch.batch.numpy())
    clone, batch = build_variant(SnapshotModel, name, batched).double().eval(), batched[0]
    clone.load_state_dict(model.state_dict())
    torch.testing.assert_close(clone(batch.x, batch.edge_index, batch.edge_attr, batch.batch), expected)


@parametrize_models()
def test_batch_of_different_graphs_is_accepted_iff_inductive(name):
    model = randomize_parameters(build_variant(SnapshotModel, name, make_signal()), 0.1).eval()
    graphs = [Data(torch.randn(nodes, 4), make_ring(nodes), torch.rand(2 * nodes)) for nodes in (5, 11)]
    batch = Batch.from_data_list(graphs)
    if model.model.inductive:
        expected = torch.cat([model(graph.x, graph.edge_index, graph.edge_attr) for graph in graphs])
        torch.testing.assert_close(model(batch.x, batch.edge_index, batch.edge_attr, batch.batch), expected)
    else:
        with pytest.raises(ValueError, match="cannot take a batch of unequal graphs"):
            model(batch.x, batch.edge_index, batch.edge_attr, batch.batch)


@parametrize_models()
def test_default_options_train_on_four_lags_without_timestamps(name):
    signal = GraphSeries(np.random.default_rng(0).normal(size=(20, 20)), make_ring(20)).to_signal(4, 1)
    model, snapshot = build_variant(SnapshotModel, name, signal), signal[0]

    def compute_loss():
        torch.manual_seed(0)
        return (model(snapshot.x, snapshot.edge_index, snapshot.edge_attr) - snapshot.y).square().mean()

    if model.model.is_trainable:
        before = compute_loss()
        before.backward()
        torch.optim.Adam(model.parameters(), lr=1e-5).step()
        assert compute_loss() < before
    forecaster = build_variant(Forecaster, name).fit(signal, max_epochs=1, enable_progress_bar=False)
    assert forecaster.predict(snapshot).isfinite().all()


@parametrize_models(is_trainable=True)
@pytest.mark.slow
def test_fit_with_nan_and_constant_series_beats_last_value_baseline(name):
    steps = np.arange(120)[:, None]
    values = np.stack([50 + 10 * np.sin(steps + np.arange(NODES)), np.full((120, NODES), 0.1)], axis=-1)
    values[:, 7] = values[30:40] = np.nan
    values[:, 6] = 50
    train, val, test = GraphSeries(values, *make_edge_case_graph()).split(0.6, 0.2)
    forecaster = build_variant(Forecaster, name, WINDOW, HORIZON).fit(
        train, val, max_epochs=6, batch_size=4, enable_progress_bar=False
    )
    last = Forecaster("last", WINDOW, HORIZON).fit(train)
    assert forecaster.evaluate(test).loc["all", "mae"] < 0.5 * last.evaluate(test).loc["all", "mae"]
    assert np.isfinite(forecaster.predict(test).values).all()


@parametrize_models(is_trainable=True)
def test_fit_in_mixed_precision_is_close_to_float32(name):
    data = make_series()
    float32_history, mixed_history = (
        build_variant(Forecaster, name, WINDOW, HORIZON)
        .fit(data, data, max_epochs=1, precision=precision, seed=0, enable_progress_bar=False)
        .history
        for precision in ("32-true", "bf16-mixed")
    )
    np.testing.assert_allclose(mixed_history, float32_history, rtol=0.1)
    assert not mixed_history.equals(float32_history)
