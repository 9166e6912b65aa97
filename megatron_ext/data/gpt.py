"""`GPTDataset`: a corpus cut into samples of one length, in a new order each epoch.

An epoch's documents, laid end to end, are its *stream*. Sample n of the stream begins at token n x seq_length, and a
permutation says which of these samples each position gets.
"""

from collections.abc import Iterator
from dataclasses import asdict
from functools import cached_property
from typing import get_args

import numpy as np

from megatron_ext.corpus.pair import Ints
from megatron_ext.corpus.reader import Corpus
from megatron_ext.data.arrays import expand_ranges, group_by
from megatron_ext.data.description import CorpusDescription, GPTDescription, Shuffle
from megatron_ext.data.masks import Masks
from megatron_ext.data.permutation import ORDER_VERSION, derive, permute
from megatron_ext.data.source import Source, TokenRanges
from megatron_ext.data.stream import DocumentStream
from megatron_ext.errors import ConfigError, CorpusError, one_of, whole
from megatron_ext.units import divide_up

SHUFFLES: tuple[Shuffle, ...] = get_args(Shuffle)
_SAMPLES_AT_ONCE = 128  # located together: their blocks of documents stay within the processor's cache
_STREAMS_KEPT = 2  # a batch may straddle two epochs

# These are part of the sample order.
_KEY_TOKENS = 16  # from each end of the corpus
_SAMPLE_SHUFFLE = 0
_DOCUMENT_SHUFFLE = 1


