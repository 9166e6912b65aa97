"""One epoch's stream of shuffled documents, without a table of the documents.

The documents fill a grid row by row. Each row is rotated by a keyed amount, and a column is a block. The stream is
the blocks in turn, each in a keyed order. Only the blocks' token counts are kept: 8 bytes for 256 documents.
"""

import numpy as np

from megatron_ext.corpus.pair import Ints
from megatron_ext.corpus.reader import Corpus
from megatron_ext.data.permutation import derive, hashes
from megatron_ext.data.source import ranges

_ROWS = 256
_ONE_BLOCK = 4096  # up to here all documents form one block, which is a true shuffle
_ROW_BITS = np.uint64(_ONE_BLOCK - 1)


class DocumentStream:
    def __init__(self, corpus: Corpus, key: int) -> None:
        self.corpus, self.order_key, count = corpus, derive(key, 0), len(corpus)
        self.width = width = 1 if count <= _ONE_BLOCK else -(-count // _ROWS)
        self.row_starts = np.arange(0, count, width)
        self.rotations = (hashes(derive(key, 1), self.row_starts) % np.uint64(width)).astype(np.int64)
        self.block_starts = np.zeros(width + 1, np.int64)
        self._only_block: tuple[Ints, Ints] | None = None
        if width == 1:
            self._only_block = self._lay_out(np.zeros(1, np.int64))
            self.block_starts[1] = self._only_block[1][-1]
        else:
            self._sum_blocks()
        if self.block_starts[-1] != corpus.num_tokens:
            raise corpus.pair.damaged("its lengths do not add up to its tokens")

    def _sum_blocks(self) -> None:
        documents, width = self.corpus.documents, self.width
        sums = np.zeros(2 * width, np.int64)  # the two halves are folded together, which completes each rotation
        for start, rotation in zip(documents[::width], self.rotations.tolist(), strict=True):
            lengths = self.corpus.pair.document_lengths(slice(start, min(start + width, documents.stop)))
            sums[width - rotation : width - rotation + len(lengths)] += lengths
        np.cumsum(sums[:width] + sums[width:], out=self.block_starts[1:])

    def _lay_out(self, blocks: Ints) -> tuple[Ints, Ints]:
        """The documents of ascending `blocks` in stream order, and where each ends. Empty cells have no length."""
        if self._only_block:
            return self._only_block
        count = len(self.corpus)
        cells = blocks[:, None] + self.rotations
        cells -= (cells >= self.width) * self.width
        cells += self.row_starts
        keys = hashes(self.order_key, cells) & ~_ROW_BITS | np.arange(cells.shape[1], dtype=np.uint64)
        keys.sort(axis=1)  # with the row in the low bits this is an argsort, several times quicker
        order = (keys & _ROW_BITS).view(np.int64) + np.arange(0, cells.size, cells.shape[1])[:, None]
        cells = cells.reshape(-1)[order]
        documents = np.minimum(cells, count - 1) + self.corpus.documents.start
        lengths = self.corpus.pair.document_lengths(documents) * (cells < count)
        ends = np.cumsum(lengths, axis=1, dtype=np.int64) + self.block_starts[blocks, None]
        return documents.reshape(-1), ends.reshape(-1)

    def cut(self, begins: Ints, width: int) -> tuple[Ints, Ints, Ints, Ints, Ints]:
        """The runs of the windows of `width` tokens at `begins`: window, column, offset, count and document."""
        edges = np.stack([begins, begins + width - 1])
        blocks = np.sort(ranges(*(np.searchsorted(self.block_starts, edges, "right") - 1))[1])
        blocks = blocks[np.diff(blocks, prepend=-1) > 0]
        documents, ends = self._lay_out(blocks)
        windows, cells = ranges(*np.searchsorted(ends, edges, "right"))
        heights = len(self.row_starts)
        starts = np.where(cells % heights, ends[cells - 1], self.block_starts[blocks[cells // heights]])
        filled = ends[cells] != starts
        windows, cells, starts = windows[filled], cells[filled], starts[filled]
        offsets, lengths = self.corpus.pair.spans(documents[cells])
        if (lengths != ends[cells] - starts).any():
            raise self.corpus.pair.damaged("its lengths and offsets disagree")
        low = np.maximum(starts, begins[windows])
        high = np.minimum(ends[cells], begins[windows] + width)
        return windows, low - begins[windows], offsets + low - starts, high - low, documents[cells]

    def start_of(self, document: int) -> int:
        """Where in the stream a document, by its number in the files, begins."""
        row, column = divmod(document - self.corpus.documents.start, self.width)
        block = (column - int(self.rotations[row])) % self.width
        documents, ends = self._lay_out(np.array([block]))
        starts = np.concatenate([self.block_starts[block : block + 1], ends[:-1]])
        return int(starts[np.argmax((documents == document) & (ends > starts))])
