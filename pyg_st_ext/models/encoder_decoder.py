"""The sequence-to-sequence GRU of DCRNN and CCRNN."""

import math
from typing import ClassVar

import torch
from torch import Tensor, nn

from pyg_st_ext.models.base import Extras, ForecastModel
from pyg_st_ext.nn import GraphGRU
from pyg_st_ext.nn.recurrent.base import AnyGraph, ConvFactory, encode, make_stack_step

# DCRNN's run of 37,500 steps, in units of its τ.
SCHEDULE_LENGTH = 18.75


class EncoderDecoder(ForecastModel):
    """One GRU encodes the window, and a second one decodes the horizon from its own forecasts.

    In training, given `y`, the decoder reads the target instead with probability `τ / (τ + exp(i / τ))` at step `i`.
    """

    paper_decay: ClassVar[float]
    sampling_step: Tensor

    def build(
        self, conv: ConvFactory, hidden_channels: int, num_layers: int, sampling_decay: float | None, bias: bool
    ) -> None:
        if sampling_decay is not None and not sampling_decay > 0:
            raise ValueError(f"Expected sampling_decay above 0, got {sampling_decay!r}.")
        self.sampling_decay = sampling_decay
        self.encoder = GraphGRU(self.in_channels, hidden_channels, conv, num_layers)
        self.decoder = GraphGRU(self.out_channels, hidden_channels, conv, num_layers)
        self.projection = nn.Linear(hidden_channels, self.out_channels, bias)
        # Counts the training passes that were given `y`, unless a trainer sets it.
        self.register_buffer("sampling_step", torch.zeros((), dtype=torch.long))

    def set_progress(self, step: int, fraction: float) -> None:
        stretched = round(fraction * SCHEDULE_LENGTH * self.paper_decay)
        self.sampling_step.fill_(stretched if self.sampling_decay is None else step)

    def get_teacher_forcing_ratio(self) -> Tensor:
        decay = self.sampling_decay or self.paper_decay
        return torch.sigmoid(math.log(decay) - self.sampling_step / decay)

    def forecast(self, x: Tensor, graph: AnyGraph, extras: Extras) -> Tensor:
        states = encode(self.encoder.cells, x, extras.graphs or [graph])
        step = make_stack_step(self.decoder.cells, graph, len(x), extras.graphs is not None)
        if extras.y is not None:
            targets = extras.y.permute(1, 2, 0, 3)
            is_forced = torch.rand(self.horizon, 1, 1, 1, device=x.device) < self.get_teacher_forcing_ratio()
            is_forced = is_forced & ~targets.isnan()
            forced_targets = targets.where(is_forced, 0)
            is_free = (~is_forced).to(x.dtype)
            self.sampling_step.add_(1)
        previous = x.new_zeros(graph.num_nodes, len(x), self.out_channels)
        forecasts = []
        for index in range(self.horizon):
            states = step(previous, states)
            forecasts.append(self.projection(states[-1][0]))
            previous = (
                forecasts[-1] if extras.y is None else forced_targets[index].addcmul(forecasts[-1], is_free[index])
            )
        return torch.stack(forecasts).permute(2, 0, 1, 3).contiguous()
