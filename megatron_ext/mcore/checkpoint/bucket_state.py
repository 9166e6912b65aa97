"""The distributed optimizer's state as Megatron's own loop saves it by default, in the form `dp_reshardable`.

Each bucket of gradients has flat tensors of its own. Nothing in them says which weight lies where, so they mean
something only to a job with the same buckets. The number of data-parallel replicas may differ.
"""

import re
from functools import partial

from megatron.core.optimizer import MegatronOptimizer
from megatron.core.optimizer.distrib_optimizer import DistributedOptimizer

from megatron_ext.distcp.pieces import Piece
from megatron_ext.distcp.table_of_contents import Contents
from megatron_ext.mcore.checkpoint.distributed_state import put_back
from megatron_ext.mcore.checkpoint.state import LiveState

# The buffer's number implies its types, which Megatron's versions spell in different ways.
_KEY = re.compile(
    r"(?:chained_(\d+)\.)?optimizer\.distributed\.dp_group_idx_(\d+)\.gbuf_idx_(\d+)\.dtype_.*\.bucket_idx_(\d+)\.(\w+)"
)


def bucket_ranges(member: MegatronOptimizer, place_in_chain: int, contents: Contents) -> LiveState | None:
    """This rank's ranges of the stored buckets. None if those have other sizes than the member's own."""
    if not isinstance(member, DistributedOptimizer):
        return None
    keys = {}
    for key in contents.tensors:
        match = _KEY.fullmatch(key)
        if match and (int(match[1] or 0), int(match[2])) == (place_in_chain, member.data_parallel_group_idx):
            keys[int(match[3]), int(match[4]), match[5]] = key

    pieces = []
    states = {}
    for parameter, (buffer, types, bucket) in member.model_param_gbuf_map.items():
        shape = (member.buffers[buffer].buckets[bucket].numel_unpadded,)
        start = member.gbuf_ranges[buffer][types][bucket]["param_map"][parameter]["gbuf_world_in_bucket"].start
        states[parameter] = member._get_main_param_and_optimizer_states(parameter)
        for name in states[parameter].keys() - {"step"}:
            stored = keys.get((buffer, bucket, name))
            if stored is None or contents.tensors[stored].shape != shape:
                return None
            pieces.append(Piece(stored, shape, (start,), states[parameter][name].detach()))
    return LiveState(pieces, partial(put_back, member, states))
