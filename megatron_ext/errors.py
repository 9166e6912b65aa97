"""The errors that name a mistake in the user's settings or files."""

from collections.abc import Collection
from numbers import Integral
from typing import TypeVar

Choice = TypeVar("Choice", bound=str)


class Error(Exception):
    """Base class. The command line prints these without a traceback."""

    newer_format = False  # the file is from a later release, and must not be treated as damaged
    temporary = False  # nothing is wrong with the settings or files, and the same command may succeed


class ConfigError(Error, ValueError):
    """A setting is impossible, or contradicts another."""


class CorpusError(Error, ValueError):
    """A corpus or an input file is missing, damaged or unfit for its use."""


class ResumeError(Error, RuntimeError):
    """A run folder or checkpoint cannot be continued as asked."""


class TrainingError(Error, RuntimeError):
    """A run cannot continue: updates keep being skipped, or a checkpoint cannot be written."""


def whole(name: str, value: object, minimum: int = 1, maximum: int | None = None) -> int:
    """Return `value` as an int, or refuse it."""
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < minimum:
        raise ConfigError(f"{name} must be a whole number of at least {minimum}, not {value!r}.")
    if maximum is not None and int(value) > maximum:
        raise ConfigError(f"{name} must be at most {maximum:,}, not {value!r}.")
    return int(value)


def one_of(name: str, value: str, choices: Collection[Choice]) -> Choice:
    """Return `value` if it is among `choices`, or refuse it."""
    for choice in choices:
        if value == choice:
            return choice
    raise ConfigError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}.")
