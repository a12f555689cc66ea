"""What the corrected classes do with PyG-T's weights."""

from collections.abc import Mapping
from typing import Any, ClassVar

from torch import Tensor, nn


class Corrected(nn.Module):
    """Refuses PyG-T's weights, also inside a larger model and with `strict=False`, unless it can convert them.

    Attributes:
        pygt_prefix: How the names of PyG-T's weights start.
        fault: What PyG-T's class computes instead of the paper's equation.
    """

    pygt_prefix: ClassVar[str | tuple[str, ...]]
    fault: ClassVar[str]

    def converted(self, theirs: Mapping[str, Tensor]) -> dict[str, Tensor] | None:
        """Our weights for PyG-T's, if the two compute the same function."""
        return None

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        names = [key.removeprefix(prefix) for key in state_dict if key.startswith(prefix)]
        theirs = {name: state_dict[prefix + name] for name in names if name.startswith(self.pygt_prefix)}
        if theirs:
            ours = self.converted(theirs)
            if ours is None:
                raise RuntimeError(
                    f"These weights were trained with PyG-T's {type(self).__name__}, which {self.fault}. This class "
                    "computes the paper's equation, so they would give other results. Train it anew."
                )
            for name in theirs:
                del state_dict[prefix + name]
            state_dict.update({prefix + name: value for name, value in ours.items()})
        super()._load_from_state_dict(state_dict, prefix, *rest)
