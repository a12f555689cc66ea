"""Published files, kept in the folder `$PYG_ST_DATA` or in the user's cache."""

import hashlib
import os
import sys
from pathlib import Path

from pyg_st_ext.data.files import write_atomically

HOST = "https://raw.githubusercontent.com/"


def data_folder() -> Path:
    import pooch

    return Path(os.environ.get("PYG_ST_DATA") or pooch.os_cache("pyg_st_ext")).expanduser()


def fetch(folder: str, address: str, checksum: str | None) -> Path:
    """The file at `address` on the host, downloaded if it is absent. `checksum` is a SHA-256 or a git blob id."""
    import pooch

    url, path = HOST + address, data_folder() / folder / address.rpartition("/")[2]
    if path.exists():
        if not _matches(path, checksum):
            raise ValueError(f"{path} is not the published file. Remove it, or replace it with {url}.")
        return path
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with write_atomically(path) as partial:
            pooch.HTTPDownloader(progressbar=sys.stderr.isatty(), chunk_size=2**16)(url, partial, None)
            if not _matches(partial, checksum):
                raise ValueError(
                    f"The download of {url} has the wrong checksum. Try again, or save that file as {path}."
                )
    except OSError as error:
        raise OSError(f"Could not download {url}. Save that file as {path}.") from error
    return path


def _matches(path: Path, checksum: str | None) -> bool:
    if checksum is None:
        return True
    start = hashlib.sha256() if len(checksum) == 64 else hashlib.sha1(b"blob %d\0" % path.stat().st_size)
    with path.open("rb") as file:
        return hashlib.file_digest(file, lambda: start).hexdigest() == checksum
