"""Saves that are written while training goes on. A disk is made slow or full by replacing `os.fsync`."""

import errno
import os
import signal
import threading
import time
from pathlib import Path

import pytest

import megatron_ext as mx
from megatron_ext.testing import run_on_ranks
from tests.helpers import column
from tests.train.support import checkpoints, make_trainer, run_to_end, train

ASYNC = {"async_save": True, "save_interval": 2, "model": {"bf16": True, "use_distributed_optimizer": True}}


def before_syncing(step, action):
    """Call `action` on the thread that writes this rank's share of that step."""
    real = os.fsync

    def fsync(descriptor):
        path = os.readlink(f"/proc/self/fd/{descriptor}")
        if f"step_{step:08}.partial" in path and path.endswith(".distcp"):
            action()
        real(descriptor)

    os.fsync = fsync


@pytest.fixture(scope="module")
def unbroken(corpus, tmp_path_factory):
    folder = tmp_path_factory.mktemp("unbroken")
    train(corpus, 6, ranks=2, model=ASYNC["model"], directory=folder)
    return column(folder)


def test_training_goes_on_and_the_checkpoint_is_that_of_its_step(corpus, unbroken):
    def run():
        from megatron_ext.mcore.checkpoint.writer import TensorWriter

        may_write = threading.Event()
        real = TensorWriter.write_share
        TensorWriter.write_share = lambda *arguments: may_write.wait(60) and real(*arguments)
        seen = {}

        def after_step(trainer, step):
            if step > 1:
                seen[step] = checkpoints()
            trainer.world.any_rank(False)
            if step == 3 or trainer.world.rank == 0:
                may_write.set()

        run_to_end(make_trainer(corpus, 6, **ASYNC), after_step)
        return seen

    seen = run_on_ranks(run, 2)[0]
    assert seen[3] == ["2.partial"], "it is not published before the last rank has written"
    assert checkpoints() == ["2", "4", "6"]
    train(corpus, 6, ranks=2, model=ASYNC["model"], directory="branch", load="run/checkpoints/step_00000002")
    assert column("run") == unbroken and column("branch") == unbroken[2:]


@pytest.mark.parametrize("async_save", [True, False])
@pytest.mark.slow
def test_a_stop_waits_for_a_save_that_outlasts_the_time_out(corpus, async_save):
    def run():
        world = mx.initialize(mx.Layout(micro_batch_size=2), timeout_minutes=5 / 60)
        if world.rank == 1:
            before_syncing(2, lambda: time.sleep(6))
        trainer = make_trainer(corpus, 6, world=world, **ASYNC | {"async_save": async_save}, keep_checkpoints=2)
        run_to_end(trainer, lambda _, step: step == 3 and os.kill(os.getpid(), signal.SIGUSR1))

    run_on_ranks(run, 2)
    assert checkpoints() == ["2", "3"]


def test_a_failed_write_ends_the_run_with_its_cause(corpus, unbroken):
    def fail():
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    def run():
        trainer = make_trainer(corpus, 6, **ASYNC)
        if trainer.world.rank == 1:
            before_syncing(4, fail)
        with pytest.raises(mx.TrainingError, match=r"step 4 was not saved.*rank 1.*No space left.*__1_0.distcp"):
            run_to_end(trainer)
        return trainer.step

    last_step, _ = run_on_ranks(run, 2)
    assert checkpoints() == ["2", str(last_step)], "the steps since then are saved before the run fails"
    train(corpus, 6, ranks=2, **ASYNC)
    assert column("run") == unbroken


def test_a_kill_during_a_save_loses_no_published_checkpoint(corpus, unbroken):
    def run():
        trainer = make_trainer(corpus, 6, **ASYNC, keep_checkpoints=1)
        if trainer.world.rank == 1:
            before_syncing(4, lambda: os.kill(os.getpid(), signal.SIGKILL))
        run_to_end(trainer)

    with pytest.raises(Exception, match="rank 1"):
        run_on_ranks(run, 2)
    assert checkpoints() == ["2", "4.partial"]
    train(corpus, 6, ranks=2, **ASYNC)
    assert column("run") == unbroken


def test_leaving_the_loop_finishes_the_save_in_flight(corpus):
    def run():
        before_syncing(2, lambda: time.sleep(0.5))
        for result in make_trainer(corpus, 6, **ASYNC).run():
            if result.step == 2:
                break
        return Path("run/checkpoints/step_00000002").exists()

    assert run_on_ranks(run, 2) == [True, True]


def test_a_disk_that_never_answers_is_no_hang(corpus):
    def run():
        from megatron_ext import background

        background.STALL_MINUTES = 0
        before_syncing(2, threading.Event().wait)
        world = mx.initialize(mx.Layout(micro_batch_size=2), timeout_minutes=0.05)
        with pytest.raises(mx.TrainingError, match="has not answered"):
            run_to_end(make_trainer(corpus, 2, world=world))

    run_on_ranks(run, 1)
