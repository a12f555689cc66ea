"""The context and the shortcut that `Forecaster` adds to a model."""

import math

import numpy as np
import pandas as pd
import pytest
import torch
from torch_geometric.data import Batch

from pyg_st_ext import Forecaster, GraphSeries, build_model, list_models
from pyg_st_ext.training.context import Context
from pyg_st_ext.training.shortcut import Shortcut
from tests.helpers import NODES, assert_same_function, make_edge_case_graph, make_leaf, make_ring, randomize_parameters

FIT_OPTIONS = {"enable_progress_bar": False, "seed": 0}
IDS = list("abcdefgh")


def make_periodic_series(steps=80, has_missing=False, **options):
    """Each node has its own daily profile, which one noisy value does not identify."""
    rng = np.random.default_rng(0)
    values = np.resize(rng.normal(size=(4, NODES)), (steps, NODES)) + 0.1 * rng.normal(size=(steps, NODES))
    values[::7, 0] += np.nan if has_missing else 0
    times = pd.date_range("2024-01-01", periods=steps, freq="6h")
    return GraphSeries(values, *make_edge_case_graph(), **{"times": times, "node_ids": IDS} | options)


def fit_forecaster(name="gcrn", data=None, **options):
    return Forecaster(name, 3, 2, **options).fit(data or make_periodic_series(), max_epochs=1, **FIT_OPTIONS)


def test_context_matches_reference_equation():
    context = randomize_parameters(Context(3, 4, 2, harmonics=2, weekdays=True, flagged=[1], scale=0.5), 1)
    x = make_leaf(1, 2, 3, 2)
    nodes = torch.tensor([2, -1, 0])
    with_nan = x.masked_fill(x > 0.5, torch.nan)
    calendar = torch.tensor([[[0.125, 4], [0.75, 5]]])
    learned = []
    for fraction, weekday in calendar[0].tolist():
        day = [1, *(wave(2 * math.pi * k * fraction) for wave in (math.sin, math.cos) for k in (1, 2))]
        features = [*day, *(value * (weekday >= 5) for value in day), *(weekday == other for other in range(7))]
        mixing = sum(value * matrix for value, matrix in zip(features, context.mixing.unbind(1), strict=True))
        learned += [mixing[0] + (context.embedding[node] @ mixing[1:] if node >= 0 else 0) for node in nodes]
    out = context(with_nan, calendar, nodes)
    torch.testing.assert_close(out[..., :3], torch.cat([with_nan, x[..., 1:] > 0.5], dim=3), equal_nan=True)
    assert_same_function(out[0, ..., 3:].flatten(0, 1), 0.5 * torch.stack(learned), list(context.parameters()), 1e-5)


def test_shortcut_is_initialized_to_last_valid_value():
    x = torch.tensor([[1.0, 9], [2, 9], [torch.nan, 9]]).view(1, 3, 1, 2)
    assert Shortcut(3, 2)(x, torch.tensor([0.0, 10]).view(1, 2, 1, 1)).flatten().tolist() == pytest.approx([2, 5])


@pytest.mark.parametrize("name", list_models())
def test_context_adds_missing_inputs_and_disabled_context_gives_paper_model(name):
    def get_shapes(model):
        return {key: value.shape for key, value in model.state_dict().items()}

    data = make_periodic_series(has_missing=True)
    forecasters = [
        Forecaster(name, 3, 2, context=use_context).fit(data, max_epochs=1, limit_train_batches=1, **FIT_OPTIONS)
        for use_context in (True, False)
    ]
    added_channels = {"last": 0, "average": 0, "stid": 1, "staeformer": 1}.get(name, 13)
    assert [each.model.in_channels for each in forecasters] == [1 + added_channels, 1]
    paper_model = build_model(name, data, 3, 2)
    assert get_shapes(forecasters[1].model) == get_shapes(paper_model)
    assert forecasters[1].num_parameters == sum(each.numel() for each in paper_model.parameters())


@pytest.mark.parametrize("name", ["gcrn", "tgcn"])
def test_context_reduces_mae_on_node_specific_daily_profiles(name):
    train, val, test = make_periodic_series(400).split()
    errors = [
        Forecaster(name, 1, 2, context=use_context, hidden_channels=16)
        .fit(train, val, max_epochs=8, **FIT_OPTIONS)
        .evaluate(test)
        for use_context in (True, False)
    ]
    assert errors[0].mae["all"] < 0.6 * errors[1].mae["all"]


