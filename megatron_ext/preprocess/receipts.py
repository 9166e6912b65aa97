"""The stored records of what finished work was made from. docs/formats.md lists the files."""

from pathlib import Path
from typing import ClassVar, Self

import msgspec

from megatron_ext.errors import CorpusError
from megatron_ext.files import naming, parse_record, record_text, write_atomically
from megatron_ext.preprocess.read.base import FileRange

VERSION = 1


class TokenizerSettings(msgspec.Struct, frozen=True, kw_only=True):
    """What decides the ids of a text. `digest` is `Tokenizer.files_digest`."""

    digest: str
    special_tokens: bool
    engine: str


class OutputSettings(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """The other settings that decide the output. Not `on_error`: work that met no bad line holds under either."""

    json_keys: tuple[str, ...]
    append_eod: bool
    eod_token: int | None
    dtype: str
    input_format: str
    text_unit: str
    max_document_bytes: int
    chat_template: str | None = None
    """A digest, if the documents are chats."""


class Settings(msgspec.Struct, frozen=True, kw_only=True):
    """All that decides the output, besides the inputs."""

    tokenizer: TokenizerSettings
    options: OutputSettings


class _Receipt(Settings, frozen=True, kw_only=True):
    KIND: ClassVar[str]

    version: int = VERSION

    @property
    def settings(self) -> Settings:
        """Those with which the work was done."""
        return Settings(tokenizer=self.tokenizer, options=self.options)

    @classmethod
    def read(cls, path: Path) -> Self | None:
        """None if the receipt is missing or damaged: its work is then done again. A later version is refused."""
        try:
            with naming(path):
                return msgspec.convert(parse_record(path.read_bytes(), path, cls.KIND, VERSION, CorpusError), cls)
        except (FileNotFoundError, msgspec.ValidationError):
            return None
        except CorpusError as error:
            if error.newer_format:
                raise
            return None

    def write(self, path: Path, *, durable: bool) -> None:
        """Replace the file in one step; with `durable`, also flush it to the disk."""
        write_atomically(path, record_text(self.KIND, self.version, msgspec.to_builtins(self)), durable=durable)


class TaskReceipt(_Receipt, frozen=True, kw_only=True):
    """PREFIX.parts/task-N.json: a task is finished."""

    KIND: ClassVar[str] = "task"

    inputs: list[FileRange]
    parts: list[str]
    """The digest of each chunk."""
    skipped: int
    """The bad records that were left out."""


class InputFile(msgspec.Struct, frozen=True):
    """An input as it was when it was read."""

    path: str
    stamp: str


class OutputCounts(msgspec.Struct, frozen=True, kw_only=True):
    """What `Summary` reports of one pair."""

    documents: int
    tokens: int
    empty_documents: int
    skipped_lines: int
    spelled_special_tokens: int = 0


class CorpusReceipt(_Receipt, frozen=True, kw_only=True):
    """PREFIX.receipt.json: the whole job is finished. `outputs` and `fingerprints` have an entry for each key."""

    KIND: ClassVar[str] = "receipt"

    inputs: list[InputFile]
    outputs: list[OutputCounts]
    fingerprints: list[str | None]
