"""STSGCN."""

from collections.abc import Mapping
from typing import Literal

import torch
from torch import Tensor, nn

from pyg_st_ext._validation import check_choice, check_counts
from pyg_st_ext.graph import Graph, localized_graph
from pyg_st_ext.graph.localized import SLICES, build_localized_pattern, compute_averaging_mask, sum_incoming_weights
from pyg_st_ext.models.base import Extras, ForecastModel
from pyg_st_ext.nn import LocalizedMask, LocalizedSTConv, block
from pyg_st_ext.nn.conv.localized_conv import PAPER_GAIN, Activation
from pyg_st_ext.nn.layers import pad_window
from pyg_st_ext.nn.modules import get_parameters
from pyg_st_ext.nn.transductive import TransductiveModule
from pyg_st_ext.ops import Pattern
from pyg_st_ext.ops.linear import linear

PAPER_LAYERS = 4
# The gain at which each activation preserves the variance.
GAINS = {"glu": 2.0, "relu": 2**0.5}


class Layer(TransductiveModule):
    """Embeddings of step and node, then the convolution: `[T, N, B, C]` to `[T − 2, N, B, C]`."""

    node_axes: Mapping[str, int] = {"spatial_embedding": 0}

    def __init__(self, conv: LocalizedSTConv, steps: int, num_nodes: int, embeddings: bool) -> None:
        super().__init__()
        self.conv = conv
        self.temporal_embedding = nn.Parameter(torch.zeros(steps, conv.in_channels)) if embeddings else None
        self.spatial_embedding = nn.Parameter(torch.zeros(num_nodes, conv.in_channels)) if embeddings else None

    def forward(self, x: Tensor, graph: Graph, mask: Tensor | None) -> Tensor:
        if self.temporal_embedding is not None and self.spatial_embedding is not None:
            x = x + (self.temporal_embedding[:, None] + self.spatial_embedding)[:, :, None].to(x.dtype)
        return self.conv(x.movedim(2, 0), graph, mask=mask).movedim(0, 2)


