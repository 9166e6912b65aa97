"""Going on with a run of Megatron's own loop. All ranks call these functions."""

from collections.abc import Collection, Iterator
from pathlib import Path

import msgspec

from megatron_ext.batch import BatchSchedule, SeqLengthSchedule
from megatron_ext.corpus.reader import parse_split
from megatron_ext.data.description import MegatronDescription
from megatron_ext.data.listing import Listing
from megatron_ext.errors import ResumeError
from megatron_ext.mcore.checkpoint.reader import TensorReader
from megatron_ext.mcore.model.architecture import architecture_of
from megatron_ext.mcore.model.chunks import unwrap
from megatron_ext.parallel import World
from megatron_ext.plan import Plan
from megatron_ext.runfolder.architecture import FREE_IN_A_NEW_RUN
from megatron_ext.runfolder.folder import RunFolder
from megatron_ext.runfolder.health import Health
from megatron_ext.runfolder.history import History, Running
from megatron_ext.train.console import Console
from megatron_ext.train.state import TrainingState
from megatron_ext.weights.stock import Flags, StockCheckpoint

# With these, a rank has the same weights in the same order.
_BUCKET_LAYOUT = (
    "tensor_model_parallel_size",
    "pipeline_model_parallel_size",
    "virtual_pipeline_model_parallel_size",
    "expert_model_parallel_size",
    "expert_tensor_parallel_size",
)
_WITHOUT_OPTIMIZER = "Or let the optimizer begin anew, with --no-load-optim (load_optimizer=False)."


def history_of(
    world: World,
    stock: StockCheckpoint,
    given: Plan,
    running: Running,
    allow_change: bool,
    console: Console,
) -> tuple[Plan, History]:
    """The plan and the history of a run that goes on from `stock`. A script that was adapted has recorded its own."""
    folder = RunFolder(stock.path.parent)
    recorded = world.from_rank_0(lambda: folder.read_history() if folder.history_path.exists() else None)
    consumed = stock.consumed_samples
    if recorded:
        return recorded.resumed(given, consumed, running, allow_change)

    given = given.as_it_runs(running, SeqLengthSchedule(((0, stock.flags["seq_length"]),)), consumed)
    plan = given.description
    batch = running(given.batch)
    planned = BatchSchedule.from_table(plan.batch)
    changes = []
    if planned.consumed_after(stock.step) != consumed:
        changes.append(f"its {stock.step} steps would have {planned.consumed_after(stock.step)} samples")
        planned = _even_batches(stock.step, consumed)
    if isinstance(plan.data, MegatronDescription):
        changes += _order_changes(stock.flags, plan.data)
        asked = stock.flags.get("train_samples") or stock.flags["train_iters"] * stock.flags["global_batch_size"]
        if asked != plan.data.samples:
            console.warning(
                f"the stock run was built for {asked} samples, and this one for {plan.data.samples}. Megatron's order "
                "depends on that, so samples may repeat or be missed, as they would in the stock script."
            )
    else:
        console.warning(f"the stock run has read {consumed} samples in Megatron's order, and ours will repeat some.")
    if changes and not allow_change:
        raise ResumeError(
            f"the plan changes the {consumed} samples that the run in {folder.path} has consumed: {changes[0]}. Give "
            "that run's flags, or accept repeated and missed data with allow_plan_change (--allow-plan-change)."
        )
    is_known = isinstance(plan.data, MegatronDescription) and not changes and asked == plan.data.samples
    return given, History(plan, batch.after(planned, consumed).table, unknown_before=0 if is_known else consumed)


def _even_batches(steps: int, samples: int) -> BatchSchedule:
    """Stands for past sizes of which only the sum is known."""
    size, larger = divmod(samples, max(1, steps))
    if not larger:
        return BatchSchedule.constant(max(1, size))
    return BatchSchedule.from_table([(0, size), ((steps - larger) * size, size + 1)])


def _order_changes(flags: Flags, order: MegatronDescription) -> Iterator[str]:
    """The corpora count by their names alone, as they may have moved, and Megatron records nothing of their content."""
    theirs = {"seed": flags["seed"], "seq_length": flags["seq_length"], "dataloader_type": flags["dataloader_type"]}
    ours: dict[str, object] = {"seed": order.seed, "seq_length": order.seq_length, "dataloader_type": "single"}
    if flags.get("split") and not flags.get("train_data_path"):
        theirs["split"] = parse_split(flags["split"])
        ours["split"] = order.split and parse_split(order.split)
    if words := flags.get("data_path") or flags.get("train_data_path"):
        listing = Listing.parse([str(word) for word in words])
        theirs["corpora"] = [Path(prefix).name for prefix in listing.prefixes]
        ours["corpora"] = [Path(corpus.path).name for corpus in order.corpora]
        theirs["weights"] = _shares(listing.weights)
        ours["weights"] = _shares(order.weights)
    for name, value in theirs.items():
        if value != ours[name]:
            yield f"it had {name} {value!s:.200}, and this job has {ours[name]!s:.200}"


def _shares(weights: Collection[float] | None) -> list[float] | None:
    if weights is None or len(weights) == 1:
        return None
    return [round(weight / sum(weights), 12) for weight in weights]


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
