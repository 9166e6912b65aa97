import pytest
from torch.utils.data import DataLoader

import megatron_ext as mx

BATCH = mx.BatchSchedule.constant(2)


class Masked(mx.GPTDataset):
    def __getitem__(self, index):
        sample = super().__getitem__(index)
        return sample | {"loss_mask": 0 * sample["loss_mask"]}


def test_a_torch_loader_honours_an_own_getitem(sources):
    batch = next(iter(DataLoader(Masked(sources["a"].corpus, 8), batch_size=2)))
    assert not batch["loss_mask"].any()
    assert batch["tokens"].tolist() == sources["a"].take([0, 1])[:, :-1].tolist()


def test_what_would_pass_it_over_refuses_it(sources):
    masked = Masked(sources["a"].corpus, 8)
    for make in (
        lambda: mx.Plan(masked, BATCH, "1 steps"),
        lambda: mx.Plan(sources["a"], BATCH, "1 steps", valid=masked),
        lambda: mx.Blend({"a": masked}),
    ):
        with pytest.raises(mx.ConfigError, match="Masked overrides __getitem__"):
            make()


@pytest.mark.parametrize("method", ["take", "samples", "read"])
def test_other_overrides_that_are_passed_over_are_warned_of(sources, method):
    subclass = type("Own", (mx.GPTDataset,), {method: lambda self, positions: None})
    with pytest.warns(UserWarning, match=f"Own overrides {method}"):
        mx.Blend({"a": subclass(sources["a"].corpus, 8)})
