"""Writing safetensors files as a stream. The library's writer wants all tensors of a file in memory at once."""

import json
import math
import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import torch

from megatron_ext.files import naming, write_atomically
from megatron_ext.weights.pretrained import INDEX, WEIGHTS
from megatron_ext.weights.tensors import Tensor

_TYPE_NAMES = {torch.float32: "F32", torch.float16: "F16", torch.bfloat16: "BF16"}


def write_shards(
    folder: Path,
    tensors: Sequence[Tensor],
    dtype: torch.dtype,
    shard_bytes: int,
    blocks_of: Callable[[Tensor], Iterator[torch.Tensor]],
) -> int:
    """Write the tensors, each from the consecutive blocks of its values, and the index. Returns their bytes."""
    sizes = {tensor.name: math.prod(tensor.shape) * dtype.itemsize for tensor in tensors}
    shards: list[list[Tensor]] = []
    room = 0
    for tensor in tensors:
        if sizes[tensor.name] > room:
            shards.append([])
            room = shard_bytes
        shards[-1].append(tensor)
        room -= sizes[tensor.name]

    files: dict[str, str] = {}
    for number, shard in enumerate(shards, 1):
        name = f"model-{number:05}-of-{len(shards):05}.safetensors" if len(shards) > 1 else WEIGHTS
        files |= {tensor.name: name for tensor in shard}
        with naming(folder / name), open(folder / name, "xb") as file:
            file.write(_header(shard, dtype))
            for tensor in shard:
                for block in blocks_of(tensor):
                    size = file.write(block.view(-1).view(torch.uint8).numpy().data)
                    os.posix_fadvise(file.fileno(), file.tell() - size, size, os.POSIX_FADV_DONTNEED)  # starts the disk
            file.flush()
            os.fsync(file.fileno())
    total = sum(sizes.values())
    if len(shards) > 1:
        write_atomically(folder / INDEX, json.dumps({"metadata": {"total_size": total}, "weight_map": files}, indent=2))
    return total


def _header(tensors: Sequence[Tensor], dtype: torch.dtype) -> bytes:
    """Its length, and JSON that gives each tensor's place among the bytes that follow."""
    entries: dict[str, object] = {"__metadata__": {"format": "pt"}}
    start = 0
    for tensor in tensors:
        stop = start + math.prod(tensor.shape) * dtype.itemsize
        entries[tensor.name] = {"dtype": _TYPE_NAMES[dtype], "shape": tensor.shape, "data_offsets": [start, stop]}
        start = stop
    text = json.dumps(entries).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text
