"""`adapt`: rampup, and optionally our datasets, inside Megatron's own `pretrain`."""

import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

from megatron_ext import signals
from megatron_ext.errors import ConfigError
from megatron_ext.mcore import SUPPORTED
from megatron_ext.mcore.stock import modules, startup
from megatron_ext.mcore.stock.hooks import PretrainHooks
from megatron_ext.plan import Plan

T = TypeVar("T")

_PROVIDER = "train_valid_test_dataset_provider"
_KEEP_GOING = "suppress_microbatch_rampup_handling"  # without it, 0.21 saves and exits at each change of batch size
_MARK = "megatron_ext_adapted"


@dataclass(frozen=True)
class _Adaptation:
    """The mark on an adapted function, by which adapting it again replaces the hooks and does not double them."""

    original: Callable[..., Any]
    instant_data: bool


def adapt(pretrain: Callable[..., T], plan: Plan | None = None, *, allow_plan_change: bool = False) -> Callable[..., T]:
    """Give Megatron's `pretrain` a working `--rampup-batch-size`, and optionally a plan's data and batches.

    Call it before the script parses its flags. If the plan needs the parsed flags, call it again afterwards with the
    plan.

    Args:
        pretrain: `megatron.training.pretrain`, or what an earlier call of `adapt` returned.
        plan: Supplies the datasets and the batch schedule, and is recorded in `--save`. Flags that contradict it are
            refused. With None, the script keeps its own datasets.
        allow_plan_change: Resume even if the plan differs in the samples that the run has consumed, which repeats
            some data and misses other.

    Returns:
        A function to call in place of `pretrain`, with the same arguments.

    Raises:
        ConfigError: This Megatron is not supported, or has no `megatron.training`.
    """
    if plan is not None and not isinstance(plan, Plan):
        raise ConfigError(f"adapt takes a Plan, not {plan!r}.")
    earlier = getattr(pretrain, _MARK, _Adaptation(pretrain, instant_data=False))
    return _with_hooks(earlier.original, plan, earlier.instant_data, allow_plan_change)


def adapt_in_place(instant_data: bool) -> None:
    """Replace Megatron's `pretrain`, so that an unchanged script imports the adapted one. This is `launch --stock`.

    Args:
        instant_data: Read the script's data flags in our order, with no index files.
    """
    startup.prepare()
    loop = modules.training_loop()
    adapted = _with_hooks(loop.pretrain, None, instant_data, allow_plan_change=False)
    for module in (loop, modules.import_megatron("megatron.training")):
        vars(module)["pretrain"] = adapted


def _with_hooks(
    pretrain: Callable[..., T], plan: Plan | None, instant_data: bool, allow_plan_change: bool
) -> Callable[..., T]:
    startup.prepare()
    signature = inspect.signature(pretrain)
    if _PROVIDER not in signature.parameters:
        raise ConfigError(f"{pretrain!r} is not megatron.training.pretrain as we know it from {SUPPORTED}.")

    @functools.wraps(pretrain)
    def adapted(*args: Any, **options: Any) -> T:
        hooks = PretrainHooks(plan, instant_data, allow_plan_change)
        call = signature.bind(*args, **options)  # the order of the parameters differs between versions
        if plan or instant_data:
            call.arguments[_PROVIDER] = hooks.datasets_provider()
        if _KEEP_GOING in signature.parameters:
            call.arguments[_KEEP_GOING] = True
        with hooks.installed():
            result = pretrain(*call.args, **call.kwargs)
        signals.state.status = signals.FINISHED
        return result

    setattr(adapted, _MARK, _Adaptation(pretrain, instant_data))
    return adapted
