"""A small paper's experiment: a custom model, Huber loss, AdamW, a logger, three seeds, and the MAE at three steps."""

from functools import partial

import pandas as pd
import torch
from lightning.pytorch.loggers import CSVLogger
from torch import nn

from pyg_st_ext import Forecaster
from pyg_st_ext.data import simulate_traffic
from pyg_st_ext.models import ForecastModel
from pyg_st_ext.nn import DiffusionConv

STEPS = [3, 6, 12]


class DiffusionMLP(ForecastModel):
    inductive = True

    def __init__(self, *sizes_and_graph, hidden_channels=32):
        super().__init__(*sizes_and_graph)
        self.embedding = nn.Linear(self.window * self.in_channels, hidden_channels)
        self.conv = DiffusionConv(hidden_channels, hidden_channels, K=3)
        self.head = nn.Linear(hidden_channels, self.horizon * self.out_channels)

    def forecast(self, x, graph, extras):
        h = self.embedding(x.transpose(1, 2).flatten(2)).relu()
        return self.by_step(self.head(h + self.conv(h, graph).relu()))


train, val, test = simulate_traffic(side=4, days=10).split(0.7, 0.1)

runs = {}
for seed in range(3):
    forecaster = Forecaster(DiffusionMLP, window=12, horizon=12, loss="huber").fit(
        train,
        val,
        max_epochs=4,
        seed=seed,
        optimizer=partial(torch.optim.AdamW, lr=5e-3, weight_decay=0.01),
        logger=CSVLogger("logs", name="diffusion_mlp", version=f"seed_{seed}"),
        enable_progress_bar=False,
    )
    runs[seed] = forecaster.evaluate(test).loc[STEPS, "mae"]

table = pd.DataFrame(runs).agg(["mean", "std"], axis=1)
table["last value"] = Forecaster("last").fit(train).evaluate(test).loc[STEPS, "mae"]
print(table)
