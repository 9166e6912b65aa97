"""Checkpoints in a run folder, as all ranks see them together."""

import secrets
import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from megatron_ext.errors import ResumeError, TrainingError
from megatron_ext.files import sync
from megatron_ext.parallel import World
from megatron_ext.runfolder.folder import MANIFEST, RunFolder, describe_file, read_manifest


def newest_whole(
    world: World, folder: RunFolder, warn: Callable[[str], None]
) -> tuple[Path, dict[str, Any], list[Path]] | None:
    """The newest checkpoint whose files match their checksums, its manifest, and the damaged ones that are newer."""
    if (folder.path / "latest_checkpointed_iteration.txt").exists():
        raise ResumeError(
            f"{folder.path} holds checkpoints of Megatron's own loop. Go on with that script and adapt()."
        )
    listed = [folder.path] if (folder.path / MANIFEST).exists() else folder.checkpoints()
    base = folder.path.parent if listed == [folder.path] else folder.path / "checkpoints"
    damaged: dict[Path, str] = {}
    for checkpoint in (base / name for name in world.broadcast_object([path.name for path in listed])):
        try:
            with world.together():
                manifest = read_manifest(checkpoint)
                for name in sorted(manifest["files"])[world.rank :: world.size]:
                    if describe_file(checkpoint / name) != manifest["files"][name]:
                        raise ResumeError(f"{checkpoint / name} is missing, cut short or changed.")
            return checkpoint, manifest, list(damaged)
        except ResumeError as error:
            if world.any_rank(error.newer_format):
                raise
            damaged[checkpoint] = f"the checkpoint {checkpoint} is damaged: {error}"
            warn(damaged[checkpoint])
    if damaged:
        raise ResumeError(f"{next(iter(damaged.values()))} There is no whole one. To start afresh, use another folder.")
    return None


def check_shared(world: World, folder: RunFolder) -> None:
    """Find out now, and not at the first save, if a node has a folder of its own at that path."""
    if world.size > 1:
        token = folder.path / world.broadcast_object(f".shared-{secrets.token_hex(8)}")
        with world.together():
            if world.rank == 0:
                token.touch()
        try:
            with world.together():
                deadline = time.monotonic() + 15  # a network file system may lag
                while not token.exists() and time.monotonic() < deadline:
                    time.sleep(0.2)
                if not token.exists():
                    raise ResumeError(f"{folder.path} is not the folder that rank 0 sees. Use a shared file system.")
        finally:
            if world.rank == 0:
                token.unlink()


def write_checkpoint(world: World, folder: RunFolder, step: int, write: Callable[[Path], dict[str, Any]]) -> None:
    """`write` is a collective that fills a folder and returns the manifest's fields."""
    partial = folder.checkpoint(step).with_suffix(".partial")
    try:
        with world.together(), _writing(partial):
            if world.rank == 0:
                folder.begin_checkpoint(step)
        manifest = write(partial)
        files = {}
        names = world.broadcast_object(sorted(path.name for path in partial.iterdir()) if world.rank == 0 else [])
        with world.together(), _writing(partial):
            for name in names[world.rank :: world.size]:
                sync(partial / name)
                files[name] = describe_file(partial / name)
        manifest["files"] = {name: about for each in world.gather_objects(files) for name, about in each.items()}
        with world.together(), _writing(partial):
            if world.rank == 0:
                folder.finish_checkpoint(partial, manifest)
    except (TrainingError, OSError) as error:
        if world.rank == 0:
            shutil.rmtree(partial, ignore_errors=True)
        raise TrainingError(
            f"the checkpoint of step {step} was not saved: {error} Earlier checkpoints are intact."
        ) from None


@contextmanager
def _writing(partial: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise TrainingError(f"writing {partial} failed: {error}.") from None
