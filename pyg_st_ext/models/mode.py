"""The choice between a model's exact form and its sparse approximation."""

from typing import Any, Literal

import torch
from torch import nn

from pyg_st_ext._validation import check_choice

# Part of the models' definition: it determines their function and their saved parameters.
MAX_EXACT_NODES = 1024

type ModeName = Literal["auto", "exact", "sparse"]


class Mode(nn.Module):
    """`"auto"` is exact up to 1,024 nodes. The choice is printed with the model, and saved with its weights."""

    def __init__(self, name: ModeName, num_nodes: int) -> None:
        super().__init__()
        check_choice("mode", name, ("auto", "exact", "sparse"))
        self.is_sparse = num_nodes > MAX_EXACT_NODES if name == "auto" else name == "sparse"
        self.register_buffer("sparse", torch.tensor(self.is_sparse))
        self.register_load_state_dict_pre_hook(_reject_other_mode)

    @property
    def name(self) -> str:
        return "sparse" if self.is_sparse else "exact"

    def extra_repr(self) -> str:
        return self.name


def _reject_other_mode(mode: Mode, state: dict[str, Any], prefix: str, *_: Any) -> None:
    if bool(state.get(f"{prefix}sparse", mode.is_sparse)) != mode.is_sparse:
        other = "exact" if mode.is_sparse else "sparse"
        raise ValueError(f"These weights were trained in the {other} mode. Build the model with mode={other!r}.")
