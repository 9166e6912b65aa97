import os
import pickle
import random
import resource
import shutil
import tracemalloc
import warnings
from fractions import Fraction
from pathlib import Path

import numpy as np
import pytest

import megatron_ext as mx
from megatron_ext.data.mixture import Mixture, whole_weights
from megatron_ext.data.weights import by_rule
from tests.helpers import files_in, random_documents, write_corpus


def random_weights(rng):
    count = rng.choice([1, 2, 3, 7, 40])
    kinds = (lambda n: rng.randint(1, 9), lambda n: rng.random() ** 9, lambda n: 1.618**n, lambda n: 1000 ** (n == 0))
    kind = rng.choice(kinds)
    return [Fraction(kind(n)) for n in range(count)]


@pytest.mark.parametrize("start", [0, 2**32 - 100, 2**45])
def test_each_source_stays_within_two_samples_of_its_share_and_counts_up(start):
    rng = random.Random(start)
    for _ in range(40):
        weights = random_weights(rng)
        mixture = Mixture(whole_weights(weights))
        shares, counts = [weight / sum(weights) for weight in weights], mixture.counts(start)
        for offset, (source, index) in enumerate(
            zip(*(each.tolist() for each in mixture.locate(np.arange(200) + start)), strict=True)
        ):
            assert index == counts[source] and mixture.position(source, index) == start + offset
            counts[source] += 1
            if offset % 10 == 0:
                assert all(abs(n - share * (start + offset + 1)) < 2 for n, share in zip(counts, shares, strict=True))
        assert counts == mixture.counts(start + 200)


def test_sources_go_on_from_their_cursors_as_they_come_and_go(sources):
    stages = {
        "0 samples": {"a": 1, "b": 1},
        "480 tokens": {"a": 2, "b": 1},
        "90 samples": {"c": 1},
        "99 samples": "tokens",
    }
    blend = mx.Blend(sources, stages)
    numbers, within = blend.locate(range(300))
    assert [within[60:][numbers[60:] == n][0] for n in (0, 1)] == [30, 30]
    assert set(numbers[90:99]) == {2} and 2 not in numbers[:90]
    for number, source in enumerate(sources.values()):
        assert within[numbers == number].tolist() == list(range((numbers == number).sum()))
        assert np.array_equal(blend.take(range(300))[numbers == number], source.take(within[numbers == number]))


def test_a_longer_run_with_a_new_future_keeps_every_earlier_step(sources):
    batch, first = mx.BatchSchedule.from_flags(8, [2, 2, 24]), {"a": 0.3, "b": 0.1}
    short = mx.Plan(mx.Blend({name: sources[name] for name in "ab"}, first), batch, "48 samples")
    later = mx.Blend(dict(reversed(sources.items())), {"0 samples": {"a": 3, "b": 1}, "44 samples": {"c": 1}})
    long = pickle.loads(pickle.dumps(mx.Plan(later, batch, "3 epochs")))
    assert [len(short.positions(step + 1)) for step in range(short.steps)] == [2, 2, 2, 2, 4, 4, 6, 6, 8, 8]
    assert all(long.documents(step) == short.documents(step) for step in range(1, 11))
    assert 0 <= 3 * sum(map(len, sources.values())) - long.samples < 8


def test_every_position_of_a_lopsided_blend_is_readable(sources):
    blend = mx.Blend(sources, {"a": 0.001, "b": 0.999, "c": 0})
    assert blend.take(range(5000)).shape == (5000, 9) and blend.counts(5000) == {"a": 5, "b": 4995, "c": 0}


def test_rules_for_weights():
    corpora = {"big": write_corpus("big", [[1]] * 900), "small": write_corpus("small", [[1]] * 100)}
    assert by_rule("tokens", corpora) == {"big": 900, "small": 100}
    assert by_rule("temperature:2", corpora) == {"big": 0.75, "small": 0.25}
    assert by_rule("neox", corpora) == pytest.approx({"big": 0.18, "small": 0.82}, abs=0.005)


@pytest.mark.parametrize(
    ("weights", "cause"),
    [
        ({"a": 1, "b": 1}, "'c' has no weight"),
        ({"a": 1, "b": 1, "c": 1, "d": 1}, "'d', which is not a source"),
        ({"a": -1, "b": 1, "c": 1}, "not negative"),
        ({"a": float("nan"), "b": 1, "c": 1}, "finite"),
        ({"a": 0, "b": 0, "c": 0}, "all zero"),
        ({"5 samples": "tokens"}, "start at 0"),
        ({"0 steps": "tokens"}, "unit"),
        ("temperature:0", "positive T"),
    ],
)
def test_bad_weights_are_named(sources, weights, cause):
    with pytest.raises(mx.ConfigError, match=cause):
        mx.Blend(sources, weights)


@pytest.mark.parametrize("mode", ["mmap", "pread"])
@pytest.mark.filterwarnings("ignore:some sources of a blend")
def test_444_corpora_with_few_descriptors(mode, tmp_path):
    write_corpus("c", random_documents(40))
    for number in range(444):
        for suffix in (".bin", ".idx"):
            os.link(f"c{suffix}", f"{number}{suffix}")
    limits, open_now = resource.getrlimit(resource.RLIMIT_NOFILE), len(os.listdir("/proc/self/fd"))
    resource.setrlimit(resource.RLIMIT_NOFILE, (2 * open_now + 40, limits[1]))
    try:
        parts = [mx.Corpus(str(number), mode=mode).split("3,1")[:2] for number in range(444)]
        for split in (0, 1):
            blend = mx.Blend({str(n): mx.GPTDataset(part[split], 8) for n, part in enumerate(parts)})
            assert len({span.source for spans in blend.documents(range(900)) for span in spans}) == 444
            assert blend.take(range(900)).any()
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert all(train.pair is valid.pair for train, valid in parts)
    assert Path("/proc/self/maps").read_text().count(str(tmp_path)) <= open_now + 40


def test_read_only_copies_give_the_same_order_and_nothing_is_written(sources, tmp_path):
    shutil.copytree("data", "copy")
    os.chmod("copy", 0o555)
    before = files_in(tmp_path)
    copies = {name: mx.GPTDataset(mx.Corpus(f"copy/{name}"), 8) for name in sources}
    assert np.array_equal(mx.Blend(copies).take(range(500)), mx.Blend(sources).take(range(500)))
    assert files_in(tmp_path) == before


def test_the_last_step_of_15T_tokens_needs_no_table(sources):
    tracemalloc.start()
    plan = mx.Plan(mx.Blend(sources), mx.BatchSchedule.rampup(8, 64, increment=8, over="1B tokens"), "15T tokens")
    rows = plan.data.take(plan.positions(plan.steps))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert rows.shape == (64, 9) and 15e12 - 512 < plan.tokens <= 15e12 and peak < 1e6


def test_one_corpus_under_two_names_is_warned_of(sources):
    for path in Path("data").glob("a.*"):
        shutil.copy(path, f"copy{''.join(path.suffixes)}")

    def blend(prefix, weights="tokens", **options):
        return mx.Blend({"one": sources["a"], "two": mx.GPTDataset(mx.Corpus(prefix), 8, **options)}, weights)

    for prefix in ("data/a", "copy"):
        with pytest.warns(UserWarning, match="repeats .* 'one' and 'two'.* a seed of its own"):
            blend(prefix)
    with warnings.catch_warnings(action="error"):
        blend("data/a", seed=1)
        blend("data/a", {"one": 1, "two": 0})
        blend("data/b")
