"""`LRSchedule`: warm-up and decay over samples, computed by Megatron's scheduler."""

from dataclasses import dataclass
from typing import Any

from megatron.core.optimizer_param_scheduler import OptimizerParamScheduler

from megatron_ext.errors import ConfigError, one_of
from megatron_ext.mcore.optim.optimizer import members
from megatron_ext.plan import Plan


@dataclass(frozen=True, kw_only=True)
class LRSchedule:
    """Between an optimizer's own `lr` and `min_lr`. `decay` is where the decay ends, by default with the plan.

    The style "WSD" holds the rate, and decays only over the last `wsd_decay` before that end.
    """

    warmup: str = "0 samples"
    decay: str | None = None
    style: str = "cosine"
    wsd_decay: str | None = None
    wsd_style: str = "exponential"

    def __post_init__(self) -> None:
        one_of("the decay style", self.style, ("constant", "linear", "cosine", "inverse-square-root", "WSD"))
        one_of("wsd_style", self.wsd_style, ("exponential", "linear", "cosine", "minus_sqrt"))
        if (self.style == "WSD") != (self.wsd_decay is not None):
            raise ConfigError('the decay style "WSD" and the length of its decay go together.')

    def horizons(self, plan: Plan) -> tuple[int, int, int | None]:
        """`warmup`, `decay` and `wsd_decay` in samples."""
        warmup = plan.samples_in(self.warmup, "the warm-up")
        decay = plan.samples_in(self.decay or plan.length, "the decay")
        if warmup >= decay:
            raise ConfigError(f"the warm-up ({warmup} samples) must end before the decay does ({decay} samples).")
        last = None
        if self.wsd_decay and "step" in self.wsd_decay:  # the last steps, which are larger than a ramp's first
            count = plan.batch.steps_in(plan.samples_in(self.wsd_decay))
            last = decay - plan.batch.consumed_after(max(0, plan.batch.steps_in(decay) - count))
        elif self.wsd_decay:
            last = plan.samples_in(self.wsd_decay, "wsd_decay")
        return warmup, decay, last


class LearningRate:
    """A function of the samples consumed before a step, as in Megatron. It has no state to save."""

    def __init__(self, schedule: LRSchedule, plan: Plan, optimizer: Any) -> None:
        warmup, decay, last = schedule.horizons(plan)
        config = members(optimizer)[0].config
        self._scheduler = OptimizerParamScheduler(
            optimizer,
            init_lr=0.0,
            max_lr=config.lr,
            min_lr=config.min_lr or 0.0,
            lr_warmup_steps=warmup,
            lr_decay_steps=decay,
            lr_decay_style=schedule.style,
            start_wd=config.weight_decay,
            end_wd=config.weight_decay,
            wd_incr_steps=decay,
            wd_incr_style="constant",
            wsd_decay_steps=last,
            lr_wsd_decay_style=schedule.wsd_style,
        )

    def set(self, consumed: int) -> float:
        self._scheduler.num_steps = consumed
        self._scheduler.step(0)
        return float(self._scheduler.get_lr({}))
