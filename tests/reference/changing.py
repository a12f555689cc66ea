"""Recurrent models on a graph that changes from step to step.

DCRNN, T-GCN, A3T-GCN and GCRN take the cells and parameters of dcrnn.py and recurrent.py. The others are GC-LSTM
(Chen et al., Applied Intelligence 2022), DyGrAE (Taheri et al., WWW Companion 2019) and EvolveGCN (Pareja et al.,
AAAI 2020).

x is [B, T, N, F]. `adjacencies` is a list of T matrices, `W[s, t]` being the weight of the edge s -> t. `present` is
a bool [T, N], or None if no node is ever absent. An absent node keeps its previous state, zero at first, in every
recurrent layer, and the layer above reads that state. Its features and edges are used as given.

`cells` is the parameters of one cell, or a list of them from the bottom layer up. The `*_output` functions return the
top layer's last H, [B, N, C]. Forecasters return [B, horizon, N, F_out]. Unless they say otherwise, their params are
`cell`, given like `cells`, and the head's `W_o` [C, horizon * F_out] and `b_o` [horizon * F_out].

`options` go to the cell: `cell`, `improved` and `add_self_loops` for T-GCN, `normalization` and `lambda_max` for the
Chebyshev cells. A given `lambda_max` serves every step; otherwise each graph has its own.
"""

from functools import partial

import torch

from .chebyshev import cheb_conv, power_or_zero
from .dcrnn import dcgru_cell
from .recurrent import (
    gcn_operator,
    gconv_gru_cell,
    gconv_lstm_cell,
    gcrn_cell,
    linear_head,
    lstm,
    tgcn_cell,
    zero_state,
)

RRELU_SLOPE = (1 / 8 + 1 / 3) / 2
NO_PEEPHOLES = {"w_i": 0, "w_f": 0, "w_o": 0}


def hold(new, old, present):
    """`new` for the nodes of `present` [N] (None for all), `old` for the rest. Both are [..., N, C] or tuples of it."""
    if present is None:
        return new
    if isinstance(new, tuple):
        return tuple(hold(new_part, old_part, present) for new_part, old_part in zip(new, old, strict=True))
    return torch.where(present[:, None], new, old)


def unroll(step, x, adjacencies, present, width, parts=1):
    """One layer's state after each step, for `step(x_t, state, graph_t)`.

    A state is one tensor [B, N, width] if `parts` is 1, and otherwise a tuple of that many.
    """
    zero = zero_state(x[:, 0], width)
    state = zero if parts == 1 else (zero,) * parts
    states = []
    for t, (x_t, graph) in enumerate(zip(x.unbind(1), adjacencies, strict=True)):
        state = hold(step(x_t, state, graph), state, None if present is None else present[t])
        states.append(state)
    return states


def unroll_layers(step, x, adjacencies, cells, present, width_key, parts=1):
    """The top layer's H at every step [B, T, N, C], and the list of every layer's last state.

    The cell is `step(x_t, state, graph_t, params)`, and its width is the last axis of `params[width_key]`.
    """
    last_states = []
    for params in [cells] if isinstance(cells, dict) else cells:
        states = unroll(partial(step, params=params), x, adjacencies, present, params[width_key].shape[-1], parts)
        x = torch.stack([state if parts == 1 else state[0] for state in states], dim=1)
        last_states.append(states[-1])
    return x, last_states


def dcgru_output(x, adjacencies, cells, present=None):
    """A cell has the parameters of `dcrnn.dcgru_cell`."""
    H, _ = unroll_layers(dcgru_cell, x, adjacencies, cells, present, "theta_c")
    return H[:, -1]


