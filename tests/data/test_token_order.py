"""The order that counts in tokens, and plans whose samples change their length."""

import itertools
import pickle

import numpy as np
import pytest

import megatron_ext as mx
from megatron_ext.data.mixture import ShuffledMixture
from megatron_ext.data.stages import Lanes
from megatron_ext.files import digest_of
from tests.helpers import counting_corpus

PINNED = ["c41f393065036705d0d3e6ddd603907a", "b9dd160a0232e9e0b233dc1d3e154756"]
STAGES = {"0 tokens": 64, "400K tokens": 256}


def corpus_of(name, documents, longest=200):
    return counting_corpus(name, np.random.default_rng(documents).integers(0, longest, documents))


def all_steps(plan):
    return [plan.take(step) for step in range(1, plan.steps + 1)]


@pytest.mark.parametrize(
    "stages", [STAGES, {"0 steps": 256, "31 steps": 48, "200 steps": 64, "300 steps": 256}], ids=str
)
@pytest.mark.parametrize("documents", [4000, 9000])
@pytest.mark.slow
def test_stages_repeat_nothing_leave_out_little_and_keep_the_text_unbroken(documents, stages):
    corpus = corpus_of("c", documents, 1_800_000 // documents)
    plan = mx.Plan(mx.GPTDataset(corpus, 64), mx.BatchSchedule.constant(8), "1.1 epochs", seq_length=stages)
    rows = [row for batch in all_steps(plan) for row in batch]
    labels = np.concatenate([row[1:] for row in rows])
    _, first_places = np.unique(labels, return_index=True)
    first_repeat = np.setdiff1d(np.arange(len(labels)), first_places)[0]
    assert first_repeat >= (1 - 0.01 * (len(stages) - 1)) * corpus.num_tokens
    starts = corpus.pair.starts(np.arange(len(corpus) + 1))
    jumps = np.concatenate([np.stack([row[:-1] + 1, row[1:]])[:, np.diff(row) != 1] for row in rows], axis=1)
    assert np.isin(jumps, starts).all() and not plan.repeats()
    assert plan.tokens == len(labels)


@pytest.mark.parametrize("options", [{}, {"shuffle": "samples"}, {"shuffle": "none"}, {"packing": "best-fit"}], ids=str)
def test_tracing_agrees_with_reading_across_stages_of_a_blend(options):
    sources = {name: mx.GPTDataset(corpus_of(name, n, 30), 8, **options) for name, n in (("a", 400), ("b", 90))}
    blend = mx.Blend(sources, {"0 tokens": {"a": 3, "b": 1}, "3000 tokens": {"a": 1}, "6000 tokens": {"a": 1, "b": 1}})
    stages = {"0 tokens": 8, "2000 tokens": 20, "5000 tokens": 12, "7000 tokens": 8}
    plan = mx.Plan(blend, mx.BatchSchedule.constant(6), "14000 tokens", seq_length=stages)
    assert [plan.tokens_after(start) for start, _ in plan.data.stages] == pytest.approx([0, 3000, 6000], abs=20)
    steps = {}
    for step in range(1, plan.steps + 1):
        for row, spans in zip(plan.take(step), plan.documents(step), strict=True):
            text = np.concatenate([sources[s.source].corpus[s.document][s.start : s.stop] for s in spans])
            assert (row[: len(text)] == text).all()
            for span in spans:
                steps.setdefault(span[:2], set()).add(step)
    for key in itertools.product("ab", range(0, 90, 3)):
        assert plan.steps_with(*key) == sorted(steps.get(key, ()))
    assert bool(plan.repeats()) == (options not in ({}, {"shuffle": "none"}))
    assert pickle.loads(pickle.dumps(plan)) == plan
    with pytest.raises(mx.ConfigError, match=r"plan.take"):
        plan.data.take(plan.positions(50))


def test_an_older_order_repeats_as_much_as_it_says():
    corpus = corpus_of("c", 9000)
    data = mx.GPTDataset(corpus, 64, shuffle="samples")
    plan = mx.Plan(data, mx.BatchSchedule.constant(8), "1 epochs", seq_length=STAGES)
    batches = all_steps(plan)
    early, late = (np.concatenate([each[:, 1:] for each in batches if each.shape[1] == n], None) for n in (65, 257))
    (share,) = plan.data.repeats_at(plan.seq_lengths.table[1][0]).values()
    assert (
        np.isin(late, early).mean() == pytest.approx(share, abs=0.02)
        and f"{100 * share:.3g}% of c" in plan.repeats()[0]
    )


def test_a_batch_is_spread_over_the_corpus_as_in_the_default_order():
    corpus = corpus_of("c", 200_000, 100)

    def spread(shuffle):
        """How many thousandths of the corpus some steps see, and how many documents for each piece."""
        spans = [s for row in mx.GPTDataset(corpus, 64, shuffle=shuffle).documents(range(5000, 5512)) for s in row]
        return len({span.document // 200 for span in spans}), len({span.document for span in spans}) / len(spans)

    assert spread("tokens")[0] > 0.85 * spread("documents")[0] and spread("tokens")[1] > 0.75


@pytest.mark.parametrize("seed", range(12))
def test_the_shuffled_mixture_is_exact_and_stays_near_its_shares(seed):
    rng = np.random.default_rng(seed)
    weights = rng.integers(1, 2 ** rng.integers(2, 48), rng.integers(1, 12)).tolist()
    mixture = ShuffledMixture(weights)
    start = int(rng.integers(0, 2**55)) * (seed % 2)
    sources, indices = mixture.locate(np.arange(start, start + 200))
    counts = mixture.counts(start)
    for position, (source, index) in enumerate(zip(sources.tolist(), indices.tolist(), strict=True), start):
        assert index == counts[source] and mixture.position(source, index) == position
        counts[source] += 1
        assert counts == mixture.counts(position + 1)
        assert all(
            abs(n * sum(weights) - (position + 1) * w) < 4 * sum(weights) for n, w in zip(counts, weights, strict=True)
        )
    assert (ShuffledMixture([*weights, 0]).locate(np.arange(start, start + 200))[0] == sources).all()


@pytest.mark.parametrize(("sources", "ranks"), [(2, 2), (4, 4), (4, 8), (3, 6)])
def test_every_rank_gets_every_source(sources, ranks):
    blend = mx.Blend(
        {f"c{n}": mx.GPTDataset(corpus_of(f"c{n}", 9 + n), 8, shuffle="tokens") for n in range(sources)},
        {f"c{n}": 1 for n in range(sources)},
    )
    numbers, _ = blend.locate(range(400 * ranks))
    for rank in range(ranks):
        assert np.bincount(numbers[rank::ranks], minlength=sources).min() > 400 / sources / 2


def test_batch_sizes_in_tokens_follow_the_lengths():
    data = mx.GPTDataset(corpus_of("c", 500), 8)
    batch = mx.BatchSchedule.stages("0:8 1000:2 1500:4")
    plan = mx.Plan(data, batch, "2000 tokens", seq_length={"0 tokens": 8, "1000 tokens": 32})
    assert [each.shape for each in all_steps(plan)] == [(8, 9)] * 16 + [(2, 33)] * 7 + [(4, 33)] * 4
    ramp = mx.BatchSchedule.rampup(2, 8, increment=2, over="1200 tokens")
    plan = mx.Plan(data, ramp, "2000 tokens", seq_length={"0 tokens": 8, "600 tokens": 16})
    assert [plan.tokens_after(start) for start, _ in plan.batch.table] == pytest.approx([0, 400, 800, 1200], abs=16)


@pytest.mark.parametrize(
    ("stages", "cause"),
    [
        ({"5 tokens": 8}, "start at 0"),
        ({"0 tokens": 8, "9 steps": 16, "9K tokens": 32}, "one unit"),
        ({"0 tokens": 8, "100 tokens": 16, "101 tokens": 32}, "no step"),
        ({"0 tokens": 16}, "the data has seq_length 8"),
        ({"0 tokens": 8, "9 steps": 0}, "at least 1"),
        ({"0 tokens": 8, "9 steps": 10**6}, "too few"),
        (8, "mapping"),
    ],
)
def test_bad_stages(stages, cause):
    with pytest.raises(mx.ConfigError, match=cause):
        mx.Plan(mx.GPTDataset(corpus_of("c", 50), 8), mx.BatchSchedule.constant(8), "20 steps", seq_length=stages)


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.slow
def test_many_lanes_hold_each_label_once_and_can_be_searched(seed, monkeypatch):
    monkeypatch.setattr("megatron_ext.data.stages._SAMPLES_PER_LANE", 40 + seed)
    rng = np.random.default_rng(seed)
    corpus = corpus_of("c", 60 + seed, 300)
    lengths = {"0 steps": 4, f"{rng.integers(1, 150)} steps": int(rng.integers(5, 12)), "160 steps": 3}
    plan = mx.Plan(mx.GPTDataset(corpus, 4), mx.BatchSchedule.constant(5), "1.2 epochs", seq_length=lengths)
    labels = np.concatenate([batch[:, 1:] for batch in all_steps(plan)], None)
    assert np.bincount(labels[: int(0.85 * corpus.num_tokens)]).max() == 1
    held = [{span.document for spans in plan.documents(step) for span in spans} for step in range(1, plan.steps + 1)]
    for document in range(len(corpus)):
        assert plan.steps_with("c", document) == [step for step, each in enumerate(held, 1) if document in each]


def test_a_length_up_to_32_times_as_long_leaves_out_under_a_hundredth():
    for rng in map(np.random.default_rng, range(2000)):
        length = int(rng.integers(1, 9000))
        lanes = Lanes.of_epoch(int(10 ** rng.uniform(4, 9)) * length + int(rng.integers(length)), length)
        read = int(rng.integers(lanes.samples))
        longer = int(rng.integers(1, 32 * length + 1))
        rest = lanes.after(read, longer)
        assert lanes.samples == lanes.labels // length
        assert read * length + (rest.samples * longer if rest else 0) >= 0.99 * lanes.labels


def test_the_order_is_pinned():
    """Runs depend on it."""
    sources = {name: mx.GPTDataset(corpus_of(name, n), 8) for name, n in (("a", 5000), ("b", 300))}
    sources["c"] = mx.GPTDataset(sources["b"].corpus, 8, seed=1, packing="best-fit")
    digests = []
    for data in (mx.Blend({name: sources[name] for name in "ab"}, {"a": 3, "b": 2}), sources["c"]):
        plan = mx.Plan(data, mx.BatchSchedule.constant(8), "9000 steps", seq_length={"0 steps": 8, "50 steps": 24})
        digests.append(digest_of([plan.take(step).tolist() for step in (1, 50, 51, 9000)]))
    assert digests == PINNED
