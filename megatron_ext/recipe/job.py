"""The recipe on one rank: build what the options describe, and train."""

from contextlib import suppress
from dataclasses import dataclass

from megatron_ext.errors import ConfigError, ResumeError
from megatron_ext.mcore import arguments
from megatron_ext.mcore.model.gpt import build_gpt
from megatron_ext.mcore.optim.learning_rate import LRSchedule
from megatron_ext.mcore.optim.optimizer import build_optimizer
from megatron_ext.mcore.runtime import switches
from megatron_ext.mcore.runtime.groups import initialize
from megatron_ext.plan import Plan
from megatron_ext.recipe import between_steps, settings, stored_config
from megatron_ext.recipe.options import PretrainOptions
from megatron_ext.recipe.plan import layout_from, plan_from
from megatron_ext.runfolder.folder import RunFolder
from megatron_ext.runfolder.manifest import Manifest, Numerics
from megatron_ext.train.loggers import Logger, WeightsAndBiases
from megatron_ext.train.trainer import Trainer


@dataclass
class _ConfigLogger(Logger):
    """Stores the options. A logger starts only once the Trainer has accepted the job, so a refused one stores none."""

    options: PretrainOptions
    folder: RunFolder

    def start(self, step: int) -> None:
        stored_config.store(self.options, self.folder)


def train(options: PretrainOptions) -> None:
    """Run the job until it ends or is stopped."""
    between_steps.run_to_end(make_trainer(options), options)


def make_trainer(options: PretrainOptions) -> Trainer:
    """Set this rank up, and build all parts of the job."""
    _set_up_process(options)
    world = initialize(
        layout_from(options),
        timeout_minutes=options.distributed_timeout_minutes,
        gloo_groups=options.process.gloo_groups,
    )
    earlier = world.from_rank_0(lambda: _numerics_to_keep(options))
    with world.together():  # these read files, which one node may lack
        settings.check_flags(options)
        if options.always_true.distributed_backend == "gloo" and world.device.type != "cpu":
            raise ConfigError("GPU ranks use NCCL. For gloo, start CPU ranks with `launch --cpu`.")
        plan = plan_from(options, world.data_size)
        model_keywords = settings.model_keywords(options, plan, earlier)
        loggers = _loggers(options, plan) if world.rank == 0 else []
        for doubt in settings.doubts(options, plan):
            arguments.warn(doubt)
    schedule = LRSchedule(**settings.schedule_keywords(options.learning_rate, plan))
    model = build_gpt(world, **model_keywords)
    return Trainer(
        world,
        plan,
        model,
        build_optimizer(model, **settings.optimizer_keywords(options)),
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


def _numerics_to_keep(options: PretrainOptions) -> Numerics | None:
    """Those of the checkpoint that the job will begin with. What is wrong with that, the Trainer will say."""
    for path in filter(None, (options.trainer.directory, options.trainer.load)):
        folder = RunFolder(path)
        for checkpoint in [folder.path] if folder.is_one_checkpoint() else folder.checkpoints():
            with suppress(ResumeError):
                return Manifest.read(checkpoint).numerics
    return None


def _loggers(options: PretrainOptions, plan: Plan) -> list[Logger]:
    resolved = stored_config.resolved(options, plan)
    folder = options.trainer.directory
    loggers: list[Logger] = []
    if folder is not None:
        loggers.append(_ConfigLogger(resolved, RunFolder(folder)))
    if options.wandb.wandb_project:
        loggers.append(WeightsAndBiases(**settings.wandb_keywords(options), config=resolved.values()))
    return loggers
