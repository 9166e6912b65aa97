"""The bytes, operations and waits that `rehearse` counts, and the budgets that the local back end keeps to."""

import json

import pytest

from benchmarks.gpu import JOBS
from megatron_ext.mcore.runtime.fake.work import Work
from tests.helpers import process
from tests.rehearse.support import EXPERTS, LLAMA, PP, SMALL, TP, stages_of


@pytest.mark.slow
def test_the_1b_job_keeps_to_its_budget():
    done = process("rehearse --json --nodes 1 --gpus-per-node 1 --backend local", JOBS["1b"])
    (stage,) = json.loads(done.stdout)["stages"]
    microbatch, once = Work(**stage["per_microbatch"]), Work(**stage["once_a_step"])
    assert 20e9 < microbatch.bytes_moved <= 40e9 and microbatch.host_waits == 0
    # Zeroing, the norm, Adam and the copy to bf16
    assert once.bytes_moved == pytest.approx((4 + 4 + 32 + 6) * 1_235_814_400, rel=0.01) and once.bytes_moved <= 70e9
    assert Work(**stage["per_step"]) == once.plus(microbatch, 8)
    assert 2 <= stage["logits"] / (8192 * 128256) <= 2.2


def test_the_moe_job_keeps_to_its_budget():
    (stage,) = stages_of(1, JOBS["moe"], "--backend local")
    assert 200 < stage.microbatch_work.operations <= 600 and stage.microbatch_work.host_waits == 0


@pytest.mark.parametrize("flags", ["", f"{TP} {PP} --sequence-parallel --reset-attention-mask --eod-mask-loss"])
def test_a_dense_step_waits_four_times_at_most(flags):
    for stage in stages_of(4, SMALL, LLAMA, "--bf16 --backend local --use-distributed-optimizer", flags):
        assert stage.microbatch_work.host_waits == 0 and stage.other_work.host_waits <= 4


def test_experts_on_other_ranks_add_a_wait_for_each_layer_and_microbatch():
    flags = f"{EXPERTS} {TP} --sequence-parallel --expert-model-parallel-size 2 --bf16 --backend local"
    (stage,) = stages_of(4, SMALL, LLAMA, flags)
    assert stage.microbatch_work.host_waits == 4 and stage.other_work.host_waits <= 4


def test_the_chunks_of_a_pipeline_add_up_to_the_whole_model():
    flags = [SMALL, LLAMA, "--bf16 --backend local"]
    (whole,) = stages_of(1, *flags)
    stages = stages_of(2, *flags, PP, "--num-layers-per-virtual-pipeline-stage 1")
    moved = sum(stage.microbatch_work.bytes_moved for stage in stages)
    assert moved == pytest.approx(whole.microbatch_work.bytes_moved, rel=0.03)
