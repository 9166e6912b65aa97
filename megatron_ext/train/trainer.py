"""`Trainer`: its options, the loop, and the ways out of the loop. `setup` starts a run, and `stepper` takes a step."""

import warnings
import weakref
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import KW_ONLY, dataclass

from megatron_ext import signals
from megatron_ext.data.source import Source
from megatron_ext.errors import ConfigError, Error, TrainingError
from megatron_ext.files import StrPath
from megatron_ext.loading.loaders import EvaluationSet
from megatron_ext.mcore.model import chunks
from megatron_ext.mcore.optim.learning_rate import LRSchedule
from megatron_ext.mcore.optim.optimizer import MegatronOptimizer
from megatron_ext.mcore.schedule.forward import ForwardStep
from megatron_ext.parallel import World
from megatron_ext.plan import Plan
from megatron_ext.step.policy import StepPolicy, TooManySkipsError
from megatron_ext.train import arguments, divergence
from megatron_ext.train.checkpointer import Checkpointer
from megatron_ext.train.console import Console
from megatron_ext.train.evaluation import Evaluator, evaluate_sets
from megatron_ext.train.loggers import Logger
from megatron_ext.train.recovery import GivenUpError
from megatron_ext.train.results import Evaluation, StepResult
from megatron_ext.train.setup import Setup
from megatron_ext.train.stepper import Stepper
from megatron_ext.train.stopping import Stop, Stopper, watchdog


