"""Requests to stop: who listens for them in this process, and whether one was honoured."""

import ctypes
import os
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1)
STARTED_VARIABLE = "MEGATRON_EXT_STARTED"  # when the launcher began, for time budgets
FINISHED, FAILED, REFUSED, STOPPED = 0, 1, 2, 75  # exit statuses; 75 is EX_TEMPFAIL, "try again later"


@dataclass
class _State:
    """Signals belong to the process, and so does this."""

    reason: str | None = None
    status: int | None = None  # how the latest run ended: FINISHED, or STOPPED if it should be started again
    resumable: bool = True  # after a stop: starting again would go on, and not begin anew


state = _State()


def launched() -> bool:
    """Whether this process is a rank under `launch`."""
    return STARTED_VARIABLE in os.environ


def note(number: int, _frame: object) -> None:
    state.reason = state.reason or signal.Signals(number).name


@contextmanager
def listening() -> Iterator[None]:
    """Within the block, a stop signal only sets `state.reason`."""
    state.status = None
    numbers = STOP_SIGNALS if threading.current_thread() is threading.main_thread() else ()
    before = {number: signal.signal(number, note) for number in numbers}
    try:
        yield
    finally:
        state.reason = None
        leaving = state.status == STOPPED and launched()  # the signal may come twice
        for number, handler in before.items():
            signal.signal(number, signal.SIG_IGN if leaving else handler or signal.SIG_DFL)


def die_with_parent() -> None:
    """Have Linux kill this process when its parent dies, even by SIGKILL."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(1, signal.SIGKILL)  # PR_SET_PDEATHSIG
