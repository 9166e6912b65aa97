"""`GPTDataset`: a corpus cut into samples of one length, in a new order each epoch."""

from collections.abc import Iterator
from dataclasses import asdict
from functools import cached_property
from typing import Any, get_args

import numpy as np

from megatron_ext.corpus.pair import Ints
from megatron_ext.corpus.reader import Corpus
from megatron_ext.data.description import CorpusDescription, GPTDescription, Shuffle
from megatron_ext.data.masks import Masks
from megatron_ext.data.permutation import ORDER_VERSION, derive, permute
from megatron_ext.data.source import Source, TokenRanges, groups, ranges
from megatron_ext.data.stream import DocumentStream
from megatron_ext.errors import ConfigError, CorpusError, one_of, whole

SHUFFLES: tuple[Shuffle, ...] = get_args(Shuffle)
_WINDOWS = 128  # samples laid out at once: their blocks stay within the processor's cache


class GPTDataset(Source):
    """Samples of `seq_length` + 1 tokens that overlap by one. An epoch leaves out less than one sample.

    `shuffle` is "documents" (shuffle documents, cut, shuffle samples), "samples" (cut, shuffle samples) or "none".
    The other options are Megatron's; `eod_token` defaults to the one in the corpus's sidecar. A corpus
    shorter than one sample is refused, or with `pad_if_short` becomes one sample whose padding is masked.
    """

    def __init__(
        self,
        corpus: Corpus,
        seq_length: int,
        *,
        seed: int = 1234,
        shuffle: Shuffle = "documents",
        reset_position_ids: bool = False,
        reset_attention_mask: bool = False,
        eod_mask_loss: bool = False,
        create_attention_mask: bool = False,
        eod_token: int | None = None,
        pad_if_short: bool = False,
    ) -> None:
        if not isinstance(corpus, Corpus):
            raise ConfigError(f"GPTDataset needs a Corpus, not {corpus!r}. (split() gives None for a share of zero.)")
        if corpus.dtype.kind == "f":
            raise CorpusError(f"{corpus.prefix} stores {corpus.dtype} items. Convert it with `megatron-ext merge`.")
        self.corpus, self.seq_length = corpus, whole("seq_length", seq_length)
        self.seed = whole("seed", seed, 0)
        one_of("shuffle", shuffle, SHUFFLES)
        self.shuffle = shuffle
        self.masks = Masks.checked(
            corpus,
            eod_token,
            reset_position_ids=reset_position_ids,
            reset_attention_mask=reset_attention_mask,
            eod_mask_loss=eod_mask_loss,
            create_attention_mask=create_attention_mask,
        )
        self._streams: dict[int, DocumentStream] = {}
        if pad_if_short and 1 < corpus.num_tokens <= seq_length:
            self.shuffle = "none"
        elif corpus.num_tokens <= seq_length:
            raise ConfigError(
                f"{corpus} has {corpus.num_tokens} tokens, too few for one sample of seq_length {seq_length} + 1. "
                "Use more data, a larger share of the split, or a shorter sequence."
            )

    def __len__(self) -> int:
        return max(1, (self.corpus.num_tokens - 1) // self.seq_length)

    @cached_property
    def name(self) -> str:
        return self.corpus.prefix.rpartition("/")[2]

    @cached_property
    def _key(self) -> int:
        """Sources that share a seed get unrelated orders: the key takes in content, and never a path or a dtype."""
        tokens = self.corpus.token_range
        count = min(16, len(tokens))
        ends = [self.corpus.pair.read(start, count).tolist() for start in (tokens.start, tokens.stop - count)]
        return derive(self.seed, len(self.corpus), len(tokens), *ends[0], *ends[1])

    def _stream(self, epoch: int) -> DocumentStream:
        if (stream := self._streams.get(epoch)) is None:
            stream = DocumentStream(self.corpus, derive(self._key, epoch, 1))
            self._streams = {**dict(list(self._streams.items())[-1:]), epoch: stream}
        return stream

    def _permute(self, samples: Ints, epoch: int, inverse: bool = False) -> Ints:
        if self.shuffle == "none":
            return samples
        return permute(samples, len(self), derive(self._key, epoch, 0), inverse=inverse)

    def runs(self, positions: Ints, by_document: bool) -> Iterator[TokenRanges]:
        epochs, samples = np.divmod(positions, len(self))
        for epoch, places in groups(epochs):
            begins = self._permute(samples[places], epoch) * self.seq_length
            if self.shuffle != "documents":
                yield self.stored_runs(places, begins, by_document)
                continue
            for first in range(0, len(places), _WINDOWS):
                windows, *rest = self._stream(epoch).cut(begins[first : first + _WINDOWS], self.seq_length + 1)
                yield TokenRanges(self.name, self.corpus.pair, places[first + windows], *rest)

    def stored_runs(self, rows: Ints, begins: Ints, by_document: bool) -> TokenRanges:
        """The samples that begin at tokens `begins` of the corpus in its stored order, cut off at its end."""
        pair, tokens = self.corpus.pair, self.corpus.token_range
        low = begins + tokens.start
        high = np.minimum(low + self.seq_length + 1, tokens.stop)
        if not by_document:
            return TokenRanges(self.name, pair, rows, np.zeros_like(rows), low, high - low, None)
        windows, documents = ranges(*pair.document_at(np.stack([low, high - 1])))
        starts, lengths = pair.spans(documents)
        windows, documents, starts, lengths = (array[lengths > 0] for array in (windows, documents, starts, lengths))
        offsets = np.maximum(starts, low[windows])
        counts = np.minimum(starts + lengths, high[windows]) - offsets
        return TokenRanges(self.name, pair, rows[windows], offsets - low[windows], offsets, counts, documents)

    def corpora(self) -> dict[str, Corpus]:
        return {self.name: self.corpus}

    def counts(self, consumed: int) -> dict[str, int]:
        return {self.name: consumed}

    def positions_of(self, source: str, document: int, consumed: int) -> list[int]:
        if document not in self.corpus.documents:
            return []
        (offset,), (length,) = self.corpus.pair.spans(np.array([document]))
        positions: list[int] = []
        for epoch in range(-(-consumed // len(self)) if length else 0):
            shuffled = self.shuffle == "documents"
            start = self._stream(epoch).start_of(document) if shuffled else offset - self.corpus.token_range.start
            last = min((start + length - 1) // self.seq_length, len(self) - 1)
            samples = np.arange(max(start - 1, 0) // self.seq_length, last + 1)
            positions += (self._permute(samples, epoch, inverse=True) + epoch * len(self)).tolist()
        return sorted(position for position in positions if position < consumed)

    @property
    def description(self) -> GPTDescription:
        return GPTDescription(
            ORDER_VERSION,
            CorpusDescription.of(self.corpus),
            self.seq_length,
            self.seed,
            self.shuffle,
            **asdict(self.masks),
        )

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_streams": {}}
