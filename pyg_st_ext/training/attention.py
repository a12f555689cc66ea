"""The attention that a trained model gives to pairs of nodes."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn

from pyg_st_ext.data import GraphSeries
from pyg_st_ext.data.samples import Batch
from pyg_st_ext.nn import GraphAttention, SpatialAttention
from pyg_st_ext.training.evaluation import get_node_index
from pyg_st_ext.training.inference import predict_batch, use_eval_mode
from pyg_st_ext.training.partitioner import select_partition
from pyg_st_ext.training.pipeline import ForecastPipeline

MAX_WINDOWS = 16


def find_attention_layers(model: nn.Module) -> list[nn.Module]:
    return [module for module in model.modules() if isinstance(module, GraphAttention | SpatialAttention)]


def compute_mean_attention(pipeline: ForecastPipeline, data: GraphSeries) -> pd.DataFrame:
    """Return each pair's mean attention over evenly spaced windows."""
    dataset, graph, n_id, (aligned,) = pipeline.matcher.match([data])
    if not find_attention_layers(pipeline.model):
        name = type(pipeline.model).__name__
        raise ValueError(f"{name} has no attention on edges. astgcn, pdformer and sparse staeformer have one.")
    indices = np.unique(np.linspace(0, len(dataset) - 1, MAX_WINDOWS).astype(int)).tolist()

    def read_batches() -> Iterator[Batch]:
        return (dataset.get_batch([index]).replace(graph=graph, n_id=n_id) for index in indices)

    with use_eval_mode(pipeline):
        partitions = pipeline.get_inference_partitions(next(read_batches()))
    results = [] if partitions else [_record_attention(pipeline, read_batches())]
    for partition in partitions:
        pairs, attention = _record_attention(pipeline, (select_partition(batch, partition) for batch in read_batches()))
        is_core = partition.is_core[pairs[1]]
        results.append((partition.n_id[pairs[:, is_core]], attention[is_core]))
    source, target = torch.cat([pairs for pairs, _ in results], dim=1).numpy()
    attention = torch.cat([attention for _, attention in results])
    node_ids = get_node_index(aligned)
    return pd.DataFrame({"source": node_ids[source], "target": node_ids[target], "attention": attention.numpy()})


def _record_attention(pipeline: ForecastPipeline, batches: Iterable[Batch]) -> tuple[Tensor, Tensor]:
    """Return the pairs `[2, P]`, and their mean attention."""
    patterns = []
    sums = []
    counts = []

    def record_weights(layer: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], out: Tensor) -> None:
        is_fused = isinstance(layer, GraphAttention)
        pattern, weights = layer.weights(*args[:2], args[3], **kwargs) if is_fused else (args[2], out)  # type: ignore[operator]
        patterns.append(pattern)
        sums.append(weights.sum(dim=0))
        counts.append(len(weights))

    with ExitStack() as hooks:
        for layer in find_attention_layers(pipeline.model):
            hooks.enter_context(layer.register_forward_hook(record_weights, with_kwargs=True))
        for batch in batches:
            predict_batch(pipeline, batch)
    pairs = patterns[0].edge_index.as_tensor().long().cpu()
    mean = torch.stack(sums).sum(dim=0).cpu() / sum(counts)
    # The sources after the nodes are STAEformer's group summaries.
    is_node = pairs[0] < batch.x.size(2)
    return pairs[:, is_node], mean[is_node]
