"""A file of JSON arrays, or of objects that span lines, read an item at a time.

Python's own parser finds where each item ends, and the item is then parsed like a line of JSONL. Streaming parsers
such as ijson would read other values than JSONL gives: they refuse NaN, and turn a lone surrogate into "?".
"""

import io
import json
import re
from collections.abc import Iterator

from megatron_ext.errors import CorpusError
from megatron_ext.preprocess.read import lines, records
from megatron_ext.preprocess.read.base import BadRecordError, Block, Document, FileRange, ReadOptions
from megatron_ext.preprocess.read.streams import open_stream, without_compression

_NOT_SPACE = re.compile(r"[^ \t\r\n]|\Z")
_PARSER = json.JSONDecoder()


def matches(path: str, head: bytes) -> bool:
    """Where JSONL with a bad first line could look the same, the name decides."""
    if re.match(rb'\s*(\[\s*[{\]]|\{[ \t]*[\r\n]\s*")', head):
        return True
    if without_compression(path).endswith((".jsonl", ".ndjson")):
        return False
    return bool(re.match(rb'\s*(\[\s*"|\{[^\r\n]*[,:{\[][ \t]*[\r\n]+[ \t"])', head))


def parse(record: bytes, options: ReadOptions) -> Document | None:
    """An item that is a string is the text itself."""
    if not record.lstrip().startswith(b'"'):
        return records.parse_json(record, options)
    if options.json_keys != ("text",):
        raise BadRecordError("it is a string, which has no keys", way_out="leave out --json-keys")
    return records.parse_json(b'{"text":' + record + b"}", options)


def read(source: FileRange, options: ReadOptions) -> Iterator[Block]:
    """Each item is a record. Broken JSON is refused even with `on_error="skip"`: where its item ends is unknown."""
    with open_stream(source.path) as stream:
        items = _ArrayReader(stream.text, source.path, options.max_document_bytes).items()
        yield from lines.blocks_of(lines.batched(items), source, stream)


class _ArrayReader:
    """Holds a window of the file as Latin-1, in which a character is a byte. Decoding is left to the workers."""

    def __init__(self, file: io.BufferedReader, path: str, limit: int) -> None:
        self._file = file
        self._path = path
        self._limit = limit
        self._window = ""
        self._position = 0
        self._line = 1

    def items(self) -> Iterator[tuple[int, bytes]]:
        """Each item with the white space around it, and the line on which it begins."""
        while opening := self._peek():  # files that were joined with cat hold several arrays
            if opening == "{":
                line = self._line_at(self._next_character())
                yield line, self._take(self._item_end(in_array=False)).encode("latin-1")
            elif opening == "[":
                self._take(self._next_character() + 1)
                yield from self._items_to_bracket()
            else:
                raise self._refusal("there is something outside the array or object")

    def _items_to_bracket(self) -> Iterator[tuple[int, bytes]]:
        while True:
            if self._peek() not in (",", "]"):
                line = self._line_at(self._next_character())
                yield line, self._take(self._item_end(in_array=True)).encode("latin-1")
            if self._take(self._next_character() + 1).endswith("]"):
                return

    def _item_end(self, *, in_array: bool) -> int:
        """Where the next item ends: in an array, at a comma or bracket. A failure may only be the window's end."""
        while True:
            try:
                _, end = _PARSER.raw_decode(self._window, self._next_character())
                if not in_array:
                    return end
                end = self._next_character(end)
                if self._window.startswith((",", "]"), end):
                    return end
                reason = "no comma or bracket follows it"
            except json.JSONDecodeError as error:
                reason = error.msg.removesuffix(" at")
            except RecursionError:
                raise self._refusal(records.TOO_DEEP) from None
            if not self._read_more():
                raise self._refusal(f"it is not one JSON value ({reason}), or the file is cut short")

    def _next_character(self, start: int | None = None) -> int:
        """The place of the next character that is no white space, or else the window's end."""
        match = _NOT_SPACE.search(self._window, self._position if start is None else start)
        return match.start() if match else len(self._window)

    def _peek(self) -> str:
        """The next character that is no white space. Empty at the end of the file."""
        while (place := self._next_character()) == len(self._window):
            if not self._read_more():
                return ""
        return self._window[place]

    def _take(self, end: int) -> str:
        text = self._window[self._position : end]
        self._position = end
        self._line += text.count("\n")
        return text

    def _read_more(self) -> bool:
        """At least double what is unread, so that a long item is not parsed over and over. False at the end."""
        unread = self._window[self._position :]
        data = self._file.read(max(lines.READ_BYTES, len(unread)))
        if not data:
            return False
        if len(unread) > self._limit:
            raise self._refusal(
                f"it is not one JSON value within the limit of {self._limit} bytes (--max-document-bytes)"
            )
        self._window = unread + data.decode("latin-1")
        self._position = 0
        return True

    def _line_at(self, place: int) -> int:
        return self._line + self._window.count("\n", self._position, place)

    def _refusal(self, reason: str) -> CorpusError:
        line = self._line_at(self._next_character())
        return CorpusError(
            f"{self._path}, line {line}: {reason}. Mend it: past it, the file's items cannot be told apart."
        )
