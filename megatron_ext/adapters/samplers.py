"""`add_megatron_sampler`: gives a DataLoader over any map-style dataset Megatron's global batches."""

import copy
from collections.abc import Sequence, Sized
from typing import Literal, TypeAlias, get_args

import torch.distributed as dist
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    Dataset,
    DistributedSampler,
    IterableDataset,
    RandomSampler,
    SequentialSampler,
    default_collate,
    default_convert,
)

from megatron_ext import parallel
from megatron_ext.adapters.epochs import Epochs, Remainder
from megatron_ext.adapters.megatron_sampler import MegatronSampler
from megatron_ext.adapters.padding import Collate, MarkPadding, PaddedDataset, Sample
from megatron_ext.batch import BatchSchedule
from megatron_ext.errors import ConfigError, one_of, whole

LoaderType: TypeAlias = Literal["single", "cyclic", "batch"]
LoaderMode: TypeAlias = Literal["train", "validation", "test", "predict"]

# The attributes of a DataLoader that say what it reads, and in which order. All others are kept.
_SAMPLING_ATTRIBUTES = ("dataset", "collate_fn", "batch_sampler", "sampler", "batch_size", "drop_last", "_iterator")


def add_megatron_sampler(
    loader: DataLoader[Sample],
    micro_batch_size: int,
    global_batch_size: int | BatchSchedule,
    *,
    rampup_batch_size: Sequence[int] | None = None,
    consumed_samples: int = 0,
    dataloader_type: LoaderType | None = None,
    dataloader_mode: LoaderMode = "train",
    drop_last: bool | None = None,
    pad_samples_to_global_batch_size: bool = False,
    rank: int | None = None,
    world_size: int | None = None,
    seed: int = 1234,
) -> DataLoader[Sample]:
    """Make a loader like `loader`, whose global batches are the same for any data-parallel size.

    Args:
        loader: A loader over a map-style dataset. It is not changed.
        micro_batch_size: The samples in one microbatch on one rank.
        global_batch_size: The samples in one step on all ranks, or a `BatchSchedule`.
        rampup_batch_size: Megatron's `[start, increment, samples]`, for a ramp up to `global_batch_size`.
        consumed_samples: Where the first pass begins, counted over all ranks and epochs.
        dataloader_type: "single" serves microbatches in order, for one epoch. "cyclic" shuffles, and each pass is the
            next epoch. "batch" is like "single", but serves a rank's whole share of a global batch at once. The default
            is "single", but a training loader that shuffles must say which it wants.
        dataloader_mode: "train" drops a last, partial batch by default. "test" and "predict" fill the sampler's
            `served_indices`. "validation" does neither.
        drop_last: Whether to drop an epoch's last, partial batch. If kept, it is spread evenly over the ranks.
        pad_samples_to_global_batch_size: Pad that batch to full size instead.
        rank: This data-parallel rank; by default that of `initialize`.
        world_size: The data-parallel size; by default that of `initialize`.
        seed: The seed of the order of a "cyclic" loader.

    Returns:
        A new loader of the same class and settings, whose `batch_sampler` is a `MegatronSampler`.
    """
    one_of("dataloader_type", "single" if dataloader_type is None else dataloader_type, get_args(LoaderType))
    one_of("dataloader_mode", dataloader_mode, get_args(LoaderMode))
    size = _dataset_size(loader.dataset)
    remainder = _remainder(dataloader_mode, drop_last, pad_samples_to_global_batch_size)
    batch = _batch_schedule(global_batch_size, rampup_batch_size)
    is_cyclic = dataloader_type == "cyclic"
    _check_replaceable(loader, may_shuffle=dataloader_type is not None or dataloader_mode != "train")
    rank, world_size = _rank_and_size(rank, world_size)
    shuffle_seed = None
    if is_cyclic:
        shuffle_seed = whole("seed", seed, 0)
    sampler = MegatronSampler(
        Epochs(size, batch, remainder),
        whole("micro_batch_size", micro_batch_size),
        rank,
        world_size,
        repeat=is_cyclic,
        seed=shuffle_seed,
        whole_share=dataloader_type == "batch",
        record=dataloader_mode in ("test", "predict"),
    )
    sampler.seek(consumed_samples)
    return _with_sampler(loader, sampler)


