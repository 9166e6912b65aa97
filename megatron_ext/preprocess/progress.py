"""The progress bar of a job. One that is over within seconds shows none, and is spared tqdm's import."""

import sys
import time
from typing import TYPE_CHECKING, NoReturn, Self

if TYPE_CHECKING:
    from tqdm import tqdm

_QUIET_SECONDS = 2


class Progress:
    """Counts the bytes of input that are done. Use it in a `with` block."""

    def __init__(self, total: int, shown: bool) -> None:
        self._total = total
        self._shown = shown
        self._done = 0
        self._started = time.monotonic()
        self._bar: tqdm[NoReturn] | None = None

    def add(self, count: int) -> None:
        """So many more are done."""
        self._done += count
        if self._bar is not None:
            self._bar.update(count)
        elif self._shown and time.monotonic() - self._started > _QUIET_SECONDS:
            self._bar = self._open_bar()

    def _open_bar(self) -> "tqdm[NoReturn]":
        from tqdm import tqdm

        class Bar(tqdm):  # type: ignore[type-arg]
            monitor_interval = 0  # its thread would keep the pool from forking

        interval = 0.2 if sys.stderr.isatty() else 30
        return Bar(total=self._total, initial=self._done, unit="B", unit_scale=True, mininterval=interval)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, failure: type[BaseException] | None, *_: object) -> None:
        if self._bar is not None:
            if failure is None:
                self._bar.update(self._total - self._done)
            self._bar.close()
