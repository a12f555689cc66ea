"""A recurrent encoder with a linear head, as in T-GCN, GCRN and AGCRN."""

from typing import Any

from torch import Tensor

from pyg_st_ext.graph import Graph
from pyg_st_ext.graph.steps import apply_per_step
from pyg_st_ext.models.base import Extras, ForecastModel
from pyg_st_ext.nn.layers import Linear
from pyg_st_ext.nn.recurrent.base import GraphRNN


class RecurrentModel(ForecastModel):
    """Maps each node's last state to all steps of its forecast. A subclass passes its encoder to :meth:`build`.

    It is declared inductive and takes dynamic graphs. Gates with parameters per node must disable both.
    A layer assigned to `input_terms` runs on all steps before the encoder.
    """

    uses_changing_graphs = True
    inductive = True
    learning_rate = 1e-2

    def build(self, encoder: GraphRNN) -> None:
        """Add the head to a :class:`GraphGRU` or a :class:`GraphLSTM`."""
        self.encoder = encoder
        self.head = Linear(encoder.hidden_channels, self.horizon * self.out_channels)

    def encoder_inputs(self, x: Tensor, graphs: Graph | list[Graph], recompute: bool) -> tuple[Tensor, Any]:
        """Return the encoder's input features, and the graphs that it runs on."""
        terms = getattr(self, "input_terms", None)
        return x if terms is None else apply_per_step(terms, x, graphs), graphs

    def forecast(self, x: Tensor, graph: Graph, extras: Extras) -> Tensor:
        inputs = self.encoder_inputs(x, extras.graphs or graph, extras.recompute)
        return self.by_step(self.head(self.encoder(*inputs)[-1]))
