"""Where a source stands when its samples change their length. This arithmetic is a stored format.

In the order "tokens", an epoch's stream is read from its start to its end, one *window* after the other, and the
samples of each window are shuffled. So all that has been read lies before the end of the present window, and a stage
with another length goes on from there. It leaves out less than a window, which is 1/128 of an epoch.

The other orders shuffle over the whole epoch. Their new stage begins equally far into a new shuffle, and so repeats.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from megatron_ext.corpus.pair import Ints
from megatron_ext.data.arrays import group_by
from megatron_ext.data.permutation import derive, permute

_WINDOWS = 128


@dataclass(frozen=True)
class Stage:
    """Consecutive positions of one source, whose samples have one length. It may begin within an epoch.

    Attributes:
        start: Its first position.
        seq_length: Tokens in its samples.
        epoch_samples: The samples of a whole epoch at that length.
        first_epoch: The epoch in which it begins.
        first_token: The token of that epoch's stream at which it begins.
        first_samples: The samples that are left of that epoch.
        seen: The share of their text that earlier stages have read in the same epoch.
    """

    start: int
    seq_length: int
    epoch_samples: int
    first_epoch: int
    first_token: int
    first_samples: int
    seen: float = 0.0

    def locate(self, positions: Ints) -> tuple[Ints, Ints]:
        """The epoch of each position, and its place among this stage's samples of that epoch."""
        skipped = self.epoch_samples - self.first_samples
        epochs, places = np.divmod(positions - self.start + skipped, self.epoch_samples)
        return epochs + self.first_epoch, places - skipped * (epochs == 0)

    def epochs_before(self, stop: int) -> Iterator[tuple[int, int]]:
        """Each epoch that begins before the position `stop`, with its first position."""
        epoch, position = self.first_epoch, self.start
        while position < stop:
            yield epoch, position
            position += self.samples_in(epoch)
            epoch += 1

    def samples_in(self, epoch: int) -> int:
        return self.first_samples if epoch == self.first_epoch else self.epoch_samples

    def first_token_in(self, epoch: int) -> int:
        return self.first_token if epoch == self.first_epoch else 0

    @property
    def window(self) -> int:
        """The samples in one."""
        return max(1, self.epoch_samples // _WINDOWS)

    def shuffle_in_windows(self, places: Ints, epoch: int, key: int, inverse: bool) -> Ints:
        shuffled = places.copy()
        if self.window > 1:
            for number, indices in group_by(places // self.window):
                first = number * self.window
                size = min(self.window, self.samples_in(epoch) - first)
                window_key = derive(key, self.first_token_in(epoch), number)
                shuffled[indices] = first + permute(places[indices] - first, size, window_key, inverse=inverse)
        return shuffled
