"""`Blend`: weighted sources, with weights that may change at stated points."""

import copy
import itertools
import warnings
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from fractions import Fraction
from functools import cached_property
from typing import NamedTuple, Self, TypeAlias, cast

import msgspec
import numpy as np
from numpy.typing import ArrayLike

from megatron_ext.batch import SeqLengthSchedule
from megatron_ext.corpus.pair import Ints
from megatron_ext.corpus.reader import Corpus, common_tokenizer
from megatron_ext.data.arrays import as_positions, group_by
from megatron_ext.data.description import BlendDescription, GPTDescription
from megatron_ext.data.gpt import GPTDataset
from megatron_ext.data.masks import Masks
from megatron_ext.data.mixture import Mixture, ShuffledMixture, whole_weights
from megatron_ext.data.permutation import ORDER_VERSION
from megatron_ext.data.source import Source, TokenRanges
from megatron_ext.data.weights import by_rule, exact
from megatron_ext.errors import ConfigError, CorpusError
from megatron_ext.units import Duration

Weights: TypeAlias = Mapping[str, float] | str
"""A number for each source by name, or a rule that gives those numbers."""


class BlendStage(NamedTuple):
    """The part of a run in which one set of weights holds.

    Attributes:
        start: Its first position.
        weights: A whole number for each source.
    """

    start: int
    weights: list[int]


