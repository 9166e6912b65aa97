import math

import pytest
import torch
import torch.distributed as dist

import megatron_ext as mx
from megatron_ext.step.metric_sums import MetricSums
from megatron_ext.testing import run_on_ranks


def test_ranks_may_report_other_names_and_new_ones_later():
    def two_steps():
        sums = MetricSums(torch.device("cpu"))
        sums.add("both", torch.tensor(3.0), 1 + dist.get_rank())
        sums.add_mean(f"rank {dist.get_rank()}", 5, 2)
        first = sums.reduce()
        if dist.get_rank() == 1:
            sums.add_mean("late", math.nan, 0)
        return first, sums.reduce()

    expected = {"both": (6, 3), "rank 0": (10, 2), "rank 1": (10, 2)}, {"late": (0, 0)}
    assert run_on_ranks(two_steps, 2) == [expected] * 2


def test_a_metric_with_several_numbers_is_named():
    with pytest.raises(mx.ConfigError, match=r"'wide' must be one number, and has the shape \(3,\)"):
        MetricSums(torch.device("cpu")).add("wide", torch.ones(3), 1)
