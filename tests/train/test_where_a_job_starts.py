"""Going back, branching, and the flags that act once, each across a restart."""

import json
import math
import shutil
from pathlib import Path

import pytest

import megatron_ext as mx
from megatron_ext import cli
from megatron_ext.runfolder.manifest import FileRecord
from megatron_ext.testing import run_on_ranks
from tests.helpers import TINY, column, command, pretrain, random_documents, records, words, write_corpus
from tests.train.support import checkpoints, make_trainer, train
from tests.train.test_rollback import skipped, with_faults

MODEL = f"{TINY} --num-layers 1 --train-iters 12 --save-interval 2 --lr-decay-style constant"
JOB = f"{MODEL} --global-batch-size 4"


@pytest.fixture(autouse=True)
def _corpora(_work_in_a_scratch_folder):
    for seed, name in enumerate(("web", "code", "math")):
        write_corpus(name, random_documents(200, seed))


def resume(folder, *flags):
    return pretrain(1, None, folder, f"--config {folder}/config.yaml", *flags, base="")


def test_going_back_with_another_length_puts_a_stage_where_a_new_folder_would():
    job = f"{MODEL} --step-batch-size-schedule 0:2 512:4 --position-embedding-type rope --train-iters 18"
    pretrain(1, "web", "run", base=job)
    changes = ["--ckpt-step 4 --seq-length 32", ["--data-stage", "14 steps", "code"]]
    pretrain(1, "web", "new", "--load run", *changes, base=job)
    for stop in (16, 99):
        pretrain(1, "web", "run", *changes, "--exit-interval", stop, base=job)
    assert [row["step"] for row in records("run") if "code" in row["sources"]] == [15, 16, 17, 18]
    assert column("run")[4:] == column("new")


def test_a_branch_that_once_went_back_resumes_from_its_configuration():
    pretrain(1, "web", "run", "--exit-interval 4", base=JOB)
    pretrain(1, "web", "branch", "--load run --ckpt-step 2 --exit-interval 8", base=JOB)
    assert "run/checkpoints/step_00000002" in Path("branch/config.yaml").read_text()
    assert "step 6, 24 samples" in resume("branch", "--ckpt-step 6 --exit-interval 10")
    assert "step 10, 40 samples" in resume("branch", "--lr 0.001")


def test_a_fine_tune_resumes_without_its_journal():
    pretrain(1, "web", "run", "--exit-interval 4", base=JOB)
    flags = "--load run --ckpt-step 2 --finetune --exit-interval 4"
    pretrain(1, "code", "tuned", flags, base=JOB)
    Path("tuned/journal.json").unlink()
    for step in (4, 8):
        assert f"step {step}, {4 * step} samples" in pretrain(1, "code", "tuned", flags, base=JOB)


def test_no_load_optim_and_allow_plan_change_act_once():
    pretrain(1, "web", "run", "--exit-interval 4", base=JOB)
    for copy in ("stored", "restarted"):
        shutil.copytree("run", copy)
    once = "--no-load-optim --allow-plan-change"
    pretrain(1, "code", "run", once, base=JOB)
    for copy in ("stored", "restarted"):
        assert "is reset" in pretrain(1, "code", copy, once, "--exit-interval 8", base=JOB)
    with pytest.raises(mx.ResumeError, match="the plan changes"):
        resume("stored", "--data-path math")
    resume("stored")
    assert "has acted at step 4" in pretrain(1, "code", "restarted", once, base=JOB)
    assert column("stored") == column("restarted") == column("run")


@pytest.mark.parametrize("order", ["tokens", "documents"])
def test_a_branch_resumes_without_a_corpus_that_only_its_parent_used(order):
    job = f"{JOB} --shuffle {order}"
    pretrain(1, "3 web 2 code", "run", "--exit-interval 4", base=job)
    flags = "--load run --branch"
    pretrain(1, "1 math 1 code", "unbroken", flags, base=job)
    pretrain(1, "1 math 1 code", "branch", flags, "--exit-interval 8", base=job)
    for path in Path().glob("web.*"):
        path.unlink()
    status, output = command("plan --config branch/config.yaml")
    assert status == 0 and "Warning" not in output and "math" in output
    pretrain(1, "1 math 1 code", "branch", flags, base=job)
    assert column("branch", "sources") == column("unbroken", "sources")
    assert Path("branch/run.json").read_text() == Path("unbroken/run.json").read_text()


