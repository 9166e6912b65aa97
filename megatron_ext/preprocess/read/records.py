"""From a JSON record or a table's row to the texts under its keys, or to the reason why it has none."""

import codecs
import json

import msgspec

from megatron_ext.preprocess.read.base import BadRecordError, Conversation, Document, ReadOptions
from megatron_ext.preprocess.read.conversations import conversation_in

MAX_NESTING = 256
TOO_DEEP = f"it is nested deeper than the limit of {MAX_NESTING} levels"

_CONTAINERS = frozenset((dict, list))
_parse_strictly = msgspec.json.Decoder().decode


def parse_json(record: bytes, options: ReadOptions) -> Document | None:
    """The document in one JSON object. None for a blank line."""
    check_size(len(record), options)
    try:
        value = _parse_strictly(record)
    except (ValueError, RecursionError):
        text = decode(record.removeprefix(codecs.BOM_UTF8))  # files that were joined with cat have marks inside
        if not text.strip():
            return None
        return parse_row(_parse_leniently(text), options)
    return _document(value, options)


def parse_row(row: object, options: ReadOptions) -> Document:
    """The document in a record that is parsed already, but whose texts are unchecked."""
    document = _document(row, options)
    if isinstance(document, Conversation):  # its text is checked once the template has made it
        return document
    check_texts(document, options)
    return document


def check_texts(document: list[list[str]], options: ReadOptions) -> None:
    """Refuse texts that are too large, or that no tokenizer takes."""
    for texts in document:
        try:
            size = sum(len(text.encode()) for text in texts)
        except UnicodeEncodeError as error:
            code = ord(error.object[error.start])
            raise BadRecordError(f"it holds the lone surrogate \\u{code:04x}, which is half of a character") from None
        check_size(size, options)


def check_size(size: int, options: ReadOptions) -> None:
    """Refuse a record of `size` bytes if that is too many."""
    if size > options.max_document_bytes:
        raise BadRecordError(
            f"it is larger than the limit of {options.max_document_bytes} bytes (--max-document-bytes)"
        )


def decode(record: bytes) -> str:
    """A record's UTF-8 as text."""
    try:
        return record.decode()
    except UnicodeDecodeError as error:
        if b"\xed\xa0" <= record[error.start : error.start + 2] < b"\xee":
            raise BadRecordError("it holds a lone surrogate, which is half of a character") from None
        raise BadRecordError(
            f"it is not UTF-8 (byte 0x{record[error.start]:02x} at offset {error.start}); "
            "if the file has another encoding, convert it with iconv"
        ) from None


def _parse_leniently(text: str) -> object:
    """Python's parser is the slower, but takes NaN and lone surrogates, which do no harm outside the text."""
    try:
        return json.loads(text)
    except RecursionError:
        raise BadRecordError(TOO_DEEP) from None
    except json.JSONDecodeError as error:
        reason = f"{error.msg} at character {error.pos + 1}"
    except ValueError as error:  # a number with thousands of digits
        reason = str(error)
    raise BadRecordError(f"it is not one JSON value ({reason}): {text[:40]!r}")


def _document(record: object, options: ReadOptions) -> Document:
    if type(record) is dict and len(options.json_keys) == 1 and not options.chat:  # the usual record, quickly
        text = record.get(options.json_keys[0])
        if type(text) is str and _CONTAINERS.isdisjoint(map(type, record.values())):
            return [[text]]
    _check_nesting(record)
    if not isinstance(record, dict):
        raise BadRecordError(f"it is not a JSON object: {record!r:.40}")
    if options.chat:
        texts = {key: decode(value) for key, value in record.items() if isinstance(value, bytes)}  # a table's cells
        return conversation_in(record | texts, options.json_keys)
    return [_texts_under(key, record) for key in options.json_keys]


def _check_nesting(record: object) -> None:
    """The parsers' own limits depend on the Python version and on the stack, and the corpus must not."""
    level = [record]
    for _ in range(MAX_NESTING + 1):
        children: list[object] = []
        has_containers = False
        for value in level:
            if type(value) is dict:
                children += value.values()
                has_containers = True
            elif type(value) is list:
                children += value
                has_containers = True
        if not has_containers:
            return
        level = children
    raise BadRecordError(TOO_DEEP)


def _texts_under(key: str, record: dict[str, object]) -> list[str]:
    """The key "a.b" is a key of that name, or else the key "b" under the key "a"."""
    path = [key] if key in record else key.split(".")
    value: object = record
    for name in path:
        if not isinstance(value, dict) or name not in value:
            raise BadRecordError(f"it has no key {key!r}; its keys are {list(record)!r:.200} (--json-keys)")
        value = value[name]
    if isinstance(value, bytes):  # a table's binary column
        return [decode(value)]
    if isinstance(value, str):
        return [value]
    if isinstance(value, list) and all(isinstance(item, str | bytes) for item in value):
        return [item if isinstance(item, str) else decode(item) for item in value]
    shown = "null" if value is None else f"{value!r:.40}"
    raise BadRecordError(f"{key!r} is {shown}, not a text or a list of texts")
