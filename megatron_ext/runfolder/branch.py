"""The data of a branch: its parent's blend up to where they part, and its own from there on."""

from megatron_ext.batch import SeqLengthSchedule
from megatron_ext.corpus.reader import Corpus
from megatron_ext.data.blend import Blend
from megatron_ext.data.description import BlendDescription, DataDescription, GPTDescription, MegatronDescription
from megatron_ext.data.gpt import GPTDataset
from megatron_ext.data.source import Source
from megatron_ext.errors import CorpusError, ResumeError


def joined(past: DataDescription, new: Source, at: int, lengths: SeqLengthSchedule) -> Blend:
    """A blend that has the stages of `past` before the position `at`, and then those of `new`.

    A source that both have continues from where it was. One that only `past` has is opened where that recorded it, if
    it is still there.
    """
    if isinstance(new, GPTDataset):
        new = Blend({new.name: new})
    if isinstance(past, MegatronDescription) or not isinstance(new, Blend):
        raise ResumeError(
            "Megatron's order has no stages, so a branch cannot change its blend. Use --allow-plan-change."
        )
    if isinstance(past, GPTDescription):
        past = BlendDescription(past.order_version, (past,), ((0, (1,)),))
    past_stages = [(start, weights) for start, weights in past.stages if start < at]

    unmatched = dict(new.sources)
    sources: dict[str, GPTDataset] = {}
    absent: dict[str, GPTDescription] = {}
    names: dict[int, str] = {}  # of the past sources, by their places
    for place, old in enumerate(past.sources):
        if not any(weights[place] for _, weights in past_stages):
            continue
        name = next((name for name, source in unmatched.items() if _has_documents_of(source, old)), None)
        if name is not None:
            sources[name] = unmatched.pop(name)
        else:
            name = old.name or old.corpus.path.rpartition("/")[2]
            while name in new.sources or name in sources or name in absent:
                name += " (before)"
            if dataset := _opened(old, new.seq_length):
                sources[name] = dataset
            else:
                absent[name] = old
        names[place] = name

    stages = {start: {names[place]: weights[place] for place in names} for start, weights in past_stages}
    own_stages = new.with_lengths(lengths, new.seq_length).stages
    if hidden := [start for start, _ in own_stages[1:] if start <= at]:
        raise ResumeError(
            f"the branch begins at sample {at}, and its stage from sample {hidden[-1]} would replace its first blend. "
            "Leave out the stages (--data-stage) that lie before the branch."
        )
    for start, own_weights in own_stages:
        stages[max(start, at)] = dict(zip(new.names, own_weights, strict=True))
    sources |= unmatched
    blend = Blend(sources, dict.fromkeys(sources, 1))
    return blend.with_stages([*names.values(), *unmatched], stages, absent)


def _opened(old: GPTDescription, seq_length: int) -> GPTDataset | None:
    try:
        corpus = Corpus(old.corpus.path)
    except CorpusError:
        return None
    if corpus.pair.fingerprint != old.corpus.fingerprint:
        return None
    return GPTDataset.described(old, corpus.select(*old.corpus.documents), seq_length)


def _has_documents_of(source: GPTDataset, old: GPTDescription) -> bool:
    """A source with the same content and another split is one too, so that the resume refuses it by name."""
    documents = source.corpus.documents
    overlaps = documents.start < old.corpus.documents[1] and old.corpus.documents[0] < documents.stop
    return overlaps and source.corpus.pair.fingerprint == old.corpus.fingerprint
