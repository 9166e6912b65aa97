"""Dividing the files into tasks, a task into chunks of records, and parsing a chunk.

Stored work is found again by these cuts. A change to where they fall makes users tokenize their inputs anew.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

import msgspec

from megatron_ext.errors import CorpusError, one_of
from megatron_ext.preprocess.read.base import BadRecordError, Block, FileRange, ReadOptions
from megatron_ext.preprocess.read.formats import FORMAT_CHOICES, FORMATS, identify
from megatron_ext.preprocess.read.lines import LineCounter
from megatron_ext.preprocess.read.places import size_of, stamp_of, stamp_when_found

Chunk: TypeAlias = list[Block]

_SMALLEST_CHUNK = 4 << 20
_LARGEST_CHUNK = 32 << 20
_CHUNKS_WANTED = 2048
_SMALLEST_BATCH = 1 << 19
_BYTES_PER_RECORD = 64  # what Python spends on a record besides its content


class Task(msgspec.Struct, frozen=True):
    """A numbered share of the inputs: a range of a large file, a file that cannot be cut, or several small files."""

    number: int
    ranges: list[FileRange]

    @property
    def size(self) -> int:
        """The bytes that it reads from the disk."""
        return sum(each.stop - each.start for each in self.ranges)


class SkippedRecord(msgspec.Struct, frozen=True, array_like=True):
    """A bad record that was left out. Parts store it. `Block` explains `counted_from` and `number`."""

    path: str
    counted_from: int
    number: int
    reason: str


class Parsed(NamedTuple):
    """A batch of documents, and the bad records among them that `on_error` allows to be left out."""

    documents: list[Any]
    skipped: list[SkippedRecord]


def chunk_bytes(files: Sequence[str]) -> int:
    """The size of tasks and chunks: a power of two, so that a small change to the inputs leaves the cuts in place."""
    total = sum(map(size_of, files))
    size = 1 << (total // _CHUNKS_WANTED).bit_length()
    return min(_LARGEST_CHUNK, max(_SMALLEST_CHUNK, size))


def plan_tasks(files: Sequence[str], input_format: str, size: int) -> list[Task]:
    """Tasks of about `size` bytes. They depend on the inputs alone, never on the number of workers."""
    one_of("input_format", input_format, FORMAT_CHOICES)
    tasks: list[Task] = []
    room = 0
    for path in files:
        for file_range in _ranges(path, input_format, size):
            length = file_range.stop - file_range.start
            if length > room or not tasks:
                tasks.append(Task(number=len(tasks), ranges=[]))
                room = size
            tasks[-1].ranges.append(file_range)
            room -= length
    return tasks


def _ranges(path: str, input_format: str, size: int) -> Iterator[FileRange]:
    stamp = stamp_when_found(path)
    total = size_of(path)
    name, splittable = identify(path, input_format)
    whole_file = FileRange(path=path, format=name, size=total, stamp=stamp, start=0, stop=total)
    if not splittable or total <= size:
        yield whole_file
        return
    for start in range(0, total, size):
        yield msgspec.structs.replace(whole_file, start=start, stop=min(start + size, total))


def read_chunks(task: Task, options: ReadOptions, size: int) -> Iterator[Chunk]:
    """A task's records, about `size` bytes at a time. Even a task without records has one chunk."""
    chunk: Chunk = []
    filled = 0
    is_first = True
    for source in task.ranges:
        for block in FORMATS[source.format].read(source, options):
            chunk.append(block)
            filled += block.size + _BYTES_PER_RECORD * len(block.records)
            if filled >= size:
                yield chunk
                chunk = []
                filled = 0
                is_first = False
        if stamp_of(source.path) != source.stamp:
            raise CorpusError(f"{source.path} changed while it was being read. Run again once it is complete.")
    if chunk or is_first:
        yield chunk


def parse_chunk(
    chunk: Chunk, options: ReadOptions, prepare: Callable[[Any], Any] = lambda document: document
) -> Iterator[Parsed]:
    """A chunk's documents, in at least one batch. A batch is those of one block, or of several small ones.

    Args:
        chunk: The records.
        options: How they are read.
        prepare: Makes of each `Document` what the batch is to hold. It may raise `BadRecordError`.
    """
    batch = Parsed([], [])
    filled = 0
    for block in chunk:
        if filled >= _SMALLEST_BATCH:
            yield batch
            batch = Parsed([], [])
            filled = 0
        filled += block.size
        parse = FORMATS[block.source.format].parse
        for number, record in zip(block.numbers, block.records, strict=True):
            try:
                document = parse(record, options)
                if document is not None:
                    batch.documents.append(prepare(document))
            except BadRecordError as error:
                if options.on_error == "refuse":
                    raise _refusal(block, number, error) from None
                batch.skipped.append(SkippedRecord(block.source.path, block.counted_from, number, str(error)))
    yield batch


def _refusal(block: Block, number: int, error: BadRecordError) -> CorpusError:
    path = block.source.path
    unit = FORMATS[block.source.format].unit
    number += LineCounter(path).lines_before(block.counted_from)
    way_out = error.way_out or f"leave such {unit}s out with --on-error skip"
    return CorpusError(f"{path}, {unit} {number}: {error}. Mend it, or {way_out}.")
