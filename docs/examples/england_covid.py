"""Tomorrow's COVID-19 cases in 129 English regions, on each day's graph of journeys."""

from pyg_st_ext import Forecaster
from pyg_st_ext.data import england_covid

data = england_covid()
train, val, test = data.split(0.7, 0.1)
options = {"max_epochs": 30, "batch_size": 4, "seed": 0, "enable_progress_bar": False}

# From the series, every step of a window has its own graph.
scores = {
    name: Forecaster(name, window=7, horizon=1).fit(train, val, **options).evaluate(test).loc["all", "mae"]
    for name in ("last", "gclstm")
}

# In a DynamicGraphTemporalSignal, each snapshot has one graph for all its lags.
train_signal, val_signal, test_signal = (part.to_signal(window=7, horizon=1) for part in (train, val, test))
forecaster = Forecaster("evolvegcno").fit(train_signal, val_signal, **options)
scores["evolvegcno"] = forecaster.evaluate(test_signal).loc["all", "mae"]

for name, mae in scores.items():
    print(f"{name}: off by {mae:.2f} cases")
