"""`Blend`: weighted sources, with weights that may change at stated points."""

import warnings
from collections.abc import Iterator, Mapping
from fractions import Fraction
from functools import cached_property
from typing import Any

import numpy as np
from msgspec.structs import replace
from numpy.typing import ArrayLike

from megatron_ext.corpus.pair import Ints
from megatron_ext.corpus.reader import Corpus, common_tokenizer
from megatron_ext.data.description import BlendDescription
from megatron_ext.data.gpt import GPTDataset
from megatron_ext.data.mixture import Mixture, whole_weights
from megatron_ext.data.permutation import ORDER_VERSION
from megatron_ext.data.source import Source, TokenRanges, as_positions, groups
from megatron_ext.data.weights import by_rule, exact
from megatron_ext.errors import ConfigError
from megatron_ext.units import Duration

Weights = Mapping[str, float] | str


class Blend(Source):
    """`weights` maps names to numbers, names a rule, or maps points such as "8B tokens" to either.

    A source that a stage leaves out pauses, and each source goes on from its cursor in the next stage that has it.
    """

    def __init__(self, sources: Mapping[str, GPTDataset], weights: Weights | Mapping[str, Weights] = "tokens") -> None:
        if not isinstance(sources, Mapping) or not sources or not all(isinstance(name, str) for name in sources):
            raise ConfigError('a Blend needs its sources by name, as in {"web": dataset}.')
        self.sources = dict(sources)
        self.names = list(sources)
        first = self.sources[self.names[0]]
        for name, source in self.sources.items():
            if not isinstance(source, GPTDataset):
                raise ConfigError(f"source {name!r} must be a GPTDataset, not {source!r}.")
            for what in ("seq_length", "masks"):
                if getattr(source, what) != getattr(first, what):
                    raise ConfigError(
                        f"the sources of a blend need the same {what}: {self.names[0]!r} has "
                        f"{getattr(first, what)}, and {name!r} has {getattr(source, what)}."
                    )
        self.seq_length, self.masks = first.seq_length, first.masks
        common_tokenizer(self.corpora().values())
        ends = {corpus.eod_token: name for name, corpus in self.corpora().items() if corpus.eod_token is not None}
        if len(ends) > 1:
            warnings.warn(f"the sources of a blend have different end tokens: {ends}.", stacklevel=2)
        self.stages = self._read_stages(weights)

    def _read_stages(self, weights: Any) -> list[tuple[int, list[int]]]:
        """(first position, a whole weight for each source), at each change."""
        staged = (
            isinstance(weights, Mapping) and weights and all(isinstance(w, Mapping | str) for w in weights.values())
        )
        given = weights if staged and not weights.keys() <= self.sources.keys() else {"0 samples": weights}
        points = sorted(
            (Duration.parse(at, "a blend stage").samples(self.seq_length), self._read_weights(each))
            for at, each in given.items()
        )
        if points[0][0] or len({at for at, _ in points}) < len(points):
            raise ConfigError(f"blend stages must start at 0 and at different samples; got {list(given)}.")
        for number, name in enumerate(self.names):
            named = any(isinstance(each, str) or name in each for each in given.values())
            if not named and not any(stage[number] for _, stage in points):
                raise ConfigError(f"source {name!r} has no weight. Give it one (0 is allowed), or leave it out.")
        return [point for n, point in enumerate(points) if not n or point[1] != points[n - 1][1]]

    def _read_weights(self, weights: Weights) -> list[int]:
        if isinstance(weights, str):
            weights = by_rule(weights, self.corpora())
        if not isinstance(weights, Mapping):
            raise ConfigError(f'weights are given by name, as in {{"web": 8, "code": 2}}; got {weights!r}.')
        if unknown := [name for name in weights if name not in self.sources]:
            raise ConfigError(f"there is a weight for {unknown[0]!r}, which is not a source: {self.names!r:.200}.")
        numbers = [exact(name, weights[name]) if name in weights else Fraction(0) for name in self.names]
        if not any(numbers):
            raise ConfigError("the weights of a blend are all zero.")
        return whole_weights(numbers)

    @cached_property
    def _mixtures(self) -> list[Mixture]:
        return [Mixture(weights) for _, weights in self.stages]

    @cached_property
    def _cursors(self) -> Ints:
        """For each stage, where each source stands when it begins."""
        lengths = np.diff([at for at, _ in self.stages]).tolist()
        used = [mixture.counts(length) for mixture, length in zip(self._mixtures, lengths, strict=False)]
        return np.cumsum([[0] * len(self.names), *used], axis=0)

    def _stage_of(self, positions: Ints) -> Ints:
        return np.searchsorted([at for at, _ in self.stages], positions, "right") - 1

    def __len__(self) -> int:
        """The samples of all sources together: the length of an epoch."""
        return self._length

    @cached_property
    def _length(self) -> int:
        used = np.any([weights for _, weights in self.stages], axis=0)
        return sum(len(source) for source, counted in zip(self.sources.values(), used, strict=True) if counted)

    def locate(self, positions: ArrayLike) -> tuple[Ints, Ints]:
        """(source numbers, positions within those sources)."""
        wanted = as_positions(positions)
        sources, within = np.empty_like(wanted), np.empty_like(wanted)
        for stage, places in groups(self._stage_of(wanted)):
            chosen, index = self._mixtures[stage].locate(wanted[places] - self.stages[stage][0])
            sources[places], within[places] = chosen, index + self._cursors[stage, chosen]
        return sources, within

    def runs(self, positions: Ints, by_document: bool) -> Iterator[TokenRanges]:
        sources, within = self.locate(positions)
        for number, places in groups(sources):
            name = self.names[number]
            for runs in self.sources[name].runs(within[places], by_document):
                yield runs._replace(source=name, rows=places[runs.rows])

    def corpora(self) -> dict[str, Corpus]:
        return {name: source.corpus for name, source in self.sources.items()}

    def counts(self, consumed: int) -> dict[str, int]:
        stage = int(self._stage_of(np.array([consumed]))[0])
        counts = self._cursors[stage] + self._mixtures[stage].counts(consumed - self.stages[stage][0])
        return dict(zip(self.names, counts.tolist(), strict=True))

    def positions_of(self, source: str, document: int, consumed: int) -> list[int]:
        number, positions = self.names.index(source), []
        cursors = self._cursors[:, number]
        for index in self.sources[source].positions_of(source, document, self.counts(consumed)[source]):
            stage = int(np.searchsorted(cursors, index, "right")) - 1
            positions.append(
                self.stages[stage][0] + self._mixtures[stage].position(number, index - int(cursors[stage]))
            )
        return positions

    @property
    def description(self) -> BlendDescription:
        sources = tuple(replace(source.description, name=name) for name, source in self.sources.items())
        return BlendDescription(ORDER_VERSION, sources, tuple((at, tuple(weights)) for at, weights in self.stages))
