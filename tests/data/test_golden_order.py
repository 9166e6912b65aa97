"""Users' checkpoints depend on these values. If one fails, the code is wrong: a new order needs a new version."""

import hashlib
import json

import numpy as np
from torch.utils.data import DataLoader

import megatron_ext as mx
from megatron_ext.data.permutation import ORDER_VERSION, derive, permute
from tests.helpers import ROOT, counting_corpus

GOLDEN = ROOT / "tests/fixtures/order_v1.json"


def vectors():
    found = {
        f"permute {size}": permute(np.arange(8), size, derive(1, 2)).tolist() for size in (8, 1024, 1025, 2**40 + 3)
    }
    datasets = {}
    for documents in (50, 4096, 4097, 30_000):
        corpus = counting_corpus(f"c{documents}", np.arange(documents) * 7919 % 23)
        for shuffle in ("documents", "samples"):
            datasets[f"{shuffle} {documents}"] = mx.GPTDataset(corpus, 16, seed=1234, shuffle=shuffle)
    stages = {"0 samples": dict(zip(datasets, [0.3, 0.1, 0.1, 7, 1e-3, 2, 2, 1 / 3], strict=True))}
    stages |= {"100 samples": "tokens", "200 samples": "temperature:3", "300 samples": "neox"}
    for name, data in {**datasets, "blend": mx.Blend(datasets, stages)}.items():
        rows = data.take([*range(400), *range(2**40, 2**40 + 20)])
        found[name] = [rows[:4, 0].tolist(), hashlib.sha256(rows.astype("<i8").tobytes()).hexdigest()[:16]]
    found["cyclic"] = [
        batch.tolist()
        for batch in mx.add_megatron_sampler(DataLoader(range(10)), 4, 4, dataloader_type="cyclic", consumed_samples=12)
    ]
    return found


def test_the_order_is_that_of_version_1():
    assert ORDER_VERSION == 1
    assert vectors() == json.loads(GOLDEN.read_text())
