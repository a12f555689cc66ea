"""The cells with Chebyshev gates. The weights of PyG's layers are concatenated for one pass over the edges.

If one of those layers has a hook, all of them are called instead, as in PyG-T.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch_geometric.nn import ChebConv

from pyg_st_ext._validation import check_counts, check_widths
from pyg_st_ext.dropin.arguments import (
    get_chebyshev_weights,
    normalize_lambda_max,
    prepare_features,
    stack_chebyshev_weights,
    to_output,
    to_pyg_edges,
    to_state,
)
from pyg_st_ext.dropin.customization import is_any_customized
from pyg_st_ext.dropin.gru import split_gru_weights, step_split_gru
from pyg_st_ext.graph import GraphLike
from pyg_st_ext.graph.bases import build_chebyshev_basis
from pyg_st_ext.graph.normalization import LambdaMax, Normalization, check_laplacian_options
from pyg_st_ext.nn.conv.base import SpMMConv, from_node_major, to_node_major
from pyg_st_ext.nn.conv.gates import add_local_input
from pyg_st_ext.nn.conv.polynomial_conv import Polynomial, bind_polynomial
from pyg_st_ext.nn.recurrent.gru import step_gru
from pyg_st_ext.nn.recurrent.lstm import step_lstm
from pyg_st_ext.ops.basis import IDENTITY, Basis
from pyg_st_ext.ops.derived_weights import Weights, derive_weights

type Tensors = Sequence[Tensor]


class _ChebCell(nn.Module):
    def __init__(
        self, in_channels: int, out_channels: int, K: int, normalization: Normalization = "sym", bias: bool = True
    ) -> None:
        super().__init__()
        check_counts(K=K)
        check_widths(out_channels=out_channels)
        check_laplacian_options(normalization, None)
        self.operator = SpMMConv(in_channels, out_channels)
        self.in_channels, self.out_channels, self.K = in_channels, out_channels, K
        self.normalization, self.bias = normalization, bias
        self._build()

    def _build(self) -> None:
        raise NotImplementedError

    def _add_conv(self, name: str, in_channels: int) -> None:
        self.add_module(name, ChebConv(in_channels, self.out_channels, self.K, self.normalization, self.bias))

    def _add_parameter(self, name: str, rows: int = 1) -> None:
        self.register_parameter(name, nn.Parameter(torch.zeros(rows, self.out_channels)))

    def _get_by_gate(self, prefix: str, gates: str) -> list[Any]:
        return [getattr(self, f"{prefix}_{gate}") for gate in gates]

    def _get_conv_parameters(self, gates: str, *prefixes: str) -> list[list[Tensor]]:
        """Return the weights of these gates' convolutions for each prefix, and then all their biases."""
        groups = [self._get_by_gate(prefix, gates) for prefix in prefixes]
        biases = [conv.bias for convs in groups for conv in convs] if self.bias else []
        return [*[get_chebyshev_weights(convs) for convs in groups], biases]

    def _call_convs(self, gates: str, edges: tuple[Any, ...], lambda_max: LambdaMax, x: Tensor) -> Tensor:
        """The same gates of node-major `[X, H]`, by calling PyG's layers."""
        X, H = from_node_major(x).split([self.in_channels, self.out_channels], dim=-1)
        outputs = [self._call_gate(gate, X, H, *edges, lambda_max=lambda_max) for gate in gates]
        return to_node_major(torch.cat(outputs, dim=-1))

    def _call_gate(self, gate: str, X: Tensor, H: Tensor, *edges: Any, **options: Any) -> Tensor:
        return getattr(self, f"conv_x_{gate}")(X, *edges, **options) + getattr(self, f"conv_h_{gate}")(
            H, *edges, **options
        )

    def _has_customized_conv(self) -> bool:
        return is_any_customized([child for name, child in self._modules.items() if name != "operator"])

    def _get_basis(self, X: Tensor, edge_index: GraphLike, edge_weight: Tensor | None, lambda_max: LambdaMax) -> Basis:
        graph = self.operator.prepare_graph(X, edge_index, edge_weight)
        lambda_max = normalize_lambda_max(self.normalization, lambda_max)
        return graph.derive(build_chebyshev_basis, self.K, self.normalization, lambda_max)


class GConvGRU(_ChebCell):
    """PyG-T's `GConvGRU`: `X` `[..., N, in_channels]` and `H` to the new `H` `[..., N, out_channels]`."""

    conv_x_z: ChebConv

    def _build(self) -> None:
        for gate in "zrh":
            self._add_conv(f"conv_x_{gate}", self.in_channels)
            self._add_conv(f"conv_h_{gate}", self.out_channels)

    def forward(
        self,
        X: Tensor,
        edge_index: GraphLike,
        edge_weight: Tensor | None = None,
        H: Tensor | None = None,
        lambda_max: LambdaMax = None,
    ) -> Tensor:
        X = prepare_features(X, self.in_channels, next(self.conv_x_z.parameters()))
        x = to_node_major(X)
        state = to_state(X, self.out_channels, H)
        if self._has_customized_conv():
            edges = to_pyg_edges(X, edge_index, edge_weight)
            convs: list[Any] = [partial(self._call_convs, gates, edges, lambda_max) for gates in ("rz", "h")]
        else:
            basis = self._get_basis(X, edge_index, edge_weight, lambda_max)
            is_fused = self.operator.can_skip_propagate()
            parameters = self._get_conv_parameters("rzh", "conv_x", "conv_h")
            weights = derive_weights(_stack_gru, parameters, self.K, bool(state) or not is_fused)
            if is_fused:
                return to_output(step_split_gru(basis, weights, x, state))
            convs = [bind_polynomial(self.operator, Polynomial(basis, *pair)) for pair in (weights[:2], weights[2:])]
        return to_output(step_gru(convs[0], convs[1], self.out_channels, x, state)[0])


