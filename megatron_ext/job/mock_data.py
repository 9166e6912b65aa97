"""`--mock-data`: a made-up corpus, for trying a job's speed and memory before there is data."""

import functools
import tempfile
from contextlib import ExitStack

import numpy as np

from megatron_ext.corpus.format import dtype_for
from megatron_ext.corpus.writer import CorpusWriter
from megatron_ext.data.permutation import derive

_DOCUMENTS = 20_000
_LONGEST = 512

_folders = ExitStack()  # they last as long as this process


@functools.cache
def mock_corpus(vocab_size: int, eod_token: int) -> str:
    """The prefix of a temporary corpus, the same in every process. Each document counts up from some token."""
    prefix = f"{_folders.enter_context(tempfile.TemporaryDirectory(prefix='megatron-ext-'))}/mock"
    keys = np.array([derive(number) >> 1 for number in range(_DOCUMENTS)])
    lengths = 2 + keys % (_LONGEST - 1)
    ends = np.cumsum(lengths)
    tokens = (np.arange(ends[-1]) + np.repeat(keys >> 32, lengths)) % vocab_size
    tokens[ends - 1] = eod_token
    with CorpusWriter(prefix, dtype=dtype_for(vocab_size), eod_token=eod_token) as writer:
        writer.extend_tokens(tokens)
        writer.extend_index(lengths, np.ones(_DOCUMENTS, np.int32))
    return prefix
