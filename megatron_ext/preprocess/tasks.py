"""Running the tasks that have no receipt yet on a pool of workers, and writing their receipts."""

import logging
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field

from tqdm import tqdm

from megatron_ext.messages import NOTE, get_logger
from megatron_ext.preprocess.parts import read_part
from megatron_ext.preprocess.pool import Pool
from megatron_ext.preprocess.read.chunks import Task
from megatron_ext.preprocess.receipts import TaskReceipt
from megatron_ext.preprocess.worker import ChunkRequest, ChunkResult, Preprocessor, TaskResult

_log = get_logger(__name__)


def run_tasks(preprocessor: Preprocessor, tasks: list[Task], workers: int, verbose: bool) -> None:
    """Make the parts and the receipt of each task that lacks them.

    Args:
        preprocessor: The settings, and the work itself.
        tasks: All tasks, or one machine's share.
        workers: The most processes to start.
        verbose: Whether to show messages and a progress bar.
    """
    level = message_level(verbose)
    pending = [task for task in tasks if not _is_finished(preprocessor, task)]
    if len(pending) < len(tasks):
        _log.log(level, "%d of %d tasks are done already", len(tasks) - len(pending), len(tasks))
    if not pending:
        return
    tokenizer = preprocessor.encoder.tokenizer
    tokenizer.prepare()
    read_here = _tasks_to_read_here(pending, preprocessor.chunk_bytes, workers)
    if not read_here:
        workers = min(workers, len(pending))
    _log.log(level, "Tokenizing with %s; %d tasks on %d workers", tokenizer.engine, len(pending), workers)

    tracker = _Tracker(preprocessor, pending)
    total = sum(task.size for task in pending)
    interval = 0.2 if sys.stderr.isatty() else 30
    with _ProgressBar(total=total, unit="B", unit_scale=True, disable=not verbose, mininterval=interval) as bar:
        requests = _requests(preprocessor, pending, read_here, tracker)
        for result in Pool(preprocessor.handle, workers).run(requests):
            tracker.add(result)
            if isinstance(result, ChunkResult):
                bar.update(result.file_bytes)
        bar.update(total - bar.n)


def message_level(verbose: bool) -> int:
    """The level at which a job logs what it does."""
    return NOTE if verbose else logging.DEBUG


def _is_finished(preprocessor: Preprocessor, task: Task) -> bool:
    """The parts are read as well: after a power cut, a receipt may be on the disk without them."""
    receipt = preprocessor.valid_receipt(task)
    if receipt is None:
        return False
    for chunk, digest in enumerate(receipt.parts):
        part = read_part(preprocessor.part_path(task.number, chunk))
        if part is None or part.record.digest != digest:
            return False
    return True


def _tasks_to_read_here(tasks: list[Task], chunk_bytes: int, workers: int) -> set[int]:
    """The large files that cannot be cut, if they are too few to keep all workers busy.

    This process then reads them, and hands their chunks to whichever worker is free.
    """
    large = {task.number for task in tasks if task.size > chunk_bytes}
    if workers > 1 and len(large) < 2 * workers:
        return large
    return set()


@dataclass
class _OpenTask:
    task: Task
    results: dict[int, ChunkResult] = field(default_factory=dict)
    chunks: int | None = None
    """Unknown until the task is read to its end."""


class _Tracker:
    """Gathers results, which come in any order, and writes a task's receipt once it has them all."""

    def __init__(self, preprocessor: Preprocessor, tasks: list[Task]) -> None:
        self._preprocessor = preprocessor
        self._open = {task.number: _OpenTask(task) for task in tasks}

    def add(self, result: ChunkResult | TaskResult) -> None:
        state = self._open[result.task]
        if isinstance(result, ChunkResult):
            state.results[result.number] = result
        else:
            state.chunks = result.chunks
        if len(state.results) == state.chunks:
            self._write_receipt(self._open.pop(result.task))

    def _write_receipt(self, state: _OpenTask) -> None:
        results = [state.results[number] for number in sorted(state.results)]
        settings = self._preprocessor.settings
        receipt = TaskReceipt(
            tokenizer=settings.tokenizer,
            options=settings.options,
            inputs=state.task.ranges,
            parts=[each.digest for each in results],
            skipped=sum(each.skipped for each in results),
        )
        receipt.write(self._preprocessor.receipt_path(state.task.number), durable=False)


def _requests(
    preprocessor: Preprocessor, tasks: list[Task], read_here: set[int], tracker: _Tracker
) -> Iterator[Task | ChunkRequest]:
    for task in tasks:
        preprocessor.receipt_path(task.number).unlink(missing_ok=True)
        if task.number not in read_here:
            yield task
            continue
        chunks = 0
        for request in preprocessor.requests_of(task):
            yield request
            chunks += 1
        tracker.add(TaskResult(task.number, chunks))


class _ProgressBar(tqdm):  # type: ignore[type-arg]
    monitor_interval = 0  # its thread would keep the pool from forking
