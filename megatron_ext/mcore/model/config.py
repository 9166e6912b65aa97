"""Megatron's `TransformerConfig` for `build_gpt`, without the settings that would be ignored or fail later."""

from collections.abc import Mapping
from typing import Any, TypeAlias

import torch
from megatron.core.transformer import TransformerConfig

from megatron_ext.errors import ConfigError, whole
from megatron_ext.layout import Layout, check_multiple

Fields: TypeAlias = Mapping[str, Any]
"""Fields of `TransformerConfig` by name. Which there are depends on Megatron's version."""

# Each needs a part in the model or the loop that only Megatron's own scripts add.
_NOT_BUILT = ("fp4", "qk_clip", "mtp_num_layers", "multi_latent_attention")


def make_config(layout: Layout, backend: str, swiglu: bool, given: Fields) -> TransformerConfig:
    """The user's fields over our defaults, and those that follow from the layout and the back end."""
    _check_given(layout, given)
    fixed = _fixed(layout, backend)
    if clash := fixed.keys() & given.keys():
        raise ConfigError(f"{min(clash)} comes from the Layout or the back end, and cannot be given to build_gpt.")
    try:
        config = TransformerConfig(**{**_defaults(backend, swiglu, given), **given}, **fixed)
    except (AssertionError, ValueError, TypeError) as error:
        raise ConfigError(f"Megatron refuses the model's settings: {error}") from None
    _check_resolved(layout, config)
    return config


def _fixed(layout: Layout, backend: str) -> Fields:
    return {
        "tensor_model_parallel_size": layout.tensor,
        "pipeline_model_parallel_size": layout.pipeline,
        "virtual_pipeline_model_parallel_size": layout.virtual if layout.virtual > 1 else None,
        "context_parallel_size": layout.context,
        "expert_model_parallel_size": layout.expert,
        "sequence_parallel": layout.sequence_parallel,
        "transformer_impl": "local" if backend == "local" else "transformer_engine",
    }


def _defaults(backend: str, swiglu: bool, given: Fields) -> Fields:
    """What Megatron's own scripts derive from their flags, and `TransformerConfig` does not."""
    dtype = _dtype(given)
    defaults: dict[str, object] = {"params_dtype": dtype, "pipeline_dtype": dtype, "deallocate_pipeline_outputs": True}
    mlp_width = 4 * given["hidden_size"]
    if swiglu:
        mlp_width = max(64, int(mlp_width * 2 / 3 / 64) * 64)
        defaults["gated_linear_unit"] = True
        defaults["activation_func"] = torch.nn.functional.silu
        defaults["ffn_hidden_size"] = mlp_width
    if given.get("num_moe_experts"):
        defaults["moe_token_dispatcher_type"] = "alltoall"
        defaults["moe_grouped_gemm"] = backend == "te"
        defaults["moe_ffn_hidden_size"] = given.get("ffn_hidden_size", mlp_width) or 4 * given["hidden_size"]
        defaults["add_bias_linear"] = False
    if given.get("fp8"):
        defaults["fp8_recipe"] = "tensorwise"
    if backend == "te":
        defaults["gradient_accumulation_fusion"] = False
        defaults["bias_dropout_fusion"] = True
    return defaults


def _dtype(given: Fields) -> torch.dtype:
    if given.get("bf16"):
        return torch.bfloat16
    if given.get("fp16"):
        return torch.float16
    return torch.float32


def _check_given(layout: Layout, given: Fields) -> None:
    for name in _NOT_BUILT:
        if given.get(name):
            raise ConfigError(f"build_gpt does not support {name}. Use a stock Megatron script, with adapt().")
    layers = given["num_layers"]
    if given.get("num_layers_in_first_pipeline_stage") or given.get("num_layers_in_last_pipeline_stage"):
        layers = None  # Megatron checks an uneven pipeline itself
    heads = given["num_attention_heads"]
    layout.check_model(layers, heads, given.get("num_query_groups"), given.get("num_moe_experts"))
    if not given.get("kv_channels"):
        check_multiple(given["hidden_size"], "hidden_size", heads, "num_attention_heads")
    if given.get("fp8") and given.get("fp8_recipe") == "delayed":
        raise ConfigError(
            "the fp8 recipe 'delayed' keeps its state in a pickle, which we do not load. Use 'tensorwise'."
        )


def _check_resolved(layout: Layout, config: TransformerConfig) -> None:
    for name in ("hidden_dropout", "attention_dropout"):
        if not 0 <= getattr(config, name) < 1:
            raise ConfigError(f"{name} must be from 0 to below 1, not {getattr(config, name)}.")
    if config.num_moe_experts and not 1 <= config.moe_router_topk <= config.num_moe_experts:
        raise ConfigError(f"moe_router_topk is {config.moe_router_topk}; there are {config.num_moe_experts} experts.")
    check_multiple(config.ffn_hidden_size, "ffn_hidden_size", layout.tensor, "the tensor-parallel size")
    if config.recompute_granularity == "full" and config.recompute_method == "uniform":
        layers_in_chunk = config.num_layers // (layout.pipeline * layout.virtual)
        group_size = whole("recompute_num_layers", config.recompute_num_layers)
        check_multiple(layers_in_chunk, "a chunk's layer count", group_size, "recompute_num_layers")
