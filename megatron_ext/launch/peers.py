"""A line between the launchers of a job, through node 0, so that a node that gives up ends the others at once.

torchrun would have them wait ten minutes for it. The line is a courtesy: a job runs as well without it.
"""

import json
import socket
import threading
import time
from contextlib import suppress
from typing import Any, NamedTuple

from megatron_ext.launch.nodes import Nodes
from megatron_ext.signals import FAILED, REFUSED, STOPPED

_LONGEST = 1 << 16


class Ending(NamedTuple):
    status: int
    reason: str


class Peers:
    """`ranks` must be the same on all nodes, unless it is None."""

    def __init__(self, nodes: Nodes, ranks: int | None) -> None:
        self.ending: Ending | None = None  # the first that any node announced
        self._nodes, self._ranks = nodes, ranks
        self._links: list[socket.socket] = []
        self._lock = threading.RLock()

    def start(self) -> None:
        if self._nodes.count > 1:
            threading.Thread(target=self._connect if self._nodes.rank else self._serve, daemon=True).start()

    def announce(self, ending: Ending) -> None:
        with self._lock:
            if self.ending is None:
                for link in self._links:
                    _send(link, status=ending.status, reason=ending.reason[-_LONGEST // 8 :])
                self.ending = ending

    def wait(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while self._links and self.ending is None and time.monotonic() < deadline:
            time.sleep(0.05)

    def _serve(self) -> None:
        both: dict[str, Any] = {"family": socket.AF_INET6, "dualstack_ipv6": True}
        address = ("", self._nodes.peers_port)
        with (
            suppress(OSError),
            socket.create_server(address, **(both if socket.has_dualstack_ipv6() else {})) as server,
        ):
            while True:
                threading.Thread(target=self._listen, args=(server.accept()[0],), daemon=True).start()

    def _connect(self) -> None:
        while self.ending is None:
            with suppress(OSError):
                link = socket.create_connection((self._nodes.master_addr, self._nodes.peers_port), 5)
                link.settimeout(None)
                _send(link, node=self._nodes.rank, ranks=self._ranks)
                self._listen(link)
            time.sleep(0.5)

    def _listen(self, link: socket.socket) -> None:
        with self._lock:
            self._links.append(link)
        with link, link.makefile("rb") as lines, suppress(OSError, ValueError, KeyError, TypeError):
            while message := json.loads(lines.readline(2 * _LONGEST)):
                self._hear(message)
        with self._lock:
            self._links.remove(link)

    def _hear(self, message: dict[str, Any]) -> None:
        if "node" in message and message["ranks"] != self._ranks:
            reason = (
                f"node {message['node']} differs from node 0. With --max-restarts, all nodes need it and one --nproc."
            )
            self.announce(Ending(REFUSED, reason))
        elif "node" not in message and message["status"] in (FAILED, REFUSED, STOPPED):
            self.announce(Ending(message["status"], str(message["reason"])))


def _send(link: socket.socket, **message: Any) -> None:
    with suppress(OSError):
        link.sendall(json.dumps(message).encode() + b"\n", socket.MSG_DONTWAIT)
