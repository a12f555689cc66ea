"""Atomic file writes."""

import glob
import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

type PathLike = str | os.PathLike[str]

# File systems may store a modification time this coarsely.
MTIME_TOLERANCE_SECONDS = 2


@contextmanager
def write_atomically(path: PathLike) -> Iterator[Path]:
    """Yield a temporary file, which replaces `path` if the block ends without an error."""
    target = check_writable(path).resolve()
    prefix = f".{target.name[:100]}."
    _remove_stale_files(target.parent, prefix)
    partial = target.with_name(f"{prefix}{os.getpid()}-{secrets.token_hex(4)}.partial")
    try:
        partial.touch(exist_ok=False)
        if target.exists():
            shutil.copymode(target, partial)
        yield partial
        with partial.open("rb+") as file:
            os.fsync(file.fileno())
        partial.replace(target)
    except OSError as error:
        if error.errno is None or error.filename not in (None, str(partial)):
            raise
        raise OSError(error.errno, error.strerror, str(path)) from error
    finally:
        partial.unlink(missing_ok=True)


def _remove_stale_files(directory: Path, prefix: str) -> None:
    """Remove the temporary files of killed writers."""
    for partial in directory.glob(f"{glob.escape(prefix)}*.partial"):
        token = partial.stem.removeprefix(prefix)
        with suppress(OSError):
            if "." not in token and not _is_writer_running(token.split("-")[0], partial.stat().st_mtime):
                partial.unlink()


def _is_writer_running(pid: str, modification_time: float) -> bool:
    with suppress(ValueError, psutil.Error):
        # A process that started later has only reused the id.
        return psutil.Process(int(pid)).create_time() <= modification_time + MTIME_TOLERANCE_SECONDS
    return False


def check_writable(path: PathLike) -> Path:
    path = Path(path).expanduser()
    if path.exists() and not path.is_file():
        raise IsADirectoryError(f"Expected the name of a file to write, but {path} is a folder or a device.")
    if not path.parent.is_dir():
        raise FileNotFoundError(f"There is no folder {path.parent} for {path.name}.")
    if not os.access(path.parent, os.W_OK) or (path.exists() and not os.access(path, os.W_OK)):
        raise PermissionError(f"There is no permission to write {path}.")
    return path
