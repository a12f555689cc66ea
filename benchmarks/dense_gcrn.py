"""Dense stacked GCRN (Seo et al., ICONIP 2018, model 1) with a linear head: the baseline for speed and memory.

The peepholes rule out `nn.LSTM`. States are stored as [channel, batch * node], so that each gate is contiguous.
Weights are therefore [out, in].
"""

import torch
from torch import Tensor, nn

from benchmarks.dense_autocast import to_autocast_dtype
from benchmarks.dense_ccrnn import uniform
from benchmarks.dense_stgcn import scaled_laplacian


class DenseGCRN(nn.Module):
    """[B, T, N, in_channels] -> [B, horizon, N, out_channels].

    `adjacency[s, t]` is the weight of the edge s -> t. The gates are in the order i, f, c, o.
    """

    laplacian: Tensor

    def __init__(
        self,
        adjacency: Tensor,
        in_channels: int = 1,
        out_channels: int = 1,
        horizon: int = 12,
        hidden: int = 64,
        K: int = 3,
        lambda_max: float = 2.0,
    ) -> None:
        super().__init__()
        self.horizon = horizon
        self.K = K
        self.register_buffer("laplacian", scaled_laplacian(adjacency, lambda_max), persistent=False)
        self.conv_weight = uniform(hidden, K * in_channels, fan_in=K * in_channels)
        self.conv_bias = nn.Parameter(torch.zeros(hidden, 1))
        self.input_weight = uniform(4 * hidden, hidden, fan_in=hidden)
        self.state_weight = uniform(4 * hidden, hidden, fan_in=hidden)
        self.gate_bias = nn.Parameter(torch.zeros(4 * hidden, 1))
        self.peepholes = uniform(3, hidden, 1, fan_in=hidden)
        self.output_weight = uniform(horizon * out_channels, hidden, fan_in=hidden)
        self.output_bias = nn.Parameter(torch.zeros(horizon * out_channels, 1))

    def basis(self, x: Tensor) -> Tensor:
        """The Chebyshev terms of all steps: [B, T, N, F] -> [T, K * F, B * N]."""
        batch, steps, nodes, _ = x.shape
        terms = [x.permute(1, 3, 0, 2).contiguous().view(-1, nodes)]
        transposed = to_autocast_dtype(self.laplacian).T
        for k in range(1, self.K):
            terms.append(terms[0] @ transposed if k == 1 else terms[-2].addmm(terms[-1], transposed, beta=-1, alpha=2))
        return torch.cat([term.view(steps, -1, batch * nodes) for term in terms], dim=1)

    def forward(self, x: Tensor) -> Tensor:
        batch, _, nodes, _ = x.shape
        # Nothing non-linear separates the convolution from the gates, so the gates can read its narrow basis.
        weight = self.input_weight @ self.conv_weight
        bias = torch.addmm(self.gate_bias, self.input_weight, self.conv_bias)
        w_i, w_f, w_o = to_autocast_dtype(self.peepholes)
        state_weight = to_autocast_dtype(self.state_weight)
        first, *later = self.basis(x)

        # The first step starts from zero states.
        i, _, c, o = torch.addmm(bias, weight, first).chunk(4)
        memory = i.sigmoid() * c.tanh()
        h = o.addcmul(w_o, memory).sigmoid_() * memory.tanh()
        for terms in later:
            i, f, c, o = torch.addmm(bias, weight, terms).addmm_(state_weight, h).chunk(4)
            kept = f.addcmul(w_f, memory).sigmoid_() * memory
            memory = kept.addcmul_(i.addcmul(w_i, memory).sigmoid_(), c.tanh())
            h = o.addcmul(w_o, memory).sigmoid_() * memory.tanh()

        out = torch.addmm(self.output_bias, self.output_weight, h)
        return out.view(self.horizon, -1, batch, nodes).permute(2, 0, 3, 1)
