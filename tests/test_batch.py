import random

import pytest

import megatron_ext as mx
from megatron_ext.batch import SeqLengthSchedule
from megatron_ext.units import Duration

Schedule = mx.BatchSchedule


def random_ramps(count):
    rng = random.Random(0)
    yield 8, 8, 900, 64  # float rounding leaves this one an increment short at 900
    for _ in range(count):
        start, increment = rng.randint(1, 9), rng.randint(1, 9)
        yield start, increment, rng.randint(1, 700), start + increment * rng.randint(1, 64)


def test_ramp_follows_the_documented_float_arithmetic():
    for start, increment, length, final in random_ramps(150):
        ramp, period = Schedule.from_flags(final, [start, increment, length]), length / ((final - start) // increment)
        for consumed in range(length + 3):
            assert ramp.size_at(consumed) == (
                final if consumed > length else start + increment * int(consumed / period)
            )
    assert Schedule.from_flags(64, [8, 8, 900]).size_at(900) == 56


def test_ramp_equals_megatrons_own():
    from megatron.core import num_microbatches_calculator as megatron

    if not hasattr(megatron, "RampupBatchsizeNumMicroBatchesCalculator"):
        pytest.skip("this megatron-core has no ramp")
    for start, increment, length, final in random_ramps(150):
        theirs = megatron.RampupBatchsizeNumMicroBatchesCalculator(final, 1, 1, False, 1, start, increment, length)
        ours = Schedule.rampup(start, final, increment=increment, over=f"{length} samples")
        for consumed in range(length + 3):
            theirs.update(consumed, True)
            assert ours.size_at(consumed) == theirs.get_current_global_batch_size()


def test_step_arithmetic_equals_a_loop():
    for start, increment, length, final in random_ramps(40):
        ramp, consumed = Schedule.from_flags(final, [start, increment, length]), 0
        for step in range(60):
            assert ramp.consumed_after(step) == consumed
            assert ramp.steps_in(consumed) == ramp.steps_in(consumed + ramp.size_at(consumed) - 1) == step
            consumed += ramp.size_at(consumed)


def test_tokens_add_up_over_several_sequence_lengths():
    schedule = SeqLengthSchedule(((0, 4), (6, 10), (8, 3)))
    lengths = [4] * 6 + [10] * 2 + [3] * 4
    for consumed, length in enumerate(lengths):
        assert (schedule.length_at(consumed), schedule.tokens_after(consumed)) == (length, sum(lengths[:consumed]))


def test_degenerate_ramps_are_constant():
    assert Schedule.rampup(2, 8, increment=2, over="0 samples") == Schedule.constant(8)
    assert Schedule.rampup(2, 8, increment=2, over="0 tokens") == Schedule.constant(8)
    assert Schedule.rampup(8, 8, increment=2, over="99 samples") == Schedule.constant(8)


def test_stages_and_tokens():
    expected = ((0, 768), (250 * 10**9 // 4096, 1536))
    assert Schedule.stages("0:768, 250B:1536").resolve(4096).table == expected
    assert Schedule.stages({"250B tokens": 1536, "0 samples": 768}).resolve(4096).table == expected
    assert Schedule.stages("0:4 1.5K:8", unit="samples").table == ((0, 4), (1500, 8))
    in_tokens = Schedule.rampup(2, 8, increment=2, over="385 tokens")
    assert in_tokens.resolve(16) == Schedule.from_flags(8, [2, 2, 24])
    with pytest.raises(mx.ConfigError, match="sequence length"):
        in_tokens.size_at(0)


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: Schedule.constant(0), "at least 1"),
        (lambda: Schedule.constant(2.5), "whole number"),
        (lambda: Schedule.rampup(9, 8, increment=1, over="9 samples"), "above the final"),
        (lambda: Schedule.rampup(2, 9, increment=2, over="9 samples"), "divides 7"),
        (lambda: Schedule.rampup(2, 8, increment=2, over=24), "unit"),
        (lambda: Schedule.stages("5:8"), "start at 0"),
        (lambda: Schedule.stages("0:8 0:16"), "same sample"),
        (lambda: Schedule.stages("0:8 x"), "THRESHOLD:SIZE"),
        (lambda: Duration.parse("1.5 samples", "x"), "whole number"),
        (lambda: Duration.parse("-3 samples", "x"), "not a number"),
        (lambda: mx.Layout(1, tensor=2, pipeline=2).data_parallel_size(6), "multiple of tensor 2 x pipeline 2"),
        (lambda: mx.Layout(1, virtual=2), "pipeline size of 2"),
        (lambda: mx.Layout(4).check_batch(Schedule.from_flags(32, [16, 8, 256]), 4), "24 at step 9.*size 2"),
        (lambda: mx.Layout(1, pipeline=2, virtual=2).check_batch(Schedule.from_flags(4, [2, 1, 8]), 1), "interleaving"),
    ],
)
def test_impossible_settings_are_named(make, cause):
    with pytest.raises(mx.ConfigError, match=cause):
        make()
