"""What the GRU and the LSTM share: stepping and stacking their cells. Inside, features are node-major."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from pyg_st_ext._validation import check_counts, check_features
from pyg_st_ext.graph import Graph, GraphLike, as_graph
from pyg_st_ext.graph.steps import Graphs, Weights, as_graphs, is_dynamic
from pyg_st_ext.nn import memory
from pyg_st_ext.nn.compilation import bind_compiler, create_compiler
from pyg_st_ext.nn.conv.base import LearnedGraph, from_node_major, to_node_major
from pyg_st_ext.nn.modules import has_hooks

# From input and output widths to a module that is called as `conv(x, edge_index, ...)`.
type ConvFactory = Callable[[int, int], Any]
type AnyGraph = Graph | LearnedGraph
# A cell's output, followed by its other state tensors. The initial state is empty, and means zeros.
type State = tuple[Tensor, ...]
type Step = Callable[[Tensor, State], State]


class GraphCell(nn.Module):
    """A recurrent cell whose gates read its input and its state through a convolution."""

    overrides_forward = False

    def __init_subclass__(cls) -> None:
        """A stack calls `make_step` directly, which would skip a `forward` that a subclass adds to it."""
        if "forward" in vars(cls) or "make_step" in vars(cls):
            cls.overrides_forward = "make_step" not in vars(cls)

    def __init__(self, in_channels: int, hidden_channels: int, conv: ConvFactory, num_gates: int) -> None:
        super().__init__()
        check_counts(in_channels=in_channels, hidden_channels=hidden_channels)
        self.in_channels = in_channels
        self.hidden_channels = hidden_channels
        self.gates = conv(in_channels + hidden_channels, num_gates * hidden_channels)

    def reset_parameters(self) -> None:
        for conv in self.children():
            if hasattr(conv, "reset_parameters"):
                conv.reset_parameters()  # type: ignore[operator]

    def make_step(self, graph: AnyGraph, batch_size: int) -> Step:
        """Return the cell's function on `graph`, for one pass."""
        raise NotImplementedError

    def call_module(self, graph: AnyGraph, x: Tensor, state: State) -> State:
        """Run the same step through `__call__`, on `[..., N, C]`."""
        raise NotImplementedError

    def run_step(
        self, x: Tensor, edge_index: GraphLike | LearnedGraph, edge_weight: Tensor | None, state: State
    ) -> State:
        """Check and run one step on `[..., N, C]`."""
        check_features(x, self.in_channels)
        expected = [*x.shape[:-1], self.hidden_channels]
        for tensor in state:
            if list(tensor.shape) != expected:
                raise ValueError(f"Expected a state of shape {expected}, got {list(tensor.shape)}.")
        graph = prepare_graph(x, edge_index, edge_weight)
        state = tuple(map(to_node_major, state))
        return tuple(map(from_node_major, _mask_step(self, graph, x.shape[:-2].numel())(to_node_major(x), state)))


class GraphRNN(nn.Module):
    """A stack of cells, each reading the new output of the one below, run over a sequence."""

    cell: ClassVar[type[Any]]
    cells: Any

    def __init__(
        self, in_channels: int, hidden_channels: int, conv: ConvFactory, num_layers: int = 1, **cell_options: Any
    ) -> None:
        super().__init__()
        check_counts(num_layers=num_layers)
        self.in_channels = in_channels
        self.hidden_channels = hidden_channels
        widths = [in_channels] + [hidden_channels] * (num_layers - 1)
        self.cells = nn.ModuleList(self.cell(width, hidden_channels, conv, **cell_options) for width in widths)
        self._activations_per_row: float | None = None

    def reset_parameters(self) -> None:
        for cell in self.cells:
            cell.reset_parameters()

    def forward(self, x: Tensor, edge_index: Graphs | LearnedGraph, edge_weight: Weights = None) -> list[Tensor]:
        check_features(x, self.in_channels, "batch, steps, nodes")
        graphs = prepare_graphs(x, edge_index, edge_weight)
        row_count = x.shape[:3].numel()

        def count_activations() -> float:
            if self._activations_per_row is None:
                sample = x[:1].to(next(self.parameters()).dtype)
                count = memory.measure_activations(self, lambda rnn: encode(rnn.cells, sample, graphs))
                self._activations_per_row = count / x.shape[1:3].numel()
            return row_count * self._activations_per_row

        with memory.plan_recompute(lambda: memory.should_recompute(self, row_count, count_activations)):
            return [from_node_major(state[0]) for state in encode(self.cells, x, graphs)]


