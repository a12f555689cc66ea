"""From a series to scores and a forecast, on simulated traffic."""

import pandas as pd

from pyg_st_ext import Forecaster
from pyg_st_ext.data import simulate_traffic

data = simulate_traffic(side=4, days=7)
train, val, test = data.split(0.7, 0.1)

forecaster = Forecaster("astgcn", window=12, horizon=3, hidden_channels=16).fit(train, val, max_epochs=5, seed=0)
scores = forecaster.evaluate(test)
baseline = Forecaster("last", window=12, horizon=3).fit(train).evaluate(test)

print(pd.concat({"astgcn": scores, "last value": baseline}, axis=1))
print(forecaster.predict(data).to_frame())
