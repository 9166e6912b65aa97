import itertools
import random

import pytest
import torch
from torch.utils.data import DataLoader

import megatron_ext as mx


def loader(size, micro, batch, **options):
    return mx.add_megatron_sampler(DataLoader(range(size)), micro, batch, **options)


def plain_loop(size, schedule, remainder, epochs):
    """(consumed before, epoch, offset, size, real samples) for each global batch."""
    consumed, found = 0, []
    for epoch in range(epochs):
        offset = 0
        while offset < size and (remainder != "drop" or offset + schedule.size_at(consumed) <= size):
            batch = schedule.size_at(consumed)
            real = min(batch, size - offset)
            found.append((consumed, epoch, offset, batch, real))
            offset, consumed = offset + real, consumed + (batch if remainder == "pad" else real)
    return found


@pytest.mark.parametrize("kind", ["single", "cyclic", "batch"])
@pytest.mark.parametrize("remainder", ["drop", "keep", "pad"])
def test_global_batches_are_the_same_for_any_size_and_from_any_resume(kind, remainder):
    rng = random.Random(kind + remainder)
    for _ in range(12):
        size, ramp = rng.randint(24, 90), [8, 8, rng.randint(0, 400)]
        options = {"rampup_batch_size": ramp, "dataloader_type": kind, "drop_last": remainder == "drop"}
        options["pad_samples_to_global_batch_size"] = remainder == "pad"
        steps = plain_loop(size, mx.BatchSchedule.from_flags(24, ramp), remainder, 9 if kind == "cyclic" else 1)
        whole = loader(size, 1, 24, **options).batch_sampler
        orders = [list(itertools.chain(*whole)) for _ in range(9)]
        consumed, epoch, offset, _, _ = rng.choice(steps)
        rest = [step for step in steps if step[1] == epoch and step[2] >= offset]
        for ranks, micro in ((1, 8), (2, 2), (4, 1)):
            samplers = [
                loader(size, micro, 24, consumed_samples=consumed, rank=r, world_size=ranks, **options).batch_sampler
                for r in range(ranks)
            ]
            lengths, passes = [len(each) for each in samplers], [list(each) for each in samplers]
            assert set(lengths) == {len(each) for each in passes} == {lengths[0]} and all(itertools.chain(*passes))
            rounds = iter(zip(*passes, strict=True))
            for _, _, start, batch, real in rest:
                count = 1 if kind == "batch" else -(-(batch if remainder == "pad" else real) // (ranks * micro))
                served = [index for each in itertools.islice(rounds, count) for index in itertools.chain(*each)]
                assert sorted(index for index in served if index >= 0) == sorted(orders[epoch][start : start + real])
                assert remainder != "pad" or len(served) == batch
            assert next(rounds, None) is None


def test_single_equals_megatrons_dealing_and_resumes_with_six_steps():
    assert [each.tolist() for each in loader(9, 2, 8, rank=1, world_size=2)] == [[2, 3], [6, 7]]
    assert len(loader(100, 10, 10, consumed_samples=40)) == len(list(loader(100, 10, 10, consumed_samples=40))) == 6
    assert list(loader(100, 10, 10, consumed_samples=100)) == []


@pytest.mark.parametrize("workers", [0, 1])
def test_each_cyclic_pass_is_the_next_epoch(workers):
    cyclic = mx.add_megatron_sampler(DataLoader(range(40), num_workers=workers), 4, 8, dataloader_type="cyclic")
    first, second = (torch.cat(list(cyclic)).tolist() for _ in range(2))
    assert first != second and sorted(first) == sorted(second) == list(range(40))
    assert torch.cat(list(loader(40, 4, 8, dataloader_type="cyclic", consumed_samples=48))).tolist() == second[8:]
    assert len(loader(10**12, 4, 8, dataloader_type="cyclic", consumed_samples=10**15)) == 10**12 // 4


def test_the_loaders_other_settings_are_kept():
    settings = {
        "num_workers": 2,
        "timeout": 7,
        "worker_init_fn": print,
        "prefetch_factor": 5,
        "persistent_workers": True,
    }
    settings |= {"generator": torch.Generator(), "collate_fn": sum, "pin_memory": True}
    old = DataLoader(range(8), multiprocessing_context="spawn", **settings)
    new = mx.add_megatron_sampler(old, micro_batch_size=2, global_batch_size=4)
    assert all(getattr(new, name) == getattr(old, name) for name in (*settings, "dataset", "multiprocessing_context"))


def test_padding_is_marked_and_served_indices_are_recorded():
    data = [{"x": n, "loss_mask": torch.ones(2)} for n in range(5)]
    padded = mx.add_megatron_sampler(
        DataLoader(data), 2, 4, dataloader_mode="test", pad_samples_to_global_batch_size=True
    )
    batches = list(padded)
    assert [each["is_padding"].tolist() for each in batches[1:]] == [[False, False], [False, True], [True, True]]
    assert sum(each["loss_mask"].sum() for each in batches) == 10
    assert padded.batch_sampler.served_indices == [[0, 1], [2, 3], [4, -1], [-1, -1]]
    alone = [list(loader(1, 1, 4, dataloader_mode="validation", rank=rank, world_size=4)) for rank in range(4)]
    assert [bool(batch[-1]) for (batch,) in alone] == [False, True, True, True]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"dataloader_type": "random"}, "dataloader_type"),
        ({"consumed_samples": 11}, "cyclic"),
        ({"rank": 2, "world_size": 2}, "rank"),
        ({"rank": 0, "world_size": 3}, "not a multiple"),
        ({"drop_last": True, "pad_samples_to_global_batch_size": True}, "both"),
        ({"global_batch_size": 20}, "fewer than a global batch"),
    ],
)
def test_bad_settings_are_named(options, cause):
    with pytest.raises(mx.ConfigError, match=cause):
        mx.add_megatron_sampler(DataLoader(range(10)), **{"micro_batch_size": 2, "global_batch_size": 4, **options})


