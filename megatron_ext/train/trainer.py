"""`Trainer`: the loop."""

import faulthandler
import math
import os
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, suppress
from dataclasses import KW_ONLY, asdict, dataclass
from pathlib import Path
from typing import Any

from megatron_ext import signals
from megatron_ext.errors import ConfigError, whole
from megatron_ext.files import StrPath
from megatron_ext.loading.loaders import EvaluationSet, build_loaders
from megatron_ext.mcore.model import chunks
from megatron_ext.mcore.optim import optimizer as optimizers
from megatron_ext.mcore.optim.learning_rate import LearningRate, LRSchedule
from megatron_ext.mcore.runtime import backend
from megatron_ext.mcore.runtime.groups import seed_step
from megatron_ext.mcore.schedule.calculator import register_microbatch_calculator
from megatron_ext.mcore.schedule.schedulers import NonPipelineScheduler, PipelineScheduler
from megatron_ext.parallel import World
from megatron_ext.plan import Plan
from megatron_ext.runfolder.folder import RunFolder
from megatron_ext.step.metric_sums import mean
from megatron_ext.step.policy import StepPolicy, by_name
from megatron_ext.train.reporter import Evaluation, Reporter, StepResult
from megatron_ext.train.state import RunState

_IMPORTED = time.time()
_AGREED = ("seed", "eval_interval", "eval_iters", "full_validation", "save_interval", "exit_interval")


