"""What torchrun starts for each rank: it connects to the launcher, runs the script, and reports how that ended."""

import faulthandler
import os
import runpy
import signal
import sys
import traceback
from typing import NoReturn

from megatron_ext import signals
from megatron_ext.cli import parse, status_of
from megatron_ext.errors import Error
from megatron_ext.launch import channel
from megatron_ext.launch.torchrun import NODE_VARIABLE


def _run(mode: str, script: str, arguments: list[str]) -> None:
    sys.argv = [script, *arguments]
    if script == "pretrain":
        from megatron_ext.cli import pretrain

        pretrain.run(parse("pretrain", arguments))
        return
    sys.path[0] = os.path.dirname(os.path.realpath(script))  # as Python does; a Megatron-LM checkout relies on it
    if mode != "script":
        from megatron_ext.mcore.stock import adapt as stock

        stock.adapt_in_place(instant_data=mode == "stock-instant")
    runpy.run_path(script, run_name="__main__")


def _traceback(error: BaseException) -> str:
    """Without our own frames at the top."""
    frames = error.__traceback__
    while (
        frames
        and frames.tb_next
        and frames.tb_frame.f_globals.get("__name__") in (__name__, "runpy")
        and frames.tb_frame.f_code.co_filename != sys.argv[0]
    ):
        frames = frames.tb_next
    return "".join(traceback.format_exception(type(error), error, frames))


def main() -> None:
    mode, script, *arguments = sys.argv[1:]
    signals.die_with_parent()
    if NODE_VARIABLE in os.environ:
        node, os.environ["MASTER_ADDR"], os.environ["MASTER_PORT"] = os.environ.pop(NODE_VARIABLE).split()
        rank = int(node) * int(os.environ["LOCAL_WORLD_SIZE"]) + int(os.environ["LOCAL_RANK"])
        os.environ.update(RANK=str(rank), ROLE_RANK=str(rank), GROUP_RANK=node)
    for number in signals.STOP_SIGNALS:  # torchrun ignores them, and we inherited that
        signal.signal(number, signals.note if script == "pretrain" else signal.SIG_DFL)
    if channel.VARIABLE not in os.environ:
        _run(mode, script, arguments)
        return
    faulthandler.register(signal.SIGUSR2, 2)
    line = channel.Channel(os.environ.pop(channel.VARIABLE))
    faulthandler.enable(2)
    real_exit = os._exit

    def finish() -> None:
        line.report(status=signals.state.status, resumable=signals.state.resumable)

    def exit_now(status: int) -> NoReturn:
        """Some scripts end this way, to skip the teardown of their process groups."""
        if status == 0:
            finish()
        real_exit(status)

    os._exit = exit_now
    try:
        _run(mode, script, arguments)
    except BaseException as error:
        clean = isinstance(error, SystemExit) and error.code in (None, 0, signals.STOPPED)
        if not clean:
            details = _traceback(error)
            brief = f"{type(error).__name__}: {error}" if isinstance(error, Error | SystemExit) else details
            sys.stdout.flush()
            bad_flags = isinstance(error, SystemExit) and "argparse" in traceback.extract_tb(error.__traceback__)[-1][0]
            status = signals.REFUSED if bad_flags else status_of(error)
            line.report(status=status, error=brief, details=details, final=bad_flags or isinstance(error, Error))
            os._exit(signals.FAILED)  # tearing down process groups could block on ranks that still wait for this one
        if isinstance(error, SystemExit) and error.code:
            signals.state.status = signals.STOPPED
    finish()


if __name__ == "__main__":
    main()
