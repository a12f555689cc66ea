"""Which edges does a forecast rest on? Node 0 repeats node 1 a step later, and PyG's explainer finds that edge."""

import numpy as np
import torch
from torch_geometric.explain import Explainer, GNNExplainer
from torch_geometric.loader import DataLoader

from pyg_st_ext import GraphSeries, SnapshotModel

torch.manual_seed(0)
edge_index = torch.tensor([[2, 4, 1, 5, 3, 6, 7, 0, 8, 9], [0, 2, 0, 3, 0, 5, 4, 9, 6, 8]])
values = np.random.default_rng(0).normal(size=(400, 10))
values[:, [2, 3]] = 0
values[1:, 0] = values[:-1, 1]
snapshots = list(signal := GraphSeries(values, edge_index).to_signal(window=3, horizon=1))

model = SnapshotModel("dcrnn", signal, hidden_channels=16, num_layers=1)
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
for _ in range(8):
    for batch in DataLoader(snapshots, batch_size=32, shuffle=True):
        optimizer.zero_grad()
        (model(batch.x, batch.edge_index, batch.edge_attr) - batch.y).square().mean().backward()
        optimizer.step()

explainer = Explainer(
    model,
    # The default entropy term drives edges without any effect to 0 or 1 at random.
    GNNExplainer(lr=0.1, edge_size=0.1, edge_ent=0),
    explanation_type="model",
    edge_mask_type="object",
    model_config={"mode": "regression", "task_level": "node", "return_type": "raw"},
)
snapshot = max(snapshots, key=lambda snapshot: snapshot.y[0].item())
# GNNExplainer takes a 2-D x, here [nodes, lags].
importance = explainer(snapshot.x[:, 0], edge_index, edge_weight=snapshot.edge_attr, index=0).edge_mask
for edge in importance.argsort(descending=True)[:3]:
    print(f"{edge_index[0, edge]} -> {edge_index[1, edge]}: {importance[edge]:.2f}")
