"""Worker processes whose death is noticed at once, and that need no `__main__` guard in the caller's script."""

import ctypes
import gc
import os
import signal
import subprocess
import sys
import traceback
from collections.abc import Iterable, Iterator
from multiprocessing.connection import Connection, Pipe, wait
from typing import Any

from megatron_ext.errors import CorpusError, Error

ONE_THREAD = {"TOKENIZERS_PARALLELISM": "false", "RAYON_NUM_THREADS": "1", "FASTOKENS_BPE_THREADS": "1"}
Call = tuple[str, tuple[Any, ...]]


def tune_process() -> None:
    """For a process that only preprocesses: no threads, and glibc keeps each chunk's buffers for the next."""
    os.environ.update(ONE_THREAD)
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(-3, 32 << 20)  # M_MMAP_THRESHOLD
        mallopt(-1, 64 << 20)  # M_TRIM_THRESHOLD


def _serve(connection: Connection, target: Any) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    gc.freeze()  # a collection would otherwise copy the parent's pages
    tune_process()
    try:
        target = target or connection.recv()
        while True:
            method, arguments = connection.recv()
            try:
                for result in getattr(target, method)(*arguments):
                    connection.send(result)
                connection.send(None)
            except (Error, OSError) as error:
                connection.send(error)
            except BaseException:  # a panic in a Rust library is no Exception
                connection.send(RuntimeError(f"a preprocessing worker failed:\n{traceback.format_exc()}"))
    except (EOFError, OSError):
        pass  # the parent is gone


def _can_fork() -> bool:
    """A fork shares the loaded tokenizer, but only a process without other threads forks safely."""
    return os.path.isdir("/proc/self/task") and len(os.listdir("/proc/self/task")) == 1


class Pool:
    def __init__(self, target: Any, workers: int) -> None:
        self._workers: dict[Connection, int] = {}
        self._processes: list[subprocess.Popen[bytes]] = []
        self._target, self._size = target, workers

    def _start(self) -> Connection:
        ours, theirs = Pipe()
        if not _can_fork():
            command = [sys.executable, "-m", __name__, str(theirs.fileno())]
            environment = {**os.environ, "OPENBLAS_NUM_THREADS": "1", "PYTHONPATH": os.pathsep.join(sys.path)}
            self._processes.append(subprocess.Popen(command, pass_fds=[theirs.fileno()], env=environment))
            self._workers[ours] = self._processes[-1].pid
            theirs.close()
            ours.send(self._target)
        elif pid := os.fork():
            self._workers[ours] = pid
            theirs.close()
        else:
            try:
                for connection in (ours, *self._workers):
                    connection.close()
                _serve(theirs, self._target)
            finally:
                os._exit(0)
        return ours

    def run(self, calls: Iterable[Call]) -> Iterator[Any]:
        """All that the calls yield, as it comes. Of several errors, that of the earliest call is raised."""
        busy: dict[Any, int] = {}
        errors: dict[int, BaseException] = {}
        waiting = enumerate(calls)
        try:
            idle = [self._start() for _ in range(self._size)]
            while True:
                while idle and not errors and (call := next(waiting, None)):
                    idle[-1].send(call[1])
                    busy[idle.pop()] = call[0]
                if errors and all(number > min(errors) for number in busy.values()):
                    break
                if not busy:
                    return
                ready: list[Any] = wait(busy)
                for connection in ready:
                    result = connection.recv()
                    if result is not None and not isinstance(result, BaseException):
                        yield result
                        continue
                    number = busy.pop(connection)
                    idle.append(connection)
                    if result is not None:
                        errors[number] = result
        except (EOFError, ConnectionError):
            raise CorpusError(
                "a preprocessing worker was killed, perhaps for lack of memory. Run the same command again: "
                "it goes on from the work that is done."
            ) from None
        finally:
            self._stop()
        raise errors[min(errors)]

    def _stop(self) -> None:
        started = {process.pid: process for process in self._processes}
        for connection, pid in self._workers.items():
            connection.close()
            os.kill(pid, signal.SIGKILL)
            if pid in started:
                started[pid].wait()
            else:
                os.waitpid(pid, 0)


if __name__ == "__main__":
    _serve(Connection(int(sys.argv[1])), None)
