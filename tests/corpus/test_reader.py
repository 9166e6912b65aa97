import gc
import pickle
import random
from pathlib import Path

import numpy as np
import pytest

import megatron_ext as mx
from tests.corpus.dialects import write_dialect
from tests.helpers import random_documents, write_corpus

DOCUMENTS = random_documents(12)
DIALECTS = ["megatron", "fairseq", "megatron-legacy", "fairseq-legacy"]
MODES = ["mmap", "pread", "cache"]


def everything(corpus):
    return [corpus[number].tolist() for number in range(len(corpus))]


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("dialect", DIALECTS)
def test_every_dialect_in_every_mode(dialect, mode, tmp_path):
    corpus = mx.Corpus(write_dialect("c", [[each] for each in DOCUMENTS], dialect), mode=mode, warmup=True)
    assert everything(corpus) == [each.tolist() for each in corpus] == DOCUMENTS
    assert (corpus.num_tokens, corpus[-1].tolist()) == (sum(map(len, DOCUMENTS)), DOCUMENTS[-1])
    expected = mx.GPTDataset(write_corpus("plain", DOCUMENTS), 8).take(range(50))
    assert np.array_equal(mx.GPTDataset(corpus, 8).take(range(50)), expected)
    assert (f"{tmp_path}/c." in Path("/proc/self/maps").read_text()) == (mode == "mmap")


@pytest.mark.parametrize("dialect", ["megatron", "megatron-legacy"])
def test_documents_of_several_sequences_and_of_none(dialect):
    corpus = mx.Corpus(write_dialect("c", [[[1], [2, 3]], [], [[4]]], dialect, modes=dialect == "megatron"))
    assert everything(corpus) == [[1, 2, 3], [], [4]]


@pytest.mark.parametrize(("dtype", "code"), [("<f4", 6), ("<f8", 6), ("<f4", 7), ("<f8", 7), ("<u4", 9), ("<u8", 10)])
def test_dtype_codes_on_which_the_forks_differ(dtype, code):
    corpus = mx.Corpus(write_dialect("c", [[each] for each in DOCUMENTS], "megatron", dtype, code))
    assert (corpus.dtype, everything(corpus)) == (np.dtype(dtype), DOCUMENTS)


@pytest.mark.parametrize("dialect", DIALECTS)
@pytest.mark.parametrize("suffix", [".bin", ".idx"])
def test_a_file_cut_anywhere_is_refused_on_opening(dialect, suffix):
    path = Path(write_dialect("c", [[each] for each in DOCUMENTS[:4]], dialect) + suffix)
    data = path.read_bytes()
    for size in range(len(data)):
        path.write_bytes(data[:size])
        with pytest.raises(mx.CorpusError, match=r"c\.(bin|idx)"):
            mx.Corpus("c")


@pytest.mark.parametrize("dialect", ["ours", "fairseq"])
def test_a_damaged_index_never_gives_wrong_tokens(dialect):
    write_corpus("c", DOCUMENTS) if dialect == "ours" else write_dialect("c", [[d] for d in DOCUMENTS], dialect)
    samples, data, rng = mx.GPTDataset(mx.Corpus("c"), 8).take(range(20)), Path("c.idx").read_bytes(), random.Random(0)
    refused = 0
    for place in range(len(data)):
        damaged = bytearray(data)
        damaged[place] ^= rng.choice([1, 1 << rng.randrange(8), rng.randrange(1, 256)])
        Path("c.idx").write_bytes(damaged)
        for read, expected in (
            (everything, DOCUMENTS),
            (lambda c: mx.GPTDataset(c, 8).take(range(20)).tolist(), samples.tolist()),
        ):
            try:
                assert read(mx.Corpus("c")) == expected, place
            except mx.CorpusError:
                refused += 1
    assert refused > len(data)


def test_arrays_outlive_their_corpus():
    with write_corpus("c", DOCUMENTS) as corpus:
        kept = corpus[3]
    del corpus
    gc.collect()
    Path("c.bin").write_bytes(b"")
    assert kept.tolist() == DOCUMENTS[3]


def test_corpora_pickle_as_paths_and_notice_a_replacement():
    part = write_corpus("c", random_documents(2000)).split("1,1")[1]
    data = pickle.dumps(part)
    assert len(data) < 500
    assert everything(pickle.loads(data))[:5] == random_documents(2000)[1000:1005]
    write_corpus("c", random_documents(2000, seed=1))
    part.close()
    for read in (lambda: pickle.loads(data), lambda: part[0]):
        with pytest.raises(mx.CorpusError, match="changed after"):
            read()


def test_a_sidecar_left_over_from_another_pair_is_refused():
    write_corpus("c", DOCUMENTS)
    write_dialect("c", [[[1, 2]]], "megatron")
    with pytest.raises(mx.CorpusError, match="delete the sidecar"):
        mx.Corpus("c")


@pytest.mark.parametrize(
    ("count", "split"),
    [(100, "9998,0.002,0.002"), (3, "0,1,1e-9"), (1, "0,1,1"), (9, "1,-1"), (9, "a"), (9, "1,1,1,1"), (9, "0")],
)
def test_impossible_splits_are_named(count, split):
    with pytest.raises(mx.ConfigError, match=split):
        write_corpus("c", random_documents(count)).split(split)


def test_a_split_without_training_has_no_negative_boundary():
    train, valid, test = write_corpus("c", DOCUMENTS[:3]).split("0,1,1")
    assert (train, everything(valid) + everything(test)) == (None, DOCUMENTS[:3])


def test_a_missing_corpus_is_named():
    write_corpus("web_text_document", DOCUMENTS)
    with pytest.raises(mx.CorpusError, match=r"no corpus at .*web.*Did you mean .*web_text_document"):
        mx.Corpus("web")
