"""The recipe on one rank: build what the options describe, and train."""

from dataclasses import dataclass

from megatron_ext.mcore.model.gpt import build_gpt
from megatron_ext.mcore.optim.learning_rate import LRSchedule
from megatron_ext.mcore.optim.optimizer import build_optimizer
from megatron_ext.mcore.runtime.groups import initialize
from megatron_ext.recipe import settings, stored_config
from megatron_ext.recipe.options import PretrainOptions
from megatron_ext.recipe.plan import layout_from, plan_from
from megatron_ext.runfolder.folder import RunFolder
from megatron_ext.train.loggers import Logger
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
    world = initialize(layout_from(options), timeout_minutes=options.distributed_timeout_minutes)
    loggers = []
    with world.together():  # these read files, which one node may lack
        settings.check_flags(options)
        plan = plan_from(options, world.data_size)
        model_keywords = settings.model_keywords(options, plan)
        if options.trainer.directory is not None:  # --save
            loggers.append(_ConfigLogger(stored_config.resolved(options, plan), RunFolder(options.trainer.directory)))
    horizons = settings.horizons(options.learning_rate, plan)
    schedule = LRSchedule(
        style=options.learning_rate.lr_decay_style,
        warmup=horizons.warmup,
        decay=horizons.decay,
        wsd_decay=horizons.wsd_decay,
        wsd_style=options.learning_rate.lr_wsd_decay_style,
    )
    model = build_gpt(world, **model_keywords)
    optimizer = build_optimizer(model, **settings.keywords(options.optimizer))
    trainer = Trainer(
        world,
        plan,
        model,
        optimizer,
        lr_schedule=schedule,
        policy=settings.step_policy(options),
        seed=options.data.seed,
        loggers=loggers,
        **settings.keywords(options.trainer),
    )
    for _ in trainer.run():
        pass
