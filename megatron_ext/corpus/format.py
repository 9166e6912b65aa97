"""The header of an .idx file, in each dialect. docs/formats.md has the byte layouts."""

import os
import struct
from dataclasses import dataclass
from typing import Literal, TypeAlias

import numpy as np

from megatron_ext.errors import CorpusError

Dialect: TypeAlias = Literal["megatron", "fairseq", "megatron-legacy", "fairseq-legacy"]
DtypeName: TypeAlias = Literal["uint8", "int8", "int16", "int32", "int64", "uint16"]
"""The types of token that Megatron reads, and so the ones that we write."""

MAGIC = b"MMIDIDX\0\0"
HEADER = struct.Struct("<9sQBQQ")  # magic, version, dtype code, sequences, document boundaries
VERSION = 1
DTYPE_CODES: dict[str, int] = {"uint8": 1, "int8": 2, "int16": 3, "int32": 4, "int64": 5, "uint16": 8}

_LEGACY_MAGIC = b"TNTIDX\0\0"
_LEGACY_HEADER = struct.Struct("<8s6Q")  # magic, version, dtype code, token width, sequences, sizes, boundaries
_INTEGER_DTYPES = {code: np.dtype(name) for name, code in {**DTYPE_CODES, "uint32": 9, "uint64": 10}.items()}
_FLOAT_CODES = (6, 7)  # the forks disagree on which is which, so the width comes from the offsets


@dataclass(frozen=True)
class Header:
    """What a pair holds, and where the arrays of its index lie."""

    dialect: Dialect
    dtype: np.dtype[np.number]
    sequences: int
    documents: int
    tokens: int
    lengths_at: int
    """The byte of the .idx at which the sequences' lengths begin."""
    offsets_at: int
    """The same for their offsets into the .bin."""
    boundaries_at: int | None
    """The same for the document boundaries. None if there are none, and each sequence is a document."""
    legacy: bool
    """Lengths have 8 bytes, not 4, and offsets count tokens, not bytes."""
    has_modes: bool
    """The index ends with the modes of Megatron's multimodal corpora."""

    @property
    def offset_unit(self) -> int:
        """What one token adds to an offset."""
        return 1 if self.legacy else self.dtype.itemsize

    @property
    def token_shift(self) -> int:
        """Legacy fairseq stores each token plus one."""
        return int(self.dialect == "fairseq-legacy")


def dtype_for(vocab_size: int) -> DtypeName:
    """Megatron's choice of width."""
    return "uint16" if vocab_size < 65500 else "int32"


def read_header(prefix: str, descriptor: int, index_size: int, data_size: int) -> Header:
    """Identify the dialect, and check both ends of every array against the sizes of the two files.

    Args:
        prefix: The pair's prefix, for messages.
        descriptor: The open .idx.
        index_size: The bytes in the .idx.
        data_size: The bytes in the .bin.
    """
    return _HeaderReader(prefix, descriptor, index_size, data_size).read()


@dataclass(frozen=True, kw_only=True)
class _Claims:
    """What the first bytes of an index claim, before any check."""

    dialect: Dialect
    version: int
    dtype_code: int
    sequences: int
    boundaries: int
    """One more than there are documents. fairseq's dialects have none."""
    lengths_at: int
    offsets_at: int
    boundaries_at: int
    token_width: int = 0
    """In bytes. Only the legacy dialects state it."""

    @property
    def legacy(self) -> bool:
        return self.dialect.endswith("legacy")

    @property
    def fairseq(self) -> bool:
        return self.dialect.startswith("fairseq")

    @property
    def index_size(self) -> int:
        """The size of an index without modes."""
        return self.boundaries_at + 8 * self.boundaries


