"""Scaling, context, model and inverse scaling, as one module."""

from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor, nn

from pyg_st_ext._validation import check_features
from pyg_st_ext.data.samples import Batch
from pyg_st_ext.data.scaler import Scaler
from pyg_st_ext.graph import Graph
from pyg_st_ext.graph.edgeless import get_edgeless_graph
from pyg_st_ext.graph.partitioning import Partition
from pyg_st_ext.graph.steps import Graphs, Weights, as_graphs, is_dynamic
from pyg_st_ext.models import ForecastModel
from pyg_st_ext.ops.allocation import empty_cache, trim_heap
from pyg_st_ext.ops.config import MAX_PARTITION_ACTIVATION_BYTES
from pyg_st_ext.ops.modes import check_condition, get_accumulation_dtype
from pyg_st_ext.ops.recompute import recompute_setting
from pyg_st_ext.training.batching import run_on_sample_graphs
from pyg_st_ext.training.context import Context
from pyg_st_ext.training.matching import DataMatcher, DataMetadata
from pyg_st_ext.training.partitioner import Partitioner, select_partition
from pyg_st_ext.training.shortcut import Shortcut

# Unseen nodes use a zero embedding. In training, each node of an inductive model uses it at every 16th step.
EMBEDDING_MASK_PERIOD = 16
# Part of the definition of a model that was trained on partitions: above this, it also forecasts by partition.
MAX_UNPARTITIONED_NODES = 2**17