def prepare_graph(x: Tensor, edge_index: Any, edge_weight: Any) -> AnyGraph:
    if not isinstance(edge_index, LearnedGraph):
        return as_graph(edge_index, edge_weight, x.size(-2)).to(x.device, x.dtype)
    edge_index.check_nodes(x)
    return edge_index


def prepare_graphs(x: Tensor, edge_index: Graphs | LearnedGraph, edge_weight: Weights = None) -> list[AnyGraph]:
    """Return one graph for all steps of `[B, T, N, F]`, or one for each."""
    if not is_dynamic(edge_index):
        return [prepare_graph(x, edge_index, edge_weight)]
    return [graph.to(x.device, x.dtype) for graph in as_graphs(edge_index, edge_weight, x.size(1), x.size(2))]


def make_stack_step(
    cells: Sequence[GraphCell], graph: AnyGraph, batch_size: int, is_dynamic: bool = False
) -> Callable[[Tensor, list[State]], list[State]]:
    """Return the function from an input and every layer's state to their next states, for one pass on `graph`."""
    steps: list[Step] = []
    parameter = next(cells[0].parameters(), None)
    compiler = None if parameter is None or is_dynamic else create_compiler(parameter, is_recurrent=True)
    for cell in cells:
        needs_call = has_hooks(cell) or cell.overrides_forward
        step = partial(_call_cell, cell, graph) if needs_call else _mask_step(cell, graph, batch_size)
        steps.append(bind_compiler(compiler, cell, step))

    def step_stack(x: Tensor, states: list[State]) -> list[State]:
        next_states = []
        for cell, step, state in zip(cells, steps, states, strict=True):
            next_states.append(memory.run_block(step, x, state, owner=cell))
            x = next_states[-1][0]
        return next_states

    return step_stack


def iterate_states(cells: Sequence[GraphCell], x: Tensor, graphs: Sequence[AnyGraph]) -> Iterator[list[State]]:
    """Yield every layer's state after each step of `[B, T, N, F]`."""
    states: list[State] = [()] * len(cells)
    for index, features in enumerate(x.permute(1, 2, 0, 3).contiguous().unbind()):
        if index == 0 or (index < len(graphs) and graphs[index] is not graphs[index - 1]):
            step = make_stack_step(cells, graphs[index], len(x), len(graphs) > 1)
        states = step(features, states)
        yield states


def encode(cells: Sequence[GraphCell], x: Tensor, graphs: Sequence[AnyGraph]) -> list[State]:
    """Return every layer's state after all steps of `[B, T, N, F]`."""
    for states in iterate_states(cells, x, graphs):  # noqa: B007
        pass
    return states


def mask_state(next_state: State, state: State, present: Tensor | None) -> State:
    """Keep the previous state of the nodes that are not present."""
    if present is None:
        return next_state
    mask = present.view(-1, *[1] * (next_state[0].dim() - 1))
    return tuple(torch.where(mask, tensor, state[index] if state else 0) for index, tensor in enumerate(next_state))


def _mask_step(cell: GraphCell, graph: AnyGraph, batch_size: int) -> Step:
    step = cell.make_step(graph, batch_size)
    return step if graph.present is None else lambda x, state: mask_state(step(x, state), state, graph.present)


def _call_cell(cell: GraphCell, graph: AnyGraph, x: Tensor, state: State) -> State:
    return tuple(map(to_node_major, cell.call_module(graph, from_node_major(x), tuple(map(from_node_major, state)))))
