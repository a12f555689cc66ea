"""DyGrAE's encoder."""

import torch
from torch import Tensor, nn

from pyg_st_ext._validation import check_counts, check_tensor
from pyg_st_ext.dropin.arguments import (
    prepare_features,
    to_output,
    to_state,
)
from pyg_st_ext.dropin.rnn_weights import RNNWeights
from pyg_st_ext.graph import GraphLike
from pyg_st_ext.nn import GatedGraphConv
from pyg_st_ext.nn.conv.base import to_node_major
from pyg_st_ext.nn.conv.gated_conv import Aggregation
from pyg_st_ext.nn.conv.polynomial_conv import Polynomial
from pyg_st_ext.nn.recurrent.base import State
from pyg_st_ext.nn.recurrent.lstm import step_lstm
from pyg_st_ext.ops.basis import IDENTITY
from pyg_st_ext.ops.cell_selection import prefers_aten_lstm_cell


class DyGrEncoder(nn.Module):
    """PyG-T's `DyGrEncoder`: `X` `[..., N, F]`, `H` and `C` to `(output, H, C)`, each `[..., N, lstm_out_channels]`.

    With several LSTM layers, `H` and `C` have those as their first axis. As in PyG-T, the results for a 2-D `X` lose
    every axis of length 1.
    """

    def __init__(
        self,
        conv_out_channels: int,
        conv_num_layers: int,
        conv_aggr: Aggregation,
        lstm_out_channels: int,
        lstm_num_layers: int,
    ) -> None:
        super().__init__()
        check_counts(lstm_out_channels=lstm_out_channels, lstm_num_layers=lstm_num_layers)
        self.conv_out_channels, self.conv_num_layers, self.conv_aggr = conv_out_channels, conv_num_layers, conv_aggr
        self.lstm_out_channels, self.lstm_num_layers = lstm_out_channels, lstm_num_layers
        self.conv_layer = GatedGraphConv(conv_out_channels, conv_num_layers, conv_aggr)
        self.recurrent_layer = RNNWeights(nn.LSTM(conv_out_channels, lstm_out_channels, lstm_num_layers))

    def forward(
        self,
        X: Tensor,
        edge_index: GraphLike,
        edge_weight: Tensor | None = None,
        H: Tensor | None = None,
        C: Tensor | None = None,
    ) -> tuple[Tensor, Tensor, Tensor]:
        check_tensor("X", X)
        if (H is None) != (C is None):
            raise ValueError(f"Expected both H and C or neither, got only {'C' if H is None else 'H'}.")
        layers = self.recurrent_layer.all_weights
        X = prepare_features(X, X.size(-1), layers[0][0])
        x = to_node_major(self.conv_layer(X, edge_index, edge_weight))
        shape = (x.size(0), self.lstm_out_channels)
        has_matrix_state = isinstance(H, Tensor) and isinstance(C, Tensor) and H.shape == C.shape == shape
        if has_matrix_state and len(layers) == 1 and X.dim() == 2 and 1 not in shape and prefers_aten_lstm_cell(x):
            # The usual call needs no conversion of layouts.
            H, C = torch.lstm_cell(x, [H.to(x.dtype), C.to(x.dtype)], *layers[0])  # type: ignore[union-attr]
            return H.clone(), H, C
        states = []
        for weights, h, cell_state in zip(layers, self._split_layers(H, X), self._split_layers(C, X), strict=True):
            width = self.lstm_out_channels
            x, cell_state = _step_lstm_layer(weights, width, x, to_state(X, width, h, cell_state))
            states.append((to_output(x), to_output(cell_state)))
        outputs, cell_states = zip(*states, strict=True)
        H, C = (tensors[0] if len(tensors) == 1 else torch.stack(tensors) for tensors in (outputs, cell_states))
        if X.dim() == 2 and 1 in H.shape:
            return outputs[-1].squeeze().clone(), H.squeeze(), C.squeeze()
        # A copy, so that an activation applied to the output in place leaves H alone.
        return outputs[-1].clone(), H, C

    def _split_layers(self, state: Tensor | None, X: Tensor) -> list[Tensor | None]:
        layers, width = self.lstm_num_layers, self.lstm_out_channels
        if state is None:
            return [None] * layers
        check_tensor("the state", state)
        shape = (*[layers][: layers - 1], *X.shape[:-1], width)
        if state.shape != shape:
            if [size for size in state.shape if size != 1] != [size for size in shape if size != 1]:
                raise ValueError(f"Expected a state of shape {list(shape)}, got {list(state.shape)}.")
            state = state.reshape(shape)
        return list(state.unbind()) if layers > 1 else [state]


def _step_lstm_layer(weights: list[Tensor], channels: int, x: Tensor, state: State) -> State:
    if prefers_aten_lstm_cell(x):
        rows = x.flatten(end_dim=-2)
        state_rows = [tensor.flatten(end_dim=-2) for tensor in state] or [rows.new_zeros(len(rows), channels)] * 2
        state = torch.lstm_cell(rows, state_rows, *weights)
        return state if x.dim() == 2 else tuple(tensor.view(*x.shape[:-1], channels) for tensor in state)
    weight_ih, weight_hh, bias_ih, bias_hh = weights
    gates = Polynomial(IDENTITY, torch.cat([weight_ih, weight_hh], dim=1).T[None], bias_ih + bias_hh)
    return step_lstm(gates, None, channels, x, state)
