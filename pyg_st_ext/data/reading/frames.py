"""Readings from a table: wide, with a column per node, or long, with a row per time and node."""

from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd

from pyg_st_ext.data.ids import as_id, listed
from pyg_st_ext.data.reading import columns
from pyg_st_ext.data.reading.dates import as_times, on_local_clock
from pyg_st_ext.data.reading.grid import on_grid
from pyg_st_ext.data.reading.numbers import as_numbers, kind_of
from pyg_st_ext.data.reading.options import Options, Readings, option

CELLS_ALWAYS_ALLOWED, MAX_CELLS_PER_ROW = 2**24, 100

type Numbers = Callable[[pd.DataFrame], np.ndarray]


def from_frame(frame: pd.DataFrame, options: Options, numbers: Numbers = as_numbers) -> Readings:
    if isinstance(frame.columns, pd.MultiIndex):
        return _from_channels(frame, options)
    if frame.columns.has_duplicates:
        raise ValueError(
            f"Expected distinct column names, got {listed(frame.columns[frame.columns.duplicated()])} twice."
        )
    if frame.empty:
        raise ValueError(f"Expected a table with readings, got {len(frame)} rows and {frame.shape[1]} columns.")
    has_ids = not isinstance(frame.columns, pd.RangeIndex)
    if any(frame.index.names) or not pd.api.types.is_integer_dtype(frame.index):
        frame = frame.reset_index(names=[name or "" for name in frame.index.names])
    time = time_columns(frame, options)
    node = _node_column(frame, time, options)
    if time:
        frame = _with_keys(frame, [*time, *([] if node is None else [node])])
    others = [column for column in frame.columns if column not in (*time, node)]
    chosen = [columns.find(others, name) for name in options.chosen]
    if node is None:
        notes = [
            name
            for name, dtype in frame.dtypes.items()
            if dtype.kind not in "iufb" and name in others and _is_notes(frame[name])
        ] + [name for name in others[:2] if _is_row_numbers(frame[name])]
        readings = _from_wide(
            frame, time, chosen or [name for name in others if name not in notes] or others, options, numbers
        )
        return readings if has_ids else readings._replace(node_ids=None)
    return _from_long(frame, time, node, chosen or _value_column(frame, others), options, numbers)


def time_columns(frame: pd.DataFrame, options: Options) -> list[Any]:
    """None, one, or a date and a time of day."""
    if options.time is not None:
        return [columns.find(list(frame.columns), options.time)]
    named = columns.named(frame.columns, columns.TIME)
    if sorted(map(columns.simplified, named[:2])) == ["date", "time"] and _kind(frame[named[1]]) == "text":
        return named[:2]
    dated = [
        column for column, dtype in frame.dtypes.items() if dtype.kind not in "iufb" and _kind(frame[column]) == "date"
    ]
    return (
        [column for column in named if column in dated] or dated or named or [c for c in frame.columns[:1] if c == ""]
    )[:1]


def _node_column(frame: pd.DataFrame, time: list[Any], options: Options) -> Any:
    if options.node is not None and not time:
        raise ValueError(f"A long table needs a column of times. Name it with {option('time')}.")
    if options.node is not None:
        return columns.find(list(frame.columns), options.node)
    named = [column for column in columns.named(frame.columns, columns.NODE) if column not in time]
    if named and not time:
        raise ValueError(f"Found the node ids {named[0]!r}, but no column of times. Name it with {option('time')}.")
    return named[0] if named else None


def _kind(column: pd.Series) -> str:
    kinds = [kind_of(str(cell).strip()) for cell in column.iloc[:1000].dropna().iloc[:20]]
    return max(("number", "date", "text"), key=kinds.count)


def _is_notes(column: pd.Series) -> bool:
    """Words alone. A column with even one digit in it may hold readings, and gets an error instead."""
    return _kind(column) == "text" and not column.dropna().astype(str).str.contains(r"\d").any()


def _is_row_numbers(column: pd.Series) -> bool:
    """What pandas and R add to a table each time that they save it."""
    name = columns.simplified(column.name)
    if name not in (*columns.ROW_NUMBER, "x", "t") or column.dtype.kind not in "iuf":
        return False
    counts_up = len(column) > 2 and (np.diff(column) == 1).all()
    return counts_up or (name in columns.ROW_NUMBER and column.is_unique and (column % 1 == 0).all())


def _value_column(frame: pd.DataFrame, others: list[Any]) -> list[Any]:
    numeric = [column for column in others if column != "" and _kind(frame[column]) == "number"] or others
    found = columns.named(numeric, columns.VALUE)[:1] or numeric
    if len(found) != 1:
        choices = f" from {listed(found)}" if found else ""
        raise ValueError(f"Expected one column of readings, got {len(found)}. Choose{choices} with {option('values')}.")
    return found


def _with_keys(frame: pd.DataFrame, keys: list[Any]) -> pd.DataFrame:
    """The rows that have a time and a node. The others must be blank."""
    lacking = frame[keys].isna().any(axis=1)
    if not lacking.any():
        return frame
    filled = frame[lacking].notna().any(axis=1)
    if filled.any():
        row = frame[lacking][filled].iloc[0]
        raise ValueError(f"The row with {listed(row.dropna())} has nothing in column {row[keys].isna().idxmax()!r}.")
    if lacking.all():
        raise ValueError("Expected rows of data, but all are blank.")
    return frame[~lacking]


