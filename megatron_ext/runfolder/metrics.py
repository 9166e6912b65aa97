"""metrics.jsonl: one JSON object for each step, and one for each evaluation of each set."""

import json
import math
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from megatron_ext.errors import ResumeError

NAME = "metrics.jsonl"


def _lines(path: Path) -> Iterator[tuple[dict[str, Any], int]]:
    """Each record, and the byte at which it ends. A last line that a kill cut off is no error."""
    with path.open("rb") as file:
        end = 0
        for number, line in enumerate(file, 1):
            end += len(line)
            if not line.strip():
                continue
            try:
                record = json.loads(line)
                record["step"] + 0
            except (ValueError, KeyError, TypeError):
                if not line.endswith(b"\n"):
                    return
                raise ResumeError(
                    f"{path}, line {number}, is not a record of a step. Mend or remove that line."
                ) from None
            yield record, end


def read(folder: Path) -> list[dict[str, Any]]:
    if not (folder / NAME).is_file():
        raise ResumeError(f"{folder} is not a run folder: it has no {NAME}.")
    return [record for record, _ in _lines(folder / NAME)]


def _finite(value: Any) -> Any:
    """JSON has no NaN or infinity; they become null."""
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    return None if isinstance(value, float) and not math.isfinite(value) else value


class MetricsLog:
    def __init__(self, folder: Path, step: int) -> None:
        """Open the log of a run that goes on after `step`. Later records are dropped: those steps will run again."""
        path, keep = folder / NAME, 0
        path.touch()
        for record, end in _lines(path):
            if record["step"] > step:
                break
            keep = end
        os.truncate(path, keep)
        self._file = path.open("ab+", buffering=0)
        if keep and os.pread(self._file.fileno(), 1, keep - 1) != b"\n":
            self._file.write(b"\n")

    def write(self, record: dict[str, Any]) -> None:
        data = json.dumps(_finite(record)).encode() + b"\n"
        while data:
            data = data[self._file.write(data) :]

    def sync(self) -> None:
        os.fsync(self._file.fileno())

    def close(self) -> None:
        self._file.close()
