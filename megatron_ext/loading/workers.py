"""Reading a rank's share of each global batch, ahead of time, in workers that outlast a stop signal."""

import ctypes
import itertools
import multiprocessing
import multiprocessing.util
import os
import signal
import threading
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from multiprocessing.process import BaseProcess
from typing import Literal, NamedTuple, TypeAlias, TypeVar

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset

from megatron_ext.corpus.pair import Ints
from megatron_ext.data.source import Rows, SampleReader
from megatron_ext.errors import CorpusError, Error
from megatron_ext.loading.buffers import BatchBuffer
from megatron_ext.signals import STOP_SIGNALS, die_with_parent

T = TypeVar("T")
StartMethod: TypeAlias = Literal["fork", "spawn", "forkserver"]

# Each hand-over from a worker costs a millisecond, so small batches travel together, up to these limits.
_ROWS_IN_A_BUNDLE = 256
_BATCHES_IN_A_BUNDLE = 16


class GlobalBatch(NamedTuple):
    """The samples of one step, or of one call in an evaluation, over all ranks.

    Attributes:
        start: The position of its first sample.
        size: Its rows, padding included.
        samples: The rows that hold samples. The rest are padding.
        seq_length: Tokens in each sample.
    """

    start: int
    size: int
    samples: int
    seq_length: int


class Bundle(NamedTuple):
    """The buffers of consecutive batches end to end, and the bytes of each."""

    buffer: torch.Tensor
    sizes: list[int]


def rank_share(size: int, micro_batch_size: int, rank: int, ranks: int) -> Ints:
    """A rank's rows of a global batch, as Megatron deals them: a microbatch to each rank in turn."""
    return np.arange(size).reshape(-1, ranks, micro_batch_size)[:, rank].reshape(-1)