class GPTDataset(Source):
    """A corpus as samples of `seq_length` + 1 tokens that overlap by one.

    `len()` is the number of samples in an epoch. Within an epoch no token is a label twice, and less than one
    sample is left out. `dataset[i]` is Megatron's dict for a sample, as NumPy arrays.

    Args:
        corpus: The documents, or one part of their split.
        seq_length: Tokens in a sample.
        seed: Selects the order. Different corpora get unrelated orders from one seed.
        shuffle: "documents" shuffles documents, cuts them into samples and shuffles those, as Megatron does.
            "samples" cuts the documents in their stored order, and shuffles the samples. "none" shuffles nothing.
        reset_position_ids: Restart positions with each document, and after each end token.
        reset_attention_mask: Keep tokens from attending to other documents. Samples get `cu_seqlens`.
        eod_mask_loss: Take no loss where the input is an end token.
        create_attention_mask: Add Megatron's dense `attention_mask` to each sample.
        eod_token: The token that ends a document. The default is the one in the corpus's sidecar.
        pad_if_short: Make a corpus that is shorter than a sample into one sample whose padding is masked.
            Otherwise such a corpus is refused.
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
        self.corpus = corpus
        self.seq_length = whole("seq_length", seq_length)
        self.seed = whole("seed", seed, 0)
        one_of("shuffle", shuffle, SHUFFLES)
        self.shuffle = shuffle
        self.masks = Masks(
            reset_position_ids=reset_position_ids,
            reset_attention_mask=reset_attention_mask,
            eod_mask_loss=eod_mask_loss,
            create_attention_mask=create_attention_mask,
            eod_token=eod_token,
        ).for_corpus(corpus)
        self._streams: dict[int, DocumentStream] = {}  # by epoch
        if corpus.num_tokens <= seq_length:
            if not pad_if_short or corpus.num_tokens <= 1:
                raise ConfigError(
                    f"{corpus} has {corpus.num_tokens} tokens, too few for one sample of seq_length {seq_length} + 1. "
                    "Use more data, a larger share of the split, or a shorter sequence."
                )
            self.shuffle = "none"  # only the stored order can end within a sample

    def __len__(self) -> int:
        return max(1, (self.corpus.num_tokens - 1) // self.seq_length)

    @cached_property
    def name(self) -> str:
        """The source's name outside a blend: the last part of the corpus's prefix."""
        return self.corpus.prefix.rpartition("/")[2]

    def corpora(self) -> dict[str, Corpus]:
        return {self.name: self.corpus}

    def counts(self, consumed: int) -> dict[str, int]:
        return {self.name: consumed}

    @property
    def description(self) -> GPTDescription:
        return GPTDescription(
            order_version=ORDER_VERSION,
            corpus=CorpusDescription.of(self.corpus),
            seq_length=self.seq_length,
            seed=self.seed,
            shuffle=self.shuffle,
            **asdict(self.masks),
        )

    def token_ranges(self, positions: Ints, by_document: bool) -> Iterator[TokenRanges]:
        epochs, within_epoch = np.divmod(positions, len(self))
        for epoch, rows in group_by(epochs):
            first_tokens = self._shuffle_samples(within_epoch[rows], epoch) * self.seq_length
            if self.shuffle == "documents":
                yield from self._ranges_in_shuffled_order(rows, first_tokens, epoch)
            else:
                yield self.ranges_in_stored_order(rows, first_tokens, by_document)

    def _ranges_in_shuffled_order(self, rows: Ints, first_tokens: Ints, epoch: int) -> Iterator[TokenRanges]:
        """The samples that begin at `first_tokens` of an epoch's stream of shuffled documents."""
        stream = self._stream(epoch)
        for start in range(0, len(rows), _SAMPLES_AT_ONCE):
            pieces = stream.cut(first_tokens[start : start + _SAMPLES_AT_ONCE], self.seq_length + 1)
            yield TokenRanges(
                source=self.name,
                pair=self.corpus.pair,
                rows=rows[start + pieces.samples],
                columns=pieces.columns,
                offsets=pieces.offsets,
                counts=pieces.counts,
                documents=pieces.documents,
            )

    def ranges_in_stored_order(self, rows: Ints, first_tokens: Ints, by_document: bool) -> TokenRanges:
        """The samples that begin at `first_tokens` of the corpus as it is stored, cut off at its end."""
        pair = self.corpus.pair
        sample_starts = first_tokens + self.corpus.token_range.start
        sample_stops = np.minimum(sample_starts + self.seq_length + 1, self.corpus.token_range.stop)
        if not by_document:
            columns = np.zeros_like(rows)
            return TokenRanges(self.name, pair, rows, columns, sample_starts, sample_stops - sample_starts, None)

        first_documents, last_documents = pair.document_at(np.stack([sample_starts, sample_stops - 1]))
        samples, documents = expand_ranges(first_documents, last_documents)
        document_starts, lengths = pair.spans(documents)
        offsets = np.maximum(document_starts, sample_starts[samples])
        counts = np.minimum(document_starts + lengths, sample_stops[samples]) - offsets
        not_empty = lengths > 0
        return TokenRanges(
            source=self.name,
            pair=pair,
            rows=rows[samples][not_empty],
            columns=(offsets - sample_starts[samples])[not_empty],
            offsets=offsets[not_empty],
            counts=counts[not_empty],
            documents=documents[not_empty],
        )

    def positions_of(self, source: str, document: int, consumed: int) -> list[int]:
        if document not in self.corpus.documents:
            return []
        (offset,), (length,) = self.corpus.pair.spans(np.array([document]))
        if length == 0:
            return []
        positions: list[int] = []
        for epoch in range(divide_up(consumed, len(self))):
            if self.shuffle == "documents":
                start = self._stream(epoch).start_of(document)
            else:
                start = offset - self.corpus.token_range.start
            first_sample = max(start - 1, 0) // self.seq_length  # a sample's first token is also the last one's label
            last_sample = min((start + length - 1) // self.seq_length, len(self) - 1)
            within_epoch = self._shuffle_samples(np.arange(first_sample, last_sample + 1), epoch, inverse=True)
            positions += (epoch * len(self) + within_epoch).tolist()
        return sorted(position for position in positions if position < consumed)

    @cached_property
    def _key(self) -> int:
        """Sources that share a seed get unrelated orders: the key takes in content, and never a path or a dtype."""
        tokens = self.corpus.token_range
        count = min(_KEY_TOKENS, len(tokens))
        head = self.corpus.pair.read(tokens.start, count).tolist()
        tail = self.corpus.pair.read(tokens.stop - count, count).tolist()
        return derive(self.seed, len(self.corpus), len(tokens), *head, *tail)

    def _shuffle_samples(self, numbers: Ints, epoch: int, inverse: bool = False) -> Ints:
        """From places in an epoch to samples of its stream, or with `inverse` the other way."""
        if self.shuffle == "none":
            return numbers
        return permute(numbers, len(self), derive(self._key, epoch, _SAMPLE_SHUFFLE), inverse=inverse)

    def _stream(self, epoch: int) -> DocumentStream:
        """An epoch's shuffled documents. Making them takes a pass over the lengths, so the latest are kept."""
        stream = self._streams.get(epoch)
        if stream is None:
            stream = DocumentStream(self.corpus, derive(self._key, epoch, _DOCUMENT_SHUFFLE))
            latest = [*self._streams.items(), (epoch, stream)][-_STREAMS_KEPT:]
            self._streams = dict(latest)  # replaced whole, so that several threads may read
        return stream

    def __getstate__(self) -> dict[str, object]:
        return {**self.__dict__, "_streams": {}}
