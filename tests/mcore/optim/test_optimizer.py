import json
import shutil
from pathlib import Path

import pytest
import torch

import megatron_ext as mx
from megatron_ext.testing import run_on_ranks
from tests.helpers import ROOT, column
from tests.mcore.oracle import MODEL, rows

FIXTURES = ROOT / "tests/fixtures/v1"
SMALLEST = {"vocab_size": 257, "make_vocab_size_divisible_by": 2, "max_position_embeddings": 8, "num_layers": 1}
SMALLEST |= {"hidden_size": 4, "num_attention_heads": 2, "hidden_dropout": 0.0, "attention_dropout": 0.0}


def train_with_two_rates(corpus, folder, options, exit_interval=None):
    world = mx.initialize(mx.Layout())
    plan = mx.Plan(mx.GPTDataset(mx.Corpus(corpus), 8), mx.BatchSchedule.constant(2), "6 steps")
    model = mx.build_gpt(world, **SMALLEST, **options)
    optimizer = mx.build_optimizer(model, lr=0.01, decoupled_lr=0.05)
    list(mx.Trainer(world, plan, model, optimizer, directory=folder, exit_interval=exit_interval, num_workers=0).run())


@pytest.mark.parametrize("options", [{}, {"bf16": True}, {"use_distributed_optimizer": True}], ids=str)
def test_a_resume_keeps_each_groups_learning_rate(corpus, options):
    run_on_ranks(train_with_two_rates, 1, corpus, "unbroken", options)
    for _ in range(2):
        run_on_ranks(train_with_two_rates, 1, corpus, "broken", options, 3)
    assert len(column("broken")) == 6 and column("broken") == column("unbroken")


def test_so_does_that_of_a_checkpoint_of_release_0_1_0():
    shutil.copytree(FIXTURES, ".", dirs_exist_ok=True)
    run_on_ranks(train_with_two_rates, 1, "tiny_text_document", "two_rates", {})
    assert column("two_rates") == pytest.approx(json.loads(Path("two_rates_losses.json").read_text()), abs=1e-5)


@torch.no_grad()
def copy_weights(source, target, through_data=False):
    for theirs, ours in zip(source[0].parameters(), target[0].parameters(), strict=True):
        (ours.data if through_data else ours).copy_(theirs)


@pytest.mark.parametrize("distributed", [False, True])
def test_weights_copied_in_after_the_optimizer_was_built_are_trained(corpus, distributed):
    def run():
        world = mx.initialize(mx.Layout())
        plan = mx.Plan(mx.GPTDataset(mx.Corpus(corpus), 16), mx.BatchSchedule.constant(2), "3 steps")

        def build(seed):
            model = mx.build_gpt(world, **MODEL, bf16=True, seed=seed, use_distributed_optimizer=distributed)
            return model, mx.build_optimizer(model, lr=1e-3)

        def losses(model, optimizer):
            return [result.loss for result in mx.Trainer(world, plan, model, optimizer, num_workers=0).run()]

        trained, fresh = build(1), build(2)
        copy_weights(trained[0], fresh[0], through_data=True)
        assert losses(*fresh) == losses(*trained)

        # Later in a run, and in a loop of one's own. One step moves a weight by about the rate.
        other, _ = build(3)
        model, optimizer = fresh
        copy_weights(other, model)
        mx.NonPipelineScheduler(world, model).forward_backward_step(iter(rows()), num_microbatches=1)
        optimizer.step()
        pairs = zip(model[0].parameters(), other[0].parameters(), strict=True)
        assert 0 < max((ours - theirs).abs().max() for ours, theirs in pairs) < 0.01

    run_on_ranks(run, 2)


@pytest.mark.parametrize("distributed", [False, True])
def test_a_step_does_not_count_as_a_write_to_the_model(distributed):
    """Or every step would compare all weights."""

    def run():
        world = mx.initialize(mx.Layout())
        model = mx.build_gpt(world, **MODEL, bf16=True, use_distributed_optimizer=distributed)
        optimizer = mx.build_optimizer(model, lr=1e-3)
        before = [each._version for each in model[0].parameters()]
        mx.NonPipelineScheduler(world, model).forward_backward_step(iter(rows()), num_microbatches=1)
        optimizer.step()
        assert [each._version for each in model[0].parameters()] == before

    run_on_ranks(run, 1)


def test_the_gradient_norm_counts_every_shard():
    def norm(tensor):
        world = mx.initialize(mx.Layout(tensor=tensor, sequence_parallel=tensor > 1))
        # Without initialisation, Megatron leaves the marks off, as it does for Transformer Engine's experts.
        model = mx.build_gpt(world, **MODEL, num_moe_experts=4, perform_initialization=False)
        optimizer = mx.build_optimizer(model, lr=1e-3)
        mx.NonPipelineScheduler(world, model).forward_backward_step(iter(rows()), num_microbatches=2)
        optimizer.prepare_grads()
        return float(optimizer.get_grad_norm())

    assert run_on_ranks(norm, 2, 2) == pytest.approx(run_on_ranks(norm, 1, 1) * 2, rel=1e-5)