def dcrnn(x, adjacencies, params, horizon, present=None, y=None, use_truth=None):
    """The encoder-decoder, with the params, `y` and `use_truth` of `dcrnn.dcrnn`.

    The decoder runs on the last graph, and holds the states of the nodes that are absent from it.
    """
    _, states = unroll_layers(dcgru_cell, x, adjacencies, params["encoder"], present, "theta_c")
    last_present = None if present is None else present[-1]
    signal = zero_state(x[:, 0], params["W_p"].shape[1])
    predictions = []
    for j in range(horizon):
        if j > 0:
            signal = y[:, j - 1] if use_truth is not None and use_truth[j - 1] else predictions[j - 1]
        new_states = []
        for h, cell in zip(states, params["decoder"], strict=True):
            signal = hold(dcgru_cell(signal, h, adjacencies[-1], cell), h, last_present)
            new_states.append(signal)
        states = new_states
        predictions.append(states[-1] @ params["W_p"])
    return torch.stack(predictions, dim=1)


def tgcn_output(x, adjacencies, cells, present=None, **options):
    """A cell has the parameters of `recurrent.tgcn_cell`."""
    H, _ = unroll_layers(partial(tgcn_cell, **options), x, adjacencies, cells, present, "theta_c")
    return H[:, -1]


def tgcn(x, adjacencies, params, horizon, present=None, **options):
    return linear_head(tgcn_output(x, adjacencies, params["cell"], present, **options), params, horizon)


def a3tgcn(x, adjacencies, params, horizon, present=None, **options):
    """The params are those of `recurrent.a3tgcn`. A held state takes part in the attention like any other."""
    H, _ = unroll_layers(partial(tgcn_cell, **options), x, adjacencies, params["cell"], present, "theta_c")
    e = (H @ params["W_1"] + params["b_1"]) @ params["w_2"] + params.get("b_2", 0)
    return linear_head((torch.softmax(e, dim=1) * H).sum(dim=1), params, horizon)


def gconv_gru_output(x, adjacencies, cells, present=None, **options):
    """A cell has the parameters of `recurrent.gconv_gru_cell`."""
    H, _ = unroll_layers(partial(gconv_gru_cell, **options), x, adjacencies, cells, present, "theta_h_h")
    return H[:, -1]


def gconv_gru(x, adjacencies, params, horizon, present=None, **options):
    return linear_head(gconv_gru_output(x, adjacencies, params["cell"], present, **options), params, horizon)


def gconv_lstm_output(x, adjacencies, cells, present=None, **options):
    """A cell has the parameters of `recurrent.gconv_lstm_cell`."""
    H, _ = unroll_layers(partial(gconv_lstm_cell, **options), x, adjacencies, cells, present, "theta_h_c", parts=2)
    return H[:, -1]


def gconv_lstm(x, adjacencies, params, horizon, present=None, **options):
    return linear_head(gconv_lstm_output(x, adjacencies, params["cell"], present, **options), params, horizon)


def gcrn_output(x, adjacencies, cells, present=None, **options):
    """A cell has the parameters of `recurrent.gcrn_cell`."""
    H, _ = unroll_layers(partial(gcrn_cell, **options), x, adjacencies, cells, present, "U_c", parts=2)
    return H[:, -1]


def gcrn(x, adjacencies, params, horizon, present=None, **options):
    return linear_head(gcrn_output(x, adjacencies, params["cell"], present, **options), params, horizon)


def gc_lstm_cell(x, state, W, params, normalization="sym", lambda_max=None):
    """PyG-T's form, in which only H crosses edges: x [..., N, F] and the pair (H, S) -> the new pair.

    params, for each gate g of i, f, c, o: `W_g` [F, C]; `theta_h_g` [K, C, C]; `b_g` [C], None or absent.
    """

    def a(g, h):
        from_state = cheb_conv(h, W, params[f"theta_h_{g}"], params.get(f"b_{g}"), normalization, lambda_max)
        return x @ params[f"W_{g}"] + from_state

    return lstm(a, *state, NO_PEEPHOLES)


def gc_lstm_output(x, adjacencies, cells, present=None, **options):
    """A cell has the parameters of `gc_lstm_cell`."""
    H, _ = unroll_layers(partial(gc_lstm_cell, **options), x, adjacencies, cells, present, "W_c", parts=2)
    return H[:, -1]


