"""Whether a file still has the content that it had. Its size and times raise the question, and its content decides."""

import os
from typing import BinaryIO, NamedTuple, Self

import xxhash

from megatron_ext.corpus.sidecar import Sampled, fingerprint
from megatron_ext.errors import CorpusError
from megatron_ext.messages import NOTE, get_logger

SUMMED_AT_OPENING = 1 << 20
"""Without a sidecar, a file of up to this many bytes is summed whole when it is opened. A larger one is sampled."""

SUMMED_BY_READERS = 64 << 20
"""Every rank and worker reads, so a reader sums a touched file only up to this size, and samples a larger one."""

log = get_logger(__name__)


class _Times(NamedTuple):
    content: int
    status: int  # moves too if a writer sets the other back, and with a change of permissions

    @classmethod
    def of(cls, status: os.stat_result) -> Self:
        return cls(status.st_mtime_ns, status.st_ctime_ns)


class KnownContent:
    """What a file held when its corpus was opened.

    Attributes:
        checksum: That of the whole file, if it is known.
    """

    def __init__(self, path: str, status: os.stat_result, checksum: str | None) -> None:
        self.checksum = checksum
        self._path = path
        self._size = status.st_size
        self._sample: str | None = None
        self._accepted = _Times.of(status)  # the times at which the content was last found unchanged
        self._proven = status.st_mtime_ns  # the same, by the best check that there is

    def is_settled(self, status: os.stat_result) -> bool:
        """Whether not even a thorough check would read the file."""
        times = _Times.of(status)
        return status.st_size == self._size and times == self._accepted and times.content == self._proven

    def check(self, file: BinaryIO, *, thorough: bool = False) -> None:
        """Refuse the open file if it has changed. With `thorough`, a new modification time has it read at any size."""
        status = os.fstat(file.fileno())
        self.check_size(status.st_size)
        times = _Times.of(status)
        must_prove = thorough and times.content != self._proven
        if times == self._accepted and not must_prove:
            self._remember(file)
            return
        is_cheap = self._size <= SUMMED_BY_READERS
        if self.checksum is not None and (must_prove or is_cheap or self._sample is None):
            self._compare_whole(file)
            self._proven = times.content
        else:
            self._compare_sample(file)
            if self.checksum is None:
                self._warn_of_sampling(times)
                self._proven = times.content
        self._accepted = times

    def check_size(self, size: int) -> None:
        """Refuse the file if it now has another size."""
        if size < self._size:
            raise self._changed(f"it was cut short, from {self._size} bytes to {size}")
        if size > self._size:
            raise self._changed(f"it has grown from {self._size} bytes to {size}")

    def _remember(self, file: BinaryIO) -> None:
        """Take, once, what later checks will compare with."""
        if self.checksum is None and self._size <= SUMMED_AT_OPENING:
            self.checksum = _whole_checksum(file)
        if self._sample is None and (self.checksum is None or self._size > SUMMED_BY_READERS):
            self._sample = fingerprint([Sampled.of(file)])

    def _compare_whole(self, file: BinaryIO) -> None:
        if self._size > SUMMED_BY_READERS:
            log.log(NOTE, f"{self._path} has a new time. Reading its {self._size:,} bytes to see if it has changed.")
        if _whole_checksum(file) != self.checksum:
            raise self._changed("it has other content")

    def _compare_sample(self, file: BinaryIO) -> None:
        if fingerprint([Sampled.of(file)]) != self._sample:
            raise self._changed("it has other content")

    def _warn_of_sampling(self, times: _Times) -> None:
        if times.content != self._proven:
            log.warning(
                f"{self._path} was touched or written to after the corpus was opened. It has no sidecar with a "
                "checksum, so only samples of it were compared. Those are unchanged, and reading continues."
            )

    def _changed(self, how: str) -> CorpusError:
        return CorpusError(
            f"{self._path} changed after the corpus was opened: {how}. Restore the file, or open the corpus again."
        )


def _whole_checksum(file: BinaryIO) -> str:
    """As in a sidecar. The file's position stays where it is."""
    digest = xxhash.xxh3_128()
    start = 0
    while block := os.pread(file.fileno(), 1 << 20, start):
        digest.update(block)
        start += len(block)
    return digest.hexdigest()
