"""The global batches of any map-style dataset, epoch by epoch, as arithmetic on the samples consumed."""

from collections.abc import Iterator
from dataclasses import dataclass

from megatron_ext.batch import BatchSchedule, BatchStage
from megatron_ext.errors import ConfigError


@dataclass(frozen=True)
class Epochs:
    """`remainder` says what becomes of an epoch's last, partial batch: "drop", "keep" or "pad"."""

    size: int
    batch: BatchSchedule
    remainder: str

    def end(self, start: int) -> int:
        """The count after the epoch that begins at `start`. Padding counts as consumed, and dropped samples do not."""
        whole = start + sum(each.size * (each.steps or 0) for each in self.batch.stages_from(start, start + self.size))
        if self.remainder == "keep" or whole == start + self.size:
            return start + self.size
        end = whole + self.batch.size_at(whole) * (self.remainder == "pad")
        if end == start:
            raise ConfigError(
                f"the dataset has {self.size} samples, fewer than a global batch of {self.batch.size_at(start)}. "
                "Use a smaller batch, or drop_last=False."
            )
        return end

    def locate(self, consumed: int) -> tuple[int, int]:
        """The epoch that follows `consumed` samples, and the count at which it began."""
        epoch = start = 0
        changes = [at for at, _ in self.batch.table]
        while (end := self.end(start)) <= consumed:
            # All epochs that are read before the next change of size are alike.
            change = next((at for at in changes if at > start), consumed + self.size)
            alike = max(1, min(consumed - start, change - self.size - start) // (end - start))
            epoch, start = epoch + alike, start + alike * (end - start)
        return epoch, start

    def stretches(self, start: int, consumed: int) -> tuple[list[BatchStage], int]:
        """What is left of the epoch that began at `start`: its whole batches, and the samples in a partial one."""
        stretches = list(self.batch.stages_from(consumed, start + self.size))
        rest = start + self.size - consumed - sum(each.size * (each.steps or 0) for each in stretches)
        return stretches, 0 if self.remainder == "drop" else max(0, rest)

    def batches(self, start: int, consumed: int) -> Iterator[tuple[int, int, int]]:
        """(offset in the epoch, scheduled size, real samples) for each global batch that is left."""
        stretches, rest = self.stretches(start, consumed)
        for first, size, steps in stretches:
            yield from ((first - start + step * size, size, size) for step in range(steps or 0))
        if rest:
            yield self.size - rest, self.batch.size_at(start + self.size - rest), rest