def gc_lstm(x, adjacencies, params, horizon, present=None, **options):
    return linear_head(gc_lstm_output(x, adjacencies, params["cell"], present, **options), params, horizon)


def aggregate(x, edge_index, edge_weight, aggr):
    """Each node's aggregate of `weight * x[source]` over its incoming edges, or 0 if it has none. x is [..., N, D].

    `edge_index` is [2, E], and `edge_weight` [E] or None for ones. "mean" divides by the number of listed edges and
    "weighted_mean" by the sum of their weights, with 1/0 = 0. Equal maxima share the gradient evenly.
    """
    if aggr not in ("add", "mean", "max", "weighted_mean"):
        raise ValueError(f"aggr must be 'add', 'mean', 'max' or 'weighted_mean', got {aggr!r}")
    source, target = edge_index
    if edge_weight is None:
        edge_weight = x.new_ones(len(source))
    rows = []
    for node in range(x.shape[-2]):
        weights = edge_weight[target == node]
        messages = weights[:, None] * x[..., source[target == node], :]
        if aggr == "add" or len(weights) == 0:
            rows.append(messages.sum(dim=-2))
        elif aggr == "mean":
            rows.append(messages.mean(dim=-2))
        elif aggr == "max":
            rows.append(messages.amax(dim=-2))
        else:
            rows.append(messages.sum(dim=-2) * power_or_zero(weights.sum(), -1))
    return torch.stack(rows, dim=-2)


def gated_graph_conv(x, edge_index, edge_weight, params, aggr="add"):
    """x [..., N, F], padded with zeros to D >= F channels -> [..., N, D].

    params: `theta` [L, D, D], a matrix per layer. The layers share one GRU in torch's form: for each gate g of r, z, n,
    `W_g` [D, D] for the message, `U_g` [D, D] for the state and `b_g` [D]; and `b_hn` [D], which the reset gate scales.
    """
    h = torch.cat([x, zero_state(x, params["theta"].shape[-1] - x.shape[-1])], dim=-1)
    for theta in params["theta"]:
        m = aggregate(h @ theta, edge_index, edge_weight, aggr)
        r = torch.sigmoid(m @ params["W_r"] + h @ params["U_r"] + params["b_r"])
        z = torch.sigmoid(m @ params["W_z"] + h @ params["U_z"] + params["b_z"])
        n = torch.tanh(m @ params["W_n"] + params["b_n"] + r * (h @ params["U_n"] + params["b_hn"]))
        h = z * h + (1 - z) * n
    return h


def plain_lstm_cell(x, state, params):
    """x [..., N, D] and the pair (H, S) -> the new pair.

    params, for each gate g of i, f, c, o: `W_g` [D, C], `U_g` [C, C], `b_g` [C].
    """
    return lstm(lambda g, h: x @ params[f"W_{g}"] + h @ params[f"U_{g}"] + params[f"b_{g}"], *state, NO_PEEPHOLES)


def dygrae_state(x, graphs, params, present=None, aggr="add"):
    """The per-node encoder's last pair (H, S), each [B, N, C]. `graphs` holds T pairs (edge_index, edge_weight).

    params: `conv`, those of `gated_graph_conv`; `cell`, those of `plain_lstm_cell` or a list of them, in which case
    the pair is the top layer's. The graph layers keep nothing between steps, so presence affects only the LSTM.
    """

    def step(z_t, state, _graph, params):
        return plain_lstm_cell(z_t, state, params)

    z = [gated_graph_conv(x_t, *graph, params["conv"], aggr) for x_t, graph in zip(x.unbind(1), graphs, strict=True)]
    _, last_states = unroll_layers(step, torch.stack(z, dim=1), graphs, params["cell"], present, "U_c", parts=2)
    return last_states[-1]


