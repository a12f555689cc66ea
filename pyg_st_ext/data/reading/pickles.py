"""The data in a pickle, without running any of it: each function or class that it names becomes an inert record."""

import io
import pickle
from typing import Any

import numpy as np


class Record:
    """A call that the pickle asked for, and that was not made."""

    name = ""
    arguments: tuple[Any, ...] = ()
    state: Any = None

    def __init__(self, *arguments: Any) -> None:
        self.arguments = arguments

    def __call__(self, *arguments: Any) -> "Record":
        return Record(*arguments)

    def __setstate__(self, state: Any) -> None:
        self.state = state


class _InertUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> type[Record]:
        return type("Record", (Record,), {"name": name})


def unpickled(content: bytes) -> Any:
    try:
        # Python 2 wrote bytes as strings, which only this encoding gives back unchanged.
        return _InertUnpickler(io.BytesIO(content), encoding="latin1").load()
    except Exception as error:
        raise ValueError(f"Expected a pickle of plain data, but it cannot be read: {error}.") from error


def as_array(record: Any) -> np.ndarray:
    """The array or scalar that numpy pickled, if it holds numbers or text."""
    match record:
        case Record(name="_reconstruct", state=(_, shape, dtype, is_fortran, content)):
            order = "F" if is_fortran else "C"
        case Record(name="_frombuffer", arguments=(content, dtype, shape, order, *_)):
            pass
        case Record(name="scalar", arguments=(dtype, content)):
            shape, order = (), "C"
        case _:
            found = f"a call of {record.name!r}" if isinstance(record, Record) else type(record).__name__
            raise ValueError(f"Expected a numpy array in the pickle, got {found}. Nothing in it was run.")
    match content:
        case Record(name="encode", arguments=(str(text), _)) | str(text):
            content = text.encode("latin1")
    match dtype:
        case Record(name="dtype", arguments=(str(code), *_), state=(_, str(byte_order), *_)) if code[0] in "biufUS":
            return np.frombuffer(content, np.dtype(code).newbyteorder(byte_order)).reshape(shape, order=order)  # type: ignore[arg-type, call-overload]
    raise ValueError("Expected an array of numbers in the pickle, got one of objects.")
