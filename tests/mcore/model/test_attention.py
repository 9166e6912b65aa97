import dataclasses

import pytest
import torch

import megatron_ext as mx
from megatron_ext import installs
from megatron_ext.mcore.model.chunks import unwrap
from megatron_ext.testing import run_on_ranks
from tests.helpers import column, on_gpus, pretrain
from tests.mcore.oracle import LLAMA, MODEL, rows


@pytest.mark.parametrize("options", [{}, {k: v for k, v in LLAMA.items() if k != "swiglu"}], ids=["gpt", "llama"])
def test_our_checkpoints_load_in_megatrons_own_layers(options, tmp_path):
    def run():
        from megatron.core import dist_checkpointing
        from megatron.core.models.gpt import GPTModel, gpt_layer_specs

        from megatron_ext.mcore.checkpoint.writer import TensorWriter
        from megatron_ext.mcore.model.chunks import sharded_weights

        world = mx.initialize(mx.Layout())
        ours = unwrap(mx.build_gpt(world, **MODEL, **options)[0])
        writer = TensorWriter(world)
        writer.complete(tmp_path, [writer.write_share(writer.snapshot([ours], {}), tmp_path, lambda: None)])
        spec = gpt_layer_specs.get_gpt_layer_local_spec(normalization=ours.config.normalization)
        kept = {
            name: getattr(ours, name) for name in ("share_embeddings_and_output_weights", "position_embedding_type")
        }
        theirs = GPTModel(dataclasses.replace(ours.config, gradient_accumulation_fusion=False), spec, 128, 16, **kept)
        theirs.load_state_dict(dist_checkpointing.load(sharded_weights(theirs), str(tmp_path)))
        return [model(rows()[0]["tokens"], rows()[0]["position_ids"], None).detach() for model in (ours, theirs)]

    assert torch.allclose(*run_on_ranks(run, 1)[0], atol=1e-5)


@pytest.mark.parametrize(
    ("ranks", "flags"), [on_gpus(1, ""), on_gpus(1, "--reset-attention-mask"), on_gpus(2, "--context-parallel-size 2")]
)
def test_transformer_engine_agrees_with_the_local_back_end(corpus, ranks, flags):
    if not installs.version_of("transformer-engine"):
        pytest.skip("Transformer Engine is not installed")
    pretrain(ranks, corpus, "te", "--bf16 --backend te", flags, cpu=False)
    pretrain(ranks, corpus, "local", "--bf16 --backend local", flags * (ranks == 1), cpu=False)
    assert column("te") == pytest.approx(column("local"), abs=0.03)


def test_attention_with_dropout_is_the_same_attention():
    def run():
        from megatron.core.transformer import TransformerConfig

        from megatron_ext.mcore.model.attention import Attention

        mx.initialize(mx.Layout())
        config = TransformerConfig(num_layers=1, hidden_size=32, num_attention_heads=4)
        inputs = [torch.randn(300, 2, heads, 8) for heads in (4, 2, 2)]
        return [Attention(config, dropout)(*inputs, None) for dropout in (0.0, 1e-12, 0.5)]

    fused, banded, dropped = run_on_ranks(run, 1)[0]
    assert torch.allclose(fused, banded, atol=1e-5) and not torch.allclose(fused, dropped, atol=0.1)


def test_settings_that_would_be_ignored_or_fail_later_are_refused():
    def run():
        world = mx.initialize(mx.Layout())
        for options, cause in (
            ({"fp4": "e2m1"}, "fp4"),
            ({"qk_clip": True}, "qk_clip"),
            ({"hidden_dropout": 1.5}, "hidden_dropout"),
            ({"num_moe_experts": 1}, "moe_router_topk"),
            ({"kv_channels": 7, "position_embedding_type": "rope"}, "must be even"),
            ({"recompute_granularity": "full", "recompute_method": "uniform", "recompute_num_layers": 3}, "recompute"),
            ({"rope_scaling_factor": 8}, "rope"),
            ({"overlap_param_gather": True}, "use_distributed_optimizer"),
        ):
            with pytest.raises(mx.ConfigError, match=cause):
                mx.build_gpt(world, **MODEL | options)
        with pytest.raises(mx.ConfigError, match="weight_decay"):
            mx.build_optimizer(mx.build_gpt(world, **MODEL), lr=1, weight_decay=-1)
        rope, row = MODEL | {"position_embedding_type": "rope"}, rows()[0]
        models = [
            mx.build_gpt(world, **rope | each)[0] for each in ({}, {"qk_l2_norm": True}, {"rope_scaling_factor": 8})
        ]
        return {model(row["tokens"], row["position_ids"], None).sum().item() for model in models}

    assert len(run_on_ranks(run, 1)[0]) == 3


def test_dropout_on_the_cpu_draws_for_128_queries_at_a_time():
    """A resumed run has the same losses only if the same weights are dropped."""

    def run():
        from megatron.core import tensor_parallel
        from megatron.core.transformer import TransformerConfig

        from megatron_ext.mcore.model.attention import Attention

        mx.initialize(mx.Layout())
        config = TransformerConfig(num_layers=1, hidden_size=8, num_attention_heads=1)
        query, key, value = torch.randn(3, 200, 1, 1, 8)
        tensor_parallel.model_parallel_cuda_manual_seed(5)
        output = Attention(config, 0.5)(query, key, value, None)

        tensor_parallel.model_parallel_cuda_manual_seed(5)
        kept = torch.zeros(200, 200)
        with tensor_parallel.get_cuda_rng_tracker().fork():
            kept[:128, :128] = torch.native_dropout(torch.ones(128, 128), 0.5, True)[0]
            kept[128:] = torch.native_dropout(torch.ones(72, 200), 0.5, True)[0]
        scores = query.view(200, 8) @ key.view(200, 8).T / 8**0.5
        weights = scores.masked_fill(torch.ones(200, 200).triu(1).bool(), -torch.inf).softmax(-1)
        return output.view(200, 8), (weights * kept) @ value.view(200, 8)

    assert torch.allclose(*run_on_ranks(run, 1)[0], atol=1e-5)


