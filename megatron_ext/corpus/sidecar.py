"""PREFIX.meta.json: what the .bin and .idx cannot say about themselves."""

import os
from dataclasses import asdict, dataclass, fields
from typing import Any, BinaryIO

import xxhash

from megatron_ext.errors import CorpusError
from megatron_ext.files import read_record, record_text

SUFFIX = ".meta.json"
VERSION = 1


@dataclass(frozen=True)
class Sidecar:
    documents: int
    sequences: int
    tokens: int
    dtype: str
    max_token: int | None
    bin_checksum: str  # XXH3-128
    idx_checksum: str
    fingerprint: str
    eod_token: int | None
    tokenizer: dict[str, Any] | None  # name, vocab_size, digest

    def text(self) -> str:
        return record_text("sidecar", VERSION, asdict(self))

    @classmethod
    def read(cls, prefix: str) -> "Sidecar | None":
        path = prefix + SUFFIX
        if not os.path.exists(path):
            return None
        record = read_record(path, "sidecar", VERSION, CorpusError, _KEYS)
        numbers = all(isinstance(record[key], int | None) for key in ("max_token", "eod_token"))
        if not numbers or not describes_tokenizer(record["tokenizer"]):
            raise CorpusError(f"{path} is damaged. Restore it, or delete it to use the pair without one.")
        return cls(*(record[key] for key in _KEYS))


_KEYS = tuple(field.name for field in fields(Sidecar))


def describes_tokenizer(value: object) -> bool:
    return value is None or (isinstance(value, dict) and {"name", "vocab_size", "digest"} <= value.keys())


def fingerprint(index: BinaryIO, data: BinaryIO) -> str:
    """A checksum of both sizes and of 8 windows of 32 KiB in each file, so that its cost does not grow."""
    digest, window = xxhash.xxh3_128(), 1 << 15
    for file in (index, data):
        size = os.fstat(file.fileno()).st_size
        digest.update(size.to_bytes(8, "little"))
        starts = range(0, size, window) if size <= 8 * window else ((size - window) * n // 7 for n in range(8))
        for start in starts:
            digest.update(os.pread(file.fileno(), window, start))
    return digest.hexdigest()
