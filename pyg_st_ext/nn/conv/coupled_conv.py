"""CCRNN's coupled layer-wise convolution, exactly, without an N × N matrix.

Every level's graph is `P S_m Qᵀ` for the same `P = [E1, 1]` and `Q = [E2, 1]`, and no activation lies between levels.
So level `m` is `Z G_m + P H_m`: nodes send to `rank + 1` hubs once, all levels run on the hubs, and hubs send back.
"""

from collections.abc import Callable
from itertools import accumulate

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from pyg_st_ext._validation import check_counts, check_features
from pyg_st_ext.nn.conv.base import LearnedGraph, from_node_major, to_node_major
from pyg_st_ext.nn.transductive import TransductiveModule
from pyg_st_ext.ops.basis import compute_chebyshev_terms
from pyg_st_ext.ops.dense_basis import SamplesLastConv, multiply_stack, prefers_samples_last, stack_chebyshev_terms
from pyg_st_ext.ops.modes import has_saved_tensor_hooks, is_compiling

NODES_AT_FULL_SCALE = 250
# The effective learning rate of the graphs and the attention, relative to the other weights.
LEARNING_RATE_SCALE = 0.02


class LowRankGraphs(LearnedGraph):
    """The graphs `left @ core @ rightᵀ`, one for each of `cores`."""

    def __init__(self, left: Tensor, right: Tensor, cores: list[Tensor]) -> None:
        self.left, self.right, self.cores, self.num_nodes = left, right, cores, len(left)
        self.senders, self.gram = right.T.contiguous(), right.T @ left
        self._stacks: dict[int, list[Tensor]] = {}

    def get_stacks(self, K: int) -> list[Tensor]:
        """Return each graph's `K` Chebyshev polynomials as one dense matrix, which all convolutions of a pass share."""
        # Only a result with an ordinary autograd graph serves other callers.
        is_shared = not is_compiling() and torch.is_grad_enabled() and not has_saved_tensor_hooks()
        cache = self._stacks if is_shared else {}
        if K not in cache:
            cache[K] = [stack_chebyshev_terms(self.left @ core @ self.senders, K) for core in self.cores]
        return cache[K]


class CoupledGraphs(TransductiveModule):
    """The learned graphs `A_m = η E1_m E2_mᵀ`, with `E_{m+1} = E_m (I + ρ W_m) + b_m` for both factors.

    The constants `ρ` and `η = ρ² min(1, 250 / N)` only rescale the parameters. Adam moves every entry by about its
    learning rate, which would otherwise blow up the graphs' norms, and the more so the larger `N`. The factors start at
    random; :meth:`start_from` takes those of :func:`generate_graph`.

    Args:
        num_nodes: `N`.
        rank: The width of `E1` and `E2`; at most `N`.
        num_levels: The number of graphs.
    """

    def __init__(self, num_nodes: int, rank: int, num_levels: int) -> None:
        super().__init__()
        check_counts(num_nodes=num_nodes, rank=rank, num_levels=num_levels)
        self.node_axes = {"E1": 0, "E2": 0}
        self.scale = LEARNING_RATE_SCALE**2 * min(1, NODES_AT_FULL_SCALE / num_nodes)
        self.E1, self.E2 = (nn.Parameter(torch.empty(num_nodes, min(rank, num_nodes))) for _ in range(2))
        self.W = nn.Parameter(torch.empty(num_levels - 1, self.E1.size(1), self.E1.size(1)))
        self.b = nn.Parameter(torch.empty(num_levels - 1, self.E1.size(1)))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        for factor in (self.E1, self.E2):
            nn.init.normal_(factor, std=0.5 * (self.scale * len(factor)) ** -0.5)
        nn.init.zeros_(self.W)
        nn.init.zeros_(self.b)

    def start_from(self, left: Tensor, right: Tensor) -> None:
        """Make the first graph `left @ rightᵀ`."""
        for factor, value in ((self.E1, left), (self.E2, right)):
            if value.shape != factor.shape:
                raise ValueError(f"Expected factors of shape {list(factor.shape)}, got {list(value.shape)}.")
            factor.detach().copy_(value / self.scale**0.5)

    def forward(self) -> LowRankGraphs:
        rank = self.E1.size(1)
        mixings = [torch.eye(rank + 1, rank, dtype=self.E1.dtype, device=self.E1.device)]
        for weight, bias in zip(self.W, self.b, strict=True):
            mixings.append(mixings[-1] + LEARNING_RATE_SCALE * mixings[-1] @ weight + pad(bias[None], (0, 0, rank, 0)))
        left, right = (pad(factor, (0, 1), value=1) for factor in (self.E1, self.E2))
        return LowRankGraphs(left, right, [self.scale * mixing @ mixing.T for mixing in mixings])


