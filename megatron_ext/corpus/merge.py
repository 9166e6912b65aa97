"""Joining corpora of any dialect into one pair in Megatron's."""

import os
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np

from megatron_ext.corpus import sidecar, verify
from megatron_ext.corpus.format import DTYPE_CODES
from megatron_ext.corpus.pair import Pair
from megatron_ext.corpus.prefixes import output_prefix
from megatron_ext.corpus.reader import Corpus, common_tokenizer
from megatron_ext.corpus.writer import CorpusWriter
from megatron_ext.errors import ConfigError, CorpusError


def open_corpora(names: Iterable[str]) -> list[Corpus]:
    """Each name is a prefix, or a folder that stands for all its corpora in the order of their names."""
    prefixes = []
    for name in names:
        folder = name if os.path.isdir(name) else os.path.expanduser(name)
        if os.path.isdir(folder):
            prefixes += _prefixes_in(folder)
        else:
            prefixes.append(name)
    return [Corpus(prefix) for prefix in prefixes]


def _prefixes_in(folder: str) -> list[str]:
    """Half of a pair is listed too, so that opening it names the missing half."""
    files = [path for path in Path(folder).absolute().iterdir() if path.suffix in (".bin", ".idx")]
    if not files:
        raise CorpusError(f"there is no corpus in {folder}.")
    return sorted({str(path.with_suffix("")) for path in files})


def merge(corpora: Sequence[Corpus], prefix: str, dtype: str | None = None, overwrite: bool = False) -> Corpus:
    """Write the documents of all corpora, in order, as one corpus.

    The tokenizer and the EOS token are recorded only if every input records them. If some have a loss mask, all
    tokens of the others count.

    Args:
        corpora: Whole corpora, not parts of them.
        prefix: Where to write.
        dtype: The type of the written tokens. The default holds those of every input.
        overwrite: Replace a corpus that is there.
    """
    prefix = output_prefix(prefix)
    tokenizer = common_tokenizer(corpora)
    if not all(corpus.tokenizer for corpus in corpora):
        tokenizer = None
    eod_token = _common_end_token(corpora)
    for corpus in corpora:
        if corpus.pair.header.has_modes:
            raise CorpusError(f"{corpus.prefix} is multimodal, and merging would lose its modes.")
    if dtype is None:
        dtype = _common_dtype(corpora)
    _check_output(prefix, corpora, overwrite)
    with CorpusWriter(prefix, dtype=dtype, eod_token=eod_token, tokenizer=tokenizer) as writer:
        for corpus in corpora:
            _append(corpus.pair, writer)
            corpus.close()
    return Corpus(prefix)


def _check_output(prefix: str, inputs: Sequence[Corpus], overwrite: bool) -> None:
    """What is there may be replaced if it is a corpus, and none of the inputs."""
    for suffix in (".bin", ".idx"):
        if os.path.realpath(prefix + suffix) in {os.path.realpath(corpus.prefix + suffix) for corpus in inputs}:
            raise ConfigError(f"{prefix} is both an input and the output. Use another output prefix.")
    sidecar.refuse_later_version(prefix)
    if not os.path.exists(prefix + ".bin"):
        return
    if not any(os.path.exists(prefix + suffix) for suffix in (".idx", ".idx.partial", sidecar.SUFFIX)):
        raise CorpusError(f"{prefix}.bin exists and belongs to no corpus. Move it, or use another output prefix.")
    if os.path.exists(prefix + ".idx") and not overwrite:
        raise ConfigError(f"{prefix} is a finished corpus. Use another output prefix, or replace it with --overwrite.")


def _common_end_token(corpora: Sequence[Corpus]) -> int | None:
    end_tokens = {corpus.eod_token for corpus in corpora}
    recorded = end_tokens - {None}
    if len(recorded) > 1:
        raise CorpusError(f"the corpora have different EOS tokens: {recorded}.")
    if None in end_tokens:
        return None
    return recorded.pop()


def _common_dtype(corpora: Sequence[Corpus]) -> str:
    """The narrowest that holds all inputs, or int32 if Megatron cannot read that one."""
    name = np.result_type(*(corpus.dtype for corpus in corpora)).name
    return name if name in DTYPE_CODES else "int32"


def _append(pair: Pair, writer: CorpusWriter) -> None:
    verify.check_checksums(pair)  # or damage would get a fresh, valid checksum
    nothing = np.empty(0, np.int64)
    masks = verify.loss_mask_blocks(pair)
    for tokens in verify.token_blocks(pair):
        writer.extend_tokens(tokens, next(masks) if pair.loss_mask else None)
    for lengths in verify.sequence_lengths(pair):
        writer.extend_index(lengths, nothing)
    for counts in verify.sequence_counts(pair):
        writer.extend_index(nothing, counts)
