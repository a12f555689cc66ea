"""The weights of torch's LSTM or GRU. The compiler refuses to read them from that module itself."""

from typing import Any

from torch import nn

from pyg_st_ext.nn.modules import get_parameters


class RNNWeights(nn.Module):
    """Holds them under their names and in their order."""

    def __init__(self, rnn: nn.RNNBase) -> None:
        super().__init__()
        self.bound = rnn.hidden_size**-0.5
        self.names = [name for name, _ in rnn.named_parameters()]
        for name, parameter in rnn.named_parameters():
            self.register_parameter(name, parameter)

    @property
    def all_weights(self) -> list[list[Any]]:
        # Pruning and parametrization take a name out of `_parameters`.
        weights: list[Any] = [self._parameters.get(name) for name in self.names]
        if any(weight is None for weight in weights):
            weights = get_parameters(self, *self.names)
        return [weights[first : first + 4] for first in range(0, len(weights), 4)]

    def reset_parameters(self) -> None:
        for parameter in self.parameters():
            nn.init.uniform_(parameter, -self.bound, self.bound)

    def flatten_parameters(self) -> None:
        """Scripts call this for cuDNN, which is not used here."""
