"""The distributed optimizer's state as Megatron's own loop saves it by default, in the form `dp_reshardable`.

Each bucket of gradients has flat tensors of its own. Nothing in them says which weight lies where, so they mean
something only to a job whose ranks have the same weights in the same order. Replicas and bucket size may differ.
"""

import re
from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import torch
from megatron.core.optimizer import MegatronOptimizer
from megatron.core.optimizer.distrib_optimizer import DistributedOptimizer

from megatron_ext.distcp.pieces import Piece
from megatron_ext.distcp.table_of_contents import Contents
from megatron_ext.mcore.checkpoint.distributed_state import put_back
from megatron_ext.mcore.checkpoint.state import LiveState
from megatron_ext.mcore.model.chunks import is_expert_stack

_ALIGNMENT = 64  # a parameter begins at a multiple of this many elements
# The buffer's number implies its types, which Megatron's versions spell in different ways.
_KEY = re.compile(
    r"(?:chained_(\d+)\.)?optimizer\.distributed\.dp_group_idx_(\d+)\.gbuf_idx_(\d+)\.dtype_.*\.bucket_idx_(\d+)\.(\w+)"
)


class _Run(NamedTuple):
    """Elements of one of our parameters that are a whole parameter in a stock script."""

    parameter: torch.nn.Parameter
    start: int
    size: int


def bucket_ranges(member: MegatronOptimizer, place_in_chain: int, contents: Contents) -> LiveState | None:
    """This rank's ranges of the stored buckets. None if the member's weights would not fill those."""
    if not isinstance(member, DistributedOptimizer):
        return None
    keys: dict[int, dict[int, dict[str, str]]] = defaultdict(lambda: defaultdict(dict))  # by buffer, bucket and state
    for key in contents.tensors:
        match = _KEY.fullmatch(key)
        if match and (int(match[1] or 0), int(match[2])) == (place_in_chain, member.data_parallel_group_idx):
            keys[int(match[3])][int(match[4])][match[5]] = key

    pieces = []
    states = {each: member._get_main_param_and_optimizer_states(each) for each in member.model_param_gbuf_map}
    for number, buffer in enumerate(member.buffers):
        buckets = [each for _, each in sorted(keys[number].items())]
        sizes = [contents.tensors[next(iter(each.values()))].shape[0] for each in buckets]
        runs = list(_runs(buffer.params))[::-1]
        places = _places(runs, sizes)
        if places is None:
            return None
        for run, (bucket, offset) in zip(runs, places, strict=True):
            if run.parameter not in states:
                continue
            owned = member._get_model_param_range_map(run.parameter)["param"]
            start, stop = max(run.start, owned.start), min(run.start + run.size, owned.end)
            for name in states[run.parameter].keys() - {"step"}:
                if name not in buckets[bucket]:
                    return None
                if start < stop:
                    values = states[run.parameter][name].detach()[start - owned.start : stop - owned.start]
                    pieces.append(Piece(buckets[bucket][name], (sizes[bucket],), (offset + start - run.start,), values))
    return LiveState(pieces, partial(put_back, member, states))


def _runs(parameters: list[torch.nn.Parameter]) -> Iterator[_Run]:
    """In a stock script's order, where each expert's two matrices follow each other."""
    rest = iter(parameters)
    for parameter in rest:
        if not is_expert_stack(parameter):
            yield _Run(parameter, 0, parameter.numel())
            continue
        stacks = (parameter, next(rest))
        for expert in range(len(parameter)):
            for stack in stacks:
                yield _Run(stack, expert * stack[0].numel(), stack[0].numel())


def _places(runs: list[_Run], sizes: list[int]) -> list[tuple[int, int]] | None:
    """Each run's bucket and its offset there. None unless they fill buckets of these sizes."""
    places = []
    bucket = offset = 0
    for run in runs:
        if bucket == len(sizes) or offset + run.size > sizes[bucket]:
            return None
        places.append((bucket, offset))
        offset += run.size + -run.size % _ALIGNMENT
        if offset >= sizes[bucket]:
            bucket, offset = bucket + 1, 0
    return places if bucket == len(sizes) else None
