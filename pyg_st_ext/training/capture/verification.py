"""Running a step twice from the same state, and comparing the results."""

from collections.abc import Sequence

import torch
from torch import Tensor

# Relative to the norm. Atomic additions reorder sums, and TF32 and bfloat16 amplify the differences.
OUTPUT_TOLERANCE = 1e-2
GRADIENT_TOLERANCE = 5e-2


class StateSnapshot:
    """Copies of tensors, and the state of their device's generator."""

    def __init__(self, tensors: Sequence[Tensor], device: torch.device) -> None:
        # Writes through `data` leave the version unchanged, so the caches of constant tensors stay valid.
        self.copies = [(tensor.data, tensor.detach().clone()) for tensor in tensors]
        self.generator = (
            torch.default_generator if device.type == "cpu" else torch.cuda.default_generators[device.index]
        )
        self.generator_state = self.generator.get_state()

    def restore(self) -> None:
        for tensor, copy in self.copies:
            # A constant may be an expanded view, which cannot be written.
            if not torch.equal(tensor, copy):
                tensor.copy_(copy)
        self.generator.set_state(self.generator_state)


def check_close(subject: str, actual: Sequence[Tensor], expected: Sequence[Tensor], tolerance: float) -> None:
    """Compare as one vector, since a single gradient may consist of rounding errors alone."""
    if [tensor.shape for tensor in actual] != [tensor.shape for tensor in expected]:
        raise RuntimeError(f"the replay and the eager step differ in the shapes of their {subject}")
    error = norm = 0.0
    for tensor, reference in zip(actual, expected, strict=True):
        tensor = tensor.double()
        reference = reference.double()
        is_equal = (tensor == reference) | (tensor.isnan() & reference.isnan())
        error += float((tensor - reference).masked_fill(is_equal, 0).square().sum())
        norm += float(reference.nan_to_num(0, 0, 0).square().sum())
    if not error <= tolerance**2 * norm:
        raise RuntimeError(
            f"the replay differs from the eager step by {error**0.5:.3g} in its {subject}, of norm {norm**0.5:.3g}"
        )
