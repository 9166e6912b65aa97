"""The user's microbatches as Megatron's schedules want them, and what a scheduler reads from one."""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import torch

from megatron_ext.errors import ConfigError

Microbatch: TypeAlias = Any
"""Whatever the forward step reads. Ours are dicts of tensors under Megatron's keys."""

ChunkIterator: TypeAlias = Iterator[Microbatch] | None
"""The microbatches of one model chunk. In Megatron's scripts, a rank that reads no data has None."""

StepData: TypeAlias = Iterator[Microbatch] | Sequence[Microbatch] | Sequence[ChunkIterator] | None
"""The data of a step: an iterator, a list of microbatches, or Megatron's list of one iterator for each chunk."""

ProcessFunction: TypeAlias = Callable[[Microbatch], Microbatch]


class RememberingIterator:
    """Keeps the microbatch that the forward step took last, so that the scheduler can see its labels and mask."""

    def __init__(self, source: Iterator[Microbatch]) -> None:
        self.source = source
        self.latest: Microbatch = None

    def __iter__(self) -> "RememberingIterator":
        return self

    def __next__(self) -> Microbatch:
        self.latest = next(self.source)
        return self.latest


def iterators_for_chunks(data: StepData, num_chunks: int, process: ProcessFunction | None) -> list[ChunkIterator]:
    """One iterator for each model chunk. Chunks that share a source each see all of its microbatches."""
    if data is None:
        return [None] * num_chunks
    iterators: list[ChunkIterator] = []
    for source in _sources(data):
        if source is None:
            iterators.append(None)
        else:
            iterators.append(_processed(source, process))
    if len(iterators) == 1 and iterators[0] is not None:
        return list(itertools.tee(iterators[0], num_chunks))
    return iterators


def _sources(data: Any) -> list[ChunkIterator]:
    if _is_iterator(data):
        return [data]
    if not isinstance(data, list | tuple):
        raise ConfigError(f"a {type(data).__name__} would start anew at every step. Pass one iter() of it to all.")
    if all(item is None or _is_iterator(item) for item in data):
        return list(data)
    return [iter(data)]


def _is_iterator(value: object) -> bool:
    return hasattr(value, "__next__")  # Megatron's rerun wrapper has __next__ and no __iter__


def _processed(source: Iterator[Microbatch], process: ProcessFunction | None) -> Iterator[Microbatch]:
    while True:
        try:
            batch = next(source)
        except StopIteration:
            raise ConfigError("the data iterator ran out in the middle of a step.") from None
        is_placeholder = isinstance(batch, dict) and not batch  # what our loaders give a stage that needs no data
        if process is not None and not is_placeholder:
            batch = process(batch)
        yield batch


def labels_of(batch: Microbatch) -> torch.Tensor | None:
    """The "labels" of a mapping, or the last item of a tuple or list."""
    labels: torch.Tensor | None = None
    if isinstance(batch, Mapping):
        labels = batch.get("labels")
    elif isinstance(batch, tuple | list):
        labels = batch[-1]
    return labels


def tokens_in(batch: Microbatch) -> torch.Tensor | int | None:
    """How many of a microbatch's tokens count for the loss, or None if it lacks Megatron's keys."""
    if not isinstance(batch, Mapping):
        return None
    loss_mask: torch.Tensor | None = batch.get("loss_mask")
    if loss_mask is not None:
        return loss_mask.sum()
    labels: torch.Tensor | None = batch.get("labels")
    if labels is not None:
        return labels.numel()
    return None
