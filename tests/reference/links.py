"""Link scores from GC-LSTM, EvolveGCN and DyGrAE, on the encoders of changing.py.

Nothing is batched: x is [T, N, F]. `adjacencies`, `graphs` and `present` are as in changing.py.
Logits are dense [N, N], the row being the source and the column the target. Loops and absent nodes are scored too.
"""

import torch

from .changing import dygrae_state, evolvegcn_embeddings, gc_lstm_output, plain_lstm_cell


def gc_lstm(x, adjacencies, params, present=None, normalization="sym", lambda_max=None):
    """Logits [N, N]. The input at step t is [A_t, X_t], where A_t[s, u] is 1 if W_t[s, u] is not 0. F may be 0.

    The Chebyshev filter of step t uses W_t with its weights.
    params: `cell`, those of `changing.gc_lstm_cell` or a list of them, the bottom layer's `W_g` being [N + F, C] with
    the rows for A_t first; `W_d` [C, N]; `b_d` [N].
    """
    A = torch.stack([W != 0 for W in adjacencies]).to(x.dtype)
    joined = torch.cat([A, x], dim=-1)[None]
    (h,) = gc_lstm_output(
        joined, adjacencies, params["cell"], present, normalization=normalization, lambda_max=lambda_max
    )
    return h @ params["W_d"] + params["b_d"]


def evolvegcn(x, adjacencies, params, present=None, variant="O", improved=False, add_self_loops=True):
    """Logits [N, N] from a two-layer ReLU network on the last embeddings of a pair, [z_source, z_target].

    params: `layers`, as for `changing.evolvegcn_embeddings`; `W_1` [2C, D], the rows for the source first; `b_1` [D];
    `w_2` [D, 1]; `b_2` [1].
    """
    z = evolvegcn_embeddings(x[None], adjacencies, params["layers"], present, variant, improved, add_self_loops)[0, -1]
    pairs = torch.stack([torch.stack([torch.cat([source, target]) for target in z]) for source in z])
    return (torch.relu(pairs @ params["W_1"] + params["b_1"]) @ params["w_2"] + params["b_2"])[..., 0]


def dygrae(x, graphs, params, present=None, aggr="add"):
    """The autoencoder's logits for every graph of the window, [T, N, N] in time order.

    The decoder is this project's design. It starts from the encoder's last (H, S), reads that H at every step and
    ignores presence. Its outputs D give the graphs from the last to the first, each as (D W_s)(D W_t)^T + b.

    params: `conv` and `cell`, as for `changing.dygrae_state`; `decoder`, those of `changing.plain_lstm_cell` with
    `W_g` [C, C]; `W_s` [C, R]; `W_t` [C, R]; `b`, a scalar or [1].
    """
    (code,), (memory,) = dygrae_state(x[None], graphs, params, present, aggr)
    D = code
    logits = []
    for _ in graphs:
        D, memory = plain_lstm_cell(code, (D, memory), params["decoder"])
        logits.append((D @ params["W_s"]) @ (D @ params["W_t"]).T + params["b"])
    return torch.stack(logits[::-1])