class ForecastPipeline(nn.Module):
    """Standardizes the inputs, appends the context, runs the model, adds the shortcut, and restores the units.

    :meth:`Forecaster.to_module` returns one.

    Attributes:
        model: The :class:`ForecastModel`, which works in standardized units.
        input_scaler: The :class:`Scaler` of the channels and covariates.
        target_scaler: That of the targets.

    Shapes:
        `[B, T, N, F + C]` to `[B, horizon, N, F]`, both in original units. NaN marks a missing input.
    """

    step: Tensor

    def __init__(
        self,
        model: ForecastModel,
        metadata: DataMetadata,
        input_scaler: Scaler,
        target_scaler: Scaler,
        context: Context | None = None,
        shortcut: Shortcut | None = None,
    ) -> None:
        super().__init__()
        self.model = model
        self.metadata = metadata
        self.input_scaler = input_scaler
        self.target_scaler = target_scaler
        self.context = context
        self.shortcut = shortcut
        self.partitioner: Partitioner | None = None
        self.register_buffer("step", torch.zeros((), dtype=torch.long), persistent=False)

    @property
    def matcher(self) -> DataMatcher:
        return DataMatcher(self.model, self.metadata)

    def set_progress(self, step: int, fraction: float) -> None:
        """Update schedules. `step` counts optimizer steps; `fraction` is the training progress in [0, 1]."""
        self.step.fill_(step)
        self.model.set_progress(step, fraction)

    def forward(
        self,
        x: Tensor,
        edge_index: Graphs | None = None,
        edge_weight: Weights = None,
        *,
        calendar: Tensor | None = None,
        y: Tensor | None = None,
        n_id: Tensor | None = None,
    ) -> Tensor:
        """Forecast, in the dtype of `x` or float32. The arguments are those of :meth:`ForecastModel.forward`.

        `y` is in original units too. In `n_id`, −1 marks a node that an inductive model was not trained on.
        """
        check_features(x, self.metadata.layout.in_channels, f"batch, {len(self.model.input_offsets)}, nodes")
        graph: Graph | list[Graph] | None = None
        if edge_index is None and edge_weight is not None and self.model.uses_graph:
            edge_index = self.model.own_graph()
        if edge_index is not None:
            graphs = as_graphs(edge_index, edge_weight, x.size(1), x.size(2))
            graph = graphs if is_dynamic(edge_index) else graphs[0]
        if n_id is None:
            n_id = self.matcher.infer_node_indices(x.size(2), graph)
        else:
            self.check_node_indices(n_id, x.size(2))
        batch = Batch(x, x[:, :0], calendar, graph=graph, n_id=n_id)
        forecast = self.forecast_scaled(batch, None if y is None else self.target_scaler.transform(y))
        return self.target_scaler.inverse_transform(forecast).to(get_accumulation_dtype(x.dtype))

    def forecast_batch(self, batch: Batch) -> Tensor:
        """Forecast a :class:`Batch` in original units and float64, without teacher forcing."""
        return self.target_scaler.inverse_transform(self.forecast_scaled(batch))

    def forecast_scaled(self, batch: Batch, target: Tensor | None = None) -> Tensor:
        """Forecast a :class:`Batch` in standardized units. `target`, in the same units, is for teacher forcing."""
        partitions = self.get_inference_partitions(batch)
        if not partitions:
            with self._plan_recompute(batch.x):
                return self._run_model(batch, target)
        forecasts = [self._run_model(select_partition(batch, each), None)[:, :, each.is_core] for each in partitions]
        nodes = torch.cat([each.n_id[each.is_core] for each in partitions])
        return torch.cat(forecasts, dim=2)[:, :, nodes.argsort()]

    def get_inference_partitions(self, batch: Batch) -> list[Partition]:
        if self.partitioner is None or self.training:
            return []
        num_nodes = batch.x.size(2)
        # A transductive model may sum over nodes, and such sums would have another scale on the whole graph.
        if num_nodes <= MAX_UNPARTITIONED_NODES if self.model.inductive else batch.n_id is not None:
            return []
        graph = self.get_partitioned_graph(batch.graphs[0] if batch.graphs else batch.graph, num_nodes)
        self.model.check_graph(graph)
        return self.partitioner.get_partitions(graph)

    def get_partitioned_graph(self, graph: Graph | list[Graph] | None, num_nodes: int) -> Graph:
        if not self.model.uses_graph:
            return get_edgeless_graph(num_nodes)
        return graph[-1] if isinstance(graph, list) else graph or self.model.own_graph()

    def check_node_indices(self, n_id: Tensor, num_nodes: int) -> None:
        expected = (
            f"Expected n_id to hold {num_nodes} integers below {self.metadata.num_nodes}, or −1 for an unseen node"
        )
        is_well_formed = n_id.shape == (num_nodes,) and n_id.dtype in (torch.int32, torch.int64)
        if not (is_well_formed and check_condition((n_id >= -1) & (n_id < self.metadata.num_nodes), expected)):
            raise ValueError(f"{expected}; got {n_id}.")

    def _plan_recompute(self, x: Tensor) -> AbstractContextManager[None]:
        if self.partitioner is None or not self.training or not x.is_cpu or recompute_setting.get() is not None:
            return nullcontext()
        byte_count = len(x) * x.size(2) * self.model.kept_per_node * torch.float32.itemsize
        return recompute_setting.override(byte_count > MAX_PARTITION_ACTIVATION_BYTES)

    def _run_model(self, batch: Batch, target: Tensor | None) -> Tensor:
        model = self.model
        if self.partitioner is not None and len(self.partitioner.assignment) > MAX_UNPARTITIONED_NODES:
            # Partitions differ in size, so the free memory of one is of little use to the next.
            empty_cache()
            trim_heap(0)
        x = scaled = self.input_scaler.transform(batch.x)
        if self.context is not None:
            x = self.context(scaled, batch.calendar, self._get_embedding_indices(batch))
        if batch.graphs is not None and model.uses_graph:
            forecast = run_on_sample_graphs(model, x, batch.graphs, target)
        else:
            n_id = None if model.inductive else batch.n_id
            forecast = model(x, batch.graph, calendar=batch.calendar, y=target, n_id=n_id)
        # A subclass that overrides `forward` has not been checked, and the shortcut would broadcast its output.
        model.check_forecast_shape(forecast, x)
        return forecast if self.shortcut is None else self.shortcut(scaled, forecast)

    def _get_embedding_indices(self, batch: Batch) -> Tensor | None:
        if not (self.training and self.model.inductive):
            return batch.n_id
        device = batch.x.device
        n_id = torch.arange(batch.x.size(2), device=device) if batch.n_id is None else batch.n_id.to(device)
        # Round-robin instead of random, so that all processes agree.
        is_masked = (n_id + self.step) % EMBEDDING_MASK_PERIOD == 0
        self.step.add_(1)
        return n_id.masked_fill(is_masked, -1)
