"""Forecasts of a batch, a snapshot or the end of a series, without gradients."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor, nn
from torch_geometric import data as pyg

from pyg_st_ext._validation import check_tensor
from pyg_st_ext.data import GraphSeries, timeline
from pyg_st_ext.data.ids import positions
from pyg_st_ext.data.samples import Batch, to_float64_tensor
from pyg_st_ext.graph import Graph, as_graph
from pyg_st_ext.ops.modes import get_accumulation_dtype
from pyg_st_ext.training.batching import resolve_snapshot_graph
from pyg_st_ext.training.metrics import check_finite
from pyg_st_ext.training.pipeline import ForecastPipeline


@contextmanager
def use_eval_mode(module: nn.Module) -> Iterator[None]:
    """The caller may be training the same module."""
    training_modules = [child for child in module.modules() if child.training]
    if training_modules:
        module.eval()
    try:
        yield
    finally:
        for child in training_modules:
            child.training = True


@torch.no_grad()
def predict_batch(pipeline: ForecastPipeline, batch: Batch) -> Tensor:
    """Return the forecast on the CPU."""
    with use_eval_mode(pipeline):
        forecast = pipeline.forecast_batch(batch.replace(y=batch.y[:, :0]).to(pipeline.step.device)).cpu()
    check_finite([forecast], "The forecast is")
    return forecast


def predict_snapshot(pipeline: ForecastPipeline, snapshot: pyg.Data) -> Tensor:
    n_id = snapshot.get("n_id")
    present = snapshot.get("present")
    if n_id is not None and isinstance(snapshot, pyg.Batch):
        return torch.cat([predict_snapshot(pipeline, item) for item in snapshot.to_data_list()])
    x = to_float64_tensor(snapshot.x.numpy(force=True))
    if n_id is None:
        edges = snapshot.edge_index, snapshot.edge_attr
        graph, num_nodes = resolve_snapshot_graph(
            pipeline.model, pipeline.metadata.num_nodes, len(x), *edges, snapshot.batch, present
        )
        n_id = pipeline.matcher.infer_node_indices(num_nodes, graph)
    else:
        check_tensor("n_id", n_id)
        graph = _resolve_subgraph(pipeline, snapshot)
        num_nodes = len(x)
        pipeline.check_node_indices(n_id, num_nodes)
    if present is not None:
        x = x.movedim(0, -1).where(present.cpu() != 0, torch.nan).movedim(-1, 0)
    layout = pipeline.metadata.layout
    inputs = layout.inputs(x, num_nodes)
    batch = Batch(inputs, inputs[:, :0], layout.calendar(snapshot.get("calendar"), len(inputs)), graph=graph, n_id=n_id)
    forecast = layout.outputs(predict_batch(pipeline, batch))
    return forecast.to(snapshot.x.device, get_accumulation_dtype(snapshot.x.dtype))


def _resolve_subgraph(pipeline: ForecastPipeline, snapshot: pyg.Data) -> Graph | None:
    if not pipeline.model.uses_graph:
        return None
    if snapshot.edge_index is None:
        raise ValueError("With n_id, expected the subgraph's own edge_index; got none.")
    graph = as_graph(snapshot.edge_index, snapshot.edge_attr, len(snapshot.x))
    graph = graph if snapshot.batch is None else graph.with_batch(snapshot.batch)
    return graph.with_present(snapshot.present != 0) if "present" in snapshot else graph


def predict_series(pipeline: ForecastPipeline, history: GraphSeries) -> GraphSeries:
    model = pipeline.model
    metadata = pipeline.metadata
    lookback = -min(model.input_offsets)
    available = history.until(len(history))
    if len(available) < lookback:
        raise ValueError(f"A forecast needs {lookback} steps of history, but the series has {len(history)} steps.")
    if np.isnan(available.values[model.input_offsets]).all():
        raise ValueError(f"The last {model.window} steps hold no reading. End the series at its latest one.")
    history = history[-lookback - 1 :] if len(history) > lookback else history  # Aligning may copy it.
    dataset, graph, n_id, (aligned,) = pipeline.matcher.match([history], horizon=0)
    assert isinstance(aligned, GraphSeries)
    batch = dataset.get_batch([len(dataset) - 1]).replace(graph=graph, n_id=n_id)
    values = predict_batch(pipeline, batch)[0].numpy()
    if aligned.node_ids != history.node_ids:
        values = values[:, positions(history.node_ids or [], aligned.node_ids or [])]
    if aligned.channel_names != history.channel_names:
        values = values[:, :, positions(history.channel_names or [], aligned.channel_names or [])]
    past_times = pipeline.matcher.match_times(aligned)
    times = None if past_times is None else timeline.times_after(past_times, model.horizon)
    has_training_nodes = history.num_nodes == metadata.num_nodes and history.graph is None
    node_ids = history.node_ids or (metadata.node_ids if has_training_nodes else None)
    return GraphSeries(values, history.graph, times=times, node_ids=node_ids, channel_names=history.channel_names)
