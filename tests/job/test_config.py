import json
import os
import shutil
from pathlib import Path

import pytest
import yaml

import megatron_ext as mx
from tests.helpers import column, command, files_in, pretrain

JOB = """
data-path: [1, data/web]
split: 80,20,0
seq-length: 16
vocab-size: 100
num-layers: 1
hidden-size: 16
num-attention-heads: 2
use-rotary-position-embeddings: true
lr: 1e-3
lr-decay-style: constant
train-tokens: 1M
eval-iters: 1
num-workers: 0
"""


def test_a_run_stores_a_configuration_that_goes_on_from_anywhere_on_any_layout(corpus, tmp_path):
    shutil.copytree(corpus.parent, "data")
    Path("job.yaml").write_text(JOB)
    pretrain(2, None, "run", base="--config job.yaml --train-iters 4 --exit-interval 2")
    stored = yaml.safe_load(Path("run/config.yaml").read_text())
    assert (stored["lr"], stored["train-iters"], stored["global-batch-size"]) == (1e-3, 4, 2)
    assert stored["position-embedding-type"] == "rope" and "train-tokens" not in stored

    Path("elsewhere").mkdir()
    os.chdir("elsewhere")
    config = tmp_path / "run/config.yaml"
    assert json.loads(command("plan --json --config", config)[1])["samples"] == 8
    before = files_in(tmp_path / "run")
    with pytest.raises(mx.ResumeError, match="seed"):
        pretrain(1, None, tmp_path / "run", "--seed 2 --config", config, base="")
    assert files_in(tmp_path / "run") == before

    pretrain(1, None, tmp_path / "run", "--lr 5e-4 --config", config, base="")
    assert column(tmp_path / "run", "consumed_samples") == [2, 4, 6, 8]
    assert column(tmp_path / "run", "lr") == [1e-3, 1e-3, 5e-4, 5e-4]
    assert yaml.safe_load(config.read_text()) == stored | {"lr": 5e-4}
    assert yaml.safe_load((tmp_path / "run/earlier/config-1.yaml").read_text()) == stored


def test_a_users_own_file_in_the_run_folder_stays(corpus):
    shutil.copytree(corpus.parent, "data")
    Path("run").mkdir()
    Path("run/config.yaml").write_text(JOB)
    pretrain(1, None, "run", base="--config run/config.yaml --train-iters 1")
    assert Path("run/config.yaml").read_text() == JOB
    assert yaml.safe_load(Path("run/config.resolved.yaml").read_text())["train-iters"] == 1
