"""Where a run begins. All ranks call these functions, and get the same answer.

Files are read inside `world.together()`, which raises one rank's error on all, so that none is left waiting.
"""

import math
import re
from dataclasses import dataclass
from pathlib import Path
from typing import TypeAlias

from megatron_ext.background import Task
from megatron_ext.errors import ResumeError
from megatron_ext.parallel import World
from megatron_ext.runfolder.folder import RunFolder
from megatron_ext.runfolder.manifest import DamagedError, Manifest
from megatron_ext.train.console import Console
from megatron_ext.weights.stock import StockCheckpoint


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


@dataclass(frozen=True)
class TakeOver:
    """Go on after the step of a checkpoint of Megatron's own loop, with all of its state."""

    stock: StockCheckpoint


@dataclass(frozen=True)
class StockWeights:
    """Begin at step 1, with the weights of such a checkpoint."""

    stock: StockCheckpoint


StartingPoint: TypeAlias = Fresh | Resume | WeightsOnly | TakeOver | StockWeights


def starting_point(
    world: World,
    folder: RunFolder | None,
    load: RunFolder | None,
    finetune: bool,
    console: Console,
    up_to: int | None = None,
    load_step: int | None = None,
) -> StartingPoint:
    """The run's own newest checkpoint `up_to` a step, else the one to load, perhaps of `load_step`, else nothing."""
    if folder and (checkpoint := newest_whole(world, folder, console, up_to)):
        if load:
            _say_load_is_unused(folder, checkpoint, load, finetune, console)
        return Resume(checkpoint)
    if load is None:
        return Fresh()
    if load_step is not None:
        load = RunFolder(checkpoint_of_step(world, load, load_step))
    if folder and _is_same(load.path, folder.path) and not finetune:
        console.info(f"{load.path} has no checkpoint yet, so the run begins at step 1")
        return Fresh()  # Megatron's scripts give one folder as both, from the first job on
    if stock := world.from_rank_0(lambda: _stock_checkpoint_in(load)):
        if finetune or stock.is_release:
            return StockWeights(stock)
        return TakeOver(stock)
    checkpoint = newest_whole(world, load, console)
    if checkpoint is None:
        raise ResumeError(f"there is no checkpoint to load in {load.path}.")
    if finetune:
        return WeightsOnly(checkpoint)
    return Resume(checkpoint)


def checkpoint_of_step(world: World, folder: RunFolder, step: int) -> Path:
    """Ours or Megatron's. If there is none, the error lists the steps that have one."""
    by_step = world.from_rank_0(lambda: folder.megatrons_checkpoints() or folder.checkpoints_by_step())
    if step not in by_step:
        nearest = sorted(sorted(by_step, key=lambda saved: abs(saved - step))[:10])
        raise ResumeError(
            f"{folder.path} has no checkpoint of step {step}. The nearest steps that have one are {nearest}."
        )
    return folder.path / by_step[step].relative_to(world.broadcast_object(folder.path))


def _stock_checkpoint_in(folder: RunFolder) -> StockCheckpoint | None:
    path = folder.megatrons_checkpoint()
    return StockCheckpoint.read(path) if path else None


def _is_same(first: Path, second: Path) -> bool:
    return first.resolve() == second.resolve()


def _say_load_is_unused(folder: RunFolder, own: Checkpoint, load: RunFolder, finetune: bool, console: Console) -> None:
    """It is usual for another run's folder, as one command begins a run and resumes it. Else something was meant."""
    unused = f"load ({load.path}) is not used, as the run has reached step {own.manifest.step} in its own folder"
    if _is_same(load.path, folder.path) or _is_same(load.path, own.path):
        if finetune:
            console.warning(
                f"finetune has no effect, as {folder.path} is the run's own folder: it goes on after step "
                f"{own.manifest.step}. To begin a new run with these weights, give it another directory (--save)."
            )
    elif folder.holds(load.path):
        console.warning(
            f"{unused}. To go back to that checkpoint, give load_step (--ckpt-step), or another directory (--save)."
        )
    else:
        console.note(f"Note: {unused}")


def newest_whole(world: World, folder: RunFolder, console: Console, up_to: int | None = None) -> Checkpoint | None:
    """None if the folder has no checkpoints. If it has only damaged ones, that is an error."""
    complaints: dict[Path, str] = {}
    for path in _candidates(world, folder, up_to):
        try:
            return Checkpoint(path, verified_manifest(world, path), tuple(complaints))
        except DamagedError as error:
            complaints[path] = f"the checkpoint {path} is damaged: {error}"
            console.warning(complaints[path])
    if complaints:
        newest = next(iter(complaints.values()))
        raise ResumeError(f"{newest} There is no whole one. To start afresh, use another folder.")
    return None


def _candidates(world: World, folder: RunFolder, up_to: int | None) -> list[Path]:
    """The checkpoints that rank 0 sees, newest first. Another node may have the folder under another path."""
    relative = world.from_rank_0(lambda: [path.relative_to(folder.path) for path in _checkpoints_in(folder, up_to)])
    return [folder.path / path for path in relative]


def _checkpoints_in(folder: RunFolder, up_to: int | None) -> list[Path]:
    if folder.is_megatrons():
        raise ResumeError(
            f"{folder.path} holds checkpoints of Megatron's own loop. To take that run over, load it (--load), and "
            "save to another folder (--save)."
        )
    if folder.is_one_checkpoint():
        return [folder.path]
    return [path for step, path in folder.checkpoints_by_step().items() if up_to is None or step <= up_to]


def verified_manifest(world: World, path: Path) -> Manifest:
    """The checkpoint's manifest, once the ranks have shared out its files and checked them. Else a `DamagedError`."""
    manifest = world.from_rank_0(lambda: Manifest.read(path))

    def find_damage(task: Task[str | None]) -> str | None:
        """A file that cannot be read is an error, even if another rank has found damage."""
        try:
            for name in sorted(manifest.files, key=_by_writer)[world.rank :: world.size]:
                manifest.files[name].check(path / name)
                task.beat()
        except DamagedError as error:
            return str(error)
        return None

    damage = Task(world, find_damage).result()
    if world.any_rank(damage is not None):
        raise DamagedError(next(each for each in world.gather_objects(damage) if each))
    return manifest


def _by_writer(name: str) -> tuple[float, str]:
    """On the same layout, a rank then checks the file that it is about to load, and finds that in its page cache."""
    match = re.match(r"__(\d+)_", name)
    return (int(match[1]) if match else math.inf, name)
