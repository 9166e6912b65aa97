"""One .bin and .idx: where each document lies. Every read checks the index entries that it relies on."""

import os
from functools import cached_property
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from megatron_ext.corpus.format import read_header
from megatron_ext.corpus.sidecar import SUFFIX, Sidecar, fingerprint
from megatron_ext.corpus.storage import File, ReadMode, open_without_waiting
from megatron_ext.errors import CorpusError
from megatron_ext.files import checksum

Ints: TypeAlias = NDArray[np.int64]
Tokens: TypeAlias = NDArray[np.number]
"""Token ids in the dtype of their corpus. Some old corpora store them as floats."""

CHUNK = 1 << 16
"""Entries of the index in one step of a sequential pass."""


class Pair:
    """The two files of a corpus.

    The .bin holds *sequences* of tokens, end to end. A *document* is zero or more consecutive sequences, and most often
    one. The index has each sequence's length and offset, and each document's *boundary*: its first sequence.

    The index arrays are unaligned: `np.take` and `np.searchsorted` would copy them whole, so index them.
    """

    def __init__(self, prefix: str, mode: ReadMode) -> None:
        self.prefix = prefix
        self.mode = mode
        index_mode: ReadMode = "mmap" if mode == "mmap" else "cache"
        try:
            descriptor = open_without_waiting(prefix + ".idx")
            try:
                index_status = os.fstat(descriptor)
                data_status = os.stat(prefix + ".bin")
                self.header = read_header(prefix, descriptor, index_status.st_size, data_status.st_size)
            finally:
                os.close(descriptor)
        except OSError as error:
            raise self._missing(error) from None
        self.identity = tuple((each.st_ino, each.st_size, each.st_ctime_ns) for each in (index_status, data_status))
        """The same on all nodes that share the files, and different for a copy."""
        self.sidecar = Sidecar.read(prefix)
        if self.sidecar and not self._counts_match(self.sidecar):
            raise self._stale_sidecar()
        self.index = File(
            prefix + ".idx", index_status, index_mode, self.sidecar.idx_checksum if self.sidecar else None
        )
        self.data = File(prefix + ".bin", data_status, mode, self.sidecar.bin_checksum if self.sidecar else None)

    @cached_property
    def fingerprint(self) -> str:
        """A checksum of samples of both files, which tells this corpus from another."""
        with self.index.open() as index, self.data.open() as data:
            value = fingerprint(index, data)
        if self.sidecar and self.sidecar.fingerprint != value:
            raise self._stale_sidecar()
        return value

    @property
    def lengths(self) -> NDArray[np.signedinteger]:
        """The tokens in each sequence, unchecked."""
        dtype = "<i8" if self.header.legacy else "<i4"
        return np.ndarray(self.header.sequences, dtype, self.index.whole(), self.header.lengths_at)

    @property
    def offsets(self) -> Ints:
        """Where each sequence starts in the .bin, in the header's `offset_unit`, unchecked."""
        return self._index_array(self.header.offsets_at, self.header.sequences)

    def boundaries(self, documents: Ints) -> Ints:
        """The first sequence of each document; one past the last document gives the number of sequences."""
        header = self.header
        if header.boundaries_at is None:
            return documents
        first: Ints = self._index_array(header.boundaries_at, header.documents + 1)[documents]
        if (first != documents).any():
            if first.min() < 0 or first.max() > header.sequences:
                raise self.damaged("a document boundary lies outside its sequences")
            # With as many documents as sequences, this is possible but more likely to be damage.
            if header.documents == header.sequences and not self._index_is_intact:
                raise self.damaged("its document boundaries are not those that were written")
        return first

    @cached_property
    def one_sequence_each(self) -> bool:
        """Whether every document is one sequence.

        Equal counts could also mean that empty documents make up exactly for long ones, so look at the boundaries. Of a
        large index only 16 windows are read. Should that mislead, `spans` disagrees with `document_lengths`, and the
        read is refused.
        """
        header = self.header
        if header.boundaries_at is None:
            return True
        if header.documents != header.sequences:
            return False
        boundaries = self._index_array(header.boundaries_at, header.documents + 1)
        for start in range(0, header.documents, max(CHUNK, header.documents // 16)):
            window = boundaries[start : start + CHUNK]
            if window[0] != start or not (window[1:] > window[:-1]).all():
                return False
        return True

    def sequence_starts(self, sequences: Ints) -> Ints:
        """The token offset of each sequence; one past the last sequence gives the number of tokens.

        Each is worked out from the sequence before it, and must equal the offset that the index states.
        """
        header = self.header
        if not header.sequences:
            return np.zeros_like(sequences)
        offsets = self.offsets
        unit = header.offset_unit
        previous = np.maximum(sequences - 1, 0)
        starts = np.where(sequences > 0, offsets[previous] // unit + self.lengths[previous], 0)
        existing = np.minimum(sequences, header.sequences - 1)
        stated = np.where(sequences < header.sequences, offsets[existing], header.tokens * unit)
        wrong = (starts * unit != stated) | (starts < 0) | (starts > header.tokens)
        if wrong.any():
            raise self.damaged(f"the offsets and lengths around sequence {sequences[wrong][0]} disagree")
        return starts

    def starts(self, documents: Ints) -> Ints:
        """The token offset of each document; one past the last document gives the number of tokens."""
        return self.sequence_starts(self.boundaries(documents))

    def spans(self, documents: Ints) -> tuple[Ints, Ints]:
        """The token offset and the length of each document."""
        starts, stops = self.starts(np.stack([documents, documents + 1]))
        if (stops < starts).any():
            raise self.damaged(f"document {documents[stops < starts][0]} ends before it starts")
        return starts, stops - starts

    def document_lengths(self, documents: Ints | slice) -> NDArray[np.signedinteger]:
        """Quicker than `spans`, and unchecked where it can be: the caller checks the documents that it reads."""
        if self.one_sequence_each:
            return self.lengths[documents]
        if isinstance(documents, slice):
            documents = np.arange(documents.start, documents.stop)
        _, lengths = self.spans(documents)
        return lengths

    def document_at(self, tokens: Ints) -> Ints:
        """The document that holds each token offset, by bisection."""
        low = np.zeros_like(tokens)
        high = np.full_like(tokens, self.header.documents)
        for _ in range(self.header.documents.bit_length()):
            middle = (low + high) // 2
            starts_before = self.starts(middle) <= tokens
            low = np.where(starts_before, middle, low)
            high = np.where(starts_before, high, middle)
        return low

    def read(self, start: int, count: int) -> Tokens:
        """`count` tokens from offset `start`; perhaps a read-only view."""
        dtype = self.header.dtype
        tokens = self.data.view(start * dtype.itemsize, (start + count) * dtype.itemsize).view(dtype)
        if self.header.token_shift:
            return tokens - self.header.token_shift
        return tokens

    def copy(self, out: Tokens, targets: Ints, starts: Ints, counts: Ints) -> None:
        """For each i, copy `counts[i]` tokens from offset `starts[i]` to place `targets[i]` of the flat array `out`."""
        ranges = zip(targets.tolist(), starts.tolist(), counts.tolist(), strict=True)
        if self.mode == "pread" or self.header.token_shift:
            for target, start, count in ranges:
                out[target : target + count] = self.read(start, count)
        else:
            tokens = self.read(0, self.header.tokens)  # only a view
            for target, start, count in ranges:
                out[target : target + count] = tokens[start : start + count]

    def damaged(self, where: str) -> CorpusError:
        """The error for an index that contradicts itself."""
        return CorpusError(f"{self.prefix}.idx is damaged: {where}. Copy or preprocess the corpus again.")

    def _index_array(self, at: int, count: int) -> Ints:
        return np.ndarray(count, "<i8", self.index.whole(), at)

    @cached_property
    def _index_is_intact(self) -> bool:
        """Without a sidecar, we must assume so."""
        return self.sidecar is None or self.sidecar.idx_checksum == checksum(self.index.path)

    def _counts_match(self, recorded: Sidecar) -> bool:
        return (
            recorded.documents == self.header.documents
            and recorded.sequences == self.header.sequences
            and recorded.tokens == self.header.tokens
            and recorded.dtype == self.header.dtype.name
        )

    def _missing(self, error: OSError) -> CorpusError:
        file = error.filename or self.prefix + ".idx"
        message = f"there is no corpus at {self.prefix}: {file}: {error.strerror}."
        if os.path.exists(self.prefix + "_text_document.idx"):
            message += f" Did you mean {self.prefix}_text_document?"
        return CorpusError(message)

    def _stale_sidecar(self) -> CorpusError:
        return CorpusError(
            f"{self.prefix} does not match its sidecar {self.prefix}{SUFFIX}: the corpus is damaged, or "
            "another tool has rewritten it. In the second case delete the sidecar."
        )
