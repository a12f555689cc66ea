"""Losses over the targets that are not NaN."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

type ElementwiseLoss = Callable[[Tensor, Tensor], Tensor]
type Loss = str | ElementwiseLoss

LOSSES: dict[str, ElementwiseLoss] = {
    "mae": partial(functional.l1_loss, reduction="none"),
    "mse": partial(functional.mse_loss, reduction="none"),
    "huber": partial(functional.huber_loss, reduction="none"),
}


def resolve_loss(loss: Loss) -> ElementwiseLoss:
    if callable(loss) and not isinstance(loss, type):
        return loss
    if not isinstance(loss, str) or loss not in LOSSES:
        raise ValueError(f"Expected loss to be one of {list(LOSSES)} or a function (forecast, target); got {loss!r}.")
    return LOSSES[loss]


def sum_masked_loss(forecast: Tensor, target: Tensor, loss: Loss) -> tuple[Tensor, Tensor]:
    """Return the loss summed over the valid targets, and their count."""
    check_same_shape(forecast, target)
    is_valid = ~target.isnan()
    # Multiplying by 0 propagates a NaN forecast.
    zeros = forecast * 0
    dtype = torch.promote_types(forecast.dtype, target.dtype)
    # The selection on both sides of the loss keeps a NaN derivative at a missing target out of the gradient.
    elements = resolve_loss(loss)(forecast.where(is_valid, 0).to(dtype), target.where(is_valid, 0).to(dtype))
    if not isinstance(elements, Tensor) or elements.shape != target.shape:
        raise ValueError(
            f"Expected loss to return a value per element, shape {list(target.shape)}, got shape "
            f"{list(getattr(elements, 'shape', []))}. Use reduction='none'."
        )
    return elements.where(is_valid, zeros).sum(), is_valid.sum()


def masked_loss(forecast: Tensor, target: Tensor, loss: Loss = "mae") -> Tensor:
    """Return the mean loss over the targets that are not NaN, or 0 if there are none. A NaN forecast gives NaN.

    Args:
        forecast: Any shape.
        target: The same shape.
        loss: `"mae"`, `"mse"`, `"huber"`, or a callable `(forecast, target)` that returns a loss per element.
    """
    total, count = sum_masked_loss(forecast, target, loss)
    return total / count.clamp(min=1)


def masked_mae(forecast: Tensor, target: Tensor) -> Tensor:
    """:func:`masked_loss` with the absolute error."""
    return masked_loss(forecast, target, "mae")


def masked_mse(forecast: Tensor, target: Tensor) -> Tensor:
    """:func:`masked_loss` with the squared error."""
    return masked_loss(forecast, target, "mse")


def masked_huber(forecast: Tensor, target: Tensor, delta: float = 1.0) -> Tensor:
    """:func:`masked_loss` with the Huber loss, which is quadratic for errors up to `delta`."""
    return masked_loss(forecast, target, partial(LOSSES["huber"], delta=delta))  # type: ignore[call-arg]


def check_same_shape(forecast: Tensor, target: Tensor) -> None:
    if forecast.shape != target.shape:
        raise ValueError(f"Expected a forecast of the target's shape {list(target.shape)}, got {list(forecast.shape)}.")
