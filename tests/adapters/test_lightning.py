import argparse
import json
import runpy
import sys
from pathlib import Path

import lightning
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.strategies import DeepSpeedStrategy, SingleDeviceStrategy

import megatron_ext as mx
from megatron_ext.testing import run_on_ranks
from tests.helpers import ROOT


class Recorder(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight, self.trained, self.validated = torch.nn.Parameter(torch.ones(1)), [], []

    def training_step(self, batch):
        self.trained += [(self.global_step, self.current_epoch, item) for item in batch["n"].tolist()]
        return self.weight.sum()

    def validation_step(self, batch):
        self.validated += batch["n"][~batch.get("is_padding", torch.zeros(len(batch["n"]), dtype=bool))].tolist()
        self.log("seen", 1.0, sync_dist=True, batch_size=len(batch["n"]))

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


def fit(steps, resume=None, folder="saved", validation=5, consumed_in_model=None, **options):
    """A global batch of 4, and an epoch of 5 steps."""
    from lightning.pytorch.plugins.environments import TorchElasticEnvironment

    ranks, model = torch.distributed.get_world_size(), Recorder()
    model.consumed_samples = consumed_in_model
    data = mx.DataModule(
        [{"n": n} for n in range(22)],
        [{"n": n} for n in range(validation)],
        train_batch_size=2,
        validation_batch_size=2,
        **options,
    )
    trainer = lightning.Trainer(
        accelerator="cpu",
        devices=ranks,
        strategy="ddp",
        plugins=[TorchElasticEnvironment()],
        accumulate_grad_batches=2 // ranks,
        max_steps=steps,
        callbacks=[ModelCheckpoint(folder, "{step}", every_n_train_steps=1, save_top_k=-1)],
        num_sanity_val_steps=0,
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    trainer.fit(model, datamodule=data, ckpt_path=resume)
    return model.trained, model.validated


def on_ranks(ranks, *args, **options):
    trained, validated = zip(*run_on_ranks(lambda: fit(*args, **options), ranks), strict=True)
    return sorted(item for each in trained for item in each), sorted(item for each in validated for item in each)


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    folder = tmp_path_factory.mktemp("lightning")
    return folder, *on_ranks(2, 12, folder=folder, num_workers=1)


def test_epochs_and_evaluation_neither_repeat_nor_drop(unbroken):
    _, trained, validated = unbroken
    first, second = ([item for _, epoch, item in trained if epoch == n] for n in (0, 1))
    assert len(set(first)) == len(set(second)) == 20 and first != second
    assert validated == sorted([*range(5)] * 2)
    assert on_ranks(2, 5, validation=1)[1] == [0]


@pytest.mark.parametrize(("ranks", "step"), [(2, 3), (1, 7), (2, 5)])
def test_a_resume_sees_the_samples_of_an_unbroken_run(unbroken, ranks, step):
    folder, trained, _ = unbroken
    assert on_ranks(ranks, 12, folder / f"step={step}.ckpt")[0] == [each for each in trained if each[0] >= step]


@pytest.mark.parametrize(("in_model", "first_step"), [(None, 3), (4, 1)])
def test_a_checkpoint_without_our_count(unbroken, in_model, first_step):
    folder, trained, _ = unbroken
    checkpoint = torch.load(folder / "step=3.ckpt")
    assert checkpoint.pop("DataModule")["consumed_samples"] == 12
    torch.save(checkpoint, "old.ckpt")
    seen = on_ranks(2, 4, "old.ckpt", consumed_in_model=in_model)[0]
    assert [item for *_, item in seen] == [item for step, _, item in trained if step == first_step]


def test_the_data_parallel_rank_is_used_and_the_datasets_own_collate():
    class Data(list):
        collate_fn = staticmethod(tuple)

    def batches():
        mx.initialize(mx.Layout(tensor=2))
        return list(mx.DataModule(Data(range(4)), train_batch_size=2, sampler="sequential").train_dataloader())

    assert run_on_ranks(batches, 4) == [[(0, 1)], [(0, 1)], [(2, 3)], [(2, 3)]]


def test_files_names_flags_and_the_example(tmp_path, monkeypatch, capsys):
    import datasets

    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    Path("set").mkdir()
    for name in ("train", "test"):
        Path(f"set/{name}.jsonl").write_text("".join(json.dumps({"x": n, "y": 3 * n}) + "\n" for n in range(64)))
    parser = mx.DataModule.add_arguments(argparse.ArgumentParser())
    for flags in (
        "--dataset-name set --test-split test",
        "--train-file set/train.jsonl --test-file set/test.jsonl --file-type json",
    ):
        data = mx.DataModule.from_arguments(
            parser.parse_args([*flags.split(), "--test-batch-size", "32"]), collate_fn=len
        )
        data.prepare_data(), data.setup()
        assert (list(data.test_dataloader()), data.val_dataloader(), len(data.train_dataloader())) == ([32, 32], [], 8)
    with pytest.raises(mx.ConfigError, match="no split 'dev'"):
        mx.DataModule(dataset_name="set", validation_split="dev").setup()
    for steps in (2, 5):
        monkeypatch.setattr(sys, "argv", ["example", "--train-file", "set/train.jsonl", "--steps", str(steps)])
        runpy.run_path(str(ROOT / "examples/lightning_resume.py"), run_name="__main__")
        assert f"{8 * steps} samples consumed" in capsys.readouterr().out


QUIET = {"accelerator": "cpu", "logger": False, "enable_progress_bar": False, "enable_model_summary": False}


def alone(resume=None, data=None, **options):
    model, data = Recorder(), data or mx.DataModule([{"n": n} for n in range(24)], [{"n": 0}], train_batch_size=2)
    lightning.Trainer(**QUIET, **options).fit(model, datamodule=data, ckpt_path=resume)
    return [item for *_, item in model.trained]


def test_stops_in_the_middle_of_an_accumulation():
    options = {"accumulate_grad_batches": 3, "val_check_interval": 4, "max_epochs": 1}
    order = alone(callbacks=[ModelCheckpoint("saved", "{step}", save_top_k=-1)], **options)
    assert alone("saved/step=1.ckpt", **options) == order[8:]
    assert alone(accumulate_grad_batches=3, limit_train_batches=5, max_epochs=2) == order[:20]


def test_a_reused_module_begins_anew_and_a_changed_one_is_refused():
    data = mx.DataModule([{"n": n} for n in range(24)], train_batch_size=2)
    saving = {"callbacks": [ModelCheckpoint("saved", "{step}", every_n_train_steps=3)]}
    assert alone(data=data, max_steps=3, **saving) == alone(data=data, max_steps=3)
    with pytest.raises(mx.ResumeError, match="seed"):
        alone("saved/step=3.ckpt", mx.DataModule(data.train, train_batch_size=2, seed=1), max_steps=5)


def test_a_logged_mean_is_exact_with_unequal_shares():
    def validate():
        from lightning.pytorch.plugins.environments import TorchElasticEnvironment

        class Mean(Recorder):
            def validation_step(self, batch):
                self.log("mean", batch.float().mean(), sync_dist=True, batch_size=len(batch))

        trainer = lightning.Trainer(**QUIET, devices=2, strategy="ddp", plugins=[TorchElasticEnvironment()])
        data = mx.DataModule(None, [100, 110, 120, 130, 140], validation_batch_size=2)
        return trainer.validate(Mean(), datamodule=data, verbose=False)[0]["mean"]

    assert run_on_ranks(validate, 2) == [pytest.approx(120)] * 2


def test_the_stored_state_keeps_its_keys(unbroken):
    folder, _, _ = unbroken
    assert torch.load(folder / "step=3.ckpt")["DataModule"] == {
        "version": 1,
        "consumed_samples": 12,
        "order": {"samples": 22, "sampler": "random", "seed": 1234},
        "round": 4,
        "global_batch_size": 4,
    }


def test_every_flag_has_help():
    parser = mx.DataModule.add_arguments(argparse.ArgumentParser(add_help=False))
    assert len(parser._actions) == 15
    assert [action.dest for action in parser._actions if not action.help] == []


class Estimating(Recorder):
    def configure_optimizers(self):
        self.estimate = self.trainer.estimated_stepping_batches
        return super().configure_optimizers()


class RestoresLate(SingleDeviceStrategy):
    """Does with the loader what the DeepSpeed strategy does, by that strategy's own code."""

    restore_checkpoint_after_setup = True

    def setup(self, trainer):
        self.batch_size = DeepSpeedStrategy._auto_select_batch_size(self)
        super().setup(trainer)


def estimating_fit(resume=None, batch_size=4, num_workers=0, steps=8, **options):
    """An epoch of 6 steps of 4 samples."""
    model = Estimating()
    data = mx.DataModule(
        [{"n": n} for n in range(24)], train_batch_size=batch_size, sampler="sequential", num_workers=num_workers
    )
    trainer = lightning.Trainer(
        **QUIET,
        max_steps=steps,
        max_epochs=2,
        accumulate_grad_batches=4 // batch_size,
        callbacks=[ModelCheckpoint("later" if resume else "saved", "{step}", every_n_train_steps=3, save_top_k=-1)],
        **options,
    )
    trainer.fit(model, datamodule=data, ckpt_path=resume)
    assert (model.estimate, data.consumed_samples) == (steps, 4 * steps)
    return model.trained


@pytest.mark.parametrize(("batch_size", "num_workers"), [(4, 0), (4, 1), (2, 0)])
@pytest.mark.parametrize("late", [False, True])
def test_a_loader_that_is_made_before_the_restore_resumes(late, batch_size, num_workers):
    unbroken = estimating_fit()
    assert unbroken[12] == (3, 0, 12)
    for step, steps in [(3, 8), (6, 8), (3, 3)]:
        strategy = RestoresLate() if late else "auto"
        resumed = estimating_fit(f"saved/step={step}.ckpt", batch_size, num_workers, steps, strategy=strategy)
        assert resumed == unbroken[4 * step : 4 * steps]
        assert not late or strategy.batch_size == batch_size


def test_a_refusal_is_not_lost_with_an_early_loader():
    estimating_fit()
    data = mx.DataModule([{"n": n} for n in range(24)], train_batch_size=4)
    with pytest.raises(mx.ResumeError, match="sequential"):
        lightning.Trainer(**QUIET, max_epochs=2).fit(Estimating(), datamodule=data, ckpt_path="saved/step=3.ckpt")


def test_lightning_2_4_is_refused_where_it_would_step_too_early(monkeypatch):
    monkeypatch.setattr(lightning, "__version__", "2.4.0")
    estimating_fit(batch_size=2)
    with pytest.raises(mx.ResumeError, match=r"Lightning 2\.4\.0 .* Upgrade to Lightning 2\.5"):
        estimating_fit("saved/step=3.ckpt", batch_size=2)
    assert estimating_fit("saved/step=3.ckpt")[0] == (3, 0, 12)


def test_a_file_may_lie_in_the_home_folder(tmp_path, monkeypatch):
    import datasets

    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setenv("HOME", str(tmp_path))
    Path("train.jsonl").write_text('{"n": 7}\n')
    data = mx.DataModule(train_file="~/train.jsonl")
    data.setup()
    assert list(data.datasets["train"]) == [{"n": 7}]
