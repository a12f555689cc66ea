"""PyG-T's STGCN block. Inside, features are `[N, B, T, C]`."""

import torch
from torch import Tensor, nn
from torch_geometric.nn import ChebConv

from pyg_st_ext._validation import check_counts
from pyg_st_ext.dropin.arguments import (
    get_chebyshev_weights,
    prepare_features,
    stack_chebyshev_weights,
    to_pyg_edges,
)
from pyg_st_ext.graph import GraphLike
from pyg_st_ext.graph.bases import build_chebyshev_basis
from pyg_st_ext.graph.normalization import Normalization, check_laplacian_options
from pyg_st_ext.nn import block
from pyg_st_ext.nn.conv.base import SpMMConv, from_node_major, to_node_major
from pyg_st_ext.nn.conv.polynomial_conv import Polynomial, bind_polynomial
from pyg_st_ext.nn.modules import is_customized
from pyg_st_ext.ops.linear import linear


class TemporalConv(nn.Module):
    """PyG-T's `TemporalConv`, `ReLU(P ⊙ σ(Q) + R)`: `[B, T, N, in_channels]` to `[B, T − k + 1, N, out_channels]`."""

    def __init__(self, in_channels: int, out_channels: int, kernel_size: int = 3) -> None:
        super().__init__()
        check_counts(in_channels=in_channels, out_channels=out_channels, kernel_size=kernel_size)
        self.conv_1 = nn.Conv2d(in_channels, out_channels, (1, kernel_size))
        self.conv_2 = nn.Conv2d(in_channels, out_channels, (1, kernel_size))
        self.conv_3 = nn.Conv2d(in_channels, out_channels, (1, kernel_size))

    def forward(self, X: Tensor) -> Tensor:
        return self.convolve(self.check_input(X, 1).permute(2, 0, 1, 3)).permute(1, 2, 0, 3)

    def check_input(self, X: Tensor, layer_count: int) -> Tensor:
        weight = self.conv_1.weight
        X = prepare_features(X, weight.size(1), weight, "batch, steps, nodes")
        min_steps = layer_count * (weight.size(3) - 1) + 1
        if X.size(1) < min_steps:
            raise ValueError(f"Expected {min_steps} steps or more for kernel_size={weight.size(3)}, got {X.size(1)}.")
        return X

    @block(0, expansion=3)
    def convolve(self, x: Tensor) -> Tensor:
        convs = self.conv_1, self.conv_2, self.conv_3
        if any(map(is_customized, convs)):
            value, gate, residual = (conv(x.permute(1, 3, 0, 2)).permute(2, 0, 3, 1) for conv in convs)
        else:
            kernel_size = self.conv_1.weight.size(3)
            steps = x.size(2) - kernel_size + 1
            windows = torch.cat([x[:, :, start : start + steps] for start in range(kernel_size)], dim=3)
            value, gate, residual = (
                linear(windows, conv.weight.permute(0, 3, 2, 1).flatten(1), conv.bias) for conv in convs
            )
        return torch.addcmul(residual, value, gate.sigmoid()).relu_()


class STConv(nn.Module):
    """PyG-T's `STConv`: `[B, T, N, in_channels]` to `[B, T − 2 (k − 1), N, out_channels]`.

    One pass over the edges serves all samples and steps.
    """

    def __init__(
        self,
        num_nodes: int,
        in_channels: int,
        hidden_channels: int,
        out_channels: int,
        kernel_size: int,
        K: int,
        normalization: Normalization = "sym",
        bias: bool = True,
    ) -> None:
        super().__init__()
        check_counts(num_nodes=num_nodes, K=K, hidden_channels=hidden_channels)
        check_laplacian_options(normalization, None)
        self.operator = SpMMConv(hidden_channels, hidden_channels)
        self.num_nodes, self.in_channels, self.hidden_channels = num_nodes, in_channels, hidden_channels
        self.out_channels, self.kernel_size, self.K = out_channels, kernel_size, K
        self.normalization, self.bias = normalization, bias
        self._temporal_conv1 = TemporalConv(in_channels, hidden_channels, kernel_size)
        self._graph_conv = ChebConv(hidden_channels, hidden_channels, K, normalization, bias)
        self._temporal_conv2 = TemporalConv(hidden_channels, out_channels, kernel_size)
        self._batch_norm = nn.BatchNorm2d(num_nodes)

    def forward(self, X: Tensor, edge_index: GraphLike, edge_weight: Tensor | None = None) -> Tensor:
        X = self._temporal_conv1.check_input(X, 2)
        if X.size(2) != self.num_nodes:
            raise ValueError(f"STConv has a norm for each of {self.num_nodes} nodes, and got {X.size(2)}.")
        x = self._temporal_conv1(X)
        conv = self._graph_conv
        if is_customized(conv):
            x = conv(x, *to_pyg_edges(X, edge_index, edge_weight))
        else:
            graph = self.operator.prepare_graph(X, edge_index, edge_weight)
            basis = graph.derive(build_chebyshev_basis, self.K, self.normalization, None)
            polynomial = Polynomial(basis, stack_chebyshev_weights(get_chebyshev_weights([conv]), self.K), conv.bias)
            x = from_node_major(bind_polynomial(self.operator, polynomial)(to_node_major(x)))
        x = to_node_major(self._temporal_conv2(x.relu()))
        return from_node_major(self._batch_norm(x.flatten(1, 2)[None]).view(x.shape))
