"""The prediction against real CPU ranks, and against the peaks of real H100s."""

import weakref

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from benchmarks.rehearse import ON_H100
from megatron_ext import cli
from megatron_ext.testing import run_on_ranks
from tests.helpers import words
from tests.rehearse.support import EXPERTS, LLAMA, PP, RECOMPUTE, SMALL, TP, stages_of

pytestmark = pytest.mark.slow


class LiveBytes(TorchDispatchMode):
    """Of all real tensors that operations have put out."""

    def __init__(self):
        super().__init__()
        self.sizes = {}
        self.peak = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        for tensor in tree_leaves(result):
            if isinstance(tensor, torch.Tensor) and tensor.is_cpu:
                storage = tensor.untyped_storage()
                if id(storage) not in self.sizes:
                    weakref.finalize(storage, self.sizes.pop, id(storage))
                self.sizes[id(storage)] = storage.nbytes()
        self.peak = max(self.peak, sum(list(self.sizes.values())))
        return result


def real_peak(flags):
    from megatron_ext.train.trainer import Trainer

    with LiveBytes() as live:
        trainer = Trainer.from_options(cli.parse("pretrain", flags))
        for result in trainer.run():
            if result.step == 1:
                live.peak = 0
    return trainer.world.pipeline_rank, live.peak


@pytest.mark.parametrize(
    ("ranks", "flags"),
    [
        (1, ""),
        (2, f"{LLAMA} {TP} --sequence-parallel"),
        (2, f"{LLAMA} {PP}"),
        (2, f"{PP} --num-layers-per-virtual-pipeline-stage 1"),
        (1, f"{LLAMA} {RECOMPUTE}"),
        (2, f"{LLAMA} --bf16 --use-distributed-optimizer --overlap-grad-reduce --overlap-param-gather"),
        (1, f"{LLAMA} {EXPERTS}"),
        (2, f"{LLAMA} {EXPERTS} --expert-model-parallel-size 2 --moe-router-topk 4"),
    ],
)
def test_it_is_within_2_percent_of_real_ranks(ranks, flags):
    job = words(SMALL, flags, "--mock-data --eval-iters 0 --num-workers 0 --log-interval 0")
    predicted = stages_of(ranks, job, kernels="cpu")
    for stage, peak in run_on_ranks(real_peak, ranks, job):
        assert predicted[stage].peak_bytes == pytest.approx(peak, rel=0.02)


@pytest.mark.parametrize("name", ON_H100)
def test_it_is_within_10_percent_of_an_h100(name):
    flags, peak_mib = ON_H100[name]
    assert stages_of(8, flags)[-1].peak_bytes / 2**20 == pytest.approx(peak_mib, rel=0.1)


def test_the_parts_are_plain_arithmetic():
    (stage,) = stages_of(4, SMALL, LLAMA, "--bf16 --use-distributed-optimizer")
    parameters = sum(stage.outline.weights.values())
    assert parameters == 2 * 1024 * 128 + 4 * (3 * 128 * 128 + 3 * 128 * 320 + 2 * 128) + 128
    expected = {"weights": 2 * parameters, "gradients": 4 * parameters, "optimizer": 12 * parameters / 4}
    assert {name: stage.parts[name] for name in expected} == pytest.approx(expected, rel=1e-3)
    assert stage.history[-2].sum() == pytest.approx(stage.resting_bytes, rel=0.02)  # a save copies none
    assert sum(stage.saved.values()) == 14 * parameters
    assert stage.sent["data"] == pytest.approx((4 + 2) * parameters * 3 / 4, rel=1e-3)


def test_traffic_counts_the_microbatches_that_were_not_run():
    first, _ = stages_of(2, SMALL, PP, "--global-batch-size 200")
    assert first.sent["pipeline"] == 200 * 128 * 128 * 4


def test_more_microbatches_would_add_only_their_tokens_and_messages(monkeypatch):
    message = 2 * 128 * 128 * 4
    flags = [SMALL, "--num-layers 8 --pipeline-model-parallel-size 4 --global-batch-size 40"]
    for interleaving in ("", "--num-layers-per-virtual-pipeline-stage 1"):
        few = [stage.peak_bytes for stage in stages_of(4, *flags, interleaving)]
        with monkeypatch.context() as patch:
            patch.setattr("megatron_ext.rehearse.stage._enough_microbatches", lambda *_: 20)
            assert few == pytest.approx(
                [stage.peak_bytes for stage in stages_of(4, *flags, interleaving)], abs=2 * message + 40 * 128 * 32
            )


def test_attention_keeps_what_its_kernel_keeps():
    def activations(length, flags):
        return stages_of(1, SMALL, "--bf16 --seq-length", length, flags)[0].parts["activations"]

    for flags in ("", "--backend local", "--backend local --reset-attention-mask --attention-dropout 0.1"):
        assert activations(4096, flags) == pytest.approx(2 * activations(2048, flags), rel=0.02)
    assert activations(4096, "--attention-backend unfused") > 3 * activations(2048, "--attention-backend unfused")


def test_imbalance_adds_the_experts_activations():
    def activations(imbalance):
        flags = f"{LLAMA} {EXPERTS} --bf16 --expert-model-parallel-size 4 --moe-router-topk 2 --seq-length 1024"
        return stages_of(4, SMALL, flags, imbalance=imbalance)[0].parts["activations"]

    even, more, most = map(activations, (1, 1.25, 1.5))
    assert more > 1.05 * even and most - more == pytest.approx(more - even, rel=0.05)
