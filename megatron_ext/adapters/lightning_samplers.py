"""Batches for Lightning, behind the one kind of sampler that it leaves alone."""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch.utils.data import Dataset, DistributedSampler

from megatron_ext.adapters.padding import PADDING, MarkPadding, PaddedDataset
from megatron_ext.adapters.samplers import MegatronSampler


@dataclass
class Batches(Dataset[Any]):
    """Its index is a list of indices, and its item a collated batch."""

    dataset: Any
    collate: Callable[[list[Any]], Any]
    mark_padding: bool = False

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitem__(self, indices: list[int]) -> Any:
        read = PaddedDataset(self.dataset).__getitems__(indices)
        return MarkPadding(self.collate)(read) if self.mark_padding else self.collate(read[0])


class TrainingBatches(DistributedSampler[Any]):
    """Each pass starts at the trainer's own count. Lightning ends a resumed epoch by `len`, so that is a whole one."""

    def __init__(self, sampler: MegatronSampler, consumed: Callable[[], int]) -> None:
        sampler.seek(0)
        self.sampler, self.consumed, self.length = sampler, consumed, len(sampler)

    def __len__(self) -> int:
        return self.length

    def __iter__(self) -> Iterator[list[int]]:
        sampler, consumed = self.sampler, self.consumed()
        begun = consumed % sampler.epochs.batch.final_size  # Lightning may stop in the middle of an accumulation
        sampler.seek(consumed - begun)
        done = begun // (sampler.micro_batch_size * sampler.ranks)
        return itertools.islice(itertools.chain.from_iterable(itertools.repeat(sampler)), done, done + self.length)


class EvaluationBatches(DistributedSampler[Any]):
    """Every sample once, in equally many batches on all ranks. Only a batch that would be empty holds padding."""

    def __init__(self, size: int, batch_size: int, rank: int, ranks: int) -> None:
        self.share, self.length = np.arange(rank, size, ranks), -(-size // (ranks * batch_size))
        self.may_pad = size // ranks < self.length

    def __len__(self) -> int:
        return self.length

    def __iter__(self) -> Iterator[list[int]]:
        return (batch.tolist() or [PADDING] for batch in np.array_split(self.share, self.length))
