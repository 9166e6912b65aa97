"""The Slurm options that `launch` and `preprocess` share."""

import argparse
from pathlib import Path

from megatron_ext.errors import ConfigError
from megatron_ext.launch.slurm import Allocation

_SBATCH = ("time", "partition", "account", "gpus_per_node", "cpus_per_task", "job_name")
_DEFAULTS = {"warning_seconds": 300, "max_requeues": 2}


def configure(parser: argparse.ArgumentParser, *, gpus: bool) -> None:
    add = parser.add_argument_group("Slurm").add_argument
    add("--slurm", action="store_true", help="write a batch script and submit it")
    for name in (name for name in _SBATCH if gpus or name != "gpus_per_node"):
        add("--" + name.replace("_", "-"), help="as for sbatch")
    add("--container-image", help="run in this image, through Pyxis")
    add("--container-mounts", help="as for Pyxis (default: the current folder)")
    add(
        "--sbatch",
        action="append",
        default=[],
        metavar="OPTION[=VALUE]",
        help="any other option, as in --sbatch qos=high",
    )
    if gpus:
        add("--warning-seconds", type=int, default=300, help="save and requeue this long before the time limit")
        add("--max-requeues", type=int, default=2, help="how often a failing job is queued again")


def wanted(args: argparse.Namespace) -> bool:
    for name in () if args.slurm else (*_SBATCH, *_DEFAULTS, "container_image", "container_mounts", "sbatch"):
        if getattr(args, name, None) not in (None, [], _DEFAULTS.get(name)):
            raise ConfigError(f"--{name.replace('_', '-')} needs --slurm.")
    return bool(args.slurm)


def allocation(args: argparse.Namespace, name: str, logs: Path) -> Allocation:
    options: dict[str, str | None] = {"job-name": name}
    options |= {key.replace("_", "-"): value for key in _SBATCH if (value := getattr(args, key, None))}
    for option in args.sbatch:
        key, equals, value = option.removeprefix("--").partition("=")
        options[key] = value if equals else None
    return Allocation(options, logs, args.container_image, args.container_mounts)
