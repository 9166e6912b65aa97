"""Work in forked processes, each used once. They share this one's imports, which take longer than the work."""

import gc
import logging
import multiprocessing
import os
import sys
import traceback
import warnings
from collections.abc import Callable, Sequence
from multiprocessing.connection import Connection
from typing import TypeVar

import torch

from megatron_ext.errors import Error, TrainingError
from megatron_ext.signals import die_with_parent

T = TypeVar("T")

_MOST_AT_ONCE = 8
_USUAL_THRESHOLD = 700


def run_apart(works: Sequence[Callable[[], T]]) -> list[T]:
    """The result of each. The first error is raised here."""
    at_once = min(_MOST_AT_ONCE, len(os.sched_getaffinity(0)))
    results: list[T] = []
    for start in range(0, len(works), at_once):
        results += _run_together(works[start : start + at_once])
    return results


def _run_together(works: Sequence[Callable[[], T]]) -> list[T]:
    context = multiprocessing.get_context("fork")
    started = []
    try:
        for work in works:
            receiving, sending = context.Pipe(duplex=False)
            process = context.Process(target=_work_and_answer, args=(work, sending))
            process.start()
            sending.close()
            started.append((process, receiving))
        return [_answer_from(pipe) for _, pipe in started]
    finally:
        for process, _ in started:
            process.kill()
            process.join()


def _answer_from(pipe: Connection) -> T:  # type: ignore[type-var]
    try:
        answer = pipe.recv()
    except EOFError:
        raise TrainingError("a process of the rehearsal has died without a result.") from None
    if isinstance(answer, Error):
        raise answer
    result: T = answer
    return result


def _work_and_answer(work: Callable[[], object], pipe: Connection) -> None:
    """It is silent, as its losses and counts are made up, and so would be its warnings of them."""
    die_with_parent()
    torch.set_num_threads(1)  # if the parent has used OpenMP, a forked child would wait for threads that it lacks
    gc.freeze()
    gc.set_threshold(_USUAL_THRESHOLD)  # a tensor in a cycle lives as long as it would in a real rank
    sys.stdout = sys.stderr
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    try:
        answer = work()
    except Error as error:
        answer = error
    except (Exception, SystemExit):
        answer = TrainingError(f"the job cannot be rehearsed:\n{traceback.format_exc()}")
    pipe.send(answer)
