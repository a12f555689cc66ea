"""Dense matrix products, for the kernel of `linear` and the inside of others. They record no gradients."""

from collections.abc import Sequence
from math import gcd

import torch
from torch import Tensor
from torch.nn.grad import conv2d_weight

from pyg_st_ext.ops.backends import is_cpu
from pyg_st_ext.ops.config import MIN_SPLIT_ROWS

ROW_CHUNKS = 8
ONEDNN_ROW_CHUNKS = 32
POINTWISE = {"stride": (1, 1), "padding": (0, 0), "dilation": (1, 1), "groups": 1}


class Products:
    def multiply(self, rows: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        return rows @ weight if bias is None else torch.addmm(bias, rows, weight)

    def accumulate(self, out: Tensor, rows: Tensor, weight: Tensor) -> None:
        out.addmm_(rows, weight)

    def compute_weight_gradient(self, rows: Tensor, grad_rows: Tensor) -> Tensor:
        """Return `rowsᵀ @ grad_rows`. The result is small, so CPU threads share the work better by chunks of rows."""
        if not is_cpu(rows) or rows.size(0) < MIN_SPLIT_ROWS:
            return rows.T @ grad_rows
        chunk_count = gcd(rows.size(0), ROW_CHUNKS)
        if chunk_count == 1:
            return self.compute_weight_gradient(rows[1:], grad_rows[1:]).addr_(rows[0], grad_rows[0])
        return torch.bmm(rows.unflatten(0, (chunk_count, -1)).mT, grad_rows.unflatten(0, (chunk_count, -1))).sum(0)


class OneDnnProducts(Products):
    """The same products as 1 × 1 convolutions of channels-last images, in float32."""

    def multiply(self, rows: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        bias = None if bias is None else bias.contiguous()
        return torch.ops.mkldnn._linear_pointwise(rows.contiguous(), weight.contiguous().T, bias, "none", [], "")

    def accumulate(self, out: Tensor, rows: Tensor, weight: Tensor) -> None:
        fusion = {"binary_attr": "add", "alpha": 1.0, "unary_attr": None, "unary_scalars": [], "unary_algorithm": None}
        images = _to_images(out), _to_images(rows), weight.T[:, :, None, None]
        torch.ops.mkldnn._convolution_pointwise_.binary(*images, None, **POINTWISE, **fusion)

    def compute_weight_gradient(self, rows: Tensor, grad_rows: Tensor) -> Tensor:
        if rows.size(0) < MIN_SPLIT_ROWS:
            return super().compute_weight_gradient(rows, grad_rows)
        if grad_rows.size(1) > rows.size(1):  # It is faster with the wider operand first.
            return self.compute_weight_gradient(grad_rows, rows).T
        image_count = gcd(rows.size(0), ONEDNN_ROW_CHUNKS)
        images = _to_images(grad_rows, image_count), _to_images(rows, image_count)
        shape = rows.size(1), grad_rows.size(1), 1, 1
        return conv2d_weight(images[0], shape, images[1]).flatten(1)


def _to_images(rows: Tensor, image_count: int = 1) -> Tensor:
    return rows.contiguous().view(image_count, -1, 1, rows.size(1)).permute(0, 3, 1, 2)


def onednn(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    # Detached, the result is not a view, so callers may modify it in place.
    return OneDnnProducts().multiply(x.reshape(-1, x.size(-1)), weight.T, bias).view(*x.shape[:-1], -1).detach()


def onednn_backward(needs_grad: Sequence[bool], grad_output: Tensor, *args: Tensor) -> tuple[Tensor | None, ...]:
    x, weight, _ = args
    grad_rows = grad_output.view(-1, weight.size(0))
    return (
        OneDnnProducts().multiply(grad_rows, weight).view(x.shape) if needs_grad[0] else None,
        OneDnnProducts().compute_weight_gradient(x.reshape(-1, x.size(-1)), grad_rows).T if needs_grad[1] else None,
        grad_rows.sum(0) if needs_grad[2] else None,
    )
