"""Argument checks that every package shares."""

from collections.abc import Collection
from difflib import get_close_matches
from numbers import Integral

from torch import Tensor

MAX_WIDTH = 2**14
# Beyond these, building or running a model would exhaust time or memory before it could fail.
MAX_COUNTS = {
    **dict.fromkeys(["K", "hops", "num_layers", "num_blocks", "num_convs", "num_levels", "nb_block"], 1024),
    **dict.fromkeys(["daily", "weekly"], 1024),
    **dict.fromkeys(["window", "horizon", "len_input", "num_for_predict", "periods", "rank"], 100_000),
}


def check_counts(minimum: int = 1, /, **counts: object) -> None:
    for name, value in counts.items():
        if not isinstance(value, Integral) or int(value) < minimum:
            raise ValueError(f"Expected {name} to be a whole number of {minimum} or more, got {value!r}.")
        is_hidden_width = name.endswith("_channels") and name not in ("in_channels", "out_channels")
        _check_maximum(name, int(value), MAX_WIDTH if is_hidden_width else MAX_COUNTS.get(name))


def check_widths(**widths: int) -> None:
    """Check hidden widths whose names do not say that they are."""
    check_counts(**widths)
    for name, value in widths.items():
        _check_maximum(name, value, MAX_WIDTH)


def _check_maximum(name: str, value: int, maximum: int | None) -> None:
    if maximum is not None and value > maximum:
        raise ValueError(f"Expected {name} to be at most {maximum:,}, got {value:,}.")


def check_optional_counts(**counts: object) -> None:
    check_counts(**{name: value for name, value in counts.items() if value is not None})


def check_choice(name: str, value: object, choices: Collection[object]) -> None:
    if value not in choices:
        raise ValueError(f"Expected {name} to be one of {', '.join(map(repr, choices))}; got {value!r}.")


def check_tensor(name: str, value: object) -> None:
    if not isinstance(value, Tensor):
        raise TypeError(f"Expected {name} as a torch tensor, got {type(value).__name__}.")


def check_features(x: Tensor, channels: int, axes: str = "..., nodes") -> None:
    """Check that `x` has the named axes, of which `...` stands for any number, and then the channels."""
    check_tensor("features", x)
    min_dim = axes.count(",") + (1 if "..." in axes else 2)
    if x.dim() < min_dim or ("..." not in axes and x.dim() > min_dim) or x.size(-1) != channels or x.numel() == 0:
        raise ValueError(f"Expected features of shape [{axes}, {channels}], got {list(x.shape)}.")


def check_heads(channels: int, heads: int) -> None:
    check_counts(heads=heads)
    if channels % heads:
        raise ValueError(f"The number of channels ({channels}) must be divisible by heads ({heads}).")


def format_suggestion(name: str, known: Collection[str]) -> str:
    return "".join(f"Did you mean {match!r}? " for match in get_close_matches(str(name).lower(), known, n=1))
