"""The layout of a run folder. A checkpoint gets its final name only once it is whole."""

import re
import shutil
from contextlib import AbstractContextManager
from dataclasses import asdict
from pathlib import Path
from typing import Any

from megatron_ext.errors import ConfigError, ResumeError
from megatron_ext.files import StrPath, checksum, digest_of, locked, read_record, record_text, sync, write_atomically
from megatron_ext.runfolder.history import History

VERSION = 1
MANIFEST = "manifest.json"


class RunFolder:
    def __init__(self, path: StrPath) -> None:
        self.path = Path(path).absolute()

    def claim(self) -> AbstractContextManager[None]:
        """Make the folder, and keep other jobs out of it."""
        if (self.path / MANIFEST).exists():
            raise ConfigError(f"{self.path} is one checkpoint. Load it, and save to a run folder.")
        try:
            self.path.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise ConfigError(f"the run folder {self.path} cannot be made: {error.strerror}.") from None
        busy = ResumeError(f"another job is running in {self.path}. Stop it, or use another folder.")
        return locked(self.path / ".lock", busy)

    def checkpoint(self, step: int) -> Path:
        return self.path / "checkpoints" / f"step_{step:08}"

    def checkpoints(self) -> list[Path]:
        """Newest first."""
        found = (path for path in self.path.glob("checkpoints/step_*") if re.fullmatch(r"step_\d+", path.name))
        return sorted(found, key=lambda path: int(path.name[5:]), reverse=True)

    def begin_checkpoint(self, step: int) -> Path:
        """An empty folder to write into. What killed saves left behind goes."""
        for leftover in self.path.glob("checkpoints/step_*.partial"):
            shutil.rmtree(leftover)
        partial = self.checkpoint(step).with_suffix(".partial")
        partial.mkdir(parents=True)
        return partial

    def finish_checkpoint(self, partial: Path, manifest: dict[str, Any]) -> None:
        write_atomically(
            partial / MANIFEST, record_text("checkpoint", VERSION, {**manifest, "digest": digest_of(manifest)})
        )
        sync(partial)
        partial.rename(partial.with_suffix(""))
        sync(partial.parent)

    def set_aside(self, checkpoint: Path) -> None:
        """Keep a damaged checkpoint for a post-mortem, out of the way of the one that will replace it."""
        names = (checkpoint.with_suffix(".damaged" + str(number or "")) for number in range(10**6))
        checkpoint.rename(next(name for name in names if not name.exists()))

    def prune(self, keep: int) -> None:
        for checkpoint in self.checkpoints()[keep:]:
            shutil.rmtree(checkpoint.rename(checkpoint.with_suffix(".partial")))

    def write_history(self, history: History) -> None:
        write_atomically(self.path / "run.json", record_text("run", VERSION, asdict(history)))

    def read_history(self) -> History:
        if not (self.path / "run.json").exists():
            raise ResumeError(f"{self.path} is not a run folder: it has no run.json.")
        keys = ("plan", "batches", "earlier_data")
        record = read_record(self.path / "run.json", "run", VERSION, ResumeError, keys)
        return History(*(record[key] for key in keys))


def read_manifest(checkpoint: Path) -> dict[str, Any]:
    record = read_record(checkpoint / MANIFEST, "checkpoint", VERSION, ResumeError, ("digest",))
    manifest = {key: value for key, value in record.items() if key not in ("format", "version", "digest")}
    if digest_of(manifest) != record["digest"]:
        raise ResumeError(f"{checkpoint / MANIFEST} does not match its checksum.")
    return manifest


def describe_file(path: Path) -> dict[str, Any] | None:
    try:
        return {"size": path.stat().st_size, "checksum": checksum(path)}
    except FileNotFoundError:
        return None