class STSGCN(ForecastModel):
    """Song et al., "Spatial-Temporal Synchronous Graph Convolutional Networks: A New Framework for
    Spatial-Temporal Network Data Forecasting" (AAAI 2020). The sparse form is exact.

        h_l = GLU((mask ⊙ A') h_{l−1} W_l + b_l)    layer(X)_t = the middle step of max_l h_l, from h_0 = X_{t−1..t+1}

    `A'` joins three copies of the graph (see :class:`LocalizedSTConv`). Each forecast step has its own two-layer head.

    Args:
        hidden_channels: Width of every layer.
        num_layers: Each shortens the window by 2 steps. By default the paper's 4, or as many as fit; a window
            of under 3 steps is padded with its oldest one.
        num_convs: Convolutions in each module.
        head_channels: Hidden width of each step's head.
        activation: `"glu"` or `"relu"`.
        individual: Give each window its own module, instead of sharing one per layer.
        embeddings: Learn embeddings of step and node in each layer.
        mask: Learn a mask on the localized graph, shared by all layers.
        weighted: Use the edge weights; by default every edge counts 1.
        init: `"paper"` starts the mask at 1 and the weights near 0, which learns very slowly where degrees are
            large. `"normalized"` starts each convolution as a weighted mean, with weights of the usual size.
    """

    uses_weights = False
    independent_samples = True
    compiles_whole = True
    learning_rate = 5e-3

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        window: int = 12,
        horizon: int = 12,
        graph: Graph | None = None,
        *,
        hidden_channels: int = 64,
        num_layers: int | None = None,
        num_convs: int = 3,
        head_channels: int = 128,
        activation: Activation = "glu",
        individual: bool = True,
        embeddings: bool = True,
        mask: bool = True,
        weighted: bool = False,
        init: Literal["normalized", "paper"] = "normalized",
    ) -> None:
        super().__init__(in_channels, out_channels, window, horizon, graph)
        check_choice("init", init, ("normalized", "paper"))
        self.padding = max(0, SLICES - window)
        steps = window + self.padding
        deepest = (steps - 1) // 2
        if num_layers is None:
            num_layers = min(PAPER_LAYERS, deepest)
        check_counts(hidden_channels=hidden_channels, num_layers=num_layers, head_channels=head_channels)
        if num_layers > deepest:
            raise ValueError(
                f"num_layers={num_layers} needs a window of {2 * num_layers + 1} steps or more, got {window}. "
                f"Use num_layers={deepest} or a longer window."
            )
        nodes = self.own_graph().num_nodes
        self.input_layer = nn.Linear(in_channels, hidden_channels)
        self.mask = LocalizedMask(self.own_graph()) if mask else None
        self.layers, convs = nn.ModuleList(), []
        for _ in range(num_layers):
            widths, windows = (hidden_channels, hidden_channels), steps - 2 if individual else None
            conv = LocalizedSTConv(*widths, num_convs, activation, num_windows=windows, weighted=weighted)
            convs.append(conv)
            self.layers.append(Layer(conv, steps, nodes, embeddings))
            steps -= 2
        sizes = {"hidden": (steps * hidden_channels, head_channels), "output": (head_channels, out_channels)}
        heads = ({name: nn.Linear(*size) for name, size in sizes.items()} for _ in range(horizon))
        self.heads = nn.ModuleList(map(nn.ModuleDict, heads))
        if init == "paper":
            self._initialize_near_zero()
        else:
            self._initialize_normalized(convs, weighted, GAINS[activation])

    def _initialize_near_zero(self) -> None:
        for module in self.modules():
            if isinstance(module, nn.Linear):
                nn.init.xavier_uniform_(module.weight, PAPER_GAIN)
                nn.init.zeros_(module.bias)

    def _initialize_normalized(self, convs: list[LocalizedSTConv], weighted: bool, gain: float) -> None:
        localized = localized_graph(self.own_graph(), weighted)
        if self.mask is None:
            gain /= float(sum_incoming_weights(localized).max())
        else:
            # The division by degree is not learned: Adam's steps would dwarf it at a hub.
            fraction, scale = compute_averaging_mask(localized)
            self.mask.weight.detach().copy_(fraction)
            self.mask.scale.copy_(scale)
        for conv in convs:
            conv.reset_parameters(gain)

    def pair_pattern(self, graph: Graph) -> Pattern:
        return graph.derive_from_structure(build_localized_pattern)[0]

    def forecast(self, x: Tensor, graph: Graph, extras: Extras) -> Tensor:
        x = self.input_layer(pad_window(x, self.padding).permute(1, 2, 0, 3).contiguous()).relu()
        mask = None if self.mask is None else self.mask.values()
        for layer in self.layers:
            x = layer(x, graph, mask)
        hidden, output = self._stack_heads("hidden"), self._stack_heads("output")
        return self._apply_heads(x.permute(2, 1, 0, 3), hidden=hidden, output=output).transpose(1, 2)

    def _stack_heads(self, layer: str) -> list[Tensor]:
        pairs = (get_parameters(getattr(head, layer), "weight", "bias") for head in self.heads)
        return [torch.stack(parameters) for parameters in zip(*pairs, strict=True)]

    @block(0, 1, expansion=12)
    def _apply_heads(self, x: Tensor, *, hidden: list[Tensor], output: list[Tensor]) -> Tensor:
        """Map `[B, N, T, C]` to `[B, N, horizon, out_channels]`."""
        h = linear(hidden[0].flatten(0, 1), x.flatten(2).flatten(0, 1), None).add_(hidden[1].view(-1, 1)).relu_()
        out = torch.baddbmm(output[1][:, :, None], output[0], h.unflatten(0, (self.horizon, -1)))
        return out.permute(2, 0, 1).unflatten(0, x.shape[:2])
