import numpy as np
import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import megatron_ext as mx
from megatron_ext.mcore.schedule.forward import gpt_forward_step
from megatron_ext.testing import run_on_ranks
from tests.corpus.test_loss_masks import masked_corpus
from tests.helpers import TINY, column, command, pretrain
from tests.mcore.oracle import MODEL

JOB = f"{TINY} --global-batch-size 8 --train-iters 3 --split 100,0,0"


def flat(folder):
    return {
        (step, name, key): value
        for step, row in enumerate(column(folder, "sources"))
        for name in row
        for key, value in row[name].items()
    }


@pytest.mark.slow
def test_source_losses_add_up_and_are_those_of_one_process_on_any_layout(corpus):
    masked_corpus()
    data = ["5", corpus, "3", "chat"]
    pretrain(1, data, "one", "--tensorboard-dir board", base=JOB)
    for row, loss in zip(column("one", "sources"), column("one"), strict=True):
        assert row["web"]["tokens"] == 5 * 16 and 0 < row["chat"]["tokens"] < 3 * 16
        losses, tokens = ([source[key] for source in row.values()] for key in ("loss", "tokens"))
        assert np.average(losses, weights=tokens) == pytest.approx(loss, rel=1e-6)
    layouts = {
        "tp-pp": "--tensor-model-parallel-size 2 --pipeline-model-parallel-size 2 --micro-batch-size 2",
        "dp": "--micro-batch-size 2",
        "interleaved": "--pipeline-model-parallel-size 2 --num-layers-per-virtual-pipeline-stage 1",
        "cp": "--context-parallel-size 4",
    }
    for name, flags in layouts.items():
        pretrain(4, data, name, flags, base=JOB)
        assert flat(name) == pytest.approx(flat("one"), abs=1e-5)
    shown = EventAccumulator("board").Reload().Scalars("source_loss/chat")
    assert [event.value for event in shown] == pytest.approx([row["chat"]["loss"] for row in column("one", "sources")])
    assert command("report one dp --output both.svg")[0] == 0 and "dp: chat" in open("both.svg").read()  # noqa: SIM115


@pytest.mark.parametrize(("size", "factor", "has_sources"), [(1, 2, True), (2, 1, True), (2, 2, False)])
def test_a_sources_loss_is_that_of_its_samples_or_is_left_out(corpus, size, factor, has_sources):
    chat = masked_corpus()

    def run():
        def forward_step(batches, model):
            output, loss_func = gpt_forward_step(batches, model)
            return output, lambda losses: loss_func(factor * losses)

        sources = {"web": mx.GPTDataset(mx.Corpus(corpus), 16), "chat": mx.GPTDataset(chat, 16, packing="stream")}
        plan = mx.Plan(mx.Blend(sources, {"web": 1, "chat": 1}), mx.BatchSchedule.constant(4), "1 steps")
        world = mx.initialize(mx.Layout(size))
        model = mx.build_gpt(world, **MODEL)
        expected = {}
        for name, source in sources.items():
            with torch.no_grad():
                output, loss_func = gpt_forward_step(
                    iter([torch.utils.data.default_collate(source.samples([0, 1]))]), model[0]
                )
            total, tokens, _ = loss_func(output)
            expected[name] = (pytest.approx(factor * (total / tokens).item()), tokens.item())
        (result,) = mx.Trainer(world, plan, model, mx.build_optimizer(model, lr=0.1), forward_step=forward_step).run()
        assert result.sources == (expected if has_sources else {})

    run_on_ranks(run, 1)
