"""Full passes over a corpus: its structure in flat memory, and the check of every byte."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from megatron_ext.corpus.pair import CHUNK, Ints, Pair
from megatron_ext.errors import CorpusError
from megatron_ext.files import checksum

_TOKENS = 1 << 22


def sequence_lengths(pair: Pair) -> Iterator[Ints]:
    count = pair.header.sequences
    for start in range(0, count, CHUNK):
        lengths = np.diff(pair.sequence_starts(np.arange(start, min(start + CHUNK, count) + 1)))
        if lengths.min() < 0:
            raise pair.damaged(f"sequence {start + lengths.argmin()} has a negative length")
        yield lengths


def sequence_counts(pair: Pair) -> Iterator[Ints]:
    count = pair.header.documents
    for start in range(0, count, CHUNK):
        counts = np.diff(pair.boundaries(np.arange(start, min(start + CHUNK, count) + 1)))
        if counts.min() < 0:
            raise pair.damaged(f"document {start + counts.argmin()} ends before it starts")
        yield counts


def token_blocks(pair: Pair, vocab_size: int | None = None) -> Iterator[NDArray[Any]]:
    """All tokens as integers. Positioned reads keep the process small."""
    if pair.header.tokens == 0:
        return
    reader = Pair(pair.prefix, "pread")
    for start in range(0, pair.header.tokens, _TOKENS):
        tokens = reader.read(start, min(_TOKENS, pair.header.tokens - start))
        whole = tokens.dtype.kind != "f" or (np.floor(tokens) == tokens).all()
        limit = min(vocab_size or 2**63, 2**63)
        if not whole or tokens.min() < 0 or tokens.max().item() >= limit:
            place = int(
                np.argmax(~((tokens >= 0) & (tokens.astype(np.float64) < limit) & (np.floor(tokens) == tokens)))
            )
            document = pair.document_at(np.array([start + place]))[0]
            rule = f"outside a vocabulary of {vocab_size}" if vocab_size else "which is no token id"
            raise CorpusError(f"{pair.prefix}.bin: document {document} holds {tokens[place]}, {rule}.")
        yield tokens.astype(np.int64) if tokens.dtype.kind == "f" else tokens


def check_checksums(pair: Pair) -> None:
    if about := pair.sidecar:
        for file, expected in ((pair.index, about.idx_checksum), (pair.data, about.bin_checksum)):
            if checksum(file.path) != expected:
                raise CorpusError(
                    f"{file.path} does not match the checksum in its sidecar: it was damaged or rewritten."
                )


def verify(pair: Pair, vocab_size: int | None = None) -> None:
    check_checksums(pair)
    tokenizer = pair.sidecar and pair.sidecar.tokenizer
    tokens = token_blocks(pair, vocab_size or (tokenizer["vocab_size"] if tokenizer else None))
    for blocks in (sequence_lengths(pair), sequence_counts(pair), tokens):
        for _ in blocks:
            pass
