"""Models that confine a dense N × N part of their paper to a set of pairs."""

from typing import Self

from torch import Tensor
from torch_geometric.utils import subgraph

from pyg_st_ext._validation import check_tensor
from pyg_st_ext.graph import Graph, k_hop_pattern
from pyg_st_ext.models.base import ForecastModel
from pyg_st_ext.ops import Pattern


class SupportModel(ForecastModel):
    """Its support is the pairs within some hops, and any further ones that the user gives."""

    def set_support(self, extra_pairs: Tensor | None, hops: int, symmetric: bool = False) -> None:
        if extra_pairs is not None:
            check_tensor("support", extra_pairs)
        self.hops, self.symmetric = hops, symmetric
        self.extra_pairs = None if extra_pairs is None else Graph(extra_pairs, num_nodes=self.own_graph().num_nodes)

    def pair_pattern(self, graph: Graph) -> Pattern:
        reachable = graph.derive_from_structure(k_hop_pattern, self.hops)
        if self.extra_pairs is None and not self.symmetric:
            return reachable
        return graph.derive_from_structure(_extend_pairs, reachable, self.symmetric, self.extra_pairs)

    def restricted(self, graph: Graph, n_id: Tensor) -> Self:
        replica = super().restricted(graph, n_id)
        pairs = self.extra_pairs
        if pairs is not None:
            edge_index = pairs.edge_index.to(n_id.device)
            internal_pairs, _ = subgraph(n_id, edge_index, relabel_nodes=True, num_nodes=pairs.num_nodes)
            replica.extra_pairs = Graph(internal_pairs, num_nodes=graph.num_nodes)
        return replica


def _extend_pairs(_: Pattern, reachable: Pattern, symmetric: bool, extra_pairs: Graph | None) -> Pattern:
    reverse = [reachable.edge_index.as_tensor().flip(0)] if symmetric else []
    return reachable.united(*reverse, *([] if extra_pairs is None else [extra_pairs.edge_index]))
