import json

import msgspec
import numpy as np
import pytest

import megatron_ext as mx
from megatron_ext.data.description import PlanDescription, to_json
from tests.helpers import ROOT


def test_a_plan_is_a_value(corpus):
    def plan(seed):
        return mx.Plan(mx.GPTDataset(mx.Corpus(corpus), 8, seed=seed), mx.BatchSchedule.constant(2), "3 steps")

    assert len({plan(1), plan(1), plan(2)}) == 2


def test_tokens_and_lengths_by_step(corpus):
    data = mx.GPTDataset(mx.Corpus(corpus), 8)
    plan = mx.Plan(data, mx.BatchSchedule.stages("0:2 4:6", unit="samples"), "3 steps")
    assert np.array_equal(plan.take(3), data.take(range(4, 10)))
    assert (plan.seq_length_at(3), plan.tokens_after(0), plan.tokens_after(4), plan.tokens) == (8, 0, 32, 80)
    for ask in (plan.take, plan.seq_length_at):
        with pytest.raises(mx.ConfigError, match="there is no step 4"):
            ask(4)


def test_a_description_comes_back_from_json(corpus):
    data = mx.GPTDataset(mx.Corpus(corpus), 8, eod_mask_loss=True)
    plan = mx.Plan(mx.Blend({"web": data}), mx.BatchSchedule.constant(2), "3 steps", valid=data)
    stored = plan.describe()
    assert stored["data"]["sources"] == [{"name": "web", **stored["valid"]["valid"]}]
    assert "name" not in stored["valid"]["valid"]
    description = msgspec.convert(stored, PlanDescription)
    assert description == plan.description and description.valid["valid"].masks == data.masks


def test_the_description_of_a_released_run_keeps_every_field():
    stored = json.loads((ROOT / "tests/fixtures/v1/run/run.json").read_text())["plan"]
    assert to_json(msgspec.convert(stored, PlanDescription)) == stored
