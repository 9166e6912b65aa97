"""`StepPolicy`: given a gradient norm, whether to step and how much to clip. This module needs no torch."""

import math
import statistics
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, TypeAlias, TypedDict, TypeVar

from megatron_ext.errors import ConfigError, ResumeError, TrainingError, whole

T = TypeVar("T")

DEFAULT_NAME = "optimizer"
"""The name of an optimizer that was given alone, and not in a dict."""

SkipReason: TypeAlias = Literal["non-finite", "above-limit", "spike", "listed", "rolled-back", "no-labels"]
SkipSteps: TypeAlias = Sequence[Sequence[int] | int] | str
"""Steps and inclusive ranges of them: `[(100, 120), 300]`, `[range(100, 121)]` or `"100-120 300"`."""

_STATE_VERSION = 1
_ADVICE = "Resume with a lower learning rate, with looser limits, or with these steps listed in skip_steps."
_CLIP_EPSILON = 1e-6  # as in torch's and Megatron's clipping


class Update(NamedTuple):
    """What became of one optimizer's step.

    Attributes:
        grad_norm: The norm of the whole model's unscaled gradient, before clipping; infinite after an overflow.
        skipped: Why the step was skipped: "non-finite", "above-limit", "spike", "listed" or, by a Trainer,
            "rolled-back" or "no-labels". None if it was taken.
        clip_factor: What the gradient was multiplied by; 1 if it was not clipped.
    """

    grad_norm: float
    skipped: SkipReason | None
    clip_factor: float


class TooManySkipsError(TrainingError):
    """More steps in a row were skipped than a policy allows."""

    @property
    def finding(self) -> str:
        """The message without its advice."""
        return str(self).removesuffix(f" {_ADVICE}")


class PolicyState(TypedDict):
    """A policy's memory, as checkpoints store it.

    Attributes:
        version: Of this format.
        step: The last step that was judged.
        norms: The latest accepted gradient norms, oldest first.
        skips: How many steps in a row were skipped up to `step`.
        skip_steps: The listed steps, as inclusive `[first, last]` ranges.
    """

    version: int
    step: int
    norms: list[float]
    skips: int
    skip_steps: list[list[int]]


class _StepRange(NamedTuple):
    first: int
    last: int


@dataclass(kw_only=True, eq=False)
class StepPolicy:
    """One optimizer's rules for clipping and skipping, and its memory of recent steps. Steps count from 1.

    A step whose gradient norm is not finite is always skipped.

    Attributes:
        clip_norm: Scale a gradient down to this norm if it is larger.
        clip_from_step: The first step to which `clip_norm` and `skip_above` apply.
        skip_above: Skip a step whose norm is above this multiple of `clip_norm`.
        spike_factor: Skip a step whose norm is above this multiple of the median of recent norms.
        spike_window: How many accepted norms that median is over. Until there are so many, nothing is a spike.
        max_consecutive_skips: More skips in a row raise `TrainingError`. Listed steps do not count.
        skip_steps: Steps to skip whatever their norm, and inclusive ranges of them, as in `[(100, 120), 300]` or
            `"100-120 300"`. None keeps those of a checkpoint.
    """

    clip_norm: float | None = None
    clip_from_step: int = 1
    skip_above: float | None = None
    spike_factor: float | None = None
    spike_window: int = 50
    max_consecutive_skips: int = 50
    skip_steps: SkipSteps | None = None
    _step: int = field(default=0, init=False, repr=False)
    _norms: list[float] = field(default_factory=list, init=False, repr=False)
    _skips: int = field(default=0, init=False, repr=False)

    def __post_init__(self) -> None:
        _check_above("clip_norm", self.clip_norm, 0)
        _check_above("skip_above", self.skip_above, 0)
        _check_above("spike_factor", self.spike_factor, 1)
        whole("clip_from_step", self.clip_from_step)
        whole("spike_window", self.spike_window)
        whole("max_consecutive_skips", self.max_consecutive_skips)
        if self.clip_norm is None and (self.skip_above is not None or self.clip_from_step != 1):
            raise ConfigError("skip_above and clip_from_step need a clip_norm.")
        self._listed: list[_StepRange] = []
        if self.skip_steps:
            self._listed = _parse_skip_steps(self.skip_steps)

    def decide(self, grad_norm: float, step: int | None = None) -> Update:
        """Judge a step, and remember it.

        Args:
            grad_norm: The norm of the step's gradient, the same on all ranks.
            step: The step's number. By default it follows the last one that was judged.

        Returns:
            Whether to skip the step, and how much to clip.

        Raises:
            TrainingError: More than `max_consecutive_skips` steps in a row were skipped.
        """
        if step is None:
            step = self._step + 1
        self._step = step
        if any(listed.first <= step <= listed.last for listed in self._listed):
            return Update(grad_norm, "listed", 1.0)
        clip_norm = None
        if step >= self.clip_from_step:
            clip_norm = self.clip_norm

        reason = self._reason_to_skip(grad_norm, clip_norm)
        if reason is not None:
            self._count_skip(reason, grad_norm)
            return Update(grad_norm, reason, 1.0)
        self._skips = 0
        self._norms = [*self._norms, grad_norm][-self.spike_window :]
        if not clip_norm:
            return Update(grad_norm, None, 1.0)
        return Update(grad_norm, None, min(1.0, clip_norm / (grad_norm + _CLIP_EPSILON)))

    def _reason_to_skip(self, grad_norm: float, clip_norm: float | None) -> SkipReason | None:
        if not math.isfinite(grad_norm):
            return "non-finite"
        if clip_norm and self.skip_above and grad_norm > self.skip_above * clip_norm:
            return "above-limit"
        if self.spike_factor and len(self._norms) == self.spike_window:
            limit = self.spike_factor * statistics.median(self._norms)
            if 0 < limit < grad_norm:  # after a run of zero gradients, every step would be a spike
                return "spike"
        return None

    def _count_skip(self, reason: SkipReason, grad_norm: float) -> None:
        self._skips += 1
        if self._skips > self.max_consecutive_skips:
            raise TooManySkipsError(
                f"{self._skips} steps in a row were skipped, more than max_consecutive_skips; the last was step "
                f"{self._step} ({reason}, gradient norm {grad_norm:.4g}). {_ADVICE}"
            )

    def state_dict(self) -> PolicyState:
        """The policy's memory, as a dict of JSON values. Its rules are not in it, except for the listed steps."""
        return PolicyState(
            version=_STATE_VERSION,
            step=self._step,
            norms=list(self._norms),
            skips=self._skips,
            skip_steps=[[listed.first, listed.last] for listed in self._listed],
        )

    def load_state_dict(self, state: PolicyState) -> None:
        """Continue from a stored memory.

        Args:
            state: A result of `state_dict`. Its listed steps are used unless this policy was given `skip_steps`.
        """
        version = state.get("version", _STATE_VERSION)
        if version != _STATE_VERSION:
            raise ResumeError(
                f"the policy's state has format version {version!r}; this release reads up to {_STATE_VERSION}. "
                "Upgrade megatron_ext."
            )
        self._step = state["step"]
        self._skips = state["skips"]
        self._norms = list(state["norms"])[-self.spike_window :]
        if self.skip_steps is None:
            self._listed = _parse_skip_steps(state["skip_steps"])


