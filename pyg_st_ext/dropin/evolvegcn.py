"""PyG-T's form of EvolveGCN, in which each row of a square weight is one sample of torch's GRU."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch_geometric.nn import TopKPooling
from torch_geometric.nn.inits import glorot

from pyg_st_ext._validation import check_widths
from pyg_st_ext.dropin.arguments import (
    get_loop_weight,
    prepare_features,
)
from pyg_st_ext.dropin.propagation import propagate_gcn
from pyg_st_ext.dropin.rnn_weights import RNNWeights
from pyg_st_ext.graph import GraphLike
from pyg_st_ext.graph.bases import build_gcn_basis
from pyg_st_ext.nn.conv.polynomial_conv import PolynomialTerms
from pyg_st_ext.nn.modules import get_parameters
from pyg_st_ext.ops.cell_selection import prefers_composite_ops
from pyg_st_ext.ops.derived_weights import Weights, derive_weights
from pyg_st_ext.ops.modes import is_compiling


@dataclass
class _Evolved:
    """The weight as rows, with the last product that read it and the versions of the parameters that made it."""

    rows: Tensor | None = None
    product: Any = None
    versions: list[int] | None = None
    # What a script has read or set as `weight`. It counts, since the script may have changed it in place.
    shown: Tensor | None = None

    def continued(self, parameters: list[Any]) -> Tensor | None:
        """The rows, cut from their history if a gradient can no longer pass through it."""
        if self.shown is not None:
            self.rows, self.shown = self.shown.flatten(end_dim=-2), None
        if is_compiling():
            return self.rows
        versions, self.versions = self.versions, [parameter._version for parameter in parameters]
        if self.rows is None:
            return None
        try:
            getattr(self.product, "_saved_self", None)  # Raises once a backward pass has freed it.
        except RuntimeError:
            versions = None
        return (self.rows if versions in (self.versions, []) else self.rows.detach()).to(parameters[0])

    def __getstate__(self) -> dict[str, Any]:
        return {name: value.detach() for name, value in vars(self).items() if isinstance(value, Tensor)}


class EvolveGCNO(nn.Module):
    """PyG-T's `EvolveGCNO`: `X` `[..., N, in_channels]` to the same shape.

    As there, the evolving weight is kept in `weight` from call to call, until :meth:`reinitialize_weight`. Once a
    backward pass has freed its history, or the parameters have changed, later gradients stop at it.
    `cached` has no effect.
    """

    def __init__(
        self,
        in_channels: int,
        improved: bool = False,
        cached: bool = False,
        normalize: bool = True,
        add_self_loops: bool = True,
    ) -> None:
        super().__init__()
        check_widths(in_channels=in_channels)
        self.operator = PolynomialTerms(in_channels, build_gcn_basis)
        self.in_channels, self.improved, self.cached = in_channels, improved, cached
        self.normalize, self.add_self_loops = normalize, add_self_loops
        self.initial_weight = nn.Parameter(torch.empty(1, in_channels, in_channels))
        self._evolved = _Evolved()
        self._build()
        self.reset_parameters()

    def _build(self) -> None:
        self.recurrent_layer = RNNWeights(nn.GRU(self.in_channels, self.in_channels))

    def reset_parameters(self) -> None:
        glorot(self.initial_weight)

    @property
    def weight(self) -> Tensor | None:
        evolved = self._evolved
        if evolved.shown is None and evolved.rows is not None:
            with torch.enable_grad():
                evolved.shown = evolved.rows.view(-1, self.in_channels, self.in_channels).clone()
        return evolved.shown

    @weight.setter
    def weight(self, weight: Tensor | None) -> None:
        self._evolved = _Evolved(shown=weight, versions=[])

    def reinitialize_weight(self) -> None:
        self.weight = None

    def forward(self, X: Tensor, edge_index: GraphLike, edge_weight: Tensor | None = None) -> Tensor:
        gru = self.recurrent_layer
        parameters = gru.all_weights[0]
        X = prepare_features(X, self.in_channels, parameters[0])
        loop_weight = get_loop_weight(edge_index, edge_weight, self.improved, self.add_self_loops)
        is_composite = prefers_composite_ops(X)
        messages = propagate_gcn(self.operator, is_composite, X, edge_index, edge_weight, loop_weight, self.normalize)
        evolved = self._evolved
        previous = evolved.continued(list(gru.parameters() if gru._modules else gru._parameters.values()))
        evolved.rows = weight = torch.gru_cell(
            *self._gru_inputs(X, self.initial_weight[0] if previous is None else previous), *parameters
        )
        if weight.size(0) == self.in_channels:
            product = messages.flatten(end_dim=-2) @ weight
        else:
            product = messages.flatten(end_dim=-3).bmm(weight.unflatten(0, (-1, self.in_channels)))
        evolved.product = None if is_compiling() else product.grad_fn
        return product if X.dim() == 2 else product.view(X.shape)

    def _gru_inputs(self, X: Tensor, previous: Tensor) -> tuple[Tensor, Tensor]:
        return previous, previous


class EvolveGCNH(EvolveGCNO):
    """PyG-T's `EvolveGCNH`, which is :class:`EvolveGCNO` with the `in_channels` top nodes as the GRU's input.

    It takes any number of nodes. With leading axes, each sample has its own weight.
    """

    def __init__(
        self,
        num_of_nodes: int,
        in_channels: int,
        improved: bool = False,
        cached: bool = False,
        normalize: bool = True,
        add_self_loops: bool = True,
    ) -> None:
        super().__init__(in_channels, improved, cached, normalize, add_self_loops)
        self.num_of_nodes = num_of_nodes

    def _build(self) -> None:
        self.pooling_layer = TopKPooling(self.in_channels, self.in_channels)
        super()._build()

    def _gru_inputs(self, X: Tensor, previous: Tensor) -> tuple[Tensor, Tensor]:
        count = self.in_channels
        weights = get_parameters(self.pooling_layer.select, "weight")
        (direction,) = derive_weights(_normalize_direction, [weights], saved=weights)
        index = _first_largest((X.detach() @ direction.detach()).tanh_(), count)
        top = X.gather(-2, index.expand(*index.shape[:-1], count))
        given = (top * (top @ direction).tanh()).flatten(end_dim=-2)
        if previous.size(0) not in (count, given.size(0)):
            raise ValueError(
                f"The weight has evolved for {len(previous) // count} samples, and got {len(given) // count}. "
                "Call reinitialize_weight() first."
            )
        return given, previous if previous.shape == given.shape else previous.repeat(len(given) // count, 1)


def _normalize_direction(weights: Sequence[Tensor]) -> Weights:
    return ((weights[0] / torch.linalg.vector_norm(weights[0])).T,)


def _first_largest(scores: Tensor, count: int) -> Tensor:
    """The nodes with the largest of `[..., N, 1]` scores, the last repeated if too few."""
    # tanh makes ties of large scores, and only PyG's own call of this sort breaks them as PyG-T does.
    top = scores.argsort(dim=-2, descending=True)[..., :count, :]
    if top.size(-2) == count:
        return top
    return top[..., torch.arange(count, device=top.device).clamp(max=top.size(-2) - 1), :]
