"""What a job's start makes of its plan and of its run's journal. No function here changes a file."""

import copy
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from msgspec.structs import replace

from megatron_ext.batch import BatchSchedule
from megatron_ext.errors import ResumeError
from megatron_ext.job import takeover
from megatron_ext.job.start import Kind, Start
from megatron_ext.job.training_options import TrainerOptions
from megatron_ext.plan import Plan
from megatron_ext.runfolder.differences import batch_difference, data_difference
from megatron_ext.runfolder.history import History, Parent, Running
from megatron_ext.runfolder.journal import Journal, OptimizerReset, Rollback


@dataclass(frozen=True)
class Continuation:
    """A plan as it will run.

    Attributes:
        plan: With the past batch sizes and lengths, and this layout's to come.
        history: To be stored.
        rollbacks: Those whose steps the run skips.
        policies: The state of each optimizer's `StepPolicy`, with the listed steps that still hold.
        warnings: For the user.
    """

    plan: Plan
    history: History
    rollbacks: list[Rollback]
    policies: Mapping[str, Any]
    warnings: list[str]


def continue_plan(start: Start, plan: Plan, options: TrainerOptions, running: Running) -> Continuation:
    """Refuse a plan that changes what the run has consumed. A branch opens the corpora that only its parent had."""
    manifest = start.resumed
    warnings: list[str] = []
    if options.branch and manifest is None:
        raise ResumeError("a branch needs a checkpoint of ours to continue from, with its optimizer and its data.")
    if manifest and start.path:
        history = manifest.history
        parent = start.path.parent.parent
        if start.kind is Kind.BRANCH and not (start.own and start.own.real_path == parent.resolve()):
            history = replace(history, parent=Parent(str(parent), manifest.step, manifest.consumed_samples))
        plan = plan.with_chosen_packing(history.plan.streamed())
        plan, history = history.resumed(
            plan, manifest.consumed_samples, running, options.allow_plan_change, options.branch
        )
    elif start.kind is Kind.TAKE_OVER and start.stock and start.parent_history:  # its script was adapted
        consumed = start.stock.consumed_samples
        plan, history = start.parent_history.resumed(plan, consumed, running, options.allow_plan_change)
    elif start.kind is Kind.TAKE_OVER and start.stock:
        plan, history, warnings = takeover.history_of(start.stock, plan, running, options.allow_plan_change)
    else:
        plan = plan.with_chosen_packing().as_it_runs(running)
        history = History.begin(plan.description, running(plan.batch))
    plan = history.applied_to(plan)
    if start.progress and start.progress.step > plan.steps:
        raise ResumeError(
            f"the run is at step {start.progress.step}, past the plan's last step, {plan.steps}. Make it longer."
        )
    return Continuation(plan, history, *_skips(start, history), warnings)


def _skips(start: Start, history: History) -> tuple[list[Rollback], Mapping[str, Any]]:
    """A skip is meant for certain samples. So a branch inherits those that lie behind it, or on the parent's data."""
    manifest = start.resumed
    if manifest is None:
        return [], {}
    journal = start.own.journal if start.is_own and start.own else start.parent_journal
    rollbacks = list((journal or manifest).rollbacks)
    if start.kind is not Kind.RESUME:
        rollbacks = [each for each in rollbacks if not each.has_failed or each.first <= manifest.step]
    if start.is_own:
        return rollbacks, manifest.policies

    def holds(last: int, parent: History) -> bool:
        return last <= manifest.step or _same_samples(parent, history, last)

    latest = start.parent_history or manifest.history
    policies = {
        name: state | {"skip_steps": [each for each in state["skip_steps"] if holds(each[1], manifest.history)]}
        for name, state in manifest.policies.items()
    }
    return [each for each in rollbacks if holds(each.last, latest)], policies


def _same_samples(first: History, second: History, steps: int) -> bool:
    batches = [BatchSchedule.from_table(each.batches) for each in (first, second)]
    samples = batches[0].consumed_after(steps)
    lengths = [[stage for stage in each.plan.lengths.table if stage[0] < samples] for each in (first, second)]
    difference = batch_difference(batches[0], batches[1], samples) or data_difference(
        first.plan.data, second.plan.data, samples
    )
    return difference is None and lengths[0] == lengths[1]


def next_journal(
    start: Start, options: TrainerOptions, settings: str, optimizers: str, rollbacks: list[Rollback]
) -> Journal:
    """The folder's journal with the flags that act once, so that a restart of the same command does not repeat them.

    Args:
        start: The job's.
        options: Likewise.
        settings: Its `settings_digest`.
        optimizers: The names and kinds of its optimizers.
        rollbacks: From its `Continuation`.
    """
    stored = start.own.journal if start.own else None
    journal = copy.deepcopy(stored or Journal())
    journal.rollbacks = rollbacks
    if start.kind is Kind.GO_BACK:
        journal.went_back.append(settings)
    elif options.load_step is not None and not (stored and start.is_own):
        journal.loaded_step = options.load_step
    step = start.progress.step if start.progress else 0
    earlier = journal.optimizer_reset
    if options.load_optimizer:
        journal.optimizer_reset = None
    elif not (start.kind is Kind.RESUME and earlier and earlier.optimizers == optimizers and earlier.step < step):
        journal.optimizer_reset = OptimizerReset(step, optimizers)
    return journal
