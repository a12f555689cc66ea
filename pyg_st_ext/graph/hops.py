"""K-hop neighborhoods as sparsity patterns."""

import numpy as np
import scipy.sparse
import torch
from scipy.sparse import csr_array

from pyg_st_ext.ops import Pattern

MIN_PAIR_LIMIT = 2**23
MAX_PAIRS_PER_NODE = 512
CHUNK_PAIRS = 2**22


def k_hop_pattern(pattern: Pattern, hops: int, most: int | None = None) -> Pattern:
    """Return the node pairs connected by a path of at most `hops` edges, including the diagonal.

    Args:
        pattern: The square sparsity pattern of the graph.
        hops: The maximum path length.
        most: The maximum number of sources per target. The first hop is always included; each further hop is
            included in full if the target stays within this limit, and otherwise omitted.

    Raises:
        ValueError: If the number of pairs exceeds both 2²³ in total and 512 per node.
    """
    num_nodes = pattern.num_targets
    values = np.ones(pattern.num_entries, dtype=bool)
    adjacency = csr_array((values, pattern.source.cpu(), pattern.rowptr.cpu()), shape=(num_nodes, num_nodes))
    reachable = compute_reachability(adjacency, hops, most)
    target, source = (torch.as_tensor(index, device=pattern.source.device) for index in reachable.tocoo().coords)
    return Pattern(source, target, num_nodes, num_nodes)


def compute_reachability(
    adjacency: csr_array, hops: int, max_sources: int | None = None, chunk_pairs: int = CHUNK_PAIRS
) -> csr_array:
    """Compute the boolean matrix `(A + I)^hops` with sorted indices. `max_sources` is `most` in `k_hop_pattern`.

    Rows are processed in chunks of about `chunk_pairs` pairs, so that an oversized result raises before it is stored.
    """
    num_nodes = adjacency.shape[0]
    limit = max(MIN_PAIR_LIMIT, MAX_PAIRS_PER_NODE * num_nodes, adjacency.nnz + (max_sources or 1) * num_nodes)
    reachable = scipy.sparse.eye_array(num_nodes, dtype=bool, format="csr")
    one_hop = adjacency + reachable
    degree = np.diff(one_hop.indptr).astype(np.int64)
    max_row_pairs = num_nodes if max_sources is None else min(num_nodes, max_sources**2)
    for hop in range(hops):
        cumulative_bound = np.minimum(reachable @ degree, max_row_pairs).cumsum()
        starts = np.unique(cumulative_bound // chunk_pairs, return_index=True)[1]
        chunks = []
        num_pairs = 0
        for start, stop in zip(starts, [*starts[1:], num_nodes], strict=True):
            if max_sources is None or hop == 0:
                chunk = reachable[start:stop] @ one_hop
            else:
                chunk = _add_capped_hop(reachable[start:stop], one_hop, degree > max_sources, max_sources)
            chunks.append(chunk)
            num_pairs += chunk.nnz
            if num_pairs > limit:
                raise ValueError(
                    f"More than {limit:,} pairs of the {num_nodes:,} nodes lie within {hops} hops; node "
                    f"{degree.argmax()} alone has {degree.max() - 1:,} incoming edges. "
                    "Use fewer hops. A Chebyshev convolution also has recursion='elementwise', which stays on the "
                    "edges, and attention has max_neighbours, in the sparse mode."
                )
        reachable = scipy.sparse.vstack(chunks, format="csr")
    reachable.sort_indices()
    return reachable


def _add_capped_hop(reachable: csr_array, one_hop: csr_array, is_hub: np.ndarray, max_sources: int) -> csr_array:
    """Add one hop to the rows that then have at most `max_sources` entries."""
    # A hub alone exceeds `max_sources`, so the rows that reach one are skipped before the product.
    expanded = _mask_rows(reachable, ~(reachable @ is_hub)) @ one_hop
    return reachable + _mask_rows(expanded, np.diff(expanded.indptr) <= max_sources)


def _mask_rows(matrix: csr_array, mask: np.ndarray) -> csr_array:
    return scipy.sparse.diags_array(mask, dtype=bool, format="csr") @ matrix
