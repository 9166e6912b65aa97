"""One .bin and .idx: where each document lies. Every read checks the index entries that it relies on."""

import os
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from megatron_ext.corpus import sidecar
from megatron_ext.corpus.format import read_header
from megatron_ext.corpus.storage import File
from megatron_ext.errors import CorpusError
from megatron_ext.files import checksum

Ints = NDArray[np.int64]
CHUNK = 1 << 16  # entries of the index in one step of a sequential pass


class Pair:
    """The index arrays are unaligned: `np.take` and `np.searchsorted` would copy them whole, so index them."""

    def __init__(self, prefix: str, mode: str) -> None:
        self.prefix, self.mode = prefix, mode
        try:
            descriptor = os.open(prefix + ".idx", os.O_RDONLY | os.O_NONBLOCK)
            try:
                self.index = File(prefix + ".idx", os.fstat(descriptor), "mmap" if mode == "mmap" else "cache")
                self.data = File(prefix + ".bin", os.stat(prefix + ".bin"), mode)
                self.header = header = read_header(prefix, descriptor, self.index.size, self.data.size)
            finally:
                os.close(descriptor)
        except OSError as error:
            hint = f" Did you mean {prefix}_text_document?" if os.path.exists(prefix + "_text_document.idx") else ""
            name = error.filename or prefix + ".idx"
            raise CorpusError(f"there is no corpus at {prefix}: {name}: {error.strerror}.{hint}") from None
        self.sidecar = about = sidecar.Sidecar.read(prefix)
        counts = (header.documents, header.sequences, header.tokens, header.dtype.name)
        if about and (about.documents, about.sequences, about.tokens, about.dtype) != counts:
            raise self._stale()

    def _stale(self) -> CorpusError:
        return CorpusError(
            f"{self.prefix} does not match its sidecar {self.prefix}{sidecar.SUFFIX}: the corpus is damaged, or "
            "another tool has rewritten it. In the second case delete the sidecar."
        )

    def damaged(self, where: str) -> CorpusError:
        return CorpusError(f"{self.prefix}.idx is damaged: {where}. Copy or preprocess the corpus again.")

    @cached_property
    def fingerprint(self) -> str:
        with self.index.open() as index, self.data.open() as data:
            value = sidecar.fingerprint(index, data)
        if self.sidecar and self.sidecar.fingerprint != value:
            raise self._stale()
        return value

    def _array(self, at: int, dtype: str, count: int) -> NDArray[Any]:
        return np.ndarray(count, dtype, self.index.whole(), at)

    @property
    def lengths(self) -> NDArray[Any]:
        """Tokens in each sequence."""
        return self._array(self.header.lengths_at, "<i8" if self.header.legacy else "<i4", self.header.sequences)

    @property
    def offsets(self) -> Ints:
        return self._array(self.header.offsets_at, "<i8", self.header.sequences)

    def boundaries(self, documents: Ints) -> Ints:
        """The first sequence of each document; one past the last document gives the number of sequences."""
        header = self.header
        if header.boundaries_at is None:
            return documents
        first: Ints = self._array(header.boundaries_at, "<i8", header.documents + 1)[documents]
        if (first != documents).any():
            if first.min() < 0 or first.max() > header.sequences:
                raise self.damaged("a document boundary lies outside its sequences")
            if header.documents == header.sequences and not self._index_is_intact:
                raise self.damaged("its document boundaries are not those that were written")
        return first

    @cached_property
    def _index_is_intact(self) -> bool:
        return self.sidecar is None or self.sidecar.idx_checksum == checksum(self.index.path)

    @cached_property
    def one_sequence_each(self) -> bool:
        """Equal counts could also mean that empty documents make up exactly for long ones, so look at the boundaries.

        Of a large index only 16 stretches are read. Should that mislead, `spans` disagrees with `document_lengths`,
        and the read is refused.
        """
        header = self.header
        if header.boundaries_at is None or header.documents != header.sequences:
            return header.boundaries_at is None
        boundaries = self._array(header.boundaries_at, "<i8", header.documents + 1)
        starts = range(0, header.documents, max(CHUNK, header.documents // 16))
        parts = ((start, boundaries[start : start + CHUNK]) for start in starts)
        return all(part[0] == start and (part[1:] > part[:-1]).all() for start, part in parts)

    def sequence_starts(self, sequences: Ints) -> Ints:
        """Token offsets, each checked against the offset and length of the sequence before it."""
        header, offsets = self.header, self.offsets
        if not header.sequences:
            return np.zeros_like(sequences)
        unit, before = header.offset_unit, np.maximum(sequences - 1, 0)
        stated = np.where(
            sequences < header.sequences, offsets[np.minimum(sequences, header.sequences - 1)], header.tokens * unit
        )
        starts = np.where(sequences > 0, offsets[before] // unit + self.lengths[before], 0)
        wrong = (starts * unit != stated) | (starts < 0) | (starts > header.tokens)
        if wrong.any():
            raise self.damaged(f"the offsets and lengths around sequence {sequences[wrong][0]} disagree")
        return starts

    def starts(self, documents: Ints) -> Ints:
        return self.sequence_starts(self.boundaries(documents))

    def spans(self, documents: Ints) -> tuple[Ints, Ints]:
        """The token offset and length of each document."""
        starts, stops = self.starts(np.stack([documents, documents + 1]))
        if (stops < starts).any():
            raise self.damaged(f"document {documents[stops < starts][0]} ends before it starts")
        return starts, stops - starts

    def document_lengths(self, documents: Ints | slice) -> NDArray[Any]:
        """Quicker than `spans`, and unchecked where it can be: the caller checks the documents that it reads."""
        if self.one_sequence_each:
            return self.lengths[documents]
        return self.spans(np.arange(documents.start, documents.stop) if isinstance(documents, slice) else documents)[1]

    def document_at(self, tokens: Ints) -> Ints:
        """The document that holds each token offset."""
        low, high = np.zeros_like(tokens), np.full_like(tokens, self.header.documents)
        for _ in range(self.header.documents.bit_length()):
            middle = (low + high) // 2
            below = self.starts(middle) <= tokens
            low, high = np.where(below, middle, low), np.where(below, high, middle)
        return low

    def read(self, start: int, count: int) -> NDArray[Any]:
        """`count` tokens from offset `start`; perhaps a read-only view."""
        width = self.header.dtype.itemsize
        tokens = self.data.view(start * width, (start + count) * width).view(self.header.dtype)
        return tokens - 1 if self.header.token_shift else tokens

    def copy(self, out: NDArray[Any], targets: Ints, starts: Ints, counts: Ints) -> None:
        """Copy runs of tokens to places in the flat array `out`."""
        runs = zip(targets.tolist(), starts.tolist(), counts.tolist(), strict=True)
        if self.mode == "pread" or self.header.token_shift:
            for target, start, count in runs:
                out[target : target + count] = self.read(start, count)
        else:
            tokens = self.read(0, self.header.tokens)
            for target, start, count in runs:
                out[target : target + count] = tokens[start : start + count]
