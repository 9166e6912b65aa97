"""A very small run from Python, for tests of the ways in which a run begins and ends."""

import contextlib
import io
import os
from pathlib import Path

import megatron_ext as mx
from megatron_ext.testing import run_on_ranks
from tests.mcore.oracle import MODEL


def make_trainer(corpus, steps=4, *, world=None, model=None, sets=None, lr=0.01, mode="mmap", **options):
    """`sets` has the corpora of the plan's `valid` and `test`."""
    world = world or mx.initialize(mx.Layout(micro_batch_size=2))

    def data(prefix):
        return mx.GPTDataset(mx.Corpus(prefix, mode=mode), 16)

    held_out = {name: data(prefix) for name, prefix in (sets or {}).items()}
    plan = mx.Plan(data(corpus), mx.BatchSchedule.constant(4), f"{steps} steps", **held_out)
    chunks = mx.build_gpt(world, **MODEL | {"num_layers": 1} | (model or {}))
    options = {"directory": "run", "num_workers": 0, "eval_iters": 1} | options
    return mx.Trainer(world, plan, chunks, mx.build_optimizer(chunks, lr=lr), **options)


def run_to_end(trainer, after_step=None):
    """Returns what was printed."""
    with contextlib.redirect_stdout(io.StringIO()) as output, contextlib.redirect_stderr(output):
        for result in trainer.run():
            if after_step:
                after_step(trainer, result.step)
    return output.getvalue()


def train(corpus, steps=4, *, ranks=1, after_step=None, **options):
    """On real ranks. Returns what rank 0 printed."""
    return run_on_ranks(lambda: run_to_end(make_trainer(corpus, steps, **options), after_step), ranks)[0]


def checkpoints(folder="run"):
    return [name.removeprefix("step_").lstrip("0") for name in sorted(os.listdir(Path(folder, "checkpoints")))]
