"""The contract that every model satisfies."""

import inspect
import sys
from functools import cached_property
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor
from torch_geometric.utils import subgraph

from pyg_st_ext._validation import check_counts, check_features
from pyg_st_ext.graph import Graph
from pyg_st_ext.graph.edgeless import get_edgeless_graph
from pyg_st_ext.graph.steps import Graphs, Weights, as_graphs, is_dynamic
from pyg_st_ext.models.history import History
from pyg_st_ext.nn import memory
from pyg_st_ext.nn.calendar import check_calendar
from pyg_st_ext.nn.compilation import bind_compiler, create_compiler
from pyg_st_ext.nn.modules import is_builtin, replicate
from pyg_st_ext.nn.transductive import TransductiveModule, select_nodes
from pyg_st_ext.ops import Pattern
from pyg_st_ext.ops.fill import forward_fill_nan

# The size of the graph on which `kept_per_node` of a built-in model is measured.
PROBE_NODES = 512


class Extras(NamedTuple):
    """Inputs that only some models read. `graphs` holds one per step if the graph is dynamic, and `recompute` says
    whether this pass checkpoints its blocks."""

    calendar: Tensor | None
    y: Tensor | None
    graphs: list[Graph] | None
    recompute: bool


class ForecastModel(TransductiveModule):
    """Maps `[B, T, N, in_channels]` to `[B, horizon, N, out_channels]`.

    The first `out_channels` input channels are the targets' history, and the rest are covariates. Missing
    inputs (NaN) are forward-filled. A subclass sets the declarations below, takes its options as
    keyword-only arguments, and implements :meth:`forecast`.

    Args:
        in_channels: Input width.
        out_channels: Output width.
        window: How many recent steps it reads.
        horizon: How many steps it forecasts.
        graph: The graph that it runs on when a call gives none.
        num_nodes: For a model that needs no graph but has parameters per node.

    Attributes:
        input_offsets: The steps that `x` holds, relative to the first forecast step.
        uses_graph: With the other `uses_` declarations, what it reads. Options may change these for one model.
        uses_history: It derives something from the training series, in :meth:`learn_from`.
        inductive: It has no parameter per node or edge, and so runs on any graph.
        embeds_nodes: It has its own learned embedding of the nodes, so :class:`Forecaster` adds none.
        needs_shortcut: It passes on a node's own inputs poorly, so :class:`Forecaster` adds one.
        fixed_weights: It was prepared on its graph's weights, and takes no others.
        independent_samples: Samples do not affect each other, even in training, so a batch may run in chunks.
        is_capturable: Every training step launches the same kernels on the same memory, as a CUDA graph requires.
        compiles_whole: It has no long loop, so :func:`ops.use_compilation` compiles all of it, and not only its cells.
        options: The arguments that it was built with, if it was built by name.
        learning_rate: The default in :class:`Forecaster`.
    """

    uses_graph = True
    uses_weights = True
    uses_calendar = False
    uses_history = False
    uses_changing_graphs = False
    inductive = False
    embeds_nodes = False
    needs_shortcut = False
    fixed_weights = False
    learning_rate = 1e-3
    independent_samples = False
    compiles_whole = False
    is_capturable = True
    options: dict[str, Any]

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        window: int,
        horizon: int,
        graph: Graph | None = None,
        num_nodes: int | None = None,
    ) -> None:
        super().__init__()
        check_counts(in_channels=in_channels, out_channels=out_channels, window=window, horizon=horizon)
        if graph is not None and not isinstance(graph, Graph):
            raise TypeError(f"Expected graph=Graph(edge_index, edge_weight, num_nodes), got {type(graph).__name__}.")
        self.in_channels = in_channels
        self.out_channels = out_channels
        self.window = window
        self.horizon = horizon
        if num_nodes is not None:
            check_counts(num_nodes=num_nodes)
            if graph is not None and graph.num_nodes != num_nodes:
                raise ValueError(f"Expected num_nodes to be the graph's {graph.num_nodes}, got {num_nodes}.")
        self.graph = graph
        self.num_nodes = num_nodes if graph is None else graph.num_nodes
        self.input_offsets = list(range(-window, 0))

    def forecast(self, x: Tensor, graph: Graph, extras: Extras) -> Tensor:
        """The model's equations, on checked inputs. Of a dynamic graph, `graph` is the last step's."""
        raise NotImplementedError

    def learn_from(self, history: History) -> None:
        """Derive what it needs from the training series. `build_model` and the trainers call this."""

    def pair_pattern(self, graph: Graph) -> Pattern:
        """The pairs that its parameters per pair belong to: of the graph's nodes, or of several copies of them."""
        return graph.pattern

    def set_progress(self, step: int, fraction: float) -> None:
        """Update schedules. `step` counts optimizer steps; `fraction` is the training progress in [0, 1]."""

    def compute_auxiliary_loss(self, forecast: Tensor, target: Tensor) -> Tensor | None:
        """Return a scalar that trainers add to the loss, such as a regularizer. `target` is NaN where it is missing."""
        return None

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
        """Forecast.

        Args:
            x: The steps of `input_offsets`.
            edge_index: The graph; by default the model's own. For a dynamic graph, a list with one per step.
            edge_weight: Its weights, or a list of them.
            calendar: `[B, T, 2]`: the fraction of the day, and the weekday 0-6.
            y: The true future, for teacher forcing. It is read in training mode only.
            n_id: For a subgraph, the number that each node has in the model's own graph.
        """
        self._check_shapes(x, calendar, y)
        if n_id is not None and edge_index is None and self.uses_graph:
            raise ValueError("With n_id, expected the subgraph's own edge_index; got none.")
        if self.uses_calendar:
            if calendar is None:
                raise ValueError(
                    f"{type(self).__name__} was built with steps_per_day, so it needs the time of its inputs: "
                    "give the data times, or pass calendar=."
                )
            check_calendar(calendar)
        x = x.to(next(self.parameters(), x).dtype)
        y = y.to(x.dtype) if self.training and y is not None else None
        graphs = self._prepare_graphs(x, edge_index, edge_weight)
        if n_id is None or self.inductive:
            self.check_graph(graphs[-1])
            model = self
        else:
            model = self._select_subgraph(graphs[-1], n_id.to(x.device))

        def forecast_samples(x: Tensor, calendar: Tensor | None, y: Tensor | None) -> Tensor:
            extras = Extras(calendar, y, graphs if graphs[1:] else None, bool(memory.recompute_setting.get()))
            is_static = model is self and not graphs[1:]
            compiler = create_compiler(x, is_recurrent=False) if self.compiles_whole and is_static else None
            forecast = bind_compiler(compiler, model, model._fill_and_forecast)(x, graphs[-1], extras)
            self.check_forecast_shape(forecast, x)
            return forecast

        with memory.plan_recompute(lambda: self.recomputes(len(x), x.size(2))):
            return memory.apply_in_chunks(forecast_samples, [x, calendar, y], [0] if self.independent_samples else [])

    def _fill_and_forecast(self, x: Tensor, graph: Graph, extras: Extras) -> Tensor:
        return self.forecast(forward_fill_nan(x), graph, extras)

    def recomputes(self, batch_size: int, num_nodes: int) -> bool:
        """Whether the backward pass of such a batch recomputes the activations. See :func:`ops.use_recompute`."""
        row_count = batch_size * len(self.input_offsets) * num_nodes
        return memory.should_recompute(self, row_count, lambda: batch_size * num_nodes * self.kept_per_node)

    @cached_property
    def kept_per_node(self) -> float:
        """The number of elements that training saves for the backward pass, per sample and node.

        It is measured once, on one sample, unless it is assigned. It determines when activations are
        recomputed, and :class:`Forecaster`'s default batch size.
        """
        parameter = next(self.parameters(), None)
        if parameter is None:
            return 0
        graph, n_id = self._get_probe_graph()
        x = parameter.new_zeros(1, len(self.input_offsets), graph.num_nodes, self.in_channels)
        options = {"calendar": torch.zeros(*x.shape[:2], 2, device=x.device), "n_id": n_id}
        return memory.measure_activations(self, lambda model: model.forward(x, graph, **options)) / graph.num_nodes

    def _get_probe_graph(self) -> tuple[Graph, Tensor | None]:
        # A user's module may depend on the graph's size in ways that it does not declare.
        if self.inductive and (is_builtin(self) or self.graph is None):
            nodes = torch.arange(PROBE_NODES)
            return Graph(torch.stack([nodes, nodes.roll(1)])), None
        own = self.own_graph()
        if own.num_nodes <= PROBE_NODES or not is_builtin(self):
            return own, None
        n_id = torch.arange(PROBE_NODES, device=own.edge_index.device)
        edges = subgraph(n_id, own.edge_index, own.edge_weight.detach(), num_nodes=own.num_nodes)
        return Graph(edges[0], edges[1], PROBE_NODES), n_id

    def by_step(self, out: Tensor) -> Tensor:
        """A head's `[B, N, horizon · out_channels]` as a forecast."""
        return out.unflatten(2, (self.horizon, self.out_channels)).transpose(1, 2)

    @classmethod
    def get_option_names(cls) -> list[str]:
        return list(cls.get_option_defaults())

    @classmethod
    def get_option_defaults(cls) -> dict[str, Any]:
        parameters = inspect.signature(cls.__init__).parameters.values()
        return {option.name: option.default for option in parameters if option.kind is option.KEYWORD_ONLY}

    @classmethod
    def most_inputs(cls, options: dict[str, Any]) -> int:
        """How many input channels it can use with these options. :class:`Forecaster` adds none beyond them."""
        return sys.maxsize

    def require_target_history(self) -> None:
        if self.out_channels > self.in_channels:
            raise ValueError(
                f"Expected the history of all {self.out_channels} targets, got {self.in_channels} input channels."
            )

    def require_inductive(self, input_kind: str) -> None:
        if not self.inductive:
            raise ValueError(
                f"{type(self).__name__} has parameters per node or edge, so it cannot take {input_kind}. "
                "Use an inductive model, such as dcrnn."
            )

    def require_dynamic_graphs(self) -> None:
        if self.uses_graph and not self.uses_changing_graphs:
            raise ValueError(
                f"{type(self).__name__} takes one graph for all steps, and got one per step. "
                "Use a model for changing graphs, such as dcrnn or gclstm."
            )

    @property
    def is_trainable(self) -> bool:
        return any(parameter.requires_grad for parameter in self.parameters())

    def own_graph(self) -> Graph:
        """The graph that it was built on; without edges, if it reads none."""
        if not self.uses_graph:
            if self.num_nodes is None:
                raise ValueError(f"{type(self).__name__} has parameters per node: pass num_nodes, or a graph.")
            return get_edgeless_graph(self.num_nodes)
        if self.graph is None:
            raise ValueError(f"{type(self).__name__} needs a graph, and got none. Supply edge_index with the data.")
        return self.graph

    def check_forecast_shape(self, forecast: Tensor, x: Tensor) -> None:
        expected = [x.size(0), self.horizon, x.size(2), self.out_channels]
        if list(forecast.shape) != expected:
            raise ValueError(
                f"Expected {type(self).__name__}.forecast to return the shape [batch, horizon, nodes, "
                f"out_channels] = {expected}, got {list(forecast.shape)}."
            )

    def check_graph(self, graph: Graph) -> None:
        if self.inductive:
            return
        own, name = self.own_graph(), type(self).__name__
        if self.uses_graph:
            own.check_same_edges(graph, name)
        elif graph.num_nodes != own.num_nodes:
            raise ValueError(f"{name} has parameters for {own.num_nodes} nodes, and got {graph.num_nodes}.")
        if self.fixed_weights:
            own.check_same_weights(graph, name)

    def get_extra_state(self) -> Tensor:
        """A checksum of the edges that the weights belong to, or 0."""
        tied = self.uses_graph and not self.inductive
        return torch.tensor(self.own_graph().checksum() if tied else 0)

    def set_extra_state(self, state: Tensor) -> None:
        own = int(self.get_extra_state())
        if own and int(state) and own != int(state):
            raise ValueError(f"These weights belong to another graph. Build {type(self).__name__} on that one.")

    def restricted(self, graph: Graph, n_id: Tensor) -> Self:
        """Return a replica on a subgraph. It shares this model's parameters, which are yet to be selected."""
        replica = replicate(self)
        replica.graph = graph
        replica.num_nodes = graph.num_nodes
        return replica

    def _check_shapes(self, x: Tensor, calendar: Tensor | None, y: Tensor | None) -> None:
        steps = len(self.input_offsets)
        check_features(x, self.in_channels, f"batch, {steps}, nodes")
        expected = {
            "x": (x, [len(x), steps, x.size(2), self.in_channels]),
            "calendar": (calendar, [len(x), steps, 2]),
            "y": (y, [len(x), self.horizon, x.size(2), self.out_channels]),
        }
        for name, (tensor, shape) in expected.items():
            if tensor is not None and list(tensor.shape) != shape:
                raise ValueError(f"Expected {name} of shape {shape}, got {list(tensor.shape)}.")

    def _prepare_graphs(self, x: Tensor, edge_index: Graphs | None, edge_weight: Weights) -> list[Graph]:
        if not self.uses_graph:
            return [get_edgeless_graph(x.size(2)).to(x.device, x.dtype)]
        if is_dynamic(edge_index):
            self.require_dynamic_graphs()
        graphs = as_graphs(self.own_graph() if edge_index is None else edge_index, edge_weight, x.size(1), x.size(2))
        return [graph.to(x.device, x.dtype) for graph in graphs]

    def _select_subgraph(self, graph: Graph, n_id: Tensor) -> Self:
        own = self.own_graph().to(n_id.device, graph.dtype)
        in_range = n_id[(n_id >= 0) & (n_id < own.num_nodes)]
        if n_id.shape != (graph.num_nodes,) or len(in_range.unique()) != len(n_id):
            raise ValueError(
                f"Expected n_id to hold {graph.num_nodes} distinct nodes from 0 to {own.num_nodes - 1}, "
                f"got {len(in_range.unique())} such in shape {list(n_id.shape)}."
            )
        own.pattern.find(*n_id[graph.edge_index])  # Rejects edges that the own graph lacks.
        replica = self.restricted(graph, n_id)
        all_pairs = self.pair_pattern(own)
        pairs = replica.pair_pattern(graph)
        nodes = torch.cat([n_id + first for first in range(0, all_pairs.num_targets, own.num_nodes)])
        select_nodes(replica, n_id, all_pairs.find(nodes[pairs.source], nodes[pairs.target]))
        return replica
