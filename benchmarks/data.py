"""Datasets beside Megatron's classes, at sequence length 4096, imports excluded: python benchmarks/data.py

It writes about 6 GB of synthetic corpora to a temporary folder. Both sides read from a warm page cache.
"""

import multiprocessing
import resource
import shutil
import statistics
import tempfile
import time
import tracemalloc
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest import mock

import numpy as np
import torch
from megatron.core.datasets.blended_megatron_dataset_builder import BlendedMegatronDatasetBuilder
from megatron.core.datasets.gpt_dataset import GPTDataset, GPTDatasetConfig

import megatron_ext as mx

LENGTH, BATCH, MICRO = 4096, 32, 4


def write(prefix: str, documents: int, median: int, seed: int = 0) -> str:
    rng = np.random.default_rng(seed)
    lengths = (rng.lognormal(np.log(median), 1.0, documents) + 1).astype(np.int64)
    block = rng.integers(50_000, size=min(1 << 24, int(lengths.sum())), dtype=np.uint16)
    with mx.CorpusWriter(prefix, dtype="uint16") as writer:
        for start in range(0, lengths.sum(), len(block)):
            writer.extend_tokens(block[: lengths.sum() - start])
        writer.extend_index(lengths, np.ones(documents, np.int32))
    return prefix


def megatron(prefixes: list[str], samples: int, cache: str) -> Any:
    shutil.rmtree(cache, ignore_errors=True)
    config = GPTDatasetConfig(
        random_seed=1234,
        sequence_length=LENGTH,
        blend=(prefixes, [1.0 + n % 7 for n in range(len(prefixes))] if len(prefixes) > 1 else None),
        split="1,0,0",
        path_to_cache=cache,
        tokenizer=SimpleNamespace(unique_identifiers={}, vocab_size=50_000, eod=0),
        mid_level_dataset_surplus=0.05,
        **dict.fromkeys(
            ("reset_position_ids", "reset_attention_mask", "eod_mask_loss", "create_attention_mask"), False
        ),
    )
    return BlendedMegatronDatasetBuilder(GPTDataset, [samples, 0, 0], lambda: True, config).build()[0]


def ours(prefixes: list[str], length: str, batch: int = BATCH) -> mx.Plan:
    sources = {prefix: mx.GPTDataset(mx.Corpus(prefix), LENGTH) for prefix in prefixes}
    blend = mx.Blend(sources, {prefix: 1 + n % 7 for n, prefix in enumerate(prefixes)})
    return mx.Plan(blend, mx.BatchSchedule.constant(batch), length)


def seconds(work: Callable[[], object], repeats: int = 1) -> float:
    """The median over fresh processes, so that no mapping or table is left from the run before."""

    def timed(queue: Any) -> None:
        started = time.perf_counter()
        work()
        queue.put(time.perf_counter() - started)

    context, times = multiprocessing.get_context("fork"), []
    for _ in range(repeats):
        process = context.Process(target=timed, args=(queue := context.SimpleQueue(),))
        process.start()
        process.join()
        if process.exitcode:
            raise SystemExit("a measurement failed")
        times.append(queue.get())
    return statistics.median(times)


def first_batch(title: str, prefixes: list[str], samples: int, cache: str) -> None:
    def theirs() -> None:
        data = megatron(prefixes, samples, cache)
        torch.utils.data.default_collate([data[n] for n in range(BATCH)])

    mine = seconds(lambda: ours(prefixes, f"{samples} samples").data.take(range(BATCH)), 5)
    peer = seconds(theirs)
    written = sum(path.stat().st_size for path in Path(cache).iterdir()) / 1e6
    print(f"{title}: Megatron {peer:.2f} s, {written:.0f} MB written; ours {mine * 1e3:.0f} ms: {peer / mine:.0f}x")


def last_step(prefixes: list[str]) -> None:
    for length in ("1B tokens", "15T tokens"):

        def resume(length: str = length) -> None:
            plan = ours(prefixes, length)
            plan.data.take(plan.positions(plan.steps))

        spent = seconds(resume, 5)
        tracemalloc.start()
        resume()
        print(
            f"Last step of {length}: {spent * 1e3:.0f} ms, {tracemalloc.get_traced_memory()[1] / 1e6:.1f} MB allocated"
        )
        tracemalloc.stop()


def throughput(world: mx.World, prefix: str, cache: str) -> None:
    def rate(batches: Any, count: int) -> float:
        for _ in range(count // 4):
            next(batches)
        started = time.perf_counter()
        return sum(next(batches)["tokens"].numel() for _ in range(count)) / (time.perf_counter() - started) / 1e6

    theirs = megatron([prefix], 100_000, cache)
    peer = statistics.median(
        rate(iter(torch.utils.data.DataLoader(theirs, MICRO, num_workers=1)), 1000) for _ in range(3)
    )
    for batch in (32, 128):
        plan = ours([prefix], "10M samples", batch)
        mine = statistics.median(rate(mx.build_loaders(world, plan).train, 8000) for _ in range(3))
        print(f"One worker, batch {batch}: Megatron {peer:.1f}M tokens/s, ours {mine:.1f}M: {mine / peer:.1f}x")


def main() -> None:
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)  # for Megatron
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder:
        cache, large = f"{folder}/cache", write(f"{folder}/large", 10_000_000, 120)
        many = [write(f"{folder}/{n}", 1000, 300, n) for n in range(1000)]
        first_batch("10M documents, 4 epochs", [large], 4 * len(mx.GPTDataset(mx.Corpus(large), LENGTH)), cache)
        last_step([large])
        world = mx.initialize(mx.Layout(MICRO), cpu=True)  # Megatron's blend needs a process group
        with mock.patch("torch.distributed.barrier"):  # which a forked process cannot use
            first_batch("1,000 sources, 10M samples", many, 10_000_000, cache)
        throughput(world, write(f"{folder}/web", 500_000, 500), cache)


if __name__ == "__main__":
    main()