def test_a_pass_that_is_counted_out_ends_its_epoch_too():
    cyclic = loader(100, 10, 10, dataloader_type="cyclic", consumed_samples=40)
    assert [len(list(itertools.islice(cyclic, len(cyclic)))) for _ in range(2)] == [6, 10]
    with pytest.raises(mx.ConfigError, match="no global batch ends at 24"):
        loader(100, 10, 10, dataloader_type="cyclic", consumed_samples=24)


def test_a_sampler_that_selects_is_not_dropped():
    with pytest.raises(mx.ConfigError, match="SubsetRandomSampler would be lost"):
        mx.add_megatron_sampler(DataLoader(range(9), sampler=torch.utils.data.SubsetRandomSampler(range(4))), 1, 1)
    shuffling = DataLoader(range(9), shuffle=True)
    with pytest.raises(mx.ConfigError, match="would read in order"):
        mx.add_megatron_sampler(shuffling, 1, 1)
    assert torch.cat(list(mx.add_megatron_sampler(shuffling, 1, 1, dataloader_type="single"))).tolist() == [*range(9)]


def test_a_subclass_of_the_loader_is_kept_and_the_original_is_untouched():
    class Doubling(DataLoader):
        def __iter__(self):
            return (2 * batch for batch in super().__iter__())

    old = Doubling(range(4))
    assert [each.tolist() for each in mx.add_megatron_sampler(old, 2, 2)] == [[0, 2], [4, 6]]
    assert [each.tolist() for each in old] == [[0], [2], [4], [6]]


def test_a_padded_loader_can_be_given_another_sampler():
    padded = loader(3, 2, 4, pad_samples_to_global_batch_size=True)
    assert [each.tolist() for each in mx.add_megatron_sampler(padded, 1, 1)] == [[0], [1], [2]]
