import contextlib
import io
import runpy
import sys

import pytest
import torch

import megatron_ext as mx
from megatron_ext.testing import run_on_ranks
from tests.helpers import ROOT, column, words, write_corpus


def test_the_example_trains_and_resumes_and_names_no_back_end(corpus):
    def run(folder):
        sys.argv = words(ROOT / "examples/own_model.py", corpus, folder)
        with contextlib.redirect_stdout(io.StringIO()) as output:
            runpy.run_path(sys.argv[0], run_name="__main__")
        return output.getvalue()

    output = run_on_ranks(run, 2, "run")[0]
    assert "own RecurrentModel (optimizer from torch)" in output
    assert "back end" not in output and "Transformer Engine" not in output
    run_on_ranks(run, 1, "run")
    for _ in range(2):
        run_on_ranks(run, 2, "again")
    assert len(column("run")) == 20 and column("run")[-1] < column("run")[0] - 0.3
    assert column("run") == pytest.approx(column("again"), abs=1e-4)


def plain_module():
    from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig
    from megatron.core.transformer import TransformerConfig

    config = TransformerConfig(num_layers=2, hidden_size=8, num_attention_heads=1)
    return DistributedDataParallel(config, DistributedDataParallelConfig(), torch.nn.Embedding(100, 100))


def forward_step(data_iterator, model):
    batch = next(data_iterator)

    def loss_func(logits):
        return torch.nn.functional.cross_entropy(logits.transpose(1, 2), batch["labels"]), {}

    return model(batch["tokens"]), loss_func


def test_a_plain_module_trains_and_is_told_what_more_would_need():
    write_corpus("counting", [list(range(10))] * 100)

    def run():
        plan = mx.Plan(mx.GPTDataset(mx.Corpus("counting"), 16), mx.BatchSchedule.constant(4), "8 steps")
        world, model = mx.initialize(mx.Layout()), plain_module()
        parts = (world, plan, model, mx.build_optimizer(model, lr=0.2))
        with pytest.raises(mx.ConfigError, match="Embedding.sharded_state_dict. Derive"):
            mx.Trainer(*parts, forward_step=forward_step, directory="run")
        with pytest.raises(mx.ConfigError, match="Give a forward_step"):
            list(mx.Trainer(*parts, num_workers=0).run())
        losses = [result.loss for result in mx.Trainer(*parts, forward_step=forward_step, num_workers=0).run()]
        world = mx.initialize(mx.Layout(pipeline=2))
        with pytest.raises(mx.ConfigError, match="needs a method set_input_tensor.*pre_process.*post_process"):
            mx.PipelineScheduler(world, plain_module(), forward_step)
        return losses

    losses = run_on_ranks(run, 2)[0]
    assert len(losses) == 8 and losses[-1] < losses[0] / 2
