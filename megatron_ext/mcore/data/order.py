"""`MegatronOrder`: the training samples of Megatron's own builder, for a run that began with it."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch.distributed as dist
from megatron.core.datasets.blended_megatron_dataset_builder import BlendedMegatronDatasetBuilder
from megatron.core.datasets.gpt_dataset import GPTDataset, GPTDatasetConfig

from megatron_ext.corpus.pair import Ints
from megatron_ext.corpus.reader import Corpus, common_tokenizer, parse_split
from megatron_ext.data.description import CorpusDescription, MegatronBuild, MegatronDescription
from megatron_ext.data.lists import Listing, source_names
from megatron_ext.data.masks import Masks
from megatron_ext.data.source import Source, TokenRanges, groups, ranges
from megatron_ext.errors import ConfigError, CorpusError, whole
from megatron_ext.files import StrPath
from megatron_ext.mcore.data import index_cache


@contextmanager
def _as_if_alone() -> Iterator[None]:
    """The builder has rank 0 write while the others wait at barriers, which needs all ranks and a shared disk."""
    real = dist.is_initialized, dist.get_rank
    dist.is_initialized, dist.get_rank = (lambda: False), (lambda group=None: 0)
    try:
        yield
    finally:
        dist.is_initialized, dist.get_rank = real


class _TrainingOnly(BlendedMegatronDatasetBuilder):  # type: ignore[misc]
    """The names of cache entries hold the whole split, but only training's tables are needed."""

    def _build_megatron_dataset_splits(self, path: str, split: Any, *rest: Any) -> Any:
        return super()._build_megatron_dataset_splits(path, [split[0], None, None], *rest)

    def build_generic_dataset(self, kind: type, is_built: Any, synchronize: bool, *args: Any) -> Any:
        return None if kind is not GPTDataset and None in args[0] else kind(*args)


