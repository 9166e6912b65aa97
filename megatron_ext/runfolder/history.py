"""What a run has consumed, and whether a new plan agrees with it."""

from dataclasses import dataclass, field
from typing import Any

from megatron_ext.batch import BatchSchedule
from megatron_ext.errors import ResumeError
from megatron_ext.plan import Plan

Description = dict[str, Any]


@dataclass(frozen=True)
class History:
    plan: Description  # as the user gave it
    batches: list[list[int]]  # the batch table as it ran: rounding down and allowed changes make it differ
    earlier_data: list[Description] = field(default_factory=list)  # {"until", "data"}, before each allowed change

    @classmethod
    def begin(cls, plan: Description, batch: BatchSchedule) -> "History":
        return cls(plan, [list(point) for point in batch.table])

    def continued(self, plan: Description, batch: BatchSchedule, consumed: int, allow_change: bool) -> "History":
        """The history of a run that goes on from `consumed` samples with `plan`, whose batches will be `batch`."""
        data = data_difference(self.plan["data"], plan["data"], consumed)
        sizes = _batch_difference(self.plan["batch"], plan["batch"], consumed)
        if sizes and not _batch_difference(self.batches, plan["batch"], consumed):
            sizes = None
        if (data or sizes) and not allow_change:
            raise ResumeError(
                f"the plan changes the {consumed} samples that this run has consumed: {data or sizes}. Undo that, "
                f"put the change into a stage from sample {consumed} on, or accept repeated and missed data with "
                "allow_plan_change (--allow-plan-change)."
            )
        earlier = [*self.earlier_data, {"until": consumed, "data": self.plan["data"]}] if data else self.earlier_data
        batch = batch.after(BatchSchedule.from_table(self.batches), consumed)
        return History(plan, [list(point) for point in batch.table], earlier)

    def applied_to(self, plan: Plan) -> Plan:
        return plan.with_batch(BatchSchedule.from_table(self.batches))


def _batch_difference(old: list[list[int]], new: list[list[int]], consumed: int) -> str | None:
    before, now = BatchSchedule.from_table(old), BatchSchedule.from_table(new)
    for at in sorted({stretch.consumed for batch in (before, now) for stretch in batch.stages_from()}):
        if at < consumed and before.size_at(at) != now.size_at(at):
            step = before.steps_in(at) + 1
            return f"the batch size at step {step} was {before.size_at(at)} and is now {now.size_at(at)}"
    return None


def _stages(data: Description, consumed: int) -> dict[int, list[tuple[Description, int]]]:
    """For each stage that has begun, its sources and their weights."""
    if data["kind"] != "blend":
        return {0: [(data, 1)]}
    return {
        at: [(source, weight) for source, weight in zip(data["sources"], weights, strict=True) if weight]
        for at, weights in data["stages"]
        if at < consumed
    }


def data_difference(old: Description, new: Description, consumed: int) -> str | None:
    """The first way in which two orders differ within `consumed` samples. Names and paths may change."""
    before, now = _stages(old, consumed), _stages(new, consumed)
    if moved := before.keys() ^ now.keys():
        return f"the blend stage at sample {min(moved)} is {'gone' if min(moved) in before else 'new'}"
    for at, stage in before.items():
        if len(stage) == len(now[at]):
            names = [[_name(source) for source, _ in each] for each in (stage, now[at])]
            reordered = names[0] != names[1] and sorted(names[0]) == sorted(names[1])
            for (source, _), (other, _) in zip(stage, now[at], strict=True):
                if difference := _source_difference(source, other):
                    return f"the sources were in the order {names[0]!r:.200}" if reordered else difference
        if [weight for _, weight in stage] != [weight for _, weight in now[at]]:
            return f"the blend's weights from sample {at} were {_shown(stage)} and are now {_shown(now[at])}"
    return None


def _shown(stage: list[tuple[Description, int]]) -> str:
    total = sum(weight for _, weight in stage)
    return f"{{{', '.join(f'{_name(source)}: {weight / total:.6g}' for source, weight in stage):.300}}}"


def _name(source: Description) -> str:
    return str(source.get("name") or source.get("corpus", {}).get("path") or "the data")


def _source_difference(old: Description, new: Description) -> str | None:
    if old["kind"] != new["kind"]:
        return f"the sample order was {old['kind']!r} and is now {new['kind']!r}"
    corpora = [source.get("corpora") or [source["corpus"]] for source in (old, new)]
    if len(corpora[0]) != len(corpora[1]):
        return f"there were {len(corpora[0])} corpora, and there are now {len(corpora[1])}"
    for before, now in zip(*corpora, strict=True):
        checksums = {before["checksum"], now["checksum"]} - {None}
        if before["fingerprint"] != now["fingerprint"] or len(checksums) > 1:
            return f"the corpus {now['path']} does not have the content that {before['path']} had"
        if before["documents"] != now["documents"]:
            return f"the split of {now['path']} gave documents {before['documents']} and now gives {now['documents']}"
    for key in old:
        if key not in ("name", "corpus", "corpora", "build") and old[key] != new.get(key):
            return f"{key} of {_name(new)} was {old[key]!r:.200} and is now {new.get(key)!r:.200}"
    return None
