"""SpMM on features `[N, C]`, or `[S, N, C]` with one set of weights per sample."""

import warnings

import torch
from torch import Tensor

from pyg_st_ext.ops.sparse import SparseMatrix, to_dense

SUM_MODE = 0

warnings.filterwarnings(
    "ignore", "Sparse (CSR tensor support is in beta|invariant checks are implicitly disabled)", module="pyg_st_ext"
)


def dense(matrix: SparseMatrix, x: Tensor, transpose: bool) -> Tensor:
    values = matrix.get_format(to_dense, x.dtype)
    return (values.mT if transpose else values) @ x


def csr(matrix: SparseMatrix, x: Tensor, transpose: bool) -> Tensor:
    sparse = get_oriented(matrix, transpose).get_format(_to_csr)
    # Autocast does not apply to a product with `out`.
    out = x.new_empty(sparse.size(0), x.size(1))
    return torch.addmm(out, sparse, x.detach().contiguous(), beta=0, out=out)


def embedding_bag(matrix: SparseMatrix, x: Tensor, transpose: bool) -> Tensor:
    """An embedding bag is a vectorized SpMM, and on the CPU faster than torch's CSR product."""
    matrix = get_oriented(matrix, transpose)
    shape = (*x.shape[:-2], matrix.pattern.num_targets, x.size(-1))
    if matrix.weight.numel() == 0 or x.numel() == 0:
        return x.new_zeros(shape)
    source, rowptr = matrix.pattern.repeated(1 if x.dim() == 2 else x.size(0))
    # Detached inputs skip the bookkeeping for its own backward pass.
    weight = matrix.weight.detach().to(x.dtype).flatten().contiguous()
    rows = x.detach().contiguous().flatten(end_dim=-2)
    return torch.embedding_bag(rows, source, rowptr, False, SUM_MODE, False, weight, True)[0].view(shape).detach()


def get_oriented(matrix: SparseMatrix, transpose: bool) -> SparseMatrix:
    return matrix.get_format(_transpose) if transpose else matrix


def _transpose(matrix: SparseMatrix) -> SparseMatrix:
    return matrix.transposed


def _to_csr(matrix: SparseMatrix) -> Tensor:
    pattern = matrix.pattern
    weight = matrix.weight.detach().contiguous()
    indices, shape = (pattern.rowptr, pattern.source), (pattern.num_targets, pattern.num_sources)
    return torch.sparse_csr_tensor(*indices, weight, shape, device=weight.device, check_invariants=False)
