"""Reading a file line by line, and gathering the records of a stream into blocks.

A line ends at LF, CRLF or CR, and never at U+2028, which JSON allows inside a string.
"""

import io
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from megatron_ext.preprocess.read.base import Block, FileRange, ReadOptions
from megatron_ext.preprocess.read.places import open_input
from megatron_ext.preprocess.read.streams import Stream, open_stream

READ_BYTES = 1 << 20


class Batch(NamedTuple):
    """Records, and the line on which each begins."""

    numbers: list[int]
    records: list[bytes]


def read(source: FileRange, options: ReadOptions) -> Iterator[Block]:
    """Each line that begins in the range is a record."""
    with open_stream(source.path) as stream:
        first_byte = 0
        if source.start:
            stream.text.seek(source.start - 1)
            _skip_line(stream, source.stop)  # it belongs to the range before
            first_byte = stream.text.tell()
        batches = line_batches(stream, source.stop, options.max_document_bytes)
        yield from blocks_of(batches, source, stream, counted_from=first_byte)


def line_batches(stream: Stream, stop: int, limit: int) -> Iterator[Batch]:
    """The lines of a stream, without their ends.

    Args:
        stream: It stands at the start of a line.
        stop: In a plain file, no line is read that begins at this byte or later.
        limit: Of a line that has more bytes, only enough is kept to show that.
    """
    longest = limit + len(b"\r\n")
    number = 1
    while data := _read_before(stream, stop):
        is_cut = False
        if not data.endswith(b"\n"):
            rest = stream.text.readline(longest)
            is_cut = len(rest) == longest and not rest.endswith(b"\n")
            if is_cut and b"\r" in rest[:-1]:
                raise ValueError("it has very long stretches in which lines end with CR alone; convert them to LF")
            data += rest
            del rest
        lines = _split_lines(data)
        del data  # a long line would be in memory twice while it is tokenized
        yield Batch(list(range(number, number + len(lines))), lines)
        number += len(lines)
        if is_cut:
            _skip_line(stream, stop)


def _read_before(stream: Stream, stop: int) -> bytes:
    if not stream.is_plain:
        return stream.text.read(READ_BYTES)
    remaining = max(0, stop - stream.text.tell())
    return stream.text.read(min(READ_BYTES, remaining))


def _skip_line(stream: Stream, stop: int) -> None:
    """Move past the next line end. In a plain file, give up beyond `stop`, since no more lines begin in the range."""
    while data := stream.text.readline(READ_BYTES):
        if data.endswith(b"\n") or (stream.is_plain and stream.text.tell() >= stop):
            return


def _split_lines(data: bytes) -> list[bytes]:
    if b"\r" in data:
        return data.splitlines()
    return [line.removesuffix(b"\n") for line in io.BytesIO(data)]  # this finds line ends far sooner than split()


def batched(records: Iterable[tuple[int, bytes]]) -> Iterator[Batch]:
    """Gather single records, each with its line number, into batches of about `READ_BYTES`."""
    batch = Batch([], [])
    size = 0
    for number, record in records:
        batch.numbers.append(number)
        batch.records.append(record)
        size += len(record)
        if size >= READ_BYTES:
            yield batch
            batch = Batch([], [])
            size = 0
    yield batch


def blocks_of(batches: Iterable[Batch], source: FileRange, stream: Stream, counted_from: int = 0) -> Iterator[Block]:
    """A block for each of the batches that are being read from `stream`."""
    position = source.start
    for batch in batches:
        previous = position
        position = min(stream.file.tell(), source.stop)
        yield Block(
            source=source,
            records=list(batch.records),
            numbers=batch.numbers,
            counted_from=counted_from,
            size=sum(map(len, batch.records)),
            file_bytes=position - previous,
        )


class LineCounter:
    """Counts the lines of a plain file. Each question continues from the one before, so ask in rising order."""

    def __init__(self, path: str) -> None:
        self.path = path
        self._position = 0
        self._lines = 0

    def lines_before(self, byte: int) -> int:
        """The number of lines that end before this byte."""
        with open_input(self.path) as file:
            file.seek(self._position)
            while data := file.read(min(READ_BYTES, byte - self._position)):
                if data.endswith(b"\r") and self._position + len(data) < byte:
                    data += file.read(1)  # a CRLF must not be counted in halves
                self._position += len(data)
                self._lines += data.count(b"\n") + data.count(b"\r") - data.count(b"\r\n")
        return self._lines
