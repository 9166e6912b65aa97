"""Joining corpora of any dialect into one pair in Megatron's."""

import os
from collections.abc import Sequence

import numpy as np

from megatron_ext.corpus import verify
from megatron_ext.corpus.format import DTYPE_CODES
from megatron_ext.corpus.reader import Corpus, common_tokenizer
from megatron_ext.corpus.writer import CorpusWriter
from megatron_ext.errors import ConfigError, CorpusError


def merge(corpora: Sequence[Corpus], prefix: str, dtype: str | None = None) -> Corpus:
    """The dtype defaults to one that holds all inputs. The tokenizer is recorded only if every input records it."""
    tokenizer = common_tokenizer(corpora)
    end_tokens = {corpus.eod_token for corpus in corpora}
    if len(end_tokens - {None}) > 1:
        raise CorpusError(f"the corpora have different end tokens: {end_tokens - {None}}.")
    for corpus in corpora:
        if os.path.realpath(corpus.prefix + ".idx") == os.path.realpath(prefix + ".idx"):
            raise ConfigError(f"{prefix} is both an input and the output. Use another output prefix.")
        if corpus.pair.header.has_modes:
            raise CorpusError(f"{corpus.prefix} is multimodal, and merging would lose its modes.")
    if dtype is None:
        dtype = np.result_type(*(corpus.dtype for corpus in corpora)).name
        dtype = dtype if dtype in DTYPE_CODES else "int32"
    known = all(corpus.tokenizer for corpus in corpora)
    eod_token = end_tokens.pop() if len(end_tokens) == 1 else None
    with CorpusWriter(prefix, dtype=dtype, eod_token=eod_token, tokenizer=tokenizer if known else None) as writer:
        nothing = np.empty(0, np.int64)
        for corpus in corpora:
            verify.check_checksums(corpus.pair)  # or damage would get a fresh, valid checksum
            for tokens in verify.token_blocks(corpus.pair):
                writer.extend_tokens(tokens)
            for lengths in verify.sequence_lengths(corpus.pair):
                writer.extend_index(lengths, nothing)
            for counts in verify.sequence_counts(corpus.pair):
                writer.extend_index(nothing, counts)
            corpus.close()
    return Corpus(prefix)
