"""Looking inside a model: a module, or a list with one for each virtual stage, under Megatron's wrappers."""

import re
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from megatron.core.distributed import DistributedDataParallel
from megatron.core.transformer.module import Float16Module

from megatron_ext.errors import ConfigError
from megatron_ext.parallel import World

_ARCHITECTURE = """num_layers hidden_size num_attention_heads num_query_groups kv_channels ffn_hidden_size normalization
    layernorm_epsilon layernorm_zero_centered_gamma gated_linear_unit add_bias_linear add_qkv_bias qk_layernorm
    qk_l2_norm rotary_interleaved num_moe_experts moe_ffn_hidden_size moe_layer_freq moe_router_topk
    moe_router_pre_softmax moe_router_score_function moe_shared_expert_intermediate_size"""
_EMBEDDINGS = "vocab_size position_embedding_type share_embeddings_and_output_weights rotary_base rotary_percent"
STRETCHING = ("rotary_base", "rotary_scaling")  # what a new run may change, to reach a longer context


def as_list(model: Any) -> list[Any]:
    return list(model) if isinstance(model, list | tuple) else [model]


def unwrap(chunk: Any) -> Any:
    while isinstance(chunk, DistributedDataParallel | Float16Module):
        chunk = chunk.module
    return chunk


def is_wrapped(chunk: Any) -> bool:
    """Whether it is in one of Megatron's data-parallel wrappers."""
    return hasattr(chunk, "ddp_config")


def check_wrapped(chunks: list[Any]) -> None:
    if not chunks or not all(map(is_wrapped, chunks)):
        raise ConfigError("each chunk of the model must be wrapped in Megatron's DistributedDataParallel.")


def checkpoint_metadata(stacked: bool = True) -> dict[str, Any]:
    """`stacked`: the like weights of all layers and experts form one tensor."""
    return {
        "distrib_optim_sharding_type": "fully_reshardable",
        "chained_optim_avoid_prefix": True,
        "singleton_local_shards": not stacked,
        "non_homogeneous_layers": not stacked,
        "dp_cp_group": parallel_state.get_data_parallel_group(with_context_parallel=True),
    }


def sharded_weights(chunk: Any, stacked: bool = True) -> dict[str, Any]:
    weights: dict[str, Any] = unwrap(chunk).sharded_state_dict(metadata=checkpoint_metadata(stacked))
    return weights


def vocab_size(chunk: Any) -> int | None:
    model = unwrap(chunk)
    return getattr(model, "unpadded_vocab_size", getattr(model, "vocab_size", None))


def architecture(chunk: Any) -> dict[str, Any]:
    """The settings that give the weights their meaning. Some of them, such as the head count, change no shape."""
    model = unwrap(chunk)
    settings = {name: getattr(model.config, name, None) for name in _ARCHITECTURE.split()}
    settings["activation_func"] = getattr(model.config.activation_func, "__name__", None)
    return settings | {name: getattr(model, name, None) for name in (*_EMBEDDINGS.split(), *STRETCHING)}


def named_parameters(chunk: Any) -> Iterator[tuple[str, Any]]:
    """By the names that they have in one process. Megatron counts layers and experts anew on each rank."""
    model, renamed = unwrap(chunk), {}
    for path, module in model.named_modules():
        if re.fullmatch(r"decoder\.layers\.\d+", path):
            renamed[path] = module.layer_number - 1
        for local, number in enumerate(getattr(module, "local_expert_indices", ())):
            renamed[f"{path}.experts.local_experts.{local}"] = number
    for name, parameter in model.named_parameters():
        if name == "output_layer.weight" and getattr(model, "share_embeddings_and_output_weights", False):
            name = "embedding.word_embeddings.weight"
        parts = name.split(".")
        yield ".".join(str(renamed.get(".".join(parts[: n + 1]), part)) for n, part in enumerate(parts)), parameter


def gather_weights(chunks: list[Any]) -> None:
    """With `overlap_param_gather`, the other replicas' updates would arrive only in the next forward pass."""
    for chunk in chunks:
        if is_wrapped(chunk) and chunk.ddp_config.overlap_param_gather:
            chunk.start_param_sync(force_sync=True)


@torch.no_grad()
def check_replicas(world: World, chunks: list[Any]) -> None:
    """Replicas that begin with different weights never meet, and nothing else would show it."""
    groups = {
        True: parallel_state.get_data_parallel_group(with_context_parallel=True),
        False: parallel_state.get_expert_data_parallel_group(),
    }
    differ = False
    for dense, group in groups.items():
        weights = [each for chunk in chunks for each in chunk.parameters() if getattr(each, "allreduce", True) == dense]
        total = torch.zeros((), dtype=torch.float64, device=world.device)
        for weight in weights:
            total += weight.abs().sum(dtype=torch.float32)
        bounds = torch.stack([total, -total])
        dist.all_reduce(bounds, dist.ReduceOp.MAX, group)
        differ |= bool(bounds.sum() > 1e-6 * bounds[0])
    if world.any_rank(differ):
        raise ConfigError(
            "the data-parallel replicas begin with different weights. Call broadcast_params() on each chunk "
            "before you build the optimizer."
        )
