"""Megatron's `TransformerConfig` for `build_gpt`, without the settings that would be ignored or fail later."""

from typing import Any

import torch
from megatron.core.transformer import TransformerConfig

from megatron_ext.errors import ConfigError
from megatron_ext.layout import check_multiple
from megatron_ext.parallel import World

# Each needs a part in the model or the loop that only Megatron's own scripts add.
_NOT_BUILT = ("fp4", "qk_clip", "mtp_num_layers", "multi_latent_attention")


def make_config(world: World, backend: str, swiglu: bool, options: dict[str, Any]) -> Any:
    layout, heads, experts = world.layout, options["num_attention_heads"], options.get("num_moe_experts")
    if wanted := [name for name in _NOT_BUILT if options.get(name)]:
        raise ConfigError(f"build_gpt does not support {wanted[0]}. Use a stock Megatron script, with adapt().")
    uneven = options.get("num_layers_in_first_pipeline_stage") or options.get("num_layers_in_last_pipeline_stage")
    layout.check_model(None if uneven else options["num_layers"], heads, options.get("num_query_groups"), experts)
    if not options.get("kv_channels"):
        check_multiple(options["hidden_size"], "hidden_size", heads, "num_attention_heads")
    if options.get("fp8") and options.setdefault("fp8_recipe", "tensorwise") == "delayed":
        raise ConfigError(
            "the fp8 recipe 'delayed' keeps its state in a pickle, which we do not load. Use 'tensorwise'."
        )
    dtype = torch.bfloat16 if options.get("bf16") else torch.float16 if options.get("fp16") else torch.float32
    defaults: dict[str, Any] = {"params_dtype": dtype, "pipeline_dtype": dtype, "deallocate_pipeline_outputs": True}
    if swiglu:
        width = max(64, int(4 * options["hidden_size"] * 2 / 3 / 64) * 64)  # Megatron's rule
        defaults |= {"gated_linear_unit": True, "activation_func": torch.nn.functional.silu, "ffn_hidden_size": width}
    if experts:
        defaults |= {
            "moe_token_dispatcher_type": "alltoall",
            "moe_grouped_gemm": backend == "te",
            "moe_ffn_hidden_size": {**defaults, **options}.get("ffn_hidden_size") or 4 * options["hidden_size"],
            "add_bias_linear": False,
        }
    if backend == "te":
        defaults |= {"gradient_accumulation_fusion": False, "bias_dropout_fusion": True}
    fixed = {
        "tensor_model_parallel_size": layout.tensor,
        "pipeline_model_parallel_size": layout.pipeline,
        "virtual_pipeline_model_parallel_size": layout.virtual if layout.virtual > 1 else None,
        "context_parallel_size": layout.context,
        "expert_model_parallel_size": layout.expert,
        "sequence_parallel": layout.sequence_parallel,
        "transformer_impl": "local" if backend == "local" else "transformer_engine",
    }
    if clash := fixed.keys() & options.keys():
        raise ConfigError(f"{min(clash)} comes from the Layout or the back end, and cannot be given to build_gpt.")
    try:
        config = TransformerConfig(**{**defaults, **options}, **fixed)
    except (AssertionError, ValueError, TypeError) as error:
        raise ConfigError(f"Megatron refuses the model's settings: {error}") from None
    _check(config)
    return config


def _check(config: Any) -> None:
    for name in ("hidden_dropout", "attention_dropout"):
        if not 0 <= getattr(config, name) < 1:
            raise ConfigError(f"{name} must be from 0 to below 1, not {getattr(config, name)}.")
    if config.num_moe_experts and not 1 <= config.moe_router_topk <= config.num_moe_experts:
        raise ConfigError(f"moe_router_topk is {config.moe_router_topk}; there are {config.num_moe_experts} experts.")
    check_multiple(
        config.ffn_hidden_size, "ffn_hidden_size", config.tensor_model_parallel_size, "the tensor-parallel size"
    )
    if config.recompute_granularity == "full" and config.recompute_method == "uniform":
        chunks = config.pipeline_model_parallel_size * (config.virtual_pipeline_model_parallel_size or 1)
        check_multiple(
            config.num_layers // chunks, "a chunk's layer count", config.recompute_num_layers, "recompute_num_layers"
        )
