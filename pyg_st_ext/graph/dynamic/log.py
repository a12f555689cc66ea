"""What contacts, events and streams share: rows `(u, v, t, ...)` in time order."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, ClassVar, Self

import numpy as np
import torch
from torch import Tensor
from torch_geometric.data import TemporalData

from pyg_st_ext.graph.dynamic.inputs import as_array, as_indices, as_tensor, check_shape, count_nodes
from pyg_st_ext.graph.dynamic.ranges import edge_keys
from pyg_st_ext.graph.dynamic.times import Times, read_times, show


class EventLog:
    """Directed edges at times, sorted stably by time.

    Attributes:
        edge_index: Sources and targets, `[2, E]`; also as `src` and `dst`.
        attributes: Further values with a row for each event, such as `msg`, in the same order.
    """

    # The constructor's arguments that a TemporalData holds beside `src`, `dst` and `t`. One of them must be there.
    _columns: ClassVar[tuple[str, ...]] = ()

    def _read(self, src: Any, dst: Any, t: Any, num_nodes: int | None, attributes: Mapping[str, Any] | None) -> Tensor:
        """Keep sorted copies, and return the order that sorts a subclass's own columns."""
        src, dst = as_tensor("src", src), as_tensor("dst", dst)
        t, self._dated = read_times("t", t)
        for name, column in (("src", src), ("dst", dst), ("t", t)):
            check_shape(name, column, src.numel())
        self.num_nodes = count_nodes(num_nodes, src, dst)
        self._t, order = t.sort(stable=True)
        ends = as_indices("src", src, self.num_nodes), as_indices("dst", dst, self.num_nodes)
        self.edge_index = torch.stack(ends)[:, order]
        self.attributes = {name: self._sorted(name, values, order) for name, values in (attributes or {}).items()}
        # What a TemporalData held that has no row for each event.
        self._others: dict[str, Any] = {}
        return order

    def _sorted(self, name: str, values: Any, order: Tensor) -> Tensor | np.ndarray:
        if name in ("src", "dst", "t", *self._columns):
            raise ValueError(f"Expected attributes named unlike the columns of {type(self).__name__}, got {name!r}.")
        if not isinstance(values, Tensor):
            values = as_array(name, values)
            values = as_tensor(name, values) if values.dtype.kind in "biuf" else values
        check_shape(name, values, len(order), more=True)
        return values.cpu()[order] if isinstance(values, Tensor) else values[order.numpy()]

    @property
    def src(self) -> Tensor:
        return self.edge_index[0]

    @property
    def dst(self) -> Tensor:
        return self.edge_index[1]

    @property
    def t(self) -> Times:
        """An int64 or float64 tensor, or a `datetime64[ns]` array if dates were given."""
        return show(self._t, self._dated)

    @classmethod
    def from_temporal_data(cls, data: TemporalData, num_nodes: int | None = None) -> Self:
        """From PyG's `TemporalData`. `msg` and all else that it holds come back in :meth:`to_temporal_data`."""
        if not isinstance(data, TemporalData):
            raise TypeError(f"Expected a TemporalData, got {type(data).__name__}.")
        # A stored edge_index only repeats src and dst, and TemporalData derives it again.
        rest = {name: values for name, values in data.to_dict().items() if name != "edge_index"}
        for names in (("src",), ("dst",), ("t",), cls._columns):
            if names and not rest.keys() & names:
                raise ValueError(f"Expected a TemporalData with {' or '.join(names)}, got one with {sorted(rest)}.")
        columns = {name: rest.pop(name) for name in ("src", "dst", "t", *cls._columns) if name in rest}
        rows = [name for name, values in rest.items() if name == "msg" or _has_rows(values, len(columns["src"]))]
        columns |= {"num_nodes": num_nodes, "attributes": {name: rest.pop(name) for name in rows}}
        log = cls(**columns)
        log._others = rest
        return log

    def to_temporal_data(self) -> TemporalData:
        """PyG's `TemporalData`, in time order. Dates become int64 nanoseconds."""
        columns = {"src": self.src, "dst": self.dst, "t": self._t, **self._own_columns(), **self.attributes}
        copies = {name: part.clone() if isinstance(part, Tensor) else part.copy() for name, part in columns.items()}
        return TemporalData(**copies, **self._others)

    def _own_columns(self) -> dict[str, Tensor]:
        return {}

    def _keys(self) -> Tensor:
        return edge_keys(self.edge_index, self.num_nodes)

    def __len__(self) -> int:
        return len(self._t)

    def __repr__(self) -> str:
        return f"{type(self).__name__}(num_events={len(self)}, num_nodes={self.num_nodes})"


def _has_rows(values: Any, count: int) -> bool:
    shape = (len(values),) if isinstance(values, list | tuple) else getattr(values, "shape", ())
    return tuple(shape[:1]) == (count,)
