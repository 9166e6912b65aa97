"""`metrics.jsonl`: one JSON object for each step, and one for each evaluation of each set.

JSON has no NaN or infinity, so such a value is stored as null, and read as None.
"""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import TypeAlias

import msgspec
from msgspec import UNSET, UnsetType

from megatron_ext.errors import ResumeError

NAME = "metrics.jsonl"


class OptimizerRow(msgspec.Struct):
    """One of several optimizers in a step."""

    grad_norm: float | None
    skipped: str | None


class StepRow(msgspec.Struct):
    """A step. `StepResult` explains the fields."""

    step: int
    consumed_samples: int | None = None
    batch_size: int | None = None
    loss: float | None = None
    grad_norm: float | None = None
    lr: float | None = None
    skipped: str | None = None
    tokens_per_second: float | None = None
    data_wait_seconds: float | None = None
    optimizers: dict[str, OptimizerRow] | UnsetType = UNSET
    metrics: dict[str, float | None] | UnsetType = UNSET


class EvaluationRow(msgspec.Struct):
    """The evaluation of one validation or test set after a step."""

    step: int
    set: str
    valid_loss: float | None = None
    valid_tokens: int | None = None
    perplexity: float | None = None
    metrics: dict[str, float | None] | UnsetType = UNSET


Row: TypeAlias = StepRow | EvaluationRow


class _Kind(msgspec.Struct):
    """The field that tells the two kinds of row apart."""

    set: str | None = None


def read(folder: Path) -> Iterator[Row]:
    """The rows of a run folder in order, one at a time."""
    path = folder / NAME
    if not path.is_file():
        raise ResumeError(f"{folder} is not a run folder: it has no {NAME}.")
    return (row for row, _ in _rows_and_ends(path))


class MetricsLog:
    """The file, open for appending."""

    def __init__(self, folder: Path, step: int) -> None:
        """Open the log of a run that goes on after `step`. Later rows are dropped: those steps will run again."""
        path = folder / NAME
        path.touch()
        kept_bytes = 0
        for row, end in _rows_and_ends(path):
            if row.step > step:
                break
            kept_bytes = end
        os.truncate(path, kept_bytes)
        self._file = path.open("ab+", buffering=0)
        if kept_bytes and os.pread(self._file.fileno(), 1, kept_bytes - 1) != b"\n":
            self._file.write(b"\n")

    def write(self, row: Row) -> None:
        unwritten = msgspec.json.format(msgspec.json.encode(row), indent=0) + b"\n"
        while unwritten:
            unwritten = unwritten[self._file.write(unwritten) :]

    def sync(self) -> None:
        os.fsync(self._file.fileno())

    def close(self) -> None:
        self._file.close()


def _rows_and_ends(path: Path) -> Iterator[tuple[Row, int]]:
    """Each row, and the byte at which it ends. A last line that a kill cut off is no error."""
    with path.open("rb") as file:
        end = 0
        for number, line in enumerate(file, 1):
            end += len(line)
            if not line.strip():
                continue
            try:
                row = _parse(line)
            except (msgspec.DecodeError, UnicodeError, RecursionError):
                if not line.endswith(b"\n"):
                    return
                raise ResumeError(
                    f"{path}, line {number}, is not a record of a step. Mend or remove that line."
                ) from None
            yield row, end


def _parse(line: bytes) -> Row:
    if msgspec.json.decode(line, type=_Kind).set is None:
        return msgspec.json.decode(line, type=StepRow)
    return msgspec.json.decode(line, type=EvaluationRow)
