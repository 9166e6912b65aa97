import json
import math

import pytest

import megatron_ext as mx


def reasons(policy, norms):
    return [policy.decide(norm).skipped for norm in norms]


def test_clipping_begins_at_its_step_and_large_norms_skip():
    policy = mx.StepPolicy(clip_norm=2, clip_from_step=2, skip_above=5)
    assert [policy.decide(norm)[1:] for norm in (99, 1, 8, 11, math.nan)] == [
        (None, 1),
        (None, 1),
        (None, pytest.approx(0.25)),
        ("above-limit", 1),
        ("non-finite", 1),
    ]


def test_spikes_stay_out_of_the_window_which_survives_a_checkpoint():
    policy = mx.StepPolicy(spike_factor=3, spike_window=3, skip_steps="8-9, 11")
    assert reasons(policy, [1, 50, 1, 4, 4, 2]) == [None, None, None, "spike", "spike", None]
    resumed = mx.StepPolicy(spike_factor=3, spike_window=3)
    resumed.load_state_dict(json.loads(json.dumps(policy.state_dict())))
    assert reasons(resumed, [7, 1, 1, 5, 1]) == ["spike", "listed", "listed", None, "listed"]


def test_too_many_skips_in_a_row_stop_the_run():
    policy = mx.StepPolicy(max_consecutive_skips=2)
    reasons(policy, [math.inf, math.inf, 1, math.inf, math.inf])
    with pytest.raises(mx.TrainingError, match="3 steps in a row"):
        policy.decide(math.inf)


@pytest.mark.parametrize(
    "options", [{"clip_norm": -1}, {"skip_above": 2}, {"spike_factor": 1}, {"skip_steps": "5-2"}, {"skip_steps": [0]}]
)
def test_impossible_policies_are_named(options):
    with pytest.raises(mx.ConfigError, match=next(iter(options))):
        mx.StepPolicy(**options)


def test_a_range_with_a_stride_lists_only_its_members():
    policy = mx.StepPolicy(skip_steps=[range(2, 7, 2), range(8, 10)])
    assert [step for step in range(1, 12) if policy.decide(1.0).skipped] == [2, 4, 6, 8, 9]


def test_the_state_is_a_plain_dict_with_the_stored_keys():
    policy = mx.StepPolicy(skip_steps=[(5, 6), 9])
    reasons(policy, [2.0, math.inf])
    state = policy.state_dict()
    assert type(state) is dict
    assert state == {"version": 1, "step": 2, "norms": [2.0], "skips": 1, "skip_steps": [[5, 6], [9, 9]]}


@pytest.mark.parametrize("steps", ["5-2", "1-2-3", "a", [(1, 2, 3)], [()], [1.5], 7])
def test_bad_skip_steps_are_shown_as_they_were_given(steps):
    with pytest.raises(mx.ConfigError) as refusal:
        mx.StepPolicy(skip_steps=steps)
    assert str(refusal.value).endswith(f"got {steps!r}.")
