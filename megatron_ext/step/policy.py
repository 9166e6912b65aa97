"""`StepPolicy`: given a gradient norm, whether to step and how much to clip."""

import math
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

from megatron_ext.errors import ConfigError, TrainingError, whole

T = TypeVar("T")
DEFAULT_NAME = "optimizer"


class Update(NamedTuple):
    """What became of one optimizer's step."""

    grad_norm: float
    skipped: str | None  # "non-finite", "above-limit", "spike" or "listed"
    clip_factor: float


@dataclass(kw_only=True, eq=False)
class StepPolicy:
    """One optimizer's rules, and its memory of recent steps. Steps count from 1.

    `skip_above` is a multiple of `clip_norm`; `spike_factor` one of the median of the last `spike_window` norms that
    were accepted. `skip_steps` holds inclusive ranges, as in [(100, 120)] or "100-120 300"; None keeps a checkpoint's.
    """

    clip_norm: float | None = None
    clip_from_step: int = 1
    skip_above: float | None = None
    spike_factor: float | None = None
    spike_window: int = 50
    max_consecutive_skips: int = 50
    skip_steps: Sequence[tuple[int, int] | int | range] | str | None = None
    _step: int = field(default=0, init=False, repr=False)
    _norms: list[float] = field(default_factory=list, init=False, repr=False)
    _skips: int = field(default=0, init=False, repr=False)

    def __post_init__(self) -> None:
        for name, least in (("clip_norm", 0), ("skip_above", 0), ("spike_factor", 1)):
            if (value := getattr(self, name)) is not None and not least < value < math.inf:
                raise ConfigError(f"{name} must be a finite number above {least}, or None; got {value!r}.")
        for name in ("clip_from_step", "spike_window", "max_consecutive_skips"):
            whole(name, getattr(self, name))
        if self.clip_norm is None and (self.skip_above is not None or self.clip_from_step != 1):
            raise ConfigError("skip_above and clip_from_step need a clip_norm.")
        self._ranges = _ranges(self.skip_steps or ())

    def decide(self, grad_norm: float, step: int | None = None) -> Update:
        """Judge the next step, or step number `step`, and remember it."""
        self._step = self._step + 1 if step is None else step
        if any(first <= self._step <= last for first, last in self._ranges):
            return Update(grad_norm, "listed", 1.0)
        clip = self.clip_norm if self._step >= self.clip_from_step else None
        skipped = None
        if not math.isfinite(grad_norm):
            skipped = "non-finite"
        elif clip and self.skip_above and grad_norm > self.skip_above * clip:
            skipped = "above-limit"
        elif self.spike_factor and len(self._norms) == self.spike_window:
            skipped = "spike" if grad_norm > self.spike_factor * statistics.median(self._norms) > 0 else None
        self._skips = self._skips + 1 if skipped else 0
        if self._skips > self.max_consecutive_skips:
            raise TrainingError(
                f"{self._skips} steps in a row were skipped, more than max_consecutive_skips; the last was step "
                f"{self._step} ({skipped}, gradient norm {grad_norm:.4g}). Resume with a lower learning rate, "
                "with looser limits, or with these steps listed in skip_steps."
            )
        if skipped:
            return Update(grad_norm, skipped, 1.0)
        self._norms = [*self._norms, grad_norm][-self.spike_window :]
        return Update(grad_norm, None, min(1.0, clip / (grad_norm + 1e-6)) if clip else 1.0)

    def state_dict(self) -> dict[str, Any]:
        ranges = [list(each) for each in self._ranges]
        return {"version": 1, "step": self._step, "norms": self._norms, "skips": self._skips, "skip_steps": ranges}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._step, self._skips = state["step"], state["skips"]
        self._norms = list(state["norms"])[-self.spike_window :]
        if self.skip_steps is None:
            self._ranges = _ranges(state["skip_steps"])


def _ranges(given: Any) -> list[tuple[int, int]]:
    try:
        if isinstance(given, str):
            given = [[int(end) for end in word.split("-")] for word in given.replace(",", " ").split()]
        ends: list[Any] = []
        for each in given:
            if isinstance(each, range):
                ends += [[each[0], each[-1]]] if each.step == 1 else [[step] for step in each]
            else:
                ends.append([each] if isinstance(each, int) else each)
        if all(len(each) <= 2 and 1 <= each[0] <= each[-1] for each in ends):
            return [(int(each[0]), int(each[-1])) for each in ends]
    except (ValueError, TypeError, IndexError):
        pass
    raise ConfigError(
        f'skip_steps are steps from 1 or ranges of them, as in "100-120 300" or [(100, 120)]; got {given!r}.'
    )


def by_name(
    optimizers: T | Mapping[str, T], policies: StepPolicy | Mapping[str, StepPolicy] | None
) -> tuple[dict[str, T], dict[str, StepPolicy]]:
    """One optimizer or several as a dict, and the policies given for them."""
    named = dict(optimizers) if isinstance(optimizers, Mapping) else {DEFAULT_NAME: optimizers}
    rules = {next(iter(named), ""): policies} if isinstance(policies, StepPolicy) else dict(policies or {})
    shared = len({id(policy) for policy in rules.values()}) < len(rules)
    if not named or shared or rules.keys() - named.keys() or (isinstance(policies, StepPolicy) and len(named) > 1):
        raise ConfigError(f"each optimizer needs a StepPolicy of its own, under its name: {list(named)}.")
    return named, rules
