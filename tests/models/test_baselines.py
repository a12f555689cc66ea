"""Baseline outputs, and the calendar input of every model that uses one."""

import numpy as np
import pandas as pd
import pytest
import torch
from torch_geometric.loader import DataLoader
from torch_geometric_temporal.signal import temporal_signal_split

from pyg_st_ext import Forecaster, GraphSeries, SnapshotModel, build_model, list_models
from pyg_st_ext.models import STID, model_class
from tests.helpers import (
    NODES,
    assert_same_function,
    make_calendar,
    make_leaf,
    make_random_model,
    make_ring,
    randomize_parameters,
)

TIMES = pd.date_range("2024-01-01 12:00", periods=60, freq="6h")
VALUES = np.random.default_rng(0).normal(100, 10, size=(60, NODES))


def test_average_predicts_training_mean_per_time_of_day():
    values = VALUES.copy()
    values[5:9, 0] = values[1::4, 1] = values[:, 2] = np.nan
    data = GraphSeries(values, times=TIMES)
    train = data[:40].to_frame()
    expected = train.groupby(train.index.hour).mean().fillna(train.mean()).fillna(np.nanmean(train))
    forecast = Forecaster("average", 3, 6).fit(data[:40]).predict(data[:51]).to_frame()
    np.testing.assert_allclose(forecast, expected.loc[forecast.index.hour])


def test_average_without_timestamps_predicts_node_mean():
    forecast = Forecaster("average", 3, 2).fit(GraphSeries(VALUES)).predict(GraphSeries(VALUES[:3]))
    np.testing.assert_allclose(forecast.values[..., 0], [VALUES.mean(axis=0)] * 2, rtol=1e-6)


def test_average_on_split_signal_uses_only_training_snapshots():
    data = GraphSeries(VALUES, times=TIMES)
    train, _ = temporal_signal_split(data.to_signal(3, 2), 0.5)
    signal_forecaster, series_forecaster = (
        Forecaster("average", 3, 2).fit(train_data) for train_data in (train, data[: train.snapshot_count + 4])
    )
    np.testing.assert_allclose(signal_forecaster.predict(data).values, series_forecaster.predict(data).values)


def test_average_on_non_overlapping_snapshots_uses_first_targets():
    data = GraphSeries(VALUES, times=TIMES)
    forecaster = Forecaster("average").fit(data.to_signal(horizon=1, input_offsets=[-8, -2]))
    np.testing.assert_allclose(forecaster.predict(data).values.ravel(), VALUES[8::4].mean(axis=0))


def test_stid_matches_reference():
    model = make_random_model(STID, 4, 3, hidden_channels=5, steps_per_day=6)
    x, calendar = make_leaf(2, 4, NODES, 3), make_calendar(2, 4, 6)
    expected = torch.empty(2, 3, NODES, 2, dtype=torch.float64)
    for sample, node in np.ndindex(2, NODES):
        slot, weekday = round(6 * float(calendar[sample, -1, 0])), int(calendar[sample, -1, 1])
        window = model.input_layer.weight @ x[sample, :, node].flatten() + model.input_layer.bias
        calendar_embeddings = model.calendar.time_of_day[slot], model.calendar.weekday[weekday]
        h = torch.cat([window, model.node_embedding[node], *calendar_embeddings])
        for first, _, second in model.layers:
            h = h + second.weight @ (first.weight @ h + first.bias).relu() + second.bias
        expected[sample, :, node] = (model.head.weight @ h + model.head.bias).view(3, 2)
    assert_same_function(model(x, calendar=calendar), expected, [x, *model.parameters()])


@pytest.mark.parametrize("name", [name for name in list_models() if model_class(name).uses_calendar])
def test_model_built_with_timestamps_uses_and_validates_calendar(name):
    data = GraphSeries(VALUES / 100, make_ring(NODES), times=TIMES)
    with pytest.raises(ValueError, match="give the data times, or pass calendar="):
        build_model(name, data, 3, 2)(torch.ones(1, 3, NODES, 1))
    signal = data.to_signal(3, 2)
    with pytest.raises(ValueError, match="Build it with steps_per_day"):
        SnapshotModel(name, signal)(signal[0].x, calendar=signal[0].calendar)
    with pytest.raises(ValueError, match="the data's 4, got 12"):
        build_model(name, data, steps_per_day=12)
    for message, calendar in {
        "got .6.0, 6.0": torch.full((1, 3, 2), 6.0),
        "coarse": torch.zeros(1, 3, 2).half(),
    }.items():
        with pytest.raises(ValueError, match=message):
            build_model(name, data, 3, 2)(torch.ones(1, 3, NODES, 1), calendar=calendar)
    model = randomize_parameters(SnapshotModel(name, signal, steps_per_day=4), 0.1).eval()
    first, second = (model(snapshot.x, calendar=snapshot.calendar) for snapshot in (signal[0], signal[1]))
    assert not torch.equal(model(signal[0].x, calendar=signal[1].calendar), first)
    batch = next(iter(DataLoader(list(signal), batch_size=2)))
    out = model(batch.x, batch.edge_index, batch.edge_attr, calendar=batch.calendar)
    torch.testing.assert_close(out, torch.cat([first, second]))
    forecaster = Forecaster(name).fit(signal, max_epochs=1, enable_progress_bar=False)
    np.testing.assert_allclose(forecaster.predict(signal[2]).T, forecaster.predict(data[:5]).values[..., 0], rtol=1e-5)
