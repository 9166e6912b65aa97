"""Where a run begins. All ranks call these functions, and get the same answer.

Files are read inside `world.together()`, which raises one rank's error on all, so that none is left waiting.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import TypeAlias

from megatron_ext.errors import ResumeError
from megatron_ext.parallel import World
from megatron_ext.runfolder.folder import RunFolder
from megatron_ext.runfolder.manifest import DamagedError, Manifest
from megatron_ext.train.console import Console


@dataclass(frozen=True)
class Checkpoint:
    """A checkpoint whose files match their checksums.

    Attributes:
        path: Its folder.
        manifest: All of it that is no tensor.
        damaged: The newer checkpoints of its run, which were passed over.
    """

    path: Path
    manifest: Manifest
    damaged: tuple[Path, ...] = ()


@dataclass(frozen=True)
class Fresh:
    """Begin at step 1, with the model as it was built."""


@dataclass(frozen=True)
class Resume:
    """Go on after the checkpoint's step, with all of its state."""

    checkpoint: Checkpoint


@dataclass(frozen=True)
class WeightsOnly:
    """Begin at step 1, with the checkpoint's weights."""

    checkpoint: Checkpoint


StartingPoint: TypeAlias = Fresh | Resume | WeightsOnly


def starting_point(
    world: World, folder: RunFolder | None, load: RunFolder | None, finetune: bool, console: Console
) -> StartingPoint:
    """The run's own newest checkpoint, else the one to load, else nothing."""
    if folder and (checkpoint := newest_whole(world, folder, console)):
        return Resume(checkpoint)
    if load is None:
        return Fresh()
    if folder and load.path.resolve() == folder.path.resolve():
        return Fresh()  # Megatron's scripts give one folder as both, from the first job on
    checkpoint = newest_whole(world, load, console)
    if checkpoint is None:
        raise ResumeError(f"there is no checkpoint to load in {load.path}.")
    if finetune:
        return WeightsOnly(checkpoint)
    return Resume(checkpoint)


def newest_whole(world: World, folder: RunFolder, console: Console) -> Checkpoint | None:
    """None if the folder has no checkpoints. If it has only damaged ones, that is an error."""
    complaints: dict[Path, str] = {}
    for path in _candidates(world, folder):
        try:
            return Checkpoint(path, _verified_manifest(world, path), tuple(complaints))
        except DamagedError as error:
            complaints[path] = f"the checkpoint {path} is damaged: {error}"
            console.warning(complaints[path])
    if complaints:
        newest = next(iter(complaints.values()))
        raise ResumeError(f"{newest} There is no whole one. To start afresh, use another folder.")
    return None


def _candidates(world: World, folder: RunFolder) -> list[Path]:
    """The checkpoints that rank 0 sees, newest first. Another node may have the folder under another path."""
    relative = world.from_rank_0(lambda: [path.relative_to(folder.path) for path in _checkpoints_in(folder)])
    return [folder.path / path for path in relative]


def _checkpoints_in(folder: RunFolder) -> list[Path]:
    if folder.is_megatrons():
        raise ResumeError(
            f"{folder.path} holds checkpoints of Megatron's own loop. Go on with that script and adapt()."
        )
    if folder.is_one_checkpoint():
        return [folder.path]
    return folder.checkpoints()


def _verified_manifest(world: World, path: Path) -> Manifest:
    """The checkpoint's manifest, once the ranks have shared out its files and checked them. Else a `DamagedError`."""
    manifest = world.from_rank_0(lambda: Manifest.read(path))
    damage = None
    with world.together():  # a file that cannot be read is an error, even if another rank has found damage
        try:
            for name in sorted(manifest.files)[world.rank :: world.size]:
                manifest.files[name].check(path / name)
        except DamagedError as error:
            damage = str(error)
    if world.any_rank(damage is not None):
        raise DamagedError(next(each for each in world.gather_objects(damage) if each))
    return manifest
