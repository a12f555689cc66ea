"""The peers, at our models' sizes. Each gets its fastest documented form, prepared outside the timing."""

from functools import partial

import torch
from torch import Tensor, nn
from torch.nn.functional import rrelu
from torch_geometric.nn.conv.gcn_conv import gcn_norm
from torch_geometric.utils import to_torch_csr_tensor

from benchmarks.dense_agcrn import DenseAGCRN
from benchmarks.dense_astgcn import DenseASTGCN
from benchmarks.dense_ccrnn import DenseCCRNN
from benchmarks.dense_dcrnn import DenseDCRNN
from benchmarks.dense_dgcn import DenseDGCN
from benchmarks.dense_gcrn import DenseGCRN
from benchmarks.dense_pdformer import DensePDFormer
from benchmarks.dense_staeformer import DenseSTAEformer
from benchmarks.dense_stgcn import DenseSTGCN
from benchmarks.dense_stsgcn import DenseSTSGCN
from benchmarks.seq2seq import Seq2Seq
from benchmarks.task import HOPS, STEPS, Contender, Task


def _adj_t(task: Task) -> object:
    from torch_sparse import SparseTensor

    return SparseTensor.from_edge_index(task.edge_index, task.edge_weight, (task.nodes, task.nodes)).t()


def _batch_graphs(task: Task, csr: bool = False) -> tuple[Tensor, Tensor | None]:
    """PyG's disjoint-union batch, as `edge_index` and `edge_weight`, or as a CSR `adj_t` and None."""
    edge_index = torch.cat([task.edge_index + sample * task.nodes for sample in range(len(task.x))], dim=1)
    edge_weight = task.edge_weight.repeat(len(task.x))
    if csr:
        return to_torch_csr_tensor(edge_index.flip(0), edge_weight, len(task.x) * task.nodes), None
    return edge_index, edge_weight


def tsl_dcgru(task: Task) -> Contender:
    from tsl.nn.blocks.encoders import DCRNN

    encoder = DCRNN(task.channels, task.hidden(), k=HOPS, return_only_last_state=True)
    adj_t = _adj_t(task)
    return encoder, lambda: encoder(task.x, adj_t, cache_support=True)


def tsl_dcrnn(task: Task) -> Contender:
    """tsl's own `DCRNNModel` has no recurrent decoder, so the paper's model is made of its cells."""
    from tsl.nn.layers.recurrent import DCRNNCell

    model = Seq2Seq(partial(DCRNNCell, k=HOPS), task.channels, task.hidden())
    return _on(model, task.x, _adj_t(task), cache_support=True)


def pygt_dcgru(task: Task) -> Contender:
    from torch_geometric_temporal.nn.recurrent import BatchedDCRNN

    encoder = BatchedDCRNN(task.channels, task.hidden(), HOPS + 1)
    return encoder, lambda: encoder(*task.inputs)[:, -1]


def pygt_dcrnn(task: Task) -> Contender:
    """`BatchedDCRNN` takes no initial state, so the paper's model is made of its gates, on a disjoint-union batch."""
    from torch_geometric_temporal.nn.recurrent import BatchedDCRNN

    class Cell(BatchedDCRNN):
        def forward(self, x: Tensor, h: Tensor, *graph: Tensor) -> Tensor:
            x, h = x.squeeze(0), h.squeeze(0)
            cached = self._cached_idx
            update = self._calculate_update_gate(x, *graph, h, cached)
            reset = self._calculate_reset_gate(x, *graph, h, cached)
            candidate = self._calculate_candidate_state(x, *graph, h, reset, cached)
            self._cached_idx = True
            return self._calculate_hidden_state(update, h, candidate)[None]

    model = Seq2Seq(partial(Cell, K=HOPS + 1), task.channels, task.hidden())
    return _on(model, task.x.transpose(0, 1).flatten(1, 2)[None], *_batch_graphs(task))


def tsl_agcrn(task: Task) -> Contender:
    from tsl.nn.blocks.encoders import AGCRN

    encoder = AGCRN(task.channels, 10, task.hidden(), task.nodes, n_layers=2, return_only_last_state=True)
    head = nn.Linear(task.hidden(), STEPS)
    return nn.ModuleList([encoder, head]), lambda: head(encoder(task.x))


