"""Looking inside a model: a module, or a list with one for each virtual stage, under Megatron's wrappers."""

from typing import Any

from megatron.core import parallel_state
from megatron.core.distributed import DistributedDataParallel
from megatron.core.transformer.module import Float16Module

_ARCHITECTURE = (
    "num_layers hidden_size num_attention_heads num_query_groups kv_channels ffn_hidden_size normalization "
    "gated_linear_unit add_bias_linear add_qkv_bias qk_layernorm num_moe_experts moe_ffn_hidden_size"
)
_EMBEDDINGS = "vocab_size position_embedding_type share_embeddings_and_output_weights rotary_base rotary_percent"


def as_list(model: Any) -> list[Any]:
    return list(model) if isinstance(model, list | tuple) else [model]


def unwrap(chunk: Any) -> Any:
    while isinstance(chunk, DistributedDataParallel | Float16Module):
        chunk = chunk.module
    return chunk


def checkpoint_metadata() -> dict[str, Any]:
    return {
        "distrib_optim_sharding_type": "fully_reshardable",
        "chained_optim_avoid_prefix": True,
        "singleton_local_shards": False,
        "dp_cp_group": parallel_state.get_data_parallel_group(with_context_parallel=True),
    }


def sharded_weights(chunk: Any) -> dict[str, Any]:
    weights: dict[str, Any] = unwrap(chunk).sharded_state_dict(metadata=checkpoint_metadata())
    return weights


def vocab_size(chunk: Any) -> int | None:
    model = unwrap(chunk)
    return getattr(model, "unpadded_vocab_size", getattr(model, "vocab_size", None))


def architecture(chunk: Any) -> dict[str, Any]:
    """The settings that give the weights their meaning. Some of them, such as the head count, change no shape."""
    model = unwrap(chunk)
    settings = {name: getattr(model.config, name, None) for name in _ARCHITECTURE.split()}
    return settings | {name: getattr(model, name, None) for name in _EMBEDDINGS.split()}
