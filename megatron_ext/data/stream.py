"""One epoch's stream of shuffled documents, without a table of the documents. This arithmetic is a stored format.

The documents fill a grid row by row. Each row is rotated by a keyed amount, and a column is then a *block*. The stream
is the blocks in turn, each in a keyed order. With ten documents in three rows:

    stored        rotated       stream
    0 1 2 3       2 3 0 1       (5 2 8) (9 3 6) (0 7) (4 1)
    4 5 6 7       5 6 7 4
    8 9 . .       8 9 . .

Only the token at which each block begins is kept: 8 bytes for 256 documents. To find a token of the stream, we look
up its block, and put that one block in order.
"""

from typing import NamedTuple

import numpy as np

from megatron_ext.corpus.pair import Ints
from megatron_ext.corpus.reader import Corpus
from megatron_ext.data.arrays import expand_ranges
from megatron_ext.data.permutation import derive, hashes, permute
from megatron_ext.units import divide_up

_ROWS = 256
_ONE_BLOCK = 4096  # up to here all documents form one block, which is a true shuffle
_ROW_BITS = np.uint64(_ONE_BLOCK - 1)  # enough for the number of any row


class Pieces(NamedTuple):
    """The parts of documents that make up some samples. Each array has an entry a piece."""

    samples: Ints  # which of the samples the piece belongs to
    columns: Ints  # where in that sample it begins
    offsets: Ints  # where in the corpus's files it begins, in tokens
    counts: Ints  # its length
    documents: Ints


class _OrderedBlocks(NamedTuple):
    """Some blocks in stream order, end to end. Each has an entry for every row of the grid, even an empty cell."""

    documents: Ints
    ends: Ints  # the token of the stream at which each document ends; an empty cell has no length


