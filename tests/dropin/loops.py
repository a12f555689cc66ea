"""Every drop-in layer in PyG-T's usual loop over snapshots. The GPU tests use this without PyG-T."""

import pytest
import torch

from pyg_st_ext import dropin
from tests.helpers import NODES, make_edge_case_graph, randomize_parameters

# The constructor's arguments, the shape of a snapshot, and the number of state tensors.
LAYERS = {
    "GConvGRU": ((3, 5, 3), (NODES, 3), 1),
    "GConvLSTM": ((3, 5, 3), (NODES, 3), 2),
    "GCLSTM": ((3, 5, 3), (NODES, 3), 2),
    "TGCN": ((3, 5), (NODES, 3), 1),
    "TGCN2": ((3, 5, 2), (2, NODES, 3), 1),
    "A3TGCN": ((3, 5, 4), (NODES, 3, 4), 0),
    "A3TGCN2": ((3, 5, 4, 2), (2, NODES, 3, 4), 1),
    "AGCRN": ((NODES, 3, 5, 3, 4), (2, NODES, 3), 1),
    "DyGrEncoder": ((4, 2, "mean", 5, 2), (NODES, 3), 2),
    "EvolveGCNO": ((3,), (NODES, 3), 0),
    "EvolveGCNH": ((NODES, 3), (NODES, 3), 0),
    "STConv": ((NODES, 3, 4, 5, 2, 3), (2, 4, NODES, 3), 0),
    "TemporalConv": ((3, 5), (2, 4, NODES, 3), 0),
    "DCRNN": ((3, 5, 3), (NODES, 3), 1),
    "BatchedDCRNN": ((3, 5, 3), (2, 2, NODES, 3), 0),
    "ChebConvAttention": ((3, 5, 3), (2, NODES, 3), 0),
    "ASTGCN": ((1, 3, 3, 4, 4, 1, 2, 4, NODES), (2, NODES, 3, 4), 0),
    "MSTGCN": ((1, 3, 3, 4, 4, 1, 2, 4), (2, NODES, 3, 4), 0),
}

parametrize_layers = pytest.mark.parametrize("name", dropin.__all__)


class SnapshotLoop(torch.nn.Module):
    """A random float64 layer with its inputs. Calling it returns the loss over all snapshots."""

    def __init__(self, name, snapshot_count=4):
        super().__init__()
        arguments, shape, self.state_count = LAYERS[name]
        self.name = name
        self.layer = getattr(dropin, name)(*arguments)
        self.embedding = torch.nn.Parameter(torch.empty(NODES, 4)) if name == "AGCRN" else None
        randomize_parameters(self)
        edge_index, edge_weight = make_edge_case_graph()
        self.register_buffer("edge_index", edge_index)
        self.register_buffer("edge_weight", edge_weight)
        self.register_buffer("attention", torch.rand(2, NODES, NODES, dtype=torch.float64))
        self.register_buffer("snapshots", torch.randn(snapshot_count, *shape, dtype=torch.float64))

    def call_layer(self, x, state=(), copy_edges=False, **options):
        edges = [tensor.clone() if copy_edges else tensor for tensor in (self.edge_index, self.edge_weight)]
        special = {
            "AGCRN": [self.embedding],
            "TemporalConv": [],
            "ChebConvAttention": [edges[0], self.attention, edges[1]],
        }
        out = self.layer(x, *special.get(self.name, edges), *state, **options)
        return out if isinstance(out, tuple) else (out,)

    def forward(self, **options):
        if self.name.startswith("Evolve"):
            self.layer.reinitialize_weight()
        state = ()
        loss = 0
        for x in self.snapshots:
            outputs = self.call_layer(x, state, **options)
            state = outputs[len(outputs) - self.state_count :]
            loss = loss + outputs[0].sin().mean()
        return loss

    def compute_gradients(self, **options):
        """Return the loss, followed by the gradients of the trainable parameters."""
        loss = self(**options)
        return [loss.detach(), *torch.autograd.grad(loss, [each for each in self.parameters() if each.requires_grad])]
