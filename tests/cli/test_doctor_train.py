import math

import pytest

from megatron_ext.checkup import jobs
from tests.helpers import command

pytestmark = pytest.mark.slow


def test_a_sound_machine_passes():
    status, output = command("doctor --train --cpu")
    assert status == 0, output
    for check in ("one CPU rank learns", "DP=2", "TP=2", "PP=2", "bf16", "a saved and resumed run", "a step can be"):
        assert f"- ok, {check}" in output
    assert "- ok, the kernel experts.grouped_product equals its plain form" in output
    assert "ms in a bare Megatron loop" in output


def test_a_planted_fault_is_found(monkeypatch):
    sound = jobs.losses

    def on_a_machine_whose_sums_lose_a_rank(values):
        import torch.distributed as dist

        from megatron.core.distributed import param_and_grad_buffer  # isort: skip

        scatter = param_and_grad_buffer.dist_reduce_scatter_func

        def lossy(output, gradients, *args, **kwargs):
            if dist.get_rank() == 1:
                gradients.zero_()
            return scatter(output, gradients, *args, **kwargs)

        param_and_grad_buffer.dist_reduce_scatter_func = lossy
        return sound(values)

    monkeypatch.setattr(jobs, "losses", on_a_machine_whose_sums_lose_a_rank)
    monkeypatch.setattr(jobs, "step_times", lambda values: (math.nan, math.nan))  # it has no part in this
    status, output = command("doctor --train --cpu --nproc 3")
    assert status == 1 and "- ok, one CPU rank learns" in output and "- FAILED, DP=3" in output, output
    assert "they differ by" in output.split("FAILED, DP=3")[1].splitlines()[0]


@pytest.mark.gpu
def test_the_gpus_pass(monkeypatch):
    monkeypatch.delenv("MEGATRON_EXT_CPU")
    status, output = command("doctor --train")
    assert status == 0 and "GPU ranks" in output, output
