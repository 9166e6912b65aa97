"""The fp32 main weights that Megatron's optimizers train in place of a 16-bit model's own.

Megatron copies them from the model once, when the optimizer is built, and overwrites the model with them at each step.
Weights that a user puts into the model in between would be lost without a word.
"""

from typing import NamedTuple

import torch
from megatron.core.optimizer import MegatronOptimizer

_MARK = "megatron_ext_follows_model"


class Weight(NamedTuple):
    """A parameter of the model, the part of it that this rank trains, and the fp32 weights of that part."""

    parameter: torch.Tensor
    part: torch.Tensor
    main: torch.Tensor


def copied_weights(member: MegatronOptimizer) -> list[Weight]:
    """The 16-bit weights of an optimizer that is no chain."""
    if hasattr(member, "shard_float16_groups"):
        return _weights(member.model_float16_groups, member.shard_float16_groups, member.shard_fp32_from_float16_groups)
    if hasattr(member, "float16_groups"):
        return _weights(member.float16_groups, member.float16_groups, member.fp32_from_float16_groups)
    return []


def distributed_weights(member: MegatronOptimizer) -> list[Weight]:
    """All weights of a distributed optimizer, and none of another. In fp32, `part` and `main` are one tensor."""
    if not hasattr(member, "shard_fp32_groups"):
        return []
    in_fp32 = _weights(member.model_fp32_groups, member.shard_fp32_groups, member.shard_fp32_groups)
    return copied_weights(member) + in_fp32


def _weights(*columns: list[list[torch.Tensor]]) -> list[Weight]:
    flat = [[tensor for group in groups for tensor in group] for groups in columns]
    rows = zip(*flat, strict=True)
    # An fp8 weight has no part, and the precision-aware optimizer makes its main weights only at its first step.
    return [Weight(*row) for row in rows if all(tensor is not None for tensor in row)]


def follow_model(member: MegatronOptimizer) -> None:
    """From now on, take over what was written to the model before each step and each save."""
    weights = copied_weights(member)
    if not weights or hasattr(member, _MARK):
        return
    follower = _Follower(weights)
    setattr(member, _MARK, follower)
    member.optimizer.register_step_pre_hook(follower.take_over_changes)
    member.optimizer.register_state_dict_pre_hook(follower.take_over_changes)
    member.optimizer.register_load_state_dict_post_hook(follower.note_versions)


def take_over_changes(member: MegatronOptimizer) -> None:
    """Do that now, for a save that passes the optimizer's own `state_dict` by."""
    if follower := getattr(member, _MARK, None):
        follower.take_over_changes()


class _Follower:
    """Compares all weights once, and after that only those whose version shows that torch has written to them."""

    def __init__(self, weights: list[Weight]) -> None:
        self._weights = weights
        self._versions: list[int | None] = [None] * len(weights)

    @torch.no_grad()
    def take_over_changes(self, *_: object) -> None:
        for (parameter, part, main), version in zip(self._weights, self._versions, strict=True):
            if parameter._version != version:
                # A main weight that still rounds to the model's keeps its further digits.
                main.copy_(torch.where(main.to(part.dtype) == part, main, part))
        self.note_versions()

    def note_versions(self, *_: object) -> None:
        self._versions = [weight.parameter._version for weight in self._weights]
