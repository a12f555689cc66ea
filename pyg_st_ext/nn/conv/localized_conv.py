"""Convolution on the localized spatio-temporal graph."""

from collections.abc import Mapping
from contextlib import nullcontext
from itertools import chain
from typing import Literal

import torch
from torch import Tensor, nn
from torch_geometric.typing import OptTensor

from pyg_st_ext._validation import check_choice, check_counts, check_features
from pyg_st_ext.graph import Graph, GraphLike, localized_graph
from pyg_st_ext.graph.localized import SLICES, build_localized_pattern, select_middle_rows
from pyg_st_ext.nn.conv.base import SpMMConv
from pyg_st_ext.nn.memory import block, plan_recompute
from pyg_st_ext.nn.modules import get_parameters
from pyg_st_ext.nn.transductive import TransductiveModule
from pyg_st_ext.ops import Pattern, SparseMatrix
from pyg_st_ext.ops.activation import compute_maximum, glu_max
from pyg_st_ext.ops.linear import grouped_linear

type Activation = Literal["glu", "relu"]

PAPER_GAIN = 0.01


class LocalizedMask(TransductiveModule):
    """STSGCN's mask on one graph's localized graph: a learned `weight` times a fixed `scale`, both starting at 1."""

    pair_axes: Mapping[str, int] = {"weight": 0, "scale": 0}
    scale: Tensor

    def __init__(self, graph: Graph) -> None:
        super().__init__()
        self.graph = graph
        self.weight = nn.Parameter(torch.empty(self.pattern.num_entries))
        self.register_buffer("scale", torch.ones_like(self.weight))
        self.reset_parameters()

    @property
    def pattern(self) -> Pattern:
        """The entries that `weight` belongs to."""
        return self.graph.derive_from_structure(build_localized_pattern)[0]

    def reset_parameters(self) -> None:
        nn.init.ones_(self.weight)

    def forward(self, graph: Graph) -> Tensor:
        self.graph.check_same_edges(graph, "The mask")
        return self.values()

    def values(self) -> Tensor:
        return get_parameters(self, "weight")[0] * self.scale


