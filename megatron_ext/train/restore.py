"""Loading a checkpoint into a `TrainingState`, at start-up or in the middle of a run. All ranks call these together."""

import copy
from collections.abc import Collection

from msgspec import UNSET

from megatron_ext.batch import SeqLengthSchedule
from megatron_ext.errors import ResumeError
from megatron_ext.mcore.checkpoint.reader import TensorReader
from megatron_ext.mcore.model.architecture import architecture_of
from megatron_ext.mcore.model.chunks import unwrap
from megatron_ext.parallel import World
from megatron_ext.runfolder.architecture import FREE_IN_A_NEW_RUN, Architecture
from megatron_ext.runfolder.health import Health
from megatron_ext.runfolder.manifest import Manifest
from megatron_ext.train.start import Checkpoint
from megatron_ext.train.state import TrainingState


def restore(
    world: World,
    state: TrainingState,
    checkpoint: Checkpoint,
    lengths: SeqLengthSchedule,
    *,
    with_optimizers: bool = True,
) -> None:
    """Make `state` what it was when the checkpoint was saved. Without `with_optimizers`, those stay as they are.

    If the run's `lengths` change right after the checkpoint, so may the rope.
    """
    manifest = checkpoint.manifest
    last_length, next_length = map(
        lengths.length_at, (max(0, manifest.consumed_samples - 1), manifest.consumed_samples)
    )
    state.rope.select(last_length)
    _check_architecture(state, checkpoint, free=FREE_IN_A_NEW_RUN if next_length != last_length else ())
    if with_optimizers and manifest.optimizers.keys() != state.optimizers.keys():
        raise ResumeError(
            f"{checkpoint.path} holds the optimizers {list(manifest.optimizers)}, not {list(state.optimizers)}."
        )
    for name in state.policies.keys() & manifest.policies.keys():
        state.policies[name].load_state_dict(manifest.policies[name])
    reader = TensorReader(world, checkpoint.path)
    reader.load_weights(state.chunks)
    for name, optimizer in state.optimizers.items():
        if with_optimizers:
            reader.load_optimizer(optimizer, state.chunks, manifest.optimizers[name])
        else:
            optimizer.reload_model_params()
    _inherit(state, manifest)
    state.defaults = manifest.defaults
    if state.defaults < 2 and getattr(model := unwrap(state.chunks[0]), "has_default_balancing", False):
        model.config.moe_aux_loss_coeff = 0.0
    state.step = manifest.step
    state.consumed_samples = manifest.consumed_samples
    before = max(0, manifest.step - 1)
    state.health = copy.copy(manifest.health) or Health(finite_step=before, healthy_step=before)


def restore_weights(world: World, state: TrainingState, checkpoint: Checkpoint) -> None:
    """Take the weights alone, for a new run."""
    _check_architecture(state, checkpoint, free=FREE_IN_A_NEW_RUN)
    TensorReader(world, checkpoint.path).load_weights(state.chunks)
    for optimizer in state.optimizers.values():
        optimizer.reload_model_params()  # in 16 bits, it trains fp32 copies
    _inherit(state, checkpoint.manifest)


def unrecorded_settings(stored: Architecture, running: Architecture) -> str | None:
    """A warning, if the checkpoint is from a release that recorded only some of the model's settings."""
    if stored.further_settings is not UNSET:
        return None
    listed = ", ".join(f"{name}={value}" for name, value in (running.further_settings or {}).items())
    return (
        "the checkpoint records only the model's main settings, so the others, such as the kind of routing, are taken "
        f"from this job: {listed or 'all at their defaults'}. Make sure that the run was trained with these."
    )


def _inherit(state: TrainingState, manifest: Manifest) -> None:
    state.origin = manifest.origin or state.origin
    state.taken_over = manifest.taken_over


def _check_architecture(state: TrainingState, checkpoint: Checkpoint, free: Collection[str] = ()) -> None:
    for name, stored, running in checkpoint.manifest.model.differences(architecture_of(state.chunks[0])):
        if name not in free:
            way_out = " It may change only with the sequence length." if name in FREE_IN_A_NEW_RUN else ""
            raise ResumeError(
                f"{checkpoint.path} holds a model with {name} {stored}, and this one has {running}.{way_out}"
            )
