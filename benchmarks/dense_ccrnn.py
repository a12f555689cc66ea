"""Dense CCRNN (Ye et al., AAAI 2021) with the authors' sizes: the baseline for speed and memory.

Activations are stored as [channel, batch, node]. Graph products and channel products are then both plain matrix
products, with no transpose between them, and each gate is contiguous. Weights are therefore [out, in].
"""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from benchmarks.dense_autocast import to_autocast_dtype


def uniform(*shape: int, fan_in: int) -> nn.Parameter:
    return nn.Parameter(torch.empty(shape).uniform_(-(fan_in**-0.5), fan_in**-0.5))


def chebyshev_coefficients(K: int) -> Tensor:
    """[K + 1, K + 1]; entry (k, p) is the coefficient of A^p in P_k(A)."""
    coefficients = torch.eye(K + 1)
    for k in range(2, K + 1):
        coefficients[k] = 2 * coefficients[k - 1].roll(1) - coefficients[k - 2]
    return coefficients


class DenseCGC(nn.Module):
    """The coupled graph convolution: [C_in, B, N] -> [C_out, B, N]."""

    coefficients: Tensor

    def __init__(self, nodes: int, in_channels: int, out_channels: int, levels: int, K: int) -> None:
        super().__init__()
        widths = [in_channels] + [out_channels] * (levels - 1)
        self.weights = nn.ParameterList(uniform(K + 1, out_channels, w, fan_in=(K + 1) * w) for w in widths)
        self.biases = nn.ParameterList(uniform(out_channels, 1, fan_in=(K + 1) * w) for w in widths)
        self.attention = uniform(out_channels, 1, nodes, fan_in=nodes * out_channels)
        self.register_buffer("coefficients", chebyshev_coefficients(K), persistent=False)

    def bind(self, graphs: list[Tensor]) -> Callable[[Tensor], Tensor]:
        """The convolution for one forward pass. In `graphs` the column is the target."""
        # With the weights in the power basis, a hop is a bare product.
        powers = [torch.einsum("kp,koi->poi", self.coefficients, weight).unbind() for weight in self.weights]
        layers = list(zip(graphs, powers, self.biases, strict=True))
        attention = to_autocast_dtype(self.attention)

        def convolve(z: Tensor) -> Tensor:
            _, batch, nodes = z.shape
            levels = []
            for graph, weights, bias in layers:
                out = torch.addmm(bias, weights[0], z.view(-1, batch * nodes))
                for weight in weights[1:]:
                    z = z.view(-1, nodes) @ graph
                    out.addmm_(weight, z.view(-1, batch * nodes))
                z = out.view(-1, batch, nodes)
                levels.append(z)
            scores = torch.stack([(level * attention).sum(dim=(0, 2)) for level in levels])
            alphas = to_autocast_dtype(scores.softmax(dim=0)).unsqueeze(-1).unbind()
            out = alphas[0] * levels[0]
            for alpha, level in zip(alphas[1:], levels[1:], strict=True):
                out.addcmul_(alpha, level)
            return out

        return convolve


class DenseCell(nn.Module):
    """The GRU cell: x [C_in, B, N] and a state [hidden, B, N] -> the new state."""

    def __init__(self, nodes: int, in_channels: int, hidden: int, levels: int, K: int) -> None:
        super().__init__()
        self.gates = DenseCGC(nodes, in_channels + hidden, 2 * hidden, levels, K)
        self.candidate = DenseCGC(nodes, in_channels + hidden, hidden, levels, K)

    def bind(self, graphs: list[Tensor]) -> Callable[[Tensor, Tensor], Tensor]:
        gates, candidate = self.gates.bind(graphs), self.candidate.bind(graphs)

        def step(x: Tensor, h: Tensor) -> Tensor:
            reset, update = gates(torch.cat([x, h])).sigmoid_().chunk(2)
            return torch.lerp(candidate(torch.cat([x, reset * h])).tanh_(), h, update)

        return step


class DenseCCRNN(nn.Module):
    """[B, T, N, in_channels] -> [B, horizon, N, out_channels], without teacher forcing.

    The factors are random, since their values do not affect the cost.
    """

    def __init__(
        self,
        nodes: int,
        in_channels: int = 2,
        out_channels: int = 2,
        horizon: int = 12,
        hidden: int = 25,
        rank: int = 50,
        levels: int = 3,
        K: int = 3,
    ) -> None:
        super().__init__()
        rank = min(rank, nodes)
        self.horizon = horizon
        # This scale keeps the norm of the graphs near 1.
        self.factors = nn.Parameter(torch.randn(2, nodes, rank) * nodes**-0.5)
        self.couplings = nn.ModuleList(nn.Linear(rank, rank) for _ in range(levels - 1))
        for coupling in self.couplings:
            nn.init.eye_(coupling.weight)
            nn.init.zeros_(coupling.bias)
        self.encoder = DenseCell(nodes, in_channels, hidden, levels, K)
        self.decoder = DenseCell(nodes, out_channels, hidden, levels, K)
        self.output_weight = uniform(out_channels, hidden, fan_in=hidden)
        self.output_bias = uniform(out_channels, 1, fan_in=hidden)

    def forward(self, x: Tensor) -> Tensor:
        x = to_autocast_dtype(x)
        batch, _, nodes, _ = x.shape
        out_channels, hidden = self.output_weight.shape
        factors = [self.factors]
        for coupling in self.couplings:
            factors.append(coupling(factors[-1]))
        graphs = [sources @ targets.T for targets, sources in factors]
        encode, decode = self.encoder.bind(graphs), self.decoder.bind(graphs)

        h = x.new_zeros(hidden, batch, nodes)
        for x_t in x.permute(1, 3, 0, 2).contiguous():
            h = encode(x_t, h)

        y = x.new_zeros(out_channels, batch, nodes)
        predictions = []
        for _ in range(self.horizon):
            h = decode(y, h)
            y = torch.addmm(self.output_bias, self.output_weight, h.view(hidden, -1)).view(-1, batch, nodes)
            predictions.append(y)
        return torch.stack(predictions).permute(2, 0, 3, 1)
