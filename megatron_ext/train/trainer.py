"""`Trainer`: the loop."""

import math
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import KW_ONLY, asdict, dataclass

from megatron_ext import signals
from megatron_ext.errors import ConfigError, ResumeError, whole
from megatron_ext.files import StrPath
from megatron_ext.loading.loaders import EvaluationSet, Loaders, build_loaders
from megatron_ext.mcore.model import chunks
from megatron_ext.mcore.model.architecture import architecture_of
from megatron_ext.mcore.optim import optimizer as optimizers
from megatron_ext.mcore.optim.learning_rate import LearningRate, LRSchedule
from megatron_ext.mcore.optim.optimizer import MegatronOptimizer
from megatron_ext.mcore.runtime import backend
from megatron_ext.mcore.runtime.groups import seed_step
from megatron_ext.mcore.schedule.calculator import register_microbatch_calculator
from megatron_ext.mcore.schedule.forward import ForwardStep
from megatron_ext.mcore.schedule.schedulers import PipelineScheduler
from megatron_ext.parallel import World
from megatron_ext.plan import Plan
from megatron_ext.runfolder.folder import RunFolder
from megatron_ext.runfolder.history import History
from megatron_ext.step.policy import StepPolicy, by_name
from megatron_ext.train import agreement
from megatron_ext.train.checkpointer import Checkpointer
from megatron_ext.train.console import Console
from megatron_ext.train.evaluation import evaluate
from megatron_ext.train.loggers import Logger, built_in_loggers
from megatron_ext.train.restore import restore, restore_weights
from megatron_ext.train.results import Evaluation, StepResult
from megatron_ext.train.start import Resume, StartingPoint, WeightsOnly, starting_point
from megatron_ext.train.state import TrainingState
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
        load: Another run folder, or one checkpoint. It is used while `directory` has none.
        finetune: Take only the weights from `load`, and begin at step 1. The plan and the rope base may differ.
        lr_schedule: Warm-up and decay. Without one, the rate is constant.
        policy: When to clip and skip; with several optimizers, one for each by name. Without a `clip_norm`, the
            optimizer's `clip_grad` holds.
        forward_step: In Megatron's contract, in place of that of the GPT model. All stages then get batches.
        seed: With the number of a step, it decides that step's dropout.
        eval_interval: The steps between validations. There is one at the end too, and then the test sets follow.
        eval_iters: An evaluation takes the first so many global batches of a set, at the final batch size.
        full_validation: Evaluate on every token of each set instead.
        save_interval: The steps between checkpoints. A run also saves when it stops or ends.
        keep_checkpoints: Delete all but so many of the newest checkpoints. By default, none is deleted.
        exit_interval: Save and stop at each multiple of this step.
        exit_duration_in_mins: Save and stop after so many minutes, counted from the launcher's start.
        log_interval: The steps between progress lines. With 0, only warnings are printed.
        tensorboard_dir: Also write the metrics for TensorBoard, here.
        num_workers: The processes that read ahead for each reading rank.
        decrease_batch_size_if_needed: Round the batch sizes still to come down to ones that the layout can run.
        allow_plan_change: Resume although the consumed part of the plan differs, and accept repeated and missed data.
        loggers: Further destinations for the run's numbers.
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

    def __post_init__(self) -> None:
        self._check_options()
        self._state = self._initial_state()
        self._console = Console(self.world.rank, quiet=not self.log_interval)
        self._stopper = Stopper(self.world)
        self._checkpointer: Checkpointer | None = None
        self._loggers: list[Logger] = []
        self._started = False
        # `_start` makes these, once it is known where the run begins.
        self._learning_rates: list[LearningRate]
        self._loaders: Loaders
        self._scheduler: PipelineScheduler
        self.stopped: bool = False
        """Whether `run` ended before the plan did."""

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
            The result of each step, the same on every rank.
        """
        with ExitStack() as cleanup:
            self._start(cleanup)
            while self.step < self.plan.steps and not self.stopped:
                result = self._train_step()
                is_last = self.step == self.plan.steps
                if is_last or self._is_due(self.eval_interval):
                    result.evaluations.update(self._evaluate(self._loaders.valid))
                if is_last:
                    result.evaluations.update(self._evaluate(self._loaders.test))
                if self._checkpointer and (is_last or self._is_due(self.save_interval)):
                    self.save()
                yield result
                if self.step < self.plan.steps:
                    self._stop_if_asked()
            chunks.gather_weights(self._state.chunks)
            if signals.state.status is None:
                signals.state.status = signals.FINISHED  # the launcher takes its exit status from there

    def request_stop(self) -> None:
        """Have all ranks save and stop before the next step. One rank may call this alone."""
        self._stopper.requested = True

    def save(self) -> None:
        """Save a checkpoint now. All ranks call this, from inside the loop over `run()`."""
        if self._checkpointer is None:
            raise ConfigError("saving needs a directory, and a run that has begun.")
        with watchdog(self.world):
            for logger in self._loggers:
                logger.flush()
            next_lr = self._set_learning_rates()
            self._checkpointer.save(next_lr, self.keep_checkpoints)

    def restore(self) -> None:
        """Go back to the newest checkpoint, in the same processes. All ranks call this, from inside the loop."""
        if self._checkpointer is None:
            raise ConfigError("going back needs a directory, and a run that has begun.")
        checkpoint = self._checkpointer.restore_newest()
        self._loaders.seek(self.consumed_samples)
        self._start_loggers()
        self._console.info(f"Went back to {checkpoint.path}: step {self.step}, {self.consumed_samples} samples")

    # One step, and what may follow it.

    def _train_step(self) -> StepResult:
        state = self._state
        step = state.step + 1
        started = time.perf_counter()
        waited_before = self._loaders.train.seconds_waited
        with watchdog(self.world):
            self._calculator.update(state.consumed_samples)
            lr = self._set_learning_rates()
            seed_step(self.world, self.seed, step)
            chunks.set_training(state.chunks, True)
            output = self._scheduler.forward_backward_step(self._loaders.train)
            updates = optimizers.update(self.world, state.optimizers, state.policies, step)
            waited = self._loaders.train.seconds_waited - waited_before
            seconds, longest_wait = self.world.maximum([time.perf_counter() - started, waited])
        batch_size = self._calculator.get_current_running_global_batch_size()
        state.step = step
        state.consumed_samples += batch_size
        result = StepResult(
            step=step,
            consumed_samples=state.consumed_samples,
            batch_size=batch_size,
            loss=math.nan if output.loss is None else output.loss,
            grad_norm=math.hypot(*(update.grad_norm for update in updates.values())),
            lr=lr,
            skipped=next((update.skipped for update in updates.values() if update.skipped), None),
            tokens_per_second=batch_size * self.plan.seq_length_at(step) / seconds,
            data_wait_seconds=longest_wait,
            updates=updates,
            metrics=output.metrics,
        )
        for logger in self._loggers:
            logger.log_step(result)
        return result

    def _set_learning_rates(self) -> float:
        """Set each optimizer's rate for the next step, and return that of the first."""
        rates = [rate.set(self.consumed_samples) for rate in self._learning_rates]
        return rates[0]

    def _evaluate(self, sets: Mapping[str, EvaluationSet]) -> dict[str, Evaluation]:
        evaluations = {}
        for name, data in sets.items():
            evaluations[name] = evaluate(self._scheduler, data)
            for logger in self._loggers:
                logger.log_evaluation(self.step, name, evaluations[name])
        return evaluations

    def _is_due(self, interval: int | None) -> bool:
        return interval is not None and self.step % interval == 0

    def _stop_if_asked(self) -> None:
        stop = self._stopper.decide(self.exit_duration_in_mins)
        if stop is None and self._is_due(self.exit_interval):
            stop = Stop("the exit interval", imposed=False)
        if stop is None:
            return
        if self._checkpointer:
            self.save()
        self.stopped = True
        signals.state.status = signals.STOPPED if stop.imposed else signals.FINISHED
        signals.state.resumable = self._checkpointer is not None
        self._console.info(f"Stopped by {stop.reason} after step {self.step}")

    # Start-up. Whatever can refuse the job comes before the first change to the run's files.

    def _check_options(self) -> None:
        for name in ("eval_interval", "save_interval", "keep_checkpoints", "exit_interval"):
            if getattr(self, name) is not None:
                whole(name, getattr(self, name))
        whole("log_interval", self.log_interval, 0)
        if self.directory is None and (self.save_interval or self.keep_checkpoints):
            raise ConfigError("save_interval and keep_checkpoints need a directory (--save).")
        if self.finetune and self.load is None:
            raise ConfigError("finetune needs the weights to begin with: give load (--load).")
        if self.exit_duration_in_mins is not None and not self.exit_duration_in_mins > 0:
            raise ConfigError(f"exit_duration_in_mins must be above 0, not {self.exit_duration_in_mins}.")

    def _initial_state(self) -> TrainingState:
        model = chunks.as_list(self.model)
        named, given_policies = by_name(self.optimizer, self.policy)
        chunks.check_wrapped(model)
        optimizers.check_usable(named, saved=bool(self.directory or self.load))
        policies = {}
        for name, optimizer in named.items():
            policy = given_policies.get(name, StepPolicy())
            clip_grad = optimizers.members(optimizer)[0].config.clip_grad
            if policy.clip_norm is None and clip_grad:
                policy.clip_norm = clip_grad
            policies[name] = policy
        return TrainingState(model, named, policies)

    def _start(self, cleanup: ExitStack) -> None:
        if self._started:
            raise ConfigError("a Trainer runs once. Make a new one to resume.")
        cleanup.enter_context(signals.listening())

        # Check the job.
        schedule = self.lr_schedule or LRSchedule(style="constant")
        schedule.horizons(self.plan)  # refuses a warm-up that is too long
        chunks.check_positions(self._state.chunks[0], self.plan.seq_length)
        folder = self._claim_folder(cleanup)
        self._check_agreement(schedule, folder)

        # Find where it begins.
        load = None if self.load is None else RunFolder(self.load)
        start = starting_point(self.world, folder, load, self.finetune, self._console)
        history = self._settle_plan(start)

        # Load that. From here on the model has changed, so there is no second try with this Trainer.
        self._started = True
        self._learning_rates = [LearningRate(schedule, self.plan, each) for each in self._state.optimizers.values()]
        self._load(start)
        chunks.check_replicas(self.world, self._state.chunks)
        self._prepare_steps(cleanup)

        # Nothing can refuse the job any more, so write to its folder.
        if folder:
            self._checkpointer = Checkpointer(self.world, folder, self._state, history, self._console)
            self._checkpointer.take_over(start.checkpoint if isinstance(start, Resume) else None)
        self._open_loggers(cleanup, folder)
        self._announce()

    def _claim_folder(self, cleanup: ExitStack) -> RunFolder | None:
        if self.directory is None:
            return None
        folder = RunFolder(self.directory)
        with self.world.together():
            if self.world.rank == 0:
                cleanup.enter_context(folder.claim())
        return folder

    def _check_agreement(self, schedule: LRSchedule, folder: RunFolder | None) -> None:
        with self.world.together():
            description = self.plan.description
        settings = {
            "the layout": asdict(self.world.layout),
            "the learning-rate schedule": asdict(schedule),
            "the learning rates": [optimizers.members(each)[0].config.lr for each in self._state.optimizers.values()],
            "seed": self.seed,
            "eval_interval": self.eval_interval,
            "eval_iters": self.eval_iters,
            "full_validation": self.full_validation,
            "save_interval": self.save_interval,
            "exit_interval": self.exit_interval,
        }
        agreement.check_same_job(self.world, description, architecture_of(self._state.chunks[0]), settings)
        if folder:
            agreement.check_shared_folder(self.world, folder)

    def _settle_plan(self, start: StartingPoint) -> History:
        """Give the plan its batch sizes as they run: the past ones as they were, and the rest for this layout."""
        world = self.world
        batch = world.layout.running_batch(self.plan.batch, world.data_size, self.decrease_batch_size_if_needed)
        if isinstance(start, Resume):
            manifest = start.checkpoint.manifest
            step = manifest.step
            consumed = manifest.consumed_samples
            history = manifest.history.continued(self.plan.description, batch, consumed, self.allow_plan_change)
        else:
            step = consumed = 0
            history = History.begin(self.plan.description, batch)
        plan = history.applied_to(self.plan)
        if step > plan.steps:
            raise ResumeError(
                f"the run is at step {step}, past the plan's last step, {plan.steps}. Make the plan longer."
            )
        world.layout.check_batch(plan.batch, world.data_size, consumed)
        self.plan = plan
        return history

    def _load(self, start: StartingPoint) -> None:
        if isinstance(start, WeightsOnly):
            restore_weights(self.world, self._state, start.checkpoint)
            self._console.info(f"A new run begins with the weights of {start.checkpoint.path}")
        elif isinstance(start, Resume):
            restore(self.world, self._state, start.checkpoint)
            self._console.info(
                f"Resumed from {start.checkpoint.path}: step {self.step}, {self.consumed_samples} samples"
            )
            expected = start.checkpoint.manifest.next_lr
            rate = self._set_learning_rates()
            if not math.isclose(rate, expected, rel_tol=1e-9):
                self._console.warning(
                    f"the new settings move the next learning rate from {expected:.4g} to {rate:.4g}."
                )

    def _prepare_steps(self, cleanup: ExitStack) -> None:
        world = self.world
        plan = self.plan
        model = self._state.chunks
        self._calculator = register_microbatch_calculator(
            plan.batch,
            world.layout.micro_batch_size,
            world.data_size,
            consumed_samples=self.consumed_samples,
            replace=True,
        )
        self._loaders = build_loaders(
            world,
            plan,
            consumed_samples=self.consumed_samples,
            eval_iters=self.eval_iters,
            full_validation=self.full_validation,
            num_workers=self.num_workers,
            vocab_size=chunks.vocab_size(model[0]),
            every_stage=self.forward_step is not None,
        )
        cleanup.callback(self._loaders.close)
        optimizers.connect_loss_scale(model, self._state.optimizers)
        all_data = (plan.data, *plan.valid.values(), *plan.test.values())
        shapes_vary = self.forward_step is not None or any(data.masks.reset_attention_mask for data in all_data)
        fixed_length = None if shapes_vary else plan.seq_length
        # On a single pipeline stage, this scheduler simply accumulates gradients.
        self._scheduler = PipelineScheduler(world, model, self.forward_step, seq_length=fixed_length)

    def _open_loggers(self, cleanup: ExitStack, folder: RunFolder | None) -> None:
        with self.world.together():
            if self.world.rank == 0:
                self._loggers = [*built_in_loggers(self.plan, folder, self.log_interval, self.tensorboard_dir)]
                self._loggers += self.loggers
        for logger in self._loggers:
            cleanup.callback(logger.close)
        self._start_loggers()

    def _start_loggers(self) -> None:
        with self.world.together():
            for logger in self._loggers:
                logger.start(self.step)

    def _announce(self) -> None:
        world = self.world
        layout = world.layout
        sizes = [f"TP={layout.tensor}", f"PP={layout.pipeline}", f"DP={world.data_size}"]
        for name, size in {"VP": layout.virtual, "CP": layout.context, "EP": layout.expert}.items():
            if size > 1:
                sizes.append(f"{name}={size}")
        layers = backend.describe("local" if self._scheduler.config.transformer_impl == "local" else "te")
        self._console.info(f"{world.size} {world.device.type} ranks, {' x '.join(sizes)}; {layers}")
        self._console.info(f"{self.plan.steps} steps, {self.plan.tokens:,} tokens; global batch {self.plan.batch}")
        if self.step == self.plan.steps:
            self._console.info("The run is finished already")
