"""`build_gpt`: Megatron's GPT model for this rank, wrapped in Megatron's DDP."""

import dataclasses
import re
import zlib
from typing import Any

import torch
from megatron.core.dist_checkpointing.dict_utils import nested_values
from megatron.core.dist_checkpointing.mapping import ShardedTensor, ShardedTensorFactory
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig
from megatron.core.models.gpt import GPTModel
from megatron.core.transformer.module import Float16Module

from megatron_ext.data.permutation import derive
from megatron_ext.errors import ConfigError, one_of, whole
from megatron_ext.layout import check_multiple
from megatron_ext.mcore.model.chunks import sharded_weights, unwrap
from megatron_ext.mcore.model.config import make_config
from megatron_ext.mcore.runtime import backend as backends
from megatron_ext.parallel import World

_INIT_ROWS = 1024


def build_gpt(
    world: World,
    *,
    vocab_size: int,
    max_position_embeddings: int,
    num_layers: int,
    hidden_size: int,
    num_attention_heads: int,
    position_embedding_type: str = "learned_absolute",
    rotary_base: int = 10000,
    rotary_percent: float = 1.0,
    rope_scaling_factor: float | None = None,
    swiglu: bool = False,
    untie_embeddings_and_output_weights: bool = False,
    make_vocab_size_divisible_by: int = 128,
    use_distributed_optimizer: bool = False,
    overlap_grad_reduce: bool = False,
    overlap_param_gather: bool = False,
    backend: str = "auto",
    seed: int = 1234,
    **transformer_config: Any,
) -> list[Any]:
    """One chunk for each virtual stage. Further keywords go to Megatron's `TransformerConfig`.

    The initial weights depend on `seed` alone, not on the layout; nor does the padded vocabulary.
    """
    layout = world.layout
    one_of("position_embedding_type", position_embedding_type, ("learned_absolute", "rope", "none"))
    multiple = whole("make_vocab_size_divisible_by", make_vocab_size_divisible_by)
    padded = -(-whole("vocab_size", vocab_size) // multiple) * multiple
    check_multiple(
        padded, "the padded vocabulary (see make_vocab_size_divisible_by)", layout.tensor, "the tensor-parallel size"
    )
    chosen = backends.choose(backend, fp8=bool(transformer_config.get("fp8")), context_parallel=layout.context > 1)
    sizes = {"num_layers": num_layers, "hidden_size": hidden_size, "num_attention_heads": num_attention_heads}
    config = make_config(
        world, chosen, swiglu, {**{name: whole(name, n) for name, n in sizes.items()}, **transformer_config}
    )
    if position_embedding_type == "rope" and int(config.kv_channels * rotary_percent) % 2:
        raise ConfigError(
            f"rope turns pairs, so rotary_percent of a head's {config.kv_channels} channels must be even."
        )
    if rope_scaling_factor is not None and not (position_embedding_type == "rope" and rope_scaling_factor >= 1):
        raise ConfigError("rope_scaling_factor is 1 or more, and needs the position embedding 'rope'.")
    if overlap_param_gather and not (use_distributed_optimizer and overlap_grad_reduce):
        raise ConfigError("overlap_param_gather needs use_distributed_optimizer and overlap_grad_reduce.")
    ddp_config = DistributedDataParallelConfig(
        grad_reduce_in_fp32=True,
        use_distributed_optimizer=use_distributed_optimizer,
        overlap_grad_reduce=overlap_grad_reduce,
        overlap_param_gather=overlap_param_gather,
    )
    chunks = []
    for stage in range(layout.virtual):
        vp_stage = stage if layout.virtual > 1 else None
        model = GPTModel(
            config,
            backends.block_spec(config, chosen, vp_stage),
            vocab_size=padded,
            max_sequence_length=whole("max_position_embeddings", max_position_embeddings),
            pre_process=world.is_first_stage and stage == 0,
            post_process=world.is_last_stage and stage == layout.virtual - 1,
            share_embeddings_and_output_weights=not untie_embeddings_and_output_weights,
            position_embedding_type=position_embedding_type,
            rotary_base=rotary_base,
            rotary_percent=rotary_percent,
            rope_scaling=rope_scaling_factor is not None,
            rope_scaling_factor=rope_scaling_factor,
            vp_stage=vp_stage,
        ).to(world.device)
        model.unpadded_vocab_size, model.rotary_scaling = vocab_size, rope_scaling_factor or False
        if not {"init_method", "output_layer_init_method", "embedding_init_method"} & transformer_config.keys():
            _initialize(model, whole("seed", seed, 0))
        wrapped = Float16Module(config, model) if config.fp16 or config.bf16 else model
        chunks.append(
            DistributedDataParallel(config, dataclasses.replace(ddp_config), wrapped, disable_bucketing=stage > 0)
        )
        chunks[-1].broadcast_params()
    return chunks


@torch.no_grad()
def _initialize(model: Any, seed: int) -> None:
    """Draw every matrix from Megatron's distributions, seeded by its checkpoint name and its place in the whole."""
    config = unwrap(model).config
    for entry in nested_values(sharded_weights(model)):
        for shard in nested_values([entry.build() if isinstance(entry, ShardedTensorFactory) else entry]):
            if isinstance(shard, ShardedTensor) and shard.data.dim() == 2:
                init = config.init_method
                if re.search(r"(linear_proj|linear_fc2)\.weight$", shard.key):
                    init = config.output_layer_init_method
                elif shard.key.startswith("embedding."):
                    init = config.embedding_init_method
                _draw(shard, init, derive(seed, zlib.crc32(shard.key.encode()), *shard.global_offset[:-2]))


def _draw(shard: Any, init: Any, key: int) -> None:
    (top, left), (rows, columns) = shard.global_offset[-2:], shard.data.shape
    for start in range(top - top % _INIT_ROWS, top + rows, _INIT_ROWS):
        block = torch.empty(
            min(_INIT_ROWS, shard.global_shape[-2] - start), shard.global_shape[-1], device=shard.data.device
        )
        init(block, generator=torch.Generator(block.device).manual_seed(derive(key, start) >> 1))
        low, high = max(start, top), min(start + _INIT_ROWS, top + rows)
        shard.data.detach()[low - top : high - top] = block[low - start : high - start, left : left + columns]
