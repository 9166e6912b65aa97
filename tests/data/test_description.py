import inspect

import msgspec
import pytest

import megatron_ext as mx
from megatron_ext.data.description import DataDescription
from megatron_ext.runfolder.differences import data_difference, settings_of

OTHER_VALUES = {
    "seed": 1,
    "shuffle": "samples",
    "reset_position_ids": True,
    "reset_attention_mask": True,
    "eod_mask_loss": True,
    "create_attention_mask": True,
}


@pytest.mark.parametrize(("setting", "value"), OTHER_VALUES.items())
def test_a_setting_that_was_not_stored_is_compared_with_its_default(corpus, setting, value):
    usual = mx.GPTDataset(mx.Corpus(corpus), 8)
    stored = usual.describe()
    del stored[setting], stored["eod_token"]
    old = msgspec.convert(stored, DataDescription)
    assert data_difference(old, usual.description, 10) is None
    changed = mx.GPTDataset(usual.corpus, 8, **{setting: value})
    assert data_difference(old, changed.description, 10).startswith(f"{setting} of ")


def test_every_argument_is_compared_unless_it_is_listed_here(corpus):
    by_content = {"corpus", "prefixes"}
    free = {"pad_if_short", "cache", "mode", "masks"}  # the last stands for several, which are compared
    for data in (mx.GPTDataset(mx.Corpus(corpus), 8), mx.MegatronOrder(corpus, seq_length=8, samples=4)):
        arguments = inspect.signature(type(data)).parameters.keys() | vars(data.masks).keys()
        assert arguments - by_content - free <= settings_of(data.description).keys()
