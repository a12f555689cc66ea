"""CCRNN."""

from functools import partial

from torch import Tensor

from pyg_st_ext._validation import check_choice, check_counts
from pyg_st_ext.graph import Graph, generate_graph
from pyg_st_ext.graph.low_rank import KERNEL_EXPONENTS, Kernel
from pyg_st_ext.models.base import Extras
from pyg_st_ext.models.encoder_decoder import EncoderDecoder
from pyg_st_ext.models.history import History
from pyg_st_ext.nn import CoupledConv, CoupledGraphs
from pyg_st_ext.nn.recurrent.base import AnyGraph


class CCRNN(EncoderDecoder):
    """Ye et al., "Coupled Layer-wise Graph Convolution for Transportation Demand Prediction" (AAAI 2021).

        A_m = E1_m E2_mᵀ    Z_{m+1} = Σ_k T_k(A_m) Z_m θ_{m,k} + c_m    conv(Z_0) = Σ_{m>0} softmax_m(⟨Z_m, w⟩) Z_m

    :class:`DCRNN` with this :class:`CoupledConv` for its gates. It takes no graph: it learns low-rank ones, which
    :meth:`learn_from` starts from the training series. As in the paper, and unlike the authors' code, the graphs
    pass through no LeakyReLU, which makes the linear-time form exact.

    Args:
        hidden_channels: State width.
        num_layers: Cells in the encoder, and in the decoder.
        K: The highest Chebyshev order.
        num_levels: Coupled graphs, and layers in each convolution.
        rank: Of the graphs; at most the number of nodes.
        node_features: See `features` in :func:`generate_graph`.
        kernel: See :func:`generate_graph`.
        landmarks: See :func:`generate_graph`.
        sampling_decay: τ. By default the authors' 300, and :class:`Forecaster` then fits the schedule into its run.
        num_nodes: By default, from the data or the graph.
    """

    uses_graph = False
    uses_weights = False
    uses_history = True
    learning_rate = 4e-3  # Its stacked linear levels can diverge at 0.01.
    paper_decay = 300

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        window: int = 12,
        horizon: int = 12,
        graph: Graph | None = None,
        *,
        hidden_channels: int = 25,
        num_layers: int = 1,
        K: int = 3,
        num_levels: int = 3,
        rank: int = 50,
        node_features: int = 20,
        kernel: Kernel = "official",
        landmarks: int | None = None,
        sampling_decay: float | None = None,
        num_nodes: int | None = None,
    ) -> None:
        super().__init__(in_channels, out_channels, window, horizon, graph, num_nodes)
        check_choice("kernel", kernel, KERNEL_EXPONENTS)
        check_counts(node_features=node_features)
        nodes = self.own_graph().num_nodes
        self.generate = partial(generate_graph, rank=rank, features=node_features, kernel=kernel, landmarks=landmarks)
        self.graphs = CoupledGraphs(nodes, rank, num_levels)
        conv = partial(CoupledConv, num_nodes=nodes, K=K, num_levels=num_levels)
        self.build(conv, hidden_channels, num_layers, sampling_decay, bias=True)

    def learn_from(self, history: History) -> None:
        self.graphs.start_from(*self.generate(history.values))

    def forecast(self, x: Tensor, graph: AnyGraph, extras: Extras) -> Tensor:
        return super().forecast(x, self.graphs(), extras)