class LocalizedSTConv(SpMMConv):
    """The synchronous convolution of Song et al., "Spatial-Temporal Synchronous Graph Convolutional Networks"
    (AAAI 2020). Each three consecutive steps form one graph `A'` of `3N` nodes, on which

        h_l = activation((mask ⊙ A') h_{l−1} W_l + b_l)

    is applied `num_convs` times. The result is the middle step of the element-wise maximum of the `h_l`.
    Time and memory are linear in nodes and edges.

    Args:
        in_channels: Input width.
        out_channels: Width of every `h_l`.
        num_convs: The number of convolutions.
        activation: `"glu"` or `"relu"`.
        num_windows: `T − 2`, to give each window its own weights; by default all windows share them.
        graph: Learn a mask on this graph. The layer then takes no other.
        weighted: Use the edge weights in `A'`; by default every edge counts 1.

    Shapes:
        `[..., T, N, in_channels]` to `[..., T − 2, N, out_channels]`.
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        num_convs: int = 3,
        activation: Activation = "glu",
        *,
        num_windows: int | None = None,
        graph: Graph | None = None,
        weighted: bool = False,
    ) -> None:
        super().__init__(in_channels, out_channels)
        module_count = 1 if num_windows is None else num_windows
        check_counts(num_convs=num_convs, num_windows=module_count)
        check_choice("activation", activation, ("glu", "relu"))
        self.activation, self.num_windows, self.weighted = activation, num_windows, weighted
        projected_channels = out_channels * (2 if activation == "glu" else 1)
        widths = [in_channels] + [out_channels] * (num_convs - 1)
        self.weights = nn.ParameterList(torch.empty(module_count, width, projected_channels) for width in widths)
        self.biases = nn.ParameterList(torch.empty(module_count, projected_channels) for _ in widths)
        self.mask = None if graph is None else LocalizedMask(graph)
        self.reset_parameters()

    def reset_parameters(self, gain: float = PAPER_GAIN) -> None:
        """Xavier-uniform times `gain`. The authors' is small because `A'` is not normalized."""
        for weights, bias in zip(self.weights, self.biases, strict=True):
            for weight in weights:
                nn.init.xavier_uniform_(weight, gain)
            nn.init.zeros_(bias)
        if self.mask is not None:
            self.mask.reset_parameters()

    def forward(
        self,
        x: Tensor,
        edge_index: GraphLike,
        edge_weight: OptTensor = None,
        mask: OptTensor = None,
        recompute: bool = False,
    ) -> Tensor:
        """Convolve `x`. Layers that share a :class:`LocalizedMask` are given its result as `mask`.

        With `recompute`, the backward pass recomputes the windows instead of saving their activations.
        """
        check_features(x, self.in_channels, "..., steps, nodes")
        steps, nodes = x.shape[-3:-1]
        if steps < SLICES or self.num_windows not in (None, steps - 2):
            expected = "3 or more" if self.num_windows is None else self.num_windows + 2
            raise ValueError(f"Expected {expected} steps, got {steps} in features of shape {list(x.shape)}.")
        graph = self.prepare_graph(x, edge_index, edge_weight)
        matrices = self._build_matrices(graph, self.mask(graph) if mask is None and self.mask is not None else mask)
        # With steps first and nodes second, a window's 3N nodes are contiguous.
        features = x.movedim((-3, -2), (0, 1)).reshape(steps, nodes, -1, self.in_channels)
        slices = features[:-2], features[1:-1], features[2:]
        parameters = [tensor.expand(steps - 2, *tensor.shape[1:]) for tensor in chain(self.weights, self.biases)]
        with plan_recompute(lambda: True) if recompute else nullcontext():
            out = self._convolve_windows(*slices, *parameters, matrices=matrices)
        return out.view(steps - 2, nodes, *x.shape[:-3], -1).movedim((0, 1), (-3, -2))

    @block(0, expansion=2)
    def _convolve_windows(self, *tensors: Tensor, matrices: list[SparseMatrix]) -> Tensor:
        """Map the windows' three slices `[W, N, B, C]`, the weights and the biases, to `[W, N · B, C]`."""
        h = torch.cat(tensors[:SLICES], dim=1)
        window_count = len(h)
        row_count = tensors[0].shape[1:3].numel()
        running_max = h.new_full((window_count, row_count, self.out_channels), -torch.inf)
        for matrix, weight, bias in zip(matrices, tensors[SLICES:], tensors[-len(matrices) :], strict=False):
            by_window = SparseMatrix(matrix.pattern, matrix.weight.expand(window_count, -1))
            messages = self.propagate_sparse(by_window, h.view(window_count, matrix.pattern.num_sources, -1))
            h = grouped_linear(messages.view(window_count, -1, weight.size(1)), weight, bias)
            h = h.unflatten(1, (-1, row_count))
            if self.activation == "glu":
                h, running_max = glu_max(h, running_max)
            else:
                h = h.relu()
                running_max = compute_maximum(running_max.to(h.dtype), h[:, h.size(1) // 2])
        return running_max

    def _build_matrices(self, graph: Graph, mask: OptTensor) -> list[SparseMatrix]:
        """The matrix of each convolution. The last one's outer slices would be cropped, so it has none."""
        matrix = graph.derive(localized_graph, self.weighted)
        if mask is not None:
            if mask.shape != matrix.weight.shape:
                raise ValueError(f"Expected a mask of shape {list(matrix.weight.shape)}, got {list(mask.shape)}.")
            matrix = SparseMatrix(matrix.pattern, matrix.weight * mask)
        middle, entries = graph.derive_from_structure(select_middle_rows)
        return [matrix] * (len(self.weights) - 1) + [SparseMatrix(middle, matrix.weight[entries])]

    def __repr__(self) -> str:
        sizes = f"{self.in_channels}, {self.out_channels}, num_convs={len(self.weights)}"
        return f"{type(self).__name__}({sizes}, activation={self.activation})"
