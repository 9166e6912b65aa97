import itertools
import pickle

import numpy as np
import pytest
import torch

import megatron_ext as mx
from megatron_ext.data.full_pass import FullPass
from megatron_ext.loading.buffers import BatchBuffer
from megatron_ext.loading.workers import BatchReader, GlobalBatch
from tests.corpus.dialects import write_dialect
from tests.helpers import counting_corpus, random_documents, write_corpus

SHUFFLES = ["documents", "samples", "none"]


def document_order(dataset, epoch=0):
    """Each pair of documents that follow one another in the epoch's stream."""
    spans = dataset.documents(range(epoch * len(dataset), (epoch + 1) * len(dataset)))
    return np.array([(a.document, b.document) for sample in spans for a, b in itertools.pairwise(sample)])


@pytest.mark.parametrize("shuffle", SHUFFLES)
@pytest.mark.parametrize("documents", [1, 7, 300, 4096, 4097, 9001])
def test_an_epoch_has_each_label_once_and_leaves_out_less_than_a_sample(documents, shuffle):
    rng = np.random.default_rng(documents)
    lengths = rng.integers(0, 12, documents + 10)  # some are empty
    lengths[5] = 2000
    corpus = counting_corpus("c", lengths).select(5, documents + 5)
    starts = np.cumsum([0, *lengths])
    for seq_length in (int(rng.integers(1, 9)), 1500):
        dataset = mx.GPTDataset(corpus, seq_length, shuffle=shuffle)
        for epoch in (0, 2**33):
            positions = np.arange(len(dataset)) + epoch * len(dataset)
            rows = dataset.take(positions)
            labels = rows[:, 1:].ravel()
            assert len(np.unique(labels)) == len(labels) >= corpus.num_tokens - seq_length
            assert starts[5] <= rows.min() and rows.max() < starts[documents + 5]
            jumps = np.diff(rows) != 1
            assert np.isin(rows[:, 1:][jumps], starts).all() and np.isin(rows[:, :-1][jumps] + 1, starts).all()
            some = rng.permutation(len(dataset))[:20]
            assert np.array_equal(dataset.take(positions[some]), rows[some])
            for row, spans in zip(rows[some], dataset.documents(positions[some]), strict=True):
                assert row.tolist() == [starts[s.document] + n for s in spans for n in range(s.start, s.stop)]


