"""Sparse matrices in CSR format, with a row per target and a column per source."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Any, ClassVar
from weakref import WeakValueDictionary

import torch
from torch import Tensor
from torch_geometric import EdgeIndex

from pyg_st_ext.ops.cache import Cached
from pyg_st_ext.ops.modes import is_compiling, suspend_modes, unwrap_transforms

# By the storage of `rowptr`, so that an operator that receives only tensors finds what its kernels have cached.
_patterns: WeakValueDictionary[int, Pattern] = WeakValueDictionary()


class Pattern(Cached):
    """The positions of a sparse matrix's entries, each pair once, sorted by target and then by source.

    The constructor does not validate its arguments; :meth:`from_pairs` sorts and coalesces them.
    """

    LIBRARY_TYPES: ClassVar[tuple[str, ...]] = ("Tensor", "Tensor", "Tensor", "SymInt")

    def __init__(self, source: Tensor, target: Tensor, num_sources: int, num_targets: int) -> None:
        super().__init__()
        fits_int32 = max(num_sources, num_targets, source.numel()) < 2**31
        dtype = torch.int32 if fits_int32 else torch.int64
        with suspend_modes():
            self.source = unwrap_transforms(source).to(dtype, copy=True).contiguous()
            self.target = unwrap_transforms(target).to(dtype, copy=True).contiguous()
            rows = torch.arange(num_targets + 1, dtype=dtype, device=source.device)
            self.rowptr = torch.searchsorted(self.target, rows, out_int32=fits_int32)
        self.num_sources = num_sources
        self.num_targets = num_targets
        self.num_entries = source.numel()
        _patterns[id(self.rowptr.untyped_storage())] = self

    @staticmethod
    def from_pairs(source: Tensor, target: Tensor, num_sources: int, num_targets: int) -> tuple[Pattern, Tensor]:
        """Return the pattern of pairs in any order, and the entry index of each pair."""
        with suspend_modes():
            keys = unwrap_transforms(target).long() * num_sources + unwrap_transforms(source)
            keys, entry_index = torch.unique(keys, return_inverse=True)
            return Pattern(keys % num_sources, keys // num_sources, num_sources, num_targets), entry_index

    def united(self, *others: Tensor) -> Pattern:
        """Return the union with further pairs, each `[2, P]`."""
        pairs = [self.edge_index.as_tensor(), *(other.to(self.source.device) for other in others)]
        source, target = torch.cat(pairs, dim=1)
        return Pattern.from_pairs(source, target, self.num_sources, self.num_targets)[0]

    @property
    def edge_index(self) -> EdgeIndex:
        """The sources and targets, `[2, E]`."""
        return self.get_or_compute(_build_edge_index)

    @property
    def by_source(self) -> Tensor:
        """The permutation that sorts the entries as in :attr:`transposed`."""
        return self.get_or_compute(_transpose_pattern)[1]

    @property
    def transposed(self) -> Pattern:
        return self.get_or_compute(_transpose_pattern)[0]

    def repeated(self, copies: int) -> tuple[Tensor, Tensor]:
        """Return `source` and `rowptr` of the block-diagonal pattern that holds this one `copies` times."""
        if copies == 1:
            return self.source, self.rowptr
        # Fewer copies are a prefix of more, so few sizes are cached.
        step = 1 << max(0, copies.bit_length() - 2)
        source, rowptr = self.get_or_compute(_repeat_pattern, -(-copies // step) * step)
        return source[: copies * self.num_entries], rowptr[: copies * self.num_targets + 1]

    def locate(self, source: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
        """Return the entry index of each pair, and whether the pair is in the pattern."""
        keys = self.target.long() * self.num_sources + self.source
        queries = target.long() * self.num_sources + source
        entry_index = torch.searchsorted(keys, queries)
        return entry_index, torch.cat([keys, keys.new_full((1,), -1)])[entry_index] == queries

    def find(self, source: Tensor, target: Tensor) -> Tensor:
        """Return the entry index of each pair; every pair must be in the pattern."""
        entry_index, is_found = self.locate(source, target)
        if not is_found.all():
            raise ValueError(f"The graph has no edge {int(source[~is_found][0])} -> {int(target[~is_found][0])}.")
        return entry_index

    def is_equal(self, other: Pattern) -> bool:
        return other is self or (
            self.num_sources == other.num_sources
            and torch.equal(self.rowptr, other.rowptr)
            and torch.equal(self.source, other.source)
        )

    def to_library_args(self) -> list[Any]:
        return [self.rowptr, self.source, self.target, self.num_sources]

    @staticmethod
    def from_library_args(rowptr: Tensor, source: Tensor, target: Tensor, num_sources: int) -> Pattern:
        pattern = _patterns.get(id(rowptr.untyped_storage()))
        if pattern is not None and pattern.source.untyped_storage() is source.untyped_storage():
            return pattern
        pattern = object.__new__(Pattern)
        sizes = {"num_sources": num_sources, "num_targets": rowptr.size(0) - 1, "num_entries": source.size(0)}
        pattern.__dict__.update(sizes, rowptr=rowptr, source=source, target=target, _results={})
        return pattern

    def __reduce__(self) -> tuple[type[Pattern], tuple[Tensor, Tensor, int, int]]:
        return Pattern, (self.source, self.target, self.num_sources, self.num_targets)


def _build_edge_index(pattern: Pattern) -> EdgeIndex:
    size = (pattern.num_sources, pattern.num_targets)
    return EdgeIndex(torch.stack([pattern.source, pattern.target]), sparse_size=size, sort_order="col")


def _transpose_pattern(pattern: Pattern) -> tuple[Pattern, Tensor]:
    order = torch.argsort(pattern.source, stable=True).to(pattern.source.dtype)
    return Pattern(pattern.target[order], pattern.source[order], pattern.num_targets, pattern.num_sources), order


def _repeat_pattern(pattern: Pattern, copies: int) -> tuple[Tensor, Tensor]:
    fits_int32 = copies * max(pattern.num_entries, pattern.num_sources) < 2**31
    block = torch.arange(copies, device=pattern.source.device, dtype=torch.int32 if fits_int32 else torch.int64)
    ends = (block[:, None] * pattern.num_entries + pattern.rowptr[1:]).flatten()
    return (block[:, None] * pattern.num_sources + pattern.source).flatten(), torch.cat([ends.new_zeros(1), ends])


class SparseMatrix:
    """A pattern with its weights: `[E]` if they are shared, `[S, E]` for one set per sample or head.

    Kernels cache other formats of constant weights, so create a new matrix when those change.
    """

    LIBRARY_TYPES: ClassVar[tuple[str, ...]] = (*Pattern.LIBRARY_TYPES, "Tensor")

    def __init__(self, pattern: Pattern, weight: Tensor) -> None:
        if weight.dim() not in (1, 2) or weight.size(-1) != pattern.num_entries:
            count = pattern.num_entries
            raise ValueError(f"Expected weights [{count}] or [samples, {count}], got {list(weight.shape)}.")
        self.pattern = pattern
        self.weight = weight
        self._formats: dict[Hashable, tuple[int, Any]] = {}

    @property
    def transposed(self) -> SparseMatrix:
        return SparseMatrix(self.pattern.transposed, self.weight.index_select(-1, self.pattern.by_source))

    def get_format[T](self, convert: Callable[..., T], *options: Hashable) -> T:
        """Return `convert(self, *options)`, which is cached for constant weights until they change in place."""
        if is_compiling() or self.weight.requires_grad or self.weight.is_inference():
            return convert(self, *options)
        entry = self._formats.get((convert, options))
        if entry is None or entry[0] != self.weight._version:
            with suspend_modes():
                entry = self._formats[convert, options] = (self.weight._version, convert(self, *options))
        return entry[1]

    def to_library_args(self) -> list[Any]:
        return [*self.pattern.to_library_args(), self.weight]

    @staticmethod
    def from_library_args(*args: Any) -> SparseMatrix:
        return SparseMatrix(Pattern.from_library_args(*args[:-1]), args[-1])

    def __reduce__(self) -> tuple[type[SparseMatrix], tuple[Pattern, Tensor]]:
        return SparseMatrix, (self.pattern, self.weight)


def to_coo(pattern: Pattern, weight: Tensor) -> Tensor:
    indices, shape = torch.stack([pattern.target, pattern.source]).long(), (pattern.num_targets, pattern.num_sources)
    return torch.sparse_coo_tensor(
        indices, weight, shape, device=weight.device, is_coalesced=True, check_invariants=False
    )


def to_dense(matrix: SparseMatrix, dtype: torch.dtype) -> Tensor:
    pattern = matrix.pattern
    samples = matrix.weight.shape[:-1]
    zeros = matrix.weight.new_zeros(*samples, pattern.num_targets * pattern.num_sources, dtype=dtype)
    values = zeros.index_copy_(-1, pattern.get_or_compute(compute_flat_index), matrix.weight.to(dtype))
    return values.view(*samples, pattern.num_targets, pattern.num_sources)


def compute_flat_index(pattern: Pattern) -> Tensor:
    return pattern.target.long() * pattern.num_sources + pattern.source
