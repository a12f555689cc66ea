"""Convolutions of the form `Σ_k p_k(M) X Θ_k + b`, for polynomials `p_k` of a sparse matrix."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch_geometric.typing import OptTensor

from pyg_st_ext._validation import check_features
from pyg_st_ext.graph import Graph, GraphLike
from pyg_st_ext.nn.conv.base import SpMMConv, from_node_major, to_node_major
from pyg_st_ext.ops.basis import IDENTITY, Basis
from pyg_st_ext.ops.polynomial_conv import polynomial_conv


@dataclass
class Polynomial:
    """A convolution on one graph, as a function of node-major features. `weight` is `[terms, in, out]`."""

    basis: Basis
    weight: Tensor
    bias: Tensor | None

    def __call__(self, x: Tensor) -> Tensor:
        return polynomial_conv(self.basis, x, self.weight, self.bias)


def bind_polynomial(conv: SpMMConv, polynomial: Polynomial) -> Callable[[Tensor], Tensor]:
    """Return the polynomial itself, or its evaluation by `conv.propagate` if hooks or an explainer must see that."""
    return polynomial if conv.can_skip_propagate() else partial(_propagate_polynomial, conv, polynomial)


def _propagate_polynomial(conv: SpMMConv, polynomial: Polynomial, x: Tensor) -> Tensor:
    terms = torch.cat(polynomial.basis.expand(x, conv.propagate_sparse), dim=-1)
    return polynomial_conv(IDENTITY, terms, polynomial.weight.flatten(0, 1)[None], polynomial.bias)


class PolynomialConv(SpMMConv):
    """A weight for each term of a basis. A subclass implements :meth:`get_polynomial`."""

    def __init__(self, in_channels: int, out_channels: int, num_terms: int, bias: bool) -> None:
        super().__init__(in_channels, out_channels)
        self.weight = nn.Parameter(torch.empty(num_terms, in_channels, out_channels))
        self.bias = nn.Parameter(torch.empty(out_channels)) if bias else None
        self.reset_parameters()

    def reset_parameters(self) -> None:
        nn.init.xavier_uniform_(self.weight.view(-1, self.out_channels))
        if self.bias is not None:
            nn.init.zeros_(self.bias)

    def get_polynomial(self, graph: Graph) -> Polynomial:
        raise NotImplementedError

    def forward(self, x: Tensor, edge_index: GraphLike, edge_weight: OptTensor = None) -> Tensor:
        check_features(x, self.in_channels)
        polynomial = self.get_polynomial(self.prepare_graph(x, edge_index, edge_weight))
        return from_node_major(bind_polynomial(self, polynomial)(to_node_major(x)))


class PolynomialTerms(SpMMConv):
    """The terms of the basis `build_basis(graph, *options)`, concatenated along the channels. It has no parameters."""

    def __init__(self, channels: int, build_basis: Callable[..., Basis], *options: Any) -> None:
        super().__init__(channels, channels)
        self.build_basis = build_basis
        self.options = options

    def forward(self, x: Tensor, edge_index: GraphLike, edge_weight: OptTensor = None, *options: Any) -> Tensor:
        """`options` replace the layer's for this call."""
        basis = self.prepare_graph(x, edge_index, edge_weight).derive(self.build_basis, *(options or self.options))
        terms = basis.expand(to_node_major(x), self.propagate_sparse)
        return from_node_major(terms[0] if len(terms) == 1 else torch.cat(terms, dim=-1))
