"""Where `plan` and `trace` get a Plan from: the flags of `pretrain`, a script, or a run folder."""

import argparse
import contextlib
import os
import runpy
import sys
from dataclasses import dataclass, field
from typing import Any
from unittest import mock

import megatron_ext
from megatron_ext.batch import BatchSchedule
from megatron_ext.cli import recipe_flags
from megatron_ext.cli.recipe_plan import plan_from
from megatron_ext.data.source import Source
from megatron_ext.errors import ConfigError
from megatron_ext.layout import Layout
from megatron_ext.plan import Plan
from megatron_ext.run import metrics, rebuild
from megatron_ext.run.folder import RunFolder, read_manifest

_LAYOUT = """micro_batch_size tensor_model_parallel_size pipeline_model_parallel_size context_parallel_size num_layers
    expert_model_parallel_size num_layers_per_virtual_pipeline_stage sequence_parallel decrease_batch_size_if_needed"""


@dataclass
class Found:
    plan: Plan
    layout: Layout
    steps_done: int | None = None  # of a run folder
    consumed: int = 0  # at its newest checkpoint
    earlier: list[tuple[int, Plan]] = field(default_factory=list)  # (up to which step, the plan in force), oldest first


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "target",
        nargs="?",
        default="pretrain",
        metavar="RUN|SCRIPT.py",
        help="leave it out to give the flags of pretrain",
    )
    add(
        "--moved",
        nargs=2,
        action="append",
        default=[],
        metavar=("OLD", "NEW"),
        help="a run's corpora are elsewhere now",
    )
    add("--script-args", nargs=argparse.REMAINDER, default=[], help="the rest goes to the script")
    recipe_flags.configure(parser)


def find(args: argparse.Namespace, world_size: int | None = None) -> Found:
    layout = recipe_flags.layout_from(args)
    is_run = args.target != "pretrain" and os.path.isdir(args.target)
    if (args.moved and not is_run) or (args.script_args and (is_run or args.target == "pretrain")):
        raise ConfigError("--moved is for a run folder, and --script-args for a script.")
    if args.target == "pretrain":
        assume = world_size and args.global_batch_size is None and layout.data_parallel_size(world_size)
        return Found(plan_from(args, assume or None), layout)
    recipe_flags.configure(blank := argparse.ArgumentParser())
    given = [name for name, default in vars(blank.parse_args([])).items() if getattr(args, name) != default]
    if foreign := [name for name in given if name not in _LAYOUT.split()]:
        raise ConfigError(
            f"the plan comes from {args.target}, so {recipe_flags.flag(foreign[0])} would have no effect."
        )
    found = _from_run(RunFolder(args.target), args.moved) if is_run else _from_script(args.target, args.script_args)
    found.layout = layout if given else found.layout
    return found


def _from_run(folder: RunFolder, moves: list[list[str]]) -> Found:
    def moved(path: str) -> str:
        return next((new + path.removeprefix(old) for old, new in moves if path.startswith(old)), path)

    history = folder.read_history()
    batch = BatchSchedule.from_table(history.batches)

    def plan(description: dict[str, Any], length: str) -> Plan:
        data: Source
        if description["kind"] == "megatron":
            order = {name: description[name] for name in ("weights", "seq_length", "samples", "seed")}
            build = {**description["build"], "prefixes": [moved(each["path"]) for each in description["corpora"]]}
            data = megatron_ext.MegatronOrder(**build, **order, **rebuild.mask_options(description))
        else:
            data = rebuild.rebuild(description, moved)
        rebuild.check_unchanged(description, data)
        return Plan(data, batch, length)

    found = Found(plan(history.plan["data"], history.plan["length"]), Layout())
    found.earlier = [
        (batch.steps_in(e["until"]), plan(e["data"], f"{e['until']} samples")) for e in history.earlier_data
    ]
    found.steps_done = max((record["step"] for record in metrics.read(folder.path)), default=0)
    for checkpoint in folder.checkpoints()[:1]:
        manifest = read_manifest(checkpoint)
        found.consumed = manifest["consumed_samples"]
        found.layout = Layout(**{name: size for name, size in manifest["layout"].items() if name != "data"})
    return found


class _ReachedTraining(BaseException):
    pass


def _stop(*args: Any, **kwargs: Any) -> None:
    raise _ReachedTraining(*args, *kwargs.values())


def _from_script(path: str, arguments: list[str]) -> Found:
    """Run the script up to where it would start its ranks, and take the last Plan that it made."""
    if not os.path.isfile(path):
        raise ConfigError(f"{path} is neither a run folder nor a script.")
    plans, make, layout = [], Plan.__init__, Layout()

    def record(self: Plan, *args: Any, **kwargs: Any) -> None:
        make(self, *args, **kwargs)
        plans.append(self)

    stops = dict.fromkeys(("initialize", "adapt", "dataset_provider"), _stop)
    with (
        mock.patch.object(Plan, "__init__", record),
        mock.patch.dict(vars(megatron_ext), stops),
        mock.patch.object(sys, "argv", [path, *arguments]),
        mock.patch.object(sys, "path", [os.path.dirname(os.path.abspath(path)), *sys.path]),
        contextlib.redirect_stdout(sys.stderr),
    ):
        try:
            runpy.run_path(path, run_name="__main__")
        except _ReachedTraining as stop:
            layout = next((each for each in stop.args if isinstance(each, Layout)), layout)
    if not plans:
        raise ConfigError(f"{path} makes no Plan before it calls initialize, adapt or dataset_provider.")
    return Found(plans[-1], layout)
