"""PREFIX.meta.json: what the .bin and .idx cannot say about themselves."""

import os
from typing import BinaryIO, NotRequired, Self, TypedDict

import msgspec
import xxhash

from megatron_ext.errors import CorpusError
from megatron_ext.files import naming, parse_record, read_record, record_text

SUFFIX = ".meta.json"
VERSION = 1

_WINDOWS = 8
_WINDOW_BYTES = 32 << 10


class TokenizerRecord(TypedDict):
    """The tokenizer that made a corpus.

    Attributes:
        name: A name on Hugging Face's hub, an absolute path, or "bytes".
        merge_file: The path of GPT-2's merges, if `name` is a vocabulary file.
        vocab_size: One more than the largest id.
        digest: A checksum of the vocabulary. It is equal for tokenizers whose ids mean the same.
        extends: If a folder's settings add tokens to its main file: the digest of that file's vocabulary.
        settings_digest: If a folder's settings change how text is encoded: a checksum of the resulting rules.
    """

    name: str
    merge_file: NotRequired[str | None]
    vocab_size: int
    digest: str
    extends: NotRequired[str]
    settings_digest: NotRequired[str]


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

    def text(self) -> str:
        """As it is stored."""
        return record_text("sidecar", self.version, msgspec.structs.asdict(self))

    @classmethod
    def read(cls, prefix: str) -> Self | None:
        """The sidecar of a pair, if it has one."""
        path = prefix + SUFFIX
        if not os.path.exists(path):
            return None
        record = read_record(path, "sidecar", VERSION, CorpusError, cls.__struct_fields__)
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


def refuse_later_version(prefix: str) -> None:
    """Before a pair is replaced: one from a later release may hold what this one cannot write again."""
    path = prefix + SUFFIX
    try:
        with naming(path), open(path, "rb") as file:
            parse_record(file.read(), path, "sidecar", VERSION, CorpusError)
    except FileNotFoundError:
        pass
    except CorpusError as error:
        if error.newer_format:
            raise


def is_tokenizer_record(value: object) -> bool:
    """Whether `value` is a dict with the keys that a `TokenizerRecord` needs."""
    return isinstance(value, dict) and TokenizerRecord.__required_keys__ <= value.keys()


def fingerprint(index: BinaryIO, data: BinaryIO) -> str:
    """A checksum of both sizes and of a few windows in each file, so that its cost does not grow."""
    return sampled_checksum(index, data)


def sampled_checksum(*files: BinaryIO) -> str:
    """A checksum of the size of each file, and of 256 KiB of it."""
    digest = xxhash.xxh3_128()
    for file in files:
        size = os.fstat(file.fileno()).st_size
        digest.update(size.to_bytes(8, "little"))
        with naming(file.name):
            for start in _window_starts(size):
                digest.update(os.pread(file.fileno(), _WINDOW_BYTES, start))
    return digest.hexdigest()


def _window_starts(size: int) -> list[int]:
    """They cover a small file whole, and spread evenly from end to end of a large one."""
    if size <= _WINDOWS * _WINDOW_BYTES:
        return list(range(0, size, _WINDOW_BYTES))
    last = size - _WINDOW_BYTES
    return [last * number // (_WINDOWS - 1) for number in range(_WINDOWS)]
