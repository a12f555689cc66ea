"""Splitting a large tensor into chunks and concatenating the results, with the whole in cached memory."""

from typing import Any

import torch
from torch import Tensor

from pyg_st_ext.ops.allocation import allocate_like
from pyg_st_ext.ops.backends import is_cpu
from pyg_st_ext.ops.config import MIN_CACHED_BYTES
from pyg_st_ext.ops.dispatch import Operator
from pyg_st_ext.ops.modes import is_batched_gradient


def compute_concatenation(chunks: list[Tensor], dim: int) -> Tensor:
    return torch.cat(chunks, dim)


def compute_split(x: Tensor, size: int, dim: int) -> list[Tensor]:
    return list(x.split(size, dim))


class _Concatenate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, dim: int, *chunks: Tensor) -> Tensor:
        ctx.dim = dim
        ctx.sizes = [chunk.size(dim) for chunk in chunks]
        shape = list(chunks[0].shape)
        shape[dim] = sum(ctx.sizes)
        return torch.cat(chunks, dim, out=allocate_like(chunks[0], shape))

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        return None, *grad_output.split(ctx.sizes, ctx.dim)


class _Split(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, size: int, dim: int) -> tuple[Tensor, ...]:
        ctx.dim = dim
        return tuple(x.split(size, dim))

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Tensor) -> tuple[Tensor, None, None]:
        join = torch.cat if any(map(is_batched_gradient, grad_outputs)) else concatenate
        return join(list(grad_outputs), ctx.dim), None, None


def cached_output(chunks: list[Tensor], dim: int) -> Tensor:
    return _Concatenate.apply(dim, *chunks)


def cached_gradient(x: Tensor, size: int, dim: int) -> list[Tensor]:
    return list(_Split.apply(x, size, dim))


def _is_large(chunks: list[Tensor], *_: int) -> bool:
    has_one_dtype = len({chunk.dtype for chunk in chunks}) == 1
    return has_one_dtype and is_cpu(chunks[0]) and sum(chunk.nbytes for chunk in chunks) >= MIN_CACHED_BYTES


concatenate = Operator("concatenate", compute_concatenation)
concatenate.register("auto", cached_output, prefers=_is_large, differentiation="autograd")

split = Operator("split", compute_split)
split.register("auto", cached_gradient, prefers=lambda x, *_: _is_large([x]), differentiation="autograd")
