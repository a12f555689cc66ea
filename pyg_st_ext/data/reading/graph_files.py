"""What a graph file holds, before it is matched to a series."""

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import scipy.sparse

from pyg_st_ext.data.ids import as_id, listed
from pyg_st_ext.data.reading import columns
from pyg_st_ext.data.reading.arrays import open_npz
from pyg_st_ext.data.reading.frames import Numbers
from pyg_st_ext.data.reading.numbers import as_numbers, kind_of
from pyg_st_ext.data.reading.options import EdgeValues, Options, option
from pyg_st_ext.data.reading.pickles import Record, as_array, unpickled
from pyg_st_ext.data.reading.sheets import Sheet


class Matrix(NamedTuple):
    """A row for each source and a column for each target, dense or sparse."""

    values: Any
    sources: list[Any] | None = None
    targets: list[Any] | None = None
    holds: EdgeValues | None = None


class EdgeList(NamedTuple):
    """`ends` is `[2, E]`: ids, or positions if the file can have no ids."""

    ends: np.ndarray
    values: np.ndarray | None
    holds: EdgeValues | None = None
    has_ids: bool = True


class Coordinates(NamedTuple):
    """`degrees` is `[N, 2]`: latitude and longitude."""

    degrees: np.ndarray
    ids: list[Any] | None


type GraphFile = Matrix | EdgeList | Coordinates


def read_npy(path: Path, options: Options, num_nodes: int) -> GraphFile:
    array = np.lib.format.open_memmap(path, mode="r")
    return _from_array(array, num_nodes)


def read_npz(path: Path, options: Options, num_nodes: int) -> GraphFile:
    with open_npz(path) as file:
        if "format" in file.files and "shape" in file.files:
            return Matrix(scipy.sparse.load_npz(path))
        if "edge_index" in file.files:
            others = [name for name in file.files if name != "edge_index"]
            name, holds = _edge_column(others, options)
            return EdgeList(file["edge_index"], None if name is None else file[name], holds, has_ids=False)
        if len(file.files) != 1:
            raise ValueError(f"Expected one matrix, or edge_index and edge_weight; got {listed(file.files)}.")
        return _from_array(file[file.files[0]], num_nodes, _named_kind(file.files[0]))


def read_pickle(path: Path, options: Options, num_nodes: int) -> GraphFile:
    """DCRNN's list of the ids, their positions and the weights; or a matrix alone."""
    match unpickled(path.read_bytes()):
        case [ids, dict(), matrix]:
            ids = as_array(ids).tolist() if isinstance(ids, Record) else ids
            ids = [as_array(name).item() if isinstance(name, Record) else name for name in ids]
            return Matrix(as_array(matrix), ids, ids, "weights")
        case matrix:
            return Matrix(as_array(matrix))


def read_parquet(path: Path, options: Options, num_nodes: int) -> GraphFile:
    return from_frame(pd.read_parquet(path), options)


def from_frame(frame: pd.DataFrame, options: Options) -> GraphFile:
    """Its index may hold the ids."""
    if len(frame) == frame.shape[1] and sorted(map(as_id, frame.index)) == sorted(map(as_id, frame.columns)):
        has_ids = not isinstance(frame.columns, pd.RangeIndex)
        return Matrix(as_numbers(frame), *((frame.index.tolist(), frame.columns.tolist()) if has_ids else ()))
    names = [name or "" for name in frame.index.names]
    is_kept = len(set(names)) == len(names) and not set(names) & set(frame.columns)
    return from_table(frame.reset_index(names=names, drop=not is_kept), options)


def read_csv(path: Path, options: Options, num_nodes: int) -> GraphFile:
    sheet = Sheet(path, options)
    first, width = sheet.first, len(sheet.first)
    ends = columns.SOURCE + columns.TARGET
    # In a matrix, such names would be node ids, and so would name rows too.
    is_named = len(columns.named(first, ends)) > 1 or _coordinate_columns(first)
    if is_named and not any(row[0] in first[1:] for row in sheet.body if row[0]):
        frame = sheet.read(True, lambda _, name: columns.simplified(name) in ends + columns.NODE + columns.ROW_NUMBER)
        return from_table(frame.dropna(how="all"), options, sheet.numbers)
    if width > 3 or _is_small_matrix(sheet, num_nodes):
        return _matrix(sheet)
    if width < 2:
        raise ValueError("Expected a matrix, an edge list or coordinates; got a single column.")
    if width == 3 and any(kind_of(row[1]) == "number" and not as_id(row[1]).isdecimal() for row in sheet.body):
        return _unnamed_coordinates(sheet)
    frame = sheet.read(sheet.has_named_columns, lambda place, _: place < 2).dropna(how="all")
    is_reversed = (
        columns.simplified(first[1]).startswith(("from", "source", "src", "origin")) and sheet.has_named_columns
    )
    names = ["to", "from"] if is_reversed else ["from", "to"]
    return from_table(frame.set_axis([*names, *frame.columns[2:]], axis=1), options, sheet.numbers)


