"""The recipe on one rank: build what the options describe, and train."""

from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from megatron_ext.errors import ConfigError
from megatron_ext.mcore import arguments
from megatron_ext.mcore.model.chunks import unwrap
from megatron_ext.mcore.model.gpt import build_gpt
from megatron_ext.mcore.optim.learning_rate import LRSchedule
from megatron_ext.mcore.optim.optimizer import build_optimizer, members
from megatron_ext.mcore.runtime import backend, switches
from megatron_ext.mcore.runtime.groups import initialize
from megatron_ext.parallel import World
from megatron_ext.plan import Plan
from megatron_ext.recipe import between_steps, settings, stored_config
from megatron_ext.recipe.inherited import Inheritance
from megatron_ext.recipe.options import PretrainOptions
from megatron_ext.recipe.plan import layout_from, plan_from
from megatron_ext.recipe.prediction import PeakPrediction
from megatron_ext.runfolder.architecture import FREE_IN_A_NEW_RUN
from megatron_ext.runfolder.folder import RunFolder
from megatron_ext.train import models
from megatron_ext.train.loggers import Logger
from megatron_ext.train.trainer import Trainer
from megatron_ext.train.weights_and_biases import WeightsAndBiases


@dataclass
class _ConfigLogger(Logger):
    """Stores the options. A logger gets its folder only once the Trainer has accepted the job."""

    options: PretrainOptions

    def use_folder(self, folder: Path) -> None:
        trainer = replace(self.options.trainer, directory=str(folder))
        stored_config.store(replace(self.options, trainer=trainer), RunFolder(folder))


def train(options: PretrainOptions) -> None:
    """Run the job until it ends or is stopped."""
    between_steps.run_to_end(make_trainer(options), options)


def make_trainer(options: PretrainOptions) -> Trainer:
    """Set this rank up, and build all parts of the job."""
    _set_up_process(options)
    world, inheritance = _join(options)
    options = inheritance.applied_to(options)
    earlier = inheritance.earlier
    with world.together():  # these read files, which one node may lack
        settings.check_flags(options)
        if options.always_true.distributed_backend == "gloo" and world.device.type != "cpu":
            raise ConfigError("GPU ranks use NCCL. For gloo, start CPU ranks with `launch --cpu`.")
        plan = plan_from(options, world.data_size, inheritance.past)
        inheritance.check_corpora(plan)
        model_keywords = settings.model_keywords(options, plan, earlier.numerics if earlier else None)
        for doubt in settings.doubts(options, plan):
            arguments.warn(doubt)
    schedule = LRSchedule(**settings.schedule_keywords(options.learning_rate, plan))
    model = build_gpt(world, **model_keywords)
    if inheritance.pretrained:
        models.adopt(model, inheritance.pretrained, free=FREE_IN_A_NEW_RUN if earlier else ())
        if earlier is None:  # or else the Trainer loads a checkpoint
            models.load_pretrained(world, model, inheritance.pretrained)
    optimizer = build_optimizer(model, **settings.optimizer_keywords(options))
    with world.together():
        used = stored_config.with_values_used(options, unwrap(model[0]).config, members(optimizer)[0].config)
        loggers = _loggers(used, plan, world) if world.rank == 0 else []
    return Trainer(
        world,
        plan,
        model,
        optimizer,
        lr_schedule=schedule,
        policy=settings.step_policy(options),
        seed=options.data.seed,
        loggers=loggers,
        **settings.trainer_keywords(options),
    )


def _set_up_process(options: PretrainOptions) -> None:
    """Before the ranks meet, as NCCL and cuBLAS read their variables once."""
    if options.further_model.values().get("deterministic_mode"):
        switches.make_deterministic()
    if options.process.enable_experimental:
        switches.enable_experimental()
    if options.process.logging_level is not None:
        switches.show_megatrons_messages(options.process.logging_level)


def _join(options: PretrainOptions) -> tuple[World, Inheritance]:
    """Meet the other ranks, and have rank 0 look at the weights that the job begins with."""
    join = partial(
        initialize, timeout_minutes=options.distributed_timeout_minutes, gloo_groups=options.process.gloo_groups
    )
    known = options
    if options.from_pretrained is not None:  # the chunks of a stage may follow from its count of layers
        known = replace(options, layout=replace(options.layout, num_layers_per_virtual_pipeline_stage=None))
    world = join(layout_from(known))
    inheritance = world.from_rank_0(lambda: Inheritance.find(options))
    layout = layout_from(inheritance.applied_to(options))
    if layout != world.layout:
        world = join(layout)
    return world, inheritance


def _loggers(options: PretrainOptions, plan: Plan, world: World) -> list[Logger]:
    resolved = stored_config.resolved(options, plan)
    loggers: list[Logger] = [_ConfigLogger(resolved)]
    if options.process.predict_memory or (options.process.predict_memory is None and world.device.type == "cuda"):
        rehearsed = resolved
        if not backend.has_transformer_engine():  # a rehearsal would take "auto" to mean it
            rehearsed = replace(resolved, translated=replace(resolved.translated, backend="local"))
        loggers.append(PeakPrediction(rehearsed, world))
    if options.wandb.wandb_project:
        loggers.append(WeightsAndBiases(**settings.wandb_keywords(options), config=resolved.values()))
    return loggers
