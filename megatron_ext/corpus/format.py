"""The header of an .idx file, in each dialect. docs/formats.md has the byte layouts."""

import os
import struct
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from megatron_ext.errors import CorpusError

MAGIC = b"MMIDIDX\0\0"
LEGACY_MAGIC = b"TNTIDX\0\0"
HEADER = struct.Struct("<9sQBQQ")
DTYPE_CODES = {"uint8": 1, "int8": 2, "int16": 3, "int32": 4, "int64": 5, "uint16": 8}
_DTYPES = {code: np.dtype(name) for name, code in {**DTYPE_CODES, "uint32": 9, "uint64": 10}.items()}
_FLOAT_CODES = (6, 7)  # the forks disagree on which is which, so the width comes from the offsets


class Header(NamedTuple):
    dialect: str
    dtype: np.dtype[Any]
    sequences: int
    documents: int
    tokens: int
    lengths_at: int  # byte positions of the arrays in the .idx
    offsets_at: int
    boundaries_at: int | None  # None: each sequence is a document
    legacy: bool  # 8-byte lengths, and offsets that count tokens where the others count bytes
    has_modes: bool

    @property
    def offset_unit(self) -> int:
        return 1 if self.legacy else self.dtype.itemsize

    @property
    def token_shift(self) -> int:
        """Legacy fairseq stores each token plus one."""
        return int(self.dialect == "fairseq-legacy")


def dtype_for(vocab_size: int) -> str:
    """Megatron's choice of width."""
    return "uint16" if vocab_size < 65500 else "int32"


def read_header(prefix: str, descriptor: int, index_size: int, data_size: int) -> Header:
    """Identify the dialect, and check both ends of every array against the sizes of the two files."""

    def number(at: int, width: int = 8) -> int:
        return int.from_bytes(os.pread(descriptor, width, at), "little", signed=True)

    def refuse(reason: str) -> CorpusError:
        return CorpusError(f"{prefix}.idx {reason}. Copy or preprocess the corpus again.")

    head = os.pread(descriptor, 56, 0).ljust(56, b"\0")
    legacy = head.startswith(LEGACY_MAGIC)
    if legacy:
        version, code, width, count, sizes, entries = struct.unpack_from("<6Q", head, 8)
        fairseq, start = not entries, 56 if entries else 48
        offsets_at, lengths_at = start + 8 * (count + 1), start + 16 * (count + 1)
        boundaries_at = lengths_at + 8 * count
        if sizes != count:
            raise refuse("is damaged, or holds items of several dimensions")
        sizes_allowed = [boundaries_at + 8 * entries]
    elif head.startswith(MAGIC):
        _, version, code, count, entries = HEADER.unpack_from(head)
        fairseq, width = index_size == 26 + 12 * count, 0
        lengths_at = 26 if fairseq else 34
        offsets_at, boundaries_at = lengths_at + 4 * count, lengths_at + 12 * count
        size = boundaries_at + (0 if fairseq else 8 * entries)
        sizes_allowed = [size, size + count]  # the second has Megatron's multimodal modes
    else:
        raise refuse("is cut short" if index_size < 9 else "is not a corpus index: it starts with other bytes")
    if index_size not in sizes_allowed:
        raise refuse(f"is cut short or damaged: its header implies {sizes_allowed[0]} bytes, and it has {index_size}")
    if version != 1:
        raise refuse(f"has format version {version}, and only version 1 exists")
    if code not in _DTYPES and code not in _FLOAT_CODES:
        raise refuse(f"has the unknown dtype code {code}")
    if not fairseq and (not entries or number(boundaries_at) or number(boundaries_at + 8 * entries - 8) != count):
        raise refuse(f"is damaged: its document boundaries do not run from 0 to its {count} sequences")
    if fairseq and not count and index_size == 26 and data_size:
        raise refuse("is cut short")

    def length(sequence: int) -> int:
        return number(lengths_at + 8 * sequence) if legacy else number(lengths_at + 4 * sequence, 4)

    def offset(sequence: int) -> int:
        return number(offsets_at + 8 * sequence) * (width if legacy else 1)

    if code in _FLOAT_CODES:
        dtype = np.dtype(f"f{_float_width(width, count, length, offset, data_size, refuse)}")
    else:
        dtype = _DTYPES[code]
    if legacy and width != dtype.itemsize:
        raise refuse(f"is damaged: it gives {width} bytes for a {dtype} token")
    if count and (offset(0) or length(0) < 0 or (count > 1 and offset(1) != length(0) * dtype.itemsize)):
        raise refuse("is damaged: its first offsets and lengths disagree")
    expected = offset(count - 1) + length(count - 1) * dtype.itemsize if count else 0
    if expected != data_size:
        raise CorpusError(
            f"{prefix}.bin has {data_size} bytes where its index needs {expected}: one of the two is cut short, "
            "damaged or from another corpus. Copy or preprocess the corpus again."
        )
    dialect = ("fairseq" if fairseq else "megatron") + ("-legacy" if legacy else "")
    documents, tokens = count if fairseq else entries - 1, data_size // dtype.itemsize
    boundaries, has_modes = None if fairseq else boundaries_at, index_size != sizes_allowed[0]
    return Header(dialect, dtype, count, documents, tokens, lengths_at, offsets_at, boundaries, legacy, has_modes)


def _float_width(
    stated: int,
    count: int,
    length: Callable[[int], int],
    offset: Callable[[int], int],
    data_size: int,
    refuse: Callable[[str], CorpusError],
) -> int:
    if not stated and count and length(0) > 0:
        stated = (offset(1) if count > 1 else data_size) // length(0)
    if stated not in (4, 8):
        raise refuse("holds floating-point items whose width cannot be told")
    return stated
