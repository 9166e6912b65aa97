"""Running the numbered tasks that have no receipt yet."""

import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from tqdm import tqdm

from megatron_ext.errors import CorpusError
from megatron_ext.files import read_record, record_text, write_atomically
from megatron_ext.preprocess import parts, readers
from megatron_ext.preprocess.inputs import Piece
from megatron_ext.preprocess.job import Done, Job
from megatron_ext.preprocess.pool import Call, Pool

VERSION = 1
Tasks = dict[int, list[Piece]]


class _Bar(tqdm):  # type: ignore[type-arg]
    monitor_interval = 0  # its thread would keep the pool from forking


def receipt_path(job: Job, task: int) -> Path:
    return job.folder / f"task-{task:06}.json"


def _expected(job: Job, pieces: list[Piece]) -> dict[str, Any]:
    return {**job.settings, "inputs": [piece._asdict() for piece in pieces]}


def finished_parts(job: Job, task: int, pieces: list[Piece]) -> list[str] | None:
    """The digests of a task's parts, if its receipt holds for these inputs and settings."""
    try:
        receipt = read_record(receipt_path(job, task), "task", VERSION, CorpusError, ("parts", "skipped"))
    except CorpusError:
        return None
    holds = (
        all(receipt.get(key) == value for key, value in _expected(job, pieces).items())
        and (job.options.on_error == "skip" or not receipt["skipped"])
        and all(job.part_path(task, chunk).exists() for chunk in range(len(receipt["parts"])))
    )
    return list(receipt["parts"]) if holds else None


def _is_done(job: Job, task: int, pieces: list[Piece]) -> bool:
    """Parts are read as well: after a power cut, a receipt may be on the disk without them."""
    digests = finished_parts(job, task, pieces)
    found = (parts.read_part(job.part_path(task, chunk)) for chunk in range(len(digests or ())))
    return digests == [part and part[0]["digest"] for part in found]


def _size(pieces: list[Piece]) -> int:
    return sum(piece.stop - piece.start for piece in pieces)


def run_tasks(job: Job, tasks: Tasks, workers: int, say: Callable[[str], None], progress: bool) -> None:
    todo = {task: pieces for task, pieces in tasks.items() if not _is_done(job, task, pieces)}
    if len(todo) < len(tasks):
        say(f"{len(tasks) - len(todo)} of {len(tasks)} tasks are done already")
    if not todo:
        return
    job.tokenizer.prepare()
    # A large file that cannot be cut is read here and dealt out in chunks, unless there are enough for all workers.
    large = {task for task, pieces in todo.items() if _size(pieces) > job.chunk_bytes}
    dealt = large if len(large) < 2 * workers and workers > 1 else set()
    workers = workers if dealt else min(workers, len(todo))
    say(f"Tokenizing with {job.tokenizer.engine}; {len(todo)} tasks on {workers} workers")
    done: dict[int, dict[int, Done]] = {task: {} for task in todo}
    chunk_counts: dict[int, int] = {}

    def sign(task: int) -> None:
        if task in done and len(done[task]) == chunk_counts.get(task):
            results = sorted(done.pop(task).values())
            fields = {"parts": [each.digest for each in results], "skipped": sum(each.skipped for each in results)}
            text = record_text("task", VERSION, {**_expected(job, todo[task]), **fields})
            write_atomically(receipt_path(job, task), text, durable=False)

    def calls() -> Iterator[Call]:
        for task, pieces in todo.items():
            receipt_path(job, task).unlink(missing_ok=True)
            if task not in dealt:
                yield "run_task", (task, pieces)
                continue
            for chunk, blocks in enumerate(readers.chunks(pieces, job.options, job.chunk_bytes)):
                yield "run_chunk", (task, chunk, blocks)
            chunk_counts[task] = chunk + 1
            sign(task)

    total, interval = sum(map(_size, todo.values())), 0.2 if sys.stderr.isatty() else 30
    with _Bar(total=total, unit="B", unit_scale=True, disable=not progress, mininterval=interval) as bar:
        for result in Pool(job, workers).run(calls()):
            if isinstance(result, Done):
                done[result.task][result.chunk] = result
                bar.update(result.progress)
            else:
                chunk_counts[result.task] = result.chunks
            sign(result.task)
        bar.update(total - bar.n)
