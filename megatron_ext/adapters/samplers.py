"""Megatron-style batch samplers for any map-style dataset."""

import copy
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch.distributed as dist
from numpy.typing import NDArray
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    DistributedSampler,
    IterableDataset,
    RandomSampler,
    Sampler,
    SequentialSampler,
    default_collate,
    default_convert,
)

from megatron_ext import parallel
from megatron_ext.adapters.epochs import Epochs
from megatron_ext.adapters.padding import PADDING, MarkPadding, PaddedDataset
from megatron_ext.batch import BatchSchedule
from megatron_ext.data.permutation import derive, permute
from megatron_ext.errors import ConfigError, one_of, whole
from megatron_ext.layout import Layout
from megatron_ext.loading.workers import rank_share

_SAMPLING = ("dataset", "collate_fn", "batch_sampler", "sampler", "batch_size", "drop_last", "_iterator")


class MegatronSampler(Sampler[list[int]]):
    """A pass runs from `consumed_samples` to the end of that epoch. Padding has the index -1.

    With `repeat`, a finished pass moves on to the next epoch; with a `seed`, each epoch has its own order.
    """

    def __init__(
        self,
        epochs: Epochs,
        micro_batch_size: int,
        rank: int,
        ranks: int,
        *,
        repeat: bool,
        seed: int | None,
        whole_share: bool,
        record: bool,
    ) -> None:
        self.epochs, self.micro_batch_size, self.rank, self.ranks = epochs, micro_batch_size, rank, ranks
        self.repeat, self.seed, self.whole_share, self.record = repeat, seed, whole_share, record
        self.served_indices: list[list[int]] = []
        self.epoch = self._start = self._consumed = 0

    def seek(self, consumed_samples: int) -> None:
        """Set where the next pass begins."""
        self._consumed = whole("consumed_samples", consumed_samples, 0)
        if self.repeat:
            self.epoch, self._start = self.epochs.locate(consumed_samples)
            done = self.epochs.batch.stages_from(self._start, consumed_samples)
            if self._start + sum(each.size * (each.steps or 0) for each in done) != consumed_samples:
                raise ConfigError(
                    f"no global batch ends at {consumed_samples} samples, so the epochs' ends are unknown. If the "
                    "batch size has changed, give its whole history as a BatchSchedule.stages."
                )
        elif consumed_samples > max(self.epochs.size, self.epochs.end(0)):
            raise ConfigError(
                f"consumed_samples is {consumed_samples}, and the dataset has {self.epochs.size}. "
                'For several epochs, use dataloader_type="cyclic".'
            )
        Layout(self.micro_batch_size).check_batch(self.epochs.batch, self.ranks, consumed_samples)

    def _microbatches(self, size: int, real: int) -> int:
        unit = self.micro_batch_size * self.ranks
        return size // unit if self.epochs.remainder == "pad" else -(-real // unit)

    def __len__(self) -> int:
        stretches, rest = self.epochs.stretches(self._start, self._consumed)
        counts = [(each.steps or 0, each.size, each.size) for each in stretches]
        counts += [(1, self.epochs.batch.size_at(self._start + self.epochs.size - rest), rest)] if rest else []
        return sum(steps * (1 if self.whole_share else self._microbatches(*sizes)) for steps, *sizes in counts)

    def _places(self, size: int, real: int) -> list[NDArray[np.int64]]:
        """This rank's microbatches, as places in a global batch; places from `real` on are padding."""
        micro, unit = self.micro_batch_size, self.micro_batch_size * self.ranks
        full = size if self.epochs.remainder == "pad" else real - real % unit
        places = list(rank_share(full, micro, self.rank, self.ranks).reshape(-1, micro))
        if full < real:  # spread the rest evenly; a rank that would get nothing gets one sample of padding
            rest = np.array_split(np.arange(full, real), self.ranks)[self.rank]
            places += [rest] if len(rest) else [] if self.whole_share and places else [np.array([real])]
        return [np.concatenate(places)] if self.whole_share else places

    def __iter__(self) -> Iterator[list[int]]:
        epoch, start, self.served_indices = self.epoch, self._start, []
        length = len(self)
        for number, batch in enumerate(self._batches(epoch, start), 1):
            if self.record:
                self.served_indices.append(batch)
            if number == length:  # before the last batch, as a caller who counts batches never asks for more
                self._finish(epoch, start)
            yield batch
        if not length:
            self._finish(epoch, start)

    def _finish(self, epoch: int, start: int) -> None:
        if self.repeat:
            self.epoch, self._start = epoch + 1, self.epochs.end(start)
            self._consumed = self._start

    def _batches(self, epoch: int, start: int) -> Iterator[list[int]]:
        for offset, size, real in self.epochs.batches(start, self._consumed):
            parts = self._places(size, real)
            places = np.concatenate(parts)
            indices = np.minimum(offset + places, self.epochs.size - 1)
            if self.seed is not None:
                indices = permute(indices, self.epochs.size, derive(self.seed, epoch))
            indices[places >= real] = PADDING
            for batch in np.split(indices, np.cumsum([len(part) for part in parts[:-1]], dtype=int)):
                yield batch.tolist()

    @property
    def may_pad(self) -> bool:
        """The same on every rank."""
        if self.epochs.remainder != "keep":
            return self.epochs.remainder == "pad"
        rests = {self.epochs.stretches(self._start, self._consumed)[1], self.epochs.size}
        return any(0 < rest % (self.micro_batch_size * self.ranks) < self.ranks for rest in rests)


