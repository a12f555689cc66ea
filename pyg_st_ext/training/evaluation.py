"""Scores and backtests over all samples of a data set."""

from collections.abc import Iterator, Sequence

import numpy as np
import pandas as pd
from torch import Tensor

from pyg_st_ext.data import WindowDataset
from pyg_st_ext.data.samples import ConcatenatedDataset
from pyg_st_ext.data.sequences import Source
from pyg_st_ext.training.inference import predict_batch
from pyg_st_ext.training.matching import MatchedData
from pyg_st_ext.training.metrics import ForecastMetrics
from pyg_st_ext.training.pipeline import ForecastPipeline


def compute_scores(
    pipeline: ForecastPipeline, sequences: Sequence[Source], batch_size: int, by_channel: bool, by_node: bool
) -> pd.DataFrame:
    data = pipeline.matcher.match(sequences)
    nodes = get_node_index(data.sources[0]) if by_node else None
    row_count = pipeline.model.horizon if nodes is None else len(nodes)
    metrics = ForecastMetrics(row_count, pipeline.model.out_channels, sync_on_compute=False)
    for _, forecast, target in _iterate_forecasts(pipeline, data, batch_size):
        metrics.update(*(tensor.transpose(1, 2) if by_node else tensor for tensor in (forecast, target)))
    return metrics.to_frame(by_channel, nodes)


def iterate_backtest(
    pipeline: ForecastPipeline, sequences: Sequence[Source], batch_size: int, stride: int, is_loader: bool
) -> Iterator[pd.DataFrame]:
    """Yield the rows of each batch. The sequences of an index loader are ranges of one series, and count as one."""
    sample_count = 0
    matched = pipeline.matcher.match(sequences)
    datasets = matched.dataset.datasets if isinstance(matched.dataset, ConcatenatedDataset) else [matched.dataset]
    for number, (source, dataset) in enumerate(zip(matched.sources, datasets, strict=True)):
        data = matched._replace(dataset=dataset)
        times = getattr(source, "times", None)
        first_origin = 0
        if isinstance(data.dataset, WindowDataset):
            first_origin = data.dataset.first_origin - (0 if is_loader else data.dataset.start)
        first_index = -sample_count % stride if is_loader else 0
        sample_count += len(data.dataset)
        channels = pd.Index(getattr(source, "channel_names", None) or range(pipeline.model.out_channels))
        for indices, forecast, target in _iterate_forecasts(pipeline, data, batch_size, stride, first_index):
            # A signal of batched graphs has several samples per snapshot.
            shape = len(indices), len(forecast) // len(indices), *forecast.shape[1:]
            sample, copy, step, node, channel = np.indices(shape).reshape(len(shape), -1)
            origin = first_origin + indices[sample]
            columns = {"sequence": number} if len(sequences) > 1 and not is_loader else {}
            yield pd.DataFrame(
                {
                    **columns,
                    "origin": origin if times is None else times[origin],
                    "step": step + 1,
                    "time": origin + step if times is None else times[origin + step],
                    "node": node + copy * source.num_nodes if shape[1] > 1 else get_node_index(source)[node],
                    "channel": channels[channel],
                    "actual": target.numpy().ravel(),
                    "forecast": forecast.numpy().ravel(),
                }
            )


def get_node_index(source: Source) -> pd.Index:
    return pd.Index(getattr(source, "node_ids", None) or range(source.num_nodes), name="node", tupleize_cols=False)


def _iterate_forecasts(
    pipeline: ForecastPipeline, data: MatchedData, batch_size: int, stride: int = 1, first_index: int = 0
) -> Iterator[tuple[np.ndarray, Tensor, Tensor]]:
    """Yield each batch's sample indices, forecast and target."""
    selected = np.arange(first_index, len(data.dataset), stride)
    for first in range(0, len(selected), batch_size):
        indices = selected[first : first + batch_size]
        batch = data.dataset.get_batch(indices).replace(graph=data.graph, n_id=data.n_id)
        yield indices, predict_batch(pipeline, batch), batch.y
