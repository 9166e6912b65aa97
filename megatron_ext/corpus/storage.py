"""Access to a file's bytes, with a bound on the descriptors and mappings that stay open."""

import itertools
import mmap
import os
import resource
import threading
import weakref
from collections import OrderedDict
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from megatron_ext.errors import CorpusError

# Handles are dropped, never closed: one that is in use on another thread lives until that use ends.
_handles: OrderedDict[int, Any] = OrderedDict()
_keys = itertools.count()
_lock = threading.RLock()


def _new_lock() -> None:
    global _lock
    _lock = threading.RLock()


os.register_at_fork(after_in_child=_new_lock)


def _drop(key: int) -> None:
    with _lock:
        _handles.pop(key, None)


def _most_handles() -> int:
    allowed = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return 2048 if allowed == resource.RLIM_INFINITY else max(4, min(2048, allowed // 4))


class _Descriptor:
    def __init__(self, file: BinaryIO) -> None:
        self.number = os.dup(file.fileno())
        weakref.finalize(self, os.close, self.number)


class File:
    """One file of a corpus. It opens on first use, and must then still be the file whose header was read."""

    def __init__(self, path: str, status: os.stat_result, mode: str) -> None:
        self.path, self.mode, self.size = path, mode, status.st_size
        self._modified = status.st_mtime_ns
        self._key = next(_keys)
        weakref.finalize(self, _drop, self._key)
        self._cached: NDArray[np.uint8] | None = None

    def open(self) -> BinaryIO:
        try:
            file = open(self.path, "rb", buffering=0)  # noqa: SIM115
        except OSError as error:
            raise CorpusError(f"{self.path} cannot be read: {error.strerror}.") from None
        status = os.fstat(file.fileno())
        if (status.st_size, status.st_mtime_ns) != (self.size, self._modified):
            file.close()
            raise CorpusError(f"{self.path} changed after the corpus was opened. Open it again.")
        return file

    def view(self, start: int, stop: int) -> NDArray[np.uint8]:
        """Bytes `start` to `stop`, read-only."""
        if self.mode != "pread":
            return self.whole()[start:stop]
        handle = self._handle()
        parts = []
        while start < stop:
            parts.append(os.pread(handle.number, stop - start, start))
            if not parts[-1]:
                raise CorpusError(f"{self.path} was cut short after the corpus was opened.")
            start += len(parts[-1])
        return np.frombuffer(b"".join(parts), np.uint8)

    def whole(self) -> NDArray[np.uint8]:
        if self.mode == "mmap" and self.size:
            mapped: NDArray[np.uint8] = self._handle()
            return mapped
        if self._cached is None:
            with self.open() as file:
                self._cached = np.frombuffer(file.read(), np.uint8)
        return self._cached

    def _handle(self) -> Any:
        with _lock:
            if (handle := _handles.get(self._key)) is not None:
                _handles.move_to_end(self._key)
                return handle
            while len(_handles) >= _most_handles():
                _handles.popitem(last=False)
            with self.open() as file:
                if self.mode == "pread":
                    handle = _Descriptor(file)
                else:
                    handle = np.frombuffer(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ), np.uint8)
            _handles[self._key] = handle
            return handle

    def warm_up(self) -> None:
        """Read the file once, to bring it into the page cache."""
        buffer = bytearray(1 << 22)
        with self.open() as file:
            while os.readv(file.fileno(), [buffer]):
                pass

    def close(self) -> None:
        self._cached = None
        _drop(self._key)
