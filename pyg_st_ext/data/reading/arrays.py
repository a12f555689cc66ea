"""NumPy's files."""

from collections.abc import Collection
from math import prod
from pathlib import Path
from typing import Any

import numpy as np

from pyg_st_ext.data.ids import listed
from pyg_st_ext.data.reading.columns import find
from pyg_st_ext.data.reading.options import Options, Readings, option

MAX_VALUES = 2**33


def read_npy(path: Path, options: Options) -> Readings:
    return Readings(np.lib.format.open_memmap(path, mode="r"))


def read_npz(path: Path, options: Options) -> Readings:
    with open_npz(path) as file:
        return stacked({name: file[name] for name in choose(file.files, options)})


def open_npz(path: Path) -> Any:
    """Unlike `np.load`, this names a file that is no archive as that, instead of offering to unpickle it."""
    return np.lib.npyio.NpzFile(path.open("rb"), own_fid=True)


def choose(names: Collection[str], options: Options) -> list[str]:
    """The arrays that the user has named, or else the only one, or else `data`."""
    if options.chosen:
        return [find(list(names), name.lstrip("/")) for name in options.chosen]
    if len(names) == 1 or "data" in names:
        return ["data"] if "data" in names else list(names)
    raise ValueError(
        f"Expected one array of readings, got {len(names)}. Choose from {listed(names)} with {option('values')}."
    )


def stacked(arrays: dict[str, np.ndarray]) -> Readings:
    """One array as it is, or several `[T, N]` as channels."""
    first, *others = arrays.values()
    if not others:
        return Readings(first)
    if any(array.ndim != 2 or array.shape != first.shape for array in arrays.values()):
        raise ValueError(
            f"Expected {listed(arrays)} to be channels of one shape [steps, nodes]. Choose with {option('values')}."
        )
    return Readings(np.stack([first, *others], axis=2), channel_names=list(arrays))


def check_size(shape: tuple[int, ...]) -> None:
    if prod(shape) > MAX_VALUES:
        raise ValueError(
            f"Expected at most {MAX_VALUES:,} values to load, got {list(shape)}. An .npy file has no limit."
        )
