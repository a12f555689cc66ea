"""DCRNN's cell, with the paper's diffusion."""

from collections.abc import Mapping
from functools import partial

import torch
from torch import Tensor

from pyg_st_ext._validation import check_widths
from pyg_st_ext.dropin.arguments import (
    expand_state,
    prepare_features,
)
from pyg_st_ext.dropin.foreign_weights import Corrected
from pyg_st_ext.graph import GraphLike
from pyg_st_ext.graph.steps import Graphs, Weights
from pyg_st_ext.nn import DiffusionConv, GraphGRUCell
from pyg_st_ext.nn.conv.base import from_node_major
from pyg_st_ext.nn.recurrent.base import iterate_states, prepare_graphs


class _DiffusionCell(Corrected):
    pygt_prefix = "conv_x_"
    fault = "leaves the edge weights out of its messages and divides by the wrong degrees, unless K is 1"

    def __init__(self, in_channels: int, out_channels: int, K: int, bias: bool = True) -> None:
        super().__init__()
        self.in_channels, self.out_channels, self.K, self.bias = in_channels, out_channels, K, bias
        check_widths(out_channels=out_channels)
        self.cell = GraphGRUCell(in_channels, out_channels, partial(DiffusionConv, K=K, bias=bias))

    def converted(self, theirs: Mapping[str, Tensor]) -> dict[str, Tensor] | None:
        if self.K > 1 or any(value.size(1) > 1 for name, value in theirs.items() if name.endswith("weight")):
            return None
        # Order 0 has a weight for each direction, and they act through their sum.
        summed = {name: value.sum(0) if name.endswith("weight") else value for name, value in theirs.items()}
        return {
            f"cell.{conv}.{kind}": torch.cat([summed[f"conv_x_{gate}.{kind}"] for gate in gates], dim=-1)
            for conv, gates in (("gates", "rz"), ("candidate", "h"))
            for kind in ("weight", "bias")
            if all(f"conv_x_{gate}.{kind}" in summed for gate in gates)
        }


class DCRNN(_DiffusionCell):
    """A GRU step with :class:`DiffusionConv` gates: `X` `[..., N, in_channels]` and `H` to the new `H`."""

    def forward(
        self, X: Tensor, edge_index: GraphLike, edge_weight: Tensor | None = None, H: Tensor | None = None
    ) -> Tensor:
        X = prepare_features(X, self.in_channels, self.cell.gates.weight)
        h = None if H is None else expand_state(H, X, self.out_channels)
        return self.cell(X, edge_index, edge_weight, h).contiguous()


class BatchedDCRNN(_DiffusionCell):
    """:class:`DCRNN` over a sequence: `X` `[B, T, N, in_channels]` to all states `[B, T, N, out_channels]`."""

    def forward(self, X: Tensor, edge_index: Graphs, edge_weight: Weights = None) -> Tensor:
        X = prepare_features(X, self.in_channels, self.cell.gates.weight, "batch, steps, nodes")
        states = iterate_states([self.cell], X, prepare_graphs(X, edge_index, edge_weight))
        return torch.stack([from_node_major(layers[0][0]) for layers in states], dim=1)
