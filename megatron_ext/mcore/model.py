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
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.module import Float16Module

from megatron_ext.data.permutation import derive
from megatron_ext.errors import ConfigError, one_of, whole
from megatron_ext.layout import check_multiple
from megatron_ext.mcore import backend as backends
from megatron_ext.mcore.chunks import sharded_weights, unwrap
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
    swiglu: bool = False,
    untie_embeddings_and_output_weights: bool = False,
    make_vocab_size_divisible_by: int = 128,
    use_distributed_optimizer: bool = False,
    overlap_grad_reduce: bool = False,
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
    config = _config(
        world, chosen, swiglu, {**{name: whole(name, n) for name, n in sizes.items()}, **transformer_config}
    )
    ddp_config = DistributedDataParallelConfig(
        grad_reduce_in_fp32=True,
        use_distributed_optimizer=use_distributed_optimizer,
        overlap_grad_reduce=overlap_grad_reduce,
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
            vp_stage=vp_stage,
        ).to(world.device)
        model.unpadded_vocab_size = vocab_size
        if not {"init_method", "output_layer_init_method", "embedding_init_method"} & transformer_config.keys():
            _initialize(model, whole("seed", seed, 0))
        wrapped = Float16Module(config, model) if config.fp16 or config.bf16 else model
        chunks.append(
            DistributedDataParallel(config, dataclasses.replace(ddp_config), wrapped, disable_bucketing=stage > 0)
        )
        chunks[-1].broadcast_params()
    return chunks


def _config(world: World, backend: str, swiglu: bool, options: dict[str, Any]) -> Any:
    layout, heads, experts = world.layout, options["num_attention_heads"], options.get("num_moe_experts")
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
    check_multiple(config.ffn_hidden_size, "ffn_hidden_size", layout.tensor, "the tensor-parallel size")
    return config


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
