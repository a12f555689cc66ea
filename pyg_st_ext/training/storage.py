"""Nested values with tensors in them, as one checked safetensors file. Nothing is pickled."""

import hashlib
import json
import os
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import safetensors
import safetensors.torch
import torch
from torch import Tensor

from pyg_st_ext.data.files import PathLike, write_atomically

FORMAT_VERSION = 3


class StoredFile(NamedTuple):
    content: dict[str, Any]
    version: int


def write(path: PathLike, kind: str, content: dict[str, Any]) -> None:
    text, tensors = _flatten_content(content)
    metadata = {
        "format": f"pyg_st_ext {kind}",
        "version": str(FORMAT_VERSION),
        "content": text,
        "sha256": _hash_content(text, tensors),
    }
    with write_atomically(path) as partial:
        partial.write_bytes(safetensors.torch.save(tensors, metadata))


def read(path: PathLike, kind: str) -> StoredFile:
    path = Path(path).expanduser()
    if not path.is_file():
        raise FileNotFoundError(f"There is no file {path}.")
    try:
        with safetensors.safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
            _check_format(path, metadata, kind)
            # Copied, so that nothing stays mapped from a file that may be written over.
            tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
    except safetensors.SafetensorError as error:
        raise ValueError(f"{path} is damaged, or is no saved {kind}: {error}.") from error
    if _hash_content(metadata.get("content", ""), tensors) != metadata.get("sha256"):
        raise ValueError(f"{path} is damaged: its content does not match its checksum.")
    return StoredFile(_restore_value(json.loads(metadata["content"]), tensors), int(metadata["version"]))


def compute_digest(content: dict[str, Any]) -> str:
    return _hash_content(*_flatten_content(content))


def _check_format(path: Path, metadata: dict[str, str], kind: str) -> None:
    found = metadata.get("format", "")
    version = metadata.get("version", "")
    if found != f"pyg_st_ext {kind}" or not version.isdecimal():
        other = f"a saved {found.split()[-1]}" if found.startswith("pyg_st_ext ") else "another program's file"
        raise ValueError(f"Expected a saved {kind}, but {path} is {other}.")
    if int(version) > FORMAT_VERSION:
        raise ValueError(f"{path} has format {version}, and this pyg_st_ext reads up to {FORMAT_VERSION}. Upgrade it.")


def _flatten_content(content: dict[str, Any]) -> tuple[str, dict[str, Tensor]]:
    """JSON in which every object is a tag for what JSON lacks, and the tensors that it names by their path."""
    tensors: dict[str, Tensor] = {}

    def encode_value(value: Any, path: str) -> Any:
        if isinstance(value, Tensor | np.ndarray):
            name = path if path not in tensors else f"{path}#{len(tensors)}"
            tensors[name] = torch.as_tensor(value).detach().to("cpu", copy=True).contiguous()
            return {"tensor" if isinstance(value, Tensor) else "array": name}
        if isinstance(value, dict):
            return {
                "dict": [
                    [encode_value(key, path), encode_value(item, f"{path}.{key}".lstrip("."))]
                    for key, item in value.items()
                ]
            }
        if isinstance(value, list | tuple):
            items = [encode_value(item, f"{path}.{index}") for index, item in enumerate(value)]
            return items if isinstance(value, list) else {"tuple": items}
        value = os.fspath(value) if isinstance(value, os.PathLike) else value
        value = value.item() if isinstance(value, np.generic) else value
        if not isinstance(value, str | int | float | None):
            raise TypeError(f"Cannot save {path}, of type {type(value).__name__}. Use text, numbers, lists or tensors.")
        return value

    return json.dumps(encode_value(content, "")), tensors


def _restore_value(value: Any, tensors: dict[str, Tensor]) -> Any:
    match value:
        case {"tensor": name}:
            return tensors[name]
        case {"array": name}:
            return tensors[name].numpy()
        case {"dict": pairs}:
            return {_restore_value(key, tensors): _restore_value(item, tensors) for key, item in pairs}
        case {"tuple": items}:
            return tuple(_restore_value(items, tensors))
        case list():
            return [_restore_value(item, tensors) for item in value]
    return value


def _hash_content(text: str, tensors: dict[str, Tensor]) -> str:
    result = hashlib.sha256(text.encode())
    for name in sorted(tensors):
        result.update(f"{name} {tensors[name].dtype} {list(tensors[name].shape)}".encode())
        result.update(tensors[name].reshape(-1).view(torch.uint8).numpy().data if tensors[name].numel() else b"")
    return result.hexdigest()
