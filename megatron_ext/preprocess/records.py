"""From one record to the texts under its keys, or to the reason why it has none."""

import codecs
import json
from typing import Any

import msgspec

from megatron_ext.preprocess.options import MAX_NESTING, Options

_decode = msgspec.json.Decoder().decode
_CONTAINERS = frozenset((dict, list))
_TOO_DEEP = f"it is nested deeper than the limit of {MAX_NESTING} levels"


class BadRecordError(Exception):
    pass


class NotJsonError(BadRecordError):
    """In a JSON array this may be many items run together, so it cannot be skipped as one."""


def texts_of(record: Any, format: str, options: Options) -> list[list[str]] | None:
    """For each key, the document's sequences. None for a blank line."""
    if isinstance(record, bytes):
        _check_size(len(record), options)
        if format == "text":
            if not record.strip() and options.text_unit != "file":
                return None
            if b"\0" in record:
                raise BadRecordError("it holds NUL bytes, so it is not UTF-8 text")
            return [[_utf8(record).replace("\r\n", "\n").replace("\r", "\n")]]
        try:
            record = _decode(record)
        except (ValueError, RecursionError):
            text = _utf8(record.removeprefix(codecs.BOM_UTF8))  # files joined with cat have marks inside
            return _checked_texts(_lenient(text), options) if text.strip() else None
        return _texts(record, options)
    return _checked_texts(record, options)


def _check_size(size: int, options: Options) -> None:
    if size > options.max_document_bytes:
        raise BadRecordError(
            f"it is larger than the limit of {options.max_document_bytes} bytes (--max-document-bytes)"
        )


def _utf8(data: bytes) -> str:
    try:
        return data.decode()
    except UnicodeDecodeError as error:
        if data[error.start] == 0xED and data[error.start + 1 : error.start + 2] >= b"\xa0":
            raise BadRecordError("it holds a lone surrogate, which is half of a character") from None
        raise BadRecordError(
            f"it is not UTF-8 (byte 0x{data[error.start]:02x} at offset {error.start}); "
            "if the file has another encoding, convert it with iconv"
        ) from None


def _lenient(text: str) -> Any:
    """Python's parser takes NaN and lone surrogates, which do no harm outside the text."""
    try:
        return json.loads(text)
    except RecursionError:
        raise BadRecordError(_TOO_DEEP) from None
    except ValueError as error:
        reason = f"{error.msg} at character {error.pos + 1}" if isinstance(error, json.JSONDecodeError) else error
        raise NotJsonError(f"it is not one JSON value ({reason}): {text[:40]!r}") from None


def _checked_texts(record: Any, options: Options) -> list[list[str]]:
    documents = _texts(record, options)
    for sequences in documents:
        try:
            _check_size(sum(len(text.encode()) for text in sequences), options)
        except UnicodeEncodeError as error:
            code = ord(error.object[error.start])
            raise BadRecordError(f"it holds the lone surrogate \\u{code:04x}, which is half of a character") from None
    return documents


def _texts(record: Any, options: Options) -> list[list[str]]:
    if type(record) is dict and len(options.json_keys) == 1:  # the usual record, quickly
        text = record.get(options.json_keys[0])
        if type(text) is str and _CONTAINERS.isdisjoint(map(type, record.values())):
            return [[text]]
    level = [record]
    for _ in range(MAX_NESTING + 1):
        if not (level := [item for item in level if type(item) in _CONTAINERS]):
            return [_sequences(record, key) for key in options.json_keys]
        level = [child for item in level for child in (item.values() if type(item) is dict else item)]
    raise BadRecordError(_TOO_DEEP)


def _sequences(record: Any, key: str) -> list[str]:
    if not isinstance(record, dict):
        raise BadRecordError(f"it is not a JSON object: {record!r:.40}")
    value: Any = record
    for name in [key] if key in record else key.split("."):
        if not isinstance(value, dict) or name not in value:
            raise BadRecordError(f"it has no key {key!r}; its keys are {list(record)!r:.200} (--json-keys)")
        value = value[name]
    if isinstance(value, str):
        return [value]
    if isinstance(value, list) and all(isinstance(item, str) for item in value):
        return value
    raise BadRecordError(f"{key!r} is {'null' if value is None else f'{value!r:.40}'}, not a text or a list of texts")
