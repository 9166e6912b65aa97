"""The Trainer beside a bare loop, and our attention beside Megatron's local one: python benchmarks/step.py [--cuda]"""

import statistics
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.dot_product_attention import DotProductAttention
from megatron.core.transformer.enums import AttnMaskType

import megatron_ext as mx
from megatron_ext.checkup.jobs import seconds
from megatron_ext.mcore.model.attention import Attention
from megatron_ext.mcore.stock.bare_loop import BareLoop

LENGTH = 128
MICRO = 2
MICROBATCHES = 4
RUNS = 5
STEPS = 100
WARM_UP_STEPS = 4
MODEL = {"vocab_size": 512, "max_position_embeddings": LENGTH, "num_layers": 2, "hidden_size": 128}
MODEL |= {"num_attention_heads": 4, "hidden_dropout": 0.0, "attention_dropout": 0.0, "backend": "local"}


class Cost(NamedTuple):
    """Of one forward and backward pass."""

    seconds: float
    peak_bytes: int


def trainer_overhead(world: mx.World, folder: str) -> float:
    """Both loops drive one model in turns, so that drift in the machine's speed cancels."""
    with mx.CorpusWriter(f"{folder}/c", dtype="uint16") as writer:
        for document in np.random.default_rng(0).integers(512, size=(2000, 300)):
            writer.add(document)
    data = mx.Blend({str(seed): mx.GPTDataset(mx.Corpus(f"{folder}/c"), LENGTH, seed=seed) for seed in range(2)})
    plan = mx.Plan(data, mx.BatchSchedule.constant(MICRO * MICROBATCHES), f"{STEPS + 9} steps")
    model = mx.build_gpt(world, **MODEL)
    optimizer = mx.build_optimizer(model, lr=1e-4)
    bare = BareLoop(model[0], optimizer, torch.randint(512, (MICRO, LENGTH), device=world.device), MICROBATCHES)
    steps = mx.Trainer(
        world, plan, model, optimizer, directory=f"{folder}/run", log_interval=0, rollback_on_spike=True
    ).run()
    trainer_times = []
    bare_times = []
    for step in range(WARM_UP_STEPS + STEPS):
        trainer_time = seconds(partial(next, steps))
        bare_time = seconds(bare.step)
        if step >= WARM_UP_STEPS:
            trainer_times.append(trainer_time)
            bare_times.append(bare_time)
    steps.close()
    ours = statistics.median(trainer_times) * 1e3
    theirs = statistics.median(bare_times) * 1e3
    ratio = statistics.median(a / b for a, b in zip(trainer_times, bare_times, strict=True))
    print(f"Step: Trainer {ours:.1f} ms, bare loop {theirs:.1f} ms; the median of {STEPS} paired ratios is {ratio:.3f}")
    return ratio


def peak_bytes(work: Callable[[], object], device: torch.device) -> int:
    """The most bytes that the tensors made by `work` take at one time."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        work()
        return torch.cuda.max_memory_allocated() - before
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profile:
        work()
    events = [event for event in profile.profiler.kineto_results.events() if event.name() == "[memory]"]
    return int(np.cumsum([event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())]).max())


def attention_cost(layer: torch.nn.Module, inputs: list[torch.Tensor], device: torch.device) -> Cost:
    def work() -> None:
        layer(*inputs, None).sum().backward()

    peak = peak_bytes(work, device)
    return Cost(statistics.median(seconds(work) for _ in range(7)), peak)


def attention(world: mx.World) -> None:
    """Eight heads in two groups, at a length of 2048, without dropout and with it."""
    for dropout in (0.0, 0.1):
        config = TransformerConfig(
            num_layers=1, hidden_size=512, num_attention_heads=8, num_query_groups=2, attention_dropout=dropout
        )
        inputs = [torch.randn(2048, 1, heads, 64, device=world.device, requires_grad=True) for heads in (8, 2, 2)]
        theirs = attention_cost(DotProductAttention(config, 1, AttnMaskType.causal, "self"), inputs, world.device)
        ours = attention_cost(Attention(config), inputs, world.device)
        print(
            f"Attention at 2048, forward and backward, dropout {dropout}: "
            f"Megatron {theirs.seconds * 1e3:.0f} ms and {theirs.peak_bytes / 1e6:.0f} MB, "
            f"ours {ours.seconds * 1e3:.0f} ms and {ours.peak_bytes / 1e6:.0f} MB: "
            f"{theirs.seconds / ours.seconds:.1f} times as fast, "
            f"{ours.peak_bytes / theirs.peak_bytes:.2f} of the memory"
        )


if __name__ == "__main__":
    torch.set_num_threads(1)  # as under `launch`
    this_world = mx.initialize(mx.Layout(MICRO), cpu="--cuda" not in sys.argv)
    ratios = []
    for _ in range(RUNS):
        with tempfile.TemporaryDirectory() as scratch:
            ratios.append(trainer_overhead(this_world, scratch))
    print(f"Step: the median of {RUNS} runs is {statistics.median(ratios):.3f}")
    attention(this_world)
