"""Access to a file's bytes, with a bound on the descriptors and mappings that stay open."""

import itertools
import mmap
import os
import resource
import threading
import weakref
from collections import OrderedDict
from collections.abc import Callable
from typing import BinaryIO, Literal, TypeAlias, TypeVar, cast

import numpy as np
from numpy.typing import NDArray

from megatron_ext.errors import CorpusError

ReadMode: TypeAlias = Literal["mmap", "pread", "cache"]
Bytes: TypeAlias = NDArray[np.uint8]
HandleT = TypeVar("HandleT")

_MOST_OPEN_FILES = 2048


class _OpenFiles:
    """The process's mappings and descriptors of corpus files. The one that was unused for longest makes room.

    A handle is dropped, never closed: one that is in use on another thread lives until that use ends.
    """

    def __init__(self) -> None:
        self._handles: OrderedDict[int, object] = OrderedDict()
        self._keys = itertools.count()
        self._lock = threading.RLock()
        os.register_at_fork(after_in_child=self._replace_lock)

    def new_key(self) -> int:
        return next(self._keys)

    def get(self, key: int, open_handle: Callable[[], HandleT]) -> HandleT:
        """The handle that is kept under `key`, or else a new one."""
        with self._lock:
            if key in self._handles:
                self._handles.move_to_end(key)
            else:
                while len(self._handles) >= _open_file_limit():
                    self._handles.popitem(last=False)
                self._handles[key] = open_handle()
            return cast("HandleT", self._handles[key])

    def drop(self, key: int) -> None:
        with self._lock:
            self._handles.pop(key, None)

    def _replace_lock(self) -> None:
        """The thread that held the lock at a fork does not exist in the child."""
        self._lock = threading.RLock()


def _open_file_limit() -> int:
    """Three quarters of the descriptors are left to the rest of the process."""
    allowed, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    if allowed == resource.RLIM_INFINITY:
        return _MOST_OPEN_FILES
    return max(4, min(_MOST_OPEN_FILES, allowed // 4))


_open_files = _OpenFiles()


class _Descriptor:
    """A file descriptor that closes when nothing refers to it any more."""

    def __init__(self, file: BinaryIO) -> None:
        self.number = os.dup(file.fileno())
        weakref.finalize(self, os.close, self.number)


class File:
    """One file of a corpus. It opens on first use, and must then still be the file whose header was read."""

    def __init__(self, path: str, status: os.stat_result, mode: ReadMode) -> None:
        self.path = path
        self.mode = mode
        self.size = status.st_size
        self._modified = status.st_mtime_ns
        self._loaded: Bytes | None = None
        self._key = _open_files.new_key()
        weakref.finalize(self, _open_files.drop, self._key)

    def open(self) -> BinaryIO:
        """The file, for the caller to close. One that has changed is refused."""
        try:
            file = open(self.path, "rb", buffering=0)  # noqa: SIM115
        except OSError as error:
            raise CorpusError(f"{self.path} cannot be read: {error.strerror}.") from None
        status = os.fstat(file.fileno())
        if status.st_size != self.size or status.st_mtime_ns != self._modified:
            file.close()
            raise CorpusError(f"{self.path} changed after the corpus was opened. Open it again.")
        return file

    def view(self, start: int, stop: int) -> Bytes:
        """Bytes `start` to `stop`, read-only."""
        if self.mode != "pread":
            return self.whole()[start:stop]
        descriptor = _open_files.get(self._key, self._open_descriptor)
        blocks = []
        while start < stop:
            block = os.pread(descriptor.number, stop - start, start)
            if not block:
                raise CorpusError(f"{self.path} was cut short after the corpus was opened.")
            blocks.append(block)
            start += len(block)
        return np.frombuffer(b"".join(blocks), np.uint8)

    def whole(self) -> Bytes:
        """All bytes, read-only: mapped, or else loaded into memory."""
        if self.mode == "mmap" and self.size:  # an empty file cannot be mapped
            return _open_files.get(self._key, self._open_mapping)
        if self._loaded is None:
            with self.open() as file:
                self._loaded = np.frombuffer(file.read(), np.uint8)
        return self._loaded

    def warm_up(self) -> None:
        """Read the file once, to bring it into the page cache."""
        buffer = bytearray(1 << 22)
        with self.open() as file:
            while os.readv(file.fileno(), [buffer]):
                pass

    def close(self) -> None:
        """Let go of the file until its next use."""
        self._loaded = None
        _open_files.drop(self._key)

    def _open_descriptor(self) -> _Descriptor:
        with self.open() as file:
            return _Descriptor(file)

    def _open_mapping(self) -> Bytes:
        with self.open() as file:
            return np.frombuffer(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ), np.uint8)
