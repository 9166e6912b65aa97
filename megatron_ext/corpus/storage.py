"""Access to a file's bytes, with a bound on the descriptors and mappings that stay open."""

import itertools
import mmap
import os
import resource
import threading
import weakref
from collections import OrderedDict
from collections.abc import Callable
from contextlib import ExitStack
from typing import BinaryIO, Literal, TypeAlias, TypeVar, cast

import numpy as np
from numpy.typing import NDArray

from megatron_ext import files
from megatron_ext.corpus.changes import KnownContent
from megatron_ext.corpus.sidecar import Sampled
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


class _Mapping:
    """A mapped file, which stays mapped while any array refers to it."""

    def __init__(self, file: BinaryIO) -> None:
        self.memory = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        self.bytes = np.frombuffer(self.memory, np.uint8)


class File:
    """One file of a corpus. It opens on first use, and must then still have the content whose header was read.

    Args:
        path: The file.
        status: Its status when the header was read.
        mode: How it is read.
        checksum: That of its whole content, from the sidecar. Without one, the file is summed or sampled now.
    """

    def __init__(self, path: str, status: os.stat_result, mode: ReadMode, checksum: str | None) -> None:
        self.path = path
        self.mode = mode
        self.size = status.st_size
        self._content = KnownContent(path, status, checksum)
        self._loaded: Bytes | None = None
        self._key = _open_files.new_key()
        weakref.finalize(self, _open_files.drop, self._key)
        if checksum is None:
            self.open().close()

    def open(self, *, thorough: bool = False) -> BinaryIO:
        """The file, for the caller to close. One that has changed is refused; see `KnownContent.check`."""
        try:
            with ExitStack() as on_error:
                file = on_error.enter_context(open(self.path, "rb", buffering=0, opener=open_without_waiting))
                self._content.check(file, thorough=thorough)
                on_error.pop_all()
        except OSError as error:
            raise self._unreadable(error) from None
        return file

    def check_unchanged(self) -> None:
        """Refuse a file that has changed. This is one `stat` unless its size or times have."""
        try:
            status = os.stat(self.path)
        except OSError as error:
            raise self._unreadable(error) from None
        if not self._content.is_settled(status):
            self.open(thorough=True).close()

    def view(self, start: int, stop: int) -> Bytes:
        """Bytes `start` to `stop`, read-only."""
        if self.mode != "pread":
            return self.whole()[start:stop]
        descriptor = _open_files.get(self._key, self._open_descriptor)
        blocks = []
        while start < stop:
            try:
                block = os.pread(descriptor.number, stop - start, start)
            except OSError as error:
                raise self._unreadable(error) from None
            if not block:
                raise CorpusError(f"{self.path} was cut short after the corpus was opened.")
            blocks.append(block)
            start += len(block)
        return np.frombuffer(b"".join(blocks), np.uint8)

    def whole(self) -> Bytes:
        """All bytes, read-only: mapped, or else loaded into memory."""
        if self.mode == "mmap" and self.size:  # an empty file cannot be mapped
            mapping = _open_files.get(self._key, self._open_mapping)
            self._content.check_size(mapping.memory.size())  # to read beyond the file's end would be a SIGBUS
            return mapping.bytes
        if self._loaded is None:
            with self.open() as file:
                self._loaded = np.frombuffer(file.read(), np.uint8)
        return self._loaded

    def sampled(self) -> Sampled:
        """For a fingerprint."""
        with self.open() as file:
            return Sampled.of(file)

    def checksum(self) -> str:
        """Of all bytes, as they are now."""
        return files.checksum(self.path)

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

    def _open_mapping(self) -> _Mapping:
        with self.open() as file:
            return _Mapping(file)

    def _unreadable(self, error: OSError) -> CorpusError:
        return CorpusError(f"{self.path} cannot be read: {error.strerror}.")


def open_without_waiting(path: str, flags: int = os.O_RDONLY) -> int:
    """`os.open`, except that a pipe cannot hang us."""
    return os.open(path, flags | os.O_NONBLOCK)