def test_skips_are_inherited_on_the_same_data_only():
    with_faults(Path("web").absolute(), lambda step, _: math.nan if step == 7 else 1, steps=9, keep_checkpoints=None)
    train("web", 9, directory="same", load="run", load_step=4)
    train("code", 9, directory="other", load="run", load_step=4, branch=True)
    assert skipped("same") == skipped("run") == [6, 7] and skipped("other") == []

    pretrain(1, "web", "told", "--skip-steps 7 --exit-interval 4", base=JOB)
    pretrain(1, "web", "copy", "--load told", base=JOB)
    for stop in (6, 99):
        pretrain(1, "code", "branch", "--load told --branch --exit-interval", stop, base=JOB)
    assert skipped("copy") == [7] and skipped("branch") == []


def test_a_branch_that_spikes_in_its_first_step_rolls_back_to_where_it_left_its_parent():
    train("web", 4, directory="parent")
    with_faults(Path("web").absolute(), lambda step, _: math.nan if step == 5 else 1, steps=8, load="parent")
    (rollback,) = json.loads(command("status run --json")[1])["rollbacks"]
    assert rollback["to_step"] == 4 and skipped() == [5] and checkpoints() == ["8"]


def prune_at_the_first_check(run):
    """As a live run does: the newest checkpoint appears, and the one that is being read goes."""
    older, newer = Path(run, "checkpoints/step_00000002"), Path(run, "checkpoints/step_00000004")
    newer.rename("waiting")
    check = FileRecord.check

    def prune_and_check(record, path):
        if older.exists():
            Path("waiting").rename(newer)
            shutil.rmtree(older)
        check(record, path)

    FileRecord.check = prune_and_check


def test_a_checkpoint_that_is_pruned_while_it_is_read_is_no_damage():
    train("web", 4, directory="live", save_interval=2)
    shutil.copytree("live", "evaluated")

    def job():
        prune_at_the_first_check("live")
        assert [result.step for result in make_trainer("web", 5, load="live").run()] == [5]
        prune_at_the_first_check("evaluated")
        with pytest.raises(mx.ResumeError, match="pruned it. The newest is .*step_00000004"):
            mx.load_model(mx.initialize(mx.Layout()), "evaluated")

    run_on_ranks(job, 1)
    status, output = command("export live/checkpoints/step_00000002 --to out")
    assert status == 2 and "The newest is" in output and "damaged" not in output


def test_a_job_that_was_built_for_an_older_checkpoint_sets_none_aside():
    def job():
        options = cli.parse("pretrain", words(JOB, "--data-path web --save run --exit-interval 2"))
        late = mx.Trainer.from_options(options)
        list(mx.Trainer.from_options(options).run())
        with pytest.raises(mx.ResumeError, match="another job has written"):
            next(late.run())

    run_on_ranks(job, 1)
    assert checkpoints() == ["2"]


def test_a_flag_that_acts_once_stays_in_the_configuration_until_a_checkpoint_holds_its_effect():
    pretrain(1, "web", "run", "--exit-interval 4", base=JOB)
    once = "--load run --no-load-optim --allow-plan-change"
    pretrain(1, "code", "unbroken", once, base=JOB)

    def job():
        options = cli.parse("pretrain", words(JOB, once, "--data-path code --save cut"))
        next(mx.Trainer.from_options(options).run())

    run_on_ranks(job, 1)
    resume("cut")
    assert column("cut") == column("unbroken") and "no-load-optim: false" in Path("cut/config.yaml").read_text()


@pytest.mark.parametrize("file", ["journal.json", "run.json"])
def test_a_checkpoint_loads_although_a_file_beside_it_is_damaged(file):
    train("web", 2)
    Path("run", file).write_text("")
    assert "only the checkpoint's own" in train("web", 3, directory="branch", load="run")
    assert "Warning" not in train("code", 1, directory="tuned", load="run", finetune=True)


def test_a_rollback_may_go_to_step_0():
    class SaveFirst(mx.Callback):
        def on_start(self, trainer):
            trainer.save()
            with pytest.raises(mx.ConfigError, match="save_interval cannot be changed"):
                trainer.save_interval = 5

    options = {"save_interval": 1, "callbacks": [SaveFirst()]}
    with_faults(Path("web").absolute(), lambda step, _: math.nan if step == 2 else 1, steps=3, **options)
    assert skipped() == [1, 2]
