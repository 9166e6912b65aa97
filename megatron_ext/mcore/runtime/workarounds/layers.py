"""Faults in dense layers."""

import copy
import sys
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from megatron.core.models.common.embeddings import rope_utils
from megatron.core.models.gpt import GPTModel
from megatron.core.tensor_parallel import mappings
from megatron.core.transformer import TransformerConfig, multi_latent_attention, multi_token_prediction, torch_norm

from megatron_ext.mcore.runtime.workarounds.registry import T, up_to, wrap


@up_to(0, 21)
def sequence_parallel_torch_norm() -> None:
    """Megatron's own local layers refuse sequence parallelism, though their norms only lack a mark on each weight."""

    @wrap(torch_norm.WrappedTorchNorm, "__new__")
    def build_and_mark(
        original: Callable[..., torch.nn.Module], cls: type, config: TransformerConfig, *args: Any, **kwargs: Any
    ) -> torch.nn.Module:
        plain = copy.copy(config)
        plain.sequence_parallel = False
        norm = original(cls, plain, *args, **kwargs)
        for parameter in norm.parameters():
            vars(parameter)["sequence_parallel"] = config.sequence_parallel
        return norm


@up_to(0, 21, since=(0, 20))
def prediction_without_te() -> None:
    """Multi-token prediction looks for layers whose classes exist only with Transformer Engine."""
    if sys.modules.get("transformer_engine.pytorch") is None:
        vars(multi_token_prediction)["is_inference_column_parallel_linear"] = lambda module: False


@up_to(0, 21)
def idle_output_weight() -> None:
    """With tied weights and multi-token prediction, a last stage gets an idle weight, and cannot be saved."""

    @wrap(GPTModel, "__init__")
    def build_and_drop(original: Callable[..., None], self: GPTModel, *args: Any, **kwargs: Any) -> None:
        original(self, *args, **kwargs)
        if self.mtp_process and self.post_process and self.share_embeddings_and_output_weights:
            self.output_layer.weight = None  # the stage's copy of the embedding stands for it


@up_to(0, 21, since=(0, 21))
def latent_attention_without_te() -> None:
    """Multi-latent attention asks whether a tensor is of a class that exists only with Transformer Engine."""
    if multi_latent_attention.QuantizedTensor is None:
        multi_latent_attention.QuantizedTensor = type("QuantizedTensor", (), {})


@up_to(0, 19)
def packed_rope_waits_for_the_device() -> None:
    """Without its fused kernel, rope on packed rows copies the documents' lengths to the host in every layer."""

    @wrap(rope_utils, "_apply_rotary_pos_emb_thd")
    def find_positions_on_the_device(
        original: Callable[..., torch.Tensor],
        tokens: torch.Tensor,
        ends: torch.Tensor,
        angles: torch.Tensor,
        *,
        cp_group: dist.ProcessGroup,
        **settings: Any,
    ) -> torch.Tensor:
        if cp_group.size() > 1:
            return original(tokens, ends, angles, cp_group=cp_group, **settings)
        if len(angles) != len(tokens):  # they are those of the longest document, not of the whole row
            places = torch.arange(len(tokens), dtype=ends.dtype, device=ends.device)
            angles = angles[places - ends[torch.searchsorted(ends, places, right=True) - 1]]
        return torch.squeeze(rope_utils._apply_rotary_pos_emb_bshd(tokens[:, None], angles, **settings), 1)


@up_to(0, 18)
def strided_tensor_not_reduced() -> None:
    """The sum over tensor-parallel ranks is thrown away if the tensor, or its gradient, is not contiguous."""

    @wrap(mappings, "_reduce")
    def contiguous_first(original: Callable[..., T], tensor: torch.Tensor, group: dist.ProcessGroup) -> T:
        if group is not None and group.size() > 1:
            tensor = tensor.contiguous()
        return original(tensor, group)
