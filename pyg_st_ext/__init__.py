"""Sparse spatio-temporal graph networks for PyTorch Geometric Temporal."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from pyg_st_ext.data import GraphSeries
    from pyg_st_ext.models import list_models
    from pyg_st_ext.training.building import build_model
    from pyg_st_ext.training.forecaster import Forecaster
    from pyg_st_ext.training.snapshot import SnapshotModel

__all__ = ["Forecaster", "GraphSeries", "SnapshotModel", "build_model", "list_models"]

# Loaded on first use, so that the operators come without Lightning or pandas.
_HOMES = {
    "Forecaster": "training.forecaster",
    "GraphSeries": "data",
    "SnapshotModel": "training.snapshot",
    "build_model": "training.building",
    "list_models": "models",
}
_PACKAGES = ("data", "dropin", "graph", "links", "models", "nn", "ops", "plots", "training")


def __getattr__(name: str) -> Any:
    if name not in __dir__():
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    try:
        module = import_module(f"{__name__}.{_HOMES.get(name, name)}")
    except AttributeError as error:  # `from ... import` would hide it behind "cannot import name".
        raise ImportError(f"Loading {name} failed: {error}") from error
    return getattr(module, name) if name in _HOMES else module


def __dir__() -> list[str]:
    return [*__all__, *_PACKAGES]
