"""From any of PyG's graph formats to a prepared graph, recognized by its content."""

import threading
import weakref
from typing import NamedTuple

import torch
from torch import Tensor
from torch_geometric.typing import SparseTensor

from pyg_st_ext._validation import check_tensor
from pyg_st_ext.graph.prepared import Graph, unpack_edge_index
from pyg_st_ext.ops.identity import UNTRACKED_WRITE_MESSAGE, IdentityCache, check_host_read, supports_identity
from pyg_st_ext.ops.modes import is_compiling, is_differentiable, is_exporting, suspend_modes
from pyg_st_ext.ops.streams import is_capturing

type GraphLike = Tensor | SparseTensor | Graph

# Pairs of a graph count and the total size, in nodes and edges, up to which so many are cached.
LIMITS = ((16, 2**24), (1024, 2**20))
STALE_GRAPH_MESSAGE = UNTRACKED_WRITE_MESSAGE.format("edge_index or edge_weight")


class _Entry(NamedTuple):
    graph: Graph
    size: tuple[int, int]
    weight_sum: float


_entries: list[_Entry] = []
_lock = threading.Lock()
# The references are weak, so that `LIMITS` bounds the memory.
_graphs_by_identity = IdentityCache[weakref.ref[Graph]]()
# A CUDA graph reads these in every replay and gives no notice of its deletion, so they are never freed.
_captured_graphs: set[Graph] = set()


def as_graph(edge_index: GraphLike, edge_weight: Tensor | None = None, num_nodes: int | None = None) -> Graph:
    """Prepare a graph, or find it in the cache.

    Args:
        edge_index: A `[2, E]` tensor, an `EdgeIndex`, a torch sparse tensor or `torch_sparse.SparseTensor`
            (both as PyG's `adj_t`, a row per target), or a :class:`Graph`.
        edge_weight: The weights, unless `edge_index` holds them.
        num_nodes: The number of nodes that the features have.
    """
    if isinstance(edge_index, Graph):
        if num_nodes not in (None, edge_index.num_nodes):
            raise ValueError(f"Expected features for the graph's {edge_index.num_nodes} nodes, got {num_nodes}.")
        return edge_index if edge_weight is None else edge_index.with_weight(edge_weight)
    is_eager = not (is_compiling() or is_exporting())
    if is_eager and type(edge_index) is Tensor and supports_identity(edge_index) and edge_index.layout == torch.strided:
        # A loop over snapshots passes the same CUDA tensors, which were validated by their first call.
        tensors = [edge_index] if edge_weight is None else [edge_index, edge_weight]
        is_constant = edge_weight is None or (type(edge_weight) is Tensor and not edge_weight.requires_grad)
        if is_constant and (graph := _find_by_identity(tensors, num_nodes)) is not None:
            return _retain_if_capturing(graph)
    return _from_tensors(edge_index, edge_weight, num_nodes)


@torch.compiler.disable(
    reason="Tensors are recognized by their content. Pass a Graph(edge_index, edge_weight, num_nodes)."
)
def _from_tensors(edge_index: Tensor | SparseTensor, edge_weight: Tensor | None, num_nodes: int | None) -> Graph:
    if is_exporting():
        raise RuntimeError(
            "A trace would keep this graph and ignore later edge tensors. Hold a Graph(edge_index, edge_weight, "
            "num_nodes) in your module, and pass that."
        )
    if not isinstance(edge_index, Tensor | SparseTensor):
        raise TypeError(f"Expected edge_index as a tensor or a Graph, got {type(edge_index).__name__}.")
    if isinstance(edge_index, SparseTensor) or edge_index.layout != torch.strided:
        edge_index, edge_weight, num_nodes = _unpack_adjacency(edge_index, edge_weight, num_nodes)
    edge_index, num_nodes = unpack_edge_index(edge_index, num_nodes)
    # Booleans would equal a cached graph of the nodes 0 and 1, and so bypass their error.
    if num_nodes is None or edge_index.dtype == torch.bool:
        return Graph(edge_index, edge_weight, num_nodes)
    if edge_weight is not None:
        check_tensor("edge_weight", edge_weight)
    is_learned = edge_weight is not None and is_differentiable(edge_weight)
    tensors = [edge_index] if is_learned or edge_weight is None else [edge_index, edge_weight]
    with _lock:
        if all(map(supports_identity, tensors)):
            graph = _find_by_identity(tensors, num_nodes) or _register_identity(tensors, num_nodes)
        else:
            graph = _get_or_prepare(edge_index, None if is_learned else edge_weight, num_nodes)
    _retain_if_capturing(graph)
    return graph.with_weight(edge_weight) if is_learned else graph


def _retain_if_capturing(graph: Graph) -> Graph:
    if is_capturing():
        _captured_graphs.add(graph)
    return graph


def clear_cache() -> None:
    """Release the memory of the graphs that were prepared from tensors."""
    with _lock:
        _entries.clear()


def _unpack_adjacency(
    adj_t: Tensor | SparseTensor, edge_weight: Tensor | None, num_nodes: int | None
) -> tuple[Tensor, Tensor | None, int]:
    rows, columns = adj_t.size(0), adj_t.size(1)
    expected = rows if num_nodes is None else num_nodes
    if (rows, columns) != (expected, expected):
        raise ValueError(f"Expected a {expected} x {expected} sparse matrix, got {rows} x {columns}.")
    if edge_weight is not None:
        raise ValueError("A sparse matrix holds its own weights; got edge_weight as well.")
    if isinstance(adj_t, SparseTensor):
        target, source, values = adj_t.coo()
    else:
        entries = adj_t.to_sparse_coo().coalesce()
        (target, source), values = entries.indices(), entries.values()
    return torch.stack([source, target]), values, rows


