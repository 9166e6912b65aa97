"""Messages for people, through `logging`.

All loggers are children of the logger "megatron_ext". It comes with one handler, so that a script shows progress
without setting anything up. To send the messages elsewhere, replace that handler.
"""

import logging
import sys
from dataclasses import dataclass

NOTE = 25
"""The level of a remark that is no warning, and that must stay out of a command's standard output."""

logging.addLevelName(NOTE, "NOTE")


class _Console(logging.Handler):
    """Progress goes to standard output, and all else to standard error. A warning says that it is one."""

    def emit(self, record: logging.LogRecord) -> None:
        text = self.format(record)
        if record.levelno == logging.WARNING:
            text = f"Warning: {text}"
        stream = sys.stdout if record.levelno <= logging.INFO else sys.stderr
        stream.write(text + "\n")  # one write, so that the lines of several processes do not mix
        stream.flush()


def get_logger(module: str) -> logging.Logger:
    """The logger of a module of this package, given its `__name__`."""
    return logging.getLogger(module)


_root = logging.getLogger("megatron_ext")
_root.propagate = False
if not _root.handlers:
    _root.addHandler(_Console())
if _root.level == logging.NOTSET:
    _root.setLevel(logging.INFO)


@dataclass(frozen=True)
class Console:
    """Silent on every rank but the first. If it is `quiet`, only notes and warnings get through."""

    rank: int
    quiet: bool = False

    def info(self, message: str) -> None:
        if not self.quiet:
            self._say(logging.INFO, message)

    def note(self, message: str) -> None:
        self._say(NOTE, message)

    def warning(self, message: str) -> None:
        self._say(logging.WARNING, message)

    def _say(self, level: int, message: str) -> None:
        if self.rank == 0:
            get_logger("megatron_ext.train").log(level, message)
