"""What `build_gpt` and `build_optimizer` are given takes effect, or is refused or warned of."""

import contextlib
import io
import math

import pytest

import megatron_ext as mx
from megatron_ext.mcore import VERSION
from megatron_ext.testing import run_on_ranks
from tests.mcore.oracle import LLAMA, MODEL

MOE = {"num_moe_experts": 4}
SINKHORN = MOE | {"moe_router_load_balancing_type": "sinkhorn"}
ROPE = {"position_embedding_type": "rope"}

# In each, the last setting is the one that the message must name.
BAD_MODELS = [
    {"layernorm_epsilon": -1},
    {"layernorm_epsilon": "1e-5"},
    ROPE | {"rotary_base": 0},
    ROPE | {"rotary_percent": math.nan},
    ROPE | {"rope_scaling_factor": math.inf},
    {"init_method_std": math.nan},
    {"init_method_std": -0.02},
    {"kv_channels": 0},
    {"ffn_hidden_size": 0},
    {"softmax_scale": 0.0},
    {"bf16": True, "fp32_residual_connection": True},
    {"use_mup": True},
    {"attn_logit_softcapping": 30.0},
    SINKHORN | {"moe_aux_loss_coeff": 0.01},
    MOE | {"moe_aux_loss_coeff": -0.01},
    MOE | {"moe_z_loss_coeff": math.inf},
    MOE | {"expert_tensor_parallel_size": 2},
]
BAD_OPTIMIZERS = [
    {"lr": math.nan},
    {"lr": "3e-4"},
    {"min_lr": 2},
    {"decoupled_lr": -1},
    {"weight_decay": math.inf},
    {"adam_beta2": 1.0},
    {"adam_eps": -1},
    {"clip_grad": -1},
    {"clip_grad": math.nan},
    {"parameters": lambda name: False},
]
IDLE_MODELS = [
    {"rotary_base": 500000},
    {"rotary_interleaved": True},
    ROPE | {"rotary_percent": 50},
    {"moe_router_topk": 4},
    {"moe_aux_loss_coeff": 0.01},
    MOE | {"moe_router_load_balancing_type": "none", "moe_aux_loss_coeff": 0.01},
    MOE | {"moe_router_load_balancing_type": "seq_aux_loss"},
    SINKHORN | {"moe_router_topk_scaling_factor": 2.5},
    {"recompute_num_layers": 1},
    {"fp8_recipe": "blockwise"},
    {"mamba_state_dim": 64},
    {"init_method": lambda weight: weight.data.normal_(), "seed": 7},
]
IDLE_OPTIMIZERS = [
    {"sgd_momentum": 0.5},
    {"optimizer": "sgd", "adam_beta1": 0.8},
    {"muon_momentum": 0.5},
    {"decoupled_min_lr": 0.1},
    {"min_lr": 0.5, "decoupled_lr": 0.1},
    {"loss_scale": 128},
    {"initial_loss_scale": 128},
]


def printed(function, *args, **kwargs):
    with contextlib.redirect_stderr(io.StringIO()) as output:
        function(*args, **kwargs)
    return output.getvalue()


def test_bad_values_are_refused_by_name():
    def run():
        world = mx.initialize(mx.Layout())
        for options in BAD_MODELS:
            with pytest.raises(mx.ConfigError, match=list(options)[-1]):
                mx.build_gpt(world, **MODEL | options)
        model = mx.build_gpt(world, **MODEL)
        for options in BAD_OPTIMIZERS:
            with pytest.raises(mx.ConfigError, match=list(options)[-1]):
                mx.build_optimizer(model, **{"lr": 1} | options)

    run_on_ranks(run, 1)


def test_a_setting_without_effect_is_warned_of(corpus):
    def run():
        world = mx.initialize(mx.Layout())
        for options in IDLE_MODELS:
            text = printed(mx.build_gpt, world, **MODEL | options)
            assert f"Warning: {list(options)[-1]} " in text, (options, text)
        model = mx.build_gpt(world, **MODEL)
        for options in IDLE_OPTIMIZERS:
            text = printed(mx.build_optimizer, model, lr=1, **options)
            assert text.startswith("Warning: ") and list(options)[-1] in text, (options, text)
        if VERSION >= (0, 21):
            plan = mx.Plan(mx.GPTDataset(mx.Corpus(corpus), 16), mx.BatchSchedule.constant(4), "8 steps")
            optimizer = mx.build_optimizer(model, lr=1, grad_norm_skip_threshold=5)
            assert "StepPolicy" in printed(mx.Trainer, world, plan, model, optimizer)

    run_on_ranks(run, 1)


def test_sound_settings_and_spelt_out_defaults_give_no_warning():
    def run():
        world = mx.initialize(mx.Layout())
        models = [LLAMA | {"rotary_base": 5e5}, MOE | {"moe_aux_loss_coeff": 0.01}, SINKHORN, {"moe_router_topk": 2}]
        texts = [printed(mx.build_gpt, world, **MODEL | options) for options in models]
        model = mx.build_gpt(world, **MODEL, fp16=True)
        return [
            *texts,
            printed(mx.build_optimizer, model, lr=1, decoupled_lr=2, initial_loss_scale=8, clip_grad=math.inf),
        ]

    lines = "".join(run_on_ranks(run, 1)[0]).splitlines()
    assert [line for line in lines if line.startswith("Warning: ")] == []
