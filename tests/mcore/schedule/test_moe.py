import pytest
import torch

import megatron_ext as mx
from megatron_ext.testing import run_on_ranks
from tests.mcore.oracle import MODEL, in_batches, on_layout, relative_error, rows

MOE = {"num_layers": 2, "num_moe_experts": 4, "moe_aux_loss_coeff": 0.5, "moe_z_loss_coeff": 0.1}
BY_SEQUENCE = MOE | {"moe_router_load_balancing_type": "seq_aux_loss"}
TP2 = mx.Layout(tensor=2, sequence_parallel=True)
RECOMPUTED = {"recompute_granularity": "full", "recompute_method": "uniform", "recompute_num_layers": 1}


@pytest.mark.parametrize(
    ("layout", "options"),
    [(mx.Layout(), {}), (TP2, {}), (TP2, {"calculate_per_token_loss": True}), (mx.Layout(pipeline=2), RECOMPUTED)],
)
def test_the_sequence_loss_is_the_same_packed_and_not(layout, options):
    options = BY_SEQUENCE | options
    samples = rows((16,) * 6)
    packed = [row | {"cu_seqlens": torch.tensor([[0, 16]], dtype=torch.int32)} for row in samples]
    (reference,) = run_on_ranks(on_layout, 1, mx.Layout(), samples, options)
    results = run_on_ranks(on_layout, layout.tensor * layout.pipeline, layout, in_batches(packed, 3), options, None)
    assert relative_error(results, reference) < 1e-5
    assert results[0][2].keys() == {"seq_load_balancing_loss", "z_loss"}
    assert results[0][2] == pytest.approx(reference[2], rel=1e-5)


@pytest.mark.parametrize("kind", ["aux_loss", "seq_aux_loss", "global_aux_loss"])
def test_training_reports_the_balancing_loss_and_validation_does_not(corpus, kind):
    def run():
        world = mx.initialize(mx.Layout())
        data = mx.GPTDataset(mx.Corpus(corpus), 16)
        plan = mx.Plan(data, mx.BatchSchedule.constant(2), "1 steps", valid=data)
        model = mx.build_gpt(world, **MODEL | MOE, moe_router_load_balancing_type=kind)
        (result,) = mx.Trainer(
            world, plan, model, mx.build_optimizer(model, lr=0.01), eval_iters=1, num_workers=0
        ).run()
        return result.metrics, result.evaluations["valid"].metrics

    training, validation = run_on_ranks(run, 2)[0]
    assert 0.9 < training[kind.replace("aux", "load_balancing")] < 1.5 and validation == {}
