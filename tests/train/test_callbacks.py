from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import megatron_ext as mx
from megatron_ext.testing import run_on_ranks
from tests.helpers import column, command, pretrain, records
from tests.train.support import make_trainer, run_to_end


class Recorder(mx.Callback):
    def __init__(self):
        self.calls = []

    def on_start(self, trainer):
        self.calls.append(f"start {trainer.step}")

    def before_step(self, trainer):
        self.calls.append(f"before {trainer.step + 1}")

    def after_step(self, trainer, result):
        total = torch.tensor(float(result.step))
        dist.all_reduce(total)
        trainer.log({"my_score": total})
        self.calls.append(" ".join([f"after {result.step}", *result.evaluations]))

    def after_save(self, trainer, checkpoint):
        self.calls.append(f"saved {checkpoint.name[-1]} {(checkpoint / 'manifest.json').exists()}")

    def on_end(self, trainer):
        trainer.log({"final": 1})
        self.calls.append("end")

    def close(self):
        self.calls.append("close")


def test_callbacks_run_on_all_ranks_and_their_numbers_reach_every_log(corpus):
    def job():
        recorder = Recorder()
        options = {"sets": {"valid": corpus}, "exit_interval": 2, "tensorboard_dir": "board", "log_interval": 1}
        printed = run_to_end(make_trainer(corpus, 3, callbacks=[recorder], **options))
        return recorder.calls, printed

    (first, printed), (second, _) = run_on_ranks(job, 2)
    assert first == second == ["start 0", "before 1", "after 1", "before 2", "after 2", "saved 2 True", "end", "close"]
    assert "step 2 | my_score 4" in printed
    assert run_on_ranks(job, 1)[0][0] == ["start 2", "before 3", "saved 3 True", "after 3 valid", "end", "close"]
    scores = {row["step"]: row["logged"] for row in records("run", "logged") if "my_score" in row["logged"]}
    assert scores == {1: {"my_score": 2}, 2: {"my_score": 4}, 3: {"my_score": 3}}
    assert [each.value for each in EventAccumulator("board").Reload().Scalars("my_score")] == [2, 4, 3]
    assert "3 steps" in command("report run")[1] and "step 3/3" in command("status run")[1]


def test_a_callback_is_closed_after_an_error_and_bad_numbers_are_refused(corpus):
    class Failing(Recorder):
        def after_step(self, trainer, result):
            for values in ({"loss": 1}, {"score": "high"}, {"score": torch.ones(2)}):
                with pytest.raises(mx.ConfigError, match="logged"):
                    trainer.log(values)
            raise KeyError

    def job():
        failing = Failing()
        trainer = make_trainer(corpus, callbacks=[failing], directory=None)
        with pytest.raises(KeyError):
            list(trainer.run())
        with pytest.raises(mx.ConfigError, match="only inside the loop"):
            trainer.log({"late": 1})
        return failing.calls

    assert run_on_ranks(job, 1) == [["start 0", "before 1", "close"]]


def test_from_config_gives_the_recipes_trainer(corpus):
    pretrain(1, corpus, "recipe")

    def job():
        recorder = Recorder()
        list(mx.Trainer.from_config(Path("recipe/config.yaml"), flags=["--save", "run"], callbacks=[recorder]).run())
        return recorder.calls[-2:]

    assert run_on_ranks(job, 1) == [["end", "close"]]
    assert column("run") == column("recipe") and Path("run/config.yaml").exists()


def test_the_short_help_has_the_common_flags_and_the_long_one_all():
    short, long = (command("pretrain", flag)[1] for flag in ("--help", "--help-all"))
    assert "--train-tokens" in short and "--help-all" in short and "--hysteresis" not in short
    assert "--hysteresis" in long and len(short) < len(long) / 4
