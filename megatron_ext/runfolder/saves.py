"""The list of checkpoints that one Slurm job has saved over all its requeues: a line for each.

Our batch script asks for it, and stops requeueing a job whose list no longer grows. Without that script there is none.
"""

import json
import os
from contextlib import suppress
from pathlib import Path

from megatron_ext.errors import ResumeError
from megatron_ext.runfolder.folder import RunFolder
from megatron_ext.signals import SAVES_VARIABLE


def add(folder: RunFolder, step: int) -> None:
    """Note a published checkpoint. A log that cannot be written must not end the run."""
    if path := os.environ.get(SAVES_VARIABLE):
        with suppress(OSError), open(path, "a", encoding="ascii") as file:
            file.write(f"{step} {json.dumps(str(folder.path))}\n")


def check_none_lost(folder: RunFolder) -> None:
    """Refuse to begin anew in a folder that this very job has saved to."""
    path = os.environ.get(SAVES_VARIABLE)
    if not path or not os.path.exists(path):
        return
    for line in reversed(Path(path).read_text("ascii", "replace").splitlines()):
        step, _, saved_to = line.partition(" ")
        if saved_to == json.dumps(str(folder.path)):
            raise ResumeError(
                f"this Slurm job has saved step {step} to {folder.path}, and after its requeue no checkpoint is there. "
                "Is that folder on a node's own disk, or inside a container? Use a shared file system."
            )
