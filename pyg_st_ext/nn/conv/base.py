"""The base of every graph operator, and of the graphs that a model learns."""

from torch import Tensor
from torch_geometric.nn import MessagePassing
from torch_geometric.typing import OptTensor

from pyg_st_ext._validation import check_counts
from pyg_st_ext.graph import Graph, GraphLike, as_graph
from pyg_st_ext.nn.modules import PROPAGATE_HOOKS, has_pyg_hooks
from pyg_st_ext.ops import SparseMatrix, weighted_sum
from pyg_st_ext.ops.modes import is_compiling


class SpMMConv(MessagePassing):
    """A `MessagePassing` layer whose aggregation is an SpMM for every graph format, unless it is being explained."""

    SUPPORTS_FUSED_EDGE_INDEX = True

    def __init__(self, in_channels: int, out_channels: int, aggr: str = "sum") -> None:
        super().__init__(aggr=aggr)
        check_counts(in_channels=in_channels, out_channels=out_channels)
        self.in_channels = in_channels
        self.out_channels = out_channels

    def prepare_graph(self, x: Tensor, edge_index: GraphLike, edge_weight: OptTensor = None) -> Graph:
        """Return the graph for features `[..., N, F]`, with an explainer's mask if there is one."""
        if self.flow != "source_to_target":
            raise ValueError(
                f"{type(self).__name__} supports only flow='source_to_target', got {self.flow!r}. "
                "Pass edge_index.flip(0) instead."
            )
        graph = as_graph(edge_index, edge_weight, x.size(-2)).to(x.device, x.dtype)
        if not self.explain:
            return graph
        return graph.with_mask(self._edge_mask.sigmoid() if self._apply_sigmoid else self._edge_mask)

    def can_skip_propagate(self) -> bool:
        """Whether `propagate` would only run an SpMM. PyG's hooks do not run in compiled code either."""
        cls = type(self)
        is_inherited = cls.message_and_aggregate is SpMMConv.message_and_aggregate and cls.update is SpMMConv.update
        return is_inherited and (is_compiling() or not (self.explain or has_pyg_hooks(self, PROPAGATE_HOOKS)))

    def propagate_sparse(self, matrix: SparseMatrix, x: Tensor) -> Tensor:
        """Propagate `[N, ...]` features, or `[S, N, ...]` if the matrix has weights per sample."""
        if self.can_skip_propagate():
            return self.multiply(matrix, x)
        pattern = matrix.pattern
        node_axis = matrix.weight.dim() - 1
        # PyG fuses for a sorted `EdgeIndex`, and gathers and scatters for an ordinary tensor.
        edge_index = pattern.edge_index.as_tensor().long() if self.explain else pattern.edge_index
        size = (pattern.num_sources, pattern.num_targets)
        # propagate_type: (x: Tensor, matrix: SparseMatrix)
        out = self.propagate(edge_index, x=x.flatten(node_axis + 1), matrix=matrix, size=size)
        return out.unflatten(-1, x.shape[node_axis + 1 :])

    def message(self, x_j: Tensor, matrix: SparseMatrix) -> Tensor:
        return matrix.weight.unsqueeze(-1) * x_j

    def message_and_aggregate(self, edge_index: Tensor, x: Tensor, matrix: SparseMatrix) -> Tensor:
        return self.multiply(matrix, x)

    def multiply(self, matrix: SparseMatrix, x: Tensor) -> Tensor:
        return weighted_sum(matrix, x)

    def explain_message(self, inputs: Tensor) -> Tensor:
        # `prepare_graph` has masked the caller's edges, before they were sorted, coalesced or expanded.
        return inputs


class LearnedGraph:
    """A graph that a model computes from its parameters once per pass, and passes in place of `edge_index`."""

    num_nodes: int
    present = None

    def check_nodes(self, x: Tensor) -> None:
        if x.size(-2) != self.num_nodes:
            raise ValueError(f"Expected features for the graph's {self.num_nodes} nodes, got {x.size(-2)}.")


def to_node_major(x: Tensor) -> Tensor:
    """Convert `[..., N, C]` to `[N, ..., C]`, which sparse and dense products both read without a copy."""
    return (x if x.dim() == 2 else x.movedim(-2, 0)).contiguous()


def from_node_major(x: Tensor) -> Tensor:
    return x if x.dim() == 2 else x.movedim(0, -2)