@dataclass(eq=False)
class Trainer:
    """Trains `model` through `plan`, resuming from `directory` by itself. docs/training.md has the options."""

    world: World
    plan: Plan
    model: Any
    optimizer: Any
    _: KW_ONLY
    directory: StrPath | None = None
    load: StrPath | None = None
    finetune: bool = False
    lr_schedule: LRSchedule | None = None
    policy: StepPolicy | Mapping[str, StepPolicy] | None = None
    forward_step: Callable[..., Any] | None = None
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

    def __post_init__(self) -> None:
        for name in ("eval_interval", "save_interval", "keep_checkpoints", "exit_interval"):
            if getattr(self, name) is not None:
                whole(name, getattr(self, name))
        if self.directory is None and (self.save_interval or self.keep_checkpoints):
            raise ConfigError("save_interval and keep_checkpoints need a directory (--save).")
        if self.finetune and self.load is None:
            raise ConfigError("finetune needs the weights to begin with: give load (--load).")
        if self.exit_duration_in_mins is not None and not self.exit_duration_in_mins > 0:
            raise ConfigError(f"exit_duration_in_mins must be above 0, not {self.exit_duration_in_mins}.")
        self._chunks = chunks.as_list(self.model)
        self._optimizers, given = by_name(self.optimizer, self.policy)
        chunks.check_wrapped(self._chunks)
        optimizers.check_usable(self._optimizers, saved=bool(self.directory or self.load))
        self._policies = {name: given.get(name) or StepPolicy() for name in self._optimizers}
        for name, policy in self._policies.items():
            policy.clip_norm = (
                policy.clip_norm or optimizers.members(self._optimizers[name])[0].config.clip_grad or None
            )
        self._reporter = Reporter(self.world.rank == 0, whole("log_interval", self.log_interval, 0))
        folder = None if self.directory is None else RunFolder(self.directory)
        self._state = RunState(self.world, self._chunks, self._optimizers, self._policies, self._reporter, folder)
        self._stop_requested = False
        self.stopped = False  # the last run() ended before the plan did

    @property
    def step(self) -> int:
        return self._state.step

    @property
    def consumed_samples(self) -> int:
        return self._state.consumed_samples

    def run(self) -> Iterator[StepResult]:
        """Yield the same result on every rank after each step, until the plan ends or a stop is requested."""
        with ExitStack() as cleanup:
            self._start(cleanup)
            while self.step < self.plan.steps and not self.stopped:
                self._watch()
                result = self._train_step()
                last = self.step == self.plan.steps
                if last or self._due(self.eval_interval):
                    result.evaluations.update(self._evaluate(self._loaders.valid))
                if last:
                    result.evaluations.update(self._evaluate(self._loaders.test))
                if self.directory is not None and (last or self._due(self.save_interval)):
                    self.save()
                faulthandler.cancel_dump_traceback_later()
                yield result
                if not last:
                    self._stop_if_asked()
            chunks.gather_weights(self._chunks)
            signals.state.status = signals.state.status or signals.FINISHED

    def request_stop(self) -> None:
        """Have all ranks save and stop before the next step. One rank may call this alone."""
        self._stop_requested = True

    def save(self) -> None:
        """Save a checkpoint now. All ranks call this, from inside the loop over `run()`."""
        self._watch()
        self._state.save(self._rates[0].set(self.consumed_samples), self.keep_checkpoints)
        faulthandler.cancel_dump_traceback_later()

    def _start(self, cleanup: ExitStack) -> None:
        world, plan, state = self.world, self.plan, self._state
        if state.history is not None:
            raise ConfigError("a Trainer runs once. Make a new one to resume.")
        cleanup.enter_context(signals.listening())
        cleanup.callback(faulthandler.cancel_dump_traceback_later)
        self._check_positions()
        schedule = self.lr_schedule or LRSchedule(style="constant")
        schedule.horizons(plan)  # refuse it before the folder is touched
        batch = world.layout.running_batch(plan.batch, world.data_size, self.decrease_batch_size_if_needed)
        settings: dict[str, Any] = {"the layout": asdict(world.layout), "the learning-rate schedule": asdict(schedule)}
        settings |= {
            "the learning rates": [optimizers.members(each)[0].config.lr for each in self._optimizers.values()]
        }
        settings |= {name: getattr(self, name) for name in _AGREED}
        load = None if self.load is None else RunFolder(self.load)
        self.plan = plan = state.open(cleanup, plan, batch, settings, load, self.finetune, self.allow_plan_change)
        chunks.check_replicas(world, self._chunks)
        self._rates = [LearningRate(schedule, plan, each) for each in self._optimizers.values()]
        self._first_step = self.step + 1
        rate = self._rates[0].set(self.consumed_samples)
        if state.next_lr is not None and not math.isclose(rate, state.next_lr, rel_tol=1e-9):
            self._reporter.warn(f"the new settings move the next learning rate from {state.next_lr:.4g} to {rate:.4g}.")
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
            vocab_size=chunks.vocab_size(self._chunks[0]),
            every_stage=self.forward_step is not None,
        )
        cleanup.callback(self._loaders.close)
        cleanup.callback(self._reporter.close)
        with world.together():
            board = None if self.tensorboard_dir is None else Path(self.tensorboard_dir)
            self._reporter.open(state.folder.path if state.folder else None, board, self.step)
        optimizers.connect_loss_scale(self._chunks, self._optimizers)
        packed = any(data.masks.reset_attention_mask for data in (plan.data, *plan.valid.values(), *plan.test.values()))
        kind = PipelineScheduler if world.layout.pipeline > 1 else NonPipelineScheduler
        varies = packed or self.forward_step is not None
        self._scheduler = kind(world, self._chunks, self.forward_step, seq_length=None if varies else plan.seq_length)
        self._announce()

    def _check_positions(self) -> None:
        model = chunks.unwrap(self._chunks[0])
        learned = getattr(model, "position_embedding_type", None) == "learned_absolute"
        if learned and model.max_sequence_length < self.plan.seq_length:
            raise ConfigError(
                f"seq_length {self.plan.seq_length} exceeds the model's {model.max_sequence_length} positions."
            )

    def _announce(self) -> None:
        world, plan, layout = self.world, self.plan, self.world.layout
        sizes = {"TP": layout.tensor, "PP": layout.pipeline, "DP": world.data_size}
        sizes |= {
            name: n for name, n in (("VP", layout.virtual), ("CP", layout.context), ("EP", layout.expert)) if n > 1
        }
        chosen = "local" if self._scheduler.config.transformer_impl == "local" else "te"
        shown = " x ".join(f"{name}={size}" for name, size in sizes.items())
        self._reporter.say(f"{world.size} {world.device.type} ranks, {shown}; {backend.describe(chosen)}")
        self._reporter.say(f"{plan.steps} steps, {plan.tokens:,} tokens; global batch {plan.batch}")
        if self.step == plan.steps:
            self._reporter.say("The run is finished already")

    def _train_step(self) -> StepResult:
        state, started, waited = self._state, time.perf_counter(), self._loaders.train.seconds_waited
        self._calculator.update(state.consumed_samples)
        size = self._calculator.get_current_running_global_batch_size()
        rates = [rate.set(state.consumed_samples) for rate in self._rates]
        seed_step(self.world, self.seed, state.step + 1)
        self._set_training(True)
        output = self._scheduler.forward_backward_step(self._loaders.train)
        updates = optimizers.update(self.world, self._optimizers, self._policies, state.step + 1)
        state.step, state.consumed_samples = state.step + 1, state.consumed_samples + size
        seconds, wait = self.world.maximum([time.perf_counter() - started, self._loaders.train.seconds_waited - waited])
        result = StepResult(
            step=state.step,
            consumed_samples=state.consumed_samples,
            batch_size=size,
            loss=math.nan if output.loss is None else output.loss,
            grad_norm=math.hypot(*(update.grad_norm for update in updates.values())),
            lr=rates[0],
            skipped=next((update.skipped for update in updates.values() if update.skipped), None),
            tokens_per_second=size * self.plan.seq_length / seconds,
            data_wait_seconds=wait,
            updates=updates,
            metrics=output.metrics,
        )
        tokens_left = self.plan.tokens - state.consumed_samples * self.plan.seq_length
        self._reporter.step(result, self.plan.steps, tokens_left, state.step == self._first_step)
        return result

    def _evaluate(self, sets: Mapping[str, EvaluationSet]) -> dict[str, Evaluation]:
        """It cannot disturb training: each step seeds its own random state, and a set has no cursor."""
        results = {}
        self._set_training(False)
        for name, data in sets.items():
            iterator, outputs = iter(data), []
            for count in data.num_microbatches:
                self._watch()
                outputs.append(
                    self._scheduler.forward_backward_step(iterator, forward_only=True, num_microbatches=count)
                )
            outputs = [output for output in outputs if output.tokens]
            tokens = sum(output.tokens for output in outputs)
            names = {key for output in outputs for key in output.metrics}
            metrics = {
                key: mean(sum(o.metrics.get(key, 0) * o.tokens for o in outputs), tokens) for key in sorted(names)
            }
            results[name] = Evaluation(
                mean(sum((o.loss or 0) * o.tokens for o in outputs), tokens), round(tokens), metrics
            )
            self._reporter.evaluation(self.step, name, results[name])
        self._set_training(True)
        return results

    def _set_training(self, training: bool) -> None:
        for chunk in self._chunks:
            if chunk.training != training or chunks.unwrap(chunk).training != training:
                chunk.train(training)

    def _due(self, interval: int | None) -> bool:
        return interval is not None and self.step % interval == 0

    def _stop_if_asked(self) -> None:
        minutes = (time.time() - float(os.environ.get(signals.STARTED_VARIABLE, _IMPORTED))) / 60
        reason = "the time budget" if minutes >= (self.exit_duration_in_mins or math.inf) else signals.state.reason
        outside, asked = self.world.maximum([float(reason is not None), float(self._stop_requested)])
        if outside or asked or self._due(self.exit_interval):
            if self.directory is not None:
                self.save()
            self.stopped, signals.state.status = True, signals.STOPPED if outside else None
            signals.state.resumable = self.directory is not None
            reason = next(filter(None, self.world.gather_objects(reason)), "request" if asked else "the exit interval")
            self._reporter.say(f"Stopped by {reason} after step {self.step}")

    def _watch(self) -> None:
        """If the next stretch of work outlasts the time-out, print every thread's stack and exit."""
        with suppress(OSError, ValueError):  # a notebook's stderr has no descriptor
            faulthandler.dump_traceback_later(self.world.timeout_minutes * 60, exit=True, file=sys.__stderr__ or 2)
