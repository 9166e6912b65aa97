"""`Corpus`: the documents of a pair, or a range of them."""

import itertools
import math
import operator
import os
import re
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property
from typing import Any, Self, get_args

import numpy as np
from numpy.typing import NDArray

from megatron_ext.buckets.urls import address_of, is_url
from megatron_ext.corpus import tokenizers
from megatron_ext.corpus.pair import CHUNK, Pair, Tokens
from megatron_ext.corpus.sidecar import TokenizerRecord
from megatron_ext.corpus.storage import ReadMode
from megatron_ext.errors import ConfigError, CorpusError, one_of
from megatron_ext.files import StrPath

SPLITS = ("train", "validation", "test")


class Corpus:
    """The tokenized documents in PREFIX.bin and PREFIX.idx, as a sequence of NumPy arrays.

    `len(corpus)` counts the documents, and `corpus[i]` is a copy of one document's tokens. Opening takes the same time
    at any size. A corpus pickles as its path, and a `with` block closes it.

    Args:
        prefix: The path of the two files without their endings. The path of either file is taken as well, and so is
            a URL that begins with s3://, gs:// or az://.
        mode: How to read. "mmap" maps both files. "pread" uses positioned reads and keeps the index in memory, for file
            systems on which mmap is poor. "cache" keeps both files in memory. Memory is filled on first use.
        warmup: Read both files once now, to bring them into the page cache.

    Attributes:
        documents: The numbers that this corpus's documents have in the files. After `select` or `split` they need not
            start at 0.
        pair: The files, which all parts of a corpus share.

    Raises:
        CorpusError: The files are missing, cut short or no corpus.
    """

    def __init__(self, prefix: StrPath, *, mode: ReadMode = "mmap", warmup: bool = False) -> None:
        one_of("mode", mode, get_args(ReadMode))
        self.pair = Pair(normal_prefix(prefix), mode)
        self.documents = range(self.pair.header.documents)
        if warmup:
            for file in self.pair.files:
                file.warm_up()

    @property
    def prefix(self) -> str:
        """The absolute path of the files, without their endings."""
        return self.pair.prefix

    @property
    def dtype(self) -> np.dtype[Any]:
        """The type in which tokens are stored: an integer type or, in some old corpora, a float."""
        return self.pair.header.dtype

    @property
    def eod_token(self) -> int | None:
        """The EOS token, where a sidecar records it."""
        if self.pair.sidecar is None:
            return None
        return self.pair.sidecar.eod_token

    @property
    def tokenizer(self) -> TokenizerRecord | None:
        """A dict with the tokenizer's `name`, `vocab_size` and `digest`, where a sidecar records them."""
        if self.pair.sidecar is None:
            return None
        return self.pair.sidecar.tokenizer

    @property
    def has_loss_mask(self) -> bool:
        """Whether a mask is stored beside the tokens."""
        return self.pair.loss_mask is not None

    @cached_property
    def token_range(self) -> range:
        """The offsets of this corpus's tokens in the .bin."""
        if len(self) == self.pair.header.documents:
            return range(self.pair.header.tokens)
        start, stop = self.pair.starts(np.array([self.documents.start, self.documents.stop])).tolist()
        return range(start, stop)

    @property
    def num_tokens(self) -> int:
        """The tokens in all documents together."""
        return len(self.token_range)

    def __len__(self) -> int:
        return len(self.documents)

    def __getitem__(self, index: int) -> Tokens:
        """A document's tokens, as an array of the caller's own."""
        starts, lengths = self.pair.spans(np.array([self._number_in_files(index)]))
        return self.pair.read(int(starts[0]), int(lengths[0])).copy()

    def __iter__(self) -> Iterator[Tokens]:
        for first in range(self.documents.start, self.documents.stop, CHUNK):
            starts, lengths = self.pair.spans(np.arange(first, min(first + CHUNK, self.documents.stop)))
            for start, length in zip(starts.tolist(), lengths.tolist(), strict=True):
                yield self.pair.read(start, length).copy()

    def sequences(self, index: int) -> list[Tokens]:
        """A document as the sequences (sentences, say) in which it was stored.

        Args:
            index: The document's number. A negative one counts from the end.

        Returns:
            The tokens of each sequence.
        """
        number = self._number_in_files(index)
        first, stop = self.pair.boundaries(np.array([number, number + 1]))
        starts = self.pair.sequence_starts(np.arange(first, stop + 1))
        if stop <= first:
            return []
        return np.split(self[index], starts[1:-1] - starts[0])

    def loss_mask(self, index: int) -> NDArray[np.bool_]:
        """Which of a document's tokens are labels that count. In a corpus without a stored mask, all are.

        Args:
            index: The document's number. A negative one counts from the end.
        """
        (start,), (length,) = self.pair.spans(np.array([self._number_in_files(index)]))
        if self.pair.loss_mask is None:
            return np.ones(length, np.bool_)
        return self.pair.loss_mask.view(int(start), int(start + length)).astype(np.bool_)

    def select(self, start: int, stop: int) -> "Corpus":
        """A range of the documents.

        Args:
            start: The first document to take.
            stop: The first document to leave out.

        Returns:
            A corpus that shares this one's files.
        """
        if not 0 <= start <= stop <= len(self):
            raise ConfigError(f"{self.prefix} has {len(self)} documents; {start} to {stop} lies outside them.")
        part = Corpus.__new__(Corpus)
        part.pair = self.pair
        part.documents = self.documents[start:stop]
        return part

    def split(self, shares: str | Sequence[float]) -> tuple["Corpus | None", ...]:
        """Cut the documents into three ranges, where Megatron cuts them.

        Args:
            shares: Up to three weights: "969,30,1", "98/1/1" or a list of numbers.

        Returns:
            The training, validation and test parts. A part whose share is zero is None.
        """
        ranges = itertools.pairwise(self.split_edges(shares))
        parts: list[Corpus | None] = []
        for name, share, (start, stop) in zip(SPLITS, parse_split(shares), ranges, strict=True):
            if share == 0:
                parts.append(None)
            elif start < stop:
                parts.append(self.select(start, stop))
            else:
                raise ConfigError(
                    f"the split {shares!r} leaves the {name} part of {self.prefix} empty: it has {len(self)} "
                    "documents. Raise that share, or set it to 0."
                )
        return tuple(parts)

    def split_edges(self, shares: str | Sequence[float]) -> list[int]:
        """Where `split` cuts.

        Args:
            shares: As for `split`.

        Returns:
            Four document numbers: where each of the three parts starts, and where the last one stops.
        """
        return [round(edge * len(self)) for edge in itertools.accumulate(parse_split(shares), initial=0.0)]

    def check_unchanged(self) -> None:
        """Make sure that the files still have the content that they had when the corpus was opened.

        This is one `stat` a file while its size and times stay. A file with a new time is read, once, and accepted if
        it has the checksum in the sidecar. Without a sidecar, a file of more than 1 MiB can only be sampled, and a
        warning says so.

        Raises:
            CorpusError: A file has changed, or is gone. The message names it.
        """
        for file in self.pair.files:
            file.check_unchanged()

    def close(self) -> None:
        """Let go of the files. They open again on the next read."""
        for file in self.pair.files:
            file.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __reduce__(self) -> tuple[Callable[..., "Corpus"], tuple[object, ...]]:
        return _reopen, (self.prefix, self.pair.mode, self.documents, self.pair.fingerprint)

    def __repr__(self) -> str:
        return f"Corpus({self.prefix!r}, documents {self.documents.start} to {self.documents.stop})"

    def _number_in_files(self, index: int) -> int:
        if isinstance(index, slice):
            raise TypeError("a Corpus takes one document's number. For a range, use select(start, stop).")
        if not -len(self) <= operator.index(index) < len(self):
            raise IndexError(f"{self.prefix} has {len(self)} documents; there is no document {index}.")
        return self.documents[index]


