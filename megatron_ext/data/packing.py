"""Best-fit packing of whole documents, without a table of them. This arithmetic is a stored format.

A sample has room for `seq_length` + 1 tokens. A longer document is cut into *full* pieces, which overlap by one token
and are a sample each, and a *rest*. A document that fits is its own rest. With `truncate`, a longer one keeps only its
first full piece. The rests are packed longest first, each into the fullest sample that has room
(Ding et al., arXiv 2404.10830).

That depends only on how many rests there are of each size, so it is solved on their histogram. The result is a list
of patterns, each with the number of samples that have it, and so a row of *slots* for each size. An epoch deals the
rests of a size to those slots by a keyed permutation. To find the n-th rest of a size, we keep how many each block of
documents has, and scan one block. That is about a quarter of a byte for each document.
"""

from bisect import bisect_left, insort
from collections.abc import Iterator
from typing import NamedTuple, TypeAlias

import numpy as np

from megatron_ext.corpus.pair import Ints
from megatron_ext.corpus.reader import Corpus
from megatron_ext.data.arrays import expand_ranges, group_by
from megatron_ext.data.permutation import derive, permute
from megatron_ext.data.stream import Pieces
from megatron_ext.units import divide_up

Pattern: TypeAlias = tuple[tuple[int, int], ...]
"""What one sample holds: sizes, each with a number of rests."""

_BLOCK_PER_TOKEN = 16  # documents in a block, for each token of a sample
_SMALLEST_BLOCK = 1 << 12
_LARGEST_BLOCK = 1 << 18


class _Group(NamedTuple):
    pattern: Pattern
    samples: int


class _Block(NamedTuple):
    """For each of some consecutive documents, its full pieces and the size of its rest, which is 0 if it has none."""

    full: Ints
    rest: Ints
    cut_off: Ints  # the tokens that truncation drops


