"""A Trainer's arguments: checking them, and the state that they begin with."""

import copy
from typing import TYPE_CHECKING

from megatron_ext.errors import ConfigError, whole
from megatron_ext.files import local_path
from megatron_ext.mcore.model import chunks, own
from megatron_ext.mcore.model.rope import RopeStages
from megatron_ext.mcore.optim import optimizer as optimizers
from megatron_ext.runfolder.health import LONGEST_SPIKE
from megatron_ext.step.policy import StepPolicy, by_name
from megatron_ext.train.state import TrainingState

if TYPE_CHECKING:
    from megatron_ext.train.trainer import Trainer

_OPTIONAL_COUNTS = (
    "eval_interval",
    "save_interval",
    "keep_checkpoints",
    "exit_interval",
    "save_retain_interval",
    "load_step",
)


def check(trainer: "Trainer") -> None:
    """Refuse bad values, and options that lack what they need."""
    for name in _OPTIONAL_COUNTS:
        if getattr(trainer, name) is not None:
            whole(name, getattr(trainer, name))
    whole("log_interval", trainer.log_interval, 0)
    whole("tensorboard_log_interval", trainer.tensorboard_log_interval)
    if trainer.save_retain_interval and not trainer.keep_checkpoints:
        raise ConfigError("save_retain_interval needs keep_checkpoints: without it, all are kept.")
    if trainer.directory is None and (trainer.save_interval or trainer.keep_checkpoints or trainer.async_save):
        raise ConfigError("save_interval, keep_checkpoints and async_save need a directory (--save).")
    for name in ("directory", "load", "tensorboard_dir"):
        if getattr(trainer, name) is not None:
            local_path(getattr(trainer, name), name)
    if unused := (trainer.rotary_bases or {}).keys() - {*trainer.plan.data_by_seq_length, *trainer.plan.given_lengths}:
        raise ConfigError(f"there is a rope base for the sequence length {min(unused)}, which no stage has.")
    whole("spike_steps", trainer.spike_steps, maximum=LONGEST_SPIKE)
    whole("max_rollbacks", trainer.max_rollbacks)
    if not trainer.spike_margin >= 0:
        raise ConfigError(f"spike_margin must be at least 0, not {trainer.spike_margin}.")
    if trainer.directory is None and trainer.rollback_on_spike:
        raise ConfigError("rollback_on_spike needs a directory (--save), for the checkpoints to go back to.")
    if trainer.load_step is not None and not (trainer.load or trainer.directory):
        raise ConfigError("load_step needs the run folder that has this step: give load or directory.")
    if trainer.branch and (trainer.load is None or trainer.finetune):
        raise ConfigError("a branch goes on from its parent: give load (--load), and leave finetune out.")
    if trainer.finetune and trainer.load is None:
        raise ConfigError("finetune needs the weights to begin with: give load (--load).")
    if not trainer.save_interval_minutes >= 0:
        raise ConfigError(f"save_interval_minutes must be at least 0, not {trainer.save_interval_minutes}.")
    if trainer.exit_duration_in_mins is not None and not trainer.exit_duration_in_mins > 0:
        raise ConfigError(f"exit_duration_in_mins must be above 0, not {trainer.exit_duration_in_mins}.")


def initial_state(trainer: "Trainer") -> TrainingState:
    """The state before step 1. The Trainer's `policy` becomes the copy that the run works on."""
    model = chunks.as_list(trainer.model)
    named, given_policies = by_name(trainer.optimizer, trainer.policy)
    chunks.check_wrapped(model)
    saved = bool(trainer.directory or trainer.load)
    if saved:
        own.check_can_be_saved(model[0])
    optimizers.check_usable(named, saved)
    policies = {}
    for name, optimizer in named.items():
        policy = copy.deepcopy(given_policies.get(name, StepPolicy()))
        clip_grad = optimizers.members(optimizer)[0].config.clip_grad
        if policy.clip_norm is None and clip_grad:
            policy.clip_norm = clip_grad
        policies[name] = policy
    if isinstance(trainer.policy, StepPolicy):
        (trainer.policy,) = policies.values()
    elif trainer.policy is not None:
        trainer.policy = policies
    return TrainingState(
        model, named, policies, RopeStages(model, trainer.rotary_bases or {}), origin=chunks.origin_of(model[0])
    )
