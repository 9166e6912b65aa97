"""What every dataset of ours shares: given where a sample's tokens lie, it can read and describe them."""

import operator
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from megatron_ext.corpus.pair import Ints, Pair
from megatron_ext.corpus.reader import Corpus
from megatron_ext.data.description import DataDescription, to_json
from megatron_ext.data.masks import Masks
from megatron_ext.errors import ConfigError


class TokenRanges(NamedTuple):
    """Runs of consecutive tokens in one corpus, and their places in a batch."""

    source: str
    pair: Pair
    rows: Ints
    columns: Ints
    offsets: Ints
    counts: Ints
    documents: Ints | None  # None: a run may cross documents


class Rows(NamedTuple):
    tokens: NDArray[Any]  # [n, seq_length + 1], in the narrowest dtype that the corpora allow
    starts: NDArray[np.bool_] | None  # [n, seq_length]: a row or a document begins here
    lengths: Ints  # labels of each row that are not padding


class Span(NamedTuple):
    """Tokens `start` to `stop` of a document. `document` counts from the start of the files, not of a split."""

    source: str
    document: int
    start: int
    stop: int


class Readable(ABC):
    seq_length: int
    masks: Masks

    @abstractmethod
    def __len__(self) -> int:
        """Samples in one epoch."""

    @abstractmethod
    def runs(self, positions: Ints, by_document: bool) -> Iterator[TokenRanges]:
        """Where the samples at `positions` lie; `by_document` cuts the runs at document boundaries."""

    @abstractmethod
    def corpora(self) -> dict[str, Corpus]:
        """The corpora by source name."""

    @cached_property
    def dtype(self) -> np.dtype[Any]:
        stored = {corpus.dtype for corpus in self.corpora().values()}
        return next(
            (np.dtype(name) for name in ("u2", "i4") if all(np.can_cast(d, name) for d in stored)), np.dtype("i8")
        )

    def read(self, positions: ArrayLike) -> Rows:
        wanted, width = as_positions(positions), self.seq_length + 1
        tokens = np.zeros((len(wanted), width), self.dtype)
        starts = np.zeros(tokens.shape, np.bool_) if self.masks.need_boundaries else None
        lengths = np.full(len(wanted), -1)
        for runs in self.runs(wanted, starts is not None):
            runs.pair.copy(tokens.reshape(-1), runs.rows * width + runs.columns, runs.offsets, runs.counts)
            np.add.at(lengths, runs.rows, runs.counts)
            if starts is not None:
                starts[runs.rows, runs.columns] = True
        return Rows(tokens, None if starts is None else starts[:, :-1], lengths)

    def take(self, positions: ArrayLike) -> Ints:
        """Tokens [n, seq_length + 1]. Positions run on into later epochs."""
        return self.read(positions).tokens.astype(np.int64)

    def documents(self, positions: ArrayLike) -> list[list[Span]]:
        """For each position, the parts of documents that make up its sample."""
        wanted = as_positions(positions)
        spans: list[list[Span]] = [[] for _ in wanted]
        for runs in self.runs(wanted, True):
            documents = np.asarray(runs.documents)
            begins = runs.offsets - runs.pair.starts(documents)
            columns = (array.tolist() for array in (runs.rows, documents, begins, begins + runs.counts))
            for row, document, start, stop in zip(*columns, strict=True):
                spans[row].append(Span(runs.source, document, start, stop))
        return spans

    def __getitem__(self, index: int) -> dict[str, NDArray[Any]]:
        """Megatron's dict for a sample of the first epoch, as NumPy arrays."""
        return self.__getitems__([index])[0]

    def __getitems__(self, indices: Iterable[int]) -> list[dict[str, NDArray[Any]]]:
        size, wanted = len(self), [operator.index(index) for index in indices]
        if outside := [index for index in wanted if not -size <= index < size]:
            raise IndexError(f"sample {outside[0]} lies outside an epoch of {size}; take() reads later epochs.")
        return self.samples([index % size for index in wanted])

    def samples(self, positions: ArrayLike, masks: Masks | None = None) -> list[dict[str, NDArray[Any]]]:
        tokens, starts, lengths = self.read(positions)
        return [
            (masks or self.masks).sample(row, None if starts is None else starts[n], lengths[n])
            for n, row in enumerate(tokens)
        ]


class Source(Readable):
    """Data that a plan can train on: its order can be stored, counted and searched."""

    limit: int | None = None  # the number of positions, if they do not run on for ever

    @property
    @abstractmethod
    def description(self) -> DataDescription:
        """Everything that decides the samples."""

    def describe(self) -> dict[str, Any]:
        """`description` as JSON."""
        return to_json(self.description)

    @abstractmethod
    def counts(self, consumed: int) -> dict[str, int]:
        """How many of the first `consumed` positions each source gives."""

    @abstractmethod
    def positions_of(self, source: str, document: int, consumed: int) -> list[int]:
        """Those of the first `consumed` positions whose samples hold tokens of a document."""


def as_positions(positions: ArrayLike) -> Ints:
    array = (
        np.arange(positions.start, positions.stop, positions.step)
        if isinstance(positions, range)
        else np.asarray(positions)
    )
    if array.ndim != 1 or (array.size and (array.dtype.kind not in "iu" or array.min() < 0 or array.max() >= 2**63)):
        raise ConfigError(f"positions are a flat sequence of whole numbers from 0 to 2^63 - 1; got {positions!r:.60}.")
    return array.astype(np.int64, copy=False)


def ranges(first: Ints, last: Ints) -> tuple[Ints, Ints]:
    """Spell out the inclusive ranges: for each member, the number of its range and its value."""
    counts = last - first + 1
    owners = np.repeat(np.arange(len(counts)), counts)
    return owners, np.arange(len(owners)) + (first - (np.cumsum(counts) - counts))[owners]


def groups(keys: Ints) -> Iterator[tuple[int, Ints]]:
    """Each distinct key, with the places that hold it."""
    order = np.argsort(keys, kind="stable")
    for places in np.split(order, np.flatnonzero(np.diff(keys[order])) + 1) if len(keys) else ():
        yield int(keys[places[0]]), places
