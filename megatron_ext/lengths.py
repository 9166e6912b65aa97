"""`LengthStages`: sequence lengths as the user gives them, and the steps at which they take effect."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from fractions import Fraction
from typing import Self

from megatron_ext import limits
from megatron_ext.batch import BatchSchedule, SeqLengthSchedule
from megatron_ext.errors import ConfigError, whole
from megatron_ext.units import Duration


@dataclass(frozen=True)
class LengthStages:
    """A step takes the length that holds when it begins.

    Attributes:
        points: Where each length begins, in order.
    """

    points: tuple[tuple[Duration, int], ...]

    @classmethod
    def constant(cls, length: int) -> Self:
        return cls(((Duration(Fraction(0), "samples"), length),))

    @classmethod
    def parse(cls, given: Mapping[str, int]) -> Self:
        """From a mapping such as `{"0 tokens": 4096, "900B tokens": 32768}`."""
        if not isinstance(given, Mapping):
            raise ConfigError(f'length stages are a mapping such as {{"0 tokens": 4096, ...}}; got {given!r}.')
        points = [
            (
                Duration.parse(start, "a length stage", ("steps", "samples", "tokens")),
                whole("a stage's seq_length", length, maximum=limits.SEQ_LENGTH),
            )
            for start, length in given.items()
        ]
        points.sort(key=lambda point: point[0].amount)
        starts = {start.amount for start, _ in points}
        if 0 not in starts or len(starts) < len(points) or len({start.unit for start, _ in points[1:]}) > 1:
            raise ConfigError(f"length stages must start at 0, and at different counts of one unit; got {list(given)}.")
        return cls(tuple(points))

    @property
    def lengths(self) -> list[int]:
        return [length for _, length in self.points]

    def resolve(
        self,
        batch_under: Callable[[SeqLengthSchedule], BatchSchedule],
        past: SeqLengthSchedule | None = None,
        consumed: int = 0,
    ) -> SeqLengthSchedule:
        """Where the lengths change, in samples.

        Args:
            batch_under: Gives the batch sizes, which may count tokens, and so depend on the lengths before them.
            past: The lengths of a run under way.
            consumed: The samples that it has consumed. Their lengths stay, and a stage that is overdue begins there.
        """
        lengths = (past or SeqLengthSchedule(())).changed_at(consumed, self.lengths[0])
        latest = consumed
        for start, length in self.points[1:]:
            batch = batch_under(lengths)
            if start.unit == "steps":
                change = batch.consumed_after(int(start.amount))
            else:
                change = batch.boundary_from(lengths.samples_in(start))
            if change <= latest and past is None:
                raise ConfigError(f"the length stage before that at {start} would have no step. Move one of them.")
            latest = max(latest, change)
            lengths = lengths.changed_at(latest, length)
        return lengths
