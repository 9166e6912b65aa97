"""PREFIX.meta.json: what the .bin and .idx cannot say about themselves."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, NotRequired, Self, TypedDict

import msgspec
import xxhash

from megatron_ext.errors import CorpusError
from megatron_ext.files import naming, parse_record, record_text

SUFFIX = ".meta.json"
LOSS_MASK_SUFFIX = ".loss_mask"
VERSION = 1
MASKED_VERSION = 2
"""Only a corpus with a loss mask has it, so that a release which would train on all of its tokens refuses it."""

_WINDOWS = 8
_WINDOW_BYTES = 32 << 10


class ChatFormat(TypedDict):
    """What made conversations into text: Jinja templates by name, and their variables such as `bos_token`."""

    templates: dict[str, str]
    variables: dict[str, str]


class TokenizerRecord(TypedDict):
    """The tokenizer that made a corpus.

    Attributes:
        name: A name on Hugging Face's hub, an absolute path, or "bytes".
        merge_file: The path of GPT-2's merges, if `name` is a vocabulary file.
        vocab_size: One more than the largest id.
        digest: A checksum of the vocabulary. It is equal for tokenizers whose ids mean the same.
        extends: If a folder's settings add tokens to its main file: the digest of that file's vocabulary.
        settings_digest: If a folder's settings change how text is encoded: a checksum of the resulting rules.
        added_tokens: Those whose ids follow the vocabulary of the tokenizer's model, in their order.
        base_digest: With those: the digest of the vocabulary without them.
        chat_formats: Those that made its conversations. Only merging and blending give several.
        stop_tokens: Those that end the turns with a loss. In a checkpoint, those that end documents too.
    """

    name: str
    merge_file: NotRequired[str | None]
    vocab_size: int
    digest: str
    extends: NotRequired[str]
    settings_digest: NotRequired[str]
    added_tokens: NotRequired[list[str]]
    base_digest: NotRequired[str]
    chat_formats: NotRequired[list[ChatFormat]]
    stop_tokens: NotRequired[list[int]]


class Sidecar(msgspec.Struct, frozen=True, kw_only=True):
    """The content of the file. Checksums are XXH3-128 and cover a whole file; see also `fingerprint`."""

    version: int = VERSION
    documents: int
    sequences: int
    tokens: int
    dtype: str
    max_token: int | None
    bin_checksum: str
    idx_checksum: str
    fingerprint: str
    eod_token: int | None
    tokenizer: TokenizerRecord | None
    loss_mask_checksum: str | None = None

    def text(self) -> str:
        """As it is stored."""
        fields = msgspec.structs.asdict(self)
        if self.loss_mask_checksum is None:
            del fields["loss_mask_checksum"]
        return record_text("sidecar", self.version, fields)

    @classmethod
    def read(cls, prefix: str) -> Self | None:
        """The sidecar of a pair, if it has one."""
        path = prefix + SUFFIX
        if not os.path.exists(path):
            return None
        try:
            data = Path(path).read_bytes()
        except OSError as error:
            raise CorpusError(f"{path} cannot be read: {error}") from None
        return cls.parse(data, path)

    @classmethod
    def parse(cls, data: bytes, path: str) -> Self:
        """From the bytes of the file or object at `path`."""
        record = _parse(data, path)
        for key in cls.__struct_fields__[:-1]:
            if key not in record:
                raise CorpusError(f"{path} is damaged: it lacks {key!r}.")
        damaged = CorpusError(f"{path} is damaged. Restore it, or delete it to use the pair without one.")
        try:
            sidecar = msgspec.convert(record | {"tokenizer": None}, cls)
        except msgspec.ValidationError:
            raise damaged from None
        # Converting this would drop the keys that a user of `CorpusWriter` added.
        tokenizer = record["tokenizer"]
        if tokenizer is not None and not is_tokenizer_record(tokenizer):
            raise damaged
        return msgspec.structs.replace(sidecar, tokenizer=tokenizer)


def _parse(data: bytes, path: str) -> dict[str, Any]:
    version = MASKED_VERSION if b'"loss_mask_checksum"' in data else VERSION
    return parse_record(data, path, "sidecar", version, CorpusError)


def refuse_later_version(prefix: str) -> None:
    """Before a pair is replaced: one from a later release may hold what this one cannot write again."""
    path = prefix + SUFFIX
    try:
        with naming(path), open(path, "rb") as file:
            _parse(file.read(), path)
    except FileNotFoundError:
        pass
    except CorpusError as error:
        if error.newer_format:
            raise


def is_tokenizer_record(value: object) -> bool:
    """Whether `value` is a dict with the keys that a `TokenizerRecord` needs."""
    return isinstance(value, dict) and TokenizerRecord.__required_keys__ <= value.keys()


class Sampled(NamedTuple):
    """The size of a file, and up to 256 KiB of it."""

    size: int
    windows: list[bytes]

    @classmethod
    def of(cls, file: BinaryIO) -> Self:
        size = os.fstat(file.fileno()).st_size
        with naming(file.name):
            return cls(size, [os.pread(file.fileno(), stop - start, start) for start, stop in windows_of(size)])


def fingerprint(files: Iterable[Sampled]) -> str:
    """A checksum whose cost does not grow. That of a corpus covers its index, its tokens and any loss mask."""
    digest = xxhash.xxh3_128()
    for size, windows in files:
        digest.update(size.to_bytes(8, "little"))
        for window in windows:
            digest.update(window)
    return digest.hexdigest()


def windows_of(size: int) -> list[tuple[int, int]]:
    """They cover a small file whole, and spread evenly from end to end of a large one."""
    starts = list(range(0, min(size, _WINDOWS * _WINDOW_BYTES), _WINDOW_BYTES))
    if size > _WINDOWS * _WINDOW_BYTES:
        starts = [(size - _WINDOW_BYTES) * number // (_WINDOWS - 1) for number in range(_WINDOWS)]
    return [(start, min(start + _WINDOW_BYTES, size)) for start in starts]
