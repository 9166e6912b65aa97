"""`Checkpointer`: saving a run into its folder, and going back to what was saved.

A save has three parts. The snapshot fixes what will be stored. Writing fills `step_N.partial`. Publishing adds the
manifest and renames the folder, so a job that is killed at any moment leaves only whole checkpoints under real names.
"""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import msgspec

from megatron_ext import installs
from megatron_ext.errors import ResumeError, TrainingError
from megatron_ext.files import sync
from megatron_ext.mcore.checkpoint import tensors
from megatron_ext.mcore.model.architecture import architecture_of
from megatron_ext.parallel import World
from megatron_ext.runfolder.folder import RunFolder
from megatron_ext.runfolder.history import History
from megatron_ext.runfolder.manifest import FileRecord, Manifest, StoredLayout
from megatron_ext.train.console import Console
from megatron_ext.train.restore import restore
from megatron_ext.train.start import Checkpoint, newest_whole
from megatron_ext.train.state import TrainingState


@dataclass(frozen=True)
class Snapshot:
    """What one checkpoint will hold. The manifest has no files as yet."""

    tensors: tensors.TensorSnapshot
    manifest: Manifest


@dataclass
class Checkpointer:
    """All its methods are collectives.

    Attributes:
        world: The ranks.
        folder: The run folder, which this job has claimed.
        state: What is saved and restored.
        history: What the run has consumed.
        console: For messages.
        saved_step: The step of the folder's newest checkpoint.
    """

    world: World
    folder: RunFolder
    state: TrainingState
    history: History
    console: Console
    saved_step: int | None = None

    def take_over(self, resumed_from: Checkpoint | None) -> None:
        """Make the folder this job's, once nothing can refuse the job any more."""
        own = resumed_from is not None and resumed_from.path.parent.parent == self.folder.path
        damaged: tuple[Path, ...] = ()
        if resumed_from and own:
            self.saved_step = resumed_from.manifest.step
            damaged = resumed_from.damaged
        with self.world.together():
            if self.world.rank == 0:
                for checkpoint in damaged:
                    self.folder.set_aside(checkpoint)
                self.folder.write_history(self.history)

    def save(self, next_lr: float, keep: int | None) -> None:
        """Save the present step, unless that has been done, and prune all but `keep` checkpoints."""
        step = self.state.step
        if self.saved_step == step:
            return
        try:
            snapshot = self.snapshot(next_lr)
            files = self.write(snapshot)
            self.publish(snapshot, files)
        except (TrainingError, OSError) as error:
            if self.world.rank == 0:
                shutil.rmtree(self.folder.partial_checkpoint(step), ignore_errors=True)
            raise TrainingError(
                f"the checkpoint of step {step} was not saved: {error} Earlier checkpoints are intact."
            ) from None
        self.saved_step = step
        if keep and self.world.rank == 0:
            self.folder.prune(keep)
        self.console.info(f"Saved {self.folder.checkpoint(step)}")

    def snapshot(self, next_lr: float) -> Snapshot:
        """Fix what will be stored."""
        state = self.state
        sharded = tensors.snapshot(self.world, state.chunks, state.optimizers)
        manifest = Manifest(
            step=state.step,
            consumed_samples=state.consumed_samples,
            next_lr=next_lr,
            history=self.history,
            model=architecture_of(state.chunks[0]),
            policies={name: policy.state_dict() for name, policy in state.policies.items()},
            layout=StoredLayout.of(self.world.layout, self.world.data_size),
            versions=dict(installs.versions()),
            optimizers=sharded.counters,
        )
        return Snapshot(sharded, manifest)

    def write(self, snapshot: Snapshot) -> dict[str, FileRecord]:
        """Put the tensors on the disk, and return the size and checksum of every file."""
        world = self.world
        partial = self.folder.partial_checkpoint(snapshot.manifest.step)
        with self._writing(partial):
            if world.rank == 0:
                self.folder.begin_checkpoint(snapshot.manifest.step)
        tensors.write(snapshot.tensors, partial)
        names = []
        with self._writing(partial):
            if world.rank == 0:
                names = sorted(path.name for path in partial.iterdir())
        own_share = world.broadcast_object(names)[world.rank :: world.size]
        files = {}
        with self._writing(partial):
            for name in own_share:
                sync(partial / name)
                files[name] = FileRecord.of(partial / name)
        return {name: record for share in world.gather_objects(files) for name, record in share.items()}

    def publish(self, snapshot: Snapshot, files: dict[str, FileRecord]) -> None:
        """Make the written checkpoint one that a resume will find."""
        manifest = msgspec.structs.replace(snapshot.manifest, files=files)
        with self._writing(self.folder.partial_checkpoint(manifest.step)):
            if self.world.rank == 0:
                self.folder.publish_checkpoint(manifest)

    def restore_newest(self) -> Checkpoint:
        """Take the live run back to the folder's newest whole checkpoint."""
        checkpoint = newest_whole(self.world, self.folder, self.console)
        if checkpoint is None:
            raise ResumeError(f"{self.folder.path} has no checkpoint to go back to.")
        restore(self.world, self.state, checkpoint)
        self.take_over(checkpoint)
        return checkpoint

    @contextmanager
    def _writing(self, partial: Path) -> Iterator[None]:
        """File operations without collectives. If they fail on one rank, all ranks raise."""
        with self.world.together():
            try:
                yield
            except OSError as error:
                raise TrainingError(f"writing {partial} failed: {error}.") from None
