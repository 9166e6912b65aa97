"""`adapt`: rampup, and optionally our datasets, inside Megatron's own `pretrain`."""

import functools
import importlib
import inspect
import itertools
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch.distributed as dist
from megatron.core import num_microbatches_calculator

from megatron_ext import installs, signals
from megatron_ext.batch import BatchSchedule
from megatron_ext.errors import ConfigError, ResumeError
from megatron_ext.layout import Layout
from megatron_ext.mcore import SUPPORTED, VERSION
from megatron_ext.mcore.data.provider import dataset_provider
from megatron_ext.mcore.runtime import workarounds
from megatron_ext.mcore.schedule.calculator import Calculator, install
from megatron_ext.mcore.stock import cpu_flags as stock_cpu
from megatron_ext.mcore.stock import stops as stock_stops
from megatron_ext.mcore.stock.settings import Settings
from megatron_ext.plan import Plan
from megatron_ext.runfolder.folder import RunFolder
from megatron_ext.runfolder.history import History

_HOOKS = ("initialize_megatron", "setup_model_and_optimizer", "OptimizerParamScheduler", "checkpoint_and_decide_exit")
_PROVIDER = "train_valid_test_dataset_provider"
_prepared = False


def _module(name: str) -> Any:
    try:
        return importlib.import_module(f"megatron.training{name}")
    except ImportError as error:
        raise ConfigError(
            f"megatron.training cannot be imported ({error}). It comes with the megatron-core 0.21 wheel, and with a "
            f"Megatron-LM checkout of {SUPPORTED}."
        ) from error


def _counter() -> Any:
    """The module whose `update_train_iters` turns samples into steps."""
    return _module(".training") if hasattr(_module(".training"), "update_train_iters") else _module(".config.container")


def _prepare() -> None:
    """The patches that must be in place before the script parses its flags."""
    global _prepared
    workarounds.apply()
    if _prepared:
        return
    if installs.cpu_requested():
        stock_cpu.prepare()
        if getattr(_module(".global_vars"), "_GLOBAL_ARGS", None) is not None:
            raise ConfigError(
                "the script has parsed its flags, too late to set those that a CPU needs. Call mx.adapt(pretrain) "
                "before that; a second call can add the plan."
            )
    needed = [(_module(".training"), name) for name in _HOOKS]
    needed += [(_counter(), "update_train_iters"), (_module(".arguments"), "validate_args")]
    if missing := [f"{owner.__name__}.{name}" for owner, name in needed if not hasattr(owner, name)]:
        raise ConfigError(f"this Megatron has no {missing[0]}, which adapt relies on. It supports {SUPPORTED}.")
    _prepared = True

    def validate_args(original: Any, args: Any, *rest: Any, **options: Any) -> Any:
        if installs.cpu_requested():
            stock_cpu.set_flags(args)
        stock_stops.set_flags(args)
        ramp, args.rampup_batch_size = args.rampup_batch_size, None  # 0.16 refuses a ramp with --train-iters
        try:
            return original(args, *rest, **options)
        finally:
            args.rampup_batch_size = ramp

    for owner in (_module(".arguments"), _module(".initialize")):
        if hasattr(owner, "validate_args"):
            workarounds.wrap(owner, "validate_args")(validate_args)

    @workarounds.wrap(_counter(), "update_train_iters")
    def _(original: Any, train: Any) -> None:
        calculator = num_microbatches_calculator._GLOBAL_NUM_MICROBATCHES_CALCULATOR
        if isinstance(calculator, Calculator):
            train.train_iters = calculator.batch.steps_in(train.train_samples)
        elif calculator is None:  # 0.21 counts before it has a calculator; `_Job.start` counts again
            train.train_iters = train.train_iters or train.train_samples // train.global_batch_size
        else:
            original(train)


