"""Best-fit packing, and the order "tokens" beside the default: python benchmarks/orders.py CORPUS [--train]

CORPUS is the prefix of real, tokenized text. `--train` trains a small model on it with three seeds in each order.
"""

import statistics
import sys
import tempfile
import time

import numpy as np

import megatron_ext as mx

DOCUMENTS = 10_000_000
STEPS = 500
SEEDS = (1, 2, 3)


def padding(corpus: mx.Corpus) -> None:
    for length in (2048, 8192):
        packs = mx.GPTDataset(corpus, length, packing="best-fit").packs(length)
        print(f"{len(corpus):,} documents at {length}: {packs.padding:.3%} padding, {packs.long_documents} too long")


def first_batch(folder: str) -> None:
    lengths = (np.random.default_rng(0).lognormal(np.log(100), 1.2, DOCUMENTS) + 1).astype(np.int64)
    block = np.ones(1 << 24, np.uint8)
    with mx.CorpusWriter(f"{folder}/c", dtype="uint8") as writer:
        for start in range(0, lengths.sum(), len(block)):
            writer.extend_tokens(block[: lengths.sum() - start])
        writer.extend_index(lengths, np.ones(DOCUMENTS, np.int32))
    for length in (2048, 8192):
        for options in ({}, {"shuffle": "tokens"}, {"packing": "best-fit"}):
            started = time.perf_counter()
            data = mx.GPTDataset(mx.Corpus(f"{folder}/c"), length, **options)
            plan = mx.Plan(data, mx.BatchSchedule.constant(32), "1 epochs")
            plan.take(1)
            first = time.perf_counter()
            tokens = sum(plan.take(step).size for step in range(2, 12))
            speed = tokens / (time.perf_counter() - first)
            print(f"10M documents at {length}, {options}: first batch {first - started:.2f} s, {speed:,.0f} tokens/s")


def validation_loss(world: mx.World, corpus: mx.Corpus, shuffle: str, seed: int) -> float:
    train, valid, _ = corpus.split("95,5")
    data = mx.GPTDataset(train, 64, seed=seed, shuffle=shuffle)
    plan = mx.Plan(data, mx.BatchSchedule.constant(32), f"{STEPS} steps", valid=mx.GPTDataset(valid, 64))
    sizes = {"num_layers": 2, "hidden_size": 64, "num_attention_heads": 4, "hidden_dropout": 0, "attention_dropout": 0}
    model = mx.build_gpt(
        world, vocab_size=corpus.tokenizer["vocab_size"], max_position_embeddings=64, seed=seed, **sizes
    )
    optimizer = mx.build_optimizer(model, lr=5e-3)
    schedule = mx.LRSchedule(warmup="20 steps")
    *_, last = mx.Trainer(world, plan, model, optimizer, lr_schedule=schedule, eval_iters=40, log_interval=0).run()
    return last.evaluations["valid"].loss


if __name__ == "__main__":
    text = mx.Corpus(sys.argv[1])
    if "--train" in sys.argv:
        this_world = mx.initialize(mx.Layout(32), cpu=True)
        for order in ("documents", "tokens"):
            losses = [validation_loss(this_world, text, order, seed) for seed in SEEDS]
            print(f"{order}: validation losses {np.round(losses, 3)}, mean {statistics.mean(losses):.3f}")
    else:
        padding(text)
        with tempfile.TemporaryDirectory() as scratch:
            first_batch(scratch)
