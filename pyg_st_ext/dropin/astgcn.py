"""ASTGCN and MSTGCN, with the paper's convolution."""

from collections.abc import Callable

from torch import Tensor

from pyg_st_ext._validation import check_counts, check_widths
from pyg_st_ext.dropin.arguments import (
    move_time_axis,
)
from pyg_st_ext.dropin.cheb_attention import attention_conv
from pyg_st_ext.dropin.foreign_weights import Corrected
from pyg_st_ext.graph import Graph, k_hop_pattern
from pyg_st_ext.graph.normalization import Normalization
from pyg_st_ext.graph.steps import Graphs, Weights, as_graphs
from pyg_st_ext.models.astgcn import AttentionBlock
from pyg_st_ext.models.astgcn_branch import Block, Branch
from pyg_st_ext.nn import ChebConv
from pyg_st_ext.nn.memory import apply_in_chunks
from pyg_st_ext.ops import Pattern

RANK = 8


class _RecentBranch(Corrected):
    pygt_prefix = "_blocklist.", "_final_conv."
    num_of_vertices: int | None = None

    def _build(
        self,
        build_block: Callable[[int, int, int], Block],
        nb_block: int,
        in_channels: int,
        nb_time_filter: int,
        time_strides: int,
        num_for_predict: int,
        len_input: int,
    ) -> None:
        check_widths(nb_time_filter=nb_time_filter)
        check_counts(nb_block=nb_block, time_strides=time_strides)
        check_counts(num_for_predict=num_for_predict, len_input=len_input)
        if len_input % time_strides:
            raise ValueError(f"Expected time_strides that divide len_input={len_input}, got {time_strides}.")
        self.in_channels = in_channels
        self.len_input = len_input
        widths = [in_channels] + [nb_time_filter] * (nb_block - 1)
        self.branch = Branch(build_block, widths, len_input, time_strides, num_for_predict)

    def _get_support(self, graphs: list[Graph]) -> Pattern:
        return graphs[0].pattern

    def forward(self, X: Tensor, edge_index: Graphs, edge_weight: Weights = None) -> Tensor:
        x = move_time_axis(X, self.in_channels, self.branch.head.weight, "batch, nodes").transpose(1, 2)
        expected = [len(X), self.num_of_vertices or X.size(1), self.in_channels, self.len_input]
        if list(X.shape) != expected:
            raise ValueError(f"Expected X of shape {expected}, got {list(X.shape)}.")
        graphs = [graph.to(x.device, x.dtype) for graph in as_graphs(edge_index, edge_weight, x.size(1), x.size(2))]
        return apply_in_chunks(lambda samples: self.branch(samples, graphs, self._get_support), [x], [0])


class ASTGCN(_RecentBranch):
    """The recent branch of :class:`pyg_st_ext.models.ASTGCN`: `X` `[B, N, F, len_input]` to `[B, N, num_for_predict]`.

    Spatial attention is confined to the pairs within `K − 1` hops, and has no bias per pair, so any graph on the
    same nodes serves. `edge_index` and `edge_weight` may be lists, with an entry per step.
    """

    fault = "scales each node by its attention to itself, and has a dense attention over all pairs of nodes"

    def __init__(
        self,
        nb_block: int,
        in_channels: int,
        K: int,
        nb_chev_filter: int,
        nb_time_filter: int,
        time_strides: int,
        num_for_predict: int,
        len_input: int,
        num_of_vertices: int,
        normalization: Normalization = None,
        bias: bool = True,
    ) -> None:
        super().__init__()
        check_counts(num_of_vertices=num_of_vertices)
        self.K, self.num_of_vertices = K, num_of_vertices

        check_widths(nb_chev_filter=nb_chev_filter)

        def build_block(width: int, steps: int, stride: int) -> Block:
            conv = attention_conv(width, nb_chev_filter, K, normalization, bias)
            return AttentionBlock(conv, nb_time_filter, steps, stride, num_of_vertices, None, RANK)

        self._build(build_block, nb_block, in_channels, nb_time_filter, time_strides, num_for_predict, len_input)

    def _get_support(self, graphs: list[Graph]) -> Pattern:
        first, *others = (graph.derive_from_structure(k_hop_pattern, self.K - 1) for graph in graphs)
        return graphs[0].derive_from_structure(_unite_patterns, first, *others) if others else first


class MSTGCN(_RecentBranch):
    """:class:`ASTGCN` without its attentions. It runs on any number of nodes."""

    fault = "mixes up the samples, nodes and channels of a batch before its graph convolution"

    def __init__(
        self,
        nb_block: int,
        in_channels: int,
        K: int,
        nb_chev_filter: int,
        nb_time_filter: int,
        time_strides: int,
        num_for_predict: int,
        len_input: int,
    ) -> None:
        super().__init__()

        check_widths(nb_chev_filter=nb_chev_filter)

        def build_block(width: int, steps: int, stride: int) -> Block:
            return Block(ChebConv(width, nb_chev_filter, K, None, lambda_max="exact"), nb_time_filter, stride)

        self._build(build_block, nb_block, in_channels, nb_time_filter, time_strides, num_for_predict, len_input)


def _unite_patterns(_: Pattern, first: Pattern, *others: Pattern) -> Pattern:
    return first.united(*(pattern.edge_index.as_tensor() for pattern in others))
