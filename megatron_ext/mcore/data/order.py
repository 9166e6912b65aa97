"""`MegatronOrder`: the training samples of Megatron's own builder, for a run that began with it."""

import math
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict
from functools import partial
from typing import Any

import numpy as np

from megatron_ext.buckets.urls import is_url
from megatron_ext.corpus.pair import Ints
from megatron_ext.corpus.reader import Corpus, common_tokenizer, normal_prefix, parse_split
from megatron_ext.corpus.storage import ReadMode
from megatron_ext.data.arrays import expand_ranges, group_by
from megatron_ext.data.description import CorpusDescription, MegatronBuild, MegatronDescription
from megatron_ext.data.listing import Listing
from megatron_ext.data.lists import source_names
from megatron_ext.data.masks import Masks
from megatron_ext.data.source import Source, TokenRanges
from megatron_ext.errors import ConfigError, CorpusError, whole
from megatron_ext.files import StrPath, local_path
from megatron_ext.mcore.data.builder import OrderSettings, build_tables


class MegatronOrder(Source):
    """The training samples of Megatron's own dataset builder, so that a run under way keeps its order.

    Give the arguments as the Megatron job did. The order has no later epochs: `len()` is all its samples.

    Args:
        prefixes: The corpora, spelled as in that job. The names of its cache entries depend on the spelling.
        weights: A positive weight for each corpus, or None.
        seq_length: Tokens in a sample.
        samples: That job's `--train-samples`, or its `--train-iters` x `--global-batch-size`.
        split: Its `--split`, or None if it had `--train-data-path`.
        seed: Its `--seed`.
        cache: Its `--data-cache-path`. Sound tables in it are used, and missing ones are added. Without it, tables
            in Megatron's default places are used, and missing ones are built in a temporary folder.
        mode: How the corpora are read, as for `Corpus`.
        eod_token: The token that ends a document. The default is the one in the first corpus's sidecar.
        **masks: `reset_position_ids`, `reset_attention_mask`, `eod_mask_loss` and `create_attention_mask`, as for
            `GPTDataset`. They do not change the order.
    """

    def __init__(
        self,
        prefixes: Sequence[StrPath],
        weights: Sequence[float] | None = None,
        *,
        seq_length: int,
        samples: int,
        split: str | None = None,
        seed: int = 1234,
        cache: StrPath | None = None,
        mode: ReadMode = "mmap",
        eod_token: int | None = None,
        **masks: Any,
    ) -> None:
        if isinstance(prefixes, str | os.PathLike):
            prefixes = [prefixes]
        paths = [_spelled_for_megatron(os.fspath(prefix)) for prefix in prefixes]
        float_weights = _checked_weights(weights, len(paths))
        if split is not None and not parse_split(split)[0]:
            raise ConfigError(f"the split {split!r} gives training no share.")
        self.seq_length = whole("seq_length", seq_length)
        self._settings = OrderSettings(
            paths, float_weights, self.seq_length, whole("samples", samples), split, whole("seed", seed, 0)
        )
        self._mode = mode
        self._cache = None
        cache_folder = None
        if cache:
            self._cache = os.fspath(cache)  # as it was spelled, for the description
            cache_folder = local_path(cache, "the cache folder")

        self._names = list(source_names(Listing(paths, None).entries()).values())
        corpora = [Corpus(path, mode=mode) for path in paths]
        _check_corpora(corpora)
        self._corpora = dict(zip(self._names, corpora, strict=True))
        self.masks = Masks(eod_token=eod_token, **masks).for_corpus(corpora[0])
        if self.masks.whole_documents:
            raise ConfigError("Megatron's order has no best-fit packing.")
        pairs = {path: corpus.pair for path, corpus in zip(paths, corpora, strict=True)}
        self._tables = build_tables(self._settings, pairs, cache_folder)
        self.limit = len(self)

    def __len__(self) -> int:
        if self._tables.blend is None:
            return len(self._tables.corpora[0].shuffle_index)
        return len(self._tables.blend.dataset_index)

    def corpora(self) -> dict[str, Corpus]:
        return self._corpora

    def token_ranges(self, positions: Ints, by_document: bool) -> Iterator[TokenRanges]:
        if len(positions) and positions.max() >= len(self):
            raise ConfigError(
                f"Megatron's order was built with {len(self)} samples; there is no position {positions.max()}."
            )
        source_numbers, source_positions = self._locate(positions)
        for number, rows in group_by(source_numbers):
            yield self._ranges_in_source(number, rows, source_positions[rows], by_document)

    def source_numbers(self, positions: Ints) -> Ints:
        return self._locate(positions)[0]

    def _locate(self, positions: Ints) -> tuple[Ints, Ints]:
        """The number of each position's source, and its position within that source."""
        blend = self._tables.blend
        if blend is None:
            return np.zeros_like(positions), positions
        return blend.dataset_index[positions].astype(np.int64), blend.dataset_sample_index[positions].astype(np.int64)

    def _ranges_in_source(self, number: int, rows: Ints, positions: Ints, by_document: bool) -> TokenRanges:
        """A range for each stored sequence that the samples at `positions` of one source have tokens of."""
        name = self._names[number]
        pair = self._corpora[name].pair
        tables = self._tables.corpora[number]
        width = self.seq_length + 1

        # A sample ends on the token with which the next one begins.
        chosen = tables.shuffle_index[positions].astype(np.int64)
        first_entries, first_tokens = tables.sample_index[chosen].T.astype(np.int64)
        last_entries, last_tokens = tables.sample_index[chosen + 1].T.astype(np.int64)
        samples, entries = expand_ranges(first_entries, last_entries)
        sequences = tables.document_index[entries].astype(np.int64)

        # Only a sample's first and last sequence are cut.
        sequence_starts, sequence_stops = pair.sequence_starts(np.stack([sequences, sequences + 1]))
        starts = sequence_starts + np.where(entries == first_entries[samples], first_tokens[samples], 0)
        stops = np.where(entries == last_entries[samples], sequence_starts + last_tokens[samples] + 1, sequence_stops)
        counts = np.minimum(stops, sequence_stops) - starts
        if counts.min() < 0 or (np.bincount(samples, counts) != width).any():
            raise CorpusError(f"Megatron's cached tables do not fit {pair.prefix}. Delete the cache.")
        columns = np.cumsum(counts) - counts - samples * width

        not_empty = counts > 0
        offsets = starts[not_empty]
        if not by_document:
            documents = None
        elif pair.one_sequence_each:
            documents = sequences[not_empty]
        else:
            documents = pair.document_at(offsets)
        return TokenRanges(
            name, pair, rows[samples[not_empty]], columns[not_empty], offsets, counts[not_empty], documents
        )

    def counts(self, consumed: int) -> dict[str, int]:
        if self._tables.blend is None:
            return {self._names[0]: consumed}
        counts = np.bincount(self._tables.blend.dataset_index[:consumed], minlength=len(self._names))
        return dict(zip(self._names, counts.tolist(), strict=True))

    def positions_of(self, source: str, document: int, consumed: int) -> list[int]:
        number = self._names.index(source)
        tables = self._tables.corpora[number]
        first_sequence, stop_sequence = self._corpora[source].pair.boundaries(np.array([document, document + 1]))
        entries = np.flatnonzero((tables.document_index >= first_sequence) & (tables.document_index < stop_sequence))

        # An entry is in the sample that runs into it, and in all that begin within it.
        first_entries = tables.sample_index[:, 0]
        first_samples = np.searchsorted(first_entries, entries, "left") - 1
        last_samples = np.searchsorted(first_entries, entries, "right") - 1
        _, samples = expand_ranges(first_samples, last_samples)
        positions = np.flatnonzero(np.isin(tables.shuffle_index, samples))

        blend = self._tables.blend
        if blend is not None:
            positions = np.flatnonzero((blend.dataset_index == number) & np.isin(blend.dataset_sample_index, positions))
        found: list[int] = positions[positions < consumed].tolist()
        return found

    @property
    def description(self) -> MegatronDescription:
        settings = self._settings
        weights = None
        if settings.weights is not None:
            weights = tuple(settings.weights)
        shares = None
        if settings.split is not None:
            shares = ",".join(repr(share) for share in parse_split(settings.split))  # "9,1" and "90,10" are the same
        return MegatronDescription(
            corpora=tuple(CorpusDescription.of(corpus) for corpus in self._corpora.values()),
            weights=weights,
            seq_length=settings.seq_length,
            samples=settings.samples,
            split=shares,
            seed=settings.seed,
            build=MegatronBuild(tuple(settings.prefixes), self._cache, self._mode, settings.split),
            **asdict(self.masks),
        )

    def __reduce__(self) -> tuple[Callable[[], "MegatronOrder"], tuple[()]]:
        """Pickle the arguments, and not the tables."""
        arguments = asdict(self._settings) | asdict(self.masks)
        return partial(MegatronOrder, cache=self._cache, mode=self._mode, **arguments), ()


def _spelled_for_megatron(prefix: str) -> str:
    """The user's spelling, which names cache entries, unless Megatron could not open it: it knows no `~`."""
    if os.path.exists(prefix + ".idx"):
        return prefix
    if is_url(prefix):
        raise ConfigError(f"Megatron's order needs its corpora on a file system, and {prefix} is in a bucket.")
    return normal_prefix(prefix)


def _checked_weights(weights: Sequence[float] | None, corpus_count: int) -> list[float] | None:
    one_for_each = weights is None or (len(weights) == corpus_count and all(0 < each < math.inf for each in weights))
    if corpus_count == 0 or not one_for_each:
        raise ConfigError(
            f"Megatron's order needs prefixes, and a positive weight for each or for none; got {weights}."
        )
    if weights is None:
        return None
    return [float(weight) for weight in weights]


def _check_corpora(corpora: list[Corpus]) -> None:
    common_tokenizer(corpora)
    for corpus in corpora:
        if corpus.pair.header.dialect != "megatron":
            raise CorpusError(f"Megatron cannot read {corpus.prefix}. Convert it with `megatron-ext merge`.")