class CoupledConv(TransductiveModule):
    """The convolution of Ye et al., "Coupled Layer-wise Graph Convolution for Transportation Demand Prediction"
    (AAAI 2021), with the Chebyshev recursion of the authors' code.

        Z_{m+1} = Σ_{k=0..K} T_k(A_m) Z_m θ_{m,k} + c_m    Y = Σ_m softmax_m(⟨Z_m, w⟩) Z_m

    `w` is stored rescaled, like the graphs. It needs no edges. Time and memory are linear in `N`, and the products
    per node do not grow with `K` or the levels.

    Args:
        in_channels: Input width.
        out_channels: Width of every level.
        num_nodes: For the attention's `w`.
        K: The highest order, so there are `K + 1` terms.
        num_levels: As in its :class:`CoupledGraphs`.

    Shapes:
        `[..., N, in_channels]` and the result of a :class:`CoupledGraphs` to `[..., N, out_channels]`.
    """

    def __init__(self, in_channels: int, out_channels: int, num_nodes: int, K: int = 3, num_levels: int = 3) -> None:
        super().__init__()
        check_counts(in_channels=in_channels, out_channels=out_channels, K=K, num_levels=num_levels)
        self.node_axes = {"attention": 0}
        self.in_channels, self.scale = in_channels, LEARNING_RATE_SCALE * min(1, NODES_AT_FULL_SCALE / num_nodes)
        widths = [in_channels] + [out_channels] * (num_levels - 1)
        self.weights = nn.ParameterList(torch.empty(K + 1, width, out_channels) for width in widths)
        self.biases = nn.Parameter(torch.empty(num_levels, out_channels))
        self.attention = nn.Parameter(torch.empty(num_nodes, out_channels))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        for weight, bias in zip(self.weights, self.biases.detach(), strict=True):
            bound = (weight.size(0) * weight.size(1)) ** -0.5
            nn.init.uniform_(weight, -bound, bound)
            nn.init.uniform_(bias, -bound, bound)
        nn.init.uniform_(self.attention, -(self.attention.numel() ** -0.5), self.attention.numel() ** -0.5)

    def precompute(self, graphs: LowRankGraphs, batch_size: int = 1) -> Callable[[Tensor], Tensor]:
        if (graphs.num_nodes, len(graphs.cores)) != (len(self.attention), len(self.weights)):
            raise ValueError(
                f"Expected {len(self.weights)} graphs of {len(self.attention)} nodes, "
                f"got {len(graphs.cores)} of {graphs.num_nodes}."
            )
        # At full rank there are more hubs than nodes. On a GPU, the hubs' many small products are bound by launches.
        if len(graphs.gram) > graphs.num_nodes or prefers_samples_last(graphs.num_nodes, graphs.left):
            return _bind_dense(self, graphs)
        return PrecomputedConv(self, graphs)

    def forward(self, x: Tensor, graphs: LowRankGraphs) -> Tensor:
        check_features(x, self.in_channels)
        graphs.check_nodes(x)
        return from_node_major(self.precompute(graphs)(to_node_major(x)))


def _bind_dense(conv: CoupledConv, graphs: LowRankGraphs) -> SamplesLastConv:
    """Return the convolution for one pass, on each level's dense `A_m`.

    Every level has a further channel of 1, whose weight in the next level's `T_0` term is that level's bias.
    """
    term_count = len(conv.weights[0])
    first_bias, *biases = pad(conv.biases, (0, 1), value=1).unbind()
    thetas = [pad(theta, (0, 1)) for theta in conv.weights]
    for level, bias in enumerate(biases, start=1):
        thetas[level] = torch.cat([thetas[level], pad(bias[None], (0, 0, 0, term_count - 1))[:, None]], dim=1)
    layers = list(zip(graphs.get_stacks(term_count), [theta.flatten(0, 1).T for theta in thetas], strict=True))
    attention = (conv.scale * conv.attention)[..., None]

    def convolve(x: Tensor) -> Tensor:
        levels: list[Tensor] = []
        for stack, theta in layers:
            out = _multiply_samples(theta, multiply_stack(stack, levels[-1] if levels else x))
            levels.append(out if levels else out + first_bias[:, None].to(out.dtype))
        stacked = torch.stack([level[:, :-1] for level in levels])
        alpha = (stacked * attention).sum((1, 2), keepdim=True).softmax(dim=0)
        return (alpha * stacked).sum(0)

    return SamplesLastConv(convolve)


