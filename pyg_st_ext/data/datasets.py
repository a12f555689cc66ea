"""Public data sets."""

import json
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from pyg_st_ext._validation import check_choice
from pyg_st_ext.data.downloads import fetch
from pyg_st_ext.data.series import GraphSeries
from pyg_st_ext.data.simulation import simulate_traffic
from pyg_st_ext.graph import GraphSequence

LOS_LOOP = "lehaifeng/T-GCN/219a2346f5bf68d54d91a948e7a41a08f9edc46b/data/"
PEMS = "guoshnBJTU/ASTGNN/9c2e19b98c4cedf1f35214d8789685b6381b3aad/data/"
PEMS_STARTS = {3: "2018-09-01", 4: "2018-01-01", 7: "2017-05-01", 8: "2016-07-01"}
# Where PyG-T's own loaders find them.
PYGT_BRANCHES = {
    "england_covid.json": "benedekrozemberczki/pytorch_geometric_temporal/master",
    "twitter_tennis_rg17.json": "ferencberes/pytorch_geometric_temporal/developer",
}
# The PEMS road and id lists have none on record; their address names a commit.
CHECKSUMS = {
    "los_speed.csv": "7b732d86ae32b2930595becba28aff39dacbfb2197e250fc0332e1744ce2cbf4",
    "los_adj.csv": "7a6eb41e10677992b5af50f5ab187c6c05c5c3a92cb973950cfddbf857361e76",
    "PEMS03.npz": "b4487154fc9611a3bf9856b0aad34efa610ea8ae",
    "PEMS04.npz": "a1a39eac4b86963b1ac22874fd1cc693eb642cd2",
    "PEMS07.npz": "28c547f80eb8804d3e378168c80f77f82db2680a",
    "PEMS08.npz": "f5f3e84a00417573aa8487fe1e9e8cd13c6026c8",
    "england_covid.json": "497056cc4585b58951fd5cd17554fe0c535f68ea0c907a5b5727ae30e3913450",
    "twitter_tennis_rg17.json": "1f9c3501a96881bbc26c899483c3fce73f36081f2df29d91fcd33c6dc4edf9c8",
}


def los_loop() -> GraphSeries:
    """Los-loop (Zhao et al., 2019): a week of five-minute speeds in mph at 207 sensors in Los Angeles."""
    speed, weights = (_fetch("los_loop", LOS_LOOP + name) for name in ("los_speed.csv", "los_adj.csv"))
    data = GraphSeries.read(speed, weights, header=True, start="2012-03-01", step="5min")
    return GraphSeries(data.values.astype(np.float32), data.graph, times=data.times, node_ids=data.node_ids)


def pems(district: int) -> GraphSeries:
    """PEMS03, 04, 07 or 08 (Caltrans PeMS; Guo et al., 2019): five-minute flow, on undirected 0/1 roads."""
    check_choice("the district", district, PEMS_STARTS)
    name = f"PEMS{district:02}"
    fetched = {
        kind: _fetch(name.lower(), f"{PEMS}{name}/{name}.{kind}")
        for kind in ["npz", "csv", "txt"][: 3 if district == 3 else 2]
    }
    data = GraphSeries.read(fetched["npz"], node_ids=fetched.get("txt"), start=PEMS_STARTS[district], step="5min")
    roads = pd.read_csv(fetched["csv"], usecols=[0, 1]).set_axis(["from", "to"], axis=1)
    flow = pd.DataFrame(data.values[:, :, 0], data.times, data.node_ids)
    return GraphSeries.from_frame(flow, roads, undirected=True)


def england_covid() -> GraphSeries:
    """Daily COVID-19 cases in 129 English regions over 61 days, on each day's graph of journeys.

    From "Transfer Graph Neural Networks for Pandemic Forecasting", as distributed with PyG-T.
    """
    content = _pygt_json("england_covid.json")
    days, by_day = map(str, range(content["time_periods"])), content["edge_mapping"]
    edges, weights = zip(
        *((np.array(by_day["edge_index"][day]).T, by_day["edge_weight"][day]) for day in days), strict=True
    )
    cases = np.array(content["y"], dtype=np.float32)
    return GraphSeries(cases, GraphSequence.from_graphs(edges, weights, cases.shape[1]))


def twitter_tennis() -> GraphSequence:
    """120 graphs of mentions among 1,000 Twitter accounts during Roland-Garros 2017.

    From "Temporal Walk Based Centrality Metric for Graph Streams", as distributed with PyG-T.
    """
    content = _pygt_json("twitter_tennis_rg17.json")
    steps = [content[str(step)] for step in range(content["time_periods"])]
    edges = [np.array(step["edges"]).T for step in steps]
    return GraphSequence.from_graphs(edges, [step["weights"] for step in steps], len(steps[0]["X"]))


DATASETS: dict[str, Callable[[], GraphSeries]] = {
    "los_loop": los_loop,
    **{f"pems{district:02}": partial(pems, district) for district in PEMS_STARTS},
    "england_covid": england_covid,
    "simulated": simulate_traffic,
}


def load_dataset(name: str) -> GraphSeries:
    """`"los_loop"`, `"pems03"`, `"pems04"`, `"pems07"`, `"pems08"`, `"england_covid"` or `"simulated"`."""
    name = name.lower().replace("-", "_")
    check_choice("the data set", name, DATASETS)
    return DATASETS[name]()


def _pygt_json(name: str) -> Any:
    return json.loads(_fetch("pygt", f"{PYGT_BRANCHES[name]}/dataset/{name}").read_bytes())


def _fetch(folder: str, address: str) -> Path:
    return fetch(folder, address, CHECKSUMS.get(address.rpartition("/")[2]))
