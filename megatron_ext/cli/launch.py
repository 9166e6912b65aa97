"""megatron-ext launch"""

from collections.abc import Callable
from contextlib import suppress

from megatron_ext.cli import parse
from megatron_ext.errors import CorpusError
from megatron_ext.launch import slurm, start
from megatron_ext.launch.options import LaunchOptions
from megatron_ext.launch.supervisor import Supervisor
from megatron_ext.launch.torchrun import RECIPE
from megatron_ext.signals import FINISHED

OPTIONS = LaunchOptions

RecipeCheck = Callable[[int], None]
"""Given the job's count of ranks, it refuses the mistakes that can be named before any rank has started."""


def run(options: LaunchOptions) -> int:
    """Run the job on this node, or submit it. Returns the exit status."""
    check_recipe = None
    if options.script == RECIPE:
        check_recipe = _parse_recipe(options.arguments)
    options.check()
    if options.slurm_job.slurm:
        _submit(options, check_recipe)
        return FINISHED
    config = start.config_of_this_node(options)
    if options.dry_run:
        print(config.command())
        return FINISHED
    if check_recipe and config.nodes.count == 1:  # on several nodes the ranks check, so that a refusal reaches them all
        check_recipe(config.nproc)
    return Supervisor(config, start.make_log_folder(options.log_dir)).run()


def _parse_recipe(arguments: list[str]) -> RecipeCheck:
    """Refuse bad flags now, and return the check of all else."""
    from megatron_ext.cli import pretrain

    recipe = parse(RECIPE, arguments)

    def check(ranks: int) -> None:
        pretrain.check(recipe, ranks)

    return check


def _submit(options: LaunchOptions, check_recipe: RecipeCheck | None) -> None:
    job = start.batch_job(options)
    if options.dry_run:
        print(job.script, end="")
        return
    if check_recipe and job.ranks and not job.allocation.container_image:
        with suppress(CorpusError):  # the data may be on the compute nodes only, or still in the making
            check_recipe(job.ranks)
    number = slurm.submit(job.script, job.allocation)
    print(f"Submitted batch job {number}; its script and logs are in {job.allocation.logs}")
