"""Loading a checkpoint of Megatron's own loop into a `TrainingState`. All ranks call these functions."""

import msgspec

from megatron_ext.checkpoint.state import TrainingState
from megatron_ext.errors import ResumeError
from megatron_ext.mcore.checkpoint.reader import TensorReader
from megatron_ext.mcore.model.architecture import architecture_of
from megatron_ext.mcore.model.chunks import unwrap
from megatron_ext.parallel import World
from megatron_ext.runfolder.architecture import FREE_IN_A_NEW_RUN
from megatron_ext.runfolder.health import Health
from megatron_ext.weights.stock import StockCheckpoint

# With these, a rank has the same weights in the same order.
_BUCKET_LAYOUT = (
    "tensor_model_parallel_size",
    "pipeline_model_parallel_size",
    "virtual_pipeline_model_parallel_size",
    "expert_model_parallel_size",
    "expert_tensor_parallel_size",
)
_WITHOUT_OPTIMIZER = "Or let the optimizer begin anew, with --no-load-optim (load_optimizer=False)."


def restore_weights(world: World, state: TrainingState, stock: StockCheckpoint, new_run: bool) -> TensorReader:
    """Load the model, and have the optimizers train that. A `new_run` may have another rope base."""
    running = architecture_of(state.chunks[0])
    stored = stock.architecture
    if not hasattr(unwrap(state.chunks[0]), "rotary_scaling"):  # a model of the user's own does not tell
        stored = msgspec.structs.replace(stored, rotary_scaling=msgspec.UNSET)
    for name, theirs, ours in stored.without_idle().differences(running.without_idle()):
        if not (new_run and name in FREE_IN_A_NEW_RUN):
            advice = f" Give make_vocab_size_divisible_by={theirs}." if name == "vocab_size" else ""
            raise ResumeError(f"{stock.path} holds a model with {name} {theirs}, and this one has {ours}.{advice}")
    reader = TensorReader(world, stock.path)
    reader.load_weights(state.chunks)
    for optimizer in state.optimizers.values():
        optimizer.reload_model_params()
    state.taken_over = True
    return reader


def restore(world: World, state: TrainingState, stock: StockCheckpoint, with_optimizer: bool) -> None:
    """Make `state` that of the stock run."""
    reader = restore_weights(world, state, stock, new_run=False)
    if with_optimizer:
        _restore_optimizer(reader, state, stock)
    state.step = stock.step
    state.consumed_samples = stock.consumed_samples
    before = max(0, stock.step - 1)
    state.health = Health(finite_step=before, healthy_step=before)


def _restore_optimizer(reader: TensorReader, state: TrainingState, stock: StockCheckpoint) -> None:
    optimizer, *others = state.optimizers.values()
    if stock.optimizer is None:
        raise ResumeError(
            f"{stock.path} was saved without its optimizer. Load another checkpoint. {_WITHOUT_OPTIMIZER}"
        )
    if others:
        raise ResumeError(f"{stock.path} has one optimizer, and this job several. Use one. {_WITHOUT_OPTIMIZER}")
    if stock.optimizer_format in (None, "fully_reshardable"):
        reader.load_optimizer(optimizer, state.chunks, stock.optimizer)
        return
    config = unwrap(state.chunks[0]).config
    layout = {name: stock.flags[name] for name in _BUCKET_LAYOUT if stock.flags.get(name)}
    is_same_layout = all((stock.flags.get(name) or 1) == (getattr(config, name) or 1) for name in _BUCKET_LAYOUT)
    can_try = stock.optimizer_format == "dp_reshardable" and is_same_layout
    if not (can_try and reader.load_optimizer_from_buckets(optimizer, stock.optimizer)):
        listed = ", ".join(f"{name}={size}" for name, size in layout.items())
        raise ResumeError(
            f"{stock.path} holds the optimizer's state as {stock.optimizer_format}, which only the layout that wrote "
            f"it can read: {listed}, with the distributed optimizer, and the same back end. Have the "
            f"stock script save once with --dist-ckpt-optim-fully-reshardable. {_WITHOUT_OPTIMIZER}"
        )