def _place(rank: int | None, world_size: int | None) -> tuple[int, int]:
    if rank is None and world_size is None:
        if parallel.current:
            return parallel.current.data_rank, parallel.current.data_size
        if not dist.is_initialized() or dist.get_world_size() == 1:
            return 0, 1
    if rank is None or world_size is None or not whole("rank", rank, 0) < whole("world_size", world_size):
        raise ConfigError(
            f"give the data-parallel rank and world_size, the first below the second; got {rank} and {world_size}."
        )
    return rank, world_size


def _check_replaceable(loader: DataLoader[Any], shuffles: bool) -> None:
    """A sampler that selects or weighs samples must not vanish."""
    old, batches = loader.sampler, loader.batch_sampler
    old = batches.sampler if type(batches) is BatchSampler else old if batches is None else batches
    whole_shuffle = type(old) is RandomSampler and not old.replacement and len(old) == len(old.data_source)
    if not whole_shuffle and type(old) not in (SequentialSampler, DistributedSampler, MegatronSampler):
        raise ConfigError(
            f"the loader's {type(old).__name__} would be lost. Put that choice into its dataset, as a Subset does."
        )
    if not shuffles and (whole_shuffle or getattr(old, "shuffle", False)):
        warnings.warn('the loader shuffles, and its new sampler reads in order; "cyclic" would shuffle.', stacklevel=3)


def add_megatron_sampler(
    loader: DataLoader[Any],
    micro_batch_size: int,
    global_batch_size: int | BatchSchedule,
    *,
    rampup_batch_size: Sequence[int] | None = None,
    consumed_samples: int = 0,
    dataloader_type: str = "single",
    dataloader_mode: str = "train",
    drop_last: bool | None = None,
    pad_samples_to_global_batch_size: bool = False,
    rank: int | None = None,
    world_size: int | None = None,
    seed: int = 1234,
) -> DataLoader[Any]:
    """A loader like `loader`, whose global batches are the same for any data-parallel size. See docs/samplers.md."""
    one_of("dataloader_type", dataloader_type, ("single", "cyclic", "batch"))
    one_of("dataloader_mode", dataloader_mode, ("train", "validation", "test", "predict"))
    dataset: Any = loader.dataset
    if isinstance(dataset, IterableDataset) or not hasattr(dataset, "__len__") or not len(dataset):
        raise ConfigError("a sampler needs a map-style dataset with at least one sample.")
    if drop_last and pad_samples_to_global_batch_size:
        raise ConfigError("the last batch cannot be both dropped and padded. Leave drop_last out.")
    if not getattr(loader, "in_order", True):
        raise ConfigError("with in_order=False, batches would leave the order that consumed_samples counts.")
    if isinstance(global_batch_size, BatchSchedule) and rampup_batch_size is not None:
        raise ConfigError("a BatchSchedule has its own ramp. Leave rampup_batch_size out.")
    _check_replaceable(loader, shuffles=dataloader_type == "cyclic")
    batch = (
        global_batch_size
        if isinstance(global_batch_size, BatchSchedule)
        else BatchSchedule.from_flags(global_batch_size, rampup_batch_size)
    )
    drop = dataloader_mode == "train" if drop_last is None else drop_last
    sampler = MegatronSampler(
        Epochs(len(dataset), batch, "pad" if pad_samples_to_global_batch_size else "drop" if drop else "keep"),
        whole("micro_batch_size", micro_batch_size),
        *_place(rank, world_size),
        repeat=dataloader_type == "cyclic",
        seed=whole("seed", seed, 0) if dataloader_type == "cyclic" else None,
        whole_share=dataloader_type == "batch",
        record=dataloader_mode in ("test", "predict"),
    )
    sampler.seek(consumed_samples)
    collate: Any = loader.collate_fn
    if isinstance(collate, MarkPadding):  # the loader is one of ours already
        dataset, collate = dataset.dataset, collate.collate
    elif loader.batch_sampler is None and collate is default_convert:
        collate = default_collate
    if sampler.may_pad:
        dataset, collate = PaddedDataset(dataset), MarkPadding(collate)
    result, plain = copy.copy(loader), DataLoader(dataset, batch_sampler=sampler, collate_fn=collate)
    vars(result).update({name: getattr(plain, name) for name in _SAMPLING})  # a subclass stays what it is
    return result
