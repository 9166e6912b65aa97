"""megatron-ext launch"""

import argparse
import os
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

from megatron_ext.cli import parse, slurm_flags
from megatron_ext.errors import ConfigError, CorpusError, whole
from megatron_ext.launch.nodes import checked_port, find_nodes, gpu_count
from megatron_ext.launch.supervisor import Supervisor
from megatron_ext.launch.torchrun import Job


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--cpu", action="store_true", help="CPU ranks and gloo, in place of CUDA and NCCL")
    add("--nproc", "--nproc-per-node", type=int, help="ranks on each node (default: its GPUs, or 1 with --cpu)")
    add("--nnodes", "--nodes", type=int, help="nodes in the job (default: from Slurm or Kubeflow, else 1)")
    add("--node-rank", type=int, help="this node's number, from 0")
    add("--master-addr", help="the address of node 0")
    add("--master-port", type=int, help="default: 29500, or one for each Slurm job")
    add("--max-restarts", type=int, default=0, help="restart the job this often after a crash")
    add("--stock", action="store_true", help="adapt an unmodified Megatron script: its rampup works again")
    add("--instant-data", action="store_true", help="with --stock: read --data-path in our table-free order")
    add("--log-dir", help="for the ranks' logs (default: runs/logs/DATE)")
    add("--dry-run", action="store_true", help="print the command or batch script, and run nothing")
    slurm_flags.configure(parser, gpus=True)
    add("target", nargs=argparse.PARSER, metavar="SCRIPT|pretrain")  # REMAINDER would drop a "--" after the script


def run(args: argparse.Namespace) -> int:
    args.script, *args.arguments = args.target[args.target[0] == "--" :]
    recipe = parse("pretrain", args.arguments) if args.script == "pretrain" else None
    if not recipe and not args.container_image and not os.path.isfile(args.script):
        raise ConfigError(f"there is no script {args.script}. Give a Python file, or the word pretrain.")
    if (args.stock and args.script == "pretrain") or (args.instant_data and not args.stock):
        raise ConfigError("--stock is for a Megatron script, and --instant-data goes with --stock.")
    whole("--max-restarts", args.max_restarts, 0)
    if slurm_flags.wanted(args):
        return _submit(args, recipe)
    nodes = find_nodes(args.nnodes, args.node_rank, args.master_addr, args.master_port, os.environ)
    if nodes.count == 1 and (args.master_addr or args.master_port):
        print("megatron-ext: the job has one node, which needs no --master-addr or --master-port.", file=sys.stderr)
    order = ("instant" if args.instant_data else "megatron") if args.stock else None
    job = Job(args.script, args.arguments, _nproc(args), args.cpu, nodes, args.max_restarts, order)
    if args.dry_run:
        print(job.command())
        return 0
    if recipe and nodes.count == 1:  # on several nodes the ranks check, so that a refusal reaches them all
        _check_recipe(recipe, job.nproc)
    return Supervisor(job, _log_folder(args.log_dir)).run()


def _check_recipe(recipe: argparse.Namespace, ranks: int) -> None:
    """These mistakes can be named before any rank has started."""
    from megatron_ext.cli import pretrain

    pretrain.check(recipe, ranks)


def _nproc(args: argparse.Namespace) -> int:
    if args.nproc is not None:
        return whole("--nproc", args.nproc)
    if (given := os.environ.get("PET_NPROC_PER_NODE", "")).isdigit():
        return whole("PET_NPROC_PER_NODE", int(given))
    if not (count := 1 if args.cpu else gpu_count()):
        raise ConfigError("this node has no CUDA GPU. To run on CPU ranks, add --cpu.")
    return count


def _log_folder(given: str | None) -> Path:
    folder = Path(given or f"runs/logs/{time.strftime('%Y%m%d-%H%M%S')}-{os.getpid()}")
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError:
        if given:
            raise
        return Path(tempfile.mkdtemp(prefix="megatron-ext-logs-"))
    return folder


def _submit(args: argparse.Namespace, recipe: argparse.Namespace | None) -> int:
    from megatron_ext.launch import slurm

    if args.node_rank is not None:
        raise ConfigError("Slurm numbers the nodes, so --node-rank cannot go with --slurm.")
    if not args.cpu and not (args.gpus_per_node or args.sbatch or args.nproc):
        raise ConfigError("a Slurm job needs --gpus-per-node, or --cpu.")
    if args.master_port is not None:
        checked_port(args.master_port)
    gpus = (args.gpus_per_node or "").rpartition(":")[2]
    nproc = _nproc(args) if args.nproc is not None or args.cpu else int(gpus) if gpus.isdigit() else None
    words = ["launch"]
    for name in ("cpu", "stock", "instant_data", "nproc", "master_addr", "master_port", "max_restarts"):
        if value := getattr(args, name):
            words += ["--" + name.replace("_", "-"), *([] if value is True else [str(value)])]
    logs = Path(args.log_dir or "runs/logs").absolute()
    allocation = slurm_flags.allocation(args, Path(args.script).stem, logs)
    nodes = whole("--nodes", 1 if args.nnodes is None else args.nnodes)
    script = slurm.training_script(
        allocation, nodes, words, [args.script, *args.arguments], args.warning_seconds, args.max_requeues
    )
    if args.dry_run:
        print(script, end="")
        return 0
    if recipe and nproc and not args.container_image:
        with suppress(CorpusError):  # the data may be on the compute nodes only, or still in the making
            _check_recipe(recipe, nodes * nproc)
    print(f"Submitted batch job {slurm.submit(script, allocation)}; its script and logs are in {logs}")
    return 0
