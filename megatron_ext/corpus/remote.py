"""The files of a corpus in a bucket. They have the methods of `storage.File`."""

import os
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
import xxhash

from megatron_ext.buckets import objects
from megatron_ext.buckets.client import ByteRange, StoredObject, changed
from megatron_ext.corpus.sidecar import Sampled, windows_of
from megatron_ext.corpus.storage import Bytes, File
from megatron_ext.errors import CorpusError


class RemoteFile:
    """Tokens or a loss mask. Each read fetches just its range, of the version that was opened."""

    def __init__(self, stored: StoredObject) -> None:
        self.stored = stored
        self.path = stored.url
        self.size = stored.size

    def check_unchanged(self) -> None:
        if objects.require(self.path) != self.stored:
            raise changed(self.path)

    def view(self, start: int, stop: int) -> Bytes:
        return np.frombuffer(b"".join(objects.blocks(self.stored, start, stop)), np.uint8)

    def whole(self) -> Bytes:
        return self.view(0, self.size)

    def sampled(self) -> Sampled:
        return Sampled(self.size, objects.read([ByteRange(self.stored, *each) for each in windows_of(self.size)]))

    def checksum(self) -> str:
        digest = xxhash.xxh3_128()
        for block in objects.blocks(self.stored, 0, self.size):
            digest.update(block)
        return digest.hexdigest()

    def warm_up(self) -> None:
        """There is no page cache to fill."""

    def close(self) -> None:
        """Nothing is kept open."""


class RemoteIndex(RemoteFile):
    """It is read from a copy on the node's disk."""

    def __init__(self, stored: StoredObject) -> None:
        super().__init__(stored)
        self.copy = self._fetch_copy()

    def _fetch_copy(self) -> File:
        path = os.fspath(objects.local_copy(self.stored))
        return File(path, os.stat(path), "mmap", None)

    def whole(self) -> Bytes:
        try:
            return self.copy.whole()
        except CorpusError:  # temporary folders get cleaned
            self.copy = self._fetch_copy()
            return self.copy.whole()

    def sampled(self) -> Sampled:
        data = self.whole()
        return Sampled(self.size, [data[start:stop].tobytes() for start, stop in windows_of(self.size)])

    def close(self) -> None:
        self.copy.close()


@dataclass
class Fetches:
    """Gathers the ranges that a batch needs from all of its corpora, so that they travel at one time.

    Attributes:
        requests: What will be fetched. A range that begins where the last one ends has joined that.
    """

    requests: list[ByteRange] = field(default_factory=list)
    _parts: list[tuple[int, slice, Callable[[Bytes], None]]] = field(default_factory=list)

    def add(self, file: RemoteFile, start: int, stop: int, deliver: Callable[[Bytes], None]) -> None:
        first = start
        if self.requests and self.requests[-1].stored is file.stored and self.requests[-1].stop == start:
            first = self.requests.pop().start
        self._parts.append((len(self.requests), slice(start - first, stop - first), deliver))
        self.requests.append(ByteRange(file.stored, first, stop))

    def complete(self) -> None:
        """Fetch everything, and deliver it."""
        if not self.requests:
            return
        answers = objects.read(self.requests)
        for number, part, deliver in self._parts:
            deliver(np.frombuffer(answers[number], np.uint8)[part])