class _HeaderReader:
    """Reads a few numbers of an index, however large it is."""

    def __init__(self, prefix: str, descriptor: int, index_size: int, data_size: int) -> None:
        self._prefix = prefix
        self._descriptor = descriptor
        self._index_size = index_size
        self._data_size = data_size
        self._claims = self._read_claims()

    def read(self) -> Header:
        claims = self._claims
        self._check_index_size()
        if claims.version != VERSION:
            raise self._refusal(f"has format version {claims.version}, and only version {VERSION} exists")
        self._check_boundaries()
        dtype = self._dtype()
        self._check_offsets(dtype.itemsize)
        return Header(
            dialect=claims.dialect,
            dtype=dtype,
            sequences=claims.sequences,
            documents=claims.sequences if claims.fairseq else claims.boundaries - 1,
            tokens=self._data_size // dtype.itemsize,
            lengths_at=claims.lengths_at,
            offsets_at=claims.offsets_at,
            boundaries_at=None if claims.fairseq else claims.boundaries_at,
            legacy=claims.legacy,
            has_modes=self._index_size != claims.index_size,
        )

    def _read_claims(self) -> _Claims:
        head = os.pread(self._descriptor, _LEGACY_HEADER.size, 0).ljust(_LEGACY_HEADER.size, b"\0")
        if head.startswith(MAGIC):
            return self._claims_of(head)
        if head.startswith(_LEGACY_MAGIC):
            return self._legacy_claims_of(head)
        if self._index_size < len(MAGIC):
            raise self._refusal("is cut short")
        raise self._refusal("is not a corpus index: it starts with other bytes")

    def _claims_of(self, head: bytes) -> _Claims:
        """fairseq's header lacks the last number of Megatron's. Only the size of the file shows that."""
        _, version, dtype_code, sequences, boundaries = HEADER.unpack_from(head)
        dialect: Dialect = "megatron"
        header_size = HEADER.size
        if self._index_size == HEADER.size - 8 + 12 * sequences:
            dialect = "fairseq"
            header_size -= 8
            boundaries = 0
        return _Claims(
            dialect=dialect,
            version=version,
            dtype_code=dtype_code,
            sequences=sequences,
            boundaries=boundaries,
            lengths_at=header_size,
            offsets_at=header_size + 4 * sequences,
            boundaries_at=header_size + 12 * sequences,
        )

    def _legacy_claims_of(self, head: bytes) -> _Claims:
        """Here too fairseq lacks the last number. In its place is the first entry of an array, which is 0."""
        _, version, dtype_code, token_width, sequences, sizes, boundaries = _LEGACY_HEADER.unpack(head)
        if sizes != sequences:
            raise self._refusal("is damaged, or holds items of several dimensions")
        dialect: Dialect = "megatron-legacy"
        header_size = _LEGACY_HEADER.size
        if boundaries == 0:
            dialect = "fairseq-legacy"
            header_size -= 8
        offsets_at = header_size + 8 * (sequences + 1)  # after the dimension offsets, which we do not need
        lengths_at = offsets_at + 8 * (sequences + 1)
        return _Claims(
            dialect=dialect,
            version=version,
            dtype_code=dtype_code,
            sequences=sequences,
            boundaries=boundaries,
            lengths_at=lengths_at,
            offsets_at=offsets_at,
            boundaries_at=lengths_at + 8 * sequences,
            token_width=token_width,
        )

    def _check_index_size(self) -> None:
        claims = self._claims
        allowed = [claims.index_size]
        if not claims.legacy:
            allowed.append(claims.index_size + claims.sequences)  # with a byte for each sequence's mode
        if self._index_size not in allowed:
            raise self._refusal(
                f"is cut short or damaged: its header implies {claims.index_size} bytes, and it has {self._index_size}"
            )
        if claims.dialect == "fairseq" and claims.sequences == 0 and self._data_size:
            raise self._refusal("is cut short")  # it only looks like an empty index of fairseq's

    def _check_boundaries(self) -> None:
        claims = self._claims
        if claims.fairseq:
            return
        if claims.boundaries:
            first = self._number(claims.boundaries_at)
            last = self._number(claims.index_size - 8)
            if first == 0 and last == claims.sequences:
                return
        raise self._refusal(
            f"is damaged: its document boundaries do not run from 0 to its {claims.sequences} sequences"
        )

    def _dtype(self) -> np.dtype[np.number]:
        claims = self._claims
        if claims.dtype_code in _FLOAT_CODES:
            dtype = np.dtype(f"f{self._float_width()}")
        elif claims.dtype_code in _INTEGER_DTYPES:
            dtype = _INTEGER_DTYPES[claims.dtype_code]
        else:
            raise self._refusal(f"has the unknown dtype code {claims.dtype_code}")
        if claims.legacy and claims.token_width != dtype.itemsize:
            raise self._refusal(f"is damaged: it gives {claims.token_width} bytes for a {dtype} token")
        return dtype

    def _float_width(self) -> int:
        """The stated width, or else the bytes of the first sequence over its length."""
        claims = self._claims
        width = claims.token_width
        if not width and claims.sequences and self._length(0) > 0:
            first_sequence_bytes = self._offset(1) if claims.sequences > 1 else self._data_size
            width = first_sequence_bytes // self._length(0)
        if width not in (4, 8):
            raise self._refusal("holds floating-point items whose width cannot be told")
        return width

    def _check_offsets(self, width: int) -> None:
        """The first sequence starts the .bin, the second follows it, and the last ends the file."""
        sequences = self._claims.sequences
        end = 0
        if sequences:
            second_is_misplaced = sequences > 1 and self._offset(1) != self._length(0) * width
            if self._offset(0) != 0 or self._length(0) < 0 or second_is_misplaced:
                raise self._refusal("is damaged: its first offsets and lengths disagree")
            end = self._offset(sequences - 1) + self._length(sequences - 1) * width
        if end != self._data_size:
            raise CorpusError(
                f"{self._prefix}.bin has {self._data_size} bytes where its index needs {end}: one of the two is cut "
                "short, damaged or from another corpus. Copy or preprocess the corpus again."
            )

    def _length(self, sequence: int) -> int:
        """In tokens."""
        width = 8 if self._claims.legacy else 4
        return self._number(self._claims.lengths_at + width * sequence, width)

    def _offset(self, sequence: int) -> int:
        """In bytes."""
        offset = self._number(self._claims.offsets_at + 8 * sequence)
        if self._claims.legacy:
            return offset * self._claims.token_width
        return offset

    def _number(self, at: int, width: int = 8) -> int:
        return int.from_bytes(os.pread(self._descriptor, width, at), "little", signed=True)

    def _refusal(self, reason: str) -> CorpusError:
        return CorpusError(f"{self._prefix}.idx {reason}. Copy or preprocess the corpus again.")
