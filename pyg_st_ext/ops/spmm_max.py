"""Maximum aggregation of weighted messages."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from pyg_st_ext.ops.config import get_thresholds
from pyg_st_ext.ops.dispatch import Operator

MAX_MODE = 2


def compute_spmm_max(x: Tensor, rowptr: Tensor, source: Tensor, weight: Tensor) -> Tensor:
    """For edges sorted by target, return each target's `max weight · x[source]`, or 0 if it has no edge."""
    target = torch.repeat_interleave(rowptr.diff(), output_size=source.size(0))
    messages = weight.to(x.dtype)[:, None] * x.index_select(0, source)
    zeros = messages.new_zeros(rowptr.size(0) - 1, x.size(1))
    return zeros.scatter_reduce(0, target[:, None].expand(messages.shape), messages, "amax", include_self=False)


def argmax(x: Tensor, rowptr: Tensor, source: Tensor, weight: Tensor) -> Tensor:
    """Find the winning edges in chunks of columns, and save only those for the gradient."""
    edge_count = source.size(0)
    edges = torch.arange(edge_count, device=x.device)
    chunks = []
    for columns in x.detach().split(max(1, get_thresholds(x).chunk_numel // (edge_count + 1)), dim=1):
        messages = columns.index_select(0, source).mul_(weight.detach()[:, None])
        chunks.append(torch.embedding_bag(pad(messages, (0, 0, 0, 1)), edges, rowptr[:-1], mode=MAX_MODE)[3])
    # A target without edges selects one extra edge, of weight 0.
    edge = torch.cat(chunks, dim=1).where(rowptr.diff()[:, None] > 0, edge_count)
    return pad(weight, (0, 1))[edge].to(x.dtype) * x.gather(0, pad(source, (0, 1))[edge])


spmm_max = Operator("spmm_max", compute_spmm_max, traced=argmax)
spmm_max.register("torch", argmax, differentiation="autograd")