def _steps(frame: pd.DataFrame, time: list[Any], nodes: np.ndarray, options: Options) -> tuple[np.ndarray, pd.Index]:
    """Each row's step, and all steps. Only the distinct cells are parsed."""
    cells = frame[time[0]] if len(time) == 1 else frame[time[0]].astype(str) + " " + frame[time[1]].astype(str)
    codes, distinct = pd.factorize(cells)
    times = as_times(
        pd.Index(np.asarray(distinct)) if isinstance(distinct, pd.CategoricalIndex) else distinct, str(time[0]), options
    )
    if options.timezone is not None and isinstance(times, pd.DatetimeIndex):
        repeated = pd.DataFrame({"time": codes, "node": nodes}).duplicated(
            keep="first" if times[0] <= times[-1] else "last"
        )
        codes, times = pd.factorize(on_local_clock(times[codes], options.timezone, ~repeated.to_numpy()))
    places, steps = on_grid(times, options.step)
    return places[codes], steps


def _from_wide(frame: pd.DataFrame, time: list[Any], nodes: list[Any], options: Options, numbers: Numbers) -> Readings:
    if not nodes:
        raise ValueError("Expected a column of readings for each node, but found only times.")
    if "" in nodes:
        raise ValueError("Expected a node id above every column of readings, but one has none.")
    values, times = numbers(frame[nodes]), None
    if time:
        places, steps = _steps(frame, time, np.zeros(len(frame), dtype=int), options)
        values = _placed(values, places, len(steps), lambda place, column: (nodes[column], steps[place]))
        times = steps if isinstance(steps, pd.DatetimeIndex) else None
    return Readings(values, times, nodes)


def _from_long(
    frame: pd.DataFrame, time: list[Any], node: Any, chosen: list[Any], options: Options, numbers: Numbers
) -> Readings:
    codes, cells = pd.factorize(frame[node])
    places, steps = _steps(frame, time, codes, options)
    names = _one_spelling([as_id(cell) if isinstance(cell, str) else cell for cell in cells.tolist()], codes, places)
    ids = sorted(set(names), key=lambda name: (0, int(name), str(name)) if str(name).isdecimal() else (1, 0, str(name)))
    nodes = pd.Index(ids, dtype=object).get_indexer(names)[codes]
    if len(steps) * len(ids) > max(CELLS_ALWAYS_ALLOWED, MAX_CELLS_PER_ROW * len(frame)):
        raise ValueError(
            f"The {len(frame):,} rows would fill under 1% of {len(steps):,} steps at {len(ids):,} nodes. "
            f"Does {node!r} hold the node ids? Name their column with {option('node')}."
        )
    values = _placed(
        numbers(frame[chosen]),
        places * len(ids) + nodes,
        len(steps) * len(ids),
        lambda place, _: (ids[place % len(ids)], steps[place // len(ids)]),
    )
    times = steps if isinstance(steps, pd.DatetimeIndex) else None
    return Readings(values.reshape(len(steps), len(ids), -1), times, ids, [str(name) for name in chosen])


def _one_spelling(names: list[Any], codes: np.ndarray, places: np.ndarray) -> list[Any]:
    """Ids that differ only in case are one node under its usual spelling, unless two have a reading at one time."""
    folded = pd.Series([str(name).casefold() for name in names])
    for _, group in folded[folded.duplicated(keep=False)].groupby(folded):
        rows = np.isin(codes, group.index)
        if not pd.DataFrame({"code": codes[rows], "place": places[rows]}).drop_duplicates().duplicated("place").any():
            usual = names[np.bincount(codes[rows]).argmax()]
            names = [usual if code in group.index else name for code, name in enumerate(names)]
    return names


def _from_channels(frame: pd.DataFrame, options: Options) -> Readings:
    """Columns by node and channel, as `to_frame` gives them."""
    if frame.columns.nlevels != 2 or frame.columns.has_duplicates:
        raise ValueError("Expected a column for each node, or for each node and channel.")
    if columns.named(frame.columns.names[1:], columns.NODE) or frame.columns.names[0] == "channel":
        frame = frame.swaplevel(axis=1)
    ids, channels = (frame.columns.unique(level) for level in range(2))
    flat = frame.reindex(columns=pd.MultiIndex.from_product([ids, channels]))
    values, times, *_ = from_frame(flat.set_axis(pd.RangeIndex(flat.shape[1]), axis=1), options)
    names = None if channels.tolist() == list(range(len(channels))) else [str(name) for name in channels]
    return Readings(values.reshape(len(values), len(ids), -1), times, ids.tolist(), names)


def _placed(
    values: np.ndarray, places: np.ndarray, size: int, node_and_time: Callable[[int, int], tuple[Any, Any]]
) -> np.ndarray:
    """The rows at their places, and NaN elsewhere. Rows at one place must agree where both have a reading."""
    if len(places) == size and (np.diff(places) == 1).all():
        return values
    out = np.full((size, values.shape[1]), np.nan, dtype=values.dtype)
    out[places] = values
    repeated = np.bincount(places, minlength=size)[places] > 1
    places, values = places[repeated], values[repeated]
    np.fmax.at(out, places, values)
    for row, column in np.argwhere(values < out[places])[:1]:
        node, time = node_and_time(places[row], column)
        raise ValueError(
            f"Node {node!r} has both {values[row, column]:g} and {out[places[row], column]:g} at {time}. Keep one. "
            f"If the clocks went back then, give {option('timezone')}; if a column holds node ids, name it with "
            f"{option('node')}."
        )
    return out
