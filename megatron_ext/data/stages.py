"""Where a source stands when its samples change their length. This arithmetic is a stored format.

In the order "tokens", an epoch's stream is cut into equal *lanes*, which are all read from start to end at one pace.
A *window* is the next few samples of every lane, and is shuffled. With three lanes, and # for what has been read:

    ######|..#.|.......   ######|#...|.......   ######|.#..|.......
           window                window                window

So a stage of another length continues after the window, in unbroken text. It leaves out the window's rest, which is at
most 0.5% of an epoch, and less than one of its samples at the end of each lane. There are as many lanes as keep that
under 0.5% too, for samples up to 32 times as long. Windows mix short documents, and lanes mix long ones.

The other orders shuffle over the whole epoch. Their new stage begins equally far into a new shuffle, and so repeats.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from megatron_ext.corpus.pair import Ints
from megatron_ext.data.arrays import group_by
from megatron_ext.data.permutation import derive, permute
from megatron_ext.units import divide_up

_WINDOWS = 200
_SAMPLES_PER_LANE = 7000  # at least


@dataclass(frozen=True)
class Lanes:
    """What is left of an epoch in the order "tokens". Its samples are numbered across the lanes, row by row.

    Attributes:
        labels: The tokens of the stream, less one. Those beyond the lanes come last.
        seq_length: Tokens in a sample.
        count: The number of lanes.
        width: The tokens of each.
        offset: How many of those are behind.
    """

    labels: int
    seq_length: int
    count: int
    width: int
    offset: int = 0

    @classmethod
    def of_epoch(cls, labels: int, seq_length: int) -> Self:
        count = max(1, labels // seq_length // _SAMPLES_PER_LANE)
        return cls(labels, seq_length, count, width=labels // seq_length // count * seq_length)

    @property
    def samples(self) -> int:
        return self._rows * self.count + (self.labels - self.count * self.width) // self.seq_length

    @property
    def _rows(self) -> int:
        return (self.width - self.offset) // self.seq_length

    @property
    def _window_rows(self) -> int:
        return max(1, self.labels // self.seq_length // _WINDOWS // self.count)

    def after(self, read: int, seq_length: int) -> Self | None:
        """What is left for another length, once so many samples are read. None if that is nothing."""
        rows = divide_up(read, self._window_rows * self.count) * self._window_rows
        rest = replace(self, seq_length=seq_length, offset=self.offset + rows * self.seq_length)
        return rest if rows <= self._rows and rest.samples else None

    def shuffle(self, places: Ints, key: int, inverse: bool) -> Ints:
        """From places in the order to samples, or with `inverse` the other way."""
        window = self._window_rows * self.count
        shuffled = places.copy()
        if window > 1:
            for number, indices in group_by(places // window):
                first = number * window
                size = min(window, self.samples - first)
                window_key = derive(key, self.offset, number)
                shuffled[indices] = first + permute(places[indices] - first, size, window_key, inverse=inverse)
        return shuffled

    def first_tokens(self, samples: Ints) -> Ints:
        """Where in the stream they begin."""
        rows, lanes = np.divmod(samples, self.count)
        beyond = self.count * self.width + (samples - self._rows * self.count) * self.seq_length
        return np.where(rows < self._rows, lanes * self.width + self.offset + rows * self.seq_length, beyond)

    def samples_touching(self, start: int, stop: int) -> Ints:
        """Those that hold any of the stream's tokens from `start` to `stop`."""
        lanes = range(self.count)[max(start - 1, 0) // self.width : (stop - 1) // self.width + 1]
        found = []
        for lane in lanes:
            origin = lane * self.width + self.offset
            found.append(touching(start - origin, stop - origin, self.seq_length, self._rows) * self.count + lane)
        origin, before = self.count * self.width, self._rows * self.count
        found.append(touching(start - origin, stop - origin, self.seq_length, self.samples - before) + before)
        return np.concatenate(found)


def touching(start: int, stop: int, seq_length: int, count: int) -> Ints:
    """Which of `count` samples that lie end to end hold any token from `start` to `stop`."""
    first = max(start - 1, 0) // seq_length  # a sample's first token is also the last label of the one before
    return np.arange(first, min((stop - 1) // seq_length + 1, count))


@dataclass(frozen=True)
class Stage:
    """Consecutive positions of one source, whose samples have one length. It may begin within an epoch.

    Attributes:
        start: Its first position.
        seq_length: Tokens in its samples.
        epoch_samples: The samples of a whole epoch at that length.
        first_epoch: The epoch in which it begins.
        first_samples: The samples that are left of that epoch.
        first_lanes: Where those lie, in the order "tokens". None if the epoch is whole.
        seen: The share of their text that earlier stages have read in the same epoch.
    """

    start: int
    seq_length: int
    epoch_samples: int
    first_epoch: int
    first_samples: int
    first_lanes: Lanes | None = None
    seen: float = 0.0

    def locate(self, positions: Ints) -> tuple[Ints, Ints]:
        """The epoch of each position, and its place among this stage's samples of that epoch."""
        skipped = self.skipped_in(self.first_epoch)
        epochs, places = np.divmod(positions - self.start + skipped, self.epoch_samples)
        return epochs + self.first_epoch, places - skipped * (epochs == 0)

    def epochs_before(self, stop: int) -> Iterator[tuple[int, int]]:
        """Each epoch that begins before the position `stop`, with its first position."""
        epoch, position = self.first_epoch, self.start
        while position < stop:
            yield epoch, position
            position += self.epoch_samples - self.skipped_in(epoch)
            epoch += 1

    def skipped_in(self, epoch: int) -> int:
        """How many samples fewer than a whole epoch this stage has of one."""
        return self.epoch_samples - self.first_samples if epoch == self.first_epoch else 0

    def lanes_in(self, epoch: int, labels: int) -> Lanes:
        if epoch == self.first_epoch and self.first_lanes:
            return self.first_lanes
        return Lanes.of_epoch(labels, self.seq_length)
