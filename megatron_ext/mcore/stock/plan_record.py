"""Megatron's checkpoints know nothing of a plan, so it is recorded beside them, and compared at each resume."""

import torch.distributed as dist

from megatron_ext.data.description import MegatronDescription, PlanDescription
from megatron_ext.errors import ResumeError
from megatron_ext.mcore.stock.settings import Settings
from megatron_ext.messages import get_logger
from megatron_ext.plan import Plan
from megatron_ext.runfolder.folder import RunFolder
from megatron_ext.runfolder.history import History


def check_and_record(plan: Plan, settings: Settings, allow_change: bool) -> Plan:
    """Refuse a plan that changes what the run in --load has consumed, then write it to --save. Call it on all ranks.

    Returns:
        The plan, in which the consumed samples have the lengths that they had.
    """
    plan, history = _history_with(plan, settings, allow_change)
    dist.barrier()  # --load may be --save, so every rank reads before rank 0 writes
    if settings.checkpoint.save and dist.get_rank() == 0:
        RunFolder(settings.checkpoint.save).write_history(history)
    if dist.get_rank() == 0:
        plan.warn_of_cut_conversations()
        for repeat in plan.repeats(settings.consumed_samples):
            get_logger(__name__).warning(repeat)
    return plan


def _history_with(plan: Plan, settings: Settings, allow_change: bool) -> tuple[Plan, History]:
    description = plan.description
    consumed = settings.consumed_samples
    if not consumed:
        return plan, History.begin(description, plan.batch)
    loaded = RunFolder(settings.checkpoint.load)
    if loaded.history_path.exists():
        past = loaded.read_history()
        if _shuffle(past.plan) == "tokens" and _shuffle(description) == "documents":  # `pretrain` has handed it back
            plan = plan.in_other_order()
        if any(source.packing == "truncate" for source in past.plan.sources()):
            plan = plan.with_chosen_packing(past.plan.streamed())
        resumed, history = past.resumed(plan, consumed, lambda batch: batch, allow_change)
        if resumed.batch != plan.batch:
            raise ResumeError("the batch sizes count tokens, and the length has changed. Give the plan all its stages.")
        return resumed, history
    if not isinstance(description.data, MegatronDescription) and not allow_change:
        raise ResumeError(
            f"the run in {settings.checkpoint.load} has consumed {consumed} samples in another order, so ours would "
            "repeat some and miss others. Keep its datasets, use MegatronOrder, or pass allow_plan_change=True to "
            "adapt."
        )
    return plan, History.begin(description, plan.batch)


def _shuffle(plan: PlanDescription) -> str | None:
    return getattr(plan.sources()[0], "shuffle", None)


def check_order_is_megatrons(settings: Settings) -> None:
    """Refuse to resume, on the script's own datasets, a run that has read its samples in our order."""
    loaded = RunFolder(settings.checkpoint.load)
    record = loaded.history_path
    if record.exists() and not isinstance(loaded.read_history().plan.data, MegatronDescription):
        raise ResumeError(
            f"the run in {loaded.path} has read {settings.consumed_samples} samples in our order, and the script's own "
            f"data would repeat some and miss others. Give --instant-data or the plan again, or delete {record}."
        )
