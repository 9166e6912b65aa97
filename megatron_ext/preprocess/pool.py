"""Worker processes whose death is noticed at once, and that need no `__main__` guard in the caller's script.

multiprocessing's pools need that guard wherever they cannot fork, and do not stream a call's results.
"""

import ctypes
import gc
import os
import selectors
import signal
import subprocess
import sys
import traceback
from collections.abc import Callable, Iterable, Iterator
from multiprocessing.connection import Connection, Pipe
from typing import Generic, Self, TypeVar, cast

from megatron_ext.errors import CorpusError, Error
from megatron_ext.preprocess.tokenize.base import ONE_THREAD

Request = TypeVar("Request")
Result = TypeVar("Result")

_LARGEST_BATCH = 8
_BATCHES_FOR_A_WORKER = 3
_M_TRIM_THRESHOLD = -1
_M_TOP_PAD = -2
_M_MMAP_THRESHOLD = -3


def tune_process() -> None:
    """For a process that only preprocesses: no threads, and a heap that grows in large steps and does not shrink."""
    os.environ.update(ONE_THREAD)
    mallopt = getattr(ctypes.CDLL(None), "mallopt", None)
    if mallopt:
        mallopt(_M_TOP_PAD, 16 << 20)
        mallopt(_M_MMAP_THRESHOLD, 32 << 20)
        mallopt(_M_TRIM_THRESHOLD, 64 << 20)


class Pool(Generic[Request, Result]):
    """Hands each request to a free worker. Use it in a `with` block, whose end is that of the workers.

    A worker answers with each result that the handler yields, and then with None or with an exception.

    Args:
        handler: What the workers call. It must pickle, as must requests and results.
        workers: The most processes to start. Each starts when there is work for it.
    """

    def __init__(self, handler: Callable[[Request], Iterator[Result]], workers: int) -> None:
        self._handler = handler
        self.size = workers
        self._idle: list[Connection] = []
        self._answers = selectors.PollSelector()
        self._forked: dict[Connection, int] = {}
        self._spawned: dict[Connection, subprocess.Popen[bytes]] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._stop()

    def run(self, requests: Iterable[Request], workers: int) -> Iterator[Result]:
        """The results as they come. Of several errors, that of the earliest request is raised, and the pool is spent.

        Args:
            requests: The work.
            workers: How many processes it is worth. They start first, as reading the requests may start threads.
        """
        try:
            while len(self._idle) < min(workers, self.size):
                worker = self._fork() if _can_fork() else self._spawn()
                self._idle.append(worker)
                self._answers.register(worker, selectors.EVENT_READ)
            yield from self._dispatch(enumerate(requests))
        except (EOFError, ConnectionError):
            killed = CorpusError(
                "a preprocessing worker was killed, perhaps for lack of memory. Run the same command again: "
                "it continues from the work that is done."
            )
            killed.temporary = True
            raise killed from None

    def _dispatch(self, waiting: Iterator[tuple[int, Request]]) -> Iterator[Result]:
        idle = self._idle
        busy: dict[Connection, int] = {}  # the number of each worker's request
        errors: dict[int, BaseException] = {}
        while True:
            while idle and not errors and (entry := next(waiting, None)):
                number, request = entry
                worker = idle.pop()
                worker.send(request)
                busy[worker] = number
            if errors and all(number > min(errors) for number in busy.values()):
                raise errors[min(errors)]
            if not busy:
                return
            for ready, _ in self._answers.select():
                worker = cast(Connection, ready.fileobj)
                answer = worker.recv()
                if isinstance(answer, BaseException):
                    errors[busy.pop(worker)] = answer
                elif answer is None:
                    del busy[worker]
                    idle.append(worker)
                else:
                    yield answer

    def _fork(self) -> Connection:
        ours, theirs = Pipe()
        pid = os.fork()
        if pid == 0:
            try:
                for connection in (ours, *self._forked, *self._spawned):
                    connection.close()  # or no worker would notice the parent's death
                _serve(theirs, self._handler)
            finally:
                os._exit(0)
        theirs.close()
        self._forked[ours] = pid
        return ours

    def _spawn(self) -> Connection:
        ours, theirs = Pipe()
        command = [sys.executable, "-m", __name__, str(theirs.fileno())]
        environment = {**os.environ, "OPENBLAS_NUM_THREADS": "1", "PYTHONPATH": os.pathsep.join(sys.path)}
        self._spawned[ours] = subprocess.Popen(command, pass_fds=[theirs.fileno()], env=environment)
        theirs.close()
        ours.send(self._handler)
        return ours

    def _stop(self) -> None:
        for connection, pid in self._forked.items():
            connection.close()
            os.kill(pid, signal.SIGKILL)
            os.waitpid(pid, 0)
        for connection, process in self._spawned.items():
            connection.close()
            process.kill()
            process.wait()


def batch_size(items: int, workers: int) -> int:
    """How many items go into one request: several, yet few enough that the workers finish together."""
    return max(1, min(_LARGEST_BATCH, items // (_BATCHES_FOR_A_WORKER * workers)))


def _can_fork() -> bool:
    """A fork shares the loaded tokenizer, but only a process without other threads forks safely."""
    return os.path.isdir("/proc/self/task") and len(os.listdir("/proc/self/task")) == 1


def _serve(parent: Connection, handler: Callable[[Request], Iterator[Result]] | None = None) -> None:
    """A worker's life. One that was not forked is sent its handler first."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    gc.freeze()  # a collection would otherwise copy the parent's pages
    tune_process()
    try:
        handle = handler or parent.recv()
        while True:
            request = parent.recv()
            try:
                for result in handle(request):
                    parent.send(result)
                parent.send(None)
            except (Error, OSError) as error:
                parent.send(error)
            except BaseException:  # a panic in a Rust library is no Exception
                parent.send(RuntimeError(f"a preprocessing worker failed:\n{traceback.format_exc()}"))
    except (EOFError, OSError):
        pass  # the parent is gone


if __name__ == "__main__":
    _serve(Connection(int(sys.argv[1])))
