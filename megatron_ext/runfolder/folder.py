"""The layout of a run folder. A checkpoint gets its final name only once it is whole."""

import itertools
import re
import shutil
from contextlib import AbstractContextManager
from pathlib import Path

import msgspec

from megatron_ext.errors import ConfigError, ResumeError
from megatron_ext.files import StrPath, locked, read_record, record_text, sync, write_atomically
from megatron_ext.runfolder import manifest
from megatron_ext.runfolder.history import History

VERSION = 1
_CHECKPOINT = re.compile(r"step_(\d+)")


class RunFolder:
    """The files of a run, as one process sees them. `train.checkpointer` has all ranks work on them together."""

    def __init__(self, path: StrPath) -> None:
        self.path = Path(path).absolute()
        self.history_path = self.path / "run.json"

    def claim(self) -> AbstractContextManager[None]:
        """Make the folder, and keep other jobs out of it."""
        if self.is_one_checkpoint():
            raise ConfigError(f"{self.path} is one checkpoint. Load it, and save to a run folder.")
        try:
            self.path.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise ConfigError(f"the run folder {self.path} cannot be made: {error.strerror}.") from None
        busy = ResumeError(f"another job is running in {self.path}. Stop it, or use another folder.")
        return locked(self.path / ".lock", busy)

    def is_one_checkpoint(self) -> bool:
        """Whether the path names a checkpoint, and not the folder of its run."""
        return (self.path / manifest.NAME).exists()

    def is_megatrons(self) -> bool:
        """Whether Megatron's own loop has saved here."""
        return (self.path / "latest_checkpointed_iteration.txt").exists()

    def checkpoint(self, step: int) -> Path:
        """Where the checkpoint of a step is, or will be."""
        return self.path / "checkpoints" / f"step_{step:08}"

    def partial_checkpoint(self, step: int) -> Path:
        """Where that checkpoint is written."""
        return self.checkpoint(step).with_suffix(".partial")

    def checkpoints(self) -> list[Path]:
        """The published checkpoints, newest first."""
        by_step = {}
        for path in self.path.glob("checkpoints/step_*"):
            if match := _CHECKPOINT.fullmatch(path.name):
                by_step[int(match[1])] = path
        return [by_step[step] for step in sorted(by_step, reverse=True)]

    def begin_checkpoint(self, step: int) -> None:
        """Make the empty folder to write into. What killed saves left behind goes."""
        for leftover in self.path.glob("checkpoints/step_*.partial"):
            shutil.rmtree(leftover)
        self.partial_checkpoint(step).mkdir(parents=True)

    def publish_checkpoint(self, record: manifest.Manifest) -> None:
        """Add the manifest to a written checkpoint, and give that its final name."""
        partial = self.partial_checkpoint(record.step)
        record.write(partial)
        sync(partial)
        partial.rename(self.checkpoint(record.step))
        sync(partial.parent)

    def set_aside(self, checkpoint: Path) -> None:
        """Keep a damaged checkpoint for a post-mortem, out of the way of the one that will replace it."""
        target = checkpoint.with_suffix(".damaged")
        for number in itertools.count(1):
            if not target.exists():
                break
            target = checkpoint.with_suffix(f".damaged{number}")
        checkpoint.rename(target)

    def prune(self, keep: int) -> None:
        """Delete all but the newest checkpoints. Each loses its name first, so that half of one is never found."""
        for checkpoint in self.checkpoints()[keep:]:
            shutil.rmtree(checkpoint.rename(checkpoint.with_suffix(".partial")))

    def move_to_earlier(self, path: Path) -> Path:
        """Put a file that a new job would overwrite into `earlier/`, under the next free number."""
        earlier = self.path / "earlier"
        earlier.mkdir(exist_ok=True)
        names = (earlier / f"{path.stem}-{number}{path.suffix}" for number in itertools.count(1))
        return path.rename(next(name for name in names if not name.exists()))

    def write_history(self, history: History) -> None:
        write_atomically(self.history_path, record_text("run", VERSION, msgspec.to_builtins(history)))

    def read_history(self) -> History:
        if not self.history_path.exists():
            raise ResumeError(f"{self.path} is not a run folder: it has no run.json.")
        record = read_record(self.history_path, "run", VERSION, ResumeError)
        try:
            return msgspec.convert(record, History, strict=False)
        except msgspec.ValidationError as error:
            raise ResumeError(f"{self.history_path} is damaged: {error}.") from None