@pytest.mark.parametrize("shuffle", SHUFFLES)
@pytest.mark.parametrize("documents", [40, 5000])
@pytest.mark.filterwarnings("ignore:some sources of a blend")
def test_the_steps_of_a_document_are_those_whose_trace_has_it(documents, shuffle):
    lengths = np.random.default_rng(0).integers(0, 9, documents)
    sources = {name: mx.GPTDataset(counting_corpus(name, lengths), 32, shuffle=shuffle) for name in "ab"}
    blend = mx.Blend(sources, {"0 samples": {"a": 1, "b": 2}, "4 samples": {"b": 1}, "9 samples": {"a": 5, "b": 1}})
    plan = mx.Plan(blend, mx.BatchSchedule.constant(documents // 20), "2.5 epochs")
    seen = {}
    for step in range(1, plan.steps + 1):
        for span in itertools.chain(*plan.documents(step)):
            seen.setdefault((span.source, span.document), set()).add(step)
    for key in itertools.product("ab", [*range(0, documents, documents // 20), documents - 1]):
        assert plan.steps_with(*key) == sorted(seen.get(key, ()))


@pytest.mark.parametrize("documents", [200, 4097, 20_000])
def test_neighbours_in_the_stream_are_as_far_apart_as_in_a_true_shuffle(documents):
    dataset = mx.GPTDataset(counting_corpus("c", [4] * documents), 64)
    pairs = np.concatenate([document_order(dataset, epoch) for epoch in range(20_000 // documents + 1)])
    true = np.random.default_rng(0).integers(documents, size=(200_000, 2))
    ours, theirs = (np.histogram(np.abs(np.diff(each)), 20, (0, documents))[0] / len(each) for each in (pairs, true))
    assert np.abs(ours - theirs).sum() < 0.04
    assert abs(np.corrcoef(*pairs.T)[0, 1]) < 0.03
    first, second = ({*map(tuple, document_order(dataset, epoch))} for epoch in (0, 1))
    assert len(first & second) < 10, "a true shuffle repeats about one pair"


def test_all_orders_of_a_tiny_corpus_are_equally_likely():
    dataset = mx.GPTDataset(counting_corpus("c", [1] * 4), 3)
    counts = np.unique(dataset.take(range(2400)), axis=0, return_counts=True)[1]
    assert len(counts) == 24 and counts.min() > 60 and counts.max() < 140


def test_equal_sources_with_one_seed_get_unrelated_orders():
    a, b = (mx.GPTDataset(write_corpus(f"c{n}", [[n + 1, d] for d in range(500)]), 2) for n in range(2))
    first, second = ([spans[0].document for spans in data.documents(range(400))] for data in (a, b))
    assert np.mean(np.equal(first, second)) < 0.05


def test_documents_of_several_sequences_stay_whole():
    documents = random_documents(5000, longest=6)
    split = mx.Corpus(write_dialect("c", [[each[:1], each[1:]] for each in documents], "megatron"))
    assert np.array_equal(*(mx.GPTDataset(c, 16).take(range(99)) for c in (split, write_corpus("w", documents))))


@pytest.mark.parametrize("options", list(itertools.product([False, True], repeat=3)))
def test_samples_equal_megatrons_masks_in_a_dict_and_in_a_batch(options):
    from megatron.core.datasets.gpt_dataset import _get_ltor_masks_and_position_ids

    names = ("reset_position_ids", "reset_attention_mask", "eod_mask_loss")
    corpus = write_corpus("c", random_documents(30, longest=9, vocab=65000), eod_token=0)
    dataset = mx.GPTDataset(corpus, 13, create_attention_mask=True, **dict(zip(names, options, strict=True)))
    buffer = BatchReader({13: dataset}, 6, 0, 1, None).read(GlobalBatch(0, 6, 6, 13))
    (batch,) = BatchBuffer(6, 13, 2, dataset.masks).microbatches(buffer, 6)
    for number, row in enumerate(torch.from_numpy(dataset.take(range(6)))):
        masks = _get_ltor_masks_and_position_ids(row[:-1], 0, *options, True)
        expected = dict(
            zip(("attention_mask", "loss_mask", "position_ids"), masks, strict=True), tokens=row[:-1], labels=row[1:]
        )
        for key, value in expected.items():
            for ours in (torch.from_numpy(dataset[number][key]), batch[key][number]):
                assert ours.dtype == value.dtype and torch.equal(ours, value), key


def test_cu_seqlens_follow_real_boundaries_and_the_dense_mask_is_optional():
    corpus = write_corpus("c", [[1, 0, 2], [3, 4], [5, 6, 7, 8]], eod_token=0)
    sample = mx.GPTDataset(corpus, 6, shuffle="none", reset_attention_mask=True)[0]
    assert sample["cu_seqlens"].tolist() == [0, 3, 5, 6, 6, 6, 6]
    assert mx.GPTDataset(corpus, 6)[0].keys() == {"tokens", "labels", "loss_mask", "position_ids"}


def test_a_full_pass_has_every_label_once():
    sources = {
        name: mx.GPTDataset(counting_corpus(name, [size]), 8, pad_if_short=True)
        for name, size in zip("abc", (30, 17, 3), strict=True)
    }
    full = FullPass(mx.Blend(sources))
    labels = [int(t) for sample in full.samples(range(len(full))) for t in sample["labels"][sample["loss_mask"] > 0]]
    assert labels == [*range(1, 30), *range(1, 17), 1, 2]


def test_bad_uses_are_named():
    dataset = mx.GPTDataset(write_corpus("c", random_documents(9)), 8)
    assert len(list(dataset)) == len(dataset) == len(pickle.loads(pickle.dumps(dataset)))
    for call, cause in (
        (lambda: dataset.take([-1]), "positions"),
        (lambda: dataset.take([0.5]), "positions"),
        (lambda: mx.GPTDataset(None, 8), "needs a Corpus"),
        (lambda: mx.GPTDataset(dataset.corpus, 9999), "too few"),
        (lambda: mx.GPTDataset(dataset.corpus, 8, eod_mask_loss=True), "eod_token"),
    ):
        with pytest.raises(mx.ConfigError, match=cause):
            call()


@pytest.mark.parametrize("token", ["0", -1, 70000])
def test_an_end_token_that_could_never_match_is_refused(corpus, token):
    with pytest.raises(mx.ConfigError, match="token"):
        mx.GPTDataset(mx.Corpus(corpus), 8, eod_mask_loss=True, eod_token=token)


def test_samples_that_are_read_together_share_no_memory():
    dataset = mx.GPTDataset(write_corpus("c", random_documents(9)), 8, create_attention_mask=True)
    arrays = [array for sample in dataset.samples([0, 0]) for array in sample.values()]
    assert len(arrays) == 10 and all(array.flags.writeable and array.flags.c_contiguous for array in arrays)
    assert not any(np.shares_memory(a, b) for a, b in itertools.combinations(arrays, 2))
