import json
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file

import megatron_ext as mx
from megatron_ext.testing import run_on_ranks
from tests.helpers import command, words

LLAMA = """--position-embedding-type rope --normalization RMSNorm --swiglu --disable-bias-linear --ffn-hidden-size 48
    --group-query-attention --num-query-groups 2"""
SHORT = "--seq-length 16 --global-batch-size 4 --train-iters 2 --lr 1e-3 --eval-iters 0 --num-workers 0"


def tensors_in(folder):
    return {name: each for file in Path(folder).glob("*.safetensors") for name, each in load_file(file).items()}


def config_in(folder):
    return json.loads(Path(folder, "config.json").read_text())


def export(*parts):
    status, output = command("export", *parts)
    assert status == 0, output
    return output


def evaluate(*parts, ranks=1):
    """The command's JSON. It gets ranks of its own, as it starts a process group."""
    status, output = run_on_ranks(command, ranks, "evaluate", words(*parts), "--json")[0]
    assert status == 0, output
    return json.loads(output.splitlines()[-1])


@torch.no_grad()
def loss_in_transformers(model, corpus, seq_length):
    """Over consecutive windows of the corpus."""
    tokens = torch.from_numpy(np.concatenate(list(mx.Corpus(corpus))).astype(np.int64))
    total = 0.0
    for start in range(0, len(tokens) - 1, seq_length):
        window = tokens[start : start + seq_length + 1]
        logits = model(window[None, :-1]).logits[0]
        total += torch.nn.functional.cross_entropy(logits.float(), window[1:], reduction="sum").item()
    return total / (len(tokens) - 1)
