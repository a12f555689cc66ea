"""DyGrAE's encoder."""

from typing import Any

from torch import Tensor

from pyg_st_ext._validation import check_counts, check_optional_counts
from pyg_st_ext.graph import Graph
from pyg_st_ext.graph.steps import apply_per_step
from pyg_st_ext.models.recurrent import RecurrentModel
from pyg_st_ext.nn import GatedGraphConv, GraphLSTM, LocalGates, block
from pyg_st_ext.nn.conv.gated_conv import Aggregation

CONV_CHANNELS = 16


class DyGrAE(RecurrentModel):
    """Taheri et al., "Learning to Represent the Evolution of Dynamic Graphs with Recurrent Models" (WWW Companion
    2019), as a forecaster: gated graph convolutions at each step, then, as in PyG-T, an LSTM at each node.

        H' = LSTM(GatedGraphConv(X), H)    Ŷ = H_T W + b

    Args:
        hidden_channels: The LSTM's width.
        num_layers: Stacked LSTM cells.
        conv_channels: The convolutions' width: by default 16, or the input's if that is more.
        num_convs: Rounds of messages at each step.
        aggr: See :class:`GatedGraphConv`.
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        window: int = 12,
        horizon: int = 12,
        graph: Graph | None = None,
        *,
        hidden_channels: int = 64,
        num_layers: int = 1,
        conv_channels: int | None = None,
        num_convs: int = 2,
        aggr: Aggregation = "weighted_mean",
    ) -> None:
        super().__init__(in_channels, out_channels, window, horizon, graph)
        check_counts(num_convs=num_convs)
        width = get_conv_width(conv_channels, in_channels)
        self.conv = GatedGraphConv(width, num_convs, aggr)
        self.build(GraphLSTM(width, hidden_channels, LocalGates, num_layers, peepholes=False))

    @classmethod
    def most_inputs(cls, options: dict[str, Any]) -> int:
        check_optional_counts(conv_channels=options.get("conv_channels"))
        return options.get("conv_channels") or super().most_inputs(options)

    def encoder_inputs(self, x: Tensor, graphs: Graph | list[Graph], recompute: bool) -> tuple[Tensor, Any]:
        return apply_per_step(lambda steps, graph: self._convolve(steps, graph=graph), x, graphs), graphs

    @block(-3)
    def _convolve(self, x: Tensor, *, graph: Graph) -> Tensor:
        return self.conv(x, graph)


def get_conv_width(conv_channels: int | None, in_channels: int) -> int:
    """The input is padded to this width, so it cannot be less."""
    if conv_channels is None:
        return max(CONV_CHANNELS, in_channels)
    check_counts(in_channels, conv_channels=conv_channels)
    return conv_channels