class Blend(Source):
    """Several datasets, mixed in proportions that may change during the run.

    In each stage, each source stays within two samples of its share; or within four, and in no repeating pattern, if
    all of the stage's sources have `shuffle="tokens"`. A source that a stage leaves out pauses, and
    continues where it stopped in the next stage that has it. `len()` is the samples of all sources together.

    Args:
        sources: The datasets by name. They need one sequence length, one set of mask options and one tokenizer.
        weights: Numbers by name, as in `{"web": 8, "code": 2}`; or a rule: "tokens", "temperature:T" or
            "neox[:ALPHA]". For stages, map the start of each to either, as in `{"0 tokens": ..., "8B tokens": ...}`.

    Attributes:
        sources: The datasets by name.
        names: Their names. A source's number is its place in this list.
        stages: The first position and the whole weights of each stage.
    """

    def __init__(self, sources: Mapping[str, GPTDataset], weights: Weights | Mapping[str, Weights] = "tokens") -> None:
        _check_sources(sources)
        self.sources = dict(sources)
        self.names = list(sources)
        self._absent: Mapping[str, GPTDescription] = {}
        first = self.sources[self.names[0]]
        self.seq_length = first.seq_length
        self.masks = _common_masks(self.sources)
        corpora = self.corpora()
        common_tokenizer(corpora.values())
        end_tokens = {corpus.eod_token: name for name, corpus in corpora.items() if corpus.eod_token is not None}
        if len(end_tokens) > 1:
            warnings.warn(f"the sources of a blend have different EOS tokens: {end_tokens}.", stacklevel=2)
        self._given_stages = self._read_stages(self._weights_by_start(weights))
        self.stages = _in_samples(self._given_stages, SeqLengthSchedule(((0, self.seq_length),)))
        _warn_of_twins(self._used_sources())

    def __len__(self) -> int:
        return self._epoch_length

    def corpora(self) -> dict[str, Corpus]:
        return {name: source.corpus for name, source in self.sources.items()}

    @property
    def description(self) -> BlendDescription:
        found = {**self._absent, **{name: source.description for name, source in self.sources.items()}}
        sources = [msgspec.structs.replace(found[name], name=name, seq_length=self.seq_length) for name in self.names]
        stages = [(stage.start, tuple(stage.weights)) for stage in self.stages]
        return BlendDescription(ORDER_VERSION, tuple(sources), tuple(stages))

    def locate(self, positions: ArrayLike) -> tuple[Ints, Ints]:
        """Find the source of some samples.

        Args:
            positions: The samples' places in the blend, from 0.

        Returns:
            Two arrays: the number of each sample's source, and the sample's position within that source.
        """
        wanted = as_positions(positions)
        source_numbers = np.empty_like(wanted)
        source_positions = np.empty_like(wanted)
        for stage, rows in group_by(self._stage_numbers(wanted)):
            numbers, within_stage = self._mixtures[stage].locate(wanted[rows] - self.stages[stage].start)
            source_numbers[rows] = numbers
            source_positions[rows] = self._used_before[stage, numbers] + within_stage
        return source_numbers, source_positions

    def source_numbers(self, positions: Ints) -> Ints:
        return self.locate(positions)[0] if len(self.names) > 1 else np.zeros_like(positions)

    def counts(self, consumed: int) -> dict[str, int]:
        """Count the samples of each source.

        Args:
            consumed: How many positions to count, from the start.

        Returns:
            The samples among them, by source name.
        """
        stage = int(self._stage_numbers(np.array([consumed]))[0])
        counts = self._used_before[stage] + self._mixtures[stage].counts(consumed - self.stages[stage].start)
        return dict(zip(self.names, counts.tolist(), strict=True))

    def token_ranges(self, positions: Ints, by_document: bool) -> Iterator[TokenRanges]:
        source_numbers, source_positions = self.locate(positions)
        for number, rows in group_by(source_numbers):
            name = self.names[number]
            are_joined = not self._source(name).masks.need_boundaries
            for ranges in self.sources[name].token_ranges(source_positions[rows], by_document):
                yield ranges._replace(source=name, rows=rows[ranges.rows], are_joined=are_joined)

    def positions_of(self, source: str, document: int, consumed: int) -> list[int]:
        number = self.names.index(source)
        used_before = self._used_before[:, number]
        positions = []
        for source_position in self.sources[source].positions_of(source, document, self.counts(consumed)[source]):
            stage = int(np.searchsorted(used_before, source_position, "right")) - 1
            within_stage = self._mixtures[stage].position(number, source_position - int(used_before[stage]))
            positions.append(self.stages[stage].start + within_stage)
        return positions

    def with_lengths(self, lengths: SeqLengthSchedule, seq_length: int) -> Self:
        stages = _in_samples(self._given_stages, lengths)
        blend = self._changed(seq_length=seq_length, stages=stages)
        tables: dict[str, list[tuple[int, int]]] = {name: [] for name in self.names}
        stops = [*(start for start, _ in lengths.table[1:]), 2**62]
        for (start, length), stop in zip(lengths.table, stops, strict=True):
            first, last = blend._stage_numbers(np.array([start, stop - 1]))
            is_used = np.any([stage.weights for stage in stages[first : last + 1]], axis=0)
            for name, position in itertools.compress(blend.counts(start).items(), is_used):
                tables[name].append((position, length))
        blend.sources = {
            name: source.with_lengths(SeqLengthSchedule.of(tables[name] or [(0, source.seq_length)]), seq_length)
            for name, source in self.sources.items()
        }
        return blend

    def with_stages(
        self, names: list[str], stages: Mapping[int, Mapping[str, int]], absent: Mapping[str, GPTDescription]
    ) -> Self:
        """For a branch: the same sources under other stages, by their first positions, and in the order of `names`.

        Those that are `absent` only hold their places in stages that are over, and cannot be read.
        """
        given = [
            (
                Duration.parse(f"{start} samples", "a blend stage"),
                whole_weights([Fraction(weights.get(name, 0)) for name in names]),
            )
            for start, weights in stages.items()
        ]
        in_samples = _in_samples(given, SeqLengthSchedule(((0, self.seq_length),)))
        return self._changed(names=names, stages=in_samples, _given_stages=given, _absent=absent)

    def _source(self, name: str) -> GPTDataset:
        if name in self._absent:
            raise CorpusError(
                f"{self._absent[name].corpus.path} is gone or has changed. The branch needs it for its parent's steps, "
                "and for a length in epochs."
            )
        return self.sources[name]

    def with_chosen_packing(self, streamed: Collection[str]) -> Self:
        sources = {name: source.with_chosen_packing(streamed) for name, source in self.sources.items()}
        return self._changed(sources=sources, masks=_common_masks(sources))

    def in_token_order(self) -> Self:
        return self._changed(sources={name: source.in_token_order() for name, source in self.sources.items()})

    def repeats_at(self, position: int) -> dict[str, float]:
        return {
            name: share
            for name, count in self.counts(position).items()
            if name in self.sources
            for share in self.sources[name].repeats_at(count).values()
        }

    def _changed(self, **attributes: object) -> Self:
        changed = copy.copy(self)
        for worked_out in ("_mixtures", "_used_before", "_epoch_length"):
            vars(changed).pop(worked_out, None)
        vars(changed).update(attributes)
        return changed

    def _stage_numbers(self, positions: Ints) -> Ints:
        return np.searchsorted([stage.start for stage in self.stages], positions, "right") - 1

    @cached_property
    def _mixtures(self) -> list[Mixture]:
        mixtures = []
        orders = [(self.sources[name] if name in self.sources else self._absent[name]).shuffle for name in self.names]
        for _, weights in self.stages:
            shuffles = set(itertools.compress(orders, weights))
            mixtures.append(ShuffledMixture(weights) if shuffles == {"tokens"} else Mixture(weights))
        return mixtures

    @cached_property
    def _used_before(self) -> Ints:
        """[stages, sources]: the samples that each source has given when each stage begins."""
        used = [[0] * len(self.names)]
        for number, (stage, following) in enumerate(itertools.pairwise(self.stages)):
            used.append(self._mixtures[number].counts(following.start - stage.start))
        return np.cumsum(used, axis=0)

    @cached_property
    def _epoch_length(self) -> int:
        return sum(len(source) for source in self._used_sources().values())

    def _used_sources(self) -> dict[str, GPTDataset]:
        """Those that have a weight in some stage."""
        ever_used = np.any([stage.weights for stage in self.stages], axis=0)
        return {name: self._source(name) for name in itertools.compress(self.names, ever_used)}

    def _weights_by_start(self, weights: Weights | Mapping[str, Weights]) -> Mapping[str, Weights]:
        """The user's weights as stages. One set of weights is a single stage."""
        if isinstance(weights, Mapping):
            values_are_weights = all(isinstance(value, Mapping | str) for value in weights.values())
            keys_are_sources = weights.keys() <= self.sources.keys()
            if values_are_weights and not keys_are_sources:
                return cast(Mapping[str, Weights], weights)
        return {"0 samples": cast(Weights, weights)}

    def _read_stages(self, given: Mapping[str, Weights]) -> list[tuple[Duration, list[int]]]:
        stages = [(Duration.parse(at, "a blend stage"), self._read_weights(weights)) for at, weights in given.items()]
        for name in self.names:
            if not any(isinstance(weights, str) or name in weights for weights in given.values()):
                raise ConfigError(f"source {name!r} has no weight. Give it one (0 is allowed), or leave it out.")
        return stages

    def _read_weights(self, weights: Weights) -> list[int]:
        """A whole weight for each source."""
        if isinstance(weights, str):
            weights = by_rule(weights, self.corpora())
        if not isinstance(weights, Mapping):
            raise ConfigError(f'weights are given by name, as in {{"web": 8, "code": 2}}; got {weights!r}.')
        for name in weights:
            if name not in self.sources:
                raise ConfigError(f"there is a weight for {name!r}, which is not a source: {self.names!r:.200}.")
        fractions = [exact(name, weights.get(name, Fraction(0))) for name in self.names]
        if not any(fractions):
            raise ConfigError("the weights of a blend are all zero.")
        return whole_weights(fractions)


