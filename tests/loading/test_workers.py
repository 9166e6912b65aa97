import multiprocessing
import subprocess
import sys

import pytest
import torch

import megatron_ext as mx
from megatron_ext.loading.buffers import BatchBuffer
from megatron_ext.loading.workers import BatchReader, GlobalBatch, Workers
from tests.helpers import random_documents, write_corpus


@pytest.mark.parametrize("start_method", ["fork", "spawn", "forkserver"])
def test_workers_of_every_start_method(start_method):
    data = mx.GPTDataset(write_corpus("c", random_documents(50, vocab=65000)), 8)
    reader = BatchReader({8: data}, micro_batch_size=2, rank=1, ranks=2, vocab_size=None)
    (buffer,) = Workers(1, start_method).read_ahead(reader, [GlobalBatch(8, 8, 8, 8)])
    assert buffer.nbytes == 4 * (8 + 9 * 2)
    tokens = torch.cat([batch["tokens"] for batch in BatchBuffer(4, 8, 2, data.masks).microbatches(buffer, 2)])
    assert tokens.tolist() == data.take([10, 11, 14, 15])[:, :-1].tolist()
    assert not multiprocessing.active_children()


def test_a_fork_servers_worker_ends_with_its_killed_trainer(corpus):
    script = f"""
import multiprocessing, os, megatron_ext as mx
from megatron_ext.loading.workers import BatchReader, GlobalBatch, Workers
reader = BatchReader({{8: mx.GPTDataset(mx.Corpus({str(corpus)!r}), 8)}}, 1, 0, 1, None)
next(buffers := Workers(1, "forkserver").read_ahead(reader, [GlobalBatch(0, 1, 1, 8)] * 99))
print(len(multiprocessing.active_children()), flush=True)
os.kill(os.getpid(), 9)
"""
    # The pipe closes only once every process that inherited it is gone.
    assert subprocess.run([sys.executable, "-c", script], stdout=subprocess.PIPE, timeout=60).stdout == b"1\n"


def test_rows_of_padding_have_no_loss_and_are_one_document_each():
    data = mx.GPTDataset(write_corpus("c", [[1, 2, 3], [4, 5]]), 4, shuffle="none", reset_attention_mask=True)
    buffer = BatchReader({4: data}, 2, 0, 1, None).read(GlobalBatch(0, size=2, samples=1, seq_length=4))
    (batch,) = BatchBuffer(2, 4, 2, data.masks).microbatches(buffer, 2)
    assert batch["loss_mask"].tolist() == [[1, 1, 1, 1], [0, 0, 0, 0]]
    assert batch["cu_seqlens"].tolist() == [[0, 3, 4], [0, 4, 4]]
