"""Showing tokens as text, for `inspect` and `trace`."""

import re
from dataclasses import dataclass
from functools import cache

import numpy as np
from numpy.typing import NDArray

from megatron_ext.corpus.reader import Corpus
from megatron_ext.errors import ConfigError
from megatron_ext.options import Options, option
from megatron_ext.preprocess.tokenize.base import Tokenizer, TokenizerSpec
from megatron_ext.preprocess.tokenize.load import load_tokenizer

_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


@dataclass(frozen=True, kw_only=True)
class OutputOptions(Options):
    """How a command shows documents, but for --merge-file, which `trace` has among the flags of `pretrain`."""

    tokenizer: str | None = option(None, "decode with this tokenizer, not the one that the corpus's sidecar names")
    json: bool = option(False, "print one JSON object")


@dataclass(frozen=True, kw_only=True)
class DecodingOptions(OutputOptions):
    """How a command shows documents."""

    merge_file: str | None = option(None, "GPT-2's merges; --tokenizer is then its vocabulary file", metavar="PATH")


def can_decode(corpus: Corpus, options: DecodingOptions) -> bool:
    """Whether the options or the corpus name a tokenizer."""
    return bool(options.tokenizer or corpus.tokenizer)


def decode(corpus: Corpus, tokens: NDArray[np.number], options: DecodingOptions) -> str:
    """The text of some tokens of `corpus`. A tokenizer that did not make the corpus is refused."""
    recorded = corpus.tokenizer
    if options.tokenizer:
        tokenizer = _load(options.tokenizer, options.merge_file)
    elif recorded:
        tokenizer = _load(recorded["name"], recorded.get("merge_file"))
    else:
        raise ConfigError(f"{corpus.prefix} has no sidecar that names its tokenizer. Give --tokenizer.")
    if recorded and "digest" in recorded and not tokenizer.can_decode(recorded["digest"]):
        raise ConfigError(f"{tokenizer.spec.name} is not the tokenizer with which {corpus.prefix} was made.")
    ids = [int(token) for token in tokens.tolist()]
    if not all(0 <= token < tokenizer.vocab_size for token in ids):
        raise ConfigError(f"{corpus.prefix} has tokens that {tokenizer.spec.name} does not have.")
    return tokenizer.decode(ids)


def printable(text: str) -> str:
    """`text` with its control characters escaped, so that a document cannot drive the terminal."""
    return _CONTROL_CHARACTERS.sub(lambda match: f"\\x{ord(match[0]):02x}", text)


@cache
def _load(name: str, merge_file: str | None) -> Tokenizer:
    return load_tokenizer(TokenizerSpec(name, merge_file))
