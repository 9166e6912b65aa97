"""Running Megatron's dataset builder for its training tables alone, on any one rank."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch.distributed as dist
from megatron.core.datasets.blended_dataset import BlendedDataset
from megatron.core.datasets.blended_megatron_dataset_builder import BlendedMegatronDatasetBuilder
from megatron.core.datasets.gpt_dataset import GPTDataset, GPTDatasetConfig

from megatron_ext.corpus.pair import Pair
from megatron_ext.errors import ConfigError
from megatron_ext.mcore.data.index_cache import BlendTables, CorpusTables, Staging, staged


@dataclass(frozen=True)
class OrderSettings:
    """The arguments that decide Megatron's order. `MegatronOrder` explains each."""

    prefixes: list[str]
    weights: list[float] | None
    seq_length: int
    samples: int
    split: str | None
    seed: int


class Tables(NamedTuple):
    """The tables of a whole order: those of each corpus, and those of the blend unless Megatron makes none."""

    corpora: list[CorpusTables]
    blend: BlendTables | None


def build_tables(settings: OrderSettings, pairs: Mapping[str, Pair], cache: Path | None) -> Tables:
    """Find the tables in Megatron's cache, or have its builder make them. `pairs` has the corpora by prefix."""
    with staged(cache, pairs, settings.seed, settings.seq_length) as staging, _as_if_alone():
        sizes = [settings.samples, 1, 1]
        builder = _TrainingOnlyBuilder(GPTDataset, sizes, lambda: True, _config(settings, staging))
        try:
            train = builder.build()[0]
        except (AssertionError, IndexError, ZeroDivisionError) as error:
            raise ConfigError(f"Megatron's builder refuses this data: {error!r}") from None

        def stem(dataset: GPTDataset | BlendedDataset) -> str:
            return f"{staging.folder}/{dataset.unique_description_hash}-{type(dataset).__name__}-train-"

        # The tables are mapped into memory, so they outlast the staging folder.
        if isinstance(train, BlendedDataset):
            corpora = [CorpusTables.load(stem(dataset)) for dataset in train.datasets]
            return Tables(corpora, BlendTables.load(stem(train)))
        return Tables([CorpusTables.load(stem(train))], None)


def _config(settings: OrderSettings, staging: Staging) -> GPTDatasetConfig:
    blend = (settings.prefixes, settings.weights)
    lists: dict[str, object] = {"blend": blend, "split": settings.split}
    if settings.split is None:
        lists = {"blend_per_split": [blend, None, None]}
    return GPTDatasetConfig(
        random_seed=settings.seed,
        sequence_length=settings.seq_length,
        path_to_cache=str(staging.folder),
        tokenizer=SimpleNamespace(unique_identifiers=staging.tokenizer, vocab_size=None, eod=None, eos=None),
        reset_position_ids=False,  # Megatron requires these three, and its tables do not depend on them
        reset_attention_mask=False,
        eod_mask_loss=False,
        **lists,
    )


@contextmanager
def _as_if_alone() -> Iterator[None]:
    """Hide the process group from the builder.

    It would have rank 0 write while the others wait at barriers, which needs all ranks and a shared disk.
    """
    is_initialized = dist.is_initialized
    get_rank = dist.get_rank
    dist.is_initialized = lambda: False
    dist.get_rank = lambda group=None: 0
    try:
        yield
    finally:
        dist.is_initialized = is_initialized
        dist.get_rank = get_rank


class _TrainingOnlyBuilder(BlendedMegatronDatasetBuilder):  # type: ignore[misc]
    """Skips validation and test. The configuration cannot do that: the names of cache entries hold the whole split."""

    def _build_megatron_dataset_splits(
        self, path: str, split: list[tuple[float, float] | None], *rest: object
    ) -> list[GPTDataset | None]:
        datasets: list[GPTDataset | None] = super()._build_megatron_dataset_splits(path, [split[0], None, None], *rest)
        return datasets

    def build_generic_dataset(
        self, kind: type, is_built_on_rank: Callable[[], bool], synchronize_ranks: bool, *args: Any
    ) -> object:
        if kind is not GPTDataset and None in args[0]:
            return None  # a blend of the datasets that were skipped
        return kind(*args)
