"""Batches for Lightning, behind the one kind of sampler that it leaves alone.

On several ranks Lightning wraps or replaces any sampler but a `DistributedSampler`, and rebuilds batch samplers. So
these two claim that class, without using its code, and yield whole batches of indices, which `BatchDataset` reads.
"""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
from torch.utils.data import DataLoader, Dataset, DistributedSampler

from megatron_ext.adapters.megatron_sampler import MegatronSampler
from megatron_ext.adapters.padding import PADDING, Collate, Collated, MapDataset, MarkPadding, PaddedDataset
from megatron_ext.loading.workers import unchanged


@dataclass
class BatchDataset(Dataset[Collated]):
    """A dataset whose index is a list of indices, and whose item is a collated batch."""

    dataset: MapDataset
    collate: Collate
    mark_padding: bool = False

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitem__(self, indices: list[int]) -> Collated:
        read = PaddedDataset(self.dataset).__getitems__(indices)
        if self.mark_padding:
            return MarkPadding(self.collate)(read)
        return self.collate(read.samples)

    def __getitems__(self, indices: list[int]) -> Collated:
        """What a loader with a batch sampler calls."""
        return self[indices]


class TrainingSampler(DistributedSampler[list[int]]):
    """Each pass starts at the trainer's own count of consumed samples.

    Lightning ends a resumed epoch by itself, when its batches reach `len`. So `len` is that of a whole epoch, and each
    pass offers that many batches.

    Attributes:
        batch_size: The samples in a batch on this rank. Lightning's DeepSpeed strategy reads this.
    """

    def __init__(
        self, sampler: MegatronSampler, consumed_samples: Callable[[], int], on_epoch_start: Callable[[], None]
    ) -> None:
        sampler.seek(0)
        self.sampler = sampler
        self.consumed_samples = consumed_samples
        self.on_epoch_start = on_epoch_start
        self.length = len(sampler)
        self.batch_size = sampler.micro_batch_size

    def set_epoch(self, epoch: int) -> None:
        """Lightning's first call to us that is sure to follow the restoring of a checkpoint."""
        self.on_epoch_start()

    def __len__(self) -> int:
        return self.length

    def __iter__(self) -> Iterator[list[int]]:
        # Lightning may stop in the middle of an accumulation, and our sampler seeks only to a global batch's start.
        consumed = self.consumed_samples()
        within_global_batch = consumed % self.sampler.epochs.batch.final_size
        self.sampler.seek(consumed - within_global_batch)
        done = within_global_batch // self.sampler.round_size
        epoch_after_epoch = itertools.chain.from_iterable(itertools.repeat(self.sampler))
        return itertools.islice(epoch_after_epoch, done, done + self.length)


class TrainingLoader(DataLoader[Collated]):
    """A loader for a `TrainingSampler`, which reads nothing until its first batch is asked for.

    If a model asks for `estimated_stepping_batches`, Lightning makes the iterator before it restores a checkpoint, and
    keeps it. torch's own iterator would have begun to read at once.
    """

    def __init__(
        self, dataset: BatchDataset, batch_sampler: TrainingSampler, *, num_workers: int, pin_memory: bool
    ) -> None:
        super().__init__(
            dataset, batch_sampler=batch_sampler, collate_fn=unchanged, num_workers=num_workers, pin_memory=pin_memory
        )
        vars(self)["sampler"] = batch_sampler  # torch does not use it, and Lightning looks here for the class

    def __iter__(self) -> Iterator[Collated]:  # type: ignore[override]
        yield from super().__iter__()


class EvaluationSampler(DistributedSampler[list[int]]):
    """Every sample once, in equally many batches on all ranks. Only a batch that would be empty holds padding."""

    def __init__(self, size: int, batch_size: int, rank: int, ranks: int) -> None:
        round_size = ranks * batch_size
        self.share = np.arange(rank, size, ranks)
        self.length = (size + round_size - 1) // round_size
        self.may_pad = size // ranks < self.length  # the smallest share has fewer samples than there are batches

    def __len__(self) -> int:
        return self.length

    def __iter__(self) -> Iterator[list[int]]:
        for indices in np.array_split(self.share, self.length):
            if len(indices):
                yield indices.tolist()
            else:
                yield [PADDING]
