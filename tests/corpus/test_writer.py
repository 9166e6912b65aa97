import os
import tracemalloc

import numpy as np
import pytest
import torch

import megatron_ext as mx
from tests.helpers import files_in, write_corpus


@pytest.mark.parametrize("convert", [list, np.array, torch.tensor])
@pytest.mark.parametrize("token", [70000, -1, 1.5])
def test_a_token_that_does_not_fit_is_refused_and_nothing_changes(convert, token, tmp_path):
    write_corpus("c", [[1, 2]])
    before = files_in(tmp_path)
    with pytest.raises(mx.CorpusError, match=str(token)[:2]):
        write_corpus("c", [[3], convert([5, token])])
    assert files_in(tmp_path) == before


def test_an_empty_document_is_left_out_and_counted():
    with mx.CorpusWriter("c", dtype="uint16") as writer:
        for document in ([1], [], [2]):
            writer.add(document)
    assert (writer.documents, writer.sequences, writer.empty_documents, len(mx.Corpus("c"))) == (2, 2, 1, 2)


def test_two_writers_cannot_share_a_prefix():
    with mx.CorpusWriter("c") as writer, pytest.raises(mx.CorpusError, match="another job"):
        writer.add([1])
        mx.CorpusWriter("c")


@pytest.mark.parametrize("renames", [0, 1, 2, 3])
def test_a_kill_during_an_overwrite_never_mixes_the_pairs(renames):
    old, new = [[1, 2, 3], [4]], [[5], [6, 7, 8]]  # equal sizes, so the old index would fit the new tokens
    write_corpus("c", old)
    os.remove("c.meta.json")
    if not (child := os.fork()):
        replace, left = os.replace, iter(range(renames))
        os.replace = lambda *paths: os._exit(9) if next(left, None) is None else replace(*paths)
        write_corpus("c", new)
        os._exit(0)
    os.waitpid(child, 0)
    if renames < 3:
        with pytest.raises(mx.CorpusError):
            mx.Corpus("c")
    else:
        assert [each.tolist() for each in mx.Corpus("c")] == new
    assert len(write_corpus("c", old)) == 2


def test_memory_stays_flat_over_30_million_documents():
    ones = np.ones(250_000, np.int32)
    tracemalloc.start()
    with mx.CorpusWriter("c", dtype="uint8") as writer:
        for _ in range(120):
            writer.extend_tokens(ones)
            writer.extend_index(ones, ones)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 20e6
    assert (len(mx.Corpus("c")), mx.Corpus("c")[-1].tolist()) == (30_000_000, [1])
    os.remove("c.idx")


def test_what_the_sidecar_cannot_hold_is_refused_at_once():
    for options in ({"tokenizer": "gpt2"}, {"tokenizer": {"name": "gpt2"}}, {"eod_token": 70000}):
        with pytest.raises(mx.ConfigError, match="tokenizer|EOS token"):
            mx.CorpusWriter("c", dtype="uint16", **options)
