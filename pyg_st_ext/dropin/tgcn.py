"""T-GCN and A3T-GCN. One product `Â X` serves all gates and steps.

If one of PyG's layers that hold the weights has a hook, all of them are called instead, as in PyG-T.
"""

from collections.abc import Sequence
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from torch_geometric.nn import GCNConv

from pyg_st_ext._validation import check_counts, check_widths
from pyg_st_ext.dropin.arguments import (
    expand_state,
    get_loop_weight,
    get_members,
    move_time_axis,
    prepare_features,
    to_output,
    to_pyg_edges,
    to_state,
)
from pyg_st_ext.dropin.customization import is_any_customized
from pyg_st_ext.dropin.gru import split_gru_weights, step_linear_gru, step_split_gru
from pyg_st_ext.dropin.propagation import propagate_gcn
from pyg_st_ext.graph import GraphLike
from pyg_st_ext.graph.bases import build_gcn_basis
from pyg_st_ext.nn.conv.base import to_node_major
from pyg_st_ext.nn.conv.gates import fold_input_conv
from pyg_st_ext.nn.conv.polynomial_conv import PolynomialTerms
from pyg_st_ext.nn.memory import apply_in_chunks
from pyg_st_ext.ops.basis import IDENTITY
from pyg_st_ext.ops.cell_selection import prefers_composite_ops
from pyg_st_ext.ops.derived_weights import Weights, derive_weights
from pyg_st_ext.ops.graph_gru import gru_update


class TGCN(nn.Module):
    """PyG-T's `TGCN`: `X` `[..., N, in_channels]` and `H` to the new `H` `[..., N, out_channels]`.

    `cached` has no effect: a graph is always normalized once, and a changed one is never missed.
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        improved: bool = False,
        cached: bool = False,
        add_self_loops: bool = True,
    ) -> None:
        super().__init__()
        check_widths(out_channels=out_channels)
        self.operator = PolynomialTerms(in_channels, build_gcn_basis)
        self.in_channels, self.out_channels = in_channels, out_channels
        self.improved, self.cached, self.add_self_loops = improved, cached, add_self_loops

        def build_gate() -> tuple[GCNConv, nn.Linear]:
            conv = GCNConv(in_channels, out_channels, improved, add_self_loops=add_self_loops)
            return conv, nn.Linear(2 * out_channels, out_channels)

        self.conv_z, self.linear_z = build_gate()
        self.conv_r, self.linear_r = build_gate()
        self.conv_h, self.linear_h = build_gate()

    def forward(
        self, X: Tensor, edge_index: GraphLike, edge_weight: Tensor | None = None, H: Tensor | None = None
    ) -> Tensor:
        X = prepare_features(X, self.in_channels, self.linear_z.bias)
        if self.has_customized_layer():
            return self._call_layers(X, to_pyg_edges(X, edge_index, edge_weight), H)
        is_composite = prefers_composite_ops(X)
        messages = self.propagate_input(X, edge_index, edge_weight, is_composite)
        if is_composite:
            return self.step_composite(messages, None if H is None else expand_state(H, X, self.out_channels))
        state = to_state(X, self.out_channels, H)
        return to_output(step_split_gru(IDENTITY, self.fold_gates(bool(state)), to_node_major(messages), state))

    def step_composite(self, messages: Tensor, H: Tensor | None) -> Tensor:
        """Return the next state from `Â X`, without operator dispatch. Both have the same leading axes."""
        weights = self.fold_gates(H is not None, is_composite=True)
        if messages.dim() == 2:
            return step_linear_gru(weights, messages, H)
        rows = step_linear_gru(weights, messages.flatten(end_dim=-2), None if H is None else H.flatten(end_dim=-2))
        return rows.view(*messages.shape[:-1], -1)

    def has_customized_layer(self) -> bool:
        return is_any_customized([child for name, child in self._modules.items() if name != "operator"])

    def _call_layers(self, X: Tensor, edges: tuple[Tensor, Tensor | None], H: Tensor | None) -> Tensor:
        H = X.new_zeros(*X.shape[:-1], self.out_channels) if H is None else expand_state(H, X, self.out_channels)
        update_gate = self.linear_z(torch.cat([self.conv_z(X, *edges), H], dim=-1)).sigmoid()
        reset_gate = self.linear_r(torch.cat([self.conv_r(X, *edges), H], dim=-1)).sigmoid()
        return gru_update(self.linear_h(torch.cat([self.conv_h(X, *edges), reset_gate * H], dim=-1)), H, update_gate)

    def propagate_input(
        self, X: Tensor, edge_index: GraphLike, edge_weight: Tensor | None, is_composite: bool
    ) -> Tensor:
        loop_weight = get_loop_weight(edge_index, edge_weight, self.improved, self.add_self_loops)
        return propagate_gcn(self.operator, is_composite, X, edge_index, edge_weight, loop_weight)

    def fold_gates(self, has_state: bool, is_composite: bool = False) -> Weights:
        """Return the gates and the candidate as linear maps of `[Â X, H]`, which are 2-D if `is_composite`."""
        layers: Any = self._modules
        convs = layers["conv_r"], layers["conv_z"], layers["conv_h"]
        linears = layers["linear_r"], layers["linear_z"], layers["linear_h"]
        conv_weights = get_members([conv._modules["lin"] for conv in convs], "weight")
        conv_parameters = list(chain.from_iterable(zip(conv_weights, get_members(convs, "bias"), strict=True)))
        weights = get_members(linears, "weight")
        parameters = conv_parameters, weights, get_members(linears, "bias")
        # PyG-T's backward pass reads only `weights`.
        return derive_weights(_fold_gates, parameters, has_state, is_composite, saved=weights, copied=conv_parameters)


def _fold_gates(
    conv_parameters: Sequence[Tensor],
    weights: Sequence[Tensor],
    biases: Sequence[Tensor],
    has_state: bool,
    is_composite: bool,
) -> Weights:
    convs = torch.column_stack(list(conv_parameters)).unflatten(1, (3, -1)).transpose(0, 1)
    folded = fold_input_conv(convs, torch.stack(list(weights)), torch.cat(list(biases)))
    return split_gru_weights(folded.weight.squeeze(0) if is_composite else folded.weight, folded.bias, has_state)


class TGCN2(TGCN):
    """PyG-T's `TGCN2`, which is :class:`TGCN` with an unused `batch_size`."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        batch_size: int,
        improved: bool = False,
        cached: bool = False,
        add_self_loops: bool = True,
    ) -> None:
        super().__init__(in_channels, out_channels, improved, cached, add_self_loops)
        self.batch_size = batch_size


