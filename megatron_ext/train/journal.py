"""What a job takes from its folder's journal at the start, and what it adds to it."""

import socket
import time
from dataclasses import fields
from typing import TYPE_CHECKING

from megatron_ext.files import digest_of
from megatron_ext.mcore.optim.optimizer import members
from megatron_ext.plan import Plan
from megatron_ext.runfolder.folder import RunFolder
from megatron_ext.runfolder.journal import Job, Journal
from megatron_ext.train.console import Console
from megatron_ext.train.start import Resume, StartingPoint, checkpoint_of_step
from megatron_ext.train.state import TrainingState

if TYPE_CHECKING:
    from megatron_ext.train.trainer import Trainer


class JournalAtStart:
    """To make one, and `newest_step`, are collectives."""

    def __init__(self, options: "Trainer", state: TrainingState, folder: RunFolder) -> None:
        self._options = options
        self._state = state
        self._folder = folder
        self._found = options.world.from_rank_0(folder.read_journal)
        self._going_back = self._digest() if self._is_about_this_folder() else None

    def _is_about_this_folder(self) -> bool:
        """Whether `load_step` names one of the run's own checkpoints, and not that of `load` with which it begins."""
        options = self._options
        if options.load_step is None:
            return False
        if options.load is None or RunFolder(options.load).path.resolve() == self._folder.path.resolve():
            return True
        has_begun = options.world.from_rank_0(lambda: bool(self._folder.checkpoints()))
        return has_begun and options.load_step != (self._found or Journal()).loaded_step

    def newest_step(self, console: Console) -> int | None:
        """That of the latest checkpoint that counts, if the run is going back: by a roll-back, or by hand."""
        journal = self._found or Journal()
        step = self._options.load_step
        if step is None or self._going_back is None:
            return journal.going_back_to
        if self._going_back in journal.went_back:
            console.note(f"Note: the run has gone back to step {step} for these settings before, and now resumes")
            return journal.going_back_to
        checkpoint_of_step(self._options.world, self._folder, step)
        return step

    def with_this_job(self, start: StartingPoint, plan: Plan) -> Journal:
        """A run from elsewhere has the roll-backs that its checkpoint knows of."""
        journal = self._found or Journal()
        if not isinstance(start, Resume):
            journal.rollbacks = []
        elif self._found is None or not self._folder.holds(start.checkpoint.path):
            journal.rollbacks = list(start.checkpoint.manifest.rollbacks)
        if self._going_back and self._going_back not in journal.went_back:
            journal.went_back.append(self._going_back)
            journal.rollbacks = [
                each for each in journal.rollbacks if not each.has_failed or each.first <= self._state.step
            ]
        if not self._going_back and self._options.load_step is not None:
            journal.loaded_step = self._options.load_step
        job = Job(
            time=time.time(),
            host=socket.gethostname(),
            ranks=self._options.world.size,
            step=self._state.step,
            steps=plan.steps,
            tokens=plan.tokens,
        )
        journal.jobs.append(job)
        return journal

    def _digest(self) -> str:
        """Of what one goes back to change. A restart, or a job that lengthens the run, must not go back again."""
        rates = [members(optimizer)[0].config.lr for optimizer in self._state.optimizers.values()]
        rules = [
            getattr(policy, each.name)
            for policy in self._state.policies.values()
            for each in fields(policy)
            if each.init
        ]
        return digest_of(repr([self._options.load_step, rates, rules]))
