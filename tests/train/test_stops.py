import os
import resource
import signal
from pathlib import Path

import pytest

import megatron_ext as mx
from megatron_ext import signals
from megatron_ext.files import locked
from megatron_ext.testing import run_on_ranks
from tests.helpers import column, pretrain, random_documents, write_corpus
from tests.mcore.oracle import MODEL


def train(corpus, after_step=None, prepare=None, **options):
    world = mx.initialize(mx.Layout())
    changes = prepare(world) if prepare else {}
    data = mx.GPTDataset(mx.Corpus(changes.get("corpus", corpus)), 16, seed=changes.get("seed", 1))
    model = mx.build_gpt(world, **MODEL)
    plan = mx.Plan(data, mx.BatchSchedule.constant(6), "4 steps")
    trainer = mx.Trainer(world, plan, model, mx.build_optimizer(model, lr=0.01), directory="run", **options)
    for result in trainer.run():
        if after_step:
            after_step(trainer, result.step, world.rank)
    return trainer.step, trainer.stopped, signals.state.status


def checkpoints():
    return sorted(path.name for path in Path("run/checkpoints").iterdir())


@pytest.mark.parametrize(
    ("request_", "status"),
    [(lambda _: os.kill(os.getpid(), signal.SIGUSR1), 75), (lambda trainer: trainer.request_stop(), 0)],
)
def test_one_rank_stops_all_at_one_step(corpus, request_, status):
    results = run_on_ranks(train, 2, corpus, lambda trainer, step, rank: (step, rank) == (3, 1) and request_(trainer))
    assert (results, checkpoints()) == ([(3, True, status)] * 2, ["step_00000003"])
    assert column("run", "consumed_samples")[-1] == 18, "workers have read further, and that does not count"


def test_a_time_budget(corpus):
    assert run_on_ranks(lambda: train(corpus, exit_duration_in_mins=1e-6), 2) == [(1, True, 75)] * 2


def test_a_full_disk_on_one_rank_leaves_the_earlier_checkpoint_and_prunes_nothing(corpus):
    def fill(trainer, step, rank):
        if (step, rank) == (1, 0):
            resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))

    def run():
        with pytest.raises(mx.TrainingError, match=r"step 2 was not saved.*(full disk|File too large)"):
            train(corpus, fill, save_interval=1, keep_checkpoints=1)

    run_on_ranks(run, 2)
    assert checkpoints() == ["step_00000001"]
    run_on_ranks(train, 1, corpus)
    assert column("run", "consumed_samples") == [6, 12, 18, 24]


def test_two_jobs_cannot_share_a_run_folder(corpus):
    Path("run").mkdir()
    with locked(Path("run/.lock"), None), pytest.raises(mx.ResumeError, match="another job"):
        pretrain(2, corpus, "run")
    assert os.listdir("run") == []


@pytest.mark.parametrize(
    ("change", "cause"), [({"corpus": "other"}, "corpus 0 of train"), ({"seed": 2}, "settings of source 0")]
)
def test_a_rank_that_differs_is_named(corpus, change, cause):
    write_corpus("other", random_documents(300, seed=1))
    with pytest.raises(mx.ConfigError, match=f"rank 0 on .* differs from rank 1 on .* in (the )?{cause}"):
        run_on_ranks(train, 3, corpus, None, lambda world: change if world.rank == 0 else {})