class _ChebLSTM(_ChebCell):
    b_i: Tensor

    def _get_polynomial(self, basis: Basis, has_state: bool) -> tuple[Polynomial, Tensor | None]:
        """Return the gates and the peepholes."""
        raise NotImplementedError

    def _get_peepholes(self) -> list[Tensor]:
        return []

    def forward(
        self,
        X: Tensor,
        edge_index: GraphLike,
        edge_weight: Tensor | None = None,
        H: Tensor | None = None,
        C: Tensor | None = None,
        lambda_max: LambdaMax = None,
    ) -> tuple[Tensor, Tensor]:
        X = prepare_features(X, self.in_channels, self.b_i)
        state = to_state(X, self.out_channels, H, C)
        if self._has_customized_conv():
            convs = partial(self._call_convs, "ifco", to_pyg_edges(X, edge_index, edge_weight), lambda_max)
            gates: Any = lambda x: convs(x) + torch.cat(self._get_by_gate("b", "ifco")).flatten()  # noqa: E731
            peepholes = torch.cat(rows) if (rows := self._get_peepholes()) else None
        else:
            basis = self._get_basis(X, edge_index, edge_weight, lambda_max)
            polynomial, peepholes = self._get_polynomial(basis, bool(state))
            gates = bind_polynomial(self.operator, polynomial)
        h, cell_state = step_lstm(gates, peepholes, self.out_channels, to_node_major(X), state)
        return to_output(h), to_output(cell_state)


class GConvLSTM(_ChebLSTM):
    """PyG-T's `GConvLSTM`: `X` `[..., N, in_channels]`, `H` and `C` to the new `(H, C)` `[..., N, out_channels]`."""

    def _build(self) -> None:
        for gate in "ifco":
            self._add_conv(f"conv_x_{gate}", self.in_channels)
            self._add_conv(f"conv_h_{gate}", self.out_channels)
            if gate != "c":
                self._add_parameter(f"w_c_{gate}")
            self._add_parameter(f"b_{gate}")
        for peephole in self._get_by_gate("w_c", "ifo"):
            nn.init.xavier_uniform_(peephole)

    def _get_polynomial(self, basis: Basis, has_state: bool) -> tuple[Polynomial, Tensor | None]:
        parameters = self._get_conv_parameters("ifco", "conv_x", "conv_h")
        parameters += [self._get_by_gate("b", "ifco"), self._get_peepholes()]
        weight, bias, peepholes = derive_weights(_stack_lstm, parameters, self.K)
        return Polynomial(basis, weight, bias), peepholes

    def _get_peepholes(self) -> list[Tensor]:
        return self._get_by_gate("w_c", "ifo")


class GCLSTM(_ChebLSTM):
    """PyG-T's `GCLSTM`, called like :class:`GConvLSTM`. Only the state crosses edges."""

    def _build(self) -> None:
        for gate in "ifco":
            self._add_conv(f"conv_{gate}", self.out_channels)
            self._add_parameter(f"W_{gate}", self.in_channels)
            self._add_parameter(f"b_{gate}")
        for weight in self._get_by_gate("W", "ifco"):
            nn.init.xavier_uniform_(weight)

    def _get_polynomial(self, basis: Basis, has_state: bool) -> tuple[Polynomial, Tensor | None]:
        parameters = [self._get_by_gate("W", "ifco"), *self._get_conv_parameters("ifco", "conv")]
        parameters.append(self._get_by_gate("b", "ifco"))
        weight, bias = derive_weights(_stack_state_lstm, parameters, self.K, has_state)
        return Polynomial(basis if has_state else IDENTITY, weight, bias), None

    def _call_gate(self, gate: str, X: Tensor, H: Tensor, *edges: Any, **options: Any) -> Tensor:
        return X @ getattr(self, f"W_{gate}") + getattr(self, f"conv_{gate}")(H, *edges, **options)


def _stack_convs(input_weights: Tensors, state_weights: Tensors, K: int) -> Tensor:
    """Return `[K, in + out, gates · out]`."""
    return torch.cat([stack_chebyshev_weights(input_weights, K), stack_chebyshev_weights(state_weights, K)], dim=1)


def _sum_biases(biases: Tensors, weight: Tensor) -> Tensor:
    """Return `[gates · out]`, from one or more biases for each gate."""
    return torch.cat([bias.flatten() for bias in biases]).view(-1, weight.size(2)).sum(0)


def _stack_gru(input_weights: Tensors, state_weights: Tensors, biases: Tensors, K: int, has_state: bool) -> Weights:
    weight = _stack_convs(input_weights, state_weights, K)
    return split_gru_weights(weight, _sum_biases(biases, weight) if biases else None, has_state)


def _stack_lstm(
    input_weights: Tensors, state_weights: Tensors, conv_biases: Tensors, biases: Tensors, peepholes: Tensors, K: int
) -> Weights:
    weight = _stack_convs(input_weights, state_weights, K)
    return weight, _sum_biases([*conv_biases, *biases], weight), torch.cat(list(peepholes))


def _stack_state_lstm(
    input_weights: Tensors, state_weights: Tensors, conv_biases: Tensors, biases: Tensors, K: int, has_state: bool
) -> Weights:
    weight = stack_chebyshev_weights(state_weights, K)
    # A zero state sends no messages. Its weights still get a zero gradient, which weight decay and DDP notice.
    polynomial = Polynomial(IDENTITY, weight if has_state else weight[:1], None)
    weight = add_local_input(polynomial, torch.cat(list(input_weights), dim=1)).weight
    return weight, _sum_biases([*conv_biases, *biases], weight)
