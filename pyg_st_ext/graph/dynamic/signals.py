"""PyG-T's signals, read into and written from plain lists."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pyg_st_ext.graph.dynamic.inputs import as_array, as_tensor, check_length
from pyg_st_ext.graph.dynamic.presence import Presence
from pyg_st_ext.graph.pygt import LazyList, import_signal_class


def read_graphs(signal: Any) -> tuple[list[Any], list[Any]]:
    """The edges and weights of each snapshot."""
    if not hasattr(signal, "snapshot_count") or not (hasattr(signal, "edge_indices") or hasattr(signal, "edge_index")):
        raise TypeError(f"Expected a PyG-T signal with one type of node, got {type(signal).__name__}.")
    return _read(signal, "edge_indices", "edge_index"), _read(signal, "edge_weights", "edge_weight", _float32)


def read_nodes(signal: Any) -> tuple[int | None, Iterator[np.ndarray] | None, Tensor | None]:
    """The number of nodes, their masks and their features, each where the signal tells."""
    features = _read(signal, "features", "feature", _float32)
    counts = _row_counts(features) or _row_counts(_read(signal, "targets"))
    marked = "present" in signal.additional_feature_keys and signal.snapshot_count > 0
    num_nodes = max([*counts, len(signal.present[0])] if marked else counts, default=0)
    # Masks are made one by one, so that no `[T, N]` array exists.
    masks = None
    if marked:
        masks = (_padded(np.asarray(signal.present[step]), num_nodes) for step in range(signal.snapshot_count))
    elif len(set(counts)) > 1:
        masks = (np.arange(num_nodes) < count for count in counts)
    x = None
    if (
        set(_row_counts(features)) == {num_nodes}
        and len({part.shape for part in features}) == 1
        and features[0].numel()
    ):
        x = (
            features[0].expand(len(features), *features[0].shape)
            if hasattr(signal, "feature")
            else torch.stack(features)
        )
    return num_nodes if counts or marked else None, masks, x


def _read(signal: Any, changing: str, static: str = "", convert: Callable[[Any], Any] = lambda part: part) -> list[Any]:
    if not hasattr(signal, changing):
        return [convert(getattr(signal, static))] * signal.snapshot_count
    # By index, which leaves the signal's own loop position alone.
    return [convert(getattr(signal, changing)[step]) for step in range(signal.snapshot_count)]


def _float32(values: Any) -> Tensor | None:
    # Snapshots carry float32, whatever the signal stores.
    return None if values is None else as_tensor("the signal's features and weights", values).float()


def _row_counts(parts: list[Any]) -> list[int]:
    return [len(part) for part in parts] if all(np.ndim(part) for part in parts) else []


def _padded(mask: np.ndarray, num_nodes: int) -> np.ndarray:
    return np.pad(mask, (0, max(0, num_nodes - len(mask))))


def write_signal(
    graphs: list[tuple[np.ndarray, ...]], num_nodes: int, presence: Presence | None, features: Any, targets: Any
) -> Any:
    count = len(graphs)
    # Features without a channel take no memory, and tell PyG the number of nodes.
    features = [np.empty((num_nodes, 0), np.float32)] * count if features is None else _arrays("features", features)
    targets = [None] * count if targets is None else _arrays("targets", targets)
    check_length("features", len(features), count)
    check_length("targets", len(targets), count)
    for step, part in enumerate(features):
        if part is not None and not _has_rows(part, num_nodes, presence, step):
            raise ValueError(
                f"Expected features for {num_nodes} nodes, got shape {list(part.shape)} in snapshot {step}."
            )
    extra = {} if presence is None else {"present": LazyList(_mask, presence, range(count))}
    edge_indices, edge_weights = [graph[0] for graph in graphs], [graph[1] for graph in graphs]
    return import_signal_class("DynamicGraphTemporalSignal")(edge_indices, edge_weights, features, targets, **extra)


def _arrays(name: str, parts: Any) -> list[Any]:
    arrays = (None if part is None else as_array(name, part) for part in parts)
    # PyG-T drops booleans and unsigned integers.
    return [
        None if part is None else part.astype(np.int64 if part.dtype.kind in "biu" else part.dtype) for part in arrays
    ]


def _has_rows(features: np.ndarray, num_nodes: int, presence: Presence | None, step: int) -> bool:
    """Whether there is a row for each node. Those after the last present one may be left out."""
    if features.ndim == 0 or len(features) > num_nodes:
        return False
    return len(features) == num_nodes or (presence is not None and not presence.mask(step)[len(features) :].any())


def _mask(presence: Presence, step: int) -> np.ndarray:
    return presence.mask(step).long().numpy()
