"""The global batches of any map-style dataset, epoch by epoch, as arithmetic on the samples consumed."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Literal, NamedTuple, TypeAlias

from megatron_ext.batch import BatchSchedule, BatchStage
from megatron_ext.errors import ConfigError

Remainder: TypeAlias = Literal["drop", "keep", "pad"]


class Epoch(NamedTuple):
    """An epoch's number from 0, and the samples consumed before it."""

    number: int
    start: int


class EpochBatch(NamedTuple):
    """One global batch."""

    offset: int  # of its first sample in the epoch
    size: int  # as scheduled
    samples: int  # real ones: fewer than `size` in an epoch's last, partial batch


@dataclass(frozen=True)
class Epochs:
    """How a batch schedule cuts up a dataset. Padding counts as consumed, and dropped samples do not.

    In the methods, `start` is the number of samples consumed when an epoch began, and `consumed` the number by now.

    Attributes:
        size: The samples in the dataset.
        batch: The global batch sizes.
        remainder: What becomes of an epoch's last, partial batch.
    """

    size: int
    batch: BatchSchedule
    remainder: Remainder

    def end(self, start: int) -> int:
        """The samples consumed when the epoch ends."""
        after_full_batches = start + _samples_in(self.full_batches(start, start))
        if self.remainder == "keep" or after_full_batches == start + self.size:
            return start + self.size
        if self.remainder == "pad":
            return after_full_batches + self.batch.size_at(after_full_batches)
        if after_full_batches == start:
            raise ConfigError(
                f"the dataset has {self.size} samples, fewer than a global batch of {self.batch.size_at(start)}. "
                "Use a smaller batch, or drop_last=False."
            )
        return after_full_batches

    def locate(self, consumed: int) -> Epoch:
        """The epoch of the next sample. The cost grows with the changes of batch size, and not with the epochs."""
        number = 0
        start = 0
        while self.end(start) <= consumed:
            length = self.end(start) - start
            # All epochs that end before the next change of batch size have this length, so jump over them at once.
            limit = consumed
            next_change = next((at for at, _ in self.batch.table if at > start), None)
            if next_change is not None:
                limit = min(limit, next_change - self.size)
            epochs = max(1, (limit - start) // length)
            number += epochs
            start += epochs * length
        return Epoch(number, start)

    def is_between_batches(self, start: int, consumed: int) -> bool:
        """Whether one of the epoch's global batches begins at `consumed`."""
        return start + _samples_in(self.batch.stages_from(start, consumed)) == consumed

    def full_batches(self, start: int, consumed: int) -> list[BatchStage]:
        """The full batches that are left of the epoch, grouped by size."""
        return list(self.batch.stages_from(consumed, start + self.size))

    def partial_batch(self, start: int, consumed: int) -> EpochBatch | None:
        """The epoch's last, partial batch, if one is still to come."""
        first = consumed + _samples_in(self.full_batches(start, consumed))
        samples = start + self.size - first
        if self.remainder == "drop" or samples <= 0:
            return None
        return EpochBatch(first - start, self.batch.size_at(first), samples)

    def batches(self, start: int, consumed: int) -> Iterator[EpochBatch]:
        """Each global batch that is left of the epoch."""
        for stage in self.full_batches(start, consumed):
            for step in range(steps_of(stage)):
                yield EpochBatch(stage.consumed - start + step * stage.size, stage.size, stage.size)
        partial = self.partial_batch(start, consumed)
        if partial is not None:
            yield partial


def steps_of(stage: BatchStage) -> int:
    """The steps of a stage within an epoch, where none continues for ever."""
    assert stage.steps is not None
    return stage.steps


def _samples_in(stages: Iterable[BatchStage]) -> int:
    return sum(stage.size * steps_of(stage) for stage in stages)
