"""Parquet and Arrow files, through pyarrow. Each row is a record."""

import io
from collections.abc import Iterable, Iterator
from types import ModuleType
from typing import TYPE_CHECKING, Any

from megatron_ext.errors import ConfigError, CorpusError
from megatron_ext.preprocess.read.base import Block, FileRange, ReadOptions, Record
from megatron_ext.preprocess.read.conversations import columns_among
from megatron_ext.preprocess.read.places import open_input
from megatron_ext.preprocess.read.streams import reading

if TYPE_CHECKING:
    from pyarrow import Array, RecordBatch, Schema
    from pyarrow.parquet import FileMetaData, ParquetFile

_ARROW_FILE_START = b"ARROW1"
_ARROW_MESSAGE_START = b"\xff\xff\xff\xff"
ARROW_STARTS = (_ARROW_FILE_START, _ARROW_MESSAGE_START)
ARROW_ENDINGS = (".arrow", ".arrows", ".feather")

# Where one file ends and the next begins. pyarrow would read only one of them.
_ARROW_SEAM = b"ARROW1ARROW1\0\0"
_PARQUET_SEAM = b"\0PAR1PAR1"

_MOST_ROWS = 32
_BLOCK_BYTES = 1 << 20


class _Pace:
    """How many rows to take next. Their size is known only once they are read, so it follows the last ones."""

    def __init__(self) -> None:
        self.rows = 1

    def note(self, rows: int, size: int) -> None:
        fitting = rows * _BLOCK_BYTES // max(size, 1)
        self.rows = max(1, min(fitting, 2 * self.rows, _MOST_ROWS))


def read_parquet(source: FileRange, options: ReadOptions) -> Iterator[Block]:
    """Only the columns and fields that `options.json_keys` names are read."""
    pyarrow = _import_pyarrow(source.path)
    with reading(source.path), open_input(source.path) as file:
        table = pyarrow.parquet.ParquetFile(
            file, buffer_size=_BLOCK_BYTES, pre_buffer=False, page_checksum_verification=True
        )
        _check_no_seam(source.path, _PARQUET_SEAM, _end_of_columns(table.metadata))
        columns = [".".join(_route(source.path, table.schema_arrow, key)) for key in _keys(table.schema_arrow, options)]
        pace = _Pace()
        rows = 0
        for block in _blocks(_parquet_batches(table, columns, pace), pace, source, options, file):
            rows += len(block.records)
            yield block
        if rows != table.metadata.num_rows:
            raise EOFError(f"it states {table.metadata.num_rows} rows and holds {rows}")


def _parquet_batches(table: "ParquetFile", columns: list[str], pace: _Pace) -> Iterator["RecordBatch"]:
    for batch in table.iter_batches(pace.rows, columns=columns, use_threads=False):
        yield batch
        table.reader.set_batch_size(pace.rows)


def _end_of_columns(metadata: "FileMetaData") -> int:
    """Up to this byte, a Parquet file's footer accounts for all."""
    if not metadata.num_row_groups:
        return 0
    column = metadata.row_group(metadata.num_row_groups - 1).column(metadata.num_columns - 1)
    return int((column.dictionary_page_offset or column.data_page_offset) + column.total_compressed_size)


def read_arrow(source: FileRange, options: ReadOptions) -> Iterator[Block]:
    """Arrow's file format, or its stream format, which Hugging Face's datasets writes."""
    pyarrow = _import_pyarrow(source.path)
    with reading(source.path), open_input(source.path) as file:
        batches: Iterable[RecordBatch]
        if file.peek(len(_ARROW_FILE_START)).startswith(_ARROW_FILE_START):
            _check_no_seam(source.path, _ARROW_SEAM, 0)
            table = pyarrow.ipc.open_file(file)
            batches = map(table.get_batch, range(table.num_record_batches))
        else:
            batches = _stream_batches(pyarrow, file)
        yield from _blocks(batches, _Pace(), source, options, file)


def _stream_batches(pyarrow: ModuleType, file: io.BufferedReader) -> Iterator["RecordBatch"]:
    """Those of each stream in the file. pyarrow stops after one, and takes one that is cut short for a whole one."""
    while True:
        stream = pyarrow.ipc.open_stream(file)
        end_of_data = file.tell()
        for batch in stream:
            end_of_data = file.tell()
            yield batch
        if file.tell() == end_of_data:
            raise EOFError("the Arrow stream lacks its end marker")
        if not file.peek(1):
            return


def _check_no_seam(path: str, seam: bytes, start: int) -> None:
    with open_input(path) as file:
        file.seek(start)
        tail = b""
        while data := file.read(_BLOCK_BYTES):
            if seam in tail + data:
                raise CorpusError(f"{path} is several files joined end to end. Give them one by one.")
            tail = data[-len(seam) :]


def _import_pyarrow(path: str) -> ModuleType:
    try:
        import pyarrow.ipc
        import pyarrow.parquet
    except ImportError:
        raise ConfigError(f"{path} needs the pyarrow package: pip install pyarrow") from None
    module: ModuleType = pyarrow
    return module


def _keys(schema: "Schema", options: ReadOptions) -> tuple[str, ...]:
    return columns_among(schema.names, options.json_keys) if options.chat else options.json_keys


def _route(path: str, schema: "Schema", key: str) -> list[str]:
    """The names that lead to a key. The key "a.b" is a column of that name, or else the field "b" of the column "a"."""
    route = [key] if key in schema.names else key.split(".")
    fields = list(schema)
    for name in route:
        names = [field.name for field in fields]
        if name not in names:
            raise CorpusError(f"{path} has no column {key!r}; it has {names!r:.200}. Name one with --json-keys.")
        kind = fields[names.index(name)].type
        fields = [kind.field(number) for number in range(kind.num_fields)]
    return route


def _column(batch: "RecordBatch", route: list[str]) -> "Array":
    """Only this is turned into Python's values, which cannot hold all of Arrow's."""
    column = batch.column(route[0])
    for name in route[1:]:
        column = column.flatten()[column.type.get_field_index(name)]  # unlike field(), this keeps a parent's nulls
    column.validate(full=True)
    return column


def _without_nulls(value: Any) -> Any:
    """A struct has the fields of all rows, and those that a row lacks are null. A map comes as a list of tuples."""
    if isinstance(value, list) and value and isinstance(value[0], tuple):
        value = dict(value)
    if isinstance(value, dict):
        return {key: _without_nulls(each) for key, each in value.items() if each is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value


def _size_of(value: object) -> int:
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list):
        return sum(map(_size_of, value))
    return len(value) if isinstance(value, str | bytes) else 0


def _blocks(
    batches: Iterable["RecordBatch"], pace: _Pace, source: FileRange, options: ReadOptions, file: io.BufferedReader
) -> Iterator[Block]:
    next_row = 1
    position = 0
    for batch in batches:
        keys = _keys(batch.schema, options)
        columns = [_column(batch, _route(source.path, batch.schema, key)) for key in keys]
        first = 0
        while first < len(batch):
            values = [column.slice(first, pace.rows).to_pylist() for column in columns]
            if options.chat:
                values = _without_nulls(values)
            rows: list[Record] = [dict(zip(keys, row, strict=True)) for row in zip(*values, strict=True)]
            size = _size_of(values)
            pace.note(len(rows), size)
            previous = position
            position = max(position, file.tell())
            yield Block(
                source=source,
                records=rows,
                numbers=list(range(next_row, next_row + len(rows))),
                size=size,
                file_bytes=position - previous,
            )
            first += len(rows)
            next_row += len(rows)
