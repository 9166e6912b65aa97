"""Plain text, in which a document is a file, a paragraph or a line."""

import io
import re
from collections.abc import Iterable, Iterator

from megatron_ext.errors import CorpusError
from megatron_ext.preprocess.read import lines, records
from megatron_ext.preprocess.read.base import BadRecordError, Block, Document, FileRange, ReadOptions
from megatron_ext.preprocess.read.lines import Batch
from megatron_ext.preprocess.read.streams import open_stream, without_compression

_ENDINGS = (".txt", ".text", ".md", ".rst")


def matches(path: str, head: bytes) -> bool:
    """Only its name shows that a file is text."""
    if not without_compression(path).endswith(_ENDINGS):
        return False
    if re.match(rb'\s*\{(\s*|[^\n]*,\s*)"text"\s*:', head):
        raise CorpusError(f"{path} is named as text and looks like JSONL. Say which with --input-format.")
    return True


def read(source: FileRange, options: ReadOptions) -> Iterator[Block]:
    """A record for each `options.text_unit`."""
    limit = options.max_document_bytes
    with open_stream(source.path) as stream:
        batches: Iterable[Batch]
        if options.text_unit == "file":
            batches = [Batch([1], [_read_up_to(stream.text, limit + 1)])]
        elif options.text_unit == "line":
            batches = lines.line_batches(stream, source.stop, limit)
        else:
            batches = lines.batched(_paragraphs(lines.line_batches(stream, source.stop, limit), limit))
        yield from lines.blocks_of(batches, source, stream)


def parse(record: bytes, options: ReadOptions) -> Document | None:
    """The text as it is, apart from its line ends."""
    is_whole_file = options.text_unit == "file"
    try:
        records.check_size(len(record), options)
        if not is_whole_file and not record.strip():
            return None
        if b"\0" in record:
            raise BadRecordError("it holds NUL bytes, so it is not UTF-8 text")
        text = records.decode(record)
    except BadRecordError as error:
        if is_whole_file:
            error.way_out = "cut the file into documents with --text-unit"
        raise
    return [[text.replace("\r\n", "\n").replace("\r", "\n")]]


def _read_up_to(file: io.BufferedReader, count: int) -> bytes:
    """`file.read(count)` would allocate `count` bytes, however small the file."""
    pieces = []
    while data := file.read(min(count, 1 << 16)):
        pieces.append(data)
        count -= len(data)
    return b"".join(pieces)


def _paragraphs(batches: Iterable[Batch], limit: int) -> Iterator[tuple[int, bytes]]:
    """The runs of lines that are not blank, each with its first line's number. One past `limit` stops growing."""
    paragraph = bytearray()
    first_line = 0
    for batch in batches:
        for number, line in zip(batch.numbers, batch.records, strict=True):
            if not line.strip():
                if paragraph:
                    yield first_line, bytes(paragraph)
                paragraph.clear()
            elif not paragraph:
                first_line = number
                paragraph += line
            elif len(paragraph) <= limit:
                paragraph += b"\n" + line
    if paragraph:
        yield first_line, bytes(paragraph)
