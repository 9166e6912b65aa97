"""The history of a run that takes over from Megatron's own loop, which has recorded only its flags."""

from collections.abc import Collection, Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from megatron_ext.batch import BatchSchedule, SeqLengthSchedule
from megatron_ext.corpus.reader import parse_split
from megatron_ext.data.description import MegatronDescription
from megatron_ext.data.listing import Listing
from megatron_ext.errors import ResumeError
from megatron_ext.plan import Plan
from megatron_ext.runfolder.history import History, Running

if TYPE_CHECKING:
    from megatron_ext.weights.stock import Flags, StockCheckpoint


def history_of(
    stock: "StockCheckpoint", given: Plan, running: Running, allow_change: bool
) -> tuple[Plan, History, list[str]]:
    """The plan, the history, and warnings of samples that may repeat."""
    consumed = stock.consumed_samples
    given = given.as_it_runs(running, SeqLengthSchedule(((0, stock.flags["seq_length"]),)), consumed)
    plan = given.description
    batch = running(given.batch)
    planned = BatchSchedule.from_table(plan.batch)
    changes = []
    warnings = []
    if planned.consumed_after(stock.step) != consumed:
        changes.append(f"its {stock.step} steps would have {planned.consumed_after(stock.step)} samples")
        planned = _even_batches(stock.step, consumed)
    if isinstance(plan.data, MegatronDescription):
        changes += _order_changes(stock.flags, plan.data)
        asked = stock.flags.get("train_samples") or stock.flags["train_iters"] * stock.flags["global_batch_size"]
        if asked != plan.data.samples:
            warnings.append(
                f"the stock run was built for {asked} samples, and this one for {plan.data.samples}. Megatron's order "
                "depends on that, so samples may repeat or be missed, as they would in the stock script."
            )
    else:
        warnings.append(f"the stock run has read {consumed} samples in Megatron's order, and ours will repeat some.")
    if changes and not allow_change:
        raise ResumeError(
            f"the plan changes the {consumed} samples that the run in {stock.path.parent} has consumed: "
            f"{changes[0]}. Give that run's flags, or accept "
            "repeated and missed data with allow_plan_change (--allow-plan-change)."
        )
    is_known = isinstance(plan.data, MegatronDescription) and not changes and asked == plan.data.samples
    history = History(plan, batch.after(planned, consumed).table, unknown_before=0 if is_known else consumed)
    return given, history, warnings


def _even_batches(steps: int, samples: int) -> BatchSchedule:
    """Stands for past sizes of which only the sum is known."""
    size, larger = divmod(samples, max(1, steps))
    if not larger:
        return BatchSchedule.constant(max(1, size))
    return BatchSchedule.from_table([(0, size), ((steps - larger) * size, size + 1)])


def _order_changes(flags: "Flags", order: MegatronDescription) -> Iterator[str]:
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
