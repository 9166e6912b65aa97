"""The interface of all tokenizers."""

import itertools
import os
import re
from abc import ABC, abstractmethod
from collections.abc import Collection, Sequence, Sized
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, NamedTuple, Self, TypeAlias

import msgspec
import numpy as np
import xxhash
from numpy.typing import NDArray

from megatron_ext.corpus.sidecar import TokenizerRecord
from megatron_ext.preprocess.tokenize.outline import AddedToken, Frame

Engine: TypeAlias = Literal["auto", "fastokens", "tokenizers"]

ONE_THREAD = {"TOKENIZERS_PARALLELISM": "false", "RAYON_NUM_THREADS": "1", "FASTOKENS_BPE_THREADS": "1"}
"""The environment in which the tokenizers' libraries start no threads."""


@dataclass(frozen=True)
class TokenizerSpec:
    """A tokenizer as the user names it. `build_corpus` describes the fields."""

    name: str
    merge_file: str | None = None
    special_tokens: bool = True
    engine: str = "auto"
    file: Path | None = None
    """What `name` was found to be, so that workers need not ask the hub again."""
    split_special_tokens: bool = False

    @property
    def names_folder(self) -> bool:
        """Whether the settings beside `file` apply. A file that is named itself stands alone."""
        return self.file != Path(os.path.expanduser(self.name))


class Encoded(NamedTuple):
    """A batch of texts as tokens."""

    ids: NDArray[np.integer]
    """Those of all texts, end to end."""
    lengths: NDArray[np.int64]
    """How many each text has."""

    @classmethod
    def from_rows(cls, rows: Sequence[Sequence[int]]) -> Self:
        """From a list of ids for each text."""
        lengths = lengths_of(rows)
        ids = np.fromiter(itertools.chain.from_iterable(rows), np.int32, int(lengths.sum()))
        return cls(ids, lengths)

    def row(self, number: int) -> NDArray[np.integer]:
        """The ids of one text."""
        start = self.lengths[:number].sum()
        return self.ids[start : start + self.lengths[number]]


class Tokenizer(ABC):
    """Encodes batches of texts.

    Attributes:
        spec: What it was loaded from.
        engine: The library that runs it, for people to read. It is known after `prepare`.
        vocab_size: One more than the largest id.
        eod_token: The EOS token that its files name, if they name one.
        vocabulary_digest: Equal for tokenizers whose ids mean the same, whatever files they came from.
        files_digest: Equal for tokenizers that give the same ids for every text. Stored work depends on it.
        extends: The `vocabulary_digest` of the main file alone, if the settings beside it add tokens.
        settings_digest: Of the rules for encoding, if they are not just what the main file states.
        frame: What it puts around each text. Nothing, if special tokens are off.
        added_tokens: Those that are found in a text before it is split.
        special_ids: The special tokens that a text can spell.
        splits_special_tokens: Whether such a spelling is encoded as ordinary text.
        warnings: A warning for each way in which its files disagree or look wrong.
    """

    spec: TokenizerSpec
    engine: str
    vocab_size: int
    eod_token: int | None
    vocabulary_digest: str
    files_digest: str
    extends: str | None = None
    settings_digest: str | None = None
    frame: Frame = Frame()
    added_tokens: Sequence[AddedToken] = ()
    special_ids: frozenset[int] = frozenset()
    splits_special_tokens: bool = True
    warnings: Sequence[str] = ()

    @abstractmethod
    def encode(self, texts: list[str]) -> Encoded:
        """The tokens of at least one text."""

    @abstractmethod
    def decode(self, ids: list[int]) -> str:
        """The text of some tokens, special ones included."""

    @abstractmethod
    def token_text(self, token: int) -> str | None:
        """A token as the vocabulary spells it. None if no token has this id."""

    @abstractmethod
    def as_json(self) -> bytes:
        """A tokenizer.json that gives the same ids."""

    def show(self, token: int) -> str:
        """An id with its text, for messages."""
        text = self.token_text(token)
        return f"{token} ({'no token' if text is None else repr(text)})"

    def can_decode(self, digest: str) -> bool:
        """Whether a corpus whose sidecar has this digest was made from this tokenizer's files."""
        return digest == self.vocabulary_digest

    def prepare(self) -> None:  # noqa: B027
        """Do the loading that forked workers can share."""

    def cross_check(self, texts: list[str], encoded: Encoded) -> None:  # noqa: B027
        """If a quicker library stands in for the reference: refuse a sample of `encoded` on which they differ."""

    def describe(self) -> TokenizerRecord:
        """What a corpus's sidecar stores."""
        name = self.spec.name
        if name != "bytes" and os.path.exists(os.path.expanduser(name)):
            name = _absolute(name)
        merge_file = _absolute(self.spec.merge_file) if self.spec.merge_file else None
        record = TokenizerRecord(
            name=name, merge_file=merge_file, vocab_size=self.vocab_size, digest=self.vocabulary_digest
        )
        if self.extends:
            record["extends"] = self.extends
        if self.settings_digest:
            record["settings_digest"] = self.settings_digest
        return record


def _absolute(path: str) -> str:
    return os.path.abspath(os.path.expanduser(path))


def any_of(tokens: Collection[str]) -> re.Pattern[str]:
    """It matches the longest, as a tokenizer does."""
    return re.compile("|".join(map(re.escape, sorted(tokens, key=len, reverse=True))) or "(?!)")


def lengths_of(rows: Sequence[Sized]) -> NDArray[np.int64]:
    """The length of each row."""
    return np.fromiter(map(len, rows), np.int64, len(rows))


def vocabulary_digest(vocab: dict[str, int]) -> str:
    """A checksum of which token has which id."""
    tokens = sorted(vocab, key=vocab.__getitem__)
    ids = sorted(vocab.values())
    return xxhash.xxh3_128_hexdigest(msgspec.msgpack.encode([tokens, ids]))
