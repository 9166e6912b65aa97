import pytest
import torch

import megatron_ext as mx
from megatron_ext.mcore.schedule.microbatches import iterators_for_chunks, tokens_in


def test_chunks_that_share_a_source_each_see_all_of_it_processed_once():
    processed = []

    def double(batch):
        processed.append(batch)
        return 2 * batch

    first, second = iterators_for_chunks([1, {}, 3], 2, double)
    assert [next(first) for _ in range(3)] == [next(second) for _ in range(3)] == [2, {}, 6]
    assert processed == [1, 3]
    with pytest.raises(mx.ConfigError, match="ran out"):
        next(first)


def test_megatrons_list_of_iterators_may_have_gaps():
    first, second = iterators_for_chunks([None, iter("a")], 2, None)
    assert (first, next(second)) == (None, "a")


def test_tokens_come_from_the_mask_or_else_the_labels():
    labels = torch.ones(2, 3)
    assert tokens_in({"labels": labels, "loss_mask": torch.eye(2, 3)}) == 2
    assert tokens_in({"labels": labels, "loss_mask": None}) == 6
    assert tokens_in({"tokens": labels}) is None
    assert tokens_in((labels, labels)) is None
