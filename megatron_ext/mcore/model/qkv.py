"""Megatron's self-attention, with one kernel between the QKV projection and attention itself."""

from typing import Any, cast

import torch
from megatron.core.packed_seq_params import PackedSeqParams
from megatron.core.transformer.attention import SelfAttention

from megatron_ext.kernels import rope
from megatron_ext.mcore.model.norms import Norm

Tensor = torch.Tensor


class FusedSelfAttention(SelfAttention):  # type: ignore[misc]
    """Megatron's `forward` runs without rope, and the method that it calls for its queries and keys turns them."""

    _rotation: rope.Rotation | None = None

    @staticmethod
    def can_replace(attention: SelfAttention) -> bool:
        config = attention.config
        has_whole_groups = config.num_query_groups >= config.tensor_model_parallel_size
        return has_whole_groups and not (config.attention_output_gate or config.qk_l2_norm)

    def forward(self, *args: Any, rotary_pos_emb: Any = None, **kwargs: Any) -> Any:
        packed = kwargs.get("packed_seq_params")
        no_rope = self.config.no_rope_freq and self.config.no_rope_freq[self.layer_number - 1]
        is_padded = packed and (packed.cu_seqlens_q_padded is not None or self.config.context_parallel_size > 1)
        is_cached = kwargs.get("inference_context") is not None
        self._rotation = None
        if isinstance(rotary_pos_emb, Tensor) and args and not (no_rope or is_padded or is_cached):
            length = len(args[0]) * (self.config.tensor_model_parallel_size if self.config.sequence_parallel else 1)
            self._rotation = _rotation(rotary_pos_emb, packed, length, self.config.rotary_interleaved)
            rotary_pos_emb = None
        return super().forward(*args, rotary_pos_emb=rotary_pos_emb, **kwargs)

    def get_query_key_value_tensors(self, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Any:
        has_norms = isinstance(self.q_layernorm, Norm)
        if self._rotation is None and not has_norms:  # then views of the projection will do
            return super().get_query_key_value_tensors(hidden_states, *args, **kwargs)
        projection, _ = self.linear_qkv(hidden_states)
        by_head = (self.num_query_groups_per_partition, -1, self.hidden_size_per_attention_head)
        norms = (self.q_layernorm.for_a_kernel(), self.k_layernorm.for_a_kernel()) if has_norms else None
        return rope.split_qkv(projection.unflatten(-1, by_head), self._rotation, norms)


def _rotation(angles: Tensor, packed: PackedSeqParams | None, length: int, interleaved: bool) -> rope.Rotation:
    """All layers get the same `angles` and `packed`, so the first leaves the tables on one of these for the rest."""
    if packed is None:
        if not hasattr(angles, "rotation"):
            vars(angles)["rotation"] = rope.Rotation(angles.cos(), angles.sin(), interleaved)
        return cast(rope.Rotation, vars(angles)["rotation"])
    if getattr(packed, "angles", None) is not angles:
        packed.angles = angles
        if len(angles) != length:  # they are those of the longest document, not of the whole row
            angles = angles[positions_in_documents(packed.cu_seqlens_q, length)]
        packed.rotation = rope.Rotation(angles.cos(), angles.sin(), interleaved)
    return cast(rope.Rotation, packed.rotation)


def positions_in_documents(ends: Tensor, length: int) -> Tensor:
    """Of each token of a packed row, from 0 and the end of each document. It does not wait for the device."""
    places = torch.arange(length, dtype=ends.dtype, device=ends.device)
    return places - ends[torch.searchsorted(ends, places, right=True) - 1]
