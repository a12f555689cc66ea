"""From PyG-T's arguments to ours, and back."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch_geometric.nn import ChebConv

from pyg_st_ext._validation import check_features, check_tensor
from pyg_st_ext.graph import Graph, GraphLike, as_graph
from pyg_st_ext.graph.normalization import LambdaMax, Normalization, check_laplacian_options
from pyg_st_ext.nn.conv.base import from_node_major, to_node_major
from pyg_st_ext.ops.identity import read_values
from pyg_st_ext.ops.modes import is_compiling, is_differentiable


def prepare_features(X: Tensor, channels: int, parameter: Tensor, axes: str = "..., nodes") -> Tensor:
    """`X`, checked and in the parameters' dtype. PyG-T's index loaders give float64."""
    check_features(X, channels, axes)
    return X if X.dtype == parameter.dtype else X.to(parameter.dtype)


def move_time_axis(X: Tensor, channels: int, parameter: Tensor, axes: str = "..., nodes") -> Tensor:
    """`[..., N, F, T]` as `[..., N, T, F]`."""
    check_tensor("X", X)
    if X.dim() < 3 or X.size(-2) != channels or ("..." not in axes and X.dim() != 4):
        raise ValueError(f"Expected X of shape [{axes}, {channels}, steps], got {list(X.shape)}.")
    return prepare_features(X.mT, channels, parameter)


def expand_state(H: Tensor, X: Tensor, channels: int) -> Tensor:
    """Check a state for the features `X`. One without their leading axes is shared by all samples."""
    check_tensor("the state", H)
    shape = (*X.shape[:-1], channels)
    if H.shape != shape:
        if H.dim() < 2 or H.shape != shape[-H.dim() :]:
            raise ValueError(f"Expected a state of shape {list(shape)}, got {list(H.shape)}.")
        H = H.expand(shape)
    return H if H.dtype == X.dtype else H.to(X.dtype)


def to_state(X: Tensor, channels: int, *tensors: Tensor | None) -> tuple[Tensor, ...]:
    """Convert PyG-T's `H`, and `C`, to a node-major state. It is empty if all are None."""
    if all(tensor is None for tensor in tensors):
        return ()
    return tuple(
        to_node_major(X.new_zeros(*X.shape[:-1], channels) if H is None else expand_state(H, X, channels))
        for H in tensors
    )


def to_output(x: Tensor) -> Tensor:
    """Convert from node-major. The result is contiguous like PyG-T's, on which scripts call `view`."""
    return from_node_major(x).contiguous()


def to_pyg_edges(X: Tensor, edge_index: GraphLike, edge_weight: Tensor | None) -> tuple[Any, Tensor | None]:
    """Return the graph as arguments for PyG's own layers."""
    if type(edge_index) is Tensor and edge_index.layout == torch.strided and edge_weight is None:
        return edge_index.long(), None
    graph: Graph = as_graph(edge_index, edge_weight, X.size(-2)).to(X.device, X.dtype)
    return graph.edge_index, graph.edge_weight


def normalize_lambda_max(normalization: Normalization, lambda_max: LambdaMax) -> LambdaMax:
    """Check `lambda_max`, and convert a constant tensor to a number, for which the Laplacian is cached."""
    if (
        isinstance(lambda_max, Tensor)
        and lambda_max.numel() == 1
        and not (is_compiling() or is_differentiable(lambda_max))
    ):
        (lambda_max,) = read_values("lambda_max", lambda_max)
    if lambda_max is not None:
        check_laplacian_options(normalization, lambda_max)
    return lambda_max


def get_members(modules: Sequence[nn.Module], name: str) -> list[Any]:
    """Return each module's attribute `name`. A parameter is found without the slow `nn.Module.__getattr__`."""
    return [each._parameters[name] if name in each._parameters else getattr(each, name) for each in modules]


def get_chebyshev_weights(convs: Sequence[ChebConv]) -> list[Tensor]:
    """Return the weights of PyG's layers, ordered by term and then by layer."""
    terms = zip(*[conv.lins for conv in convs], strict=True)
    return get_members([lin for lins in terms for lin in lins], "weight")


def stack_chebyshev_weights(weights: Sequence[Tensor], K: int) -> Tensor:
    """Return the result of :func:`get_chebyshev_weights` as `[K, in, layers · out]`."""
    return torch.cat(list(weights)).view(K, -1, weights[0].size(1)).mT


def get_loop_weight(edge_index: GraphLike, edge_weight: Tensor | None, improved: bool, add_self_loops: bool) -> int:
    # PyG ignores `improved` for an edge list without weights, and so did the training of PyG-T's weights.
    if improved and edge_weight is None and isinstance(edge_index, Tensor) and edge_index.layout == torch.strided:
        improved = False
    return (2 if improved else 1) if add_self_loops else 0
