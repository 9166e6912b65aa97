"""The forward step of Megatron's GPT model, in Megatron's own contract."""

from collections.abc import Callable, Iterator
from typing import Any

import torch

from megatron_ext.loading.batches import Batch, document_ends
from megatron_ext.mcore.model.chunks import unwrap
from megatron_ext.mcore.model.layers import packed_params


def gpt_forward_step(
    data_iterator: Iterator[Batch], model: Any, *, logits: bool = False
) -> tuple[Any, Callable[..., Any]]:
    """The output is each token's loss, or with `logits` this rank's part of the vocabulary's logits."""
    batch = next(data_iterator)
    shape, packed = batch["tokens"].shape if "tokens" in batch else None, None
    tokens, positions, labels = (batch.get(key) for key in ("tokens", "position_ids", "labels"))
    if "cu_seqlens" in batch:  # Megatron takes packed rows as one long row
        packed = packed_params(document_ends(batch), batch["tokens"].device)
        tokens, positions, labels = (
            None if each is None else each.reshape(1, -1) for each in (tokens, positions, labels)
        )
    mask = None if packed else batch.get("attention_mask")
    output = model(tokens, positions, mask, labels=None if logits else labels, packed_seq_params=packed)
    if packed and shape and unwrap(model).post_process:
        output = output.view(*shape, *output.shape[2:]).clone()

    def loss_func(output: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, dict[str, Any]]:
        if logits:  # Megatron's cross entropy overwrites its input
            output = unwrap(model).compute_language_model_loss(batch["labels"], output.transpose(0, 1).clone())
        weights = batch["loss_mask"] if "loss_mask" in batch else torch.ones_like(output)
        return (output.float() * weights).sum(), weights.sum(), {}

    return output, loss_func
