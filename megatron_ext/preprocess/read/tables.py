"""Parquet and Arrow files, through pyarrow. Each row is a record."""

import io
import os
from collections.abc import Iterable, Iterator
from types import ModuleType
from typing import TYPE_CHECKING

from megatron_ext.errors import ConfigError, CorpusError
from megatron_ext.preprocess.read.base import Block, FileRange, ReadOptions
from megatron_ext.preprocess.read.streams import reading

if TYPE_CHECKING:
    from pyarrow import RecordBatch

_ARROW_FILE_START = b"ARROW1"
_ARROW_MESSAGE_START = b"\xff\xff\xff\xff"
_ARROW_STREAM_END = _ARROW_MESSAGE_START + bytes(4)
ARROW_STARTS = (_ARROW_FILE_START, _ARROW_MESSAGE_START)

_ROWS_PER_BLOCK = 256
_BUFFER_BYTES = 1 << 20


def read_parquet(source: FileRange, options: ReadOptions) -> Iterator[Block]:
    """Only the columns that `options.json_keys` names are read."""
    pyarrow = _import_pyarrow(source.path)
    with reading(source.path), open(source.path, "rb") as file:
        table = pyarrow.parquet.ParquetFile(
            file, buffer_size=_BUFFER_BYTES, pre_buffer=False, page_checksum_verification=True
        )
        columns = _columns(source.path, table.schema_arrow.names, options)
        batches = table.iter_batches(_ROWS_PER_BLOCK, columns=columns, use_threads=False)
        rows = 0
        for block in _blocks(batches, columns, source, file):
            rows += len(block.records)
            yield block
        if rows != table.metadata.num_rows:
            raise EOFError(f"it states {table.metadata.num_rows} rows and holds {rows}")


def read_arrow(source: FileRange, options: ReadOptions) -> Iterator[Block]:
    """Arrow's file format, or its stream format, which Hugging Face's datasets writes."""
    pyarrow = _import_pyarrow(source.path)
    with reading(source.path), open(source.path, "rb") as file:
        if file.peek(len(_ARROW_FILE_START)).startswith(_ARROW_FILE_START):
            table = pyarrow.ipc.open_file(file)
            batches = map(table.get_batch, range(table.num_record_batches))
        else:
            _check_stream_end(file, source.size)
            table = pyarrow.ipc.open_stream(file)
            batches = table
        yield from _blocks(batches, _columns(source.path, table.schema.names, options), source, file)


def _import_pyarrow(path: str) -> ModuleType:
    try:
        import pyarrow.ipc
        import pyarrow.parquet
    except ImportError:
        raise ConfigError(f"{path} needs the pyarrow package: pip install pyarrow") from None
    module: ModuleType = pyarrow
    return module


def _check_stream_end(file: io.BufferedReader, size: int) -> None:
    """pyarrow takes a stream that is cut between two batches for a whole one."""
    length = len(_ARROW_STREAM_END)
    if os.pread(file.fileno(), length, max(0, size - length)) != _ARROW_STREAM_END:
        raise EOFError("the Arrow stream lacks its end marker")


def _columns(path: str, names: list[str], options: ReadOptions) -> list[str]:
    """The columns that hold the keys. The key "a.b" is a column of that name, or else a field of the column "a"."""
    columns = []
    for key in options.json_keys:
        column = key if key in names else key.partition(".")[0]
        if column not in names:
            raise CorpusError(f"{path} has no column {column!r}; it has {names!r:.200}. Name one with --json-keys.")
        if column not in columns:
            columns.append(column)
    return columns


def _blocks(
    batches: Iterable["RecordBatch"], columns: list[str], source: FileRange, file: io.BufferedReader
) -> Iterator[Block]:
    next_row = 1
    position = 0
    for batch in batches:
        batch.validate(full=True)
        for first in range(0, len(batch), _ROWS_PER_BLOCK):
            rows = batch.slice(first, _ROWS_PER_BLOCK).select(columns)
            previous = position
            position = max(position, file.tell())
            yield Block(
                source=source,
                records=rows.to_pylist(),
                numbers=list(range(next_row, next_row + len(rows))),
                size=rows.nbytes,
                file_bytes=position - previous,
            )
            next_row += len(rows)
