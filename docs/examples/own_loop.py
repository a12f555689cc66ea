"""Your own training loop over a PyG-T signal, in PyG batches, on simulated traffic."""

import torch
from torch_geometric.loader import DataLoader

from pyg_st_ext import SnapshotModel
from pyg_st_ext.data import simulate_traffic

signal = simulate_traffic(side=4, days=4).to_signal(window=6, horizon=3)
model = SnapshotModel("stsgcn", signal, hidden_channels=16)
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)

losses = []
for batch in DataLoader(list(signal), batch_size=8, shuffle=True):
    x, y = (batch.x - 55) / 10, (batch.y - 55) / 10  # Here, scaling is up to you.
    present = ~y.isnan()
    loss = (model(x, batch.edge_index, batch.edge_attr, batch.batch)[present] - y[present]).abs().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    losses.append(loss.item())

print(f"The loss went from {losses[0]:.2f} to {losses[-1]:.2f}.")
