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
from contextlib import suppress
from datetime import timedelta
from multiprocessing.connection import Connection, wait
from typing import Any, TypeVar

import cloudpickle

from megatron_ext.errors import whole
from megatron_ext.installs import CPU_VARIABLE
from megatron_ext.signals import die_with_parent

T = TypeVar("T")
_PRELOAD = [
    "megatron_ext.train.trainer",
    "megatron_ext.mcore.model.gpt",
    "torch._dynamo",
    "torch.distributed.checkpoint",
]
_PRELOAD_IF_IN_USE = ("pytest", "lightning", "megatron.training")


def run_on_ranks(function: Callable[..., T], ranks: int, *args: Any, timeout: float = 120, cpu: bool = True) -> list[T]:
    """Call `function(*args)` on each rank of a gloo group, and return the results in rank order.

    The first error is raised here, with its rank's traceback. All calls fork their ranks from one shared process that
    has imported torch and Megatron, so a call starts in a fraction of a second and leaves no state to the next.
    With `cpu=False`, each rank gets a GPU and NCCL.
    """
    context = multiprocessing.get_context("forkserver" if cpu else "spawn")
    if cpu:
        _start_server()
    work, processes, pipes = cloudpickle.dumps((function, args)), [], {}
    with tempfile.TemporaryDirectory() as folder:
        try:
            for rank in range(whole("ranks", ranks)):
                ours, theirs = context.Pipe(duplex=False)
                environment = {**os.environ, CPU_VARIABLE: str(int(cpu)), "WORLD_SIZE": str(ranks)}
                environment |= {"RANK": str(rank), "LOCAL_RANK": str(rank), "LOCAL_WORLD_SIZE": str(ranks)}
                process = context.Process(target=_rank, args=(work, environment, f"{folder}/store", timeout, theirs))  # type: ignore[attr-defined]
                process.start()
                theirs.close()
                processes.append(process)
                pipes[ours] = rank
            return _collect(pipes, timeout)
        finally:
            for process in processes:
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)  # with whatever it started
                process.kill()
                process.join()


def _start_server() -> None:
    from multiprocessing import forkserver

    forkserver.set_forkserver_preload([*_PRELOAD, *(name for name in _PRELOAD_IF_IN_USE if name in sys.modules)])
    before, settings = dict(os.environ), {CPU_VARIABLE: "1", "OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
    os.environ.update(settings)
    try:
        forkserver.ensure_running()
    finally:
        for name in settings:
            os.environ.pop(name)
        os.environ.update(before)


def _collect(pipes: dict[Any, int], timeout: float) -> list[Any]:
    results: dict[int, Any] = {}
    deadline = time.monotonic() + timeout
    while waiting := [pipe for pipe, rank in pipes.items() if rank not in results]:
        if not (ready := wait(waiting, max(0, deadline - time.monotonic()))):
            raise TimeoutError(f"ranks {[pipes[pipe] for pipe in waiting]} did not finish within {timeout} seconds.")
        failures = []
        for pipe in ready:
            try:
                failed_at, results[pipes[pipe]] = cloudpickle.loads(pipe.recv_bytes())  # type: ignore[union-attr]
            except EOFError:
                failed_at, results[pipes[pipe]] = 0.0, RuntimeError(f"rank {pipes[pipe]} died without a result.")
            if failed_at is not None:
                failures.append((failed_at, pipes[pipe]))
        if failures:
            raise results[min(failures)[1]]
    return [results[rank] for rank in sorted(results)]


def _rank(work: bytes, environment: dict[str, str], store: str, timeout: float, pipe: Connection) -> None:
    os.setpgid(0, 0)
    die_with_parent()
    multiprocessing.set_start_method(None, force=True)  # loader workers start as they would in a real job
    gc.freeze()  # or each collection would walk, and so copy, all that the server imported
    os.environ.clear()
    os.environ.update(environment)
    rank, size, cpu = int(environment["RANK"]), int(environment["WORLD_SIZE"]), environment[CPU_VARIABLE] == "1"
    try:
        import torch
        import torch.distributed as dist

        if cpu:
            torch.set_num_threads(1)
            os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
        else:
            torch.cuda.set_device(rank)
        limit = timedelta(seconds=timeout)
        dist.init_process_group("gloo" if cpu else "nccl", f"file://{store}", limit, size, rank)
        function, args = cloudpickle.loads(work)
        message = cloudpickle.dumps((None, function(*args)))
    except BaseException as error:
        error.add_note(f"On rank {rank}:\n{traceback.format_exc()}")
        try:
            cloudpickle.loads(message := cloudpickle.dumps((time.monotonic(), error)))
        except Exception:
            message = cloudpickle.dumps((time.monotonic(), RuntimeError(error.__notes__[-1])))
    sys.stdout.flush()
    pipe.send_bytes(message)
    time.sleep(timeout)  # leaving early would break the collectives that other ranks are finishing