@pytest.mark.parametrize("has_missing", [False, True])
def test_missing_input_is_flagged_only_if_training_data_had_nan(has_missing):
    forecaster = fit_forecaster(data=make_periodic_series(has_missing=has_missing))
    filled = make_periodic_series()
    with_nan = make_periodic_series()
    filled.values[-1, 3] = filled.values[-2, 3]
    with_nan.values[-1, 3] = np.nan
    assert np.array_equal(forecaster.predict(with_nan).values, forecaster.predict(filled).values) != has_missing


def test_inductive_model_matches_nodes_by_name_and_accepts_unseen_nodes():
    data = make_periodic_series()
    order = np.array([3, 1, 0, 2, 7, 6, 5, 4])
    forecaster = fit_forecaster()
    expected = forecaster.predict(data).values
    np.testing.assert_allclose(forecaster.predict(data.reordered(order)).values, expected[:, order], atol=1e-6)
    np.testing.assert_array_equal(forecaster.predict(make_periodic_series(node_ids=None)).values, expected)
    larger = GraphSeries(
        data.values[:, [*range(NODES), 0]], *make_edge_case_graph(), times=data.times, node_ids=[*IDS, "z"]
    )
    np.testing.assert_allclose(forecaster.predict(larger).values[:, :NODES], expected, atol=1e-6)
    # Unseen nodes share the zero embedding, so their order does not matter.
    unseen = make_periodic_series(node_ids=range(NODES))
    unseen_forecast = forecaster.predict(unseen).values
    np.testing.assert_allclose(forecaster.predict(unseen.reordered(order)).values, unseen_forecast[:, order], atol=1e-6)
    assert not np.allclose(unseen_forecast, expected, atol=1e-4)


@pytest.mark.parametrize("sizes", [(NODES, NODES), (3, NODES, 5), (3, 5)])
def test_predict_on_snapshot_batch_equals_single_snapshots(sizes):
    signal = make_periodic_series(times=None).to_signal(3, 2)
    forecaster = fit_forecaster(data=signal)
    snapshots = [signal[index] for index in range(len(sizes))]
    for index, (snapshot, size) in enumerate(zip(snapshots, sizes, strict=True)):
        snapshot.x = snapshot.x[:size]
        snapshot.y = snapshot.y[:size]
        snapshot.edge_index = make_ring(size)
        snapshot.edge_attr = torch.arange(snapshot.num_edges) + 1.0 + index
    expected = torch.cat([forecaster.predict(snapshot) for snapshot in snapshots])
    torch.testing.assert_close(forecaster.predict(Batch.from_data_list(snapshots)), expected)


def test_predict_requires_times_only_if_training_data_had_times():
    with pytest.raises(ValueError, match="Give it times, or train with `context=False`"):
        fit_forecaster().predict(make_periodic_series(times=None))
    forecaster = fit_forecaster(data=make_periodic_series(times=None))
    np.testing.assert_array_equal(
        forecaster.predict(make_periodic_series()).values, forecaster.predict(make_periodic_series(times=None)).values
    )


def test_context_respects_conv_channels_and_is_omitted_for_short_series():
    assert [fit_forecaster("dygrae", conv_channels=width).model.in_channels for width in (1, 4, None)] == [1, 4, 13]
    assert fit_forecaster(data=make_periodic_series(49)).model.in_channels == 1


@pytest.mark.parametrize("precision", ["bf16-mixed", "bf16-true", "64-true"])
def test_context_scores_in_other_precisions_are_close_to_float32(precision):
    full, other = (
        Forecaster("tgcn", 3, 2)
        .fit(make_periodic_series(has_missing=True), max_epochs=1, precision=name, **FIT_OPTIONS)
        .evaluate(make_periodic_series())
        for name in ("32-true", precision)
    )
    assert other.mae["all"] == pytest.approx(full.mae["all"], rel=0.05)


@pytest.mark.parametrize("context", [True, False])
def test_context_is_restored_by_load_and_resume(context, tmp_path):
    data = make_periodic_series(has_missing=True)
    forecaster = Forecaster("tgcn", 3, 2, context=context)
    expected = forecaster.fit(data, max_epochs=1, checkpoint=tmp_path / "run", **FIT_OPTIONS).predict(data).values
    forecaster.save(tmp_path / "model")
    loaded = Forecaster.load(tmp_path / "model")
    assert (loaded.context, repr(loaded)) == (context, repr(forecaster))
    np.testing.assert_array_equal(loaded.predict(data).values, expected)
    np.testing.assert_array_equal(
        loaded.fit(data, max_epochs=1, checkpoint=tmp_path / "run", **FIT_OPTIONS).predict(data).values, expected
    )
