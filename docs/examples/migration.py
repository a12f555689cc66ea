"""A PyG-T script, and the same script with one import changed: the same seed gives the same training run."""

import time

import torch
import torch_geometric_temporal.nn.recurrent as pygt

from pyg_st_ext import dropin
from pyg_st_ext.data import simulate_traffic

signal = simulate_traffic(side=12, days=1).to_signal(window=4, horizon=1)[:40]


class RecurrentGCN(torch.nn.Module):
    def __init__(self, library):
        super().__init__()
        self.recurrent = library.GConvGRU(in_channels=4, out_channels=32, K=2)
        self.linear = torch.nn.Linear(32, 1)

    def forward(self, x, edge_index, edge_weight, h):
        h = self.recurrent(x, edge_index, edge_weight, h)
        return self.linear(h.relu()), h


def train(library):
    torch.manual_seed(0)
    model = RecurrentGCN(library)
    optimizer, costs, start = torch.optim.Adam(model.parameters(), lr=0.01), [], time.perf_counter()
    for _ in range(5):
        cost, h = 0, None
        for snapshot in signal:
            x, y = (((part - 55) / 10).nan_to_num() for part in (snapshot.x[:, 0], snapshot.y))
            y_hat, h = model(x, snapshot.edge_index, snapshot.edge_attr, h)
            cost = cost + (y_hat - y).square().mean() / signal.snapshot_count
        optimizer.zero_grad()
        cost.backward()
        optimizer.step()
        costs.append(cost.item())
    print(f"{library.__name__}: cost {costs[-1]:.5f} after {time.perf_counter() - start:.1f} s")
    return model, costs


their_model, their_costs = train(pygt)
our_model, our_costs = train(dropin)

# Weights that were trained with either load into the other.
our_model.load_state_dict(their_model.state_dict())
