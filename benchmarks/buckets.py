"""One rank's loader on an S3 server with 30 ms added to each request: python -m benchmarks.buckets

It needs SeaweedFS. The server, the relay that adds the delay and the loader share this machine's cores.
"""

import os
import tempfile
import time

import megatron_ext as mx
from benchmarks.data import LENGTH, write
from tests.buckets.server import serving

BATCH = 16
STEPS = 40


def tokens_per_second(world: mx.World, prefix: str, **options: str) -> float:
    """From opening the corpus to the last of some steps, in a plan that has many more."""
    started = time.perf_counter()
    plan = mx.Plan(mx.GPTDataset(mx.Corpus(prefix), LENGTH, **options), mx.BatchSchedule.constant(BATCH), "1 epochs")
    loaders = mx.build_loaders(world, plan)
    for _ in range(STEPS * BATCH):
        next(loaders.train)
    seconds = time.perf_counter() - started
    loaders.close()
    return STEPS * BATCH * LENGTH / seconds


def main() -> None:
    world = mx.initialize(mx.Layout(), cpu=True)
    with tempfile.TemporaryDirectory() as folder, serving(folder) as bucket:
        os.environ.update(bucket.environment)
        local = write(f"{folder}/web", 60_000, median=500)
        url = bucket.put_corpus(local, "web")
        bucket.relay.delay = 0.03
        for options in ({}, {"packing": "best-fit"}, {"shuffle": "samples"}):
            bucket.relay.bytes = 0
            speed = tokens_per_second(world, url, **options)
            fetched = bucket.relay.bytes / (2 * STEPS * BATCH * LENGTH)
            print(
                f"{options}: {speed:,.0f} tokens/s, {speed / tokens_per_second(world, local, **options):.3f} of the "
                f"speed from local files; {fetched:.2f} times the bytes trained on, with headers"
            )


if __name__ == "__main__":
    main()