class Packs:
    """The samples of one epoch of `corpus`. The full pieces come first.

    Attributes:
        samples: How many there are.
        padding: The share of their room that holds no token.
        long_documents: The documents that are cut, as they do not fit a sample.
    """

    def __init__(self, corpus: Corpus, seq_length: int, truncate: bool = False) -> None:
        self._corpus = corpus
        self._truncate = truncate
        self._seq_length = seq_length
        self._block_size = min(max(_BLOCK_PER_TOKEN * seq_length, _SMALLEST_BLOCK), _LARGEST_BLOCK)
        self._count_pieces()
        self._full_samples = int(self._full_before[-1])
        histogram = self._rests_before[:, -1].astype(np.int64)
        self._lay_out(best_fit(histogram, seq_length + 1))
        self.samples = self._full_samples + int(self._samples_before[-1])
        rest_tokens = int(histogram @ np.arange(seq_length + 1))
        if self._full_samples * seq_length + rest_tokens + self._other_tokens != corpus.num_tokens:
            raise corpus.pair.damaged("its lengths do not add up to its tokens")
        self.padding = (int(self._samples_before[-1]) - rest_tokens / (seq_length + 1)) / self.samples

    def cut(self, samples: Ints, key: int | None) -> Iterator[Pieces]:
        """The pieces of some samples. `key` deals the rests to their slots; with None, they go in stored order."""
        is_full = samples < self._full_samples
        if is_full.any():
            yield self._full_pieces(np.flatnonzero(is_full), samples[is_full])
        if not is_full.all():
            yield self._rests(np.flatnonzero(~is_full), samples[~is_full] - self._full_samples, key)

    def samples_of(self, document: int, key: int | None) -> list[int]:
        """The reverse of `cut`: the samples that hold a document, given its number in the files."""
        number, place = divmod(document - self._corpus.documents.start, self._block_size)
        block = self._block(number)
        first = int(self._full_before[number] + block.full[:place].sum())
        samples = list(range(first, first + block.full[place]))
        if size := int(block.rest[place]):
            rank = int(self._rests_before[size, number]) + np.count_nonzero(block.rest[:place] == size)
            (slot,) = self._deal(np.array([rank]), size, key, inverse=True)
            entry = np.flatnonzero((self._sizes == size) & (self._first_slots <= slot))[-1]
            group = np.searchsorted(self._entries_before, entry, "right") - 1
            within_group = (slot - self._first_slots[entry]) // self._copies[entry]
            samples.append(int(self._full_samples + self._samples_before[group] + within_group))
        return samples

    def _block(self, number: int) -> _Block:
        documents = self._corpus.documents[number * self._block_size :][: self._block_size]
        lengths = self._corpus.pair.document_lengths(slice(documents.start, documents.stop))
        cut_off = np.maximum(lengths - self._seq_length - 1, 0) if self._truncate else lengths[:0]
        if self._truncate:
            lengths = lengths - cut_off
        full = np.maximum(lengths - 1, 0) // self._seq_length
        rest = lengths - full * self._seq_length
        rest[(rest == 1) & (full > 0)] = 0  # that token is the last label of the last full piece
        return _Block(full.astype(np.int64, copy=False), rest.astype(np.int64, copy=False), cut_off)

    def _count_pieces(self) -> None:
        """One sequential pass over the documents' lengths."""
        blocks = divide_up(len(self._corpus), self._block_size)
        self._full_before = np.zeros(blocks + 1, np.int64)
        self._rests_before = np.zeros((self._seq_length + 1, blocks + 1), np.min_scalar_type(len(self._corpus)))
        self._other_tokens = 0  # those cut off, and the last of each document that has no rest
        self.long_documents = 0
        rests = np.zeros(self._seq_length + 1, np.int64)
        for number in range(blocks):
            block = self._block(number)
            if block.rest.min() < 0:
                raise self._corpus.pair.damaged("a sequence has a negative length")
            rests += np.bincount(block.rest, minlength=len(rests))
            self._rests_before[1:, number + 1] = rests[1:]
            self._full_before[number + 1] = self._full_before[number] + block.full.sum()
            self._other_tokens += int(np.count_nonzero((block.full > 0) & (block.rest == 0)) + block.cut_off.sum())
            self.long_documents += int(
                np.count_nonzero(block.full + (block.rest > 0) > 1) + np.count_nonzero(block.cut_off)
            )

    def _lay_out(self, groups: list[_Group]) -> None:
        """As arrays. An *entry* is one size in one group's pattern."""
        self._samples_before = np.cumsum([0, *(group.samples for group in groups)])
        self._entries_before = np.cumsum([0, *(len(group.pattern) for group in groups)])
        slots_taken: dict[int, int] = {}
        entries = []
        for pattern, samples in groups:
            for size, copies in pattern:
                entries.append((size, copies, slots_taken.get(size, 0)))
                slots_taken[size] = slots_taken.get(size, 0) + copies * samples
        self._sizes, self._copies, self._first_slots = np.array(entries, np.int64).reshape(-1, 3).T

    def _full_pieces(self, rows: Ints, numbers: Ints) -> Pieces:
        documents = np.empty_like(numbers)
        pieces_before = np.empty_like(numbers)  # in the same document
        for block, indices in group_by(np.searchsorted(self._full_before, numbers, "right") - 1):
            full = self._block(block).full
            ends = self._full_before[block] + np.cumsum(full)
            places = np.searchsorted(ends, numbers[indices], "right")
            documents[indices] = self._corpus.documents.start + block * self._block_size + places
            pieces_before[indices] = numbers[indices] - (ends - full)[places]
        offsets, _ = self._corpus.pair.spans(documents)
        counts = np.full_like(rows, self._seq_length + 1)
        return Pieces(rows, np.zeros_like(rows), offsets + pieces_before * self._seq_length, counts, documents)

    def _rests(self, rows: Ints, samples: Ints, key: int | None) -> Pieces:
        groups = np.searchsorted(self._samples_before, samples, "right") - 1
        owners, entries = expand_ranges(self._entries_before[groups], self._entries_before[groups + 1] - 1)
        first_slots = (
            self._first_slots[entries] + (samples - self._samples_before[groups])[owners] * self._copies[entries]
        )
        pieces, slots = expand_ranges(first_slots, first_slots + self._copies[entries] - 1)
        owners = owners[pieces]
        sizes = self._sizes[entries[pieces]]
        documents = self._documents_in(slots, sizes, key)
        offsets, lengths = self._corpus.pair.spans(documents)
        if ((lengths - sizes) % self._seq_length).any():
            raise self._corpus.pair.damaged("its lengths and offsets disagree")
        starts = np.cumsum(sizes) - sizes
        columns = starts - starts[np.searchsorted(owners, owners)]
        return Pieces(rows[owners], columns, offsets + lengths - sizes, sizes, documents)

    def _documents_in(self, slots: Ints, sizes: Ints, key: int | None) -> Ints:
        ranks = np.empty_like(slots)  # among the rests of the same size
        blocks = np.empty_like(slots)
        for size, indices in group_by(sizes):
            ranks[indices] = self._deal(slots[indices], size, key)
            blocks[indices] = np.searchsorted(self._rests_before[size], ranks[indices], "right") - 1
        ranks -= self._rests_before[sizes, blocks].astype(np.int64)
        documents: Ints = self._corpus.documents.start + blocks * self._block_size
        for block, indices in group_by(blocks):
            rests = self._block(block).rest
            for size, among in group_by(sizes[indices]):
                documents[indices[among]] += np.flatnonzero(rests == size)[ranks[indices[among]]]
        return documents

    def _deal(self, slots: Ints, size: int, key: int | None, inverse: bool = False) -> Ints:
        if key is None:
            return slots
        return permute(slots, int(self._rests_before[size, -1]), derive(key, size), inverse=inverse)


def best_fit(histogram: Ints, capacity: int) -> list[_Group]:
    """Pack `histogram[size]` items of each size. Samples that are alike are treated together."""
    samples = _OpenSamples()
    for size in np.flatnonzero(histogram)[::-1].tolist():
        left = int(histogram[size])
        while left:
            room, group = samples.take_fullest(size) or (capacity, _Group((), left))
            copies = min(room // size, left)  # a sample that has taken one is the fullest again, while it has room
            filled = min(group.samples, left // copies)
            left -= filled * copies
            samples.add(room - copies * size, _Group((*group.pattern, (size, copies)), filled))
            if group.pattern and filled < group.samples:
                samples.add(room, group._replace(samples=group.samples - filled))
    return samples.groups()


class _OpenSamples:
    """Groups of samples, by the room that each of them has left."""

    def __init__(self) -> None:
        self._rooms: list[int] = []  # ascending
        self._by_room: dict[int, list[_Group]] = {}

    def add(self, room: int, group: _Group) -> None:
        if room not in self._by_room:
            insort(self._rooms, room)
        self._by_room.setdefault(room, []).append(group)

    def take_fullest(self, size: int) -> tuple[int, _Group] | None:
        """Of those that have room for `size`."""
        index = bisect_left(self._rooms, size)
        if index == len(self._rooms):
            return None
        room = self._rooms[index]
        group = self._by_room[room].pop()
        if not self._by_room[room]:
            del self._by_room[room], self._rooms[index]
        return room, group

    def groups(self) -> list[_Group]:
        return [group for room in self._rooms for group in self._by_room[room]]
