"""Where `plan` and `trace` get their job from: the flags of `pretrain`, a script, or a run folder."""

import argparse
import os
from dataclasses import dataclass, replace

from megatron_ext.dryrun.from_run import job_from_run
from megatron_ext.dryrun.from_script import job_from_script
from megatron_ext.dryrun.job import ModelSizes, PlannedJob
from megatron_ext.errors import ConfigError, ResumeError
from megatron_ext.job.continuation import continue_plan
from megatron_ext.job.options import PretrainOptions
from megatron_ext.job.plan import layers_to_divide, layout_from
from megatron_ext.job.resolve import preview
from megatron_ext.job.settings import check_model
from megatron_ext.layout import Layout, check_multiple
from megatron_ext.messages import get_logger
from megatron_ext.options import Options, argument, group, option
from megatron_ext.runfolder.folder import RunFolder

_FROM_FLAGS = "pretrain"

# With a script or a run folder, these options ask "what if": all those of the layout, and the ones below.
_WHAT_IF = {"num_layers", "num_attention_heads", "num_query_groups", "num_moe_experts", "decrease_batch_size_if_needed"}

_LAYOUT_FIELDS = {
    "micro_batch_size": "micro_batch_size",
    "tensor_model_parallel_size": "tensor",
    "pipeline_model_parallel_size": "pipeline",
    "context_parallel_size": "context",
    "expert_model_parallel_size": "expert",
    "num_layers_per_virtual_pipeline_stage": "virtual",
    "num_virtual_stages_per_pipeline_rank": "virtual",
    "pipeline_model_parallel_layout": "virtual",
    "expert_tensor_parallel_size": "expert_tensor",
    "num_distributed_optimizer_instances": "optimizer_instances",
    "use_tp_pp_dp_mapping": "pipeline_before_data",
    "sequence_parallel": "sequence_parallel",
}


@dataclass(frozen=True, kw_only=True)
class TargetOptions(Options):
    """Which job is meant."""

    target: str = argument(
        "a run folder or a script; leave it out to give the flags of pretrain",
        default=_FROM_FLAGS,
        metavar="RUN|SCRIPT.py",
    )
    moved: tuple[tuple[str, str], ...] = option(
        (), "the run's corpora under the folder OLD are now under NEW; may be repeated", metavar=("OLD", "NEW")
    )
    script_args: tuple[str, ...] = option((), "all further words go to the script", nargs=argparse.REMAINDER)
    recipe: PretrainOptions = group(PretrainOptions, "the flags of pretrain")


def find_job(options: TargetOptions, world_size: int | None = None) -> PlannedJob:
    """The job that the options name. `world_size` gives the global batch size its default."""
    from_flags = options.target == _FROM_FLAGS
    from_run = not from_flags and os.path.isdir(options.target)
    if (options.moved and not from_run) or (options.script_args and (from_run or from_flags)):
        raise ConfigError("--moved is for a run folder, and --script-args for a script.")
    recipe = options.recipe
    if from_flags:
        return _job_from_flags(recipe, world_size)
    for name, each in recipe.changed().items():
        if name not in _WHAT_IF and name not in _LAYOUT_FIELDS:
            raise ConfigError(f"the plan comes from {options.target}, so {each.flag} would have no effect.")
    if from_run:
        job = job_from_run(RunFolder(options.target), options.moved)
    else:
        job = job_from_script(options.target, options.script_args)
    sizes = [given or known for given, known in zip(_model_sizes(recipe), job.model, strict=True)]
    return replace(job, layout=_overridden(job.layout, recipe), model=ModelSizes(*sizes))


def _job_from_flags(recipe: PretrainOptions, world_size: int | None) -> PlannedJob:
    job = preview(recipe, world_size)
    recipe, start = job.options, job.start
    check_model(recipe)
    plan = job.plan
    warnings = list(start.warnings)
    if start.progress:
        try:
            continued = continue_plan(start, plan, recipe.trainer, running=lambda batch: batch)
            plan = continued.plan
            warnings += continued.warnings
        except ResumeError as error:
            warnings.append(f"pretrain would be refused: {error}")
    for warning in warnings:
        get_logger(__name__).warning(warning)
    if recipe.translated.vocab_size:
        plan.check_vocabulary(recipe.translated.vocab_size)
    model = recipe.model
    if model.hidden_size and model.num_attention_heads and not model.kv_channels:
        check_multiple(model.hidden_size, "hidden_size", model.num_attention_heads, "num_attention_heads")
    consumed = start.progress.consumed_samples if start.progress else 0
    return PlannedJob(plan, job.layout, _model_sizes(recipe), consumed_samples=min(consumed, plan.samples))


def _model_sizes(recipe: PretrainOptions) -> ModelSizes:
    model = recipe.model
    return ModelSizes(
        layers_to_divide(recipe), model.num_attention_heads, model.num_query_groups, model.num_moe_experts
    )


def _overridden(layout: Layout, recipe: PretrainOptions) -> Layout:
    """`layout` with the sizes that the flags give, even if a flag only gives its default."""
    flags = layout_from(recipe)
    fields = [_LAYOUT_FIELDS[name] for name in recipe.layout.given]
    return replace(layout, **{field: getattr(flags, field) for field in fields})
