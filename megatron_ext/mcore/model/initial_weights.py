"""Initial weights that depend on the seed alone, and not on the layout.

Megatron draws each rank's shard from that rank's generator, so another layout gives another model. Here a matrix is
drawn in blocks of whole rows, each seeded by the matrix's checkpoint name and the block's place in it. A rank draws the
blocks that touch its shard, and keeps its part.
"""

import re
import zlib
from collections.abc import Callable, Iterator

import torch
from megatron.core.dist_checkpointing.dict_utils import nested_values
from megatron.core.dist_checkpointing.mapping import ShardedTensor, ShardedTensorFactory
from megatron.core.transformer import TransformerConfig

from megatron_ext.data.permutation import derive
from megatron_ext.mcore.model.chunks import Chunk, sharded_weights, unwrap

_BLOCK_ROWS = 1024


@torch.no_grad()
def draw_weights(chunk: Chunk, seed: int) -> None:
    """Draw every matrix of the chunk anew, from Megatron's distributions."""
    config = unwrap(chunk).config
    for shard in _matrices(chunk):
        layer_and_expert = shard.global_offset[:-2]
        key = derive(seed, zlib.crc32(shard.key.encode()), *layer_and_expert)
        _draw(shard, _distribution(config, shard.key), key)


def _matrices(chunk: Chunk) -> Iterator[ShardedTensor]:
    for entry in nested_values(sharded_weights(chunk)):
        if isinstance(entry, ShardedTensorFactory):  # SwiGLU's matrix, which is two in a checkpoint
            entry = entry.build()
        for shard in nested_values([entry]):
            if isinstance(shard, ShardedTensor) and shard.data.dim() == 2:
                yield shard


def _distribution(config: TransformerConfig, name: str) -> Callable[..., object]:
    fill: Callable[..., object] = config.init_method
    if re.search(r"(linear_proj|linear_fc2)\.weight$", name):
        fill = config.output_layer_init_method
    elif name.startswith("embedding."):
        fill = config.embedding_init_method
    return fill


def _draw(shard: ShardedTensor, fill: Callable[..., object], key: int) -> None:
    all_rows, all_columns = shard.global_shape[-2:]
    top, left = shard.global_offset[-2:]
    bottom = top + shard.data.shape[0]
    right = left + shard.data.shape[1]
    for start in range(top - top % _BLOCK_ROWS, bottom, _BLOCK_ROWS):
        block = torch.empty(min(_BLOCK_ROWS, all_rows - start), all_columns, device=shard.data.device)
        fill(block, generator=torch.Generator(block.device).manual_seed(derive(key, start) >> 1))
        first = max(start, top)
        stop = min(start + _BLOCK_ROWS, bottom)
        shard.data.detach()[first - top : stop - top] = block[first - start : stop - start, left:right]
