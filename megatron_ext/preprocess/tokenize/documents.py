"""From a batch's texts to the arrays that a corpus stores."""

from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from megatron_ext.corpus.format import dtype_for
from megatron_ext.errors import ConfigError, CorpusError, Error, whole
from megatron_ext.preprocess.tokenize.base import Encoded, Tokenizer
from megatron_ext.preprocess.tokenize.load import load_tokenizer


class TokenizedDocuments(NamedTuple):
    """Documents as `CorpusWriter` takes them in bulk."""

    tokens: NDArray[np.integer]
    sequence_lengths: NDArray[np.int32]
    sequence_counts: NDArray[np.int32]
    """The sequences in each document."""
    loss_mask: NDArray[np.uint8] | None = None


class DocumentEncoder:
    """Tokenizes documents, and ends each with the EOS token if asked to.

    It pickles without its tokenizer, which the other process loads from the same files.

    Args:
        tokenizer: A loaded tokenizer.
        append_eod: Whether to end each document with the EOS token.
        eod_token: The EOS token, in place of the tokenizer's own.
    """

    def __init__(self, tokenizer: Tokenizer, append_eod: bool, eod_token: int | None) -> None:
        self.spec = tokenizer.spec
        self.files_digest = tokenizer.files_digest
        self.dtype = dtype_for(tokenizer.vocab_size)
        self.append_eod = append_eod
        self.eod_token = _checked_end_token(tokenizer, eod_token, needed=append_eod)
        self._tokenizer: Tokenizer | None = tokenizer

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"_tokenizer": None}

    @property
    def tokenizer(self) -> Tokenizer:
        """The tokenizer, loaded anew after pickling."""
        if self._tokenizer is None:
            tokenizer = load_tokenizer(self.spec)
            if tokenizer.files_digest != self.files_digest:
                raise CorpusError(f"the tokenizer {self.spec.name} changed while the job ran.")
            self._tokenizer = tokenizer
        return self._tokenizer

    def encode(self, documents: list[list[str]], *, cross_check: bool) -> TokenizedDocuments:
        """Each text becomes a sequence. Sequences and documents without tokens are left out.

        Args:
            documents: The texts of each.
            cross_check: Whether to compare a sample with what the reference library gives.
        """
        texts = [text for document in documents for text in document if text]
        owners = np.array([number for number, document in enumerate(documents) for text in document if text], np.int64)
        tokens, lengths = self._encode_texts(texts, cross_check)
        has_tokens = lengths > 0
        lengths = lengths[has_tokens]
        counts = np.bincount(owners[has_tokens])
        counts = counts[counts > 0]
        if self.append_eod and self.eod_token is not None:  # it joins the last sequence, as in Megatron
            last_sequences = np.cumsum(counts) - 1
            document_ends = np.cumsum(lengths)[last_sequences]
            tokens = _end_each(tokens, document_ends.tolist(), self.eod_token)
            lengths[last_sequences] += 1
        return TokenizedDocuments(tokens, lengths.astype("<i4"), counts.astype("<i4"))

    def warnings(self) -> list[str]:
        """The text of a warning for each thing that looks wrong, in the tokenizer's files or in how it is used."""
        tokenizer = self.tokenizer
        warnings = list(tokenizer.warnings)
        end = self.eod_token
        if self.append_eod and end is not None and tokenizer.frame.end[-1:] == (end,):
            warnings.append(
                f"it ends each text with {tokenizer.show(end)} by itself, so with --append-eod each document ends with "
                "that token twice, as in Megatron. To have it once, leave out --append-eod or add --no-special-tokens."
            )
        if end is not None and tokenizer.special_ids and end not in tokenizer.special_ids:
            warnings.append(f"the EOS token {tokenizer.show(end)} is no special token, so ordinary text may hold it.")
        return [f"the tokenizer {self.spec.name}: {warning}" for warning in warnings]

    def count_spelled(self, documents: TokenizedDocuments) -> int:
        """How many special tokens in a result of `encode` come from the texts themselves."""
        special = self.tokenizer.special_ids
        if not special:
            return 0
        tokens = documents.tokens
        candidates = tokens.compress((tokens >= min(special)) & (tokens <= max(special)))
        count = int(np.count_nonzero(self._is_special[candidates]))
        count -= len(documents.sequence_lengths) * sum(token in special for token in self.tokenizer.frame.ids)
        if self.append_eod and self.eod_token in special:
            count -= len(documents.sequence_counts)
        return count

    @cached_property
    def _is_special(self) -> NDArray[np.bool_]:
        """For each id, whether it is a special token."""
        table = np.zeros(self.tokenizer.vocab_size, np.bool_)
        table[list(self.tokenizer.special_ids)] = True
        return table

    def spelled_warning(self, prefix: str, count: int) -> str:
        """What to say of a corpus for which `count_spelled` adds up to `count`."""
        tokenizer = self.tokenizer
        example = self.eod_token
        if example is None or example not in tokenizer.special_ids:
            example = min(tokenizer.special_ids, default=0)
        advice = "--split-special-tokens keeps them as text."
        if tokenizer.splits_special_tokens:
            advice = "This vocabulary has them as ordinary pieces too, so only cleaning the texts keeps them out."
        return (
            f"texts spell special tokens, and {prefix} holds them as those tokens: {count:,} in all. "
            f"One of this tokenizer's special tokens is {tokenizer.show(example)}. {advice}"
        )

    def _encode_texts(self, texts: list[str], cross_check: bool) -> Encoded:
        if not texts:
            return Encoded(np.empty(0, self.dtype), np.empty(0, np.int64))
        try:
            encoded = self.tokenizer.encode(texts)
        except (Error, MemoryError):
            raise
        except Exception as error:
            raise CorpusError(f"the tokenizer failed on a text near {texts[0][:60]!r}: {error}") from None
        largest = encoded.ids.max(initial=0)
        if largest >= self.tokenizer.vocab_size:
            raise CorpusError(f"the tokenizer gave id {largest}, beyond its {self.tokenizer.vocab_size} tokens.")
        if cross_check:
            self.tokenizer.cross_check(texts, encoded)
        return Encoded(encoded.ids.astype(self.dtype), encoded.lengths)


def _end_each(tokens: NDArray[np.integer], ends: list[int], end_token: int) -> NDArray[np.integer]:
    """Put `end_token` after each document, given where each ends. Joining bytes is faster than `np.insert`."""
    view = tokens.data
    documents = [view[start:stop] for start, stop in pairwise([0, *ends])]
    separator = np.array(end_token, tokens.dtype).tobytes()
    return np.frombuffer(separator.join([*documents, b""]), tokens.dtype)


def _checked_end_token(tokenizer: Tokenizer, given: int | None, needed: bool) -> int | None:
    token = tokenizer.eod_token
    if given is not None:
        token = whole("eod_token", given, 0)
    if token is None and needed:
        raise ConfigError(
            f"the tokenizer {tokenizer.spec.name} does not name one EOS token. Give its id with --eod-token."
        )
    if token is not None and not 0 <= token < tokenizer.vocab_size:
        raise ConfigError(f"the EOS token {token} is beyond the tokenizer's {tokenizer.vocab_size} tokens.")
    return token
