"""A run together with those that it continued from."""

from pathlib import Path
from typing import NamedTuple

from megatron_ext.runfolder import metrics
from megatron_ext.runfolder.folder import RunFolder


class Stretch(NamedTuple):
    """A folder whose log holds for the run up to `last_step`."""

    folder: Path
    last_step: float


def lineage(path: Path) -> list[Stretch]:
    """The oldest first. It ends at a parent whose folder is gone."""
    stretches = [Stretch(path, float("inf"))]
    while (folder := RunFolder(stretches[0].folder)).history_path.exists():
        parent = folder.read_history().parent
        if parent is None or parent.step >= stretches[0].last_step or not Path(parent.path, metrics.NAME).exists():
            break
        stretches.insert(0, Stretch(Path(parent.path), parent.step))
    return stretches
