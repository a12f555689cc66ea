"""From a file or a DataFrame to the reader of its kind, and to errors that name the file."""

import csv
import os
import warnings
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from pyg_st_ext.data.files import PathLike
from pyg_st_ext.data.ids import as_id
from pyg_st_ext.data.reading import arrays, frames, graph_files, libcity, series_files
from pyg_st_ext.data.reading.dates import on_local_clock
from pyg_st_ext.data.reading.grid import as_step
from pyg_st_ext.data.reading.matching import Network, matched
from pyg_st_ext.data.reading.options import Options, Readings, option


def _read_hdf(path: Path, options: Options) -> Readings:
    from pyg_st_ext.data.reading.hdf import read_hdf

    return read_hdf(path, options)


TEXT = (".csv", ".tsv", ".txt")
SERIES_READERS: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(TEXT, series_files.read_csv),
    **dict.fromkeys((".parquet", ".pq"), series_files.read_parquet),
    **dict.fromkeys((".h5", ".hdf5", ".hdf"), _read_hdf),
    ".npy": arrays.read_npy,
    ".npz": arrays.read_npz,
}
GRAPH_READERS: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(TEXT, graph_files.read_csv),
    **dict.fromkeys((".parquet", ".pq"), graph_files.read_parquet),
    **dict.fromkeys((".pkl", ".pickle"), graph_files.read_pickle),
    ".npy": graph_files.read_npy,
    ".npz": graph_files.read_npz,
}


def read_series(source: PathLike | pd.DataFrame, options: Options) -> Readings:
    if isinstance(source, pd.DataFrame):
        return _completed(frames.from_frame(source, options), options)
    with _reading(source) as path:
        readings = (libcity.read_series if path.is_dir() else _reader(path, SERIES_READERS))(path, options)
        ids = readings.node_ids and [as_id(name) for name in readings.node_ids]
        return _completed(readings._replace(node_ids=ids), options)


def read_graph(source: PathLike | pd.DataFrame, readings: Readings, options: Options) -> Network | None:
    """None only for a LibCity folder without a graph."""
    nodes = readings.values.shape[1]
    if isinstance(source, pd.DataFrame):
        return matched(graph_files.from_frame(source, options), readings.node_ids, nodes, options)
    if not isinstance(source, str | os.PathLike):
        raise TypeError(f"Expected the graph as a file or a DataFrame, got {type(source).__name__}.")
    with _reading(source) as path:
        file = (libcity.read_graph if path.is_dir() else _reader(path, GRAPH_READERS))(path, options, nodes)
        return None if file is None else matched(file, readings.node_ids, nodes, options)


def _reader(path: Path, readers: dict[str, Callable[..., Any]]) -> Callable[..., Any]:
    if path.suffix.lower() not in readers:
        raise ValueError(f"Expected a file that ends in one of {', '.join(readers)}.")
    return readers[path.suffix.lower()]


@contextmanager
def _reading(source: PathLike) -> Iterator[Path]:
    """Puts the file's name before whatever goes wrong with it."""
    path = Path(source).expanduser()
    if not path.exists():
        raise FileNotFoundError(f"There is no file {path}.")
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", pd.errors.DtypeWarning)
            yield path
    except UnicodeError as error:
        example = option("encoding", "'cp1252'")
        raise ValueError(
            f"{path} is not in the expected encoding. Save it as UTF-8, or give its own, such as {example}."
        ) from error
    except (FileNotFoundError, PermissionError):
        raise
    except (ValueError, OSError, EOFError, LookupError, csv.Error, zipfile.BadZipFile, zlib.error) as error:
        raise ValueError(f"{path}: {str(error).strip()}") from error


def _completed(readings: Readings, options: Options) -> Readings:
    """With the ids and times that the user has supplied."""
    values, times, ids, _ = readings
    if values.ndim not in (2, 3) or values.size == 0 or values.dtype.kind not in "biuf":
        raise ValueError(
            f"Expected numbers [steps, nodes] or [steps, nodes, channels], got {values.dtype} {list(values.shape)}."
        )
    if options.node_ids is not None:
        if ids is not None:
            raise ValueError(f"It has its own node ids. Leave out {option('node_ids')}.")
        ids = _id_list(options.node_ids, values.shape[1], options)
    if options.start is not None or (options.step is not None and times is None):
        if times is not None:
            raise ValueError(f"It has its own times. Leave out {option('start')}.")
        if options.start is None or options.step is None:
            raise ValueError(f"It has no times, so it needs both {option('start')} and {option('step')}, or neither.")
        first = pd.DatetimeIndex([options.start])
        first = first if options.timezone is None else on_local_clock(first, options.timezone, np.array([True]))
        times = pd.date_range(first[0], periods=len(values), freq=as_step(options.step))
    if not isinstance(values, np.memmap) and np.isinf(values).any():
        step, node = np.argwhere(np.isinf(values))[0, :2]
        where = f"node {node if ids is None else ids[node]} at {f'step {step}' if times is None else times[step]}"
        raise ValueError(f"Expected finite readings, got an infinite one for {where}.")
    return readings._replace(times=times, node_ids=ids)


def _id_list(given: Any, count: int, options: Options) -> list[Any]:
    if not isinstance(given, str | os.PathLike):
        return list(given)
    with _reading(given) as path:
        lines = path.read_text(encoding=options.encoding).splitlines()
    # DCRNN lists its ids on one line.
    cells = next(csv.reader(lines)) if len(lines) == 1 else [next(csv.reader([line]), [""])[0] for line in lines]
    ids = [as_id(cell) for cell in cells if cell.strip()]
    if len(ids) != count:
        raise ValueError(f"Expected an id for each of {count} nodes in {path}, got {len(ids)}.")
    return ids
