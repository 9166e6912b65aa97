"""`Health`: whether a run is still learning, and up to which step its weights are known to be good.

Weights are judged by the step that follows them: an update that ruins the model looks like any other, until the next
loss is computed.
"""

import itertools
import math
import statistics

import msgspec

# A loss is too high once it exceeds the lowest running mean by both of these.
_MARGIN = 1.0
_RELATIVE_MARGIN = 0.5

_WEIGHT_IN_MEAN = 0.05
_MOST_SKIPPED = 0.8  # of a whole run's steps

# A spike is judged against the latest steps.
LONGEST_SPIKE = 100
_RECENT_STEPS = 32
_LEVEL_STEPS = 8  # the level is the median of these, and with fewer nothing finite is a spike
_DEVIATIONS = 6
_CHANGE_TO_DEVIATION = 1.048  # for normal noise, from the median change between two steps


class Health(msgspec.Struct, kw_only=True):
    """It is the same on all ranks, and each checkpoint stores it.

    Attributes:
        finite_step: The latest step whose weights then gave a finite loss.
        healthy_step: The latest step whose weights then gave a loss at the usual level, and finite gradients.
        loss_is_finite: Whether the latest loss was finite.
        loss_is_usual: Whether it was also at the usual level.
        mean_loss: A running mean of the finite losses.
        lowest_mean_loss: The lowest that this mean has been on the present data.
        attempted_steps: The steps that were meant to update the weights, which leaves out the listed ones.
        skipped_steps: Those of them in which no optimizer did.
        recent_losses: The latest on the present data, without spikes.
        spike_start: The first of the latest steps, if all of them have been spikes.
        spike_steps: How many those are, without the listed ones.
    """

    finite_step: int = 0
    healthy_step: int = 0
    loss_is_finite: bool = True
    loss_is_usual: bool = True
    mean_loss: float | None = None
    lowest_mean_loss: float | None = None
    attempted_steps: int = 0
    skipped_steps: int = 0
    recent_losses: tuple[float, ...] = ()
    spike_start: int | None = None
    spike_steps: int = 0

    def is_spike(self, loss: float, margin: float) -> bool:
        """Whether a loss is not finite, or lies above the recent level by `margin` and by six times the noise.

        The noise is taken from the changes between steps, so that a falling loss does not pass for it.
        """
        if not math.isfinite(loss):
            return True
        if len(self.recent_losses) < _LEVEL_STEPS:
            return False
        rise = loss - statistics.median(self.recent_losses[-_LEVEL_STEPS:])
        if rise <= margin:
            return False
        change = statistics.median(abs(now - before) for before, now in itertools.pairwise(self.recent_losses))
        return rise > _DEVIATIONS * _CHANGE_TO_DEVIATION * change

    def follow(self, step: int, loss: float, is_spike: bool) -> None:
        """Keep the recent level. A spike that does not end is the new level."""
        if not is_spike:
            self.recent_losses = (*self.recent_losses[1 - _RECENT_STEPS :], loss)
            self.spike_start, self.spike_steps = None, 0
            return
        self.spike_start = self.spike_start or step
        self.spike_steps += 1
        if self.spike_steps > LONGEST_SPIKE:
            self.recent_losses = ()

    def judge(self, step: int, loss: float, grad_norm: float) -> None:
        """Learn from a step what the weights before it were worth."""
        self.loss_is_finite = math.isfinite(loss)
        self.loss_is_usual = self.loss_is_finite and not self._is_high(loss)
        if self.loss_is_usual and math.isfinite(grad_norm):
            self.healthy_step = step - 1
        if self.loss_is_finite:
            self.finite_step = step - 1
            self._add_to_mean(loss)

    def count(self, skipped: bool) -> None:
        """Count a step that was meant to update the weights."""
        self.attempted_steps += 1
        self.skipped_steps += skipped

    def forget_level(self) -> None:
        """Other data is about to begin, and its loss may well be higher."""
        self.mean_loss = None
        self.lowest_mean_loss = None
        self.recent_losses = ()

    def failure_reason(self) -> str | None:
        """Why a run that ends now has failed, if it has."""
        if not self.loss_is_finite:
            return "its last loss is not finite"
        if self.attempted_steps and self.skipped_steps >= _MOST_SKIPPED * self.attempted_steps:
            return f"{self.skipped_steps} of its {self.attempted_steps} steps were skipped"
        return None

    def _is_high(self, loss: float) -> bool:
        lowest = self.lowest_mean_loss
        return lowest is not None and loss > lowest + max(_MARGIN, _RELATIVE_MARGIN * abs(lowest))

    def _add_to_mean(self, loss: float) -> None:
        if self.mean_loss is None or self.lowest_mean_loss is None:
            self.mean_loss = loss
            self.lowest_mean_loss = loss
        self.mean_loss += _WEIGHT_IN_MEAN * (loss - self.mean_loss)
        self.lowest_mean_loss = min(self.lowest_mean_loss, self.mean_loss)
