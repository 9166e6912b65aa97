import pytest

import megatron_ext as mx
from megatron_ext.testing import run_on_ranks
from tests.helpers import on_gpus
from tests.mcore.oracle import assert_equal_to, in_one_process, on_layout, rows

LAYOUTS = {
    "one": (1, mx.Layout()),
    "DP2": (2, mx.Layout()),
    "TP2": (2, mx.Layout(tensor=2)),
    "PP2": (2, mx.Layout(pipeline=2)),
    "TP2xPP2": (4, mx.Layout(tensor=2, pipeline=2)),
    "interleaved": (2, mx.Layout(pipeline=2, virtual=2)),
    "DP2xinterleaved": (4, mx.Layout(pipeline=2, virtual=2)),
}


@pytest.fixture(scope="module")
def reference():
    return run_on_ranks(in_one_process, 1, rows(), {})[0]


@pytest.mark.parametrize("name", LAYOUTS)
def test_gradients_equal_one_process(reference, name):
    ranks, layout = LAYOUTS[name]
    assert_equal_to(run_on_ranks(on_layout, ranks, layout, rows(), {}), reference)


@pytest.mark.parametrize("option", ["calculate_per_token_loss", "overlap_grad_reduce"])
def test_megatrons_other_modes_give_the_same_gradients(reference, option):
    assert_equal_to(run_on_ranks(on_layout, 4, mx.Layout(pipeline=2), rows(), {option: True}), reference)


def test_batched_pipeline_messages(reference):
    options = {"overlap_p2p_comm": False, "batch_p2p_comm": True}
    assert_equal_to(run_on_ranks(on_layout, 2, LAYOUTS["interleaved"][1], rows(), options), reference)


@pytest.mark.parametrize(("ranks", "layout"), [on_gpus(*each) for each in LAYOUTS.values()], ids=LAYOUTS)
def test_gradients_on_cuda(ranks, layout):
    def one_process():
        return in_one_process(rows(device="cuda"), {"backend": "local"})

    results = run_on_ranks(on_layout, ranks, layout, rows(), {"backend": "local"}, cpu=False)
    assert_equal_to(results, run_on_ranks(one_process, 1, cpu=False)[0], 1e-4)