@dataclass(eq=False)
class Trainer:
    """Trains a model through a plan, and resumes from its run folder by itself.

    Args:
        world: From `initialize`.
        plan: The data, the batch sizes and the length of the run. Once the run has begun, this attribute has the
            batch sizes as they run.
        model: The chunks from `build_gpt`, or your own in Megatron's `DistributedDataParallel`.
        optimizer: From `build_optimizer`, or several of those by name.
        directory: The run folder, for checkpoints and logs. The run resumes from its newest whole checkpoint.
        load: Another run folder or one checkpoint, ours or Megatron's. It is used while `directory` has none.
        finetune: Take only the weights from `load`, and begin at step 1. The plan and the rope base may differ.
        lr_schedule: Warm-up and decay. Without one, the rate is constant.
        policy: When to clip and skip; with several optimizers, one for each by name. Without a `clip_norm`, the
            optimizer's `clip_grad` holds. The Trainer works on a copy, which this attribute then holds.
        forward_step: In Megatron's contract, in place of that of the GPT model. All stages then get batches.
        seed: With the number of a step, it decides that step's dropout.
        eval_interval: The steps between validations. There is one at the end too, and then the test sets follow.
        eval_iters: An evaluation takes the first so many global batches of a set, at the final batch size.
        full_validation: Evaluate on every token of each set instead.
        save_interval: The steps between checkpoints. A run also saves when it stops or ends.
        keep_checkpoints: Delete all but so many of the newest checkpoints. The last one from before a divergence stays
            too. By default, none is deleted.
        exit_interval: Save and stop at each multiple of this step.
        exit_duration_in_mins: Save and stop after so many minutes, counted from the launcher's start.
        log_interval: The steps between progress lines. With 0, only warnings are printed.
        tensorboard_dir: Also write the metrics for TensorBoard, here.
        num_workers: The processes that read ahead for each reading rank.
        decrease_batch_size_if_needed: Round the batch sizes still to come down to ones that the layout can run.
        allow_plan_change: Resume although the consumed part of the plan differs, and accept repeated and missed data.
        loggers: Further destinations for the run's numbers.
        async_save: At each `save_interval`, wait only for a copy to host memory, and write it while training goes on.
        save_retain_interval: `keep_checkpoints` also leaves those whose step is a multiple of this.
        load_optimizer: False resumes the weights and the place in the data, and the optimizer begins anew.
        use_checkpoint_schedule: Resume with the checkpoint's learning rates and weight decay, and not with this job's.
        log_params_norm: Add the weights' norm to the metrics, as `params_norm`, at each `log_interval`.
        tensorboard_log_interval: The steps between those that TensorBoard gets.
        parallel_save: False has the first replica write all that the replicas share.
        eval_batch_size: The size of an evaluation's global batches, in place of the final batch size.
        rotary_bases: The rope base for some of the plan's sequence lengths, as in `{32768: 500000}`.
        rollback_on_spike: At a spike, or a loss that is not finite, go back, and skip the steps at fault.
        spike_steps: The steps in a row whose loss must be too high for that.
        spike_margin: Too high is above the recent level by this much, and by six times the noise.
        max_rollbacks: Fail once so many roll-backs have not cured one trouble.
        load_step: Begin with the checkpoint of this step in `load`. In a run that has begun otherwise, go back to its
            own, and set the later ones aside. The same job does so only once, so it can be restarted.
        branch: The plan's blend holds only from the checkpoint of `load` on. Each source goes on from where it was.
        save_interval_minutes: Also save once so long has passed without a save; 0 for never. Such a checkpoint is
            deleted when a later one replaces it. A run without a `directory` then gets a new one under `runs/`.
    """

    world: World
    plan: Plan
    model: chunks.Model
    optimizer: MegatronOptimizer | Mapping[str, MegatronOptimizer]
    _: KW_ONLY
    directory: StrPath | None = None
    load: StrPath | None = None
    finetune: bool = False
    lr_schedule: LRSchedule | None = None
    policy: StepPolicy | Mapping[str, StepPolicy] | None = None
    forward_step: ForwardStep | None = None
    seed: int = 1234
    eval_interval: int | None = None
    eval_iters: int = 10
    full_validation: bool = False
    save_interval: int | None = None
    keep_checkpoints: int | None = None
    exit_interval: int | None = None
    exit_duration_in_mins: float | None = None
    log_interval: int = 10
    tensorboard_dir: StrPath | None = None
    num_workers: int = 1
    decrease_batch_size_if_needed: bool = False
    allow_plan_change: bool = False
    loggers: Sequence[Logger] = ()
    async_save: bool = False
    save_retain_interval: int | None = None
    load_optimizer: bool = True
    use_checkpoint_schedule: bool = False
    log_params_norm: bool = False
    tensorboard_log_interval: int = 1
    parallel_save: bool = True
    eval_batch_size: int | None = None
    rotary_bases: Mapping[int, int] | None = None
    rollback_on_spike: bool = False
    spike_steps: int = 3
    spike_margin: float = 0.3
    max_rollbacks: int = 3
    load_step: int | None = None
    branch: bool = False
    save_interval_minutes: float = 25

    def __post_init__(self) -> None:
        arguments.check(self)
        self._state = arguments.initial_state(self)
        self._console = Console(self.world.rank, quiet=not self.log_interval)
        self._stopper = Stopper(self.world, self.save_interval_minutes)
        self._checkpointer: Checkpointer | None = None
        self._was_iterated = False
        self._stop_reason = "the script"
        self._step_at_start: int | None = None
        self._can_resume = False  # whether the same job would find its checkpoints
        # `_start` makes these, once it is known where the run begins.
        self._setup: Setup
        self._stepper: Stepper
        self._evaluator: Evaluator
        self.stopped: bool = False
        """Whether `run` ended before the plan and its last evaluation did."""

    @property
    def step(self) -> int:
        """The last step that has ended."""
        return self._state.step

    @property
    def consumed_samples(self) -> int:
        """The samples of the steps up to there."""
        return self._state.consumed_samples

    def run(self) -> Iterator[StepResult]:
        """Train until the plan ends or a stop is asked for. Leaving the loop by `break` saves nothing.

        Yields:
            The result of each step, the same on every rank. After a roll-back, earlier steps come again.

        Raises:
            TrainingError: Too many steps were skipped, the run has ended on a loss that is not finite, or a checkpoint
                could not be written.
        """
        steps = self._run()
        weakref.finalize(steps, self._warn_if_never_run)
        return steps

    def request_stop(self) -> None:
        """Have all ranks save and stop before the next step. One rank may call this alone."""
        self._stopper.requested = True

    def save(self) -> None:
        """Save a checkpoint now, and wait for it. All ranks call this, from inside the loop over `run()`."""
        if self._checkpointer is None:
            raise ConfigError("saving needs a directory, and a run that has begun.")
        self._save(self._checkpointer)

    def evaluate(self, sets: Mapping[str, Source] | None = None) -> dict[str, Evaluation]:
        """Evaluate now: before the loop, inside it or after it. All ranks call this. The results are not logged.

        Args:
            sets: Datasets by name. By default, the plan's validation sets. `eval_iters` and `full_validation` apply.

        Returns:
            The result for each name. Before the loop, it is that of the weights that the run will begin with.
        """
        sets = self.plan.with_chosen_packing().valid if sets is None else sets
        if not sets or not (self.eval_iters or self.full_validation):
            raise ConfigError("an evaluation needs a validation set, and eval_iters above 0 or full_validation.")
        if self._step_at_start is None:
            Setup(self, self._state, self._console, ExitStack()).load_starting_weights()
        batches = None if self.full_validation else self.eval_iters
        batch_size = self.eval_batch_size or self.plan.batch.final_size
        return evaluate_sets(self.world, self._state.chunks, sets, self.forward_step, batches, batch_size)

    def restore(self) -> None:
        """Go back to the newest checkpoint, in the same processes. All ranks call this, from inside the loop."""
        if self._checkpointer is None:
            raise ConfigError("going back needs a directory, and a run that has begun.")
        checkpoint = self._checkpointer.restore_newest()
        self._stepper.loaders.seek(self.consumed_samples)
        with self.world.together():
            self._stepper.loggers.start(self.step)
            self._stepper.loggers.raise_failure()
        self._console.info(f"Went back to {checkpoint.path}: step {self.step}, {self.consumed_samples} samples")

    # The loop.

    def _run(self) -> Iterator[StepResult]:
        self._was_iterated = True
        with ExitStack() as cleanup:
            self._start(cleanup)
            cleanup.push(self._note_ending)
            try:
                yield from self._steps()
            except GivenUpError:
                raise  # the weights are not worth a save
            except GeneratorExit:
                self._warn_of_unsaved_steps()
                raise
            except TooManySkipsError as error:
                self._save_before_failing()
                raise divergence.with_way_back(error, self._checkpointer, self._state.health) from None
            except Exception as error:
                if self.world.all_ranks_raised(error) and not self._stepper.is_updating:
                    self._save_before_failing()
                raise
            self._finish()

    def _start(self, cleanup: ExitStack) -> None:
        if self._step_at_start is not None:
            raise ConfigError("a Trainer runs once. Make a new one to resume.")
        cleanup.enter_context(signals.listening())
        self._setup = Setup(self, self._state, self._console, cleanup)
        self._stepper, self._checkpointer = self._setup.run()
        self._can_resume = self._checkpointer is not None
        self._evaluator = Evaluator(self._stepper.scheduler, self._stepper.loggers, self._may_go_on_evaluating)
        self._step_at_start = self.step
        self.plan = self._stepper.plan

    def _steps(self) -> Iterator[StepResult]:
        if self._checkpointer and self._checkpointer.saved_step is not None:
            self._evaluator.catch_up(self.step, self._sets_due(), self._checkpointer.folder)
        while self.step < self.plan.steps and not self.stopped:
            result = self._stepper.take_step()
            if self._rolls_back(result):
                continue
            if self._checkpointer:
                self._save_if_due(self._checkpointer)  # before the evaluation, which can fail or be cut off
            result.evaluations.update(self._evaluator.evaluate(self.step, self._sets_due()))
            yield result
            if self.step < self.plan.steps and not self.stopped:
                self._stop_if_asked()
            if self._stopper.save_is_due and self.step < self.plan.steps and not self.stopped:
                self._save_for_the_time()

    def _rolls_back(self, result: StepResult) -> bool:
        recovery = self._stepper.recovery
        rollback = recovery.decide(result) if recovery else None
        if rollback is None:
            return False
        self._console.warning(
            f"the loss was too high in steps {rollback.trouble[0]} to {rollback.trouble[1]}, so the run goes back to "
            f"step {rollback.to_step}, and skips from step {rollback.first} until it is normal again (attempt "
            f"{rollback.attempt}). The highest losses are in: {', '.join(rollback.documents) or 'unknown samples'}."
        )
        self.restore()
        return True

    def _is_due(self, interval: int | None) -> bool:
        return interval is not None and self.step % interval == 0

    def _sets_due(self) -> Mapping[str, EvaluationSet]:
        loaders = self._stepper.loaders
        if self.step == self.plan.steps:
            return {**loaders.valid, **loaders.test}
        if self._is_due(self.eval_interval):
            return loaders.valid
        return {}

    def _save_if_due(self, checkpointer: Checkpointer) -> None:
        checkpointer.poll()
        if not self.async_save:
            checkpointer.wait()
        if self.step == self.plan.steps:
            self._save(checkpointer)
        elif self._is_due(self.save_interval) or (self.rollback_on_spike and checkpointer.newest_step is None):
            self._save(checkpointer, background=self.async_save)

    def _save_for_the_time(self) -> None:
        if self._checkpointer:
            self._save(self._checkpointer, background=self.async_save, timed=True)
            return
        try:  # nobody has asked for this, so its failure must not end the run
            checkpointer = self._setup.adopt_new_folder(self._stepper)
            self._save(checkpointer, timed=True)
        except Error as error:
            self._stopper.save_minutes = 0
            self._stopper.restart_save_timer()
            self._console.warning(f"the run has no directory (--save), and cannot be saved under runs/: {error}")
            return
        self._checkpointer = checkpointer
        self.directory = path = checkpointer.folder.path
        self._console.warning(f"the run has no directory, so it is saved in {path}. To resume, give --save {path}")

    def _save(
        self, checkpointer: Checkpointer, *, background: bool = False, prune: bool = True, timed: bool = False
    ) -> None:
        self._stopper.restart_save_timer()
        with watchdog(self.world):
            self._stepper.loggers.flush()
        checkpointer.save(self._stepper.set_learning_rates(), background=background, prune=prune, timed=timed)

    # The ways out of the loop.

    def _finish(self) -> None:
        health = self._state.health
        checkpointer = self._checkpointer
        chunks.gather_weights(self._state.chunks)
        complaint = health.complaint() or self._evaluator.complaint(self.step)
        if complaint and not self.stopped:
            advice = divergence.way_back(checkpointer, health)
            raise TrainingError(f"the run has reached its last step, but {complaint}. {advice}")
        with self.world.together():
            self._stepper.loggers.close()
            self._stepper.loggers.raise_failure()
        if checkpointer and checkpointer.has_spare and health.loss_is_usual:
            checkpointer.rollback_reach = None
            checkpointer.prune(self.step)  # no step will follow to vouch for the newest
            checkpointer.wait()
        if signals.state.status is None:
            signals.state.status = signals.FINISHED  # the launcher takes its exit status from there

    def _note_ending(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        if isinstance(error, Exception):
            self._stepper.loggers.log_failure(error)
        if self._checkpointer is None:
            return
        if isinstance(error, Exception):
            self._checkpointer.note_ending("failed", f"{type(error).__name__}: {error!s:.500}")
        elif error or self.stopped:
            self._checkpointer.note_ending("stopped", self._stop_reason)
        else:
            self._checkpointer.note_ending("finished", None)

    def _stop_if_asked(self) -> None:
        stop = self._stopper.decide(self.exit_duration_in_mins)
        if stop is None and self._is_due(self.exit_interval):
            stop = Stop("the exit interval", imposed=False)
        if stop is not None:
            self._stop(stop)

    def _may_go_on_evaluating(self) -> bool:
        if self._checkpointer is None:
            return True  # nothing can be saved, so the numbers are all that the run has to give
        stop = self._stopper.decide(self.exit_duration_in_mins)
        if stop and stop.by_signal:
            self._stop(stop)
        elif stop and stop.imposed:
            self.save()
        return not self.stopped

    def _stop(self, stop: Stop) -> None:
        if self._checkpointer:
            self.save()
        self.stopped = True
        self._stop_reason = stop.reason
        signals.state.status = signals.STOPPED if stop.imposed else signals.FINISHED
        signals.state.resumable = self._can_resume
        self._console.info(f"Stopped by {stop.reason} after step {self.step}")

    def _save_before_failing(self) -> None:
        """All ranks have an error, and the state is that of the last step. Nothing may hide that error."""
        checkpointer = self._checkpointer
        if checkpointer is None:
            return
        try:
            checkpointer.wait()
        except Exception as error:
            self._console.warning(str(error))
        if not self._unsaved_steps() or checkpointer.attempted_step == self.step:
            return
        try:
            self._save(checkpointer, prune=False)
        except Exception as error:
            self._console.warning(f"the run could not be saved before it failed: {error}")

    def _unsaved_steps(self) -> int:
        if self._checkpointer is None:
            return 0
        return self.step - (self._checkpointer.saved_step or self._step_at_start or 0)

    def _warn_of_unsaved_steps(self) -> None:
        """The user has left the loop, perhaps on this rank alone, and a save needs all of them."""
        if self._checkpointer:
            self._checkpointer.close()
        if unsaved := self._unsaved_steps():
            self._console.warning(
                f"the loop was left after step {self.step}, and its last {unsaved} steps are in no checkpoint. To end "
                "a run early with a save, call request_stop()."
            )

    def _warn_if_never_run(self) -> None:
        if not self._was_iterated:
            message = "Trainer.run() trains only while it is iterated. Write: for result in trainer.run(): ..."
            warnings.warn(message, RuntimeWarning, stacklevel=3)
