"""Gates for cells in which only the input, only the state, or neither crosses edges."""

import torch
from torch import Tensor, nn
from torch.nn.functional import pad
from torch_geometric.typing import OptTensor

from pyg_st_ext.graph import Graph, GraphLike
from pyg_st_ext.graph.normalization import LambdaMax, Normalization
from pyg_st_ext.nn.conv.cheb_conv import ChebConv
from pyg_st_ext.nn.conv.polynomial_conv import Polynomial
from pyg_st_ext.ops.basis import IDENTITY
from pyg_st_ext.ops.linear import linear


class LocalGates(nn.Module):
    """`[X, H] Θ + b`, as in a cell without a graph.

    Args:
        in_channels: The widths of `X` and `H` together.
        out_channels: The width of all gates together.
    """

    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(in_channels, out_channels))
        self.bias = nn.Parameter(torch.empty(out_channels))

    def reset_parameters(self) -> None:
        nn.init.xavier_uniform_(self.weight)
        nn.init.zeros_(self.bias)

    def get_polynomial(self, graph: Graph | None = None) -> Polynomial:
        return Polynomial(IDENTITY, self.weight[None], self.bias)

    def forward(self, x: Tensor, edge_index: GraphLike | None = None, edge_weight: OptTensor = None) -> Tensor:
        return self.get_polynomial()(x)


class FactorisedGates(LocalGates):
    """`[Z W_g + c_g, H] Θ_g + b_g` for each gate `g`, where `Z` is the input after its products with the graph.

    Those products do not depend on the state, so a model computes them for all steps at once. `W_g Θ_g` is
    multiplied out once per pass.

    It takes the arguments of :class:`LocalGates`; `hidden_channels`, the width of `H` and of each gate; and `shared`,
    whether the gates share one `W` and `c`.
    """

    def __init__(self, in_channels: int, out_channels: int, hidden_channels: int, shared: bool = False) -> None:
        super().__init__(2 * hidden_channels, out_channels)
        conv_count = 1 if shared else out_channels // hidden_channels
        self.conv_weight = nn.Parameter(torch.empty(conv_count, in_channels - hidden_channels, hidden_channels))
        self.conv_bias = nn.Parameter(torch.empty(conv_count, 1, hidden_channels))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        for weight in self.conv_weight:
            nn.init.xavier_uniform_(weight)
        nn.init.zeros_(self.conv_bias)
        super().reset_parameters()

    def get_polynomial(self, graph: Graph | None = None) -> Polynomial:
        convs = torch.cat([self.conv_weight, self.conv_bias], dim=1).mT
        return fold_input_conv(convs, self.weight.T.unflatten(0, (len(convs), -1)), self.bias)


def fold_input_conv(convs: Tensor, weights: Tensor, bias: Tensor) -> Polynomial:
    """Return the one linear map of `[Z, H]`, from the gates' parameters in torch's layout, outputs first.

    `convs` is `[G, hidden, width of Z + 1]` with the biases last, and `weights` is `[G, outputs, 2 hidden]`.
    """
    input_weight, state_weight = weights.chunk(2, dim=2)
    weight, conv_bias = input_weight.bmm(convs).split_with_sizes([convs.size(2) - 1, 1], dim=2)
    folded = torch.cat([weight, state_weight], dim=2).flatten(0, 1).T
    return Polynomial(IDENTITY, folded[None], conv_bias.flatten() + bias)


class StateChebGates(nn.Module):
    """`X W + Cheb(H) + b`. With :class:`GraphLSTMCell` and no peepholes it is GC-LSTM's cell.

    It takes the arguments of :class:`LocalGates`, the width of `H`, and the options of :class:`ChebConv`.
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        hidden_channels: int,
        K: int,
        normalization: Normalization = "sym",
        lambda_max: LambdaMax = None,
    ) -> None:
        super().__init__()
        self.conv = ChebConv(hidden_channels, out_channels, K, normalization, lambda_max=lambda_max)
        self.input_weight = nn.Parameter(torch.empty(in_channels - hidden_channels, out_channels))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        self.conv.reset_parameters()
        nn.init.xavier_uniform_(self.input_weight)

    def get_polynomial(self, graph: Graph) -> Polynomial:
        return add_local_input(self.conv.get_polynomial(graph), self.input_weight)

    def forward(self, x: Tensor, edge_index: GraphLike, edge_weight: OptTensor = None) -> Tensor:
        inputs, state = x.split([len(self.input_weight), self.conv.in_channels], dim=-1)
        return linear(inputs, self.input_weight.T, None) + self.conv(state, edge_index, edge_weight)


def add_local_input(polynomial: Polynomial, input_weight: Tensor) -> Polynomial:
    """Extend a polynomial of `H` to `[X, H]`, where `X` has a weight only in the identity term."""
    padded = pad(input_weight[None], (0, 0, 0, 0, 0, polynomial.weight.size(0) - 1))
    return Polynomial(polynomial.basis, torch.cat([padded, polynomial.weight], dim=1), polynomial.bias)
