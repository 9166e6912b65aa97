"""Argument forms and command lines that release 0.1.0 took, beyond the names that the pinned list holds."""

import pickle

import msgspec
import numpy as np
import pytest

import megatron_ext as mx
from megatron_ext import cli
from megatron_ext.data.description import PlanDescription
from megatron_ext.recipe import settings, stored_config
from megatron_ext.recipe.plan import plan_from
from megatron_ext.runfolder.manifest import StoredLayout
from tests.helpers import RAMP, TINY, write_corpus


@pytest.fixture
def small():
    return write_corpus("small", [[1, 2, 3], [4, 5, 6, 7, 8, 9]])


def test_a_switch_that_was_given_as_none_does_not_make_a_run_folder_unreadable(small):
    plan = mx.Plan(mx.GPTDataset(small, 4, reset_position_ids=None), mx.BatchSchedule.constant(1), "2 steps")
    stored = plan.describe()
    stored["data"]["eod_mask_loss"] = None
    assert msgspec.convert(stored, PlanDescription) == plan.description
    assert plan.description.data.reset_position_ids is False
    layout = msgspec.to_builtins(StoredLayout.of(mx.Layout(sequence_parallel=None), 2))
    assert not msgspec.convert(layout, StoredLayout).to_layout().sequence_parallel


def test_read_unpacks_as_tokens_starts_and_counts(small):
    tokens, starts, counts = mx.GPTDataset(small, 4, shuffle="none", reset_position_ids=True).read([0])
    assert (tokens.tolist(), starts.tolist(), counts.tolist()) == ([[1, 2, 3, 4, 5]], [[1, 0, 0, 1]], [4])


def test_a_schedule_has_its_stretches():
    batch = mx.BatchSchedule.stages({"0 samples": 2, "4 samples": 4})
    assert list(batch.stretches(0, 12)) == [(0, 2, 2), (4, 4, 2)]


def test_a_blend_that_was_pickled_with_plain_stages_reads_the_same(small):
    def blend():
        return mx.Blend({"a": mx.GPTDataset(small, 4), "b": mx.GPTDataset(small, 4, seed=1)}, {"a": 1, "b": 2})

    released = blend()
    vars(released).update(stages=[tuple(stage) for stage in released.stages], _mixtures=["of another form"])
    assert np.array_equal(pickle.loads(pickle.dumps(released)).take(range(9)), blend().take(range(9)))


@pytest.mark.parametrize(
    "flags",
    [
        ["--data-args-path", "", "--per-split-data-args-path", ""],
        ["--recompute-granularity", "full", "--recompute-method", "block", "--recompute-num-layers", "0"],
    ],
)
def test_flags_that_ask_for_nothing_are_taken(corpus, flags):
    options = cli.parse("pretrain", [*f"--data-path {corpus} {TINY} {RAMP}".split(), *flags])
    settings.check(options, 1)
    resolved = stored_config.resolved(options, plan_from(options, 1))
    assert resolved.data.data_args_path is None


def test_the_stored_configuration_names_the_folder_that_the_run_is_in(corpus, tmp_path):
    (tmp_path / "~/run").mkdir(parents=True)  # where release 0.1.0 put it
    options = cli.parse("pretrain", f"--data-path {corpus} {TINY} {RAMP} --save=~/run".split())
    assert stored_config.resolved(options, plan_from(options, 1)).trainer.directory == str(tmp_path / "~/run")
