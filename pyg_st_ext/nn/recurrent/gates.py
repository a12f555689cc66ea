"""Any convolution as the gates of a recurrent cell: a function of node-major features on one graph."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from pyg_st_ext.graph import Graph
from pyg_st_ext.nn.conv.adaptive_conv import AdaptiveConv
from pyg_st_ext.nn.conv.base import LearnedGraph, SpMMConv, from_node_major, to_node_major
from pyg_st_ext.nn.conv.coupled_conv import CoupledConv
from pyg_st_ext.nn.conv.gates import LocalGates, StateChebGates
from pyg_st_ext.nn.conv.polynomial_conv import Polynomial, PolynomialConv
from pyg_st_ext.nn.modules import is_customized
from pyg_st_ext.ops.aligned_conv import AlignedConv
from pyg_st_ext.ops.compilation import should_compile
from pyg_st_ext.ops.dense_basis import SamplesLastConv

type Gates = Callable[[Tensor], Tensor]

POLYNOMIAL_FORWARDS = (PolynomialConv.forward, LocalGates.forward, StateChebGates.forward)


def bind_gates(conv: Any, graph: Graph | LearnedGraph, batch_size: int, out_channels: int) -> Gates:
    """Return a `Polynomial`, which a cell fuses, if calling `conv` as a module would do nothing else."""
    forward = type(conv).forward
    if not is_customized(conv):
        if forward in POLYNOMIAL_FORWARDS and all(map(_can_skip_propagate, conv.modules())):
            return conv.get_polynomial(graph)
        if forward in (AdaptiveConv.forward, CoupledConv.forward):
            return conv.precompute(graph, batch_size)
    return partial(_call_conv, conv, graph, out_channels)


def apply_gates(conv: Gates, x: Tensor, h: Tensor) -> Tensor:
    return conv(x, h) if isinstance(conv, SamplesLastConv) else conv(torch.cat([x, h], dim=-1))


def bind_step(step: Callable[..., Any], convs: list[Gates], *options: Any) -> Callable[..., Any]:
    """Return `partial(step, *convs, *options)`. For a compiled step, the weights of polynomials are laid out once."""
    polynomials = [conv for conv in convs if isinstance(conv, Polynomial)]
    first_step = partial(step, *convs, *options)
    if len(polynomials) < len(convs) or not should_compile(polynomials[0].weight):
        return first_step
    later_step = partial(step, *(AlignedConv(conv.basis, conv.weight, conv.bias) for conv in polynomials), *options)
    return lambda x, state: (later_step if state else first_step)(x, state)


def _can_skip_propagate(module: nn.Module) -> bool:
    return not isinstance(module, SpMMConv) or module.can_skip_propagate()


def _call_conv(conv: nn.Module, graph: Graph | LearnedGraph, out_channels: int, x: Tensor) -> Tensor:
    # One sample is passed as `[N, C]`, which is what PyG's explainers expect of an embedding.
    features = from_node_major(x.flatten(1) if x.shape[1:-1].numel() == 1 else x)
    if isinstance(graph, LearnedGraph) or isinstance(conv, SpMMConv | LocalGates | StateChebGates):
        out = conv(features, graph)
    else:
        out = _call_pyg_conv(conv, features, graph)
    if out.size(-1) != out_channels:
        raise ValueError(
            f"Expected the gates' {type(conv).__name__} to return {out_channels} channels, got {out.size(-1)}. "
            "With several attention heads, pass concat=False."
        )
    return to_node_major(out).view(*x.shape[:-1], -1)


def _call_pyg_conv(conv: nn.Module, x: Tensor, graph: Graph) -> Tensor:
    """Call a layer that takes `[N, C]` and an edge list. A batch becomes a disjoint union, as in PyG."""
    samples = x.reshape(-1, *x.shape[-2:])
    # An explainer's mask, and the cache of a layer such as `GCNConv(cached=True)`, cover one copy of the edges.
    if len(samples) > 1 and any(getattr(each, "explain", 0) or getattr(each, "cached", 0) for each in conv.modules()):
        return torch.stack([_call_pyg_conv(conv, sample, graph) for sample in samples]).view(*x.shape[:-1], -1)
    edge_index = graph.derive(_repeat_edges, len(samples))
    options = {}
    if (name := _find_weight_argument(type(getattr(conv, "_orig_mod", conv)))) == "edge_weight":
        options[name] = graph.edge_weight.repeat(len(samples))
    elif name == "edge_attr" and getattr(conv, "edge_dim", 1) is not None:
        options[name] = graph.edge_weight.repeat(len(samples))[:, None]
    return conv(samples.flatten(0, 1), edge_index, **options).view(*x.shape[:-1], -1)


def _repeat_edges(graph: Graph, copies: int) -> Tensor:
    offsets = graph.num_nodes * torch.arange(copies, device=graph.edge_index.device)
    return (graph.edge_index[:, None] + offsets[:, None]).flatten(1)


@torch.compiler.assume_constant_result
def _find_weight_argument(cls: type[nn.Module]) -> str | None:
    parameters = inspect.signature(cls.forward).parameters
    return next((name for name in ("edge_weight", "edge_attr") if name in parameters), None)
