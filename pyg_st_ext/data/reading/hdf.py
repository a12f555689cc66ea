"""HDF5 files. h5py reads pandas' frames too, because pandas itself would unpickle their attributes."""

from dataclasses import replace
from datetime import UTC, timedelta, timezone
from pathlib import Path
from typing import Any

import h5py
import numpy as np
import pandas as pd

from pyg_st_ext.data.reading.arrays import check_size, choose, stacked
from pyg_st_ext.data.reading.frames import from_frame
from pyg_st_ext.data.reading.options import Options, Readings
from pyg_st_ext.data.reading.pickles import Record, unpickled


def read_hdf(path: Path, options: Options) -> Readings:
    with h5py.File(path, "r") as file:
        items: dict[str, Any] = {}
        file.visititems(items.__setitem__)
        frames = {name: item for name, item in items.items() if "pandas_type" in item.attrs}
        if not frames:
            arrays = {name: item for name, item in items.items() if isinstance(item, h5py.Dataset) and item.ndim > 1}
            # CCRNN's files hold each channel as one array.
            channels = len({item.shape for item in arrays.values()}) == 1 and not options.chosen
            return stacked({name: _loaded(arrays[name]) for name in (arrays if channels else choose(arrays, options))})
        name, *others = choose(frames, options)
        if others:
            raise ValueError(f"Expected one DataFrame to read, got {1 + len(others)}.")
        parts = {key.removeprefix(f"{name}/"): item for key, item in items.items() if key.startswith(f"{name}/")}
        reader = {"frame": _fixed_frame, "frame_table": _table_frame}.get(_text(frames[name].attrs["pandas_type"]))
        if reader is None or any("_level" in key for key in parts):
            raise ValueError(f"Expected {name!r} to be a DataFrame with one row per time and one column per node.")
        return from_frame(reader(frames[name], parts), replace(options, values=None))


def _fixed_frame(group: h5py.Group, parts: dict[str, h5py.Dataset]) -> pd.DataFrame:
    blocks = [
        pd.DataFrame(
            _loaded(parts[f"block{number}_values"]), columns=_labels(parts[f"block{number}_items"]), copy=False
        )
        for number in range(group.attrs["nblocks"])
        if _is_numeric(parts[f"block{number}_values"])
    ]
    index = parts["axis1"]
    rows = _index(_loaded(index), _text(index.attrs["kind"]), index.attrs.get("tz"))
    return pd.concat(blocks, axis=1)[_labels(parts["axis0"])].set_axis(rows)


def _table_frame(group: h5py.Group, parts: dict[str, h5py.Dataset]) -> pd.DataFrame:
    table, attributes = _loaded(parts["table"]), parts["table"].attrs
    blocks = [
        pd.DataFrame(table[name].reshape(len(table), -1), columns=unpickled(attributes[f"{name}_kind"]))
        for name in unpickled(group.attrs["values_cols"])
    ]
    rows = _index(
        table["index"], _text(attributes["index_kind"]), unpickled(group.attrs["info"]).get("index", {}).get("tz")
    )
    return pd.concat(blocks, axis=1)[unpickled(group.attrs["non_index_axes"])[0][1]].set_axis(rows)


def _is_numeric(block: h5py.Dataset) -> bool:
    if block.dtype.kind not in "iuf" or "value_type" in block.attrs:
        raise ValueError("Expected a DataFrame of numbers, with the times as its index; got a column of another type.")
    return True


def _index(values: np.ndarray, kind: str, zone: Any) -> pd.Index:
    if not kind.startswith("datetime64"):
        return pd.Index(_decoded(values))
    times = pd.DatetimeIndex(values.astype(kind if "[" in kind else "datetime64[ns]"))
    if isinstance(zone, bytes):
        zone = unpickled(zone) if zone.endswith(b".") else _text(zone)
    match zone:
        case None:
            return times
        case Record(name="timezone", arguments=(Record(name="timedelta", arguments=parts), *_)):
            zone = timezone(timedelta(*parts))
        case Record(name="_UTC"):
            zone = UTC
        case Record(arguments=(str(name), *_)):
            zone = name
    if not isinstance(zone, str | timezone) or str(zone).startswith("dateutil/"):
        raise ValueError("Expected the times' zone to have a name such as 'Europe/Berlin'.")
    return times.tz_localize(UTC).tz_convert(zone)


def _labels(dataset: h5py.Dataset) -> list[Any]:
    return _decoded(_loaded(dataset))


def _decoded(values: np.ndarray) -> list[Any]:
    if values.dtype.kind == "O":
        raise ValueError("Expected labels that are all text or all numbers; pandas has pickled these.")
    return [_text(value) if isinstance(value, bytes) else value for value in values.tolist()]


def _text(value: bytes | str) -> str:
    return value.decode() if isinstance(value, bytes) else value


def _loaded(dataset: h5py.Dataset) -> np.ndarray:
    if dataset.external or dataset.is_virtual:
        raise ValueError(f"Expected {dataset.name!r} to hold its values, but it points to other files.")
    check_size(dataset.shape)
    return dataset[()]
