"""From the options of `launch` to what it starts: torchrun on this node, or a batch job that runs `launch` on each."""

import os
import tempfile
import time
from dataclasses import dataclass, replace
from pathlib import Path

from megatron_ext.errors import ConfigError, whole
from megatron_ext.files import local_path
from megatron_ext.launch import slurm
from megatron_ext.launch.mounts import JobPaths, paths_among
from megatron_ext.launch.nodes import checked_port, find_nodes, gpu_count
from megatron_ext.launch.options import LaunchOptions, TrainingSlurmOptions
from megatron_ext.launch.torchrun import LaunchConfig
from megatron_ext.messages import NOTE, get_logger
from megatron_ext.options import to_words

log = get_logger(__name__)

_LOGS = Path("runs/logs")


def config_of_this_node(options: LaunchOptions) -> LaunchConfig:
    """Complete the options from the environment and the node's GPUs."""
    nodes = find_nodes(options.nnodes, options.node_rank, options.master_addr, options.master_port, os.environ)
    if nodes.count == 1 and (options.master_addr or options.master_port):
        log.log(NOTE, "megatron-ext: the job has one node, which needs no --master-addr or --master-port.")
    return LaunchConfig(
        script=options.script,
        arguments=options.arguments,
        nproc=_ranks_on_this_node(options),
        cpu=options.cpu,
        nodes=nodes,
        max_restarts=_max_restarts(options),
        mode=options.mode,
    )


def _max_restarts(options: LaunchOptions) -> int:
    from_kubeflow = os.environ.get("PET_MAX_RESTARTS", "")
    if "max_restarts" not in options.given and from_kubeflow.isdigit():
        return int(from_kubeflow)
    return options.max_restarts


def _ranks_on_this_node(options: LaunchOptions) -> int:
    if options.nproc is not None:
        return options.nproc
    from_kubeflow = os.environ.get("PET_NPROC_PER_NODE", "")
    if from_kubeflow.isdigit():  # it may also be "auto" or "gpu"
        return whole("PET_NPROC_PER_NODE", int(from_kubeflow))
    if options.cpu:
        return 1
    gpus = gpu_count()
    if not gpus:
        raise ConfigError("this node has no CUDA GPU. To run on CPU ranks, add --cpu.")
    return gpus


def make_log_folder(given: str | None) -> Path:
    """The folder that the user named; else a new one in runs/logs, or a temporary one if that cannot be made."""
    if given:
        folder = local_path(given, "--log-dir")
        folder.mkdir(parents=True, exist_ok=True)
        return folder
    folder = _LOGS / f"{time.strftime('%Y%m%d-%H%M%S')}-{os.getpid()}"
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError:
        return Path(tempfile.mkdtemp(prefix="megatron-ext-logs-"))
    return folder


@dataclass(frozen=True)
class BatchJob:
    """A training job for Slurm, ready to submit.

    Attributes:
        script: The batch script.
        allocation: What it asks of Slurm.
        ranks: Its ranks on all nodes together, if they can be known before it runs.
    """

    script: str
    allocation: slurm.Allocation
    ranks: int | None


def batch_job(options: LaunchOptions, paths: JobPaths | None = None) -> BatchJob:
    """Write the batch script for `launch --slurm`. Without `paths`, they are guessed from the script's arguments."""
    _check_for_slurm(options)
    job = options.slurm_job
    nodes = options.nnodes or 1
    logs = local_path(options.log_dir or _LOGS, "--log-dir")
    allocation = job.allocation(Path(options.script).stem, logs, paths or paths_among(options.script_and_arguments))
    # Slurm tells each node the size of the job, and the batch script adds the log folder.
    on_each_node = replace(options, nnodes=None, log_dir=None, dry_run=False, slurm_job=TrainingSlurmOptions())
    script = slurm.training_script(
        allocation,
        nodes,
        launch=["launch", *to_words(on_each_node)],
        target=options.script_and_arguments,
        warning_seconds=job.warning_seconds,
        max_requeues=job.max_requeues,
    )
    if options.nproc or options.cpu:
        return BatchJob(script, allocation, nodes * _ranks_on_this_node(options))
    if job.gpu_count:
        return BatchJob(script, allocation, nodes * job.gpu_count)
    return BatchJob(script, allocation, None)


def _check_for_slurm(options: LaunchOptions) -> None:
    if options.node_rank is not None:
        raise ConfigError("Slurm numbers the nodes, so --node-rank cannot go with --slurm.")
    job = options.slurm_job
    may_get_gpus = job.gpus_per_node or job.sbatch or options.nproc  # as by --sbatch gres=gpu:8, or with whole nodes
    if not options.cpu and not may_get_gpus:
        raise ConfigError("a Slurm job needs --gpus-per-node, or --cpu.")
    if options.master_port is not None:
        checked_port(options.master_port)
