"""The values that the readers of all formats share."""

from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, TypeAlias, get_args

import msgspec

from megatron_ext.errors import ConfigError, one_of, whole

MAX_DOCUMENT_BYTES = 64 << 20

TextUnit: TypeAlias = Literal["file", "paragraph", "line"]
OnError: TypeAlias = Literal["refuse", "skip"]

Record: TypeAlias = bytes | dict[str, object]
"""What becomes one document: bytes that are not parsed yet, or a table's row."""

Message: TypeAlias = dict[str, Any]
"""A role, a content, and whatever else the record gives the template."""

REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
"""Templates differ in which they read, so a message with reasoning has it under all."""


class Conversation(NamedTuple):
    """Messages, the places of those that get a loss, and the template's other variables, such as `tools`."""

    messages: list[Message]
    trained: list[int]
    variables: dict[str, Any]


Document: TypeAlias = list[list[str]] | Conversation
"""For each of `ReadOptions.json_keys`, the texts under it, each of which becomes one sequence. Or else a chat."""


@dataclass(frozen=True, kw_only=True)
class ReadOptions:
    """How inputs are read. `build_corpus` describes each field."""

    json_keys: tuple[str, ...] = ("text",)
    input_format: str = "auto"
    text_unit: str = "file"
    max_document_bytes: int = MAX_DOCUMENT_BYTES
    on_error: str = "refuse"
    chat: bool = False

    @property
    def outputs(self) -> tuple[str, ...]:
        """The name of each pair. A prompt and a completion make one."""
        return ("messages",) if self.chat and len(self.json_keys) > 1 else self.json_keys

    def __post_init__(self) -> None:
        keys = self.json_keys
        if not keys or len(set(keys)) < len(keys) or not all(key and "/" not in key for key in keys):
            raise ConfigError(
                f"json_keys become part of file names, so they must differ and have no slash; got {keys}."
            )
        one_of("text_unit", self.text_unit, get_args(TextUnit))
        one_of("on_error", self.on_error, get_args(OnError))
        whole("max_document_bytes", self.max_document_bytes)


class FileRange(msgspec.Struct, frozen=True, kw_only=True):
    """A whole file, or those of its lines that begin from byte `start` and before byte `stop`. Receipts store it."""

    path: str
    format: str
    size: int
    """Of the whole file."""
    stamp: str
    """See `places.stamp_of`."""
    start: int
    stop: int


class Block(msgspec.Struct, frozen=True, kw_only=True):
    """Consecutive records of one file: about a megabyte of them."""

    source: FileRange
    records: list[Record]
    numbers: list[int]
    """The line or row at which each record begins, from 1."""
    counted_from: int = 0
    """The byte of the file at which line 1 begins. Counting the lines before it is left until an error needs them."""
    size: int
    """The bytes in the records."""
    file_bytes: int
    """The bytes of the file, which may be compressed, that the records stand for."""


class BadRecordError(Exception):
    """A record has no document. The message says why, as in "it has no key 'text'".

    Args:
        reason: The message.
        way_out: What the user can do besides mending the record, where skipping it is not the best advice.
    """

    def __init__(self, reason: str, *, way_out: str | None = None) -> None:
        super().__init__(reason)
        self.way_out = way_out
