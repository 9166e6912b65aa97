"""`Checkpointer`: saving a run into its folder, and going back to what was saved.

A save has three parts. The snapshot fixes what will be stored. Writing fills `step_N.partial`. Publishing adds the
manifest and renames the folder, so a job that is killed at any moment leaves only whole checkpoints under real names.
"""

import copy
import os
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import msgspec

from megatron_ext import installs
from megatron_ext.corpus.reader import Corpus
from megatron_ext.corpus.sidecar import TokenizerRecord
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
        corpora: Those of the training data.
        tokenizer: Their tokenizer, if it is known.
        console: For messages.
        saved_step: The step of the folder's newest checkpoint.
        attempted_step: The step of the latest save, which may have failed.
        has_spare: Pruning has left one more than it was told to, as no newer one is known to be healthy.
    """

    world: World
    folder: RunFolder
    state: TrainingState
    history: History
    corpora: Sequence[Corpus]
    tokenizer: TokenizerRecord | None
    console: Console
    saved_step: int | None = None
    attempted_step: int | None = None
    has_spare: bool = False

    def take_over(self, resumed_from: Checkpoint | None) -> None:
        """Make the folder this job's, once nothing can refuse the job any more."""
        own = resumed_from if resumed_from and self.is_own(resumed_from) else None
        if own:
            self.saved_step = own.manifest.step
        with self.world.together():
            if self.world.rank == 0:
                self._clear_the_way(own)
                self.folder.write_history(self.history)

    def is_own(self, checkpoint: Checkpoint) -> bool:
        """Whether it is one of the folder's published checkpoints. This is no collective."""
        return checkpoint.path.parent.parent == self.folder.path and not checkpoint.path.suffix

    def _clear_the_way(self, own: Checkpoint | None) -> None:
        if own:
            for checkpoint in own.damaged:
                self.folder.set_aside(checkpoint, "damaged")
        elif moved := self.folder.clear_for_new_run():
            self.console.warning(f"{self.folder.path} has a log, and no checkpoint. That log is now {moved}.")

    def save(self, next_lr: float) -> None:
        """Save the present step, unless that has been done."""
        step = self.state.step
        if self.saved_step == step:
            return
        self.attempted_step = step
        self._check_corpora()
        try:
            snapshot = self.snapshot(next_lr)
            files = self.write(snapshot)
            self.publish(snapshot, files)
        except (TrainingError, OSError) as error:
            if self.world.rank == 0:
                with suppress(OSError):  # the next save removes what is left
                    shutil.rmtree(self.folder.partial_checkpoint(step))
            raise TrainingError(
                f"the checkpoint of step {step} was not saved: {error} Earlier checkpoints are intact."
            ) from None
        self.saved_step = step
        self.console.info(f"Saved {self.folder.checkpoint(step)}")

    def _check_corpora(self) -> None:
        """Weights that may have been trained on overwritten data must not replace those that were not."""
        with self.world.together():
            if os.environ.get("LOCAL_RANK", "0") == "0":  # each node may have a copy of its own
                for corpus in self.corpora:
                    corpus.check_unchanged()

    def prune(self, keep: int | None, healthy_step: int) -> None:
        """Delete all but the newest `keep` checkpoints, and the newest up to `healthy_step`. None keeps all."""
        if keep is None:
            return
        try:
            self.has_spare = self.world.from_rank_0(lambda: self.folder.prune(keep, healthy_step))
        except OSError as error:
            raise TrainingError(
                f"an old checkpoint could not be deleted: {error}. That of step {self.saved_step} is intact."
            ) from None

    def drop_spare_if_healthy(self, keep: int | None) -> None:
        """After a step: once it has vouched for the newest checkpoint, the one that was kept in case can go."""
        healthy_step = self.state.health.healthy_step
        if self.has_spare and healthy_step == self.state.step - 1:
            self.prune(keep, healthy_step)

    def set_aside_after(self, step: int) -> list[Path]:
        """Rename the checkpoints after `step` to `.diverged`, so that no resume takes them."""

        def rename() -> list[Path]:
            later = [path for saved, path in self.folder.checkpoints_by_step().items() if saved > step]
            return [self.folder.set_aside(path, "diverged") for path in later]

        return self.world.from_rank_0(rename)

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
            health=copy.copy(state.health),
            tokenizer=self.tokenizer,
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
                names = sorted(os.listdir(partial))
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
