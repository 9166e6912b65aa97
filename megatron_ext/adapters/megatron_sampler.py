"""`MegatronSampler`: deals each global batch out to the data-parallel ranks."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray
from torch.utils.data import Sampler

from megatron_ext.adapters.epochs import Epochs, steps_of
from megatron_ext.adapters.padding import PADDING
from megatron_ext.data.permutation import derive, permute
from megatron_ext.errors import ConfigError, whole
from megatron_ext.layout import Layout
from megatron_ext.loading.workers import rank_share


class MegatronSampler(Sampler[list[int]]):
    """The `batch_sampler` of a loader from `add_megatron_sampler`.

    A pass runs from the samples consumed to the end of that epoch, and `len` is that of the next pass. All ranks get
    equally many batches. Padding has the index -1.

    Args:
        epochs: The dataset's size and the global batches.
        micro_batch_size: The samples in one microbatch.
        rank: This data-parallel rank.
        ranks: The data-parallel size.
        repeat: Whether a finished pass moves on to the next epoch. If not, the next pass is the same again.
        seed: Gives each epoch an order of its own. None reads in order.
        whole_share: Serve this rank's whole share of a global batch at once, and not in microbatches.
        record: Whether to fill `served_indices`.

    Attributes:
        epoch: The number of the epoch that the next pass reads, from 0.
        served_indices: In the modes "test" and "predict": the indices of each batch that the latest pass has served.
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
        self.epochs = epochs
        self.micro_batch_size = micro_batch_size
        self.rank = rank
        self.ranks = ranks
        self.repeat = repeat
        self.seed = seed
        self.whole_share = whole_share
        self.record = record
        self.served_indices: list[list[int]] = []
        self.epoch = 0
        self._epoch_start = 0  # the samples consumed before that epoch
        self._consumed = 0  # and before the next pass

    @property
    def round_size(self) -> int:
        """The samples in one microbatch on all ranks together."""
        return self.micro_batch_size * self.ranks

    @property
    def may_pad(self) -> bool:
        """Whether some rank may be served padding. The answer is the same on every rank."""
        if self.epochs.remainder != "keep":
            return self.epochs.remainder == "pad"
        # A rank is padded only if an epoch's last round has fewer samples than there are ranks. That round is what
        # full rounds leave over: of the dataset in a whole epoch, and of the partial batch in a resumed one.
        sample_counts = [self.epochs.size]
        partial = self.epochs.partial_batch(self._epoch_start, self._consumed)
        if partial is not None:
            sample_counts.append(partial.samples)
        return any(0 < samples % self.round_size < self.ranks for samples in sample_counts)

    def seek(self, consumed_samples: int) -> None:
        """Set where the next pass begins.

        Args:
            consumed_samples: The samples that all ranks together have consumed, over all epochs.
        """
        self._consumed = whole("consumed_samples", consumed_samples, 0)
        if self.repeat:
            self.epoch, self._epoch_start = self.epochs.locate(consumed_samples)
            if not self.epochs.is_between_batches(self._epoch_start, consumed_samples):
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

    def __len__(self) -> int:
        length = 0
        for stage in self.epochs.full_batches(self._epoch_start, self._consumed):
            length += steps_of(stage) * self._count_parts(stage.size, stage.size)
        partial = self.epochs.partial_batch(self._epoch_start, self._consumed)
        if partial is not None:
            length += self._count_parts(partial.size, partial.samples)
        return length

    def _count_parts(self, size: int, samples: int) -> int:
        """In how many parts a rank gets a global batch of `size`, of which `samples` are real."""
        if self.whole_share:
            return 1
        if self.epochs.remainder == "pad":
            return size // self.round_size
        return (samples + self.round_size - 1) // self.round_size

    def __iter__(self) -> Iterator[list[int]]:
        epoch = self.epoch
        epoch_start = self._epoch_start
        length = len(self)
        self.served_indices = []
        if length == 0:
            self._move_past(epoch, epoch_start)
            return
        for number, indices in enumerate(self._indices(epoch, epoch_start), 1):
            if self.record:
                self.served_indices.append(indices)
            if number == length:  # before the last batch, as a caller who counts batches never asks for more
                self._move_past(epoch, epoch_start)
            yield indices

    def _move_past(self, epoch: int, epoch_start: int) -> None:
        if self.repeat:
            self.epoch = epoch + 1
            self._epoch_start = self.epochs.end(epoch_start)
            self._consumed = self._epoch_start

    def _indices(self, epoch: int, epoch_start: int) -> Iterator[list[int]]:
        """The dataset's indices for each of this rank's batches, worked out a global batch at a time."""
        for batch in self.epochs.batches(epoch_start, self._consumed):
            parts = self._positions(batch.size, batch.samples)
            positions = np.concatenate(parts)
            indices = np.minimum(batch.offset + positions, self.epochs.size - 1)  # padding lies beyond the end
            if self.seed is not None:
                indices = permute(indices, self.epochs.size, derive(self.seed, epoch))
            indices[positions >= batch.samples] = PADDING
            part_starts = np.cumsum([len(part) for part in parts[:-1]], dtype=int)
            for part in np.split(indices, part_starts):
                yield part.tolist()

    def _positions(self, size: int, samples: int) -> list[NDArray[np.int64]]:
        """This rank's parts of a global batch, as positions in it. Those from `samples` on are padding."""
        in_full_rounds = size
        if self.epochs.remainder != "pad":
            in_full_rounds = samples - samples % self.round_size
        share = rank_share(in_full_rounds, self.micro_batch_size, self.rank, self.ranks)
        parts = list(share.reshape(-1, self.micro_batch_size))
        if in_full_rounds < samples:
            last_part = np.array_split(np.arange(in_full_rounds, samples), self.ranks)[self.rank]
            if len(last_part):
                parts.append(last_part)
            elif not self.whole_share or not parts:  # in place of an empty batch, one sample of padding
                parts.append(np.array([samples]))
        if self.whole_share:
            return [np.concatenate(parts)]
        return parts
