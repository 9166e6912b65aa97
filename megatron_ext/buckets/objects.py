"""What the rest of the package does with objects: find, list, read and keep a local copy."""

import fcntl
import io
import os
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from megatron_ext.buckets import client
from megatron_ext.buckets.calls import call
from megatron_ext.buckets.client import ByteRange, StoredObject
from megatron_ext.errors import CorpusError
from megatron_ext.files import digest_of, sync

CACHE_VARIABLE = "MEGATRON_EXT_CACHE"

_PART_BYTES = 4 << 20
_PARTS_AT_ONCE = 8
_FIRST_READ_BYTES = 1 << 16


def find(*urls: str, optional: Sequence[str] = ()) -> list[StoredObject | None]:
    """None for an object that does not exist. One of the `optional` ones counts so also if that cannot be told."""
    return call(client.find, [(url, url in optional) for url in (*urls, *optional)])


def require(url: str) -> StoredObject:
    (stored,) = find(url)
    if stored is None:
        raise CorpusError(f"{url} does not exist, or no longer does.")
    return stored


def list_below(url: str) -> list[StoredObject]:
    """All objects in a folder and below it, by name."""
    return sorted(call(client.list_below, url))


def read(ranges: Sequence[ByteRange]) -> list[bytes]:
    """Many at once. An object that has changed is refused."""
    return call(client.read, ranges)


def blocks(stored: StoredObject, start: int, stop: int) -> Iterator[bytes]:
    """A long range, in parts that are fetched several at a time."""
    for first in range(start, stop, _PART_BYTES * _PARTS_AT_ONCE):
        starts = range(first, stop, _PART_BYTES)[:_PARTS_AT_ONCE]
        yield from read([ByteRange(stored, each, min(each + _PART_BYTES, stop)) for each in starts])


def open_object(stored: StoredObject) -> io.BufferedReader:
    """As a file in which one can seek."""
    return io.BufferedReader(_ObjectFile(stored))


class _ObjectFile(io.RawIOBase):
    """The longer it is read in sequence, the further it reads ahead."""

    def __init__(self, stored: StoredObject) -> None:
        self._stored = stored
        self._position = 0
        self._fetched = memoryview(b"")
        self._fetched_at = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        origins = {os.SEEK_SET: 0, os.SEEK_CUR: self._position, os.SEEK_END: self._stored.size}
        self._position = origins[whence] + offset
        return self._position

    def readinto(self, target: Any) -> int:
        if self._position >= self._stored.size:
            return 0
        if not 0 <= self._position - self._fetched_at < len(self._fetched):
            self._fetch(len(target))
        data = self._fetched[self._position - self._fetched_at :][: len(target)]
        target[: len(data)] = data
        self._position += len(data)
        return len(data)

    def _fetch(self, wanted: int) -> None:
        ahead = _FIRST_READ_BYTES
        if self._position == self._fetched_at + len(self._fetched):
            ahead = max(ahead, min(2 * len(self._fetched), _PART_BYTES * _PARTS_AT_ONCE))
        stop = min(self._position + max(wanted, ahead), self._stored.size)
        self._fetched = memoryview(b"".join(blocks(self._stored, self._position, stop)))
        self._fetched_at = self._position


def local_copy(stored: StoredObject) -> Path:
    """This version of the object, on the node's disk. The first process that asks fetches it, and the others wait."""
    try:
        path = _cache_folder() / f"{digest_of(stored)}{Path(stored.url).suffix}"
        with path.with_suffix(".lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not path.exists() or path.stat().st_size != stored.size:
                _download(stored, path)
    except OSError as error:
        raise CorpusError(f"{stored.url} cannot be cached: {error}. Set {CACHE_VARIABLE} to a local folder.") from None
    return path


def _download(stored: StoredObject, path: Path) -> None:
    partial = path.with_suffix(".partial")
    try:
        with partial.open("wb") as file:
            file.writelines(blocks(stored, 0, stored.size))
        sync(partial)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def _cache_folder() -> Path:
    given = os.environ.get(CACHE_VARIABLE)
    folder = Path(given or Path(tempfile.gettempdir(), f"megatron_ext-indexes-{os.getuid()}")).expanduser()
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    if not given and folder.stat().st_uid != os.getuid():
        raise PermissionError(f"{folder} belongs to another user")
    return folder
