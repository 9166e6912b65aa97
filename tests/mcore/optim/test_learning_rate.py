import pytest

import megatron_ext as mx


@pytest.fixture
def plan(corpus):
    """Batches of 2, 2, 4, 4, 4 and 4."""
    batch = mx.BatchSchedule.stages({"0 samples": 2, "4 samples": 4})
    return mx.Plan(mx.GPTDataset(mx.Corpus(corpus), 16), batch, "6 steps")


def test_a_warm_up_counts_the_first_steps_and_a_wsd_decay_the_last(plan):
    assert mx.LRSchedule(warmup="2 steps", style="WSD", wsd_decay="2 steps").horizons(plan) == (4, 20, 8)
    assert mx.LRSchedule(decay="160 tokens").horizons(plan) == (0, 10, None)


def test_a_warm_up_must_end_before_the_decay(plan):
    with pytest.raises(mx.ConfigError, match=r"warm-up \(20 samples\) must end before"):
        mx.LRSchedule(warmup="6 steps").horizons(plan)
