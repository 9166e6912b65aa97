"""Reading a rank's share of each global batch, ahead of time, in workers that outlast a stop signal."""

import itertools
import multiprocessing
import multiprocessing.util
import os
import signal
import threading
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch.utils.data import DataLoader, Dataset

from megatron_ext.data.source import Readable
from megatron_ext.errors import Error
from megatron_ext.loading.batches import Wire
from megatron_ext.signals import STOP_SIGNALS, die_with_parent

_BUNDLE_ROWS = 256


class GlobalBatch(NamedTuple):
    start: int
    size: int
    real: int  # the rest of `size` is padding


def rank_share(size: int, micro_batch_size: int, rank: int, ranks: int) -> NDArray[np.int64]:
    """A rank's places in a global batch, as Megatron deals them: a microbatch to each rank in turn."""
    return np.arange(size).reshape(-1, ranks, micro_batch_size)[:, rank].reshape(-1)


@dataclass
class Shares(Dataset[Any]):
    data: Readable
    micro_batch_size: int
    rank: int
    ranks: int
    vocab_size: int | None

    def __getitem__(self, batches: list[GlobalBatch]) -> tuple[torch.Tensor, list[int]] | Error:
        """One buffer, and the size of each batch's part of it."""
        wire, wanted = Wire.of(self.data), []
        for batch in batches:
            places = rank_share(batch.size, self.micro_batch_size, self.rank, self.ranks)
            wanted.append((batch.start + places[places < batch.real], len(places)))
        try:
            return wire.pack(self.data, wanted, self.vocab_size), [wire.size(rows) for _, rows in wanted]
        except Error as error:
            return error  # raised in a worker, it would arrive wrapped in a traceback

    def bundles(self, batches: Iterable[GlobalBatch]) -> Iterator[list[GlobalBatch]]:
        """Small batches travel together, as each hand-over costs a millisecond. The first goes alone, to start soon."""
        remaining = iter(batches)
        for number, first in enumerate(remaining):
            fit = min(_BUNDLE_ROWS * self.ranks // first.size, 16) if number else 1
            yield [first, *itertools.islice(remaining, max(0, fit - 1))]


def buffers_of(reads: Iterable[Any]) -> Iterator[torch.Tensor]:
    for read in reads:
        if isinstance(read, Error):
            raise read
        yield from read[0].split(read[1])


def read_ahead(
    shares: Shares, batches: Iterable[GlobalBatch], workers: int, context: str | None, pin: bool
) -> Iterator[Any]:
    """Start the workers now, and return their buffers in order."""
    closing = multiprocessing.RawValue("b", 0)
    options: dict[str, Any] = {"multiprocessing_context": context, "worker_init_fn": partial(_set_up, closing)}
    loader = DataLoader(
        shares,
        batch_size=None,
        sampler=shares.bundles(batches),
        num_workers=workers,
        collate_fn=unchanged,
        pin_memory=pin,
        generator=torch.Generator(),  # iter() would otherwise draw from the generator that dropout uses on a CPU
        **(options if workers else {}),
    )
    before = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)  # inherited, until a worker has its handlers
    try:
        iterator = iter(loader)
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)
    multiprocessing.util.Finalize(iterator, setattr, (closing, "value", 1), exitpriority=10)
    return buffers_of(iterator)


def unchanged(buffer: Any) -> Any:
    return buffer


def _set_up(closing: Any, _worker: int) -> None:
    """Slurm and Ctrl-C signal every process, but the trainer still needs batches to reach its checkpoint."""

    def on_signal(*_: object) -> None:
        if closing.value:
            os._exit(0)

    def follow(owner: Any) -> None:
        owner.join()
        os._exit(0)

    die_with_parent()
    if (owner := multiprocessing.parent_process()) and owner.pid != os.getppid():  # a fork server stands between
        threading.Thread(target=follow, args=(owner,), daemon=True).start()
    for number in STOP_SIGNALS:
        signal.signal(number, on_signal)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
