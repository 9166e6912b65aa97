"""The global batch size as a function of the samples consumed."""

import math
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property
from typing import NamedTuple

from megatron_ext.errors import ConfigError, one_of, whole
from megatron_ext.units import Duration, parse_number


class BatchStage(NamedTuple):
    """Consecutive steps of one size."""

    consumed: int  # before its first step
    size: int
    steps: int | None  # None: for ever


@dataclass(frozen=True)
class BatchSchedule:
    """Make one with `constant`, `rampup` or `stages`."""

    _points: tuple[tuple[Duration, int], ...]
    _increment: int = 0  # set on a ramp over tokens, whose stairs wait for the sequence length

    @classmethod
    def constant(cls, size: int) -> "BatchSchedule":
        return cls.from_table([(0, whole("the global batch size", size))])

    @classmethod
    def rampup(cls, start: int, final: int, *, increment: int, over: str) -> "BatchSchedule":
        """Megatron's linear ramp, equal to megatron-core 0.16's at every consumed count."""
        start, final = whole("the ramp's start", start), whole("the global batch size", final)
        length = Duration.parse(over, "the ramp's length")
        if start > final:
            raise ConfigError(f"the ramp starts at {start}, above the final global batch size of {final}.")
        if start == final:
            return cls.constant(final)
        increment = whole("the ramp's increment", increment)
        if (final - start) % increment:
            raise ConfigError(
                f"the ramp from {start} to {final} does not divide into increments of {increment}. "
                f"Use an increment that divides {final - start}."
            )
        ramp = cls(((Duration(Fraction(0), "samples"), start), (length, final)), increment)
        return ramp if length.unit == "tokens" and length.amount else ramp.resolve(None)

    @classmethod
    def stages(cls, stages: Mapping[str, int] | str, *, unit: str | None = None) -> "BatchSchedule":
        """From {"0 tokens": 768, "250B tokens": 1536}, or Megatron's "0:768 250B:1536".

        The string counts tokens, as Megatron's flag does, unless `unit="samples"`.
        """
        if isinstance(stages, str):
            points = [_parse_entry(entry, unit or "tokens") for entry in stages.replace(",", " ").split()]
        elif isinstance(stages, Mapping) and unit is None:
            points = [(Duration.parse(at, "a batch stage"), whole("a batch size", n)) for at, n in stages.items()]
        else:
            raise ConfigError('stages are a mapping whose keys carry their unit, or a string such as "0:8 2M:16".')
        if not any(at.amount == 0 for at, _ in points):
            raise ConfigError(f"the first batch stage must start at 0; got {stages!r}.")
        schedule = cls(tuple(points))
        return schedule if any(at.unit == "tokens" and at.amount for at, _ in points) else schedule.resolve(None)

    @classmethod
    def from_flags(cls, global_batch_size: int, rampup_batch_size: Sequence[int] | None = None) -> "BatchSchedule":
        """From Megatron's `--global-batch-size` and `--rampup-batch-size START INCREMENT SAMPLES`."""
        if rampup_batch_size is None:
            return cls.constant(global_batch_size)
        if isinstance(rampup_batch_size, str) or len(rampup_batch_size) != 3:
            raise ConfigError(f"rampup_batch_size is [start, increment, samples], not {rampup_batch_size!r}.")
        start, increment, samples = (int(n) if isinstance(n, str) and n.isdigit() else n for n in rampup_batch_size)
        over = f"{whole('the length of the ramp', samples, 0)} samples"
        return cls.rampup(start, global_batch_size, increment=increment, over=over)

    @classmethod
    def from_table(cls, table: Iterable[Sequence[int]]) -> "BatchSchedule":
        """From ordered (samples consumed, size) pairs; of two at one count, the later holds."""
        points: list[tuple[Duration, int]] = []
        for at, size in {point[0]: point[1] for point in table}.items():
            if not points or points[-1][1] != size:
                points.append((Duration(Fraction(at), "samples"), size))
        return cls(tuple(points))

    def resolve(self, seq_length: int | None) -> "BatchSchedule":
        """The same schedule with tokens turned into samples."""
        table = [(at.samples(seq_length), size) for at, size in self._points]
        if self._increment:
            (_, start), (length, final) = table
            return self.from_table(_stairs(start, final, self._increment, length))
        if len({at for at, _ in table}) < len(table):
            raise ConfigError(f"two batch stages start at the same sample: {sorted(table)}.")
        return self.from_table(sorted(table))

    @cached_property
    def table(self) -> tuple[tuple[int, int], ...]:
        """(samples consumed, size) at each change."""
        return tuple((at.samples(None), size) for at, size in self._points)

    @property
    def final_size(self) -> int:
        return self.table[-1][1]

    def size_at(self, consumed: int) -> int:
        """The size of the batch that follows `consumed` samples."""
        return self.table[self._stage(consumed)][1]

    def _stage(self, consumed: int) -> int:
        return bisect_right(self.table, (whole("consumed_samples", consumed, 0), math.inf)) - 1

    def stages_from(self, consumed: int = 0, until: int | None = None) -> Iterator[BatchStage]:
        """The steps from `consumed` on; with `until`, those that end at or before that count."""
        while True:
            stage = self._stage(consumed)
            size = self.table[stage][1]
            steps = -((consumed - self.table[stage + 1][0]) // size) if stage + 1 < len(self.table) else None
            if until is not None and (steps is None or consumed + steps * size > until):
                if until - consumed >= size:
                    yield BatchStage(consumed, size, (until - consumed) // size)
                return
            yield BatchStage(consumed, size, steps)
            if steps is None:
                return
            consumed += steps * size

    def steps_in(self, samples: int, consumed: int = 0) -> int:
        """How many whole batches lie between `consumed` and `samples`."""
        return sum(stretch.steps or 0 for stretch in self.stages_from(consumed, samples))

    def consumed_after(self, steps: int) -> int:
        """The samples consumed by the first `steps` steps."""
        for stretch in self.stages_from():
            if stretch.steps is None or steps <= stretch.steps:
                break
            steps -= stretch.steps
        return stretch.consumed + steps * stretch.size

    def rounded_down(self, multiple: int) -> "BatchSchedule":
        """Megatron's `decrease_batch_size_if_needed`. Sizes below `multiple` stay, for the layout check to refuse."""
        return self.from_table((at, size - size % multiple or size) for at, size in self.table)

    def after(self, past: "BatchSchedule", consumed: int) -> "BatchSchedule":
        """`past` for the first `consumed` samples, then this schedule."""
        before = [point for point in past.table if point[0] < consumed]
        later = [point for point in self.table if point[0] > consumed]
        return self.from_table([*before, (consumed, self.size_at(consumed)), *later])

    def __str__(self) -> str:
        shown = [f"{size} from {at}" for at, size in self._points]
        return ", ".join(shown if len(shown) <= 6 else [*shown[:3], "...", *shown[-2:]])


def _parse_entry(entry: str, unit: str) -> tuple[Duration, int]:
    at, colon, size_text = entry.partition(":")
    if not colon:
        raise ConfigError(f"batch stage {entry!r} is not of the form THRESHOLD:SIZE.")
    size = parse_number(size_text, f"batch stage {entry!r}")
    start = Duration.parse(f"{at} {one_of('unit', unit, ('samples', 'tokens'))}", f"batch stage {entry!r}")
    return start, whole("a batch size", int(size) if size.denominator == 1 else float(size))


def _stairs(start: int, final: int, increment: int, length: int) -> Iterator[tuple[int, int]]:
    """Find each rise with Megatron's own float division, whose rounding can delay one by a sample."""
    rises = (final - start) // increment
    yield 0, start if length else final
    for rise in range(1, rises + 1 if length else 0):
        at = max(0, rise * length // rises - 2)
        while at <= length and int(at / (length / rises)) < rise:
            at += 1
        yield at, start + rise * increment