def _dataset_size(dataset: Dataset[Sample]) -> int:
    if isinstance(dataset, IterableDataset) or not isinstance(dataset, Sized) or len(dataset) == 0:
        raise ConfigError("a sampler needs a map-style dataset with at least one sample.")
    return len(dataset)


def _remainder(mode: LoaderMode, drop_last: bool | None, pad: bool) -> Remainder:
    if drop_last and pad:
        raise ConfigError("the last batch cannot be both dropped and padded. Leave drop_last out.")
    if pad:
        return "pad"
    if drop_last is None:
        drop_last = mode == "train"
    if drop_last:
        return "drop"
    return "keep"


def _batch_schedule(global_batch_size: int | BatchSchedule, rampup_batch_size: Sequence[int] | None) -> BatchSchedule:
    if not isinstance(global_batch_size, BatchSchedule):
        return BatchSchedule.from_flags(global_batch_size, rampup_batch_size)
    if rampup_batch_size is not None:
        raise ConfigError("a BatchSchedule has its own ramp. Leave rampup_batch_size out.")
    return global_batch_size


def _rank_and_size(rank: int | None, world_size: int | None) -> tuple[int, int]:
    """The data-parallel rank and size. Without `initialize`, several ranks must say them: not all need be replicas."""
    if rank is None and world_size is None:
        if parallel.current is not None:
            return parallel.current.data_rank, parallel.current.data_size
        if not dist.is_initialized() or dist.get_world_size() == 1:
            return 0, 1
    if rank is None or world_size is None or whole("rank", rank, 0) >= whole("world_size", world_size):
        raise ConfigError(
            f"give the data-parallel rank and world_size, the first below the second; got {rank} and {world_size}."
        )
    return rank, world_size


def _check_replaceable(loader: DataLoader[Sample], may_shuffle: bool) -> None:
    """Refuse a loader whose meaning a new sampler would change: one that selects or weighs samples, above all."""
    if not getattr(loader, "in_order", True):
        raise ConfigError("with in_order=False, batches would leave the order that consumed_samples counts.")
    old = _current_sampler(loader)
    is_plain_shuffle = type(old) is RandomSampler and not old.replacement and len(old) == len(old.data_source)
    if not is_plain_shuffle and type(old) not in (SequentialSampler, DistributedSampler, MegatronSampler):
        raise ConfigError(
            f"the loader's {type(old).__name__} would be lost. Put that choice into its dataset, as a Subset does."
        )
    if not may_shuffle and (is_plain_shuffle or getattr(old, "shuffle", False)):
        raise ConfigError(
            'the loader shuffles, and its new sampler would read in order. Give dataloader_type="cyclic" to shuffle, '
            'or "single" to read in order.'
        )


def _current_sampler(loader: DataLoader[Sample]) -> object:
    """The object that chooses the loader's samples."""
    if loader.batch_sampler is None:
        return loader.sampler
    if type(loader.batch_sampler) is BatchSampler:  # torch's own, which only groups what its sampler chose
        return loader.batch_sampler.sampler
    return loader.batch_sampler


def _with_sampler(loader: DataLoader[Sample], sampler: MegatronSampler) -> DataLoader[Sample]:
    dataset = loader.dataset
    collate: Collate = loader.collate_fn
    if isinstance(dataset, PaddedDataset) and isinstance(collate, MarkPadding):  # the loader is one of ours already
        dataset = dataset.dataset
        collate = collate.collate
    elif loader.batch_sampler is None and collate is default_convert:  # it made no batches so far
        collate = default_collate
    if sampler.may_pad:
        dataset = PaddedDataset(dataset)  # type: ignore[arg-type]
        collate = MarkPadding(collate)  # type: ignore[assignment]
    # A subclass's constructor is unknown to us, so copy the loader, and take the sampling from a plain one.
    plain = DataLoader(dataset, batch_sampler=sampler, collate_fn=collate)
    result = copy.copy(loader)
    for name in _SAMPLING_ATTRIBUTES:
        vars(result)[name] = getattr(plain, name)  # a DataLoader refuses setattr for these
    return result