class A3TGCN(nn.Module):
    """PyG-T's `A3TGCN`: `X` `[..., N, in_channels, periods]` and `H` to `[..., N, out_channels]`.

    As there, the result is a learned mean of one cell step from `H` for each period: no state is carried between them.
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        periods: int,
        improved: bool = False,
        cached: bool = False,
        add_self_loops: bool = True,
    ) -> None:
        super().__init__()
        check_counts(periods=periods)
        self.in_channels, self.out_channels, self.periods = in_channels, out_channels, periods
        self.improved, self.cached, self.add_self_loops = improved, cached, add_self_loops
        self._base_tgcn = TGCN(in_channels, out_channels, improved, cached, add_self_loops)
        self._attention = nn.Parameter(nn.init.uniform_(torch.empty(periods)))

    def forward(
        self, X: Tensor, edge_index: GraphLike, edge_weight: Tensor | None = None, H: Tensor | None = None
    ) -> Tensor:
        X, cell, periods = move_time_axis(X, self.in_channels, self._attention), self._base_tgcn, self.periods
        if X.size(-2) < periods:
            raise ValueError(f"Expected X with {periods} periods along its last axis, got {X.size(-2)}.")
        attention = self._attention.softmax(dim=0)
        steps = X[..., :periods, :].movedim(-2, 0)
        if is_any_customized([cell]):
            return sum(
                weight * cell(step, edge_index, edge_weight, H) for weight, step in zip(attention, steps, strict=True)
            )  # type: ignore[return-value]
        is_composite = prefers_composite_ops(steps)
        messages = cell.propagate_input(steps, edge_index, edge_weight, is_composite)
        if is_composite:
            shape = (*steps.shape[1:-1], self.out_channels)
            H = None if H is None else expand_state(H, steps[0], self.out_channels).expand(periods, *shape)
            return (attention @ cell.step_composite(messages, H).flatten(1)).view(shape)
        weights = cell.fold_gates(H is not None)

        def average_steps(messages: Tensor, *state: Tensor) -> Tensor:
            state = tuple(h.unsqueeze(1).expand(-1, periods, *h.shape[1:]).contiguous() for h in state)
            states = step_split_gru(IDENTITY, weights, messages, state)
            return (attention.expand(len(states), 1, -1) @ states.flatten(2)).view(len(states), *states.shape[2:])

        messages = to_node_major(messages)
        return to_output(
            apply_in_chunks(average_steps, [messages, *to_state(steps[0], self.out_channels, H)], [0], expansion=2)
        )


class A3TGCN2(A3TGCN):
    """PyG-T's `A3TGCN2`, which is :class:`A3TGCN` with an unused `batch_size`."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        periods: int,
        batch_size: int,
        improved: bool = False,
        cached: bool = False,
        add_self_loops: bool = True,
    ) -> None:
        super().__init__(in_channels, out_channels, periods, improved, cached, add_self_loops)
        self.batch_size = batch_size
