"""Our checkpoints beside those that Megatron's own code gathers and writes."""

import os
from pathlib import Path

import pytest
import torch
from torch.distributed import checkpoint

import megatron_ext as mx
from megatron_ext.testing import run_on_ranks
from tests.mcore.oracle import LLAMA, MODEL, rows

MOE = {"num_moe_experts": 2, "moe_router_topk": 2, "swiglu": True}
CASES = {
    "DP=3, bf16, SwiGLU": (3, {}, LLAMA | {"bf16": True}),
    "TP=2, DP=2": (4, {"tensor": 2}, LLAMA),
    "PP=2, DP=2, tied embeddings": (4, {"pipeline": 2}, {"overlap_grad_reduce": True}),
    "EP=2, DP=4": (4, {"expert": 2}, MOE),
}


def everything_in(folder):
    """Read by torch alone."""
    entries = checkpoint.FileSystemReader(folder).read_metadata().state_dict_metadata
    whole = {key: each for key, each in entries.items() if hasattr(each, "size")}
    state = {key: torch.empty(each.size, dtype=each.properties.dtype) for key, each in whole.items()}
    checkpoint.load(state, checkpoint_id=folder, no_dist=True)
    return state


def save_both_ways(layout, options):
    from megatron.core import dist_checkpointing

    from megatron_ext.mcore.checkpoint.writer import TensorWriter
    from megatron_ext.mcore.model.chunks import checkpoint_metadata, sharded_weights
    from megatron_ext.mcore.optim.optimizer import members

    world = mx.initialize(mx.Layout(**layout))
    model = mx.build_gpt(world, **MODEL | options, use_distributed_optimizer=True)
    optimizer = mx.build_optimizer(model, lr=1e-2)
    mx.PipelineScheduler(world, model).forward_backward_step(iter(rows()), num_microbatches=2)
    optimizer.step()
    writer = TensorWriter(world)
    shares = world.gather_objects(writer.write_share(writer.snapshot(model, {"": optimizer}), Path("ours"), int))
    world.from_rank_0(lambda: writer.complete(Path("ours"), shares))
    state = {"model": sharded_weights(model[0])}
    for number, member in enumerate(members(optimizer)):
        gathered = member.sharded_state_dict(sharded_weights(model[0]), metadata=checkpoint_metadata())
        state[f"optimizer{number}"] = gathered["param_state"]
    dist_checkpointing.save(state, "theirs")


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize("case", CASES)
def test_the_ranks_write_megatrons_tensors_in_even_shares(case):
    ranks, layout, options = CASES[case]
    os.mkdir("ours")
    os.mkdir("theirs")
    run_on_ranks(save_both_ways, ranks, layout, options)
    ours, theirs = everything_in("ours"), everything_in("theirs")
    assert ours.keys() == theirs.keys() and any("exp_avg_sq" in key for key in ours)
    assert [key for key in ours if not torch.equal(ours[key], theirs[key])] == []
    sizes = [path.stat().st_size for path in Path("ours").glob("*.distcp")]
    assert len(sizes) == ranks and max(sizes) < 1.4 * sum(sizes) / ranks