class DocumentStream:
    """The documents of `corpus` in the order that `key` selects.

    Neighbouring columns hold neighbouring documents. A stream that is read in sequence needs `shuffle_blocks`, which
    takes the columns in a keyed order.
    """

    def __init__(self, corpus: Corpus, key: int, shuffle_blocks: bool = False) -> None:
        self._corpus = corpus
        self._order_key = derive(key, 0)
        self._column_key = derive(key, 2) if shuffle_blocks else None
        self._block_count = 1
        if len(corpus) > _ONE_BLOCK:
            self._block_count = divide_up(len(corpus), _ROWS)
        self._row_starts = np.arange(0, len(corpus), self._block_count)
        self._rotations = (hashes(derive(key, 1), self._row_starts) % np.uint64(self._block_count)).astype(np.int64)
        self._block_starts = np.zeros(self._block_count + 1, np.int64)  # in tokens; the last is the stream's length
        self._only_block: _OrderedBlocks | None = None
        if self._block_count == 1:
            self._only_block = self._order_blocks(np.zeros(1, np.int64))
            self._block_starts[1] = self._only_block.ends[-1]
        else:
            lengths = self._column_lengths()
            if shuffle_blocks:
                lengths = lengths[self._columns_of(np.arange(self._block_count))]
            np.cumsum(lengths, out=self._block_starts[1:])
        if self._block_starts[-1] != corpus.num_tokens:
            raise corpus.pair.damaged("its lengths do not add up to its tokens")

    def cut(self, first_tokens: Ints, length: int) -> Pieces:
        """The pieces of the samples of `length` tokens that begin at `first_tokens` of the stream."""
        edges = np.stack([first_tokens, first_tokens + length - 1])
        blocks = self._blocks_between(edges)
        documents, ends = self._order_blocks(blocks)
        first_cells, last_cells = np.searchsorted(ends, edges, "right")
        samples, cells = expand_ranges(first_cells, last_cells)

        # A document begins where the one before it ends, unless it is the first of its block.
        block_indices, places_in_block = np.divmod(cells, len(self._row_starts))
        starts = np.where(places_in_block > 0, ends[cells - 1], self._block_starts[blocks[block_indices]])
        not_empty = ends[cells] != starts
        samples = samples[not_empty]
        starts = starts[not_empty]
        stops = ends[cells[not_empty]]
        documents = documents[cells[not_empty]]

        offsets, lengths = self._corpus.pair.spans(documents)
        if (lengths != stops - starts).any():
            raise self._corpus.pair.damaged("its lengths and offsets disagree")
        sample_starts = first_tokens[samples]
        piece_starts = np.maximum(starts, sample_starts)
        piece_stops = np.minimum(stops, sample_starts + length)
        return Pieces(
            samples=samples,
            columns=piece_starts - sample_starts,
            offsets=offsets + piece_starts - starts,
            counts=piece_stops - piece_starts,
            documents=documents,
        )

    def start_of(self, document: int) -> int:
        """The token of the stream at which a document begins, given its number in the files."""
        row, column = divmod(document - self._corpus.documents.start, self._block_count)
        (block,) = self._columns_of(np.array([column - self._rotations[row]]) % self._block_count, inverse=True)
        documents, ends = self._order_blocks(np.array([block]))
        starts = np.concatenate([self._block_starts[block : block + 1], ends[:-1]])
        return int(starts[np.argmax((documents == document) & (ends > starts))])

    def _columns_of(self, blocks: Ints, inverse: bool = False) -> Ints:
        if self._column_key is None:
            return blocks
        return permute(blocks, self._block_count, self._column_key, inverse=inverse)

    def _column_lengths(self) -> Ints:
        """The tokens in each column, from one sequential pass over the documents' lengths."""
        documents = self._corpus.documents
        width = self._block_count
        sums = np.zeros(2 * width, np.int64)  # each row is added at a shift, and folding the halves makes it a rotation
        for start, rotation in zip(documents[::width], self._rotations.tolist(), strict=True):
            lengths = self._corpus.pair.document_lengths(slice(start, min(start + width, documents.stop)))
            shift = width - rotation
            sums[shift : shift + len(lengths)] += lengths
        return sums[:width] + sums[width:]

    def _blocks_between(self, edges: Ints) -> Ints:
        """The blocks that hold any token from `edges[0]` to `edges[1]`, each once, in ascending order."""
        first_blocks, last_blocks = np.searchsorted(self._block_starts, edges, "right") - 1
        _, blocks = expand_ranges(first_blocks, last_blocks)
        blocks.sort()
        distinct: Ints = blocks[np.diff(blocks, prepend=-1) > 0]
        return distinct

    def _order_blocks(self, blocks: Ints) -> _OrderedBlocks:
        """Put the documents of ascending `blocks` in stream order."""
        if self._only_block is not None:
            return self._only_block
        cells = self._shuffle_cells(self._cells_of(blocks))
        count = len(self._corpus)
        documents = np.minimum(cells, count - 1) + self._corpus.documents.start  # an empty cell names the last one
        lengths = self._corpus.pair.document_lengths(documents) * (cells < count)
        ends = np.cumsum(lengths, axis=1, dtype=np.int64) + self._block_starts[blocks, None]
        return _OrderedBlocks(documents.reshape(-1), ends.reshape(-1))

    def _cells_of(self, blocks: Ints) -> Ints:
        """[blocks, rows]: the cells of the stored grid that the rotations bring into each block."""
        cells = self._columns_of(blocks)[:, None] + self._rotations
        cells -= (cells >= self._block_count) * self._block_count  # a remainder, without the slow division
        cells += self._row_starts
        return cells

    def _shuffle_cells(self, cells: Ints) -> Ints:
        """Sort the cells of each block by their hashes."""
        height = cells.shape[1]
        keys = (hashes(self._order_key, cells) & ~_ROW_BITS) | np.arange(height, dtype=np.uint64)
        keys.sort(axis=1)  # with the row in the low bits this is an argsort, several times quicker
        rows = (keys & _ROW_BITS).view(np.int64)
        shuffled: Ints = cells.reshape(-1)[rows + np.arange(0, cells.size, height)[:, None]]
        return shuffled
