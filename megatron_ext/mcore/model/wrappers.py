"""Megatron's wrappers around a chunk: for 16-bit floats, and for data parallelism."""

import dataclasses

from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig
from megatron.core.transformer.module import Float16Module

from megatron_ext.errors import ConfigError
from megatron_ext.layout import Layout
from megatron_ext.mcore.model.chunks import Chunk
from megatron_ext.mcore.model.config import Fields


def make_ddp_config(layout: Layout, switches: Fields, given: Fields) -> DistributedDataParallelConfig:
    """`switches` are `build_gpt`'s own arguments, and `given` is what it passes on."""
    is_distributed = switches["use_distributed_optimizer"]
    if switches["overlap_param_gather"] and not (is_distributed and switches["overlap_grad_reduce"]):
        raise ConfigError("overlap_param_gather needs use_distributed_optimizer and overlap_grad_reduce.")
    if layout.optimizer_instances > 1 and not is_distributed:
        raise ConfigError("several instances of the optimizer need use_distributed_optimizer.")
    if any(value for name, value in given.items() if "fsdp" in name):
        raise ConfigError("build_gpt does not support FSDP. Use a stock Megatron script, with adapt().")
    defaults = {"grad_reduce_in_fp32": True, "align_param_gather": layout.virtual > 1}
    try:
        config = DistributedDataParallelConfig(
            **{**defaults, **given}, **switches, num_distributed_optimizer_instances=layout.optimizer_instances
        )
        if hasattr(config, "finalize"):  # newer versions check only there, when the model is wrapped
            dataclasses.replace(config).finalize()
    except (AssertionError, ValueError, TypeError) as error:
        raise ConfigError(f"Megatron refuses the settings in ddp_config: {error}") from None
    return config


def in_its_precision(model: Chunk) -> Chunk:
    """In the wrapper for 16-bit floats, if its configuration asks for them."""
    if model.config.fp16 or model.config.bf16:
        return Float16Module(model.config, model)
    return model


def wrap(model: Chunk, ddp_config: DistributedDataParallelConfig, is_first_chunk: bool) -> Chunk:
    """All replicas then have the weights of the first."""
    config = model.config
    own_config = dataclasses.replace(ddp_config)  # the wrapper writes its bucket size into it
    if buckets := getattr(own_config, "num_buckets", None):
        own_config.bucket_size = sum(parameter.numel() for parameter in model.parameters()) // buckets
        own_config.num_buckets = None  # the wrapper refuses both together
    chunk = DistributedDataParallel(config, own_config, model, disable_bucketing=not is_first_chunk)
    chunk.broadcast_params()
    return chunk