def _reopen(prefix: str, mode: ReadMode, documents: range, fingerprint: str) -> Corpus:
    """Unpickle a corpus."""
    corpus = Corpus(prefix, mode=mode)
    if corpus.pair.fingerprint != fingerprint:
        raise CorpusError(f"{prefix} changed after the corpus was opened. Open it again.")
    return corpus.select(documents.start, documents.stop)


def common_tokenizer(corpora: Iterable[Corpus]) -> TokenizerRecord | None:
    """The tokenizer that the sidecars record, if any does. Corpora from different ones are refused.

    One that only adds tokens goes with the smaller one, as every id of that means the same in both.
    """
    recorded = [(corpus.prefix, corpus.tokenizer) for corpus in corpora if corpus.tokenizer]
    if not recorded:
        return None
    first = tokenizers.largest(tokenizer for _, tokenizer in recorded)
    first_prefix = next(prefix for prefix, tokenizer in recorded if tokenizer is first)
    for prefix, tokenizer in recorded:
        if not tokenizers.includes(first, tokenizer):
            raise CorpusError(
                f"{first_prefix} ({first['name']}, {first['vocab_size']} tokens) and "
                f"{prefix} ({tokenizer['name']}, {tokenizer['vocab_size']} tokens) come from different tokenizers. "
                "Preprocess both with the same one."
            )
    others = [prefix for prefix, each in recorded if each.get("settings_digest") != first.get("settings_digest")]
    if others:
        warnings.warn(
            f"{first_prefix} and {others[0]} have one vocabulary, but were tokenized under different settings, so "
            "their start, end or added tokens may differ. To be sure, preprocess both with one folder and release.",
            stacklevel=1,  # from one place, so that it shows once
        )
    return tokenizers.combined([tokenizer for _, tokenizer in recorded])


def normal_prefix(prefix: StrPath) -> str:
    """The absolute prefix; the path of either file of the pair is taken as well."""
    if is_url(prefix):
        return re.sub(r"\.(bin|idx)$", "", str(address_of(str(prefix))))
    path = os.path.abspath(os.path.expanduser(prefix))
    literal = os.path.abspath(prefix)
    if literal != path and (os.path.exists(literal + ".idx") or os.path.isfile(literal)):
        path = literal  # a stored corpus may be in a folder called "~"
    if path.endswith((".bin", ".idx")) and not os.path.exists(path + ".idx"):
        return path[: -len(".idx")]
    return path


def parse_split(shares: str | Sequence[float]) -> list[float]:
    """Read "969,30,1" or "98/1/1" as three shares that sum to one."""
    refusal = ConfigError(
        f'the split {shares!r} must be up to three shares, not negative or all zero, as in "969,30,1".'
    )
    try:
        if isinstance(shares, str):
            bare = shares.strip().strip("'\"")  # a script that builds its flags in an array may leave the quotes in
            weights = [float(word) for word in re.split(r"\s*[,/]\s*|\s+", bare)]
        else:
            weights = [float(share) for share in shares]
    except (TypeError, ValueError):
        raise refusal from None
    if not 1 <= len(weights) <= len(SPLITS) or min(weights) < 0 or not 0 < sum(weights) < math.inf:
        raise refusal
    padded = np.array(weights + [0.0] * (len(SPLITS) - len(weights)))
    return [float(share) for share in padded / padded.sum()]