@pytest.mark.gpu
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-3), (torch.bfloat16, 5e-2)])
@pytest.mark.parametrize("window", [None, 3])
def test_one_variable_length_call_equals_a_call_for_each_document(dtype, tolerance, window):
    def run(device):
        from megatron_ext.mcore.model import varlen

        torch.manual_seed(0)
        shapes = ((30, 4, 16), (37, 2, 16), (37, 2, 16))
        inputs = [torch.randn(shape).to(device, dtype).requires_grad_() for shape in shapes]
        sides = [varlen.Side.of(lengths, torch.device(device)) for lengths in ([5, 1, 24], [12, 1, 24])]
        output = varlen.attend(*inputs, *sides, 0.0, None, window)
        return [each.detach().float().cpu() for each in (output, *torch.autograd.grad(output.square().sum(), inputs))]

    ((on_gpu, on_cpu),) = run_on_ranks(lambda: (run("cuda"), run("cpu")), 1, cpu=False)
    torch.testing.assert_close(on_gpu, on_cpu, atol=tolerance, rtol=tolerance)


def test_a_window_holds_for_plain_packed_and_masked_rows():
    def run():
        from megatron.core.transformer import TransformerConfig

        from megatron_ext.mcore.model.attention import Attention, packed_params

        mx.initialize(mx.Layout())
        sizes = {"num_layers": 2, "hidden_size": 8, "num_attention_heads": 1}
        config = TransformerConfig(**sizes, window_size=(3, 0), window_attn_skip_freq=2)
        query, key, value = inputs = torch.randn(3, 12, 1, 1, 8)
        back = torch.arange(12)[:, None] - torch.arange(12)

        def by_hand(may_look):
            scores = query.view(12, 8) @ key.view(12, 8).T / 8**0.5
            return scores.masked_fill(~may_look, -torch.inf).softmax(-1) @ value.view(12, 8)

        windowed, full = (Attention(config, 0.0, layer_number=number) for number in (1, 2))
        in_window = (back >= 0) & (back <= 3)
        in_document = (torch.arange(12)[:, None] < 7) == (torch.arange(12) < 7)
        documents = packed_params(torch.tensor([0, 7, 12]), torch.device("cpu"))
        return [
            (windowed(*inputs, None), by_hand(in_window)),
            (windowed(*inputs, (back < 0)[None, None]), by_hand(in_window)),
            (windowed(*inputs[:, :, 0], None, packed_seq_params=documents), by_hand(in_window & in_document)),
            (full(*inputs, None), by_hand(back >= 0)),
        ]

    for ours, expected in run_on_ranks(run, 1)[0]:
        assert torch.allclose(ours.view(12, 8), expected, atol=1e-5)


@pytest.mark.parametrize("extra_keys", [0, 7], ids=["one rank", "a later context rank"])
def test_a_window_in_bands_gives_the_gradients_of_one_mask(extra_keys, monkeypatch):
    from megatron_ext.mcore.model import varlen

    monkeypatch.setattr(varlen, "_QUERIES_IN_A_BAND", 4)
    query, key, value = inputs = [torch.randn(15 + extra, 1, 8, requires_grad=True) for extra in (0, *[extra_keys] * 2)]
    sides = [varlen.Side.of([len(each)], torch.device("cpu")) for each in (query, key)]
    back = extra_keys + torch.arange(15)[:, None] - torch.arange(len(key))
    scores = (query[:, 0] @ key[:, 0].T / 8**0.5).masked_fill((back < 0) | (back > 5), -torch.inf)
    outputs = varlen.attend(*inputs, *sides, 0.0, None, 5)[:, 0], scores.softmax(-1) @ value[:, 0]
    torch.testing.assert_close(*([each, *torch.autograd.grad(each.square().sum(), inputs)] for each in outputs))


def test_a_window_never_reaches_the_kernel_whose_backward_pass_drops_it():
    from torch.utils._python_dispatch import TorchDispatchMode

    from megatron_ext.mcore.model import varlen

    class Calls(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            names.add(func.__name__)
            return func(*args, **(kwargs or {}))

    names, heads = set(), torch.empty(30, 2, 16, device="meta")  # fp32, which the flash kernel does not take
    side = varlen.Side.of([30], heads.device)
    with Calls():
        varlen.attend(heads, heads, heads, side, side, 0.0, None, 3)
    assert "triu.default" in names and "_efficient_attention_forward.default" not in names


def test_a_window_holds_across_context_ranks(corpus):
    flags = "--window-size 2,0 --reset-attention-mask --exit-interval 3 --init-method-std 0.3"
    pretrain(1, corpus, "one", flags)
    pretrain(2, corpus, "two", flags, "--context-parallel-size 2")
    assert column("two") == pytest.approx(column("one"), abs=1e-4)
