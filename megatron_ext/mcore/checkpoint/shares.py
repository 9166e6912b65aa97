"""Which rank writes which box of a checkpoint."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence

from megatron_ext.distcp.pieces import Box
from megatron_ext.errors import ConfigError


def share_out(held: Sequence[Sequence[Box]], evenly: bool = True) -> list[list[int]]:
    """From the boxes that each rank holds, the numbers of those that it writes.

    A box that several ranks hold goes to the one with the fewest bytes so far. The largest are given out first.
    Without `evenly`, it goes to the first of them.
    """
    holders: dict[Box, dict[int, int]] = defaultdict(dict)  # by rank, the box's number there
    for rank, boxes in enumerate(held):
        for number, box in enumerate(boxes):
            holders[box][rank] = number
    _check_whole(holders)
    shares: list[list[int]] = [[] for _ in held]
    loads = [0] * len(held)
    for box in sorted(holders, key=lambda box: (len(holders[box]), -box.size)):
        rank = min(holders[box], key=loads.__getitem__) if evenly else min(holders[box])
        shares[rank].append(holders[box][rank])
        loads[rank] += box.size
    return [sorted(share) for share in shares]


def _check_whole(boxes: Iterable[Box]) -> None:
    """A model's own `sharded_state_dict` may describe its shards wrongly, and the checkpoint would never load."""
    elements: Counter[str] = Counter()
    first: dict[str, Box] = {}
    for box in boxes:
        elements[box.key] += math.prod(box.shape)
        other = first.setdefault(box.key, box)
        if (box.whole_shape, box.dtype) != (other.whole_shape, other.dtype):
            raise ConfigError(f"the ranks' sharded_state_dict disagree on the shape or type of {box.key}.")
    for key, box in first.items():
        if elements[key] != math.prod(box.whole_shape):
            raise ConfigError(
                f"the ranks' sharded_state_dict give {elements[key]:,} elements for {key}, whose shape is "
                f"{box.whole_shape}. Their shards must cover it once."
            )
