"""Weights & Biases only watches. No test here names any host but a loopback port."""

import json
import socket
from pathlib import Path

import pytest

import megatron_ext as mx
from megatron_ext.testing import run_on_ranks
from tests.helpers import TINY, column, pretrain
from tests.train.support import make_trainer

BASE = f"{TINY} --num-layers 1 --global-batch-size 4 --train-iters 4 --eval-iters 0 --wandb-project p"


@pytest.fixture(autouse=True)
def _offline(monkeypatch, tmp_path):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        settings = {"MODE": "offline", "BASE_URL": f"http://127.0.0.1:{closed.getsockname()[1]}", "API_KEY": "0" * 40}
        settings |= {
            "ERROR_REPORTING": "false",
            **dict.fromkeys(("CACHE_DIR", "CONFIG_DIR", "DATA_DIR"), str(tmp_path)),
        }
        for name, value in settings.items():
            monkeypatch.setenv(f"WANDB_{name}", value)
        yield


def records(folder, run_id="*"):
    """After a header of 7 bytes, each record has one of its own, with its length at offset 4."""
    from wandb.proto.wandb_internal_pb2 import Record

    for path in sorted(Path(folder).glob(f"wandb/offline-run-*/run-{run_id}.wandb")):
        data, at = path.read_bytes(), 7
        while at < len(data):
            end = at + 7 + int.from_bytes(data[at + 4 : at + 6], "little")
            yield Record.FromString(data[at + 7 : end])
            at = end


def losses(folder, run_id="*"):
    items = (item for record in records(folder, run_id) for item in record.history.item)
    return [json.loads(item.value_json) for item in items if (item.key or item.nested_key[0]) == "loss"]


def test_each_run_gets_every_step_under_its_own_id_in_a_shared_folder(corpus):
    for run, stop in (("a", 2), ("b", 1), ("a", 4)):
        pretrain(1, corpus, run, "--wandb-save-dir shared --exit-interval", stop, base=BASE)
    for run in "ab":
        assert losses("shared", Path(run, "wandb_run_id.txt").read_text()) == column(run)


@pytest.mark.slow
def test_a_service_that_is_out_of_reach_holds_up_no_step_and_loses_no_number(corpus, monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "online")
    monkeypatch.setenv("WANDB_INIT_TIMEOUT", "3")

    def run():
        trainer = make_trainer(corpus, loggers=[mx.WeightsAndBiases("p")])
        return [bool(list(Path().glob("wandb/offline-run-*"))) for _ in trainer.run()]

    assert not run_on_ranks(run, 1)[0][0], "the first step has waited for the service"
    assert losses(".") == column("run")


def test_a_failed_run_is_marked_so(corpus):
    with pytest.raises(mx.TrainingError):
        pretrain(1, corpus, "run", "--lr 1e30 --clip-grad 0", base=BASE)
    assert [record.exit.exit_code for record in records("run") if record.HasField("exit")] == [1]
