"""A part: the tokens of one chunk, in one file.

The file has each key's three arrays and any loss mask, a `PartRecord` in JSON, that record's length, and a
checksum of all that. Parts are not flushed to the disk, so after a power cut the checksum tells which to make again.
"""

import json
import os
from dataclasses import dataclass, field
from pathlib import Path

import msgspec
import numpy as np
import xxhash

from megatron_ext.errors import CorpusError
from megatron_ext.files import naming
from megatron_ext.preprocess.read.chunks import SkippedRecord
from megatron_ext.preprocess.tokenize.documents import TokenizedDocuments

VERSION = 1

_LENGTH_BYTES = 8
_CHECKSUM_BYTES = 16


class PartRecord(msgspec.Struct, frozen=True, kw_only=True):
    """What a part says of itself."""

    version: int = VERSION
    shapes: list[tuple[int, int, int]]
    """For each key, its tokens, sequences and documents."""
    digest: str
    """Of the chunk's records and of the settings."""
    skipped: list[SkippedRecord]
    empty: list[int]
    """For each key, the documents that were left out because they had no tokens."""
    spelled: list[int] | None = None
    """For each key, the special tokens that its texts spell. None in a part that has no count."""
    masked: bool = False
    """Each key's arrays end with a byte for each token."""
    stop_tokens: list[int] = []
    """Those that end the trained turns of its conversations."""
    unshown_tools: int = 0
    """The conversations whose tools the template leaves out."""


@dataclass(frozen=True)
class Part:
    """A part that was read back whole."""

    record: PartRecord
    data: memoryview

    def documents(self, dtype: str) -> list[TokenizedDocuments]:
        """The arrays of each key, given the type of the tokens."""
        result = []
        offset = 0
        for token_count, sequence_count, document_count in self.record.shapes:
            tokens = np.frombuffer(self.data, dtype, token_count, offset)
            offset += tokens.nbytes
            lengths = np.frombuffer(self.data, "<i4", sequence_count, offset)
            offset += lengths.nbytes
            counts = np.frombuffer(self.data, "<i4", document_count, offset)
            offset += counts.nbytes
            mask = None
            if self.record.masked:
                mask = np.frombuffer(self.data, np.uint8, token_count, offset)
                offset += mask.nbytes
            result.append(TokenizedDocuments(tokens, lengths, counts, mask))
        return result


@dataclass
class KeyTokens:
    """What a part is to hold for one key. `PartRecord` explains the counts."""

    batches: list[TokenizedDocuments] = field(default_factory=list)
    empty: int = 0
    spelled: int = 0
    stop_tokens: set[int] = field(default_factory=set)
    unshown_tools: int = 0

    def add(self, batch: TokenizedDocuments, given: int, spelled: int) -> None:
        """Take a batch that was made of `given` documents, whose texts spell so many special tokens."""
        self.batches.append(batch)
        self.empty += given - len(batch.sequence_counts)
        self.spelled += spelled

    def shape(self) -> tuple[int, int, int]:
        """Its tokens, sequences and documents."""
        return (
            sum(len(batch.tokens) for batch in self.batches),
            sum(len(batch.sequence_lengths) for batch in self.batches),
            sum(len(batch.sequence_counts) for batch in self.batches),
        )

    def buffers(self) -> list[memoryview]:
        """The tokens of all batches, then their sequence lengths, and so on."""
        return [array.data for arrays in zip(*self.batches, strict=True) for array in arrays if array is not None]


def write_part(path: Path, keys: list[KeyTokens], *, digest: str, skipped: list[SkippedRecord]) -> None:
    """Store the documents of each key, which has at least one batch. `PartRecord` explains the keywords."""
    record = PartRecord(
        shapes=[key.shape() for key in keys],
        digest=digest,
        skipped=skipped,
        empty=[key.empty for key in keys],
        spelled=[key.spelled for key in keys],
        masked=keys[0].batches[0].loss_mask is not None,
        stop_tokens=sorted(keys[0].stop_tokens),
        unshown_tools=keys[0].unshown_tools,
    )
    text = json.dumps(msgspec.to_builtins(record)).encode()  # msgspec refuses a path that is not valid Unicode
    buffers: list[memoryview | bytes] = [buffer for key in keys for buffer in key.buffers()]
    buffers += [text, len(text).to_bytes(_LENGTH_BYTES, "little")]
    checksum = xxhash.xxh3_128()
    partial = path.with_suffix(f".{os.urandom(6).hex()}.partial")  # a killed job's worker may still be writing its own
    try:
        with naming(partial), partial.open("wb") as file:
            for buffer in buffers:
                file.write(buffer)
                checksum.update(buffer)
            file.write(checksum.digest())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def read_record(path: str) -> PartRecord | None:
    """Only the end of the file, which is not checked against the checksum. None if that makes no sense."""
    with naming(path), open(path, "rb", buffering=0) as file:
        end = os.fstat(file.fileno()).st_size - _CHECKSUM_BYTES - _LENGTH_BYTES
        length = int.from_bytes(os.pread(file.fileno(), _LENGTH_BYTES, max(0, end)), "little")
        if length > end:
            return None
        text = os.pread(file.fileno(), length, end - length)
    try:
        return msgspec.convert(json.loads(text), PartRecord)
    except ValueError:
        return None


def read_part(path: Path) -> Part | None:
    """None if the part is missing or damaged. One of a later version is refused."""
    try:
        with naming(path):
            content = memoryview(path.read_bytes())
    except FileNotFoundError:
        return None
    data = content[:-_CHECKSUM_BYTES]
    if xxhash.xxh3_128_digest(data) != content[-_CHECKSUM_BYTES:]:
        return None
    record_length = int.from_bytes(data[-_LENGTH_BYTES:], "little")
    fields = json.loads(bytes(data[-_LENGTH_BYTES - record_length : -_LENGTH_BYTES]))
    if fields["version"] != VERSION:
        refusal = CorpusError(
            f"{path} has format version {fields['version']!r}; this release reads up to {VERSION}. "
            "Upgrade megatron_ext."
        )
        refusal.newer_format = True
        raise refusal
    return Part(msgspec.convert(fields, PartRecord), data)
