"""The fp32 main weights that Megatron's optimizers train in place of a 16-bit model's own.

Megatron copies them from the model once, when the optimizer is built, and overwrites the model with them at each step.
Weights that a user puts into the model in between would be lost without a word.
"""

import itertools
from typing import NamedTuple

import torch
from megatron.core.fp8_utils import dequantize_fp8_tensor, is_float8tensor
from megatron.core.optimizer import MegatronOptimizer

_MARK = "megatron_ext_follows_model"
# More than a cast to E4M3 moves a weight: relative to itself, and for the smallest, to the largest of its tensor.
_FP8_ROUNDING = 2**-3
_FP8_UNDERFLOW = 2**-16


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


def _fp8_weights(member: MegatronOptimizer) -> list[tuple[torch.Tensor, slice, torch.Tensor]]:
    """Each fp8 parameter of a distributed optimizer, the range of it that this rank trains, and its main weights."""
    groups = [getattr(member, name, ()) for name in ("model_float16_groups", "shard_fp32_from_float16_groups")]
    found = []
    for parameter, main in zip(*map(itertools.chain.from_iterable, groups), strict=True):
        if is_float8tensor(parameter) and main is not None:
            owned = member._get_model_param_range_map(parameter)["param"]
            found.append((parameter, slice(owned.start, owned.end), main))
    return found


def follow_model(member: MegatronOptimizer) -> None:
    """From now on, take over what was written to the model before each step and each save."""
    weights, in_fp8 = copied_weights(member), _fp8_weights(member)
    if not (weights or in_fp8) or hasattr(member, _MARK):
        return
    follower = _Follower(weights, in_fp8)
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

    def __init__(self, weights: list[Weight], in_fp8: list[tuple[torch.Tensor, slice, torch.Tensor]]) -> None:
        self._weights = weights
        self._in_fp8 = in_fp8
        self._versions: dict[int, int] = {}  # by the id of a parameter

    @torch.no_grad()
    def take_over_changes(self, *_: object) -> None:
        """A main weight that still rounds to the model's keeps its further digits."""
        for parameter, part, main in self._weights:
            if self._has_changed(parameter):
                main.copy_(torch.where(main.to(part.dtype) == part, main, part))
        for parameter, owned, main in self._in_fp8:
            if self._has_changed(parameter):
                whole = dequantize_fp8_tensor(parameter).flatten()
                part = whole[owned].float()
                allowed = _FP8_ROUNDING * part.abs() + _FP8_UNDERFLOW * whole.abs().max()
                main.copy_(torch.where((main - part).abs() <= allowed, main, part))
        self.note_versions()

    def _has_changed(self, parameter: torch.Tensor) -> bool:
        return self._versions.get(id(parameter)) != parameter._version

    def note_versions(self, *_: object) -> None:
        self._versions = {id(parameter): parameter._version for parameter, _, _ in (*self._weights, *self._in_fp8)}
