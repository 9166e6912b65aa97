"""The world's time-out: a watchdog for steps, and file work on a thread, so that a slow disk never trips it."""

import faulthandler
import pickle
import secrets
import sys
import threading
import time
from collections.abc import Callable, Iterator
from concurrent import futures
from contextlib import contextmanager, suppress
from typing import Generic, TypeVar

from torch.distributed import PrefixStore, distributed_c10d

from megatron_ext.errors import TrainingError
from megatron_ext.parallel import World

T = TypeVar("T")
Answer = TypeVar("Answer")

STALL_MINUTES = 30
"""Work that shows no progress for this long, or for the world's time-out if that is longer, has hung."""

_LONGEST_PAUSE = 0.25
_STDERR = 2


class Task(Generic[T]):
    """One piece of work on each rank. All methods but `beat` and `join` are collectives.

    Args:
        world: The ranks.
        work: It must use no collective. It is given the task, and calls `beat` as it gets on.
    """

    def __init__(self, world: World, work: Callable[["Task[T]"], T]) -> None:
        self._world = world
        self._future: futures.Future[T] = futures.Future()
        self._last_beat = time.monotonic()
        # The process must be able to end although the disk hangs, and an executor would wait for its threads.
        threading.Thread(target=self._run, args=(work,), name="megatron_ext files", daemon=True).start()

    def _run(self, work: Callable[["Task[T]"], T]) -> None:
        try:
            self._future.set_result(work(self))
        except BaseException as error:
            self._future.set_exception(error)

    def beat(self) -> None:
        """Show that the work has not hung."""
        self._last_beat = time.monotonic()

    def is_done(self) -> bool:
        """Whether it has ended on all ranks, well or not."""
        minutes = max(STALL_MINUTES, self._world.timeout_minutes)
        running = not self._future.done()
        stalled = running and time.monotonic() - self._last_beat > 60 * minutes
        any_running, any_stalled = self._world.maximum([float(running), float(stalled)])
        if any_stalled:
            with self._world.together():
                if stalled:
                    raise TrainingError(f"a file system or a download has not answered for {minutes:g} minutes.")
        return not any_running

    def result(self) -> T:
        """Wait, and return this rank's result. If one rank has failed, all raise."""
        while True:
            self.join(_LONGEST_PAUSE)
            if self.is_done():
                break
        with self._world.together():
            result = self._future.result()
        return result

    def join(self, seconds: float) -> bool:
        """Wait for this rank's work alone. Returns whether it has ended well."""
        futures.wait([self._future], seconds)
        return self._future.done() and self._future.exception() is None


class SaveBarrier:
    """Lets the ranks' threads report to rank 0 once, through torch's key-value store. To make one is a collective.

    A collective on a second thread would need a process group of its own, and would time out behind a slow rank.
    """

    def __init__(self, world: World) -> None:
        self._world = world
        name = world.broadcast_object(secrets.token_hex(8))  # the store may have outlived an earlier job
        self._store = PrefixStore(f"megatron_ext/{name}", distributed_c10d._get_default_store())

    def report(self, report: T, decide: Callable[[list[T]], Answer], on_wait: Callable[[], None]) -> Answer:
        """Rank 0 is given all reports, in the order of the ranks, and all ranks its answer. `decide` must not raise."""
        store = self._store
        store.set(str(self._world.rank), pickle.dumps(report))  # type: ignore[arg-type]
        store.add("reports", 1)
        if self._world.rank == 0:
            _wait_until(lambda: store.add("reports", 0) == self._world.size, on_wait)
            keys = [str(rank) for rank in range(self._world.size)]
            reports = [pickle.loads(store.get(key)) for key in keys]
            store.set("answer", pickle.dumps(decide(reports)))  # type: ignore[arg-type]
        _wait_until(lambda: store.check(["answer"]), on_wait)
        answer: Answer = pickle.loads(store.get("answer"))
        store.delete_key(str(self._world.rank))
        return answer


def _wait_until(condition: Callable[[], bool], on_wait: Callable[[], None]) -> None:
    pause = 0.001
    while not condition():
        on_wait()
        time.sleep(pause)
        pause = min(1.5 * pause, _LONGEST_PAUSE)


@contextmanager
def watchdog(world: World) -> Iterator[None]:
    """If the block outlasts the world's time-out, print every thread's stack and exit."""
    with suppress(OSError, ValueError):  # a notebook's stderr has no descriptor
        faulthandler.dump_traceback_later(world.timeout_minutes * 60, exit=True, file=sys.__stderr__ or _STDERR)
    try:
        yield
    finally:
        faulthandler.cancel_dump_traceback_later()
