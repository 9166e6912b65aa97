"""`LRSchedule`: warm-up and decay over samples, computed by Megatron's scheduler."""

import math
from dataclasses import dataclass
from typing import Literal, NamedTuple, TypeAlias, get_args

from megatron.core.optimizer import MegatronOptimizer, OptimizerConfig
from megatron.core.optimizer_param_scheduler import OptimizerParamScheduler

from megatron_ext.errors import ConfigError, one_of
from megatron_ext.mcore.optim.optimizer import members
from megatron_ext.plan import Plan
from megatron_ext.runfolder.manifest import Rates
from megatron_ext.units import counts_tokens

DecayStyle: TypeAlias = Literal["constant", "linear", "cosine", "inverse-square-root", "WSD"]
WSDStyle: TypeAlias = Literal["exponential", "linear", "cosine", "minus_sqrt"]


class Horizons(NamedTuple):
    """The lengths of an `LRSchedule` in samples.

    Attributes:
        warmup: Where the warm-up ends.
        decay: Where the decay ends.
        wsd_decay: How long the decay of the style "WSD" lasts; None for other styles.
    """

    warmup: int
    decay: int
    wsd_decay: int | None


@dataclass(frozen=True, kw_only=True)
class LRSchedule:
    """The learning rate over a run: from 0 up to the optimizer's `lr`, then down to its `min_lr`.

    Lengths carry their unit, as in "2000 steps", "1M samples" or "10B tokens". Where the sequence length changes, the
    schedule advances by tokens if the decay's end is given in tokens or epochs, and otherwise by samples.

    Attributes:
        warmup: The length of the linear warm-up.
        decay: Where the decay ends, counted from the start of the run. By default it ends with the plan.
        style: The shape of the decay. "WSD" holds the rate, and decays only over the last `wsd_decay`.
        wsd_decay: The length of the decay, for the style "WSD" only.
        wsd_style: The shape of that decay.
        initial_lr: The rate at which the warm-up begins.
        weight_decay: Raise the weight decay over the run from the first to the second, in place of the optimizer's.
        weight_decay_style: The shape of that rise.
        scale_with_batch: Multiply the rate by the square root of how much the batch has grown since step 1, in tokens.
    """

    warmup: str = "0 samples"
    decay: str | None = None
    style: DecayStyle = "cosine"
    wsd_decay: str | None = None
    wsd_style: WSDStyle = "exponential"
    initial_lr: float = 0.0
    weight_decay: tuple[float, float] | None = None
    weight_decay_style: Literal["linear", "cosine"] = "linear"
    scale_with_batch: bool = False

    def __post_init__(self) -> None:
        one_of("the decay style", self.style, get_args(DecayStyle))
        one_of("wsd_style", self.wsd_style, get_args(WSDStyle))
        one_of("weight_decay_style", self.weight_decay_style, ("linear", "cosine"))
        start, end = self.weight_decay or (0, 0)
        if not (self.initial_lr >= 0 and 0 <= start <= end):
            raise ConfigError("initial_lr must be at least 0, and weight_decay must rise from at least 0.")
        if (self.style == "WSD") != (self.wsd_decay is not None):
            raise ConfigError('the decay style "WSD" and the length of its decay go together.')

    def horizons(self, plan: Plan) -> Horizons:
        """The schedule's lengths in samples.

        Args:
            plan: Gives the batch sizes and the sequence length by which steps and tokens are converted.
        """
        warmup = plan.samples_in(self.warmup, "the warm-up")
        if self.decay:
            decay = plan.samples_in(self.decay, "the decay")
        else:
            decay = plan.samples_in(plan.length, "the decay")
        if warmup >= decay:
            raise ConfigError(f"the warm-up ({warmup} samples) must end before the decay does ({decay} samples).")
        return Horizons(warmup, decay, self._wsd_samples(plan, decay))

    def check_wsd(self, plan: Plan) -> None:
        """Refuse a decay that begins within the warm-up, after which the rate would drop at once."""
        warmup, decay, length = self.horizons(plan)
        if length is not None and decay - length < warmup:
            raise ConfigError(
                f"the WSD decay would begin at sample {decay - length}, before the warm-up ends at {warmup}. Shorten "
                "one of the two."
            )

    def _wsd_samples(self, plan: Plan, decay_end: int) -> int | None:
        if not self.wsd_decay:
            return None
        if counts_tokens(self.wsd_decay) and len(plan.seq_lengths.table) > 1:
            tokens_before = max(0, plan.tokens_after(decay_end) - plan.tokens_in(self.wsd_decay))
            return decay_end - plan.seq_lengths.samples_within(tokens_before)
        if "step" not in self.wsd_decay:
            return plan.samples_in(self.wsd_decay, "wsd_decay")
        # These are the last steps before the end, which hold more samples than as many steps at the start of a ramp.
        steps = plan.batch.steps_in(plan.samples_in(self.wsd_decay))
        steps_before = max(0, plan.batch.steps_in(decay_end) - steps)
        return decay_end - plan.batch.consumed_after(steps_before)


