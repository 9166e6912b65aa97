"""What `plan` reports: batch stages, each source's share, and the numbers of nodes that the layout fits."""

from dataclasses import dataclass

from megatron_ext.dryrun.job import PlannedJob
from megatron_ext.errors import ConfigError
from megatron_ext.plan import Plan

_MANY_EPOCHS = 4


@dataclass(frozen=True)
class StageSummary:
    """Consecutive steps of one batch size. `consumed_samples` is the count before the first."""

    first_step: int
    steps: int
    batch_size: int
    consumed_samples: int


@dataclass(frozen=True)
class SourceSummary:
    """What the whole plan takes from one source."""

    name: str
    tokens: int
    share: float
    epochs: float


@dataclass(frozen=True)
class PlanSummary:
    """The fields of `plan --json`.

    Attributes:
        steps: Of the whole plan.
        samples: Of the whole plan.
        tokens: Of the whole plan.
        seq_length: The tokens in a sample.
        steps_done: Of a run folder, or None.
        batch_stages: The batch sizes in order.
        sources: The training data.
        warnings: What is allowed, and looks unwise.
        ranks: The number of ranks that was asked about, or None.
        fits: Whether the layout and the batch sizes work on that many.
        reason: Why they do not.
        ranks_per_node: What `node_counts` assumes.
        node_counts: All numbers of nodes on which they work.
    """

    steps: int
    samples: int
    tokens: int
    seq_length: int
    steps_done: int | None
    batch_stages: list[StageSummary]
    sources: list[SourceSummary]
    warnings: list[str]
    ranks: int | None
    fits: bool | None
    reason: str | None
    ranks_per_node: int
    node_counts: list[int]


def summarize(job: PlannedJob, ranks: int | None, ranks_per_node: int, decrease: bool) -> PlanSummary:
    """`decrease` is Megatron's `--decrease-batch-size-if-needed`."""
    plan = job.plan
    reason = None
    fits = None
    if ranks is not None:
        reason = _why_not(job, ranks, decrease)
        fits = reason is None
        if fits and decrease:
            batch = job.layout.running_batch(plan.batch, job.layout.data_parallel_size(ranks), True)
            plan = plan.with_batch(batch.after(plan.batch, job.consumed_samples))
    sources = _sources(plan)
    repeated = [source for source in sources if source.epochs > _MANY_EPOCHS]
    return PlanSummary(
        steps=plan.steps,
        samples=plan.samples,
        tokens=plan.tokens,
        seq_length=plan.seq_length,
        steps_done=job.steps_done,
        batch_stages=_batch_stages(plan),
        sources=sources,
        warnings=[f"{source.name} is repeated for {source.epochs:.1f} epochs" for source in repeated],
        ranks=ranks,
        fits=fits,
        reason=reason,
        ranks_per_node=ranks_per_node,
        node_counts=_node_counts(job, ranks_per_node, decrease),
    )


def _why_not(job: PlannedJob, ranks: int, decrease: bool) -> str | None:
    """The error that the job would meet on that many ranks."""
    layout = job.layout
    try:
        data_size = layout.data_parallel_size(ranks)
        layout.check_batch(layout.running_batch(job.plan.batch, data_size, decrease), data_size, job.consumed_samples)
        layout.check_seq_length(job.plan.seq_length)
        layout.check_model(*job.model)
    except ConfigError as error:
        return str(error)
    return None


def _node_counts(job: PlannedJob, ranks_per_node: int, decrease: bool) -> list[int]:
    layout = job.layout
    most_replicas = job.plan.batch.size_at(job.consumed_samples) // layout.micro_batch_size
    most_nodes = most_replicas * layout.tensor * layout.pipeline * layout.context // ranks_per_node
    return [nodes for nodes in range(1, most_nodes + 1) if _why_not(job, nodes * ranks_per_node, decrease) is None]


def _batch_stages(plan: Plan) -> list[StageSummary]:
    stages = []
    first_step = 1
    for stage in plan.batch.stages_from(0, plan.samples):
        steps = stage.steps or 0
        stages.append(StageSummary(first_step, steps, stage.size, stage.consumed))
        first_step += steps
    return stages


def _sources(plan: Plan) -> list[SourceSummary]:
    corpora = plan.data.corpora()
    sources = []
    for name, samples in plan.data.counts(plan.samples).items():
        samples_in_epoch = max(1, (corpora[name].num_tokens - 1) // plan.seq_length)
        tokens = samples * plan.seq_length
        sources.append(SourceSummary(name, tokens, share=samples / plan.samples, epochs=samples / samples_in_epoch))
    return sources
