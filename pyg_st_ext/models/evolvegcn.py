"""EvolveGCN."""

from typing import ClassVar

import torch
from torch import Tensor, nn

from pyg_st_ext.graph import Graph
from pyg_st_ext.models.base import Extras, ForecastModel
from pyg_st_ext.nn import block
from pyg_st_ext.nn.conv.evolving_conv import EvolvingGCN, Variant
from pyg_st_ext.nn.layers import Linear


class EvolveGCNO(ForecastModel):
    """Pareja et al., "EvolveGCN: Evolving Graph Convolutional Networks for Dynamic Graphs" (AAAI 2020), as a
    forecaster. The weights evolve on their own.

        Q_t = GRU(Q_{t−1}, Q_{t−1})    layer(X_t) = RReLU(Â_t X_t Q_t)

    Its nodes have no state, so the last embedding knows nothing of a node's past. The two-layer head therefore reads
    the embeddings and the inputs of all steps.

    Args:
        hidden_channels: Width of the embeddings and of the head.
        num_layers: Stacked :class:`EvolvingConv` layers.
    """

    uses_changing_graphs = True
    inductive = True
    compiles_whole = True
    learning_rate = 1e-2
    variant: ClassVar[Variant] = "O"

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        window: int = 12,
        horizon: int = 12,
        graph: Graph | None = None,
        *,
        hidden_channels: int = 32,
        num_layers: int = 2,
    ) -> None:
        super().__init__(in_channels, out_channels, window, horizon, graph)
        self.encoder = EvolvingGCN(in_channels, hidden_channels, num_layers, self.variant)
        self.head = nn.Sequential(
            Linear(window * (hidden_channels + in_channels), hidden_channels),
            nn.ReLU(),
            Linear(hidden_channels, horizon * out_channels),
        )

    def forecast(self, x: Tensor, graph: Graph, extras: Extras) -> Tensor:
        steps = x.unbind(1)
        embeddings = self.encoder(steps, extras.graphs or [graph] * len(steps))
        features = [tensor.transpose(0, 1) for pair in zip(embeddings, steps, strict=True) for tensor in pair]
        return self.by_step(self._apply_head(*features).transpose(0, 1))

    @block(0)
    def _apply_head(self, *features: Tensor) -> Tensor:
        return self.head(torch.cat(features, dim=2))


class EvolveGCNH(EvolveGCNO):
    """:class:`EvolveGCNO` with weights that evolve from a summary of each step's top nodes."""

    variant = "H"
