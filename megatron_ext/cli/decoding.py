"""Showing tokens as text, for `inspect` and `trace`."""

import argparse
import re
from functools import cache
from typing import Any

from numpy.typing import NDArray

from megatron_ext.corpus.reader import Corpus
from megatron_ext.errors import ConfigError
from megatron_ext.preprocess.tokenizers import Tokenizer, TokenizerSpec


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--tokenizer", help="for decoding (default: the one in the corpus's sidecar)")
    parser.add_argument("--merge-file", help="GPT-2's merges; --tokenizer is then its vocabulary file")
    parser.add_argument("--json", action="store_true", help="print one JSON object")


@cache
def _load(name: str, merge_file: str | None) -> Tokenizer:
    return TokenizerSpec(name, merge_file).load()


def can_decode(corpus: Corpus, args: argparse.Namespace) -> bool:
    return bool(args.tokenizer or corpus.tokenizer)


def decode(corpus: Corpus, tokens: NDArray[Any], args: argparse.Namespace) -> str:
    recorded = corpus.tokenizer or {}
    if not can_decode(corpus, args):
        raise ConfigError(f"{corpus.prefix} has no sidecar that names its tokenizer. Give --tokenizer.")
    tokenizer = (
        _load(args.tokenizer, args.merge_file)
        if args.tokenizer
        else _load(recorded["name"], recorded.get("merge_file"))
    )
    if recorded.get("digest", tokenizer.vocabulary_digest) != tokenizer.vocabulary_digest:
        raise ConfigError(f"{tokenizer.spec.name} is not the tokenizer with which {corpus.prefix} was made.")
    if len(tokens) and not 0 <= tokens.min() <= tokens.max() < tokenizer.vocab_size:
        raise ConfigError(f"{corpus.prefix} has tokens that {tokenizer.spec.name} does not have.")
    return tokenizer.decode([int(token) for token in tokens.tolist()])


def printable(text: str) -> str:
    """A document must not be able to drive the terminal."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda match: f"\\x{ord(match[0]):02x}", text)
