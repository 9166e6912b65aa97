"""`journal.json`: what has happened to a run between its steps: the jobs, the roll-backs, and going back by hand."""

import msgspec

NAME = "journal.json"
VERSION = 1


class Rollback(msgspec.Struct, frozen=True, kw_only=True):
    """A decision to skip some steps. It holds for every later job of the run.

    Attributes:
        to_step: That of the checkpoint to which the run went back.
        trouble: The first and the last step whose loss was too high, when it did so.
        first: The first step to skip.
        last: The last one, so far.
        is_open: The step after `last` is skipped too if its loss is still too high.
        attempt: 1, or one more than that of the roll-back before, if that did not help.
        has_failed: The run has given up on this trouble. Going back by hand then undoes the decision.
        documents: Those of the samples with the highest loss, in words.
    """

    to_step: int
    trouble: tuple[int, int]
    first: int
    last: int
    is_open: bool = True
    attempt: int = 1
    has_failed: bool = False
    documents: tuple[str, ...] = ()


class OptimizerReset(msgspec.Struct, frozen=True):
    """`--no-load-optim` has acted at this step, on optimizers of these names and kinds."""

    step: int
    optimizers: str


class JobRecord(msgspec.Struct, kw_only=True):
    """One start of the run.

    Attributes:
        time: In seconds since the epoch.
        host: That of rank 0.
        ranks: How many it had.
        step: The last step before it.
        steps: Those of its plan.
        tokens: Those of its plan.
        ending: "finished", "stopped" or "failed". None while it runs, and if it was killed.
        reason: Why it stopped or failed.
    """

    time: float
    host: str
    ranks: int
    step: int
    steps: int
    tokens: int
    ending: str | None = None
    reason: str | None = None


class Journal(msgspec.Struct, kw_only=True):
    """All ranks have the same one.

    Attributes:
        jobs: In order.
        rollbacks: In order.
        going_back_to: The step to which a roll-back is on its way. Later checkpoints no longer count.
        went_back: A digest of each job that went back by hand. Started again, such a job just resumes.
        loaded_step: The `load_step` with which the run began, from another folder. It is no request to go back.
        optimizer_reset: It stays as long as each job has that flag. Started again, such a job loads the optimizer.
    """

    jobs: list[JobRecord] = []
    rollbacks: list[Rollback] = []
    going_back_to: int | None = None
    went_back: list[str] = []
    loaded_step: int | None = None
    optimizer_reset: OptimizerReset | None = None