@dataclass
class BatchReader(Dataset[Bundle | Error]):
    """Reads one data-parallel rank's share of global batches. To a `DataLoader`, a list of batches is one index.

    Attributes:
        data_by_seq_length: The data for each sequence length that a batch may have.
        micro_batch_size: The rows that each rank gets in its turn.
        rank: This data-parallel rank.
        ranks: The data-parallel size.
        vocab_size: A token of this value or more is refused. None refuses negative tokens only.
    """

    data_by_seq_length: Mapping[int, SampleReader]
    micro_batch_size: int
    rank: int
    ranks: int
    vocab_size: int | None

    def __getitem__(self, batches: list[GlobalBatch]) -> Bundle | Error:
        try:
            return self._read_bundle(batches)
        except Error as error:
            return error  # raised in a worker, it would arrive wrapped in a traceback

    def read(self, batch: GlobalBatch) -> torch.Tensor:
        """The buffer of one batch, read in this process."""
        return self._read_bundle([batch]).buffer

    def bundles(self, batches: Iterable[GlobalBatch]) -> Iterator[list[GlobalBatch]]:
        """Group small batches of one sequence length. Groups begin small, so that a short run reads little ahead."""
        for _, same_length in itertools.groupby(batches, key=lambda batch: batch.seq_length):
            yield from self._bundles_of_one_length(same_length)

    def _bundles_of_one_length(self, batches: Iterator[GlobalBatch]) -> Iterator[list[GlobalBatch]]:
        served = 0
        for batch in batches:
            count = max(1, min(_ROWS_IN_A_BUNDLE * self.ranks // batch.size, _BATCHES_IN_A_BUNDLE, served // 4))
            yield [batch, *itertools.islice(batches, count - 1)]
            served += count

    def _read_bundle(self, batches: list[GlobalBatch]) -> Bundle:
        """Read batches of one sequence length in a single pass, and write each into its buffer."""
        data = self.data_by_seq_length[batches[0].seq_length]
        positions_by_batch = [self._positions(batch) for batch in batches]
        positions = np.concatenate(positions_by_batch)
        samples = data.read(positions)
        self._check_tokens(data, positions, samples)

        parts = [
            BatchBuffer(batch.size // self.ranks, batch.seq_length, data.dtype.itemsize, data.masks, data.masks_labels)
            for batch in batches
        ]
        sizes = [part.size for part in parts]
        buffer = np.zeros(sum(sizes), np.uint8)
        offset = 0
        row = 0
        for part, size, batch_positions in zip(parts, sizes, positions_by_batch, strict=True):
            part.write(buffer[offset : offset + size], samples.select(row, row + len(batch_positions)))
            offset += size
            row += len(batch_positions)
        return Bundle(torch.from_numpy(buffer), sizes)

    def _positions(self, batch: GlobalBatch) -> Ints:
        """The positions of this rank's samples. Its rows of padding, which come last, have none."""
        rows = rank_share(batch.size, self.micro_batch_size, self.rank, self.ranks)
        positions: Ints = batch.start + rows[rows < batch.samples]
        return positions

    def _check_tokens(self, data: SampleReader, positions: Ints, samples: Rows) -> None:
        """Refuse a token that the model has no embedding for, and name its document."""
        tokens = samples.tokens
        if tokens.dtype.kind == "i" and tokens.min(initial=0) < 0:
            outside = tokens < 0
        elif self.vocab_size is not None and tokens.max(initial=0) >= self.vocab_size:
            outside = tokens.astype(np.int64) >= self.vocab_size
        else:
            return
        row, column = np.argwhere(outside)[0]
        (spans,) = data.documents([positions[row]])
        span_ends = np.cumsum([span.stop - span.start for span in spans])
        span = spans[int(np.searchsorted(span_ends, column, "right"))]
        vocabulary = "whole numbers from 0" if self.vocab_size is None else self.vocab_size
        raise CorpusError(
            f"document {span.document} of {span.source} holds token {tokens[row, column]}, outside the model's "
            f"vocabulary of {vocabulary}. Set the vocabulary size to that of the corpus's tokenizer."
        )


@dataclass(frozen=True)
class Workers:
    """The settings of the processes that read ahead.

    Attributes:
        count: How many there are. With 0, each batch is read in this process when it is needed.
        start_method: How they are started. None is the default of `multiprocessing`.
        pin_memory: Whether buffers arrive in page-locked memory, from which a CUDA device copies in the background.
    """

    count: int
    start_method: StartMethod | None = None
    pin_memory: bool = False

    def read_ahead(self, reader: BatchReader, batches: Iterable[GlobalBatch]) -> Iterator[torch.Tensor]:
        """Start the workers now, and return a buffer for each batch. They end when the iterator ends or is dropped."""
        may_exit = multiprocessing.RawValue(ctypes.c_bool, False)
        loader = DataLoader(
            reader,
            batch_size=None,
            sampler=reader.bundles(batches),
            num_workers=self.count,
            collate_fn=unchanged,
            pin_memory=self.pin_memory,
            worker_init_fn=partial(_set_up_worker, may_exit),
            multiprocessing_context=self.start_method if self.count else None,
            generator=torch.Generator(),  # iter() would otherwise draw from the generator that dropout uses on a CPU
        )
        # A worker inherits the blocked signals, which keeps it safe until it has its handlers.
        blocked_before = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
        try:
            bundles = iter(loader)
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, blocked_before)
        # At exit, multiprocessing ends its children with SIGTERM. This runs before that, and lets them obey.
        multiprocessing.util.Finalize(bundles, setattr, (may_exit, "value", True), exitpriority=10)
        return _buffers_of(bundles)


def unchanged(value: T) -> T:
    """A `collate_fn` that does nothing. Unlike a lambda, it can be sent to a spawned worker."""
    return value


def _buffers_of(bundles: Iterable[Bundle | Error]) -> Iterator[torch.Tensor]:
    for bundle in bundles:
        if isinstance(bundle, Error):
            raise bundle
        yield from bundle.buffer.split(bundle.sizes)


def _set_up_worker(may_exit: ctypes.c_bool, _worker_number: int) -> None:
    """Make a worker ignore stop signals until `may_exit` is set, and end with its trainer.

    Slurm and Ctrl-C signal every process, but the trainer still needs batches to reach its checkpoint.
    """

    def on_signal(*_: object) -> None:
        if may_exit.value:
            os._exit(0)

    die_with_parent()
    trainer = multiprocessing.parent_process()
    if trainer is not None and trainer.pid != os.getppid():  # a fork server stands between
        threading.Thread(target=_exit_after, args=(trainer,), daemon=True).start()
    for number in STOP_SIGNALS:
        signal.signal(number, on_signal)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)


def _exit_after(process: BaseProcess) -> None:
    process.join()
    os._exit(0)