class PrecomputedConv:
    """The convolution for one pass, with all that does not depend on the features. Hub features are `[B, hubs, C]`."""

    def __init__(self, conv: CoupledConv, graphs: LowRankGraphs) -> None:
        self.graphs, hubs = graphs, len(graphs.gram)
        self.orders = [_compute_hub_polynomials(core, graphs.gram, len(conv.weights[0])) for core in graphs.cores]
        self.thetas = [theta[1:].flatten(0, 1) for theta in conv.weights]
        # T_k(A) holds the identity with the factor T_k(0): 1, 0, −1, 0, 1, ...
        self.direct = [theta[::4].sum(0) - theta[2::4].sum(0) for theta in conv.weights]
        # The last hub sends 1 to every node, so it carries the bias.
        self.biases = pad(conv.biases[:, None], (0, 0, hubs - 1, 0)).unbind()
        self.cumulative = torch.stack(list(accumulate(self.direct, torch.matmul)))
        attention = conv.scale * conv.attention
        self.node_scores = torch.einsum("no,mio->mni", attention, self.cumulative).flatten(1)
        self.hub_scores = (graphs.left.T @ attention).flatten()

    def __call__(self, x: Tensor) -> Tensor:
        z = x.view(len(x), -1, x.size(-1)).transpose(0, 1).contiguous()
        levels = torch.stack(self._compute_levels(_multiply_samples(self.graphs.senders, z)), dim=1).flatten(2)
        scores = levels @ self.hub_scores + z.flatten(1) @ self.node_scores.T
        alpha = scores.softmax(dim=1).to(z.dtype)
        hub_output = torch.bmm(alpha[:, None], levels).view(len(z), -1, self.cumulative.size(2))
        node_weight = torch.tensordot(alpha, self.cumulative.to(z.dtype), dims=1)
        out = torch.baddbmm(_multiply_samples(self.graphs.left, hub_output), z, node_weight)
        return out.transpose(0, 1).reshape(*x.shape[:-1], -1)

    def _compute_levels(self, hub_input: Tensor) -> list[Tensor]:
        """Each `H_m`, from `Qᵀ Z`."""
        levels: list[Tensor] = []
        for orders, theta, direct, bias in zip(self.orders, self.thetas, self.direct, self.biases, strict=True):
            # Each hub's orders are adjacent, so one product applies all their weights.
            terms = _multiply_samples(orders, hub_input).view(*hub_input.shape[:2], -1)
            update = terms @ theta + bias.to(terms.dtype)
            levels.append(levels[-1] @ direct + update if levels else update)
            if len(levels) < len(self.thetas):
                hub_input = _multiply_samples(self.graphs.gram, update) + hub_input @ direct
        return levels


def _multiply_samples(matrix: Tensor, samples: Tensor) -> Tensor:
    """`matrix @ samples`, for which `matmul` would copy the samples into another order."""
    return torch.bmm(matrix.expand(len(samples), -1, -1), samples)


def _compute_hub_polynomials(core: Tensor, gram: Tensor, count: int) -> Tensor:
    """`R_1` to `R_K`, with their rows interleaved, where `T_k(P S Qᵀ) = T_k(0) I + P R_k Qᵀ`."""
    identity = torch.eye(len(core), dtype=core.dtype, device=core.device)
    zero = torch.zeros_like(identity)

    def multiply(term: Tensor) -> Tensor:
        return torch.stack([zero, core @ (term[0] + gram @ term[1])])

    terms = compute_chebyshev_terms(torch.stack([identity, zero]), multiply, count)[1:]
    return torch.stack([term[1] for term in terms], dim=1).flatten(0, 1)
