"""`LRSchedule`: warm-up and decay over samples, computed by Megatron's scheduler."""

from dataclasses import dataclass
from typing import Literal, NamedTuple, TypeAlias, get_args

from megatron.core.optimizer import MegatronOptimizer
from megatron.core.optimizer_param_scheduler import OptimizerParamScheduler

from megatron_ext.errors import ConfigError, one_of
from megatron_ext.mcore.optim.optimizer import members
from megatron_ext.plan import Plan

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

    Lengths carry their unit, as in "2000 steps", "1M samples" or "10B tokens".

    Attributes:
        warmup: The length of the linear warm-up.
        decay: Where the decay ends, counted from the start of the run. By default it ends with the plan.
        style: The shape of the decay. "WSD" holds the rate, and decays only over the last `wsd_decay`.
        wsd_decay: The length of the decay, for the style "WSD" only.
        wsd_style: The shape of that decay.
    """

    warmup: str = "0 samples"
    decay: str | None = None
    style: DecayStyle = "cosine"
    wsd_decay: str | None = None
    wsd_style: WSDStyle = "exponential"

    def __post_init__(self) -> None:
        one_of("the decay style", self.style, get_args(DecayStyle))
        one_of("wsd_style", self.wsd_style, get_args(WSDStyle))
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

    def _wsd_samples(self, plan: Plan, decay_end: int) -> int | None:
        if not self.wsd_decay:
            return None
        if "step" not in self.wsd_decay:
            return plan.samples_in(self.wsd_decay, "wsd_decay")
        # These are the last steps before the end, which hold more samples than as many steps at the start of a ramp.
        steps = plan.batch.steps_in(plan.samples_in(self.wsd_decay))
        steps_before = max(0, plan.batch.steps_in(decay_end) - steps)
        return decay_end - plan.batch.consumed_after(steps_before)


class LearningRate:
    """Sets an optimizer's rate from the samples consumed before a step, as Megatron does. It has no state to save."""

    def __init__(self, schedule: LRSchedule, plan: Plan, optimizer: MegatronOptimizer) -> None:
        horizons = schedule.horizons(plan)
        config = members(optimizer)[0].config
        min_lr = config.min_lr
        if min_lr is None:
            min_lr = 0.0
        self._scheduler = OptimizerParamScheduler(  # its "steps" are samples
            optimizer,
            init_lr=0.0,
            max_lr=config.lr,
            min_lr=min_lr,
            lr_warmup_steps=horizons.warmup,
            lr_decay_steps=horizons.decay,
            lr_decay_style=schedule.style,
            start_wd=config.weight_decay,
            end_wd=config.weight_decay,
            wd_incr_steps=horizons.decay,
            wd_incr_style="constant",
            wsd_decay_steps=horizons.wsd_decay,
            lr_wsd_decay_style=schedule.wsd_style,
        )

    def set(self, consumed: int) -> float:
        """Give the optimizer the rate for the step that follows `consumed` samples, and return that rate."""
        self._scheduler.num_steps = consumed
        self._scheduler.step(0)
        return float(self._scheduler.get_lr({}))
