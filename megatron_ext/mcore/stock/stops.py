"""A stock script under `launch`: stop signals lead to Megatron's own save, and the launcher learns why it ended."""

import os
import signal
import sys
from typing import Any

from megatron_ext import signals
from megatron_ext.mcore.stock.settings import Settings


def set_flags(args: Any) -> None:
    if not signals.launched() or not args.save or args.exit_signal_handler:
        return
    args.exit_signal_handler = True
    if os.environ.get("RANK") == "0":
        advice = "" if args.load else "; without --load, a restart begins again at step 1"
        print(f"megatron_ext: launch sets --exit-signal-handler, so that a stop saves{advice}", file=sys.stderr)


def hear_every_signal(train: Any) -> None:
    """Megatron listens for one signal only."""
    if signals.launched() and train.exit_signal_handler:
        handler = signal.getsignal(train.exit_signal)
        for number in signals.STOP_SIGNALS:
            signal.signal(number, handler)


def note_early_exit(settings: Settings, step: int) -> None:
    """Megatron exits with 0 after a signal or its time budget, which would pass for a finished run."""
    if not settings.train.exit_interval or step % settings.train.exit_interval:
        signals.state.status = signals.STOPPED
        signals.state.resumable = bool(settings.checkpoint.save and settings.checkpoint.load)
