"""CSV and TSV with a header, as spreadsheets save them. Each row is a record.

The file is read as Latin-1, in which a character is a byte, so that a cell that is not UTF-8 spoils only its row.
"""

import csv
import io
import itertools
from collections.abc import Iterator
from dataclasses import dataclass

from megatron_ext.errors import CorpusError
from megatron_ext.messages import get_logger
from megatron_ext.preprocess.read import lines, records
from megatron_ext.preprocess.read.base import BadRecordError, Block, Document, FileRange, ReadOptions
from megatron_ext.preprocess.read.conversations import columns_among
from megatron_ext.preprocess.read.streams import open_stream, without_compression

ENDINGS = (".csv", ".tsv")

_log = get_logger(__name__)

_SEPARATORS = "\t,;|"
_NO_SEPARATOR = "\x1f"  # for a single column, whose commas are text
_HEADER_LINES = 32
_CELL_END = b"\n\r"  # joins a row's cells into a record; no cell has a CR, as all line ends are read as LF
_BAD_ROW = b"\r"  # begins a record that holds the reason why its row is bad


@dataclass(frozen=True)
class _Header:
    line: int
    separator: str
    cells: list[str]
    keys: tuple[str, ...]
    columns: list[int]
    """The place of each key."""


def matches(path: str, head: bytes) -> bool:
    """Only its name shows that a file is a table."""
    return without_compression(path).endswith(ENDINGS) and not head.lstrip().startswith((b"{", b"[{"))


def read(source: FileRange, options: ReadOptions, *, quoted: bool = True) -> Iterator[Block]:
    """The cells under `options.json_keys`. Unless `quoted`, a quotation mark is a character like any other."""
    earlier_limit = csv.field_size_limit()
    csv.field_size_limit(max(earlier_limit, options.max_document_bytes))
    try:
        with open_stream(source.path) as stream:
            text = io.TextIOWrapper(stream.text, "latin-1")
            rows = _rows(_lines(text, source.path, options.max_document_bytes), source.path, options, quoted)
            yield from lines.blocks_of(lines.batched(rows), source, stream)
    finally:
        csv.field_size_limit(earlier_limit)


def parse(record: bytes, options: ReadOptions) -> Document:
    """The document in one of `read`'s records."""
    if record.startswith(_BAD_ROW):
        raise BadRecordError(record.removeprefix(_BAD_ROW).decode())
    cells = record.split(_CELL_END)
    keys = options.json_keys
    if options.chat:  # its columns depend on the file, so their names come first
        keys = tuple(name.decode() for name in cells[: len(cells) // 2])
    return records.parse_row(dict(zip(keys, cells[-len(keys) :], strict=True)), options)


def _lines(text: io.TextIOWrapper, path: str, limit: int) -> Iterator[str]:
    longest = max(2 * limit, lines.READ_BYTES)  # quoting may double a text
    for number, line in enumerate(iter(lambda: text.readline(longest), ""), 1):
        if len(line) == longest:
            raise CorpusError(
                f"{path}, line {number}: it is larger than the limit of {limit} bytes (--max-document-bytes)."
            )
        yield line


def _rows(text: Iterator[str], path: str, options: ReadOptions, quoted: bool) -> Iterator[tuple[int, bytes]]:
    """Each row that is not empty, with the line on which it begins."""
    first_lines = list(itertools.islice(text, _HEADER_LINES))
    header = _find_header(first_lines, path, options)
    names_first = b"".join(key.encode() + _CELL_END for key in header.keys) if options.chat else b""
    for title in first_lines[: header.line - 1]:
        if title.strip(_SEPARATORS + ' "\n') and not title.startswith("sep="):
            _log.warning(f"{path}: not reading the line {_shown(title)!r:.80} above the header.")
    reader = csv.reader(
        itertools.chain(first_lines[header.line - 1 :], text),
        delimiter=header.separator,
        quoting=csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE,
        skipinitialspace=first_lines[header.line - 1].count(header.separator + " ") == len(header.cells) - 1 > 0,
        strict=True,
    )
    width = _width(header.cells)
    line = header.line
    try:
        names = next(reader)
        line += reader.line_num
        for cells in reader:
            is_header = width > 1 and cells == names  # files that were joined with cat repeat it
            filled = _width(cells)
            if filled > len(names) or (filled and len(cells) < width):
                yield line, _BAD_ROW + f"it has {len(cells)} cells, and the header has {width}".encode()
            elif filled and not is_header:
                yield line, names_first + _CELL_END.join(cells[column].encode("latin-1") for column in header.columns)
            line = header.line + reader.line_num
    except csv.Error as error:
        raise CorpusError(
            f"{path}, line {line}: a quoted cell is broken or too long ({error}), so the rows after it cannot be told "
            "apart. Mend it; or, if the file does not quote its cells, give --input-format unquoted-tsv."
        ) from None


def _width(cells: list[str]) -> int:
    """The cells up to the last that is not blank."""
    width = len(cells)
    while width and not cells[width - 1].strip(" \t\n"):
        width -= 1
    return width


def _find_header(first_lines: list[str], path: str, options: ReadOptions) -> _Header:
    """The first line that names all keys. The separator is the one with which it does."""
    filled = [(number, line) for number, line in enumerate(first_lines, 1) if line.strip()]
    candidates = (_as_header(number, line, path, options) for number, line in filled)
    for header in candidates:
        if header is None:
            continue
        if _width(header.cells) == 1 and (second := next(candidates, None)) and _width(second.cells) > 1:
            raise CorpusError(
                f"{path}: line {header.line} or line {second.line} could be the header. Delete the other."
            )
        return header
    wanted = list(options.json_keys)
    if options.chat and wanted == ["messages"]:
        wanted = ["prompt", "completion"]
    beginning = _shown(filled[0][1]) if filled else ""
    raise CorpusError(
        f"{path} has no header with the columns {wanted} in its first {_HEADER_LINES} lines; "
        f"it begins {beginning!r:.200}. Name its columns with --json-keys."
    )


def _as_header(number: int, line: str, path: str, options: ReadOptions) -> _Header | None:
    for separator in _NO_SEPARATOR + _SEPARATORS:
        cells = next(csv.reader([line[: 1 << 16]], delimiter=separator, skipinitialspace=True))
        if separator == _NO_SEPARATOR and line.rstrip("\n").endswith("\t"):
            continue
        names = [_shown(cell) for cell in cells]
        keys = columns_among(names, options.json_keys) if options.chat else options.json_keys
        places = [_places_of(key, names) for key in keys]
        if not all(places):
            continue
        for key, found in zip(keys, places, strict=True):
            if len(found) > 1:
                raise CorpusError(f"{path}, line {number}: {len(found)} columns are named {key!r}. Rename all but one.")
        return _Header(number, separator, cells, keys, [found[0] for found in places])
    return None


def _places_of(key: str, names: list[str]) -> list[int]:
    """Letter case counts only where some column has the key's."""
    if key in names:
        return [place for place, name in enumerate(names) if name == key]
    return [place for place, name in enumerate(names) if name.casefold() == key.casefold()]


def _shown(cell: str) -> str:
    return cell.encode("latin-1").decode(errors="replace").strip()