def datasets_of(data: Source) -> dict[str, GPTDataset]:
    """Those that it consists of, by source name. Megatron's order has none."""
    if isinstance(data, GPTDataset):
        return {data.name: data}
    return data.sources if isinstance(data, Blend) else {}


def _in_samples(given: list[tuple[Duration, list[int]]], lengths: SeqLengthSchedule) -> list[BlendStage]:
    """The stages in order, without those that change nothing."""
    stages = sorted(BlendStage(lengths.samples_in(start), weights) for start, weights in given)
    if stages[0].start != 0 or len({stage.start for stage in stages}) < len(stages):
        raise ConfigError(f"blend stages must start at 0 and at different samples; got {[str(at) for at, _ in given]}.")
    changes = [stage for before, stage in itertools.pairwise(stages) if stage.weights != before.weights]
    return [stages[0], *changes]


def _check_sources(sources: Mapping[str, GPTDataset]) -> None:
    """Refuse anything but named datasets whose samples can share a batch."""
    if not isinstance(sources, Mapping) or not sources or not all(isinstance(name, str) for name in sources):
        raise ConfigError('a Blend needs its sources by name, as in {"web": dataset}.')
    first_name, first = next(iter(sources.items()))
    for name, source in sources.items():
        if not isinstance(source, GPTDataset):
            raise ConfigError(f"source {name!r} must be a GPTDataset, not {source!r}.")
        source.check_overrides("a Blend")
        if type(source).read is not GPTDataset.read:
            warnings.warn(f"{type(source).__name__} overrides read, which a Blend does not call.", stacklevel=3)
        if source.seq_length != first.seq_length:
            raise _unlike("seq_length", first_name, first.seq_length, name, source.seq_length)


def _common_masks(sources: Mapping[str, GPTDataset]) -> Masks:
    """Streams can join packed sources. One that keeps its documents apart is then read by their rules."""
    first_name = max(sources, key=lambda name: sources[name].masks.whole_documents)
    masks = sources[first_name].masks
    for name, source in sources.items():
        own = source.masks
        if masks.whole_documents:
            if own.reset_position_ids != own.reset_attention_mask:
                raise ConfigError(
                    f"{first_name!r} keeps its documents whole, so {name!r} needs both reset_position_ids and "
                    "reset_attention_mask, or neither."
                )
            own = replace(own, packing=masks.packing).for_corpus(source.corpus)
        if own != masks:
            raise _unlike("masks", first_name, masks, name, source.masks)
    return masks


def _unlike(setting: str, first_name: str, expected: object, name: str, found: object) -> ConfigError:
    return ConfigError(
        f"the sources of a blend need the same {setting}: {first_name!r} has {expected}, and {name!r} has {found}."
    )


def _warn_of_twins(sources: Mapping[str, GPTDataset]) -> None:
    """Name sources that have the same documents in the same order, be it under one path or in copies."""
    sizes = Counter(source.corpus.num_tokens for source in sources.values())
    names_by_order: defaultdict[object, list[str]] = defaultdict(list)
    for name, source in sources.items():
        corpus = source.corpus
        if sizes[corpus.num_tokens] > 1:  # or else the fingerprint need not be read
            seed = None if source.shuffle == "none" else source.seed
            names_by_order[corpus.pair.fingerprint, corpus.documents, source.shuffle, seed].append(name)
    if twins := [" and ".join(map(repr, names)) for names in names_by_order.values() if len(names) > 1]:
        warnings.warn(
            f"some sources of a blend are one corpus in one order, so each repeats the other's samples: "
            f"{'; '.join(twins):.300}. Shuffle each with a seed of its own, or make them one source.",
            stacklevel=3,
        )
