"""Where `plan` and `trace` get a Plan from: the flags of `pretrain`, a script, or a run folder."""

import argparse
import contextlib
import os
import runpy
import sys
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import megatron_ext
from megatron_ext.batch import BatchSchedule
from megatron_ext.cli import recipe_flags
from megatron_ext.cli.recipe_plan import plan_from
from megatron_ext.data.source import Source
from megatron_ext.errors import ConfigError
from megatron_ext.layout import Layout, check_multiple
from megatron_ext.plan import Plan
from megatron_ext.runfolder import metrics, rebuild
from megatron_ext.runfolder.folder import RunFolder, read_manifest

_LAYOUT = {
    "micro_batch_size": "micro_batch_size",
    "tensor_model_parallel_size": "tensor",
    "pipeline_model_parallel_size": "pipeline",
    "context_parallel_size": "context",
    "expert_model_parallel_size": "expert",
    "num_layers_per_virtual_pipeline_stage": "virtual",
    "sequence_parallel": "sequence_parallel",
}
_MODEL = ("num_layers", "num_attention_heads", "num_query_groups", "num_experts")


@dataclass
class Found:
    plan: Plan
    layout: Layout
    model: list[int | None] = field(default_factory=lambda: [None] * len(_MODEL))  # as Layout.check_model takes it
    steps_done: int | None = None  # of a run folder
    consumed: int = 0  # at its newest checkpoint
    # (up to which step, the plan then), oldest first. They are built on demand, as their corpora may be gone.
    earlier: list[tuple[int, Callable[[], Plan]]] = field(default_factory=list)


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
    parser.set_defaults(**dict.fromkeys(_LAYOUT))  # so that a 1 can override the layout of a run or script


def find(args: argparse.Namespace, world_size: int | None = None) -> Found:
    recipe_flags.configure(blank := argparse.ArgumentParser())
    defaults, overrides = vars(blank.parse_args([])), [name for name in _LAYOUT if getattr(args, name) is not None]
    vars(args).update({name: defaults[name] for name in _LAYOUT if name not in overrides})
    layout, model = recipe_flags.layout_from(args), [getattr(args, name) for name in _MODEL]
    is_run = args.target != "pretrain" and os.path.isdir(args.target)
    if (args.moved and not is_run) or (args.script_args and (is_run or args.target == "pretrain")):
        raise ConfigError("--moved is for a run folder, and --script-args for a script.")
    if args.target == "pretrain":
        assume = world_size and args.global_batch_size is None and layout.data_parallel_size(world_size)
        plan = plan_from(args, assume or None)
        if args.vocab_size:
            plan.check_vocabulary(args.vocab_size)
        if args.hidden_size and args.num_attention_heads and not args.kv_channels:
            check_multiple(args.hidden_size, "hidden_size", args.num_attention_heads, "num_attention_heads")
        return Found(plan, layout, model)
    allowed = (*_LAYOUT, *_MODEL, "decrease_batch_size_if_needed")
    if foreign := [name for name, value in defaults.items() if getattr(args, name) != value and name not in allowed]:
        raise ConfigError(
            f"the plan comes from {args.target}, so {recipe_flags.flag(foreign[0])} would have no effect."
        )
    found = _from_run(RunFolder(args.target), args.moved) if is_run else _from_script(args.target, args.script_args)
    found.layout = replace(found.layout, **{_LAYOUT[name]: getattr(layout, _LAYOUT[name]) for name in overrides})
    found.model = [known if given is None else given for given, known in zip(model, found.model, strict=True)]
    return found


def _from_run(folder: RunFolder, moves: list[list[str]]) -> Found:
    def moved(path: str) -> str:
        found = ((os.path.abspath(old), new) for old, new in moves if Path(path).is_relative_to(os.path.abspath(old)))
        return next((os.path.abspath(new) + path.removeprefix(old.rstrip("/")) for old, new in found), path)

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
        (batch.steps_in(e["until"]), partial(plan, e["data"], f"{e['until']} samples")) for e in history.earlier_data
    ]
    found.steps_done = max((record["step"] for record in metrics.read(folder.path)), default=0)
    for checkpoint in folder.checkpoints()[:1]:
        manifest = read_manifest(checkpoint)
        found.model = [manifest["model"][name.replace("experts", "moe_experts")] for name in _MODEL]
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
    if len(plans) > 1:
        print(f"{path} makes {len(plans)} plans; this is the last.", file=sys.stderr)
    return Found(plans[-1], layout)
