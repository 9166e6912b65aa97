"""What a new run that takes another's weights is warned of. Each may be meant, and each can waste the run if not."""

from collections.abc import Iterator
from typing import NamedTuple

from megatron_ext.data.description import BlendDescription, CorpusDescription, DataDescription
from megatron_ext.plan import Plan
from megatron_ext.runfolder.architecture import FREE_IN_A_NEW_RUN, Architecture
from megatron_ext.runfolder.differences import SourceDescription, corpora_of
from megatron_ext.runfolder.manifest import Manifest

_MOST_NAMED = 3


class _Documents(NamedTuple):
    start: int
    stop: int


def warnings(earlier: Manifest, model: Architecture, plan: Plan) -> Iterator[str]:
    """A sentence for each way in which the new run may not suit the weights of the `earlier` one."""
    for name, stored, running in earlier.model.differences(model):
        if name in FREE_IN_A_NEW_RUN:
            yield f"the weights were trained with {name} {stored}, and continue with {running}."

    if seen := _seen_before(earlier, plan):
        names = ", ".join(seen[:_MOST_NAMED])
        if len(seen) > _MOST_NAMED:
            names += f" and {len(seen) - _MOST_NAMED} more"
        yield (
            f"the earlier run has seen samples of {names} already, and the new one reads from the start, so they "
            "repeat. To continue with unseen samples, leave finetune out."
        )


def _seen_before(earlier: Manifest, plan: Plan) -> list[str]:
    """The corpora of the plan's training data that share documents with what the earlier run has read from."""
    read = _corpora_read(earlier.history.plan.data, earlier.consumed_samples)
    for past in earlier.history.earlier_data:
        read += _corpora_read(past.data, past.until)
    by_content: dict[str, list[_Documents]] = {}
    for corpus in read:
        by_content.setdefault(corpus.fingerprint, []).append(_Documents(*corpus.documents))
    seen = []
    for corpus in _corpora_read(plan.description.data, plan.samples):
        new = _Documents(*corpus.documents)
        if any(old.start < new.stop and new.start < old.stop for old in by_content.get(corpus.fingerprint, ())):
            seen.append(corpus.path)
    return seen


def _corpora_read(data: DataDescription, samples: int) -> list[CorpusDescription]:
    """The corpora that have a weight within the first `samples` positions."""
    sources: list[SourceDescription] = []
    if isinstance(data, BlendDescription):
        begun = [weights for start, weights in data.stages if start < samples]
        sources += [source for number, source in enumerate(data.sources) if any(each[number] for each in begun)]
    elif samples:
        sources.append(data)
    return [corpus for source in sources for corpus in corpora_of(source)]
