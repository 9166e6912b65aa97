"""How long a corpus's documents are."""

import msgspec
import numpy as np

from megatron_ext.corpus.pair import CHUNK, Pair


class Bin(msgspec.Struct, frozen=True):
    """One row of a histogram: how many documents have from `shortest` to `longest` tokens."""

    shortest: int = msgspec.field(name="from")
    longest: int = msgspec.field(name="to")
    documents: int


class Lengths(msgspec.Struct, frozen=True):
    """Document lengths in tokens. The histogram has a bin for each power of two."""

    shortest: int
    longest: int
    mean: float
    histogram: list[Bin]


def document_lengths(pair: Pair) -> Lengths:
    """Read the whole index, in bounded memory."""
    header = pair.header
    counts = np.zeros(64, np.int64)  # by the bit length of a document's length
    shortest = header.tokens
    longest = 0
    for start in range(0, header.documents, CHUNK):
        _, lengths = pair.spans(np.arange(start, min(start + CHUNK, header.documents)))
        _, bit_lengths = np.frexp(lengths)
        counts += np.bincount(bit_lengths, minlength=len(counts))
        shortest = min(shortest, int(lengths.min()))
        longest = max(longest, int(lengths.max()))
    histogram = [
        Bin(shortest=2**bits // 2, longest=2**bits - 1, documents=int(counts[bits]))
        for bits in range(shortest.bit_length(), longest.bit_length() + 1)
    ]
    return Lengths(shortest, longest, header.tokens / max(1, header.documents), histogram)
