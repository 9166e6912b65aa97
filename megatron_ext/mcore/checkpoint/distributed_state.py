"""The state of Megatron's distributed optimizer, without gathering it.

Each rank has a flat range of some parameters. That range is a few boxes of the parameter's tensor in the checkpoint, so
the stored tensors are those that any other optimizer and layout would store.
"""

from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch
from megatron.core.dist_checkpointing.dict_utils import nested_values
from megatron.core.dist_checkpointing.mapping import ShardedStateDict, ShardedTensor, ShardedTensorFactory
from megatron.core.optimizer.distrib_optimizer import DistributedOptimizer

from megatron_ext.distcp.pieces import Piece
from megatron_ext.errors import ConfigError
from megatron_ext.mcore.checkpoint.state import LiveState, piece_of


class _Part(NamedTuple):
    """A piece of a parameter, which begins at element `start` of it and has no gaps."""

    start: int
    piece: Piece


def own_ranges(member: DistributedOptimizer, weights: ShardedStateDict) -> LiveState | None:
    """None if the model stores a parameter reordered, so that a flat range of it is no boxes. All replicas agree."""
    entries = {
        id(entry.data): entry
        for entry in nested_values(weights)
        if isinstance(entry, ShardedTensor | ShardedTensorFactory)
    }
    parts = {}
    for buffer in member.buffers:
        for parameter in buffer.params:
            if id(parameter) not in entries:
                raise ConfigError(f"the model's sharded_state_dict lacks a parameter of shape {list(parameter.shape)}.")
            parts[parameter] = _parts_of(entries[id(parameter)])
    if not all(parts.values()):
        return None

    pieces: list[Piece] = []
    states = {}
    for parameter in member.model_param_gbuf_map:
        owned = member._get_model_param_range_map(parameter)["param"]
        states[parameter] = member._get_main_param_and_optimizer_states(parameter)
        for name, values in states[parameter].items():
            if name != "step":
                pieces += _cut(parts[parameter], owned.start, values.detach(), f"optimizer.state.{name}.")
    return LiveState(pieces, partial(put_back, member, states))


@torch.no_grad()
def put_back(member: DistributedOptimizer, states: dict[torch.nn.Parameter, dict[str, torch.Tensor]]) -> None:
    """Give the loaded states to the optimizer. A precision-aware one has handed out copies, not its own tensors."""
    for parameter, state in states.items():
        member._set_main_param_and_optimizer_states(parameter, state)


def _parts_of(entry: ShardedTensor | ShardedTensorFactory) -> list[_Part]:
    """Empty unless the entry is stored as runs of its own elements, as SwiGLU's two halves are."""
    if isinstance(entry, ShardedTensor):
        return [_Part(0, piece_of(entry))]
    stand_in = torch.empty(entry.data.shape, device="meta")
    shards = list(nested_values([replace(entry, data=stand_in).build()]))
    if not all(shard.data._base is stand_in and shard.data.is_contiguous() for shard in shards):
        return []
    return [_Part(shard.data.storage_offset(), piece_of(shard)) for shard in shards]


def _cut(parts: list[_Part], first: int, values: torch.Tensor, prefix: str) -> list[Piece]:
    """The pieces of `values`, which belong to the parameter's elements from `first` on."""
    pieces: list[Piece] = []
    for part in parts:
        start = max(first, part.start)
        stop = min(first + len(values), part.start + part.piece.data.numel())
        if start < stop:
            named = replace(part.piece, key=prefix + part.piece.key)
            pieces += named.stretch(start - part.start, values[start - first : stop - first])
    return pieces
