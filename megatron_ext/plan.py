"""`Plan`: what a model learns from. It maps steps to positions, and positions to documents."""

from collections.abc import Mapping
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any

from megatron_ext.batch import BatchSchedule
from megatron_ext.corpus.reader import Corpus, common_tokenizer
from megatron_ext.data.description import PlanDescription, to_json
from megatron_ext.data.source import Source, Span
from megatron_ext.errors import ConfigError, CorpusError, whole
from megatron_ext.units import Duration

Sets = Source | Mapping[str, Source] | None


@dataclass(frozen=True, init=False, eq=False)
class Plan:
    """`length` is in steps, samples, tokens or epochs; the plan has the whole batches that fit into it."""

    data: Source
    batch: BatchSchedule
    length: str
    valid: Mapping[str, Source]
    test: Mapping[str, Source]
    steps: int
    samples: int

    def __init__(
        self, data: Source, batch: BatchSchedule, length: str, *, valid: Sets = None, test: Sets = None
    ) -> None:
        if not isinstance(data, Source):
            raise ConfigError(f"a Plan's data is a GPTDataset or a Blend, not {data!r}.")
        if not isinstance(batch, BatchSchedule):
            raise ConfigError(f"a Plan's batch is a BatchSchedule, such as BatchSchedule.constant(256), not {batch!r}.")
        batch = batch.resolve(data.seq_length)
        vars(self).update(data=data, batch=batch, length=length)
        vars(self).update(valid=_named(valid, "valid", data), test=_named(test, "test", data))
        if shared := self.valid.keys() & self.test.keys():
            raise ConfigError(f"{min(shared)!r} names both a validation set and a test set; the logs need two names.")
        steps = batch.steps_in(self.samples_in(length, "a Plan's length"))
        if not steps:
            raise ConfigError(f'a length of "{length}" is less than the first batch of {batch.size_at(0)} samples.')
        vars(self).update(steps=steps, samples=batch.consumed_after(steps))
        if data.limit is not None and self.samples > data.limit:
            raise ConfigError(f"the plan needs {self.samples} samples, and its data has {data.limit}.")
        common_tokenizer(self.corpora())

    @property
    def seq_length(self) -> int:
        return self.data.seq_length

    @property
    def tokens(self) -> int:
        return self.samples * self.seq_length

    def samples_in(self, duration: str, what: str = "a duration") -> int:
        """A duration in any unit, counted from the start of the run, in samples."""
        parsed = Duration.parse(duration, what, ("steps", "samples", "tokens", "epochs"))
        if parsed.unit == "steps":
            return self.batch.consumed_after(int(parsed.amount))
        if parsed.unit == "epochs":
            return int(parsed.amount * len(self.data))
        return parsed.samples(self.seq_length)

    def positions(self, step: int) -> range:
        """The positions in `data` of a step's global batch. Steps count from 1."""
        if whole("step", step) > self.steps:
            raise ConfigError(f"the plan has steps 1 to {self.steps}; there is no step {step}.")
        start = self.batch.consumed_after(step - 1)
        return range(start, start + self.batch.size_at(start))

    def documents(self, step: int) -> list[list[Span]]:
        """For each sample of a step, its (source, document, start, stop) spans."""
        return self.data.documents(self.positions(step))

    def steps_with(self, source: str, document: int) -> list[int]:
        """The steps whose batches hold tokens of a document."""
        corpora = self.data.corpora()
        if source not in corpora:
            raise ConfigError(f"there is no source {source!r}; the plan has {list(corpora)!r:.300}.")
        if whole("document", document, 0) >= (count := corpora[source].pair.header.documents):
            raise ConfigError(f"{source} has documents 0 to {count - 1}; there is no document {document}.")
        return sorted({self.batch.steps_in(at) + 1 for at in self.data.positions_of(source, document, self.samples)})

    def corpora(self) -> list[Corpus]:
        sets = [self.data, *self.valid.values(), *self.test.values()]
        return [corpus for data in sets for corpus in data.corpora().values()]

    def check_vocabulary(self, vocab_size: int) -> None:
        """Refuse a corpus whose sidecar shows a token beyond the model. Loaders check the others batch by batch."""
        for corpus in self.corpora():
            if (about := corpus.pair.sidecar) and (about.max_token or 0) >= vocab_size:
                raise CorpusError(
                    f"{corpus.prefix} holds token {about.max_token}, beyond the model's vocabulary of {vocab_size}. "
                    "Set the vocabulary size to that of the corpus's tokenizer."
                )

    def with_batch(self, batch: BatchSchedule) -> "Plan":
        return Plan(self.data, batch, self.length, valid=self.valid, test=self.test)

    @property
    def description(self) -> PlanDescription:
        """Everything that decides the samples of each step."""
        return PlanDescription(
            data=self.data.description,
            batch=self.batch.table,
            length=self.length,
            valid={name: data.description for name, data in self.valid.items()},
            test={name: data.description for name, data in self.test.items()},
        )

    def describe(self) -> dict[str, Any]:
        """`description` as JSON."""
        return to_json(self.description)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Plan) and self.describe() == other.describe()

    def __hash__(self) -> int:
        return hash((self.batch, self.length))

    def __reduce__(self) -> tuple[Any, ...]:
        return _rebuild, (self.data, self.batch, self.length, dict(self.valid), dict(self.test))


def _rebuild(data: Source, batch: BatchSchedule, length: str, valid: Sets, test: Sets) -> Plan:
    return Plan(data, batch, length, valid=valid, test=test)


def _named(sets: Sets, default: str, train: Source) -> Mapping[str, Source]:
    named = dict(sets) if isinstance(sets, Mapping) else {} if sets is None else {default: sets}
    for name, data in named.items():
        if not isinstance(data, Source):
            raise ConfigError(f"the {default} set {name!r} must be a GPTDataset or a Blend, not {data!r}.")
        if data.seq_length != train.seq_length:
            raise ConfigError(
                f"set {name!r} has seq_length {data.seq_length}; the training data has {train.seq_length}."
            )
    return MappingProxyType(named)
