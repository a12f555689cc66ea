"""Standardization per channel."""

import torch
from torch import Tensor, nn

from pyg_st_ext.data.samples import SampleDataset


class Scaler(nn.Module):
    """Standardizes the last axis by each channel's `mean` and standard `deviation`, in float64. NaN stays NaN."""

    mean_bits: Tensor
    deviation_bits: Tensor

    def __init__(self, mean: Tensor, deviation: Tensor) -> None:
        super().__init__()
        # As integers they move with the model, but are not rounded when it is cast.
        self.register_buffer("mean_bits", mean.double().view(torch.long).clone())
        self.register_buffer("deviation_bits", deviation.double().view(torch.long).clone())

    @property
    def mean(self) -> Tensor:
        return self.mean_bits.view(torch.float64)

    @property
    def deviation(self) -> Tensor:
        return self.deviation_bits.view(torch.float64)

    def transform(self, values: Tensor) -> Tensor:
        """Return `(values − mean) / deviation`."""
        self._check_channels(values)
        return (values - self.mean.to(values.device)) / self.deviation.to(values.device)

    def inverse_transform(self, values: Tensor) -> Tensor:
        """Return `values · deviation + mean`."""
        self._check_channels(values)
        return values * self.deviation.to(values.device) + self.mean.to(values.device)

    def _check_channels(self, values: Tensor) -> None:
        if values.shape[-1:] != self.mean_bits.shape:
            raise ValueError(f"Expected values of shape [..., {len(self.mean_bits)}], got {list(values.shape)}.")


def fit_scalers(dataset: SampleDataset) -> tuple[Scaler, Scaler]:
    """Return the scalers of the inputs and of the targets of a :class:`WindowDataset`.

    Missing values are skipped, and a constant channel gets deviation 1.
    """
    if not isinstance(dataset, SampleDataset):
        raise TypeError(f"Expected the result of series.windows(window, horizon), got {type(dataset).__name__}.")
    return compute_statistics(dataset)[:2]


def compute_statistics(dataset: SampleDataset) -> tuple[Scaler, Scaler, list[int]]:
    """Return both scalers and the input channels with missing values, from one pass."""
    # As lists: small tensors kept between the blocks stop glibc from reusing the blocks' memory.
    blocks = (
        (_compute_moments(x).tolist(), _compute_moments(y).tolist(), x[..., 0].numel())
        for x, y in dataset.iterate_scaling_blocks()
    )
    inputs, targets, sizes = (torch.tensor(column, dtype=torch.float64) for column in zip(*blocks, strict=True))
    incomplete_channels = (inputs[:, 0].sum(dim=0) < sizes.sum()).nonzero().flatten().tolist()
    return _merge_moments(inputs, "input"), _merge_moments(targets, "target"), incomplete_channels


def _compute_moments(values: Tensor) -> Tensor:
    values = values.flatten(end_dim=-2)
    mean = values.nanmean(dim=0).nan_to_num()
    return torch.stack([(~values.isnan()).sum(dim=0), mean, (values - mean).square().nansum(dim=0)])


def _merge_moments(moments: Tensor, role: str) -> Scaler:
    counts, means, squares = moments.unbind(1)
    count = counts.sum(dim=0)
    if (count == 0).any():
        raise ValueError(f"Expected readings to train on, but {role} channel {int(count.argmin())} is all missing.")
    mean = (counts * means).sum(dim=0) / count
    deviation = ((squares + counts * (means - mean).square()).sum(dim=0) / count).sqrt()
    # Rounding leaves a constant channel with a tiny deviation, not with 0.
    return Scaler(mean, deviation.where(deviation > 1e-12 * mean.abs(), 1))
