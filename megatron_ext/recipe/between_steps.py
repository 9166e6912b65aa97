"""What the recipe does between two steps: collect garbage, profile, and compare the replicas."""

import gc
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch

from megatron_ext.errors import TrainingError
from megatron_ext.files import local_path
from megatron_ext.mcore.model import chunks
from megatron_ext.recipe.options import PretrainOptions
from megatron_ext.train.results import StepResult
from megatron_ext.train.trainer import Trainer


def run_to_end(trainer: Trainer, options: PretrainOptions) -> None:
    """Train, with the chores that the options ask for."""
    process = options.process
    profiles = process.profile and (not process.profile_ranks or trainer.world.rank in process.profile_ranks)
    with ExitStack() as cleanup:
        profiling = cleanup.enter_context(ExitStack())
        if process.manual_gc:  # a collection on any one rank would hold up all the others
            gc.disable()
            cleanup.callback(gc.enable)
            gc.collect()
        if profiles and process.profile_step_start == 0:
            profiling.enter_context(_profiler(trainer, options))
        for result in trainer.run():
            if profiles and result.step == process.profile_step_start:
                profiling.enter_context(_profiler(trainer, options))
            if result.step == process.profile_step_end:
                profiling.close()
            _tidy_up(result, options)
            if _is_due(result, process.check_weight_hash_across_dp_replicas_interval):
                _compare_replicas(trainer)


def _is_due(result: StepResult, interval: int | None) -> bool:
    return bool(interval and result.step % interval == 0)


def _tidy_up(result: StepResult, options: PretrainOptions) -> None:
    process = options.process
    after_evaluation = process.manual_gc and process.manual_gc_eval and bool(result.evaluations)
    if after_evaluation or _is_due(result, process.manual_gc_interval):
        gc.collect()
    if process.empty_unused_memory_level:
        torch.cuda.empty_cache()


def _compare_replicas(trainer: Trainer) -> None:
    if not chunks.replicas_are_identical(trainer.world, chunks.as_list(trainer.model)):
        raise TrainingError(
            f"after step {trainer.step}, the data-parallel replicas have different weights. A GPU may be faulty."
        )


@contextmanager
def _profiler(trainer: Trainer, options: PretrainOptions) -> Iterator[None]:
    """Mark the steps for Nsight Systems. With --use-pytorch-profiler, and on a CPU, write torch's trace."""
    if trainer.world.device.type == "cuda" and not options.process.use_pytorch_profiler:
        with torch.cuda.profiler.profile(), torch.autograd.profiler.emit_nvtx(record_shapes=True):
            yield
        return
    with torch.profiler.profile() as profile:
        yield
    folder = local_path(options.trainer.tensorboard_dir or options.trainer.directory or ".", "the profile's folder")
    folder.mkdir(parents=True, exist_ok=True)
    profile.export_chrome_trace(str(folder / f"profile-rank-{trainer.world.rank}-step-{trainer.step}.json"))