class MegatronOrder(Source):
    """The order depends on every argument but the masks. Give them as the Megatron job did, prefixes included.

    `samples` is that job's `--train-samples`, or `--train-iters` x `--global-batch-size`. `split` is None for
    `--train-data-path`, and `cache` is `--data-cache-path`.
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
        mode: str = "mmap",
        eod_token: int | None = None,
        **masks: bool,
    ) -> None:
        paths = [os.fspath(prefix) for prefix in ([prefixes] if isinstance(prefixes, str | os.PathLike) else prefixes)]
        if not paths or (
            weights is not None and (len(weights) != len(paths) or not all(0 < w < np.inf for w in weights))
        ):
            raise ConfigError(
                f"Megatron's order needs prefixes, and a positive weight for each or for none; got {weights}."
            )
        if split is not None and not parse_split(split)[0]:
            raise ConfigError(f"the split {split!r} gives training no share.")
        self.seq_length = whole("seq_length", seq_length)
        self._order: dict[str, Any] = {"weights": weights and [float(w) for w in weights], "seq_length": seq_length}
        self._order |= {"samples": whole("samples", samples), "split": split, "seed": whole("seed", seed, 0)}
        self._build: dict[str, Any] = {"prefixes": paths, "cache": cache and os.fspath(cache), "mode": mode}
        names = source_names(Listing(paths, None).entries()).values()
        self._corpora = {name: Corpus(path, mode=mode) for name, path in zip(names, paths, strict=True)}
        common_tokenizer(self._corpora.values())
        for corpus in self._corpora.values():
            if corpus.pair.header.dialect != "megatron":
                raise CorpusError(f"Megatron cannot read {corpus.prefix}. Convert it with `megatron-ext merge`.")
        self.masks = Masks.checked(next(iter(self._corpora.values())), eod_token, **masks)
        self._make_tables()
        self.limit = len(self)

    def _make_tables(self) -> None:
        order, paths, cache = self._order, self._build["prefixes"], self._build["cache"]
        pairs = {path: corpus.pair for path, corpus in zip(paths, self._corpora.values(), strict=True)}
        blend = (paths, order["weights"])
        lists = (
            {"blend": blend, "split": order["split"]} if order["split"] else {"blend_per_split": [blend, None, None]}
        )
        staging = index_cache.staged(Path(cache) if cache else None, pairs, order["seed"], self.seq_length)
        with staging as (folder, tokenizer), _as_if_alone():
            config = GPTDatasetConfig(
                random_seed=order["seed"],
                sequence_length=self.seq_length,
                path_to_cache=folder,
                tokenizer=SimpleNamespace(unique_identifiers=tokenizer, vocab_size=None, eod=None, eos=None),
                **dict.fromkeys(("reset_position_ids", "reset_attention_mask", "eod_mask_loss"), False),
                **lists,
            )
            builder = _TrainingOnly(GPTDataset, [order["samples"], 1, 1], lambda: True, config)
            try:
                train = builder.build()[0]
            except (AssertionError, IndexError, ZeroDivisionError) as error:
                raise ConfigError(f"Megatron's builder refuses this data: {error!r}") from None

            def tables(dataset: Any, names: tuple[str, ...]) -> list[Any]:
                return index_cache.load_tables(
                    f"{folder}/{dataset.unique_description_hash}-{type(dataset).__name__}-train-", names
                )

            self._blend = tables(train, index_cache.BLEND_TABLES) if hasattr(train, "datasets") else None
            self._tables = [tables(each, index_cache.TABLES) for each in getattr(train, "datasets", [train])]

    def __len__(self) -> int:
        """All the samples that the tables hold. This order has no later epochs."""
        return len(self._blend[0] if self._blend else self._tables[0][2])

    def runs(self, positions: Ints, by_document: bool) -> Iterator[TokenRanges]:
        if len(positions) and positions.max() >= len(self):
            raise ConfigError(
                f"Megatron's order was built with {len(self)} samples; there is no position {positions.max()}."
            )
        sources, within = (table[positions] for table in self._blend) if self._blend else (positions * 0, positions)
        named = list(self._corpora.items())
        for number, places in groups(sources):
            (name, corpus), (sequences, samples, shuffled) = named[number], self._tables[number]
            chosen = shuffled[within[places]].astype(np.int64)
            (first, skip), (last, keep) = samples[chosen].T.astype(np.int64), samples[chosen + 1].T.astype(np.int64)
            rows, entries = ranges(first, last)
            numbers = sequences[entries].astype(np.int64)
            starts, stops = corpus.pair.sequence_starts(np.stack([numbers, numbers + 1]))
            low = starts + np.where(entries == first[rows], skip[rows], 0)
            counts = np.minimum(stops, np.where(entries == last[rows], starts + keep[rows] + 1, stops)) - low
            if counts.min() < 0 or (np.bincount(rows, counts) != self.seq_length + 1).any():
                raise CorpusError(f"Megatron's cached tables do not fit {corpus.prefix}. Delete the cache.")
            columns = np.cumsum(counts) - counts - rows * (self.seq_length + 1)
            rows, columns, low, counts, numbers = (each[counts > 0] for each in (rows, columns, low, counts, numbers))
            documents = (
                None if not by_document else numbers if corpus.pair.one_sequence_each else corpus.pair.document_at(low)
            )
            yield TokenRanges(name, corpus.pair, places[rows], columns, low, counts, documents)

    def corpora(self) -> dict[str, Corpus]:
        return self._corpora

    def counts(self, consumed: int) -> dict[str, int]:
        counts = (
            np.bincount(self._blend[0][:consumed], minlength=len(self._corpora)).tolist() if self._blend else [consumed]
        )
        return dict(zip(self._corpora, counts, strict=True))

    def positions_of(self, source: str, document: int, consumed: int) -> list[int]:
        number = list(self._corpora).index(source)
        sequences, samples, shuffled = self._tables[number]
        first, last = self._corpora[source].pair.boundaries(np.array([document, document + 1]))
        entries = np.flatnonzero((sequences >= first) & (sequences < last))
        holders = ranges(
            np.searchsorted(samples[:, 0], entries) - 1, np.searchsorted(samples[:, 0], entries, "right") - 1
        )[1]
        found = np.flatnonzero(np.isin(shuffled, holders))
        if self._blend:
            found = np.flatnonzero((self._blend[0] == number) & np.isin(self._blend[1], found))
        positions: list[int] = found[found < consumed].tolist()
        return positions

    @property
    def description(self) -> MegatronDescription:
        order, build = self._order, self._build
        return MegatronDescription(
            corpora=tuple(CorpusDescription.of(corpus) for corpus in self._corpora.values()),
            weights=order["weights"] and tuple(order["weights"]),
            seq_length=self.seq_length,
            samples=order["samples"],
            split=order["split"] and ",".join(map(repr, parse_split(order["split"]))),
            seed=order["seed"],
            build=MegatronBuild(tuple(build["prefixes"]), build["cache"], build["mode"], order["split"]),
            **asdict(self.masks),
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return partial(MegatronOrder, **self._build, **self._order, **asdict(self.masks)), ()
