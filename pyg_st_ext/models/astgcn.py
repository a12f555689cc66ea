"""ASTGCN and MSTGCN. Inside a branch, features are `[B, N, T, C]`."""

from typing import Any

from torch import Tensor

from pyg_st_ext._validation import check_choice, check_counts
from pyg_st_ext.graph import Graph
from pyg_st_ext.graph.chebyshev import Recursion, count_chebyshev_hops
from pyg_st_ext.graph.normalization import LambdaMax
from pyg_st_ext.models.astgcn_branch import Block, BranchModel
from pyg_st_ext.models.periodic import compute_periodic_offsets
from pyg_st_ext.models.support import SupportModel
from pyg_st_ext.nn import AttentionChebConv, ChebConv, SpatialAttention, TemporalAttention
from pyg_st_ext.ops import Pattern


class AttentionBlock(Block):
    """A block whose graph convolution is weighted by spatial attention, itself shaped by temporal attention."""

    def __init__(
        self, conv: AttentionChebConv, channels: int, steps: int, stride: int, nodes: int, pairs: int | None, rank: int
    ) -> None:
        super().__init__(conv, channels, stride)
        self.temporal_attention = TemporalAttention(conv.in_channels, steps, nodes)
        self.spatial_attention = SpatialAttention(conv.in_channels, steps, nodes, pairs, rank)

    def compute_attention(self, x: Tensor, support: Pattern) -> dict[str, Any]:
        return {"attention": self.spatial_attention(x, self.temporal_attention(x), support), "support": support}


class ASTGCN(SupportModel, BranchModel):
    """Guo et al., "Attention Based Spatial-Temporal Graph Convolutional Networks for Traffic Flow Forecasting"
    (AAAI 2019), with the norm, the softmax axes and the linear head of the authors' code.

        block(X) = norm(ReLU(time_conv(ReLU(Σ_k (T_k ⊙ α)ᵀ X Θ_k)) + X R))    Ŷ = Σ_branches F ⊙ head(blocks(X))

    Spatial attention is confined to the pairs that the convolution reads (see :class:`SpatialAttention`), which
    makes it a different model from the dense one, unless `support` holds all pairs and `rank` is `N`.

    Args:
        hidden_channels: Width of the graph and time convolutions.
        num_blocks: Blocks per branch.
        K: Chebyshev terms.
        recursion: See :class:`AttentionChebConv`.
        lambda_max: The Laplacian's largest eigenvalue, if it is known.
        rank: Rank of the attention's mixing across sources.
        support: Further pairs `[2, P]` for the attention.
        daily: How many past days the daily branch reads.
        weekly: How many past weeks the weekly branch reads.
        steps_per_day: By default, from the data's times.
        stride: Of the recent branch. The paper's is `window / horizon`; that is the default where it is 2, and
            otherwise 1, as a longer stride would skip the latest steps.
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        window: int = 12,
        horizon: int = 12,
        graph: Graph | None = None,
        *,
        hidden_channels: int = 64,
        num_blocks: int = 2,
        K: int = 3,
        recursion: Recursion = "matrix",
        lambda_max: LambdaMax = "exact",
        rank: int = 8,
        support: Tensor | None = None,
        daily: int = 0,
        weekly: int = 0,
        steps_per_day: int | None = None,
        stride: int | None = None,
    ) -> None:
        super().__init__(in_channels, out_channels, window, horizon, graph)
        check_counts(K=K, hidden_channels=hidden_channels)
        check_counts(0, rank=rank)
        check_choice("recursion", recursion, ("matrix", "elementwise"))
        self.set_support(support, count_chebyshev_hops(K, recursion))
        pairs = self.pair_pattern(self.own_graph())

        def build_block(width: int, steps: int, stride: int) -> Block:
            conv = AttentionChebConv(width, hidden_channels, K, bias=False, recursion=recursion, lambda_max=lambda_max)
            return AttentionBlock(conv, hidden_channels, steps, stride, pairs.num_targets, pairs.num_entries, rank)

        periodic = compute_periodic_offsets(horizon, daily, weekly, steps_per_day)
        self.build(build_block, hidden_channels, num_blocks, periodic, stride)


class MSTGCN(BranchModel):
    """:class:`ASTGCN` without its attentions, from the same paper and with the same options. The sparse form is exact.

    It runs on any graph, unless `daily` or `weekly` adds the fusion weights, which are per node.
    """

    inductive = True

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        window: int = 12,
        horizon: int = 12,
        graph: Graph | None = None,
        *,
        hidden_channels: int = 64,
        num_blocks: int = 2,
        K: int = 3,
        lambda_max: LambdaMax = "exact",
        daily: int = 0,
        weekly: int = 0,
        steps_per_day: int | None = None,
        stride: int | None = None,
    ) -> None:
        super().__init__(in_channels, out_channels, window, horizon, graph)

        def build_block(width: int, steps: int, stride: int) -> Block:
            conv = ChebConv(width, hidden_channels, K, None, bias=False, lambda_max=lambda_max)
            return Block(conv, hidden_channels, stride)

        periodic = compute_periodic_offsets(horizon, daily, weekly, steps_per_day)
        self.build(build_block, hidden_channels, num_blocks, periodic, stride)
