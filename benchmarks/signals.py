"""Train through PyG-T's `StaticGraphTemporalSignal` on complete real series: `python -m benchmarks.signals`.

It reads `$PYG_ST_DATA`, and scores 12 steps from 12. A training run has no validation part, and keeps its last weights.
"""

from functools import partial
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch
from torch_geometric.utils import to_undirected

from benchmarks.accuracy_tasks import readings
from benchmarks.graphs import load_graph
from benchmarks.runner import Row, case_parser, run
from pyg_st_ext import Forecaster, GraphSeries
from pyg_st_ext.data.downloads import data_folder


class Case(NamedTuple):
    data: str
    model: str


CASES = [Case(data, model) for data in ("pems08", "pems_11160") for model in ("last", "dcrnn", "astgcn", "stsgcn")]


def load_pems08() -> tuple[GraphSeries, GraphSeries]:
    """Return the first 60% and the last 20% of PEMS08's flow (Caltrans PeMS; Guo et al., 2019). 0 means missing."""
    values, times = readings("complete/pems08.npz", "2016-07-01", "5min")
    roads = torch.tensor(pd.read_csv(data_folder() / "pems08" / "distance.csv")[["from", "to"]].to_numpy().T)
    train, _, test = GraphSeries(values, to_undirected(roads), times=times, missing=0).split(0.6, 0.2)
    return train, test


def load_pems_11160_series() -> GraphSeries:
    """Return a week of California's speeds (Caltrans PeMS; Mallick et al., 2020)."""
    file = np.load(data_folder() / "pems_11160" / "speed_week1.npz")
    values = file["data"].astype(np.float32) * file["scale"]
    times = pd.date_range("2018-01-01", periods=len(values), freq="5min")
    return GraphSeries(values, *load_graph("pems_11160", values.shape[1])[1:], times=times)


def load_pems_11160() -> tuple[GraphSeries, GraphSeries]:
    """Return days 1 to 4, and 6:00 to 10:00 on day 5."""
    data = load_pems_11160_series()
    return data[: 4 * 288], data.until(4 * 288 + 120).since(4 * 288 + 72)


def measure_scores(case: Case, seconds: float) -> Row:
    train, test = (part.to_signal(12, 12) for part in (load_pems08 if case.data == "pems08" else load_pems_11160)())
    batch_size = 16 if case.data == "pems08" else 1
    forecaster = Forecaster(case.model)
    forecaster.fit(train, max_time=seconds, batch_size=batch_size, seed=0, enable_progress_bar=False)
    scores = forecaster.evaluate(test).loc["all"]
    return {"MAE": float(scores["mae"]), "RMSE": float(scores["rmse"]), "test windows": test.snapshot_count}


def main() -> None:
    parser = case_parser(__doc__, CASES)
    parser.add_argument("--seconds", type=float, default=180, help="of training for each model")
    arguments = parser.parse_args()
    run(CASES, partial(measure_scores, seconds=arguments.seconds), arguments)


if __name__ == "__main__":
    main()