def pygt_agcrn(task: Task) -> Contender:
    from torch_geometric_temporal.nn.recurrent import AGCRN

    first, second = (AGCRN(task.nodes, width, task.hidden(), 2, 10) for width in (task.channels, task.hidden()))
    embedding, head = nn.Embedding(task.nodes, 10), nn.Linear(task.hidden(), STEPS)
    nn.init.xavier_uniform_(embedding.weight)

    def forward() -> Tensor:
        below = above = task.x.new_zeros(len(task.x), task.nodes, task.hidden())
        for x in task.x.unbind(1):
            below = first(x, embedding.weight, below)
            above = second(below, embedding.weight, above)
        return head(above)

    return nn.ModuleList([first, second, embedding, head]), forward


def pygt_astgcn(task: Task) -> Contender:
    from torch_geometric_temporal.nn.attention import ASTGCN

    # Without "sym" it would search for an eigenvalue in every call.
    model = ASTGCN(
        2, task.channels, HOPS + 1, task.hidden(), task.hidden(), 1, STEPS, task.steps, task.nodes, normalization="sym"
    )
    x = task.x.permute(0, 2, 3, 1).contiguous()
    return model, lambda: model(x, task.edge_index)


def pygt_mstgcn(task: Task) -> Contender:
    from torch_geometric_temporal.nn.attention import MSTGCN

    model = MSTGCN(2, task.channels, HOPS + 1, task.hidden(), task.hidden(), 1, STEPS, task.steps)
    x = task.x.permute(0, 2, 3, 1).contiguous()
    return model, lambda: model(x, task.edge_index)


def pygt_a3tgcn(task: Task) -> Contender:
    from torch_geometric_temporal.nn.recurrent import A3TGCN2

    layer = A3TGCN2(task.channels, task.hidden(), task.steps, len(task.x), cached=True)
    head = nn.Linear(task.hidden(), STEPS)
    x = task.x.permute(0, 2, 3, 1).contiguous()
    # Without a state, it would allocate one on the host for every step.
    state = x.new_zeros(len(x), task.nodes, task.hidden())
    return nn.ModuleList([layer, head]), lambda: head(layer(x, task.edge_index, task.edge_weight, state))


def pygt_union_a3tgcn(task: Task, csr: bool = False) -> Contender:
    from torch_geometric_temporal.nn.recurrent import A3TGCN

    layer = A3TGCN(task.channels, task.hidden(), task.steps, cached=True)
    head = nn.Linear(task.hidden(), STEPS)
    x = task.x.permute(0, 2, 3, 1).flatten(0, 1).contiguous()
    inputs = x, *_batch_graphs(task, csr), x.new_zeros(len(x), task.hidden())
    return nn.ModuleList([layer, head]), lambda: head(layer(*inputs))


def pygt_cell(name: str, task: Task) -> Contender:
    """A cell run over the steps with the whole batch at once, and a linear head."""
    from torch_geometric_temporal.nn import recurrent

    options = {"batch_size": len(task.x), "cached": True} if name == "TGCN2" else {"K": HOPS + 1}
    cell, head = getattr(recurrent, name)(task.channels, task.hidden(), **options), nn.Linear(task.hidden(), STEPS)

    def forward() -> Tensor:
        state = (task.x.new_zeros(len(task.x), task.nodes, task.hidden()),) * (2 if name.endswith("LSTM") else 1)
        for x in task.x.unbind(1):
            state = cell(x, task.edge_index, task.edge_weight, *state)
            state = state if isinstance(state, tuple) else (state,)
        return head(state[0])

    return nn.ModuleList([cell, head]), forward


def pygt_union_cell(name: str, task: Task, csr: bool = False) -> Contender:
    """As `pygt_cell`, on a disjoint-union batch. Only `TGCN` takes a CSR adjacency."""
    from torch_geometric_temporal.nn import recurrent

    options = {"cached": True} if name == "TGCN" else {"K": HOPS + 1}
    cell = getattr(recurrent, name)(task.channels, task.hidden(), **options)
    head = nn.Linear(task.hidden(), STEPS)
    graph = _batch_graphs(task, csr)
    steps = task.x.transpose(0, 1).flatten(1, 2)

    def forward() -> Tensor:
        state = (steps.new_zeros(steps.size(1), task.hidden()),) * (2 if name.endswith("LSTM") else 1)
        for x in steps:
            state = cell(x, *graph, *state)
            state = state if isinstance(state, tuple) else (state,)
        return head(state[0])

    return nn.ModuleList([cell, head]), forward


