"""The launcher's view of its ranks: their output, their logs, and how they ended."""

import os
import re
import signal
import socket
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from enum import IntEnum
from pathlib import Path
from typing import TextIO

import msgspec

from megatron_ext.launch.channel import HELLO_BYTES, Hello, Report
from megatron_ext.signals import FAILED

_READ_BYTES = 1 << 16
_LOST_PEER = re.compile(r"Connection (closed|reset) by peer|Broken pipe|remote process exited|Failed to recv")
_TIMED_OUT = re.compile(r"timed out|timeout", re.IGNORECASE)
_DYING_OF_A_TIMEOUT = re.compile(rb"Timeout \(\d+:\d\d:|collective operation timeout")  # faulthandler; NCCL's watchdog
_NO_REPORT = (
    "It ended without a Python error: it was killed, crashed, or ran into the time-out (then its log has stack traces)."
)


class FailureKind(IntEnum):
    """The ways in which a rank fails. The lower the value, the likelier that it is the cause, and not an effect."""

    ERROR = 0
    """It raised an error of its own."""
    DIED = 1
    """It ended without a report. torchrun kills the other ranks after an error, so this may be an effect."""
    LOST_PEER = 2
    """Its connection to another rank broke, which is always an effect."""


class Output:
    """A rank's stdout or stderr, which is copied to its log, and in whole lines to the launcher's console.

    Attributes:
        pipe: The descriptor to read from.
        shows_timeout: The rank has printed what a process prints as it dies of a time-out.
    """

    def __init__(self, pipe: int, console: TextIO, write_log: Callable[[bytes], None]) -> None:
        self.pipe = pipe
        self.shows_timeout = False
        self._console = console
        self._write_log = write_log
        self._unfinished_line = b""

    def fileno(self) -> int:
        """For `selectors`."""
        return self.pipe

    def read(self) -> bool:
        """Pass on what has arrived. Returns whether more may come."""
        data = os.read(self.pipe, _READ_BYTES)
        self._write_log(data)
        text = self._unfinished_line + data
        if _DYING_OF_A_TIMEOUT.search(text):
            self.shows_timeout = True
        end = len(text)
        if data:
            end = max(text.rfind(b"\n"), text.rfind(b"\r")) + 1  # progress bars end their lines with \r
        self._unfinished_line = text[end:]
        with suppress(OSError):
            self._console.write(text[:end].decode(errors="replace"))
            self._console.flush()
        return bool(data)

    def close(self) -> None:
        """Close the pipe."""
        os.close(self.pipe)


class Rank:
    """The launcher's end of one rank's channel.

    Args:
        connection: A new connection, on which the rank's `Hello` is next.
        logs: The folder for its log.

    Attributes:
        number: Its global rank.
        pid: Its process, which leads a process group of its own.
        log_path: Its log.
        outputs: Its stdout and stderr.
        alive: Its connection is still open.
        report: How it ended, once that is known.
    """

    def __init__(self, connection: socket.socket, logs: Path) -> None:
        message, pipes, _, _ = socket.recv_fds(connection, HELLO_BYTES, 2)
        hello = msgspec.json.decode(message, type=Hello)
        stdout, stderr = pipes
        self.number = hello.rank
        self.pid = hello.pid
        self.log_path = logs / f"rank-{self.number}.log"
        self.outputs = (Output(stdout, sys.stdout, self._write_log), Output(stderr, sys.stderr, self._write_log))
        self.alive = True
        self.report: Report | None = None
        self._connection = connection
        self._received = b""
        heading = f"--- rank {self.number}, process {self.pid} on {socket.gethostname()}, {time.ctime()}\n"
        self._write_log(heading.encode())

    def _write_log(self, data: bytes) -> None:
        with suppress(OSError), self.log_path.open("ab") as file:  # a full disk must not end the job from here
            file.write(data)

    def fileno(self) -> int:
        """For `selectors`."""
        return self._connection.fileno()

    def read(self) -> bool:
        """Read from the rank's connection. Returns whether the rank is still there."""
        try:
            data = self._connection.recv(_READ_BYTES)
        except OSError:
            data = b""
        self._received += data
        if self.report is None and self._received.endswith(b"\n"):
            self.report = msgspec.json.decode(self._received, type=Report)
            self._write_log(self.report.details.encode())
        if not data:
            self._kill_group()  # whatever it started
            self.alive = False
            if self.report is None:
                self.report = Report(status=FAILED, error=_NO_REPORT)
        return self.alive

    def close(self) -> None:
        """Close the connection."""
        self._connection.close()

    def failure(self) -> "Failure | None":
        """How it failed, if it has."""
        if self.report is None or not self.report.error:
            return None
        if self.report.error == _NO_REPORT:
            return Failure(self, self.report, FailureKind.DIED)
        if _LOST_PEER.search(self.report.error):
            return Failure(self, self.report, FailureKind.LOST_PEER)
        return Failure(self, self.report, FailureKind.ERROR)

    def send_signal(self, number: signal.Signals) -> None:
        """Signal the rank's own process, if it is alive."""
        if self.alive:
            with suppress(ProcessLookupError, PermissionError):
                os.kill(self.pid, number)

    def kill(self) -> None:
        """Kill the rank, with whatever it started."""
        self._kill_group()
        self.send_signal(signal.SIGKILL)

    def _kill_group(self) -> None:
        if self.alive:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self.pid, signal.SIGKILL)


@dataclass(frozen=True)
class Failure:
    """A rank that has failed, with its report."""

    rank: Rank
    report: Report
    kind: FailureKind

    @property
    def timed_out(self) -> bool:
        """It failed by waiting, so the cause may be a rank that still hangs."""
        if any(output.shows_timeout for output in self.rank.outputs):
            return True
        return _TIMED_OUT.search(self.report.error) is not None


@dataclass
class Attempt:
    """This node's ranks, from one start of the job to its end or restart.

    Attributes:
        ranks: Those that have connected so far.
        failed_at: When the launcher first saw a failure, by `time.monotonic`.
        asked_for_stacks: The ranks have been asked to print their stacks.
    """

    ranks: list[Rank] = field(default_factory=list)
    failed_at: float | None = None
    asked_for_stacks: bool = False

    @property
    def alive(self) -> bool:
        """Whether any rank is still running."""
        return any(rank.alive for rank in self.ranks)

    def reports(self) -> list[Report]:
        """The reports of the ranks that have ended."""
        return [rank.report for rank in self.ranks if rank.report is not None]

    def first_failure(self) -> Failure | None:
        """The likeliest cause: the earliest failure of the most telling kind."""
        failures = filter(None, (rank.failure() for rank in self.ranks))
        return min(failures, key=lambda failure: (failure.kind, failure.report.time), default=None)

    def ask_for_stacks(self) -> None:
        """Have each living rank print the stacks of its threads, once."""
        if not self.asked_for_stacks:
            self.asked_for_stacks = True
            for rank in self.ranks:
                rank.send_signal(signal.SIGUSR2)

    def kill(self) -> None:
        """Kill all ranks."""
        for rank in self.ranks:
            rank.kill()
