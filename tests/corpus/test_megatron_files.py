from pathlib import Path

import numpy as np
import pytest
from megatron.core.datasets.indexed_dataset import IndexedDataset, IndexedDatasetBuilder

import megatron_ext as mx
from tests.helpers import random_documents


@pytest.mark.parametrize("dtype", [np.uint16, np.int32, np.int64, np.uint8])
def test_both_write_the_same_bytes_and_read_each_others(dtype):
    sentences = random_documents(60)
    documents = [sentences[start : start + 1 + start % 3] for start in range(0, 57, 3)]
    theirs = IndexedDatasetBuilder("theirs.bin", dtype=dtype)
    with mx.CorpusWriter("ours", dtype=dtype) as ours:
        for document in documents:
            ours.add_sequences(document)
            theirs.add_document([token for each in document for token in each], [len(each) for each in document])
    theirs.finalize("theirs.idx")
    for suffix in (".bin", ".idx"):
        assert Path("ours" + suffix).read_bytes() == Path("theirs" + suffix).read_bytes()
    read = IndexedDataset("ours")
    assert [read[n].tolist() for n in range(len(read))] == [each for document in documents for each in document]
    corpus = mx.Corpus("theirs")
    assert [[each.tolist() for each in corpus.sequences(n)] for n in range(len(corpus))] == documents


@pytest.mark.parametrize("split", ["969,30,1", "98/1/1", "0.7, 0.2, 0.1", "1,1", "5,0,3", "'99,1,0'"])
def test_splits_cut_where_megatron_cuts(split):
    from megatron.core.datasets import blended_megatron_dataset_config as config

    with mx.CorpusWriter("c", dtype="uint16") as writer:
        for number in range(2345):
            writer.add([number])
    matrix = config.convert_split_vector_to_split_matrix(config.parse_and_normalize_split(split))
    for part, ends in zip(mx.Corpus("c").split(split), matrix, strict=True):
        expected = ends and list(range(*(round(end * 2345) for end in ends)))
        assert (part and [int(document[0]) for document in part]) == expected
