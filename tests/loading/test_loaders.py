import multiprocessing
import subprocess
import sys
from functools import partial

import numpy as np
import pytest
import torch

import megatron_ext as mx
from megatron_ext.testing import run_on_ranks
from tests.helpers import counting_corpus, random_documents, write_corpus


def counting_plan(batch, length="4 steps", **sets):
    """Sample p starts with token 4p."""
    return mx.Plan(mx.GPTDataset(counting_corpus("c", [50] * 10), 4, shuffle="none"), batch, length, **sets)


def drain(layout, plan, **options):
    world, calls, broadcast = mx.initialize(layout), [], torch.distributed.broadcast
    built = []
    loaders = mx.build_loaders(world, lambda: built.append(1) or plan, **options)
    torch.distributed.broadcast = lambda *args: calls.append(1) or broadcast(*args)
    positions = [(batch["tokens"][:, 0] // 4).tolist() for batch in loaders.train if batch]
    flags = (loaders.do_train, loaders.do_valid, loaders.do_test)
    return {"positions": positions, "read": bool(built), "broadcasts": len(calls), "flags": flags}


def test_only_tensor_rank_0_of_the_end_stages_reads_and_each_batch_is_one_broadcast():
    plan = counting_plan(mx.BatchSchedule.constant(4), "2 steps", test=mx.GPTDataset(write_corpus("t", [[1] * 9]), 4))
    results = run_on_ranks(partial(drain, num_workers=0), 6, mx.Layout(2, tensor=2, pipeline=3), plan)
    assert [each["read"] for each in results] == [True, False, False, False, True, False]
    assert [each["broadcasts"] for each in results] == [2, 2, 0, 0, 2, 2]
    assert all(results[rank]["positions"] == [[0, 1], [2, 3], [4, 5], [6, 7]] for rank in (0, 1, 4, 5))
    assert {each["flags"] for each in results} == {(True, False, True)}


@pytest.mark.parametrize("ranks", [1, 2, 4])
def test_a_resume_gives_the_same_batch_on_any_data_parallel_size(ranks):
    plan = counting_plan(mx.BatchSchedule.constant(4))
    results = run_on_ranks(partial(drain, consumed_samples=12, num_workers=2), ranks, mx.Layout(1), plan)
    assert sorted(p for each in results for (p,) in each["positions"]) == [12, 13, 14, 15]


def test_a_ramp_resumed_after_each_step():
    plan = counting_plan(mx.BatchSchedule.from_flags(12, [4, 4, 16]))
    assert ([len(plan.positions(step)) for step in (1, 2, 3, 4)], plan.samples) == ([4, 4, 8, 12], 28)

    def resumes():
        return [drain(mx.Layout(4), plan, consumed_samples=n, num_workers=0) for n in (0, 4, 8, 16, 28)]

    for consumed, result in zip((0, 4, 8, 16, 28), run_on_ranks(resumes, 1)[0], strict=True):
        assert np.ravel(result["positions"]).tolist() == list(range(consumed, 28))
        assert result["flags"][0] == (consumed < 28)


@pytest.mark.parametrize("context", ["fork", "spawn", "forkserver"])
def test_workers_of_every_start_method(context):
    from megatron_ext.loading.batches import Wire
    from megatron_ext.loading.workers import GlobalBatch, Shares, read_ahead

    data = mx.GPTDataset(write_corpus("c", random_documents(50, vocab=65000)), 8)
    shares, batches = Shares(data, 2, 1, 2, None), [GlobalBatch(8, 8, 8)]
    (buffer,) = read_ahead(shares, batches, 1, context, False)
    assert buffer.nbytes == 4 * (8 + 9 * 2)
    tokens = torch.cat([batch["tokens"] for batch in Wire.of(data).unpack(buffer, 4, 2)])
    assert tokens.tolist() == data.take([10, 11, 14, 15])[:, :-1].tolist()
    assert not multiprocessing.active_children()


def test_a_fork_servers_worker_ends_with_its_killed_trainer(corpus):
    script = f"""
import multiprocessing, os, megatron_ext as mx
from megatron_ext.loading.workers import GlobalBatch, Shares, read_ahead
shares = Shares(mx.GPTDataset(mx.Corpus({str(corpus)!r}), 8), 1, 0, 1, None)
next(buffers := read_ahead(shares, [GlobalBatch(0, 1, 1)] * 99, 1, "forkserver", False))
print(len(multiprocessing.active_children()), flush=True)
os.kill(os.getpid(), 9)
"""
    # The pipe closes only once every process that inherited it is gone.
    assert subprocess.run([sys.executable, "-c", script], stdout=subprocess.PIPE, timeout=60).stdout == b"1\n"


def test_any_rank_and_broadcast_flags():
    def ask():
        world = mx.initialize(mx.Layout())
        return (
            world.any_rank(world.rank == 2),
            world.any_rank(False),
            world.broadcast_flags(world.rank == 0, world.rank == 1),
        )

    assert run_on_ranks(ask, 3) == [(True, False, (True, False))] * 3


@pytest.mark.parametrize("failing", [0, 1])
def test_an_error_in_building_data_reaches_every_rank(failing):
    plan = counting_plan(mx.BatchSchedule.constant(2))

    def build():
        world = mx.initialize(mx.Layout(pipeline=2))
        with pytest.raises(mx.CorpusError) as caught:
            mx.build_loaders(world, lambda: mx.Corpus("missing") if world.rank == failing else plan, num_workers=0)
        return str(caught.value)

    assert all("no corpus at" in message for message in run_on_ranks(build, 2))


def test_a_token_beyond_the_vocabulary_is_named_with_or_without_a_sidecar(tmp_path):
    write_corpus("c", [[1] * 9, [2, 500, 2] * 3])
    for cause in ("c holds token 500", "document 1 of c holds token 500"):
        plan = mx.Plan(mx.GPTDataset(mx.Corpus("c"), 4), mx.BatchSchedule.constant(4), "1 step")
        with pytest.raises(mx.CorpusError, match=cause):
            run_on_ranks(partial(drain, vocab_size=100), 1, mx.Layout(), plan)
        (tmp_path / "c.meta.json").unlink(missing_ok=True)


def test_the_cpu_is_never_a_fallback():
    with pytest.raises(mx.ConfigError, match="no CUDA device"):
        run_on_ranks(lambda: mx.initialize(mx.Layout(), cpu=False), 1)