@dataclass
class _Job:
    """One call of `pretrain`."""

    plan: Plan | None
    instant_data: bool
    allow_plan_change: bool
    cleanup: ExitStack

    def start(self, initialize: Any, *args: Any, **options: Any) -> Any:
        """Once Megatron has its flags and its ranks, and before it counts anything."""
        result = initialize(*args, **options)
        self.settings = settings = Settings(_module(".global_vars"))
        train, own_data = settings.train, self.instant_data and self.plan is None
        stock_stops.hear_every_signal(train)
        if settings.checkpoint.save and dist.get_rank() == 0:
            self.cleanup.enter_context(RunFolder(settings.checkpoint.save).claim())
        settings.check_validation()
        if own_data:
            self.plan = settings.instant_plan()
        if self.plan:
            settings.check_against(self.plan, own_data)
        self.batch = batch = self.plan.batch if self.plan else settings.batch()
        self.calculator = None
        if len(batch.table) > 1 or train.rampup_batch_size or settings.stages:
            if any(later < size for (_, size), (_, later) in itertools.pairwise(batch.table)):
                raise ConfigError(f"Megatron's loop needs a batch size that never shrinks; this one is {batch}.")
            theirs, chunks = num_microbatches_calculator, settings.args.virtual_pipeline_model_parallel_size or 1
            grouped = chunks > 1 and not settings.args.microbatch_group_size_per_vp_stage
            stages = {"pipeline": settings.args.pipeline_model_parallel_size, "virtual": chunks} if grouped else {}
            layout = Layout(theirs.get_micro_batch_size(), **stages)
            ranks = settings.args.data_parallel_size
            self.calculator = install(Calculator(batch, layout, ranks, train.decrease_batch_size_if_needed, 0))
            if VERSION >= (0, 21):
                train.train_iters = settings.steps(batch)
        return result

    def scheduler(self, make: Any, *args: Any, **options: Any) -> Any:
        """Megatron multiplies iterations by the final batch size, which a ramp does not have at first."""
        settings = self.settings
        if self.calculator and not settings.train.train_samples and not settings.converts_horizons:
            size, after = settings.train.global_batch_size, self.batch.consumed_after
            decay, fraction = options["lr_decay_steps"] // size, settings.scheduler.lr_warmup_fraction
            if options.get("wsd_decay_steps"):
                options["wsd_decay_steps"] = after(decay) - after(decay - options["wsd_decay_steps"] // size)
            options["lr_warmup_steps"] = (
                after(options["lr_warmup_steps"] // size) if fraction is None else fraction * after(decay)
            )
            options["lr_decay_steps"], options["wd_incr_steps"] = after(decay), after(options["wd_incr_steps"] // size)
        return make(*args, **options)

    def resumed(self, set_up: Any, *args: Any, **options: Any) -> Any:
        """Once the checkpoint, if any, is loaded."""
        result = set_up(*args, **options)
        consumed = self.settings.consumed_samples
        if calculator := self.calculator:
            calculator.layout.check_batch(calculator.running, calculator.data_parallel_size, consumed)
            calculator.update(consumed)
        if self.plan:
            self._record(self.plan, self.batch, consumed)
        elif consumed:
            _check_never_ours(RunFolder(self.settings.checkpoint.load), consumed)
        return result

    def decide_exit(self, decide: Any, *args: Any, **options: Any) -> Any:
        """After each step."""
        if leaving := decide(*args, **options):
            step = inspect.signature(decide).bind(*args, **options).arguments["iteration"]
            stock_stops.note_early_exit(self.settings, step)
        return leaving

    def _record(self, plan: Plan, batch: BatchSchedule, consumed: int) -> None:
        """Megatron's checkpoints know nothing of the plan, so it is kept beside them."""
        description, folders = plan.describe(), self.settings.checkpoint
        history = History.begin(description, batch)
        if consumed and Path(folders.load, "run.json").exists():
            history = (
                RunFolder(folders.load).read_history().continued(description, batch, consumed, self.allow_plan_change)
            )
        elif consumed and description["data"]["kind"] != "megatron" and not self.allow_plan_change:
            raise ResumeError(
                f"the run in {folders.load} has consumed {consumed} samples in another order, so ours would repeat "
                "some and miss others. Keep its datasets, use MegatronOrder, or pass allow_plan_change=True to adapt."
            )
        dist.barrier()
        if folders.save and dist.get_rank() == 0:
            RunFolder(folders.save).write_history(history)

    def provide(self, *args: Any, **options: Any) -> Any:
        if self.plan is None:
            raise ConfigError("Megatron asked for its datasets before it was initialised.")
        dense, full = self.settings.args.create_attention_mask_in_dataloader, self.settings.validation.full_validation
        return dataset_provider(self.plan, create_attention_mask=dense, full_validation=full)(*args, **options)


def _check_never_ours(folder: RunFolder, consumed: int) -> None:
    if (record := folder.path / "run.json").exists() and folder.read_history().plan["data"]["kind"] != "megatron":
        raise ResumeError(
            f"the run in {folder.path} has read {consumed} samples in our order, and the script's own data would "
            f"repeat some and miss others. Give --instant-data or the plan again, or delete {record}."
        )


def adapt(
    pretrain: Callable[..., Any], plan: Plan | None = None, *, allow_plan_change: bool = False
) -> Callable[..., Any]:
    """`megatron.training.pretrain` with a working `--rampup-batch-size`; with a `plan`, on its data and batches too.

    Call it before the script parses its flags.
    """
    if plan is not None and not isinstance(plan, Plan):
        raise ConfigError(f"adapt takes a Plan, not {plan!r}.")
    original, instant_data = getattr(pretrain, "megatron_ext_adapted", (pretrain, False))
    return _adapted(original, plan, instant_data, allow_plan_change)


def adapt_in_place(instant_data: bool) -> None:
    """For `launch --stock`: the script's own import then finds the adapted function."""
    _prepare()
    _module("").pretrain = _module(".training").pretrain = _adapted(
        _module(".training").pretrain, None, instant_data, False
    )


def _adapted(
    pretrain: Callable[..., Any], plan: Plan | None, instant_data: bool, allow_change: bool
) -> Callable[..., Any]:
    _prepare()
    signature = inspect.signature(pretrain)
    if _PROVIDER not in signature.parameters:
        raise ConfigError(f"{pretrain!r} is not megatron.training.pretrain as we know it from {SUPPORTED}.")

    @functools.wraps(pretrain)
    def adapted(*args: Any, **options: Any) -> Any:
        stack, training, call = ExitStack(), _module(".training"), signature.bind(*args, **options)
        job = _Job(plan, instant_data, allow_change, stack)
        if plan or instant_data:
            call.arguments[_PROVIDER] = provider = functools.partial(job.provide)
            vars(provider).update(
                is_distributed=True, __signature__=inspect.signature(lambda sizes, vp_stage=None: None)
            )
        if "suppress_microbatch_rampup_handling" in signature.parameters:  # or it exits at each change of size
            call.arguments["suppress_microbatch_rampup_handling"] = True
        with stack:
            for name, hook in zip(_HOOKS, (job.start, job.resumed, job.scheduler, job.decide_exit), strict=True):
                stack.callback(setattr, training, name, getattr(training, name))
                workarounds.wrap(training, name)(hook)
            result = pretrain(*call.args, **call.kwargs)
        signals.state.status = signals.FINISHED
        return result

    vars(adapted)["megatron_ext_adapted"] = (pretrain, instant_data)
    return adapted
