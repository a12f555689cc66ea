"""AGCRN."""

from functools import partial
from typing import Any, Self

import torch
from torch import Tensor, nn

from pyg_st_ext._validation import check_counts, check_optional_counts
from pyg_st_ext.graph import Graph, k_hop_pattern
from pyg_st_ext.graph.neighborhoods import build_list_graph
from pyg_st_ext.models.mode import Mode, ModeName
from pyg_st_ext.models.recurrent import RecurrentModel
from pyg_st_ext.nn import AdaptiveConv, AdaptiveGraph, GraphGRU
from pyg_st_ext.nn.memory import apply_to_wide_rows

EMBEDDING_STD = 0.3
NEAREST = 32
REFRESH_PASSES = 100


class AGCRN(RecurrentModel):
    """Bai et al., "Adaptive Graph Convolutional Recurrent Network for Traffic Forecasting" (NeurIPS 2020).

        A = softmax(ReLU(E Eᵀ))    conv(X)_n = Σ_e E[n, e] (Σ_k (T_k(A) X)_n Θ[e, k] + β[e])

    A GRU with :class:`AdaptiveConv` gates, on one learned embedding of the nodes.

    Args:
        hidden_channels: State width.
        num_layers: Stacked cells.
        K: Chebyshev terms.
        embedding_channels: Width of the embedding.
        mode: `"exact"` reads no graph, and takes time quadratic in the nodes. `"sparse"` scores only candidate
            pairs (see :class:`AdaptiveGraph`): the graph's edges and each node with itself.
        nearest: In sparse mode, take each node's candidates as this many with the highest scores instead, searched
            anew every 100 training passes. Without a graph the default is 32.
        num_nodes: By default, from the data or the graph.
    """

    uses_graph = False
    uses_weights = False
    uses_changing_graphs = False
    inductive = False
    embeds_nodes = True
    learning_rate = 1e-2
    node_lists = ("candidates",)
    candidates: Tensor | None
    passes: Tensor
    _passes: int | None = None
    _is_scheduled = False

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        window: int = 12,
        horizon: int = 12,
        graph: Graph | None = None,
        *,
        hidden_channels: int = 64,
        num_layers: int = 2,
        K: int = 2,
        embedding_channels: int = 10,
        mode: ModeName = "auto",
        nearest: int | None = None,
        num_nodes: int | None = None,
    ) -> None:
        super().__init__(in_channels, out_channels, window, horizon, graph, num_nodes)
        check_counts(embedding_channels=embedding_channels)
        check_optional_counts(nearest=nearest)
        nodes = self.own_graph().num_nodes
        self.mode = Mode("sparse" if nearest and mode == "auto" else mode, nodes)
        if nearest and not self.mode.is_sparse:
            raise ValueError("nearest picks the pairs of the sparse mode; got it with mode='exact'.")
        self.uses_graph = self.mode.is_sparse and graph is not None and nearest is None
        self.node_axes = {"embedding": 0}
        self.embedding = nn.Parameter(EMBEDDING_STD * torch.randn(nodes, embedding_channels))
        conv = partial(AdaptiveConv, K=K, embedding_channels=embedding_channels)
        self.build(GraphGRU(in_channels, hidden_channels, conv, num_layers))
        self._initialize_pools()
        self.searches = self.mode.is_sparse and not self.uses_graph
        self.is_capturable = not self.searches
        candidates = self._find_nearest(min(nodes, nearest or NEAREST)) if self.searches else None
        self.register_buffer("candidates", candidates)
        self.register_buffer("passes", torch.zeros((), dtype=torch.long))

    def _initialize_pools(self) -> None:
        """Initialize each node's weights at the usual scale. The authors' are far smaller, and shrink with `N`."""
        for conv in self.modules():
            if isinstance(conv, AdaptiveConv):
                nn.init.normal_(conv.weight_pool, std=conv.weight_pool[..., 0].numel() ** -0.5 / EMBEDDING_STD)
                nn.init.zeros_(conv.bias_pool)

    def restricted(self, graph: Graph, n_id: Tensor) -> Self:
        self._count_pass()
        replica = super().restricted(graph, n_id)
        replica.searches = False
        return replica

    def encoder_inputs(self, x: Tensor, graphs: Any, recompute: bool) -> tuple[Tensor, AdaptiveGraph]:
        self._count_pass()
        if self.candidates is not None:
            return x, AdaptiveGraph(self.embedding, self.get_buffer_graph("candidates", build_list_graph).pattern)
        if not self.uses_graph:
            return x, AdaptiveGraph(self.embedding)
        graph = self.encoder.cells[0].gates.prepare_graph(x, graphs)
        edges = graph.derive_from_structure(k_hop_pattern, 1)
        return x, AdaptiveGraph(self.embedding, edges, None if graph.edge_mask is None else graph.mask_on(edges))

    def set_progress(self, step: int, fraction: float) -> None:
        """Run the periodic search here, so that the following training passes depend on no Python state."""
        self._is_scheduled = True
        if self.searches:
            self._passes = step
            self._search_if_due()

    def train(self, mode: bool = True) -> Self:
        self._is_scheduled = False
        return super().train(mode)

    def _count_pass(self) -> None:
        if self.searches and self.training and not self._is_scheduled:
            self._search_if_due()

    @torch.compiler.disable(reason="AGCRN searches for its nearest nodes periodically in training.")
    def _search_if_due(self) -> None:
        assert self.candidates is not None
        # Counted on the host too, so that a pass does not synchronize with the device.
        self._passes = 1 + (int(self.passes) if self._passes is None else self._passes)
        self.passes.fill_(self._passes)
        if self._passes % REFRESH_PASSES == 0:
            self.candidates.copy_(self._find_nearest(self.candidates.size(1)))
            self.clear_buffer_graph()

    def _load_from_state_dict(self, *arguments: Any) -> None:
        super()._load_from_state_dict(*arguments)
        self._passes = None

    def _find_nearest(self, count: int) -> Tensor:
        embedding = self.embedding.detach()
        return apply_to_wide_rows(lambda E: (E @ embedding.T).topk(count, sorted=False)[1], embedding, len(embedding))
