"""The softmax over the entries of each row of a sparse pattern."""

from collections.abc import Sequence

from torch import Tensor

from pyg_st_ext.ops.dispatch import Operator
from pyg_st_ext.ops.modes import cast_to_accumulation_dtype
from pyg_st_ext.ops.sparse import Pattern


def edge_softmax(pattern: Pattern, scores: Tensor) -> Tensor:
    """The softmax of `[..., E]` scores over the entries of each target, in float32 or wider."""
    if scores.shape[-1:] != (pattern.num_entries,):
        raise ValueError(f"Expected scores [..., {pattern.num_entries}], got {list(scores.shape)}.")
    return edge_softmax_op(pattern, cast_to_accumulation_dtype(scores))


def compute_edge_softmax(pattern: Pattern, scores: Tensor) -> Tensor:
    target = pattern.target.long().expand(scores.shape)
    zeros = scores.detach().new_zeros(*scores.shape[:-1], pattern.num_targets)
    row_max = zeros.scatter_reduce(-1, target, scores.detach(), "amax", include_self=False)
    exponentials = (scores - row_max.gather(-1, target)).exp()
    return exponentials / _sum_rows(pattern, exponentials)


def _sum_rows(pattern: Pattern, values: Tensor) -> Tensor:
    """Return, for each entry, the sum over its row."""
    target = pattern.target.long().expand(values.shape)
    return values.new_zeros(*values.shape[:-1], pattern.num_targets).scatter_add(-1, target, values).gather(-1, target)


def _compute_gradient(
    needs_grad: Sequence[bool], grad_output: Tensor, pattern: Pattern, scores: Tensor, output: Tensor
) -> tuple[None, Tensor]:
    return None, output * (grad_output - _sum_rows(pattern, output * grad_output))


edge_softmax_op = Operator(
    "edge_softmax", compute_edge_softmax, gradient=_compute_gradient, should_save=lambda *_: (False, False, True)
)
edge_softmax_op.register("triton")