def dygrae(x, graphs, params, horizon, present=None, aggr="add"):
    """params: those of `dygrae_state`; `W_o` [C, horizon * F_out]; `b_o` [horizon * F_out]."""
    h, _ = dygrae_state(x, graphs, params, present, aggr)
    return linear_head(h, params, horizon)


def summarise(x, p, count, present=None):
    """EvolveGCN-H's input I [F, count], from one sample's x [N, F], the scorer p [F] and `present` [N] or None.

    The columns are the best-scoring present nodes in descending order, the lower index first in a tie. If there are
    too few the last one is repeated, and if there is none I is 0.
    """
    y = x @ p / p.norm()
    candidates = [node for node in range(len(x)) if present is None or present[node]]
    if not candidates:
        return x.new_zeros(len(p), count)
    chosen = sorted(candidates, key=lambda node: -y[node].item())[:count]
    chosen += [chosen[-1]] * (count - len(chosen))
    return torch.stack([x[node] * torch.tanh(y[node]) for node in chosen], dim=1)


def matrix_gru(summary, Q, params):
    """The input I and the weights Q, both [F, C] -> the new Q.

    params, for each gate g of z, r, h: `A_g` [F, F], `U_g` [F, F], `B_g` [F, C]. They multiply from the left.
    """

    def a(g, state):
        return params[f"A_{g}"] @ summary + params[f"U_{g}"] @ state + params[f"B_{g}"]

    Z = torch.sigmoid(a("z", Q))
    R = torch.sigmoid(a("r", Q))
    return (1 - Z) * Q + Z * torch.tanh(a("h", R * Q))


def evolvegcn_layer(x, adjacencies, params, present=None, variant="O", improved=False, add_self_loops=True):
    """The authors' form with RReLU in evaluation mode, [B, T, N, F] -> [B, T, N, C]. Each sample has its own Q.

    params: `Q_0` [F, C]; those of `matrix_gru`; for the variant "H", `p` [F].
    Nodes have no state here: presence only limits the nodes that "H" may choose, and absent ones are embedded too.
    """
    if variant not in ("O", "H"):
        raise ValueError(f"variant must be 'O' or 'H', got {variant!r}")
    samples = []
    for sample in x:
        Q = params["Q_0"]
        outputs = []
        for t, (x_t, W) in enumerate(zip(sample, adjacencies, strict=True)):
            present_t = None if present is None else present[t]
            summary = Q if variant == "O" else summarise(x_t, params["p"], Q.shape[1], present_t)
            Q = matrix_gru(summary, Q, params)
            convolved = gcn_operator(W, improved, add_self_loops) @ x_t @ Q
            outputs.append(torch.where(convolved > 0, convolved, RRELU_SLOPE * convolved))
        samples.append(torch.stack(outputs))
    return torch.stack(samples)


def evolvegcn_embeddings(x, adjacencies, layers, present=None, variant="O", improved=False, add_self_loops=True):
    """The top layer's embeddings [B, T, N, C]. `layers` lists `evolvegcn_layer` parameters from the bottom up."""
    for params in layers:
        x = evolvegcn_layer(x, adjacencies, params, present, variant, improved, add_self_loops)
    return x


def evolvegcn(x, adjacencies, params, horizon, present=None, variant="O", improved=False, add_self_loops=True):
    """A two-layer ReLU network on each node's [embedding_1, x_1, ..., embedding_T, x_T].

    params: `layers`, as for `evolvegcn_embeddings`; `W_1` [T * (C + F), D], `b_1` [D]; `W_o` [D, horizon * F_out],
    `b_o` [horizon * F_out].
    """
    z = evolvegcn_embeddings(x, adjacencies, params["layers"], present, variant, improved, add_self_loops)
    joined = torch.cat([part[:, t] for t in range(x.shape[1]) for part in (z, x)], dim=-1)
    return linear_head(torch.relu(joined @ params["W_1"] + params["b_1"]), params, horizon)
