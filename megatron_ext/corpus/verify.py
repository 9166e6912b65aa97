"""Full passes over a corpus, in bounded memory. Each checks all that it yields."""

import itertools
from collections.abc import Iterator

import numpy as np

from megatron_ext.corpus.pair import CHUNK, Ints, Pair, Tokens
from megatron_ext.corpus.storage import Bytes
from megatron_ext.errors import CorpusError

_BLOCK_TOKENS = 1 << 22
_INT64_LIMIT = 2**63


def verify(pair: Pair, vocab_size: int | None = None) -> None:
    """Check the checksums, the whole index and every token. `vocab_size` defaults to the sidecar's."""
    check_checksums(pair)
    if vocab_size is None and pair.sidecar and pair.sidecar.tokenizer:
        vocab_size = pair.sidecar.tokenizer["vocab_size"]
    for _ in itertools.chain(sequence_lengths(pair), sequence_counts(pair), token_blocks(pair, vocab_size)):
        pass
    counted_tokens(pair)


def check_checksums(pair: Pair) -> None:
    """Compare the files with the sidecar, if there is one."""
    if pair.sidecar is None:
        return
    recorded = (pair.sidecar.idx_checksum, pair.sidecar.bin_checksum, pair.sidecar.loss_mask_checksum)
    for file, expected in zip(pair.files, recorded, strict=False):
        if file.checksum() != expected:
            raise CorpusError(f"{file.path} does not match the checksum in its sidecar: it was damaged or rewritten.")


def sequence_lengths(pair: Pair) -> Iterator[Ints]:
    """The tokens in each sequence, a block at a time."""
    for start in range(0, pair.header.sequences, CHUNK):
        stop = min(start + CHUNK, pair.header.sequences)
        lengths = np.diff(pair.sequence_starts(np.arange(start, stop + 1)))
        if lengths.min() < 0:
            raise pair.damaged(f"sequence {start + lengths.argmin()} has a negative length")
        yield lengths


def sequence_counts(pair: Pair) -> Iterator[Ints]:
    """The sequences in each document, a block at a time."""
    for start in range(0, pair.header.documents, CHUNK):
        stop = min(start + CHUNK, pair.header.documents)
        counts = np.diff(pair.boundaries(np.arange(start, stop + 1)))
        if counts.min() < 0:
            raise pair.damaged(f"document {start + counts.argmin()} ends before it starts")
        yield counts


def token_blocks(pair: Pair, vocab_size: int | None = None) -> Iterator[Tokens]:
    """All tokens as integers, a block at a time."""
    if pair.header.tokens == 0:
        return
    limit = _INT64_LIMIT
    rule = "which is no token id"
    if vocab_size:
        limit = min(vocab_size, _INT64_LIMIT)
        rule = f"outside a vocabulary of {vocab_size}"
    reader = Pair(pair.prefix, "pread")  # positioned reads keep the process small
    for start in range(0, pair.header.tokens, _BLOCK_TOKENS):
        tokens = reader.read(start, min(_BLOCK_TOKENS, pair.header.tokens - start))
        place = _first_invalid(tokens, limit)
        if place is not None:
            (document,) = pair.document_at(np.array([start + place]))
            raise CorpusError(f"{pair.prefix}.bin: document {document} holds {tokens[place]}, {rule}.")
        if tokens.dtype.kind == "f":
            tokens = tokens.astype(np.int64)
        yield tokens


def loss_mask_blocks(pair: Pair) -> Iterator[Bytes]:
    """The mask of each of `token_blocks`. Without a stored one, every token counts."""
    file = Pair(pair.prefix, "pread").loss_mask
    for start in range(0, pair.header.tokens, _BLOCK_TOKENS):
        stop = min(start + _BLOCK_TOKENS, pair.header.tokens)
        mask = np.ones(stop - start, np.uint8) if file is None else file.view(start, stop)
        if file and mask.max() > 1:
            raise CorpusError(f"{file.path} is damaged: byte {start + mask.argmax()} is neither 0 nor 1.")
        yield mask


def counted_tokens(pair: Pair) -> int:
    """Those that the loss mask lets count."""
    if pair.loss_mask is None:
        return pair.header.tokens
    return sum(int(np.count_nonzero(mask)) for mask in loss_mask_blocks(pair))


def _first_invalid(tokens: Tokens, limit: int) -> int | None:
    """The place of the first token that is not a whole number from 0 to `limit` - 1."""
    all_whole = tokens.dtype.kind != "f" or (np.floor(tokens) == tokens).all()
    if all_whole and tokens.min() >= 0 and float(tokens.max()) < limit:
        return None
    valid = (tokens >= 0) & (tokens.astype(np.float64) < limit) & (np.floor(tokens) == tokens)
    return int(np.argmin(valid))
