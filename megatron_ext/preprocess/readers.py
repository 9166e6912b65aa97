"""Cutting inputs into records. This is the cheap half of reading; `records` turns them into texts."""

import io
import os
import re
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from megatron_ext.errors import ConfigError, CorpusError
from megatron_ext.preprocess.inputs import Piece, stamp_of
from megatron_ext.preprocess.options import Options
from megatron_ext.preprocess.streams import Stream, open_stream, reading

_READ = 1 << 20
_JSON_MARKS = re.compile(rb'"(?:[^"\\]++|\\.)*+("|\\?\Z)|[][{},]', re.DOTALL)


class Block(NamedTuple):
    """Records of one file."""

    path: str
    format: str
    start: int  # `numbers` count lines from this byte of the file
    numbers: list[int]  # of lines, or of a table's rows
    records: list[Any]
    size: int
    progress: int  # bytes of the file that these records stand for


def chunks(task: list[Piece], options: Options, size: int) -> Iterator[list[Block]]:
    """A task's records, about `size` bytes at a time."""
    chunk: list[Block] = []
    filled, yielded = 0, False
    for piece in task:
        for block in _table_blocks(piece, options) if piece.format in ("parquet", "arrow") else _blocks(piece, options):
            chunk.append(block)
            filled += block.size + 64 * len(block.records)
            if filled >= size:
                yield chunk
                chunk, filled, yielded = [], 0, True
        if stamp_of(piece.path) != piece.stamp:
            raise CorpusError(f"{piece.path} changed while it was being read. Run again once it is complete.")
    if chunk or not yielded:
        yield chunk


def lines_before(path: str, start: int, known: tuple[int, int] = (0, 0)) -> tuple[int, int]:
    """(`start`, the lines of a file before that byte), going on from an earlier answer."""
    position, count = known
    with open(path, "rb") as file:
        file.seek(position)
        while position < start and (data := file.read(min(_READ, start - position))):
            data += file.read(1) if data.endswith(b"\r") and position + len(data) < start else b""
            position, count = position + len(data), count + data.count(b"\n") + data.count(b"\r") - data.count(b"\r\n")
    return start, count


def _blocks(piece: Piece, options: Options) -> Iterator[Block]:
    limit = options.max_document_bytes
    with open_stream(piece.path) as stream:
        start, done = 0, piece.start
        if piece.start:
            stream.text.seek(piece.start - 1)
            _skip_line(stream.text, piece.stop)
            start = stream.text.tell()
        if piece.format == "jsonl" or (piece.format == "text" and options.text_unit == "line"):
            batches = _lines(stream, piece.stop, limit)
        elif piece.format == "json":
            batches = _batched(_array_items(stream.text, piece.path, limit))
        elif options.text_unit == "paragraph":
            batches = _batched(_paragraphs(_lines(stream, piece.stop, limit), limit))
        else:
            batches = iter([([1], [_read_up_to(stream.text, limit + 1)])])
        for numbers, records in batches:
            before, done = done, min(stream.raw.tell(), piece.stop)
            yield Block(piece.path, piece.format, start, numbers, records, sum(map(len, records)), done - before)


def _read_up_to(text: io.BufferedReader, count: int) -> bytes:
    blocks = []  # read(n) allocates n bytes, however small the file
    while count and (block := text.read(min(count, 1 << 16))):
        blocks.append(block)
        count -= len(block)
    return b"".join(blocks)


def _skip_line(text: io.BufferedReader, stop: int | None = None) -> None:
    while (part := text.readline(_READ)) and not part.endswith(b"\n") and (stop is None or text.tell() < stop):
        pass


def _lines(stream: Stream, stop: int, limit: int) -> Iterator[tuple[list[int], list[bytes]]]:
    """Lines end at LF, CRLF or CR, never at U+2028. Of one past the limit, only enough is kept to show that."""
    text, number = stream.text, 1
    while data := text.read(max(0, min(_READ, stop - text.tell())) if stream.seekable else _READ):
        tail = b"" if data.endswith(b"\n") else text.readline(limit + 2)
        cut = len(tail) == limit + 2 and not tail.endswith(b"\n")
        if cut and b"\r" in tail[:-1]:
            raise ValueError("it has very long stretches in which lines end with CR alone; convert them to LF")
        data += tail
        lines = _split_lines(data)
        del data, tail
        yield list(range(number, number + len(lines))), lines
        number += len(lines)
        if cut:
            _skip_line(text, stop if stream.seekable else None)


def _split_lines(data: bytes) -> list[bytes]:
    if b"\r" in data:
        return data.splitlines()
    return [line.removesuffix(b"\n") for line in io.BytesIO(data)]  # this finds line ends far sooner than split()