class LearningRate:
    """Sets an optimizer's rate from the samples consumed before a step, as Megatron does.

    Args:
        rates: The schedule. If it is a checkpoint's, its rates replace those that the optimizer was built with.
        optimizer: One of Megatron's.
        plan: With the batch sizes and sequence lengths as they run.
    """

    def __init__(self, rates: Rates, optimizer: MegatronOptimizer, plan: Plan) -> None:
        self._rates = rates
        self._optimizer = optimizer
        self._plan = plan
        config = members(optimizer)[0].config
        if (rates.lr, rates.min_lr, rates.decoupled_lr, rates.decoupled_min_lr) != _limits_of(config):
            _replace_limits(optimizer, config, rates)
        self._scheduler = OptimizerParamScheduler(  # its "steps" are samples
            optimizer,
            init_lr=rates.initial_lr,
            max_lr=rates.lr,
            min_lr=rates.min_lr,
            lr_warmup_steps=rates.warmup,
            lr_decay_steps=rates.decay,
            lr_decay_style=rates.style,
            start_wd=rates.start_weight_decay,
            end_wd=rates.end_weight_decay,
            wd_incr_steps=rates.weight_decay_samples,
            wd_incr_style=rates.weight_decay_style,
            wsd_decay_steps=rates.wsd_decay,
            lr_wsd_decay_style=rates.wsd_style,
        )

    def set(self, consumed: int) -> float:
        """Give the optimizer the rate for the step that follows `consumed` samples, and return that rate."""
        self._scheduler.num_steps = consumed
        if self._rates.counts_tokens:
            self._scheduler.num_steps = self._plan.tokens_after(consumed) / self._plan.seq_length
        self._scheduler.step(0)
        scale = 1.0
        if self._rates.scale_with_batch:
            scale = math.sqrt(self._batch_tokens(consumed) / self._batch_tokens(0))
            for group in self._optimizer.param_groups:
                group["lr"] *= scale
        return scale * float(self._scheduler.get_lr({}))

    def _batch_tokens(self, consumed: int) -> int:
        return self._plan.batch.size_at(consumed) * self._plan.seq_lengths.length_at(consumed)


def rates_of(schedule: LRSchedule, plan: Plan, optimizer: MegatronOptimizer) -> Rates:
    """The schedule for this plan and this optimizer, in numbers."""
    horizons = schedule.horizons(plan)
    by_tokens = counts_tokens(schedule.decay or plan.length)
    if by_tokens:
        horizons = _by_tokens(schedule, horizons, plan)
    config = members(optimizer)[0].config
    lr, min_lr, decoupled_lr, decoupled_min_lr = _limits_of(config)
    if schedule.initial_lr > lr:
        raise ConfigError(f"the warm-up begins at {schedule.initial_lr}, above the learning rate, {lr}.")
    start, end = schedule.weight_decay or (config.weight_decay, config.weight_decay)
    return Rates(
        lr=lr,
        min_lr=min_lr,
        decoupled_lr=decoupled_lr,
        decoupled_min_lr=decoupled_min_lr,
        initial_lr=float(schedule.initial_lr),
        style=schedule.style,
        warmup=horizons.warmup,
        decay=horizons.decay,
        wsd_style=schedule.wsd_style,
        wsd_decay=horizons.wsd_decay,
        weight_decay_style=schedule.weight_decay_style if schedule.weight_decay else "constant",
        start_weight_decay=float(start),
        end_weight_decay=float(end),
        weight_decay_samples=plan.tokens // plan.seq_length if by_tokens else plan.samples,
        counts_tokens=by_tokens,
        scale_with_batch=schedule.scale_with_batch,
    )


def _by_tokens(schedule: LRSchedule, horizons: Horizons, plan: Plan) -> Horizons:
    """In samples of the first length. With one length, nothing changes."""
    wsd_decay = None
    if schedule.wsd_decay and counts_tokens(schedule.wsd_decay):
        wsd_decay = plan.tokens_in(schedule.wsd_decay) // plan.seq_length
    elif horizons.wsd_decay is not None:
        start = horizons.decay - horizons.wsd_decay  # which may lie before the run
        tokens = plan.tokens_after(horizons.decay) - plan.tokens_after(max(0, start))
        wsd_decay = tokens // plan.seq_length - min(0, start)
    warmup, decay = (
        plan.tokens_in(each) // plan.seq_length for each in (schedule.warmup, schedule.decay or plan.length)
    )
    return Horizons(warmup, decay, wsd_decay)


def _limits_of(config: OptimizerConfig) -> tuple[float, float, float | None, float | None]:
    decoupled = [None if each is None else float(each) for each in (config.decoupled_lr, config.decoupled_min_lr)]
    return float(config.lr), float(config.min_lr or 0), decoupled[0], decoupled[1]


def _replace_limits(optimizer: MegatronOptimizer, config: OptimizerConfig, rates: Rates) -> None:
    """Megatron's scheduler takes them from each parameter group."""
    if (rates.decoupled_lr is None) != (config.decoupled_lr is None) or config.decoupled_lr == config.lr:
        raise ConfigError(f"the checkpoint's schedule has decoupled_lr={rates.decoupled_lr}. Give that too.")
    for group in optimizer.param_groups:
        is_decoupled = group["max_lr"] == config.decoupled_lr
        group["max_lr"] = rates.decoupled_lr if is_decoupled else rates.lr
        group["min_lr"] = rates.min_lr
        if is_decoupled and rates.decoupled_min_lr is not None:
            group["min_lr"] = rates.decoupled_min_lr
