"""Polynomial bases `p_k(M)` of sparse matrices. A basis has no parameters."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, ClassVar

from torch import Tensor

from pyg_st_ext.ops.cache import Cached
from pyg_st_ext.ops.sparse import Pattern, SparseMatrix
from pyg_st_ext.ops.spmm import weighted_sum


def compute_chebyshev_terms(x: Tensor, multiply: Callable[[Tensor], Tensor], K: int) -> list[Tensor]:
    """Return `T_0 = x`, `T_1 = M x` and `T_k = 2 M T_{k−1} − T_{k−2}` for `k < K`, where `multiply` applies `M`."""
    terms = [x]
    for order in range(1, K):
        product = multiply(terms[-1])
        if order == 1:
            terms.append(product)
        elif product.is_sparse or product.dtype != terms[-2].dtype:
            terms.append(2 * product - terms[-2])
        else:
            terms.append(product.lerp(terms[-2], -1))
    return terms


class Basis(Cached):
    """The identity, followed by the orders 1 to `K − 1` of each matrix.

    Args:
        matrices: Square, with shared weights.
        K: Orders per matrix, counting order 0.
        is_chebyshev: Chebyshev polynomials instead of powers.
        has_identity: Whether order 0 is a term.
        is_static: Whether later passes will use it too, which repays precomputing its terms.
    """

    LIBRARY_TYPES: ClassVar[tuple[str, ...]] = ("Tensor[]", "int", "bool", "bool")

    def __init__(
        self,
        matrices: Sequence[SparseMatrix],
        K: int,
        is_chebyshev: bool = False,
        has_identity: bool = True,
        is_static: bool = True,
    ) -> None:
        super().__init__()
        self.matrices = tuple(matrices)
        self.K = K
        self.is_chebyshev = is_chebyshev
        self.has_identity = has_identity
        self.is_static = is_static
        self.num_terms = has_identity + len(self.matrices) * (K - 1)

    @property
    def is_constant(self) -> bool:
        return not any(matrix.weight.requires_grad for matrix in self.matrices)

    def expand(self, x: Tensor, multiply: Callable[[SparseMatrix, Tensor], Tensor] = weighted_sum) -> list[Tensor]:
        """Return every `p_k(M) x`, for `x` `[N, ...]`."""
        terms = [x] if self.has_identity else []
        for matrix in self.matrices:
            if self.is_chebyshev:
                terms += compute_chebyshev_terms(x, lambda term, matrix=matrix: multiply(matrix, term), self.K)[1:]  # type: ignore[misc]
            else:
                for order in range(1, self.K):
                    terms.append(multiply(matrix, x if order == 1 else terms[-1]))
        return terms

    def to_library_args(self) -> list[Any]:
        tensors = [
            tensor
            for matrix in self.matrices
            for tensor in (matrix.pattern.rowptr, matrix.pattern.source, matrix.pattern.target, matrix.weight)
        ]
        return [tensors, self.K, self.is_chebyshev, self.has_identity]

    @staticmethod
    def from_library_args(tensors: list[Tensor], K: int, is_chebyshev: bool, has_identity: bool) -> Basis:
        matrices = [
            SparseMatrix(Pattern.from_library_args(rowptr, source, target, rowptr.size(0) - 1), weight)
            for rowptr, source, target, weight in zip(*(tensors[index::4] for index in range(4)), strict=True)
        ]
        return Basis(matrices, K, is_chebyshev, has_identity, is_static=False)


IDENTITY = Basis((), 1)
