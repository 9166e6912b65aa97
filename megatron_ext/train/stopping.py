"""Ending a run early: on request, at a signal, or when its time is up."""

import os
import time
from dataclasses import dataclass

from megatron_ext import signals
from megatron_ext.parallel import World

_IMPORTED_AT = time.time()
_TIME_BUDGET = "the time budget"


@dataclass(frozen=True)
class Stop:
    """A decision to stop, the same on all ranks.

    Attributes:
        reason: What caused it, in words.
        imposed: A signal or the time budget caused it, and not the script. The job should then be started again.
    """

    reason: str
    imposed: bool

    @property
    def by_signal(self) -> bool:
        """Whether the job may be killed soon."""
        return self.imposed and self.reason != _TIME_BUDGET


class Stopper:
    """Decides between two steps whether the run stops. One rank's reason is enough to stop them all.

    Attributes:
        requested: Whether the script has asked this rank to stop.
        save_is_due: Whether a timed save was due at the last decision. It is agreed on in the same collective.
    """

    def __init__(self, world: World, save_minutes: float) -> None:
        self._world = world
        self.requested = False
        self.save_is_due = False
        self.save_minutes = save_minutes
        self._saved_at = time.monotonic()

    def restart_save_timer(self) -> None:
        self._saved_at = time.monotonic()
        self.save_is_due = False

    def decide(self, budget_minutes: float | None) -> Stop | None:
        """A collective."""
        own_reason = _imposed_reason(budget_minutes)
        is_due = 0 < 60 * self.save_minutes <= time.monotonic() - self._saved_at
        imposed, requested, due = self._world.maximum(
            [float(bool(each)) for each in (own_reason, self.requested, is_due)]
        )
        self.save_is_due = bool(due)
        if imposed:
            reasons = {reason for reason in self._world.gather_objects(own_reason) if reason}
            return Stop(min(reasons - {_TIME_BUDGET}, default=_TIME_BUDGET), imposed=True)
        if requested:
            return Stop("request", imposed=False)
        return None


def _imposed_reason(budget_minutes: float | None) -> str | None:
    if signals.state.reason is None and budget_minutes is not None:
        started = float(os.environ.get(signals.STARTED_VARIABLE, _IMPORTED_AT))
        if time.time() - started >= 60 * budget_minutes:
            return _TIME_BUDGET
    return signals.state.reason
