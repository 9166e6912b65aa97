"""What a `DataModule` stores in Lightning's checkpoint, and where a fit begins.

Lightning restores its counters of batches, but starts a loader anew. The samples consumed are therefore worked out from
those counters and from the count at which the fit began; never from a sampler, which reads ahead.
"""

import sys
from typing import TYPE_CHECKING, NamedTuple, TypedDict

from packaging.version import Version

from megatron_ext.errors import ResumeError

if TYPE_CHECKING:
    from lightning.pytorch import Trainer

STATE_VERSION = 1


class SampleOrder(TypedDict):
    """All that decides the order of the training samples."""

    samples: int
    sampler: str
    seed: int


class DataState(TypedDict):
    """A `DataModule`'s part of a checkpoint.

    Attributes:
        version: Of this format.
        consumed_samples: By all ranks, over all epochs.
        order: A resume must have the same.
        round: The samples in one batch on all ranks together.
        global_batch_size: The samples in one optimizer step. A resume must have the same.
    """

    version: int
    consumed_samples: int
    order: SampleOrder
    round: int
    global_batch_size: int


class FitStart(NamedTuple):
    """Where a fit began."""

    consumed_samples: int
    batches: int  # Lightning's count, over all epochs
    global_batch_size: int  # kept, as a callback may change the accumulation later


def batches_processed(trainer: "Trainer") -> int:
    """Lightning's count of this rank's training batches, over all epochs and resumes."""
    return int(trainer.fit_loop.epoch_loop.batch_progress.total.processed)


def start_fit(
    trainer: "Trainer", saved: DataState | None, order: SampleOrder, round_size: int, global_batch_size: int
) -> FitStart:
    """Where the trainer's fit begins. After a change of `round_size`, this also corrects the trainer's counters."""
    batches = batches_processed(trainer)
    is_resumed = trainer.global_step > 0 or batches > 0
    _check_lightning_can_resume(trainer)
    if not saved or not is_resumed:  # a state without a resumed trainer is left over from another trainer
        return FitStart(_consumed_without_state(trainer, global_batch_size), batches, global_batch_size)
    _check_can_resume(saved, order, global_batch_size)
    if saved["round"] != round_size:
        _recount_batches_in_epoch(trainer, saved["round"], round_size)
    consumed = saved["consumed_samples"] - saved["consumed_samples"] % round_size
    return FitStart(consumed, batches, global_batch_size)


def _consumed_without_state(trainer: "Trainer", global_batch_size: int) -> int:
    """For a new run, or a checkpoint that was written without a `DataModule`."""
    if trainer.global_step == 0:
        return 0
    in_model = getattr(trainer.lightning_module, "consumed_samples", None)
    if in_model is not None:
        return int(in_model)
    return int(trainer.global_step) * global_batch_size


def _check_lightning_can_resume(trainer: "Trainer") -> None:
    """Before 2.5, Lightning forgets the batch at whose end it saved, which shifts every later accumulation by one."""
    counters = trainer.fit_loop.epoch_loop.batch_progress.current
    if trainer.accumulate_grad_batches == 1 or counters.completed == counters.processed:
        return
    package = type(trainer.fit_loop).__module__.partition(".")[0]  # under either of its import names
    version = sys.modules[package].__version__
    if Version(version).release < (2, 5):
        raise ResumeError(
            f"Lightning {version} would resume this checkpoint with an optimizer step after one batch, and not after "
            f"accumulate_grad_batches={trainer.accumulate_grad_batches}. Upgrade to Lightning 2.5 or later."
        )


def _check_can_resume(saved: DataState, order: SampleOrder, global_batch_size: int) -> None:
    if saved["version"] != STATE_VERSION:
        raise ResumeError(
            f"the checkpoint's data state has format version {saved['version']!r}; this release reads up to "
            f"{STATE_VERSION}. Upgrade megatron_ext."
        )
    if saved["order"] != order:
        raise ResumeError(f"the checkpoint's training data was {saved['order']}, and is now {order}.")
    if saved["global_batch_size"] != global_batch_size:
        raise ResumeError(
            f"the checkpoint's global batch size was {saved['global_batch_size']}, and is now "
            f"{global_batch_size}. Restore it with train_batch_size or accumulate_grad_batches."
        )


def _recount_batches_in_epoch(trainer: "Trainer", old_round_size: int, new_round_size: int) -> None:
    """Lightning counts its place in the epoch in batches, which were of another size when it saved."""
    counters = trainer.fit_loop.epoch_loop.batch_progress.current
    processed = counters.processed * old_round_size // new_round_size
    not_completed = counters.processed - counters.completed  # a checkpoint is written between the two
    counters.ready = processed
    counters.started = processed
    counters.processed = processed
    counters.completed = processed - not_completed
