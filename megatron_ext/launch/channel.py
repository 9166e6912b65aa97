"""A rank's line to the launcher on its node. It carries the rank's output, and one message on how the rank ended."""

import json
import os
import socket
import time
from contextlib import suppress
from typing import Any

VARIABLE = "MEGATRON_EXT_LAUNCHER"


class Channel:
    def __init__(self, path: str) -> None:
        """Connect, and hand the launcher the reading ends of our new stdout and stderr."""
        connection = socket.socket(socket.AF_UNIX, socket.SOCK_STREAM)
        connection.connect(path)
        pipes = [os.pipe(), os.pipe()]
        hello = json.dumps({"rank": int(os.environ["RANK"]), "pid": os.getpid()}).encode().ljust(128)
        socket.send_fds(connection, [hello], [reading for reading, _ in pipes])
        for target, (reading, writing) in enumerate(pipes, 1):
            os.dup2(writing, target)
            os.close(reading)
            os.close(writing)
        # The line must close exactly when this process ends: not as Python shuts down, nor with a forked child.
        self._descriptor: int | None = connection.detach()
        os.register_at_fork(after_in_child=self._drop)

    def _drop(self) -> None:
        if self._descriptor is not None:
            os.close(self._descriptor)
        self._descriptor = None

    def report(self, **fields: Any) -> None:
        if self._descriptor is not None:
            with suppress(OSError), open(self._descriptor, "w", closefd=False) as line:
                print(json.dumps({"time": time.time(), **fields}), file=line)
