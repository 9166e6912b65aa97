"""The launcher's view of one rank: its output, its log, and how it ended."""

import json
import os
import re
import signal
import socket
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from megatron_ext.signals import FAILED

_LOST_PEER = re.compile(r"Connection (closed|reset) by peer|Broken pipe|remote process exited|Failed to recv")
_TIMED_OUT = re.compile(r"timed out|timeout", re.IGNORECASE)
_DYING_OF_A_TIMEOUT = re.compile(rb"Timeout \(\d+:\d\d:|collective operation timeout")  # faulthandler; NCCL's watchdog


class Rank:
    def __init__(self, connection: socket.socket, logs: Path) -> None:
        hello, self.pipes, _, _ = socket.recv_fds(connection, 128, 2)
        about = json.loads(hello)
        self.number: int = about["rank"]
        self.pid: int = about["pid"]
        self.connection, self.log_path, self.alive = connection, logs / f"rank-{self.number}.log", True
        self.report: dict[str, Any] | None = None
        self._message, self._ran_out_of_time = b"", False
        self._unfinished = dict.fromkeys(self.pipes, b"")
        self.log(f"--- rank {self.number}, process {self.pid} on {socket.gethostname()}, {time.ctime()}\n".encode())

    def log(self, data: bytes) -> None:
        with suppress(OSError), self.log_path.open("ab") as file:  # a full disk must not end the job from here
            file.write(data)

    def pass_on(self, pipe: int) -> bool:
        """Copy output to the log, and whole lines of it to the console. False at its end."""
        data = os.read(pipe, 1 << 16)
        self.log(data)
        text = self._unfinished[pipe] + data
        self._ran_out_of_time |= bool(_DYING_OF_A_TIMEOUT.search(text))
        end = max(text.rfind(b"\n"), text.rfind(b"\r")) + 1 if data else len(text)
        self._unfinished[pipe] = text[end:]
        with suppress(OSError):
            console = sys.stdout if pipe == self.pipes[0] else sys.stderr
            console.write(text[:end].decode(errors="replace"))
            console.flush()
        return bool(data)

    def listen(self) -> bool:
        """Read from the rank's line. False once the rank is gone."""
        try:
            data = self.connection.recv(1 << 16)
        except OSError:
            data = b""
        self._message += data
        if self.report is None and self._message.endswith(b"\n"):
            self.report = json.loads(self._message)
            self.log(f"{self.report.get('details', '')}".encode())
        if not data:
            self.send(signal.SIGKILL, group=True)  # whatever it started
            self.alive = False
            self.report = self.report or {"time": time.time(), "status": FAILED, "error": _SILENT}
        return self.alive

    @property
    def _error(self) -> str:
        return str(self.report.get("error", "")) if self.report else ""

    @property
    def failed(self) -> bool:
        return bool(self._error)

    @property
    def silent(self) -> bool:
        return self._error == _SILENT

    @property
    def lost_peer(self) -> bool:
        """Its error is the effect of another rank's."""
        return bool(_LOST_PEER.search(self._error))

    @property
    def timed_out(self) -> bool:
        """It failed by waiting, so the cause may be a rank that still hangs."""
        return self._ran_out_of_time or bool(_TIMED_OUT.search(self._error))

    def send(self, number: int, group: bool = False) -> None:
        if self.alive:
            with suppress(ProcessLookupError, PermissionError):
                (os.killpg if group else os.kill)(self.pid, number)  # torchrun makes each rank lead a process group


_SILENT = (
    "It ended without a Python error: it was killed, crashed, or ran into the time-out (then its log has stack traces)."
)
