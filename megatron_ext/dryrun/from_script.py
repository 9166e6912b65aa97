"""Taking the plan and the layout from a user's script, by running it up to where it would start its ranks."""

import os
import runpy
import sys
from collections.abc import Iterator, MutableMapping, Sequence
from contextlib import ExitStack, contextmanager, redirect_stdout
from typing import Any, NoReturn

import megatron_ext
from megatron_ext.dryrun.job import PlannedJob
from megatron_ext.errors import ConfigError
from megatron_ext.files import read_text
from megatron_ext.layout import Layout
from megatron_ext.messages import NOTE, get_logger
from megatron_ext.plan import Plan

log = get_logger(__name__)

_STARTS_OF_TRAINING = ("initialize", "adapt", "dataset_provider")


class _ReachedTraining(BaseException):
    """Ends the script. It is no `Exception`, so that the script's own handlers let it through."""


def job_from_script(path: str, arguments: Sequence[str]) -> PlannedJob:
    """The last `Plan` that the script makes, and the `Layout` that it gives to `initialize`."""
    if not os.path.isfile(path):
        raise ConfigError(f"{path} is neither a run folder nor a script.")
    layout = Layout()
    with ExitStack() as undo:
        plans = undo.enter_context(_recording_plans())
        for name in _STARTS_OF_TRAINING:
            undo.enter_context(_replaced(vars(megatron_ext), name, _stop))
        undo.enter_context(_replaced(vars(sys), "argv", [path, *arguments]))
        undo.enter_context(_replaced(vars(sys), "path", [os.path.dirname(os.path.abspath(path)), *sys.path]))
        undo.enter_context(redirect_stdout(sys.stderr))  # standard output is for our own answer
        try:
            runpy.run_path(path, run_name="__main__")
        except _ReachedTraining as stop:
            layout = next((each for each in stop.args if isinstance(each, Layout)), layout)
    if not plans:
        raise ConfigError(f"{path} makes no Plan before it calls initialize, adapt or dataset_provider.")
    if len(plans) > 1:
        log.log(NOTE, f"{path} makes {len(plans)} plans; this is the last.")
    has_trainer = "Trainer" in read_text(path)  # which the script has not reached
    return PlannedJob(plans[-1].with_chosen_packing() if has_trainer else plans[-1], layout)


def _stop(*args: object, **kwargs: object) -> NoReturn:
    raise _ReachedTraining(*args, *kwargs.values())


@contextmanager
def _recording_plans() -> Iterator[list[Plan]]:
    plans: list[Plan] = []
    construct = Plan.__init__

    def construct_and_record(self: Plan, *args: Any, **kwargs: Any) -> None:
        construct(self, *args, **kwargs)
        plans.append(self)

    Plan.__init__ = construct_and_record  # type: ignore[method-assign]
    try:
        yield plans
    finally:
        Plan.__init__ = construct  # type: ignore[method-assign]


@contextmanager
def _replaced(namespace: MutableMapping[str, object], name: str, value: object) -> Iterator[None]:
    """Set a module's variable for a while. Reading the old value through the module could import torch."""
    before = namespace.get(name)
    namespace[name] = value
    try:
        yield
    finally:
        if before is None:
            del namespace[name]
        else:
            namespace[name] = before
