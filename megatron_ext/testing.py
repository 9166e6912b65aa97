"""Run a function on N CPU ranks, under pytest or anywhere else."""

import gc
import multiprocessing
import os
import signal
import sys
import tempfile
import time
import traceback
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from datetime import timedelta
from multiprocessing import forkserver
from multiprocessing.connection import Connection, wait
from multiprocessing.context import ForkServerContext, SpawnContext
from multiprocessing.process import BaseProcess
from typing import Any, TypeVar, cast

import cloudpickle

from megatron_ext.errors import whole
from megatron_ext.installs import CPU_VARIABLE
from megatron_ext.signals import die_with_parent

T = TypeVar("T")

_PRELOAD = (
    "megatron_ext.train.trainer",
    "megatron_ext.mcore.model.gpt",
    "torch._dynamo",
    "torch.distributed.checkpoint",
)
_PRELOAD_IF_IN_USE = ("pytest", "lightning", "megatron.training")
_SERVER_VARIABLES = {CPU_VARIABLE: "1", "OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}


@dataclass(frozen=True)
class _Task:
    """What all ranks of one call are given."""

    work: bytes  # the function and its arguments, pickled by value
    ranks: int
    cpu: bool
    timeout: float
    store: str  # the file through which the ranks meet
    environment: dict[str, str]


@dataclass(frozen=True)
class _Failure:
    """Sent by a rank in place of its result."""

    error: BaseException
    time: float = field(default_factory=time.monotonic)


def run_on_ranks(function: Callable[..., T], ranks: int, *args: Any, timeout: float = 120, cpu: bool = True) -> list[T]:
    """Call `function(*args)` on each rank of a new process group.

    CPU ranks are forked from one shared process that has imported torch and Megatron. So every call after the first
    starts in a fraction of a second, and none leaves state to the next.

    Args:
        function: What each rank runs, with `torch.distributed` initialised. A lambda or a closure will do.
        ranks: How many ranks to start.
        *args: The function's arguments, the same on each rank. They and the results must be picklable.
        timeout: The seconds that the call may take, and any one collective in it.
        cpu: Whether the ranks use the CPU and gloo. If not, each gets a GPU and NCCL. More ranks than GPUs
            share them, which shows whether code is right and not how fast it is.

    Returns:
        The ranks' results, in rank order.

    Raises:
        TimeoutError: Some ranks did not finish in time.
        Exception: The earliest error on any rank, with that rank's traceback as a note.
    """
    ranks = whole("ranks", ranks)
    context = _start_context(cpu)
    work = cloudpickle.dumps((function, args))
    with tempfile.TemporaryDirectory() as folder, ExitStack() as cleanup:
        task = _Task(work, ranks, cpu, timeout, f"{folder}/store", dict(os.environ))
        pipes = []
        for rank in range(ranks):
            receiving, sending = context.Pipe(duplex=False)
            process = context.Process(target=_run_rank, args=(task, rank, sending))
            process.start()
            cleanup.callback(_kill, process)
            sending.close()
            pipes.append(receiving)
        return cast(list[T], _collect(pipes, timeout))


def _start_context(cpu: bool) -> ForkServerContext | SpawnContext:
    if not cpu:
        return multiprocessing.get_context("spawn")
    _start_fork_server()
    return multiprocessing.get_context("forkserver")


def _start_fork_server() -> None:
    """Start the shared process in CPU mode, unless it is running. Our own environment stays as it was."""
    in_use = [name for name in _PRELOAD_IF_IN_USE if name in sys.modules]
    forkserver.set_forkserver_preload([*_PRELOAD, *in_use])
    before = dict(os.environ)
    os.environ.update(_SERVER_VARIABLES)
    try:
        forkserver.ensure_running()
    finally:
        for name in _SERVER_VARIABLES:
            del os.environ[name]
        os.environ.update(before)


def _kill(process: BaseProcess) -> None:
    """Kill a rank, with whatever it started."""
    if process.pid is not None:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
    process.kill()
    process.join()


def _collect(pipes: list[Connection], timeout: float) -> list[object]:
    """Wait for a result on each rank's pipe. The first failure ends the wait."""
    deadline = time.monotonic() + timeout
    waiting = dict(enumerate(pipes))
    results: dict[int, object] = {}
    while waiting:
        ready = wait(list(waiting.values()), max(0, deadline - time.monotonic()))
        if not ready:
            raise TimeoutError(f"ranks {list(waiting)} did not finish within {timeout} seconds.")
        for rank in [rank for rank, pipe in waiting.items() if pipe in ready]:
            results[rank] = _receive(waiting.pop(rank), rank)
        failures = [result for result in results.values() if isinstance(result, _Failure)]
        if failures:
            raise min(failures, key=lambda failure: failure.time).error
    return [results[rank] for rank in range(len(pipes))]


def _receive(pipe: Connection, rank: int) -> object:
    try:
        return cloudpickle.loads(pipe.recv_bytes())
    except EOFError:  # it counts as the earliest failure, as the others' errors follow from it
        return _Failure(RuntimeError(f"rank {rank} died without a result."), time=0.0)


def _run_rank(task: _Task, rank: int, pipe: Connection) -> None:
    """The whole life of a rank's process."""
    os.setpgid(0, 0)
    die_with_parent()
    multiprocessing.set_start_method(None, force=True)  # loader workers start as they would in a real job
    gc.freeze()  # or each collection would walk, and so copy, all that the server imported
    _set_environment(task, rank)
    try:
        _join_group(task, rank)
        function, args = cloudpickle.loads(task.work)
        message = cloudpickle.dumps(function(*args))
    except BaseException as error:
        message = _pickled_failure(error, rank)
    sys.stdout.flush()
    pipe.send_bytes(message)
    time.sleep(task.timeout)  # leaving early would break the collectives that other ranks are finishing


def _set_environment(task: _Task, rank: int) -> None:
    """The caller's present variables in place of the server's, and those that torchrun would set."""
    os.environ.clear()
    os.environ.update(task.environment)
    os.environ[CPU_VARIABLE] = str(int(task.cpu))
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank))
    os.environ.update(WORLD_SIZE=str(task.ranks), LOCAL_WORLD_SIZE=str(task.ranks))


def _join_group(task: _Task, rank: int) -> None:
    import torch
    import torch.distributed as dist

    if task.cpu:
        backend = "gloo"
        torch.set_num_threads(1)
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    else:
        backend = "nccl"
        cards = torch.cuda.device_count()
        if 0 < cards < task.ranks:  # NCCL takes one rank for each card of a host, so each rank passes for a host
            os.environ.update(LOCAL_RANK=str(rank % cards), NCCL_HOSTID=f"rank-{rank}", NCCL_SOCKET_IFNAME="lo")
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    timeout = timedelta(seconds=task.timeout)
    dist.init_process_group(backend, f"file://{task.store}", timeout, world_size=task.ranks, rank=rank)


def _pickled_failure(error: BaseException, rank: int) -> bytes:
    """The error itself if it survives pickling, and else its traceback in a RuntimeError."""
    note = f"On rank {rank}:\n{traceback.format_exc()}"
    error.add_note(note)
    try:
        message: bytes = cloudpickle.dumps(_Failure(error))
        cloudpickle.loads(message)
    except Exception:
        message = cloudpickle.dumps(_Failure(RuntimeError(note)))
    return message
