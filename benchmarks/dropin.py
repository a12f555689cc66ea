"""Time each drop-in layer beside PyG-T's, snapshot by snapshot, with fresh edges: `python -m benchmarks.dropin`."""

from collections.abc import Callable
from functools import partial
from itertools import cycle
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from benchmarks.graphs import GRAPHS, load_graph, stand_in_notes
from benchmarks.harness import PREFIXES, Budget, Side, failures, measure, ratio
from benchmarks.runner import Row, case_parser, run
from benchmarks.task import Contender
from pyg_st_ext.data import england_covid
from pyg_st_ext.data.downloads import data_folder

# The sizes of PyG-T's own examples, but with two hops.
LAGS, WIDTH, K, STEPS, EMBEDDING = 4, 32, 3, 12, 4
BUDGET = Budget(2, 0.7)


class Layer(NamedTuple):
    """The constructor's arguments for a number of nodes, and the shape of `X`, with None for the nodes.

    `few` is the number of snapshots on the large graphs, where PyG-T's N × N matrices leave room and time for few.
    """

    arguments: Callable[[int], tuple[Any, ...]]
    shape: tuple[int | None, ...] = (None, LAGS)
    states: int = 0
    peer_nodes: int = 11_160
    few: int = 4


LAYERS = {
    "GConvGRU": Layer(lambda _: (LAGS, WIDTH, K), states=1),
    "GConvLSTM": Layer(lambda _: (LAGS, WIDTH, K), states=2),
    "GCLSTM": Layer(lambda _: (LAGS, WIDTH, K), states=2),
    "TGCN": Layer(lambda _: (LAGS, WIDTH), states=1),
    "TGCN2": Layer(lambda _: (LAGS, WIDTH, 1), (1, None, LAGS), states=1),
    "A3TGCN": Layer(lambda _: (1, WIDTH, LAGS), (None, 1, LAGS), few=2),
    "A3TGCN2": Layer(lambda _: (1, WIDTH, LAGS, 1), (1, None, 1, LAGS), few=2),
    "AGCRN": Layer(lambda nodes: (nodes, LAGS, WIDTH, 2, EMBEDDING), (1, None, LAGS), states=1),
    "DyGrEncoder": Layer(lambda _: (LAGS, 1, "mean", WIDTH, 1), states=2),
    "EvolveGCNO": Layer(lambda _: (LAGS,)),
    "EvolveGCNH": Layer(lambda nodes: (nodes, LAGS)),
    "STConv": Layer(lambda nodes: (nodes, 1, WIDTH, WIDTH, 3, K), (1, STEPS, None, 1), few=2),
    "DCRNN": Layer(lambda _: (LAGS, WIDTH, K), states=1, few=2),
    "BatchedDCRNN": Layer(lambda _: (1, WIDTH, K), (1, LAGS, None, 1), few=2),
    "ChebConvAttention": Layer(lambda _: (LAGS, WIDTH, K, "sym"), (1, None, LAGS), few=2),
    "ASTGCN": Layer(
        lambda nodes: (2, 1, K, WIDTH, WIDTH, 1, 1, LAGS, nodes, "sym"), (1, None, 1, LAGS), peer_nodes=2000, few=2
    ),
    "MSTGCN": Layer(lambda _: (2, 1, K, WIDTH, WIDTH, 1, 1, LAGS), (1, None, 1, LAGS), few=2),
}


class Case(NamedTuple):
    layer: str
    graph: str
    nodes: int


SIZES = dict(sorted((GRAPHS | {129: "england_covid"}).items()))
CASES = [
    Case(name, graph, nodes) for name in LAYERS for nodes, graph in SIZES.items() if nodes <= LAYERS[name].peer_nodes
]


def snapshots(name: str, nodes: int) -> int:
    """How many one backward pass follows."""
    if nodes < 2000:
        return 50 if nodes < 200 else 20
    return 1 if name == "AGCRN" and nodes > 2000 else LAYERS[name].few