def pygt_dygrae(task: Task, csr: bool = False) -> Contender:
    """It takes no batch axis, so the samples are one graph of many copies."""
    from torch_geometric_temporal.nn.recurrent import DyGrEncoder

    layer, head = DyGrEncoder(16, 2, "mean", task.hidden(), 1), nn.Linear(task.hidden(), STEPS)
    graph = _batch_graphs(task, csr)

    def forward() -> Tensor:
        state: list[Tensor] = []
        for x in task.x.unbind(1):
            out, *state = layer(x.flatten(0, 1), *graph, *state)
        return head(out)

    return nn.ModuleList([layer, head]), forward


def pygt_evolvegcn(task: Task, top_nodes: bool = False, normalize: bool = True) -> Contender:
    """Its layers keep their width, so a linear map follows the first. -H takes one sample at a time.

    Without `normalize`, the graph is normalized once, outside the timing.
    """
    from torch_geometric_temporal.nn.recurrent import EvolveGCNH, EvolveGCNO

    channels, width = task.channels, task.hidden(32)
    # One node too many keeps the rounding of -H's ratio from crashing it.
    build_layer = partial(EvolveGCNH, task.nodes + 1) if top_nodes else EvolveGCNO
    first, second = (build_layer(size, normalize=normalize) for size in (channels, width))
    graph = task.inputs[1:] if normalize else gcn_norm(task.edge_index, task.edge_weight, task.nodes)
    widen, head = (
        nn.Linear(channels, width),
        nn.Sequential(nn.Linear(task.steps * (width + channels), width), nn.ReLU(), nn.Linear(width, STEPS)),
    )

    def forecast(steps: Tensor) -> Tensor:
        first.reinitialize_weight()
        second.reinitialize_weight()
        read = []
        for x in steps:
            hidden = rrelu(widen(first(x, *graph)), training=head.training)
            read += [rrelu(second(hidden, *graph), training=head.training), x]
        return head(torch.cat(read, dim=-1))

    modules = nn.ModuleList([first, second, widen, head])
    return modules, lambda: torch.stack(list(map(forecast, task.x))) if top_nodes else forecast(task.x.transpose(0, 1))


def dense_stsgcn(task: Task, mask: bool = True) -> Contender:
    return _on(DenseSTSGCN(task.adjacency(), task.channels, task.steps, STEPS, mask, task.hidden()), task.x)


def dense_dcrnn(task: Task) -> Contender:
    return _on(DenseDCRNN(task.adjacency(), task.channels, task.hidden()), task.x)


def dense_agcrn(task: Task) -> Contender:
    return _on(DenseAGCRN(task.nodes, task.channels, task.hidden()), task.x)


def dense_astgcn(task: Task) -> Contender:
    return _on(DenseASTGCN(task.adjacency(), task.channels, task.steps, task.hidden()), task.x)


def dense_stgcn(task: Task) -> Contender:
    width = task.hidden(32)
    widths = (width, 2 * width), (width, 4 * width)
    return _on(DenseSTGCN(task.adjacency(), task.channels, window=task.steps, widths=widths), task.x)


def dense_gcrn(task: Task) -> Contender:
    return _on(DenseGCRN(task.adjacency(), task.channels, hidden=task.hidden()), task.x)


def dense_dgcn(task: Task) -> Contender:
    return _on(DenseDGCN(task.adjacency()), task.x)


def dense_ccrnn(task: Task) -> Contender:
    return _on(DenseCCRNN(task.nodes, task.channels, hidden=task.hidden(25)), task.x)


def dense_staeformer(task: Task) -> Contender:
    return _on(DenseSTAEformer(task.nodes, window=task.steps), task.x, task.calendar())


def dense_pdformer(task: Task) -> Contender:
    """Its cost does not depend on what the masks, features and patterns hold."""
    near = (task.adjacency() > 0).fill_diagonal_(True)
    model = DensePDFormer(near, near, torch.randn(task.nodes, 8), torch.randn(16, 3, 1), window=task.steps)
    return _on(model, task.x, task.calendar())


def _on(model: nn.Module, *inputs: object, **options: object) -> Contender:
    return model, lambda: model(*inputs, **options)
