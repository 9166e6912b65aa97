"""Initial weights that depend on the seed alone, and not on the layout or the device.

Megatron draws each rank's shard from that rank's generator, so another layout gives another model. Here a matrix is
drawn in blocks of whole rows, each seeded by the matrix's checkpoint name and the block's place in it. A rank needs the
blocks that touch its shard, and keeps its part.

They are drawn on the host, as each kind of device has a generator of its own. To make up for that, the data-parallel
replicas share the blocks out, and each uses all its threads.
"""

import itertools
import re
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from megatron.core.dist_checkpointing.dict_utils import nested_values
from megatron.core.dist_checkpointing.mapping import ShardedTensor, ShardedTensorFactory
from megatron.core.transformer import TransformerConfig

from megatron_ext.data.permutation import derive
from megatron_ext.mcore.model.chunks import Chunk, note_exact_values, sharded_weights, unwrap

_BLOCK_ROWS = 1024
_THREADS = 8
_BYTES_AT_ONCE = 1 << 30  # enough blocks to keep many replicas busy between two collectives


@torch.no_grad()
def draw_weights(chunk: Chunk, seed: int) -> None:
    """Draw every matrix of the chunk anew, from Megatron's distributions. A collective of the replicas."""
    model = unwrap(chunk)
    parameters = {id(each): each for each in model.parameters() if each.dim() > 1}
    entries = [each for each in nested_values(sharded_weights(chunk)) if id(each.data) in parameters]
    kinds = defaultdict(list)
    for entry in entries:
        kinds[getattr(entry.data, "allreduce", True), entry.data.dtype].append(entry)
    with ThreadPoolExecutor(_THREADS) as threads:
        for (is_dense, _), alike in kinds.items():
            replicas = parallel_state.get_expert_data_parallel_group()
            if is_dense:
                replicas = parallel_state.get_data_parallel_group(with_context_parallel=True)
            for batch in _batches(alike):
                _draw_batch(batch, partial(_blocks, model.config, seed), replicas, threads)


def _draw_batch(
    batch: list[ShardedTensor],
    blocks_of: Callable[[ShardedTensor, torch.Tensor], Iterator[Callable[[], None]]],
    replicas: dist.ProcessGroup,
    threads: ThreadPoolExecutor,
) -> None:
    sizes = [entry.data.numel() for entry in batch]
    values = torch.zeros(sum(sizes), dtype=batch[0].data.dtype, device=batch[0].data.device)
    parts = [part.view(entry.data.shape) for entry, part in zip(batch, values.split(sizes), strict=True)]
    blocks = itertools.chain(*map(blocks_of, batch, parts))
    list(threads.map(lambda draw: draw(), itertools.islice(blocks, replicas.rank(), None, replicas.size())))
    dist.all_reduce(values, group=replicas)
    for entry, part in zip(batch, parts, strict=True):
        entry.data.copy_(part)
        note_exact_values(entry.data, part)


def _batches(entries: list[ShardedTensor]) -> Iterator[list[ShardedTensor]]:
    ends = itertools.accumulate(entry.data.numel() * entry.data.element_size() for entry in entries)
    for _, batch in itertools.groupby(zip(ends, entries, strict=True), lambda pair: pair[0] // _BYTES_AT_ONCE):
        yield [entry for _, entry in batch]


def _blocks(
    config: TransformerConfig, seed: int, entry: ShardedTensor | ShardedTensorFactory, values: torch.Tensor
) -> Iterator[Callable[[], None]]:
    """For each block of a parameter, a function that draws it into `values`."""
    entry = replace(entry, data=values)
    # A factory is a parameter that is several matrices in a checkpoint, such as SwiGLU's or a stack of experts.
    for shard in nested_values([entry.build() if isinstance(entry, ShardedTensorFactory) else entry]):
        layer_and_expert = shard.global_offset[:-2]
        key = derive(seed, zlib.crc32(shard.key.encode()), *layer_and_expert)
        top = shard.global_offset[-2]
        for start in range(top - top % _BLOCK_ROWS, top + len(shard.data), _BLOCK_ROWS):
            yield partial(_draw, shard, start, _distribution(config, shard.key), derive(key, start) >> 1)


def _distribution(config: TransformerConfig, name: str) -> Callable[..., object]:
    fill: Callable[..., object] = config.init_method
    if re.search(r"(linear_proj|linear_fc2)\.weight$", name):
        fill = config.output_layer_init_method
    elif name.startswith("embedding."):
        fill = config.embedding_init_method
    return fill


def _draw(shard: ShardedTensor, start: int, fill: Callable[..., object], seed: int) -> None:
    all_rows, all_columns = shard.global_shape[-2:]
    top, left = shard.global_offset[-2:]
    rows, columns = shard.data.shape
    block = torch.empty(min(_BLOCK_ROWS, all_rows - start), all_columns, device="cpu")
    fill(block, generator=torch.Generator().manual_seed(seed))
    first = max(start, top)
    stop = min(start + _BLOCK_ROWS, top + rows)
    shard.data[first - top : stop - top] = block[first - start : stop - start, left : left + columns]