class DenseCells(nn.Module):
    """The floor of `DyGrEncoder`: its GRU and LSTM steps alone, with no graph."""

    def __init__(self, *_: object) -> None:
        super().__init__()
        self.gru, self.lstm = nn.GRUCell(LAGS, LAGS), nn.LSTMCell(LAGS, WIDTH)

    def forward(self, x: Tensor, _: Tensor, __: Tensor, h: Tensor | None = None, c: Tensor | None = None) -> Any:
        from pyg_st_ext.nn.conv.polynomial_conv import Polynomial
        from pyg_st_ext.nn.recurrent.lstm import step_lstm
        from pyg_st_ext.ops.basis import IDENTITY

        lstm = self.lstm
        gates = Polynomial(
            IDENTITY, torch.cat([lstm.weight_ih, lstm.weight_hh], 1).T[None], lstm.bias_ih + lstm.bias_hh
        )
        return step_lstm(gates, None, WIDTH, self.gru(x, x), () if h is None else (h, c))


def graphs_of(graph: str, nodes: int, count: int) -> list[tuple[Tensor, ...]]:
    if graph == "england_covid":
        return [(day.edge_index, day.edge_weight) for day in england_covid().graphs[:count]]
    return [load_graph(graph, nodes)[1:]]


def usual_loop(name: str, side: str, source: str, nodes: int) -> Contender:
    from torch_geometric_temporal.nn import attention, recurrent

    from pyg_st_ext import dropin

    layer = LAYERS[name]
    kind = getattr(dropin, name) if side == "ours" else getattr(recurrent, name, None) or getattr(attention, name)
    model = (DenseCells if side == "floor" else kind)(*layer.arguments(nodes))
    embedding = nn.Embedding(nodes, EMBEDDING)
    nn.init.xavier_uniform_(embedding.weight)
    features = torch.randn(snapshots(name, nodes), *(size or nodes for size in layer.shape)).unbind()
    scores = torch.rand(1, nodes, nodes) if name == "ChebConvAttention" else None
    graphs = graphs_of(source, nodes, len(features))
    arrays = cycle([(edges.numpy(), weights.double().numpy()) for edges, weights in graphs])

    def graph() -> tuple[Tensor, ...]:
        # As a signal makes them.
        edges, weights = next(arrays)
        edge_index, edge_weight = torch.LongTensor(edges), torch.FloatTensor(weights)
        special = {"AGCRN": (embedding.weight,), "ChebConvAttention": (edge_index, scores, edge_weight)}
        return (edge_index,) if name in ("ASTGCN", "MSTGCN") else special.get(name, (edge_index, edge_weight))

    def forward() -> Tensor:
        getattr(model, "reinitialize_weight", tuple)()
        state, outputs = (), []
        for x in features:
            out = model(x, *graph(), *state)
            out = out if isinstance(out, tuple) else (out,)
            state = out[len(out) - layer.states :]
            outputs.append(out[0])
        return torch.stack(outputs)

    return nn.ModuleList([model, embedding]), forward


def result_row(case: Case) -> Row:
    """Milliseconds per snapshot."""
    name, graph, nodes = case
    changes, count = graph == "england_covid", snapshots(name, nodes)
    if changes and not (data_folder() / "pygt").exists():
        return {"note": "not run: the graph is not in $PYG_ST_DATA"}
    sides = ["ours", "PyG-T", *(["floor"] if name == "DyGrEncoder" else [])]
    results = measure({side: Side(partial(usual_loop, name, side, graph, nodes)) for side in sides}, BUDGET)
    row: Row = {"snapshots": count}
    for prefix, kind in PREFIXES.items():
        ms = {side: ratio(getattr(result, kind), count / 1000) for side, result in results.items()}
        figures = {"ms": ms["ours"], "PyG-T ms": ms["PyG-T"], "ratio": ratio(ms["PyG-T"], ms["ours"])}
        row |= {prefix + column: value for column, value in (figures | {"floor ms": ms.get("floor")}).items()}
    return row | {"note": "; ".join(failures(results) + ([] if changes else stand_in_notes(graph, nodes)))}


def main() -> None:
    run(CASES, result_row, case_parser(__doc__, CASES).parse_args())


if __name__ == "__main__":
    main()
