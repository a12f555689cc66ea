"""Each piece of work, with our implementation and its peers. Ours get plain edge tensors in every call."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch

from benchmarks import peers
from benchmarks.graphs import load_graph
from benchmarks.series import random_series
from benchmarks.task import HOPS, STEPS, STEPS_PER_DAY, Contender, Task
from pyg_st_ext import build_model
from pyg_st_ext.models import list_models, model_class
from pyg_st_ext.nn import DiffusionConv, GraphGRU

type Builder = Callable[[Task], Contender]
TRAINABLE = [name for name in list_models() if name not in ("last", "average")]


class Work(NamedTuple):
    """Beyond `peer_nodes` all peers need too much memory or time, and beyond `dense_nodes` the dense one.

    Below `least_peer_nodes` they cannot run.
    """

    ours: Builder
    peers: dict[str, Builder]
    peer_nodes: int = 11_160
    steps: int = STEPS
    channels: int = 1
    dense_nodes: int = 11_160
    least_peer_nodes: int = 1

    def peers_at(self, nodes: int) -> dict[str, Builder]:
        return {
            name: build
            for name, build in self.peers.items()
            if self.least_peer_nodes <= nodes <= self.peer_nodes and (name != "dense" or nodes <= self.dense_nodes)
        }


def on_random_inputs(build: Builder, graph: str, shape: tuple[int, ...], width: int | None = None) -> Contender:
    """`shape` is `[B, T, N, F]`."""
    return build(Task(torch.randn(shape), *load_graph(graph, shape[2])[1:], width))


def our_dcgru(task: Task) -> Contender:
    encoder = GraphGRU(task.channels, task.hidden(), partial(DiffusionConv, K=HOPS + 1))
    return encoder, lambda: encoder(*task.inputs)[-1]


def our_model(name: str, task: Task, targets: int = 1, **options: Any) -> Contender:
    """It forecasts the first `targets` channels, as its peers do; the others are covariates."""
    steps = STEPS_PER_DAY if model_class(name).uses_history else STEPS
    series = random_series((steps, task.nodes, task.channels), task.edge_index, task.edge_weight, targets)
    sizes = {"window": task.steps} | ({"hidden_channels": task.width} if task.width else {})
    model = build_model(name, series, **sizes | options)
    calendar = task.calendar() if model.uses_calendar else None
    return model, lambda: model(*task.inputs, calendar=calendar)


def ours(name: str, **options: object) -> Builder:
    return partial(our_model, name, **options)


WORKS = {
    "DCGRU encoder": Work(our_dcgru, {"tsl": peers.tsl_dcgru, "PyG-T": peers.pygt_dcgru}, channels=2),
    "DCRNN": Work(ours("dcrnn"), {"tsl": peers.tsl_dcrnn, "dense": peers.dense_dcrnn}, dense_nodes=2000),
    "ASTGCN": Work(ours("astgcn"), {"PyG-T": peers.pygt_astgcn, "dense": peers.dense_astgcn}, 2000),
    "MSTGCN": Work(ours("mstgcn"), {"PyG-T": peers.pygt_mstgcn}),
    "STSGCN": Work(ours("stsgcn"), {"dense": peers.dense_stsgcn}, 2000),
    "STSGCN, no mask": Work(ours("stsgcn", mask=False), {"dense": partial(peers.dense_stsgcn, mask=False)}, 2000),
    "DGCN": Work(ours("dgcn", window=24, daily=1, weekly=2), {"dense": peers.dense_dgcn}, 207, steps=60),
    "CCRNN": Work(ours("ccrnn", targets=2), {"dense": peers.dense_ccrnn}, 2000, channels=2),
    "STGCN": Work(ours("stgcn"), {"dense": peers.dense_stgcn}),
    "AGCRN": Work(ours("agcrn"), {"PyG-T": peers.pygt_agcrn, "tsl": peers.tsl_agcrn}, 2000),
    "STAEformer": Work(ours("staeformer"), {"dense": peers.dense_staeformer}, 2000),
    "PDFormer": Work(ours("pdformer"), {"dense": peers.dense_pdformer}, 2000),
    "T-GCN": Work(ours("tgcn"), {"PyG-T": partial(peers.pygt_cell, "TGCN2")}),
    "A3T-GCN": Work(ours("a3tgcn"), {"PyG-T": peers.pygt_a3tgcn}),
    "GConvGRU": Work(ours("gconvgru"), {"PyG-T": partial(peers.pygt_cell, "GConvGRU")}),
    "GConvLSTM": Work(ours("gconvlstm"), {"PyG-T": partial(peers.pygt_cell, "GConvLSTM")}),
    "GCRN": Work(ours("gcrn"), {"dense": peers.dense_gcrn}),
    "GC-LSTM": Work(ours("gclstm"), {"PyG-T": partial(peers.pygt_cell, "GCLSTM")}),
    "DyGrAE": Work(ours("dygrae"), {"PyG-T": peers.pygt_dygrae}),
    "EvolveGCN-O": Work(ours("evolvegcno"), {"PyG-T": peers.pygt_evolvegcn}),
    # PyG-T's selects as many nodes as it has channels.
    "EvolveGCN-H": Work(
        ours("evolvegcnh"), {"PyG-T": partial(peers.pygt_evolvegcn, top_nodes=True)}, least_peer_nodes=32
    ),
    "STID": Work(ours("stid"), {}),
}