def from_table(frame: pd.DataFrame, options: Options, numbers: Numbers = as_numbers) -> EdgeList | Coordinates:
    ends = [*columns.named(frame.columns, columns.SOURCE)[:1], *columns.named(frame.columns, columns.TARGET)[:1]]
    if len(ends) < 2:
        if not (degrees := _coordinate_columns(frame.columns)):
            raise ValueError(
                f"Expected the columns 'from' and 'to', or 'latitude' and 'longitude'; got {listed(frame.columns)}."
            )
        return Coordinates(numbers(frame[degrees]), _id_column(frame.drop(columns=degrees)))
    if frame[ends].isna().any(axis=None):
        raise ValueError(f"The edge {listed(frame[frame[ends].isna().any(axis=1)].iloc[0].dropna())} lacks an end.")
    others = frame.columns.drop([*ends, *columns.named(frame.columns, columns.ROW_NUMBER)])
    numeric = [name for name in others if not _is_words(frame[name]) or _has_units(frame[name])]
    name, holds = _edge_column(numeric, options)
    return EdgeList(frame[ends].to_numpy(object).T, None if name is None else numbers(frame[[name]])[:, 0], holds)


def _edge_column(names: list[Any], options: Options) -> tuple[Any, EdgeValues | None]:
    if options.edge_column is not None:
        names = [columns.find(names, options.edge_column)]
    names = columns.named(names, columns.WEIGHT + columns.DISTANCE) or names
    if len(names) > 1:
        raise ValueError(f"Expected one value for each edge. Choose from {listed(names)} with {option('edge_column')}.")
    return (names[0], _named_kind(names[0])) if names else (None, None)


def _named_kind(name: Any) -> EdgeValues | None:
    simple = columns.simplified(name)
    return "weights" if simple in columns.WEIGHT else "distances" if simple in columns.DISTANCE else None


def _from_array(array: np.ndarray, num_nodes: int, holds: EdgeValues | None = None) -> GraphFile:
    if array.ndim == 2 and len(array) == 2 and array.dtype.kind in "iu" and array.shape != (num_nodes, num_nodes):
        return EdgeList(array, None, has_ids=False)
    return Matrix(array, holds=holds)


def _coordinate_columns(names: Any) -> list[Any]:
    found = [*columns.named(names, columns.LATITUDE)[:1], *columns.named(names, columns.LONGITUDE)[:1]]
    return found if len(found) == 2 else []


def _id_column(frame: pd.DataFrame) -> list[Any] | None:
    """A saved index holds the ids if it is words, or if nothing else can and it does not count from 0."""
    index = columns.named(frame.columns, columns.ROW_NUMBER)
    found = (
        columns.named(frame.columns, columns.NODE)
        or [name for name in index if _is_words(frame[name])]
        or [name for name in frame.columns if name not in index]
        or [name for name in index if list(map(as_id, frame[name])) != list(map(str, range(len(frame))))]
    )
    return frame[found[0]].tolist() if found else None


def _is_words(column: pd.Series) -> bool:
    kinds = [kind_of(str(cell).strip()) for cell in column.dropna().iloc[:20]]
    return 2 * kinds.count("number") <= len(kinds)


def _has_units(column: pd.Series) -> bool:
    """Distances such as `1.2 km` get an error, instead of being left out as words."""
    return _named_kind(column.name) is not None and column.astype(str).str.contains(r"\d").any()


def _is_small_matrix(sheet: Sheet, num_nodes: int) -> bool:
    """Two or three columns are an edge list, unless the series has just that many nodes."""
    width, rows = len(sheet.first), len(sheet.body) + 1
    is_numeric = all(sheet.kind(place) == "number" for place in range(width))
    return (is_numeric and num_nodes == width and rows in (width, width + 1)) or (
        rows == width and sheet.first[0] == ""
    )


def _matrix(sheet: Sheet) -> Matrix:
    """Its shape shows whether the first row and the first column hold ids."""
    frame = sheet.read(False, lambda place, _: place == 0).dropna(how="all")
    rows, width = frame.shape
    corner = kind_of(sheet.first[0])
    both = rows == width and (
        corner == "text" or (corner == "blank" and sorted(sheet.first[1:]) == sorted(map(str, frame.iloc[1:, 0])))
    )
    both = both or (rows == width and corner == "blank" and kind_of(sheet.body[0][1]) != "blank")
    top, side = both or rows == width + 1, both or width == rows + 1
    if not (rows == width or top or side):
        raise ValueError(
            f"Expected a square matrix, got {rows} rows and {width} columns. An edge list needs a header with 'from' "
            "and 'to', and coordinates one with 'latitude' and 'longitude'."
        )
    if top:
        frame = sheet.read(True, lambda place, _: side and place == 0).dropna(how="all")
    targets = frame.columns[int(side) :].tolist() if top else None
    sources = frame.iloc[:, 0].tolist() if side else targets
    return Matrix(sheet.numbers(frame.iloc[:, int(side) :]), sources, targets or sources)


def _unnamed_coordinates(sheet: Sheet) -> Coordinates:
    frame = sheet.read(sheet.has_named_columns, lambda place, _: place == 0).dropna(how="all")
    degrees = sheet.numbers(frame.iloc[:, 1:])
    beyond_poles = (np.abs(degrees) > 90).any(axis=0)
    if beyond_poles.sum() != 1:
        raise ValueError("These look like coordinates. Put a header above them that names 'latitude' and 'longitude'.")
    return Coordinates(degrees[:, ::-1] if beyond_poles[0] else degrees, frame.iloc[:, 0].tolist())
