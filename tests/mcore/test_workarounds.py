"""Each work-around is needed: with it the job is right, and without it the job fails or goes wrong."""

import multiprocessing

import pytest
import torch

import megatron_ext as mx
from megatron_ext.mcore.runtime import workarounds
from megatron_ext.testing import run_on_ranks
from tests.mcore.oracle import MODEL, in_one_process, on_layout, relative_error, rows


def interleaved(lengths, seq_length, without, timeout=20):
    samples, layout = rows(lengths), mx.Layout(pipeline=2, virtual=2)
    results = run_on_ranks(on_layout, 2, layout, samples, {}, seq_length, without, timeout=timeout if without else 120)
    return relative_error(results, run_on_ranks(in_one_process, 1, samples, {})[0]) < 1e-5


def reload_optimizer(without):
    """As Megatron's own loop saves and loads."""
    from megatron.core import dist_checkpointing

    from megatron_ext.mcore.model.chunks import checkpoint_metadata, sharded_weights

    workarounds.applied.add(without)
    world = mx.initialize(mx.Layout())

    def build():
        model = mx.build_gpt(world, **MODEL, use_distributed_optimizer=True)
        return model, mx.build_optimizer(model, lr=1e-2)

    def step(model, optimizer):
        mx.NonPipelineScheduler(world, model).forward_backward_step(iter(rows()), num_microbatches=1)
        optimizer.step()

    def state(model, optimizer, loading):
        return optimizer.sharded_state_dict(sharded_weights(model[0]), loading, metadata=checkpoint_metadata())

    first, second = build(), build()
    step(*first)
    dist_checkpointing.save(state(*first, False), ".")
    helpers = multiprocessing.active_children()
    second[1].load_state_dict(dist_checkpointing.load(state(*second, True), "."))
    second[0][0].load_state_dict(first[0][0].state_dict())
    for each in (first, second):
        step(*each)
    return not helpers and all(map(torch.equal, first[0][0].parameters(), second[0][0].parameters()))


def moe(without):
    return run_on_ranks(on_layout, 1, mx.Layout(), rows(), {"num_moe_experts": 4}, 16, without)[0][0] > 0


def reloads(without):
    return run_on_ranks(reload_optimizer, 1, without, timeout=40)[0]


def compiles(without):
    from megatron.core.datasets import utils

    workarounds.applied.add(without)
    workarounds.apply()
    try:
        return utils.compile_helpers() is None
    except SystemExit:
        return False


def marks_norms(without):
    from megatron.core.transformer import TransformerConfig, torch_norm

    workarounds.applied.add(without)
    workarounds.apply()
    config = TransformerConfig(
        num_layers=1, hidden_size=8, num_attention_heads=2, tensor_model_parallel_size=2, sequence_parallel=True
    )
    return torch_norm.WrappedTorchNorm(config=config, hidden_size=8).weight.sequence_parallel


def sends_what_it_freed(without):
    from megatron.core import parallel_state
    from megatron.core.pipeline_parallel import p2p_communication, schedules

    workarounds.applied.add(without)
    world, tensor = mx.initialize(mx.Layout(pipeline=2)), torch.ones(1 << 24)
    message = dict.fromkeys(("tensor_send_prev", "tensor_recv_prev", "tensor_send_next", "tensor_recv_next"))
    message |= {"tensor_recv_prev": tensor.zero_()} if world.rank else {"tensor_send_next": tensor}
    peer = dict.fromkeys(("prev_pipeline_rank", "next_pipeline_rank"), 1 - world.rank)
    if world.rank:
        world.any_rank(False)
    requests = p2p_communication._p2p_ops(**message, **peer, group=parallel_state.get_pipeline_model_parallel_group())
    if not world.rank:
        schedules.deallocate_output_tensor(tensor, True)
        world.any_rank(False)
    for request in requests.values():
        request.wait()
    return bool((tensor == 1).all())


JOBS = {
    "output_freed_in_flight": lambda without: run_on_ranks(sends_what_it_freed, 2, without, timeout=20)[1],
    "helper_without_makefile": lambda without: run_on_ranks(compiles, 1, without)[0],
    "sequence_parallel_torch_norm": lambda without: run_on_ranks(marks_norms, 1, without)[0],
    "two_stage_interleaving": lambda without: interleaved((16,) * 8, 16, without),
    "interleaved_shapes": lambda without: interleaved((8, 12), None, without, timeout=8),
    "fresh_distributed_adam": reloads,
    "shared_adam_step": reloads,
    "distributed_adam_load": reloads,
    "checkpoint_writer_processes": reloads,
    "router_without_te": moe,
}


def test_every_workaround_has_a_job():
    assert JOBS.keys() == {workaround.name for workaround in workarounds.WORKAROUNDS}


@pytest.mark.parametrize("name", [workaround.name for workaround in workarounds.in_force()])
def test_the_job_needs_the_workaround(name, tmp_path, monkeypatch):
    assert JOBS[name](None)
    (tmp_path / "again").mkdir()
    monkeypatch.chdir(tmp_path / "again")
    try:
        right = JOBS[name](name)
    except Exception:
        right = False
    assert not right