def _check_above(name: str, value: float | None, bound: int) -> None:
    if value is not None and not bound < value < math.inf:
        raise ConfigError(f"{name} must be a finite number above {bound}, or None; got {value!r}.")


def _parse_skip_steps(given: SkipSteps) -> list[_StepRange]:
    try:
        if isinstance(given, str):
            words = given.replace(",", " ").split()
            return [_range_between([int(end) for end in word.split("-")]) for word in words]
        return [steps for item in given for steps in _ranges_in(item)]
    except (ValueError, TypeError, IndexError):
        raise ConfigError(
            f'skip_steps are steps from 1 or ranges of them, as in "100-120 300" or [(100, 120)]; got {given!r}.'
        ) from None


def _ranges_in(item: Sequence[int] | int) -> list[_StepRange]:
    if isinstance(item, int):
        return [_range_between([item])]
    if not isinstance(item, range):
        return [_range_between(item)]
    if item.step == 1:
        return [_range_between([item[0], item[-1]])]
    return [_range_between([step]) for step in item]


def _range_between(ends: Sequence[int]) -> _StepRange:
    """From a single step, or from a first and a last one."""
    if len(ends) > 2 or not 1 <= ends[0] <= ends[-1]:
        raise ValueError(ends)
    return _StepRange(int(ends[0]), int(ends[-1]))


def apply_updates(
    norms: Mapping[str, float],
    policies: Mapping[str, StepPolicy],
    clip_and_step: Callable[[str, float], None],
    step: int | None = None,
    skip: SkipReason | None = None,
) -> dict[str, Update]:
    """Judge each optimizer's gradient norm, and step those that pass, with their clip factors.

    All decide before any steps: a policy may end the run, and must not leave it with half an update. With `skip`, the
    step is skipped for that reason, and the policies do not hear of it.
    """
    updates = {
        name: Update(norm, skip, 1.0) if skip else policies[name].decide(norm, step) for name, norm in norms.items()
    }
    for name, update in updates.items():
        if not update.skipped:
            clip_and_step(name, min(update.clip_factor, 1.0))
    return updates


def by_name(
    optimizers: T | Mapping[str, T], policies: StepPolicy | Mapping[str, StepPolicy] | None
) -> tuple[dict[str, T], dict[str, StepPolicy]]:
    """One optimizer or several as a dict, and under the same names the policies that were given for them."""
    named: dict[str, T]
    if isinstance(optimizers, Mapping):
        named = dict(optimizers)
    else:
        named = {DEFAULT_NAME: optimizers}

    given: dict[str, StepPolicy] = {}
    if isinstance(policies, StepPolicy):
        given = dict.fromkeys(named, policies)
    elif policies is not None:
        given = dict(policies)

    is_shared = len({id(policy) for policy in given.values()}) < len(given)  # a policy remembers one optimizer's norms
    has_unknown_name = not given.keys() <= named.keys()
    if not named or is_shared or has_unknown_name:
        raise ConfigError(f"each optimizer needs a StepPolicy of its own, under its name: {list(named)}.")
    return named, given
