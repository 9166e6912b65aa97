"""What a save and a load cost each of four data-parallel ranks, beside Megatron's own synchronous save.

python benchmarks/checkpoint.py [--cuda]
"""

import gc
import re
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch

import megatron_ext as mx
from megatron_ext.job.mock_data import mock_corpus
from megatron_ext.testing import run_on_ranks

RANKS = 4
ROUNDS = 3
LENGTH = 16
MODEL = {"vocab_size": 8192, "max_position_embeddings": LENGTH, "num_layers": 4, "hidden_size": 1024}
MODEL |= {"num_attention_heads": 16, "use_distributed_optimizer": True}


def seconds(work: Callable[[], object]) -> float:
    """From when all ranks are ready."""
    torch.distributed.barrier()
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def host_bytes(name: str) -> int:
    return 1024 * int(re.findall(rf"{name}:\s+(\d+)", Path("/proc/self/status").read_text())[0])


def rise(work: Callable[[], object]) -> int:
    """How far `work` raises the peak of this rank's memory, on the host and the device together."""
    gc.collect()
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = host_bytes("VmRSS")
    on_gpu = torch.distributed.get_backend() == "nccl"
    if on_gpu:
        torch.cuda.reset_peak_memory_stats()
        before += torch.cuda.memory_allocated()
    work()
    return host_bytes("VmHWM") + (torch.cuda.max_memory_allocated() if on_gpu else 0) - before


def megatrons_save(trainer: mx.Trainer, folder: Path) -> None:
    """As its training loop saves by default: in parallel, with the optimizer in the form that needs no gather."""
    from megatron.core import dist_checkpointing
    from megatron.core.dist_checkpointing.strategies.fully_parallel import FullyParallelSaveStrategyWrapper
    from megatron.core.dist_checkpointing.strategies.torch import TorchDistSaveShardedStrategy

    from megatron_ext.mcore.model.chunks import checkpoint_metadata, sharded_weights

    state = {"model": sharded_weights(trainer.model[0])}
    metadata = checkpoint_metadata() | {"distrib_optim_sharding_type": "dp_reshardable"}
    state["optimizer"] = trainer.optimizer.sharded_state_dict(state, metadata=metadata)
    folder.mkdir(exist_ok=True)
    strategy = FullyParallelSaveStrategyWrapper(TorchDistSaveShardedStrategy("torch_dist", 1), trainer.world.data_group)
    dist_checkpointing.save(state, str(folder), strategy)


def measure(corpus: str, scratch: Path) -> dict[str, float]:
    world = mx.initialize(mx.Layout())
    plan = mx.Plan(mx.GPTDataset(mx.Corpus(corpus), LENGTH), mx.BatchSchedule.constant(RANKS), "100 steps")
    model = mx.build_gpt(world, **MODEL)
    trainer = mx.Trainer(
        world, plan, model, mx.build_optimizer(model, lr=1e-4), directory=scratch / "run", log_interval=0
    )
    steps = trainer.run()
    next(steps)
    found: dict[str, float] = {"parameters": sum(each.numel() for each in model[0].parameters())}
    found["save"] = rise(trainer.save)
    found["load"] = rise(trainer.restore)

    def save_in_background() -> None:
        trainer._save(trainer._checkpointer, background=True)  # as the loop does at a save_interval

    next(steps)
    found["async save"] = rise(lambda: (save_in_background(), trainer.save()))
    times: dict[str, list[float]] = {"Megatron's save": [], "our save": [], "our async save": []}
    for number in range(ROUNDS):
        times["Megatron's save"].append(seconds(partial(megatrons_save, trainer, scratch / f"megatron{number}")))
        next(steps)
        times["our save"].append(seconds(trainer.save))
        next(steps)
        times["our async save"].append(seconds(save_in_background))
        trainer.save()  # waits for it
    return found | {name: statistics.median(each) for name, each in times.items()}


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        corpus = mock_corpus(MODEL["vocab_size"], 0)
        ranks = run_on_ranks(measure, RANKS, corpus, Path(scratch), timeout=900, cpu="--cuda" not in sys.argv)
        checkpoint = min(Path(scratch, "run/checkpoints").iterdir())
        whole = sum(file.stat().st_size for file in checkpoint.iterdir())
        shares = [(checkpoint / f"__{rank}_0.distcp").stat().st_size for rank in range(RANKS)]
    print(f"{ranks[0]['parameters'] / 1e6:.0f}M parameters, a checkpoint of {whole / 1e6:.0f} MB")
    print(f"The largest share is {max(shares) / whole:.1%}")
    for name in ("save", "async save", "load"):
        worst = max(rank[name] / share for rank, share in zip(ranks, shares, strict=True))
        print(f"The first {name} raises a rank's peak memory by at most {worst:.2f} of its share")
    peer = max(rank["Megatron's save"] for rank in ranks)
    for name in ("Megatron's save", "our save", "our async save"):
        blocked = max(rank[name] for rank in ranks)
        print(f"Training waits {blocked:.3f} s for {name} ({blocked / peer:.3f})")


if __name__ == "__main__":
    main()
