"""Every token of a dataset's corpora once, for exact evaluation."""

from collections.abc import Iterator

import numpy as np

from megatron_ext.corpus.pair import Ints
from megatron_ext.corpus.reader import Corpus
from megatron_ext.data.gpt import GPTDataset
from megatron_ext.data.source import Readable, Source, TokenRanges, groups


class FullPass(Readable):
    """The corpora in turn, in stored order. The last sample of each is short, and padded on reading."""

    def __init__(self, data: Source) -> None:
        self.seq_length, self.masks, self._corpora = data.seq_length, data.masks, data.corpora()
        self._parts = [GPTDataset(each, self.seq_length, pad_if_short=True) for each in self._corpora.values()]
        sizes = [-(-(part.corpus.num_tokens - 1) // self.seq_length) for part in self._parts]
        self._starts = np.cumsum([0, *sizes])

    def __len__(self) -> int:
        return int(self._starts[-1])

    def corpora(self) -> dict[str, Corpus]:
        return self._corpora

    def runs(self, positions: Ints, by_document: bool) -> Iterator[TokenRanges]:
        for number, places in groups(np.searchsorted(self._starts, positions, "right") - 1):
            begins = (positions[places] - self._starts[number]) * self.seq_length
            yield self._parts[number].stored_runs(places, begins, by_document)
