"""megatron-ext launch"""

from contextlib import suppress

from megatron_ext.cli import parse
from megatron_ext.errors import CorpusError
from megatron_ext.job import resolve
from megatron_ext.job.options import PretrainOptions
from megatron_ext.job.paths import paths_of
from megatron_ext.launch import slurm, start
from megatron_ext.launch.options import LaunchOptions
from megatron_ext.launch.supervisor import Supervisor
from megatron_ext.launch.torchrun import EVALUATE, RECIPE
from megatron_ext.signals import FINISHED

OPTIONS = LaunchOptions


def run(options: LaunchOptions) -> int:
    """Run the job on this node, or submit it. Returns the exit status."""
    recipe: PretrainOptions | None = None
    if options.script == RECIPE:
        recipe = parse(RECIPE, options.arguments)
    elif options.script == EVALUATE:
        parse(EVALUATE, options.arguments).check()
    options.check()
    if options.slurm_job.slurm:
        _submit(options, recipe)
        return FINISHED
    config = start.config_of_this_node(options)
    if options.dry_run:
        print(config.command())
        return FINISHED
    if recipe and config.nodes.count == 1:  # on several nodes the ranks check, so that a refusal reaches them all
        resolve.check(recipe, config.nproc)
    return Supervisor(config, start.make_log_folder(options.log_dir)).run()


def _submit(options: LaunchOptions, recipe: PretrainOptions | None) -> None:
    in_container = bool(options.slurm_job.container_image)
    job = start.batch_job(options, paths_of(recipe) if recipe and in_container else None)
    if options.dry_run:
        print(job.script, end="")
        return
    if recipe and job.ranks and not in_container:
        with suppress(CorpusError):  # the data may be on the compute nodes only, or still in the making
            resolve.check(recipe, job.ranks)
    number = slurm.submit(job.script, job.allocation)
    print(f"Submitted batch job {number}; its script and logs are in {job.allocation.logs}")
