"""Megatron's sharded state dicts as pieces, and back."""

import io
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

import torch
from megatron.core.dist_checkpointing.dict_utils import dict_list_map_outplace, nested_values
from megatron.core.dist_checkpointing.mapping import (
    LocalNonpersistentObject,
    ShardedObject,
    ShardedStateDict,
    ShardedTensor,
    ShardedTensorFactory,
    StateDict,
    is_main_replica,
)
from megatron.core.dist_checkpointing.utils import force_all_tensors_to_non_fp8

from megatron_ext.distcp.pieces import Piece
from megatron_ext.mcore.model.chunks import Chunk, note_exact_values, sharded_weights, unwrap


@dataclass(frozen=True)
class LiveState:
    """What a model's chunk or an optimizer holds on this rank.

    Attributes:
        pieces: A save writes their data, and a load fills it.
        accept: To be called once they are filled, as a few may be copies and not views.
        objects: Megatron's extra states, pickled, by name. They are saved so that Megatron can load the checkpoint.
    """

    pieces: list[Piece]
    accept: Callable[[], None]
    objects: dict[str, bytes] = field(default_factory=dict)


def piece_of(shard: ShardedTensor) -> Piece:
    """From Megatron's description. The last part of a replica's id counts the data-parallel replicas."""
    data = shard.data.detach()[(None,) * shard.prepend_axis_num]
    is_copy = isinstance(shard.replica_id, tuple) and any(shard.replica_id[:-1])
    return Piece(shard.key, tuple(shard.global_shape), tuple(shard.global_offset), data, is_copy)


def state_of_chunk(chunk: Chunk) -> LiveState:
    """Its weights and buffers."""
    with without_warnings():
        sharded = sharded_weights(chunk)
    force_all_tensors_to_non_fp8(sharded)

    def load(values: StateDict) -> None:
        tensors = {name: values[name] for name, entry in sharded.items() if not isinstance(entry, ShardedObject)}
        unwrap(chunk).load_state_dict(tensors, strict=False)
        for name, parameter in unwrap(chunk).named_parameters():
            if name in tensors:
                note_exact_values(parameter, tensors[name])

    return state_of(sharded, load)


def state_of(sharded: ShardedStateDict, load: Callable[[StateDict], None]) -> LiveState:
    """`load` takes the same dict, with plain values in place of the sharded ones."""
    pieces = []
    objects = {}
    built = {}
    for entry in nested_values(sharded):
        if isinstance(entry, ShardedTensorFactory):  # such as SwiGLU's matrix, which is two in a checkpoint
            built[id(entry)] = entry.build()
            pieces += [piece_of(shard) for shard in nested_values([built[id(entry)]])]
        elif isinstance(entry, ShardedTensor):
            pieces.append(piece_of(entry))
        elif isinstance(entry, ShardedObject) and is_main_replica(entry.replica_id):
            objects[entry.unique_key] = pickled([entry.data])

    def plain(entry: object) -> object:
        if isinstance(entry, ShardedTensorFactory):
            parts = built[id(entry)]
            if not all(_shares_memory(shard.data, entry.data) for shard in nested_values([parts])):
                entry.data.detach().copy_(entry.merge_fn(dict_list_map_outplace(plain, parts)))
            return entry.data
        if isinstance(entry, ShardedTensor | ShardedObject):
            return entry.data
        if isinstance(entry, LocalNonpersistentObject):
            return entry.unwrap()
        return entry

    @torch.no_grad()
    def accept() -> None:
        load(dict_list_map_outplace(plain, sharded))

    return LiveState(pieces, accept, objects)


def pickled(value: object) -> bytes:
    buffer = io.BytesIO()
    torch.save(value, buffer)
    return buffer.getvalue()


def _shares_memory(first: torch.Tensor, second: torch.Tensor) -> bool:
    return first.untyped_storage().data_ptr() == second.untyped_storage().data_ptr()


@contextmanager
def without_warnings() -> Iterator[None]:
    """They are of deprecations inside torch and Megatron."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        yield