def _batched(records: Iterable[tuple[int, bytes]]) -> Iterator[tuple[list[int], list[bytes]]]:
    numbers: list[int] = []
    batch: list[bytes] = []
    size = 0
    for number, record in records:
        numbers.append(number)
        batch.append(record)
        if (size := size + len(record)) >= _READ:
            yield numbers, batch
            numbers, batch, size = [], [], 0
    yield numbers, batch


def _paragraphs(batches: Iterable[tuple[list[int], list[bytes]]], limit: int) -> Iterator[tuple[int, bytes]]:
    first, paragraph = 0, bytearray()
    for numbers, lines in batches:
        for number, line in zip(numbers, lines, strict=True):
            if not line.strip():
                if paragraph:
                    yield first, bytes(paragraph)
                paragraph.clear()
            elif not paragraph:
                first, paragraph = number, bytearray(line)
            elif len(paragraph) <= limit:
                paragraph += b"\n" + line
    if paragraph:
        yield first, bytes(paragraph)


def _array_items(text: io.BufferedReader, path: str, limit: int) -> Iterator[tuple[int, bytes]]:
    """The items of a JSON array, found by its brackets and commas, with the line on which each begins."""
    buffer, begin, scanned, depth, line = b"", 0, 0, 0, 1

    def refuse(reason: str) -> CorpusError:
        return CorpusError(f"{path}, line {line}: {reason}. Past it, the items of a JSON array cannot be told apart.")

    while data := text.read(max(_READ, len(buffer) - begin)):
        buffer, scanned, begin = buffer[begin:] + data, scanned - begin, 0
        for mark in _JSON_MARKS.finditer(buffer, scanned):
            if mark[1] is not None and mark[1] != b'"':
                break  # the string goes on in the next read
            scanned, char = mark.end(), buffer[mark.start()]
            if not depth and (char != ord("[") or buffer[begin : mark.start()].strip()):
                raise refuse("there is something outside the array")
            depth += (char in b"[{") - (char in b"]}")
            if (depth == 1 and char in b"[,") or not depth:
                item = buffer[begin : mark.start()]
                if not depth and char != ord("]"):
                    raise refuse("a brace is closed that was not opened")
                if item.strip():
                    yield line + item.count(b"\n", 0, len(item) - len(item.lstrip())), item
                line, begin = line + item.count(b"\n"), scanned
        if len(buffer) - begin > limit:
            raise refuse(f"an item is not closed within the limit of {limit} bytes (--max-document-bytes)")
    if depth or buffer[begin:].strip():
        raise refuse(
            "the array is cut short, or a quote or bracket is not closed" if depth else "text follows the array"
        )


def _table_blocks(piece: Piece, options: Options) -> Iterator[Block]:
    try:
        import pyarrow.ipc
        import pyarrow.parquet
    except ImportError:
        raise ConfigError(f"{piece.path} needs the pyarrow package: pip install pyarrow") from None
    with reading(piece.path), open(piece.path, "rb") as file:
        if piece.format == "parquet":
            table = pyarrow.parquet.ParquetFile(
                file, buffer_size=_READ, pre_buffer=False, page_checksum_verification=True
            )
            columns = _columns(piece.path, table.schema_arrow.names, options)
            batches, promised = table.iter_batches(256, columns=columns, use_threads=False), table.metadata.num_rows
        else:
            if file.peek(6).startswith(b"ARROW1"):
                table = pyarrow.ipc.open_file(file)
                batches = map(table.get_batch, range(table.num_record_batches))
            elif os.pread(file.fileno(), 8, max(0, piece.size - 8)) != b"\xff" * 4 + bytes(4):
                raise EOFError("the Arrow stream lacks its end marker")
            else:
                table = batches = pyarrow.ipc.open_stream(file)
            columns, promised = _columns(piece.path, table.schema.names, options), None
        row = done = 0
        for batch in batches:
            batch.validate(full=True)
            for first in range(0, len(batch), 256):
                part = batch.slice(first, 256).select(columns)
                before, done = done, max(done, file.tell())
                numbers = list(range(row + 1, row + 1 + len(part)))
                yield Block(piece.path, piece.format, 0, numbers, part.to_pylist(), part.nbytes, done - before)
                row += len(part)
        if promised not in (None, row):
            raise EOFError(f"it states {promised} rows and holds {row}")


def _columns(path: str, names: list[str], options: Options) -> list[str]:
    columns = [key if key in names else key.partition(".")[0] for key in options.json_keys]
    if missing := [column for column in columns if column not in names]:
        raise CorpusError(f"{path} has no column {missing[0]!r}; it has {names!r:.200}. Name one with --json-keys.")
    return list(dict.fromkeys(columns))
