"""`Corpus`: the documents of a pair, or a range of them."""

import itertools
import operator
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from megatron_ext.corpus.pair import CHUNK, Pair
from megatron_ext.errors import ConfigError, CorpusError, one_of
from megatron_ext.files import StrPath

SPLITS = ("train", "validation", "test")


class Corpus:
    """Read PREFIX.bin and PREFIX.idx.

    `mode` is "mmap", "pread" (positioned reads, with the index in memory) or "cache" (both files in memory).
    `warmup` reads both files once, into the page cache.
    """

    def __init__(self, prefix: StrPath, *, mode: str = "mmap", warmup: bool = False) -> None:
        self.pair = Pair(normal_prefix(prefix), one_of("mode", mode, ("mmap", "pread", "cache")))
        self.documents = range(self.pair.header.documents)  # their numbers in the files
        if warmup:
            self.pair.index.warm_up()
            self.pair.data.warm_up()

    @property
    def prefix(self) -> str:
        return self.pair.prefix

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.pair.header.dtype

    @property
    def eod_token(self) -> int | None:
        """The end token, where a sidecar records it."""
        return self.pair.sidecar.eod_token if self.pair.sidecar else None

    @property
    def tokenizer(self) -> dict[str, Any] | None:
        """The tokenizer's `name`, `vocab_size` and `digest`, where a sidecar records them."""
        return self.pair.sidecar.tokenizer if self.pair.sidecar else None

    @cached_property
    def token_range(self) -> range:
        if len(self) == self.pair.header.documents:
            return range(self.pair.header.tokens)
        return range(*self.pair.starts(np.array([self.documents.start, self.documents.stop])).tolist())

    @property
    def num_tokens(self) -> int:
        return len(self.token_range)

    def __len__(self) -> int:
        return len(self.documents)

    def __getitem__(self, index: int) -> NDArray[Any]:
        """A document's tokens, as an array of the caller's own."""
        (start,), (count,) = self.pair.spans(np.array([self._number(index)]))
        return self.pair.read(int(start), int(count)).copy()

    def __iter__(self) -> Iterator[NDArray[Any]]:
        for first in range(self.documents.start, self.documents.stop, CHUNK):
            starts, counts = self.pair.spans(np.arange(first, min(first + CHUNK, self.documents.stop)))
            for start, count in zip(starts.tolist(), counts.tolist(), strict=True):
                yield self.pair.read(start, count).copy()

    def sequences(self, index: int) -> list[NDArray[Any]]:
        """A document as the sequences (sentences, say) in which it was stored."""
        number = self._number(index)
        first, last = self.pair.boundaries(np.array([number, number + 1]))
        starts = self.pair.sequence_starts(np.arange(first, last + 1))
        return np.split(self[index], starts[1:-1] - starts[0]) if last > first else []

    def _number(self, index: int) -> int:
        if isinstance(index, slice):
            raise TypeError("a Corpus takes one document's number. For a range, use select(start, stop).")
        if not -len(self) <= operator.index(index) < len(self):
            raise IndexError(f"{self.prefix} has {len(self)} documents; there is no document {index}.")
        return self.documents[index]

    def select(self, start: int, stop: int) -> "Corpus":
        """Documents `start` to `stop` as a corpus that shares this one's files."""
        if not 0 <= start <= stop <= len(self):
            raise ConfigError(f"{self.prefix} has {len(self)} documents; {start} to {stop} lies outside them.")
        part = Corpus.__new__(Corpus)
        part.pair, part.documents = self.pair, self.documents[start:stop]
        return part

    def split(self, shares: str | Sequence[float]) -> tuple["Corpus | None", ...]:
        """Train, validation and test parts, cut where Megatron cuts them; None for a share of zero."""
        weights, edges = parse_split(shares), self.split_edges(shares)
        parts = []
        for name, weight, (start, stop) in zip(SPLITS, weights, itertools.pairwise(edges), strict=True):
            if weight and start == stop:
                raise ConfigError(
                    f"the split {shares!r} leaves the {name} part of {self.prefix} empty: it has {len(self)} "
                    "documents. Raise that share, or set it to 0."
                )
            parts.append(self.select(start, stop) if weight else None)
        return tuple(parts)

    def split_edges(self, shares: str | Sequence[float]) -> list[int]:
        return [0, *(round(edge * len(self)) for edge in itertools.accumulate(parse_split(shares)))]

    def close(self) -> None:
        """Let go of the files. They open again on the next read."""
        self.pair.index.close()
        self.pair.data.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __reduce__(self) -> tuple[Any, ...]:
        return _reopen, (self.prefix, self.pair.mode, self.documents, self.pair.fingerprint)

    def __repr__(self) -> str:
        return f"Corpus({self.prefix!r}, documents {self.documents.start} to {self.documents.stop})"


def _reopen(prefix: str, mode: str, documents: range, fingerprint: str) -> Corpus:
    corpus = Corpus(prefix, mode=mode)
    if corpus.pair.fingerprint != fingerprint:
        raise CorpusError(f"{prefix} changed after the corpus was opened. Open it again.")
    return corpus.select(documents.start, documents.stop)


def common_tokenizer(corpora: Iterable[Corpus]) -> dict[str, Any] | None:
    """The tokenizer that the sidecars record. Corpora from different ones are refused."""
    found: dict[str, tuple[str, dict[str, Any]]] = {}
    for corpus in corpora:
        if corpus.tokenizer:
            found.setdefault(corpus.tokenizer["digest"], (corpus.prefix, corpus.tokenizer))
    if len(found) > 1:
        first, second, *_ = (f"{prefix} ({t['name']}, {t['vocab_size']} tokens)" for prefix, t in found.values())
        raise CorpusError(f"{first} and {second} come from different tokenizers. Preprocess both with the same one.")
    return next((tokenizer for _, tokenizer in found.values()), None)


def normal_prefix(prefix: StrPath) -> str:
    """The absolute prefix; the path of either file of the pair is taken as well."""
    path = os.path.abspath(prefix)
    return path[:-4] if path.endswith((".bin", ".idx")) and not os.path.exists(path + ".idx") else path


def parse_split(shares: str | Sequence[float]) -> list[float]:
    """Read "969,30,1" or "98/1/1" as three shares that sum to one."""
    try:
        weights = [
            float(part) for part in (re.split(r"\s*[,/]\s*|\s+", shares.strip()) if isinstance(shares, str) else shares)
        ]
    except (TypeError, ValueError):
        weights = []
    if not 1 <= len(weights) <= 3 or not np.isfinite(sum(weights)) or min(weights) < 0 or not sum(weights):
        raise ConfigError(
            f'the split {shares!r} must be up to three shares, not negative or all zero, as in "969,30,1".'
        )
    padded = np.array(weights + [0.0] * (3 - len(weights)))
    return [float(share) for share in padded / padded.sum()]