def _find_by_identity(tensors: list[Tensor], num_nodes: int | None) -> Graph | None:
    """Find the graph of `[edge_index]` or `[edge_index, edge_weight]` on CUDA, where reading a result synchronizes."""
    reference = _graphs_by_identity.get(tensors)
    graph = None if reference is None else reference()
    if graph is None or graph.num_nodes != num_nodes or not graph.is_constant:
        return None
    torch._assert_async(_compare_on_device(graph, *tensors), STALE_GRAPH_MESSAGE)
    return graph


def _register_identity(tensors: list[Tensor], num_nodes: int) -> Graph:
    """Find or prepare the graph of CUDA tensors by their content, and store it under their identity."""
    check_host_read("edge_index and edge_weight")
    edge_index = tensors[0]
    edge_weight = tensors[1] if len(tensors) > 1 else None
    graph = _get_latest_if_equal(edge_index, edge_weight, num_nodes)
    if graph is None:
        graph = _get_or_prepare(edge_index, edge_weight, num_nodes)
    if _is_comparable(graph, edge_index, edge_weight):
        _graphs_by_identity.put(tensors, weakref.ref(graph))
    return graph


def _get_latest_if_equal(edge_index: Tensor, edge_weight: Tensor | None, num_nodes: int) -> Graph | None:
    """Compare with the latest graph of this size by one host read, which finds a new copy of a static graph."""
    size = (num_nodes, edge_index.numel() // 2)
    index = next((index for index, entry in enumerate(_entries) if entry.size == size), None)
    if index is None:
        return None
    graph = _entries[index].graph
    if not (graph.is_constant and _is_comparable(graph, edge_index, edge_weight)):
        return None
    if not _compare_on_device(graph, edge_index, 1 if edge_weight is None else edge_weight):
        return None
    _entries.insert(0, _entries.pop(index))
    return graph


def _is_comparable(graph: Graph, edge_index: Tensor, edge_weight: Tensor | None) -> bool:
    device = graph.edge_index.device
    if edge_index.shape != graph.edge_index.shape or edge_index.device != device:
        return False
    shapes = (graph.num_edges,), (graph.num_edges, 1)
    return edge_weight is None or (edge_weight.shape in shapes and edge_weight.device == device)


def _compare_on_device(graph: Graph, edge_index: Tensor, edge_weight: Tensor | int | None = None) -> Tensor:
    is_equal = graph.edge_index.eq(_to_signed(edge_index))
    if edge_weight is not None:
        weight = edge_weight if isinstance(edge_weight, int) else _to_signed(edge_weight.flatten())
        is_equal.logical_and_(graph.edge_weight.eq(weight))
    return is_equal.all()


def _get_or_prepare(edge_index: Tensor, edge_weight: Tensor | None, num_nodes: int) -> Graph:
    size = (num_nodes, edge_index.numel() // 2)
    same_edges = weight_sum = None
    for index, entry in enumerate(_entries):
        if entry.size != size:
            continue
        # Beyond the first graph with these edges, only one whose weights have this sum is worth comparing.
        if same_edges is not None:
            weight_sum = _sum_weights(edge_weight, size[1]) if weight_sum is None else weight_sum
            if weight_sum != entry.weight_sum:
                continue
        if _is_equal(entry.graph.edge_index, edge_index):
            if entry.graph.is_constant and _has_weight(entry.graph, edge_weight):
                _entries.insert(0, _entries.pop(index))
                return entry.graph
            same_edges = entry.graph
    # A cached graph is shared by all callers, so it must not follow one caller's tensor into autograd.
    with suspend_modes():
        constant = None if edge_weight is None else edge_weight.detach()
        graph = Graph(edge_index, constant, num_nodes) if same_edges is None else same_edges.with_weight(constant)
        _insert_entry(_Entry(graph, size, _sum_weights(constant, size[1])))
    return graph


def _insert_entry(entry: _Entry) -> None:
    _entries.insert(0, entry)
    total_size = sum(sum(other.size) for other in _entries)
    while len(_entries) > 1 and not any(len(_entries) <= count and total_size <= size for count, size in LIMITS):
        total_size -= sum(_entries.pop().size)


def _sum_weights(edge_weight: Tensor | None, num_edges: int) -> float:
    return num_edges if edge_weight is None else float(edge_weight.sum())


def _has_weight(graph: Graph, edge_weight: Tensor | None) -> bool:
    if edge_weight is None:
        return bool((graph.edge_weight == 1).all())
    return _is_equal(graph.edge_weight, edge_weight.squeeze(1) if edge_weight.dim() == 2 else edge_weight)


def _is_equal(cached: Tensor, tensor: Tensor) -> bool:
    return cached.device == tensor.device and torch.equal(cached, _to_signed(tensor))


def _to_signed(tensor: Tensor) -> Tensor:
    """torch compares unsigned integers with no other type."""
    return tensor if tensor.dtype.is_signed else tensor.long()
