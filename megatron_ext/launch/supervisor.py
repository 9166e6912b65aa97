"""Running torchrun on this node: logs, stop signals, the first real error, and an exit status that means something."""

import os
import selectors
import signal
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, suppress
from pathlib import Path

from megatron_ext import signals
from megatron_ext.launch import channel, slurm
from megatron_ext.launch.peers import Ending, Peers
from megatron_ext.launch.ranks import Rank
from megatron_ext.launch.torchrun import Job

_GRACE_SECONDS = 3  # after a failure, for the other ranks to report or print their stacks


def _say(message: str) -> None:
    print(f"megatron-ext: {message}", file=sys.stderr, flush=True)


def _prepare_torchrun() -> None:
    signals.die_with_parent()
    for number in signals.STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)


class Supervisor:
    def __init__(self, job: Job, logs: Path) -> None:
        self.job, self.logs = job, logs
        self._torchrun_log = logs / f"torchrun-node-{job.nodes.rank}.log"
        self._selector = selectors.DefaultSelector()
        self._ranks: list[Rank] = []  # of the current attempt
        self._peers = Peers(job.nodes, job.nproc if job.max_restarts else None)
        self._signals: list[int] = []
        self._told: set[int] = set()
        self._failed_at: float | None = None
        self._heard_at: float | None = None
        self._asked_for_stacks = False

    def run(self) -> int:
        command = self.job.command()
        with ExitStack() as stack:
            long_path = len(tempfile.gettempdir()) > 60  # a socket's path has 107 bytes at most
            path = stack.enter_context(tempfile.TemporaryDirectory(dir="/tmp" if long_path else None)) + "/ranks"
            server = stack.enter_context(socket.socket(socket.AF_UNIX, socket.SOCK_STREAM))
            server.bind(path)
            server.listen(self.job.nproc)
            self._selector.register(server, selectors.EVENT_READ)
            for number in signals.STOP_SIGNALS:
                stack.callback(signal.signal, number, signal.signal(number, lambda n, _: self._signals.append(n)))
            inherited = {name: value for name, value in os.environ.items() if not name.startswith("PET_")}
            ours = {channel.VARIABLE: path, signals.STARTED_VARIABLE: str(time.time())}
            torchrun = subprocess.Popen(
                command.words,
                env={**inherited, **command.environment, **ours},
                stdout=stack.enter_context(self._torchrun_log.open("ab")),
                stderr=subprocess.STDOUT,
                start_new_session=True,
                preexec_fn=_prepare_torchrun,
            )
            try:
                self._peers.start()
                while torchrun.poll() is None and self._attend():
                    self._read(server, 0.05)
            finally:
                torchrun.kill()
                torchrun.wait()
                self._kill_ranks()
                deadline = time.monotonic() + _GRACE_SECONDS
                while len(self._selector.get_map()) > 1 and time.monotonic() < deadline:
                    self._read(server, 0.05)
            return self._status(torchrun.returncode)

    def _read(self, server: socket.socket, seconds: float) -> None:
        for key, _ in self._selector.select(seconds):
            if key.fileobj is server:
                self._admit(server.accept()[0])
            elif not (key.data.pass_on(key.fd) if isinstance(key.fileobj, int) else key.data.listen()):
                self._selector.unregister(key.fileobj)
                os.close(key.fd) if isinstance(key.fileobj, int) else key.data.connection.close()

    def _admit(self, connection: socket.socket) -> None:
        try:
            rank = Rank(connection, self.logs)
        except (ValueError, OSError):  # it was killed as it connected
            connection.close()
            return
        if any(other.number == rank.number for other in self._ranks) or (self._failed_at and self._all_gone()):
            _say("\n".join(filter(None, [self._failure_text(), "restarting the job"])))
            self._ranks, self._failed_at, self._asked_for_stacks = [], None, False
        self._ranks.append(rank)
        self._selector.register(connection, selectors.EVENT_READ, rank)
        for pipe in rank.pipes:
            self._selector.register(pipe, selectors.EVENT_READ, rank)

    def _all_gone(self) -> bool:
        return self.job.max_restarts > 0 and not any(rank.alive for rank in self._ranks)

    def _attend(self) -> bool:
        """Pass on stop requests and follow up failures. False ends the job now."""
        if self._signals:
            if not self._ranks or self._signals.count(signal.SIGINT) > 1:
                return False
            if not self._told:
                _say(f"{signal.Signals(self._signals[0]).name}: the ranks will save and stop (Ctrl-C twice kills them)")
            for rank in (rank for rank in self._ranks if rank.pid not in self._told):
                self._told.add(rank.pid)
                rank.send(signal.SIGTERM)
        if self._peers.ending:
            self._heard_at = self._heard_at or time.monotonic()
            if time.monotonic() - self._heard_at > _GRACE_SECONDS:  # the ranks here may have their own to say
                return False
        if (first := self._first_failure()) is None or first.report is None:
            return True
        self._failed_at = self._failed_at or time.monotonic()
        if first.timed_out and not self._asked_for_stacks:
            self._asked_for_stacks = True
            for rank in self._ranks:
                rank.send(signal.SIGUSR2)
        if time.monotonic() - self._failed_at < _GRACE_SECONDS and any(rank.alive for rank in self._ranks):
            return True
        if self._signals or first.report.get("final") or not self.job.max_restarts:
            return False
        self._kill_ranks()
        return True

    def _kill_ranks(self) -> None:
        for rank in self._ranks:
            rank.send(signal.SIGKILL, group=True)
            rank.send(signal.SIGKILL)

    def _first_failure(self) -> Rank | None:
        """The earliest cause. Lost connections are effects, and so are the deaths that follow a real error."""

        def order(rank: Rank) -> tuple[int, float]:
            return 2 if rank.lost_peer else int(rank.silent), (rank.report or {})["time"]

        return min((rank for rank in self._ranks if rank.failed), key=order, default=None)

    def _failure_text(self) -> str | None:
        if not (first := self._first_failure()) or not first.report:
            return None
        elsewhere = self.job.nodes.count > 1 and first.lost_peer
        hint = "\nThat is a lost connection: look for the cause on another node." if elsewhere else ""
        return f"rank {first.number} failed first (log: {first.log_path}):\n{first.report['error']}{hint}"

    def _early_ending(self, code: int) -> Ending | None:
        """Why this node's ranks did not all end by themselves, if that is so."""
        first = self._first_failure()
        report = (first.report if first else None) or {}
        if self._signals and (not self._ranks or (first and (first.lost_peer or first.silent))):
            return Ending(signals.STOPPED, "stopped; the ranks ended without reporting a checkpoint")
        if first and first.lost_peer:
            self._peers.wait(2 * _GRACE_SECONDS)
        if text := self._failure_text():
            return Ending(signals.REFUSED if report["status"] == signals.REFUSED else signals.FAILED, text)
        if not code:
            return None
        lines = self._torchrun_log.read_text(errors="replace").splitlines()[-15:]
        return Ending(
            signals.FAILED, "\n".join([f"torchrun ended with status {code} (log: {self._torchrun_log}):", *lines])
        )

    def _status(self, code: int) -> int:
        reports = [rank.report for rank in self._ranks if rank.report]
        ending = self._early_ending(code)
        has_cause = any(rank.failed and not rank.silent and not rank.lost_peer for rank in self._ranks)
        if ending and self._peers.ending and not has_cause:
            ending = self._peers.ending
        elif ending and self.job.nodes.count > 1:
            self._peers.announce(ending._replace(reason=f"node {self.job.nodes.rank}: {ending.reason}"))
        if "SLURM_JOB_ID" in os.environ and (ending or not all(report.get("resumable") for report in reports)):
            with suppress(OSError):
                (self.logs / slurm.UNSAVED).touch()
        if ending:
            _say(ending.reason)
            return ending.status
        statuses = {report["status"] for report in reports}
        stopped = signals.STOPPED in statuses or (bool(self._signals) and signals.FINISHED not in statuses)
        return signals.STOPPED if stopped else signals.FINISHED
