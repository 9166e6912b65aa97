"""Megatron's microbatch dict, and the ways in which one is cut up."""

from typing import TypeAlias

import torch

from megatron_ext.errors import ConfigError
from megatron_ext.units import round_up

Batch: TypeAlias = dict[str, torch.Tensor]
"""A microbatch under Megatron's keys: `tokens`, `labels`, `loss_mask`, `position_ids` and perhaps others."""

_PACKED_ONLY = ("cu_seqlens", "attention_mask")  # these describe the packing, and have no meaning without it


def context_slice(batch: Batch, rank: int, size: int) -> Batch:
    """Megatron's share for a context-parallel rank: of 2 x size parts, one from each end, which evens out attention."""
    if size == 1:
        return batch
    sliced = {}
    for key, tensor in batch.items():
        if key == "cu_seqlens":  # every rank needs to know all documents
            sliced[key] = tensor
            continue
        axis = 2 if key == "attention_mask" else 1
        parts = tensor.chunk(2 * size, axis)
        sliced[key] = torch.cat([parts[rank], parts[2 * size - 1 - rank]], axis)
    return sliced


def document_ends(batch: Batch, context_size: int = 1) -> torch.Tensor:
    """0, then the end of each document in the microbatch's whole rows laid end to end. It is on the host."""
    if "cu_seqlens" not in batch:
        raise ConfigError("the batch has no cu_seqlens. Make its dataset with reset_attention_mask=True.")
    rows, seq_length = batch["tokens"].shape
    row_starts = torch.arange(rows)[:, None] * seq_length * context_size
    ends = batch["cu_seqlens"].cpu().view(rows, -1) + row_starts
    distinct: torch.Tensor = ends.flatten().unique_consecutive()
    return distinct


def unpack_rows(batch: Batch, *, multiple_of: int = 1) -> Batch:
    """Give each document of a packed microbatch a row of its own, for a model that cannot attend by `cu_seqlens`.

    Args:
        batch: A microbatch from a dataset with `reset_attention_mask=True`.
        multiple_of: The rows are as long as the longest document, rounded up to a multiple of this.

    Returns:
        A microbatch with one document a row, padded on the right with a `loss_mask` of 0. It has no `cu_seqlens`
        and no `attention_mask`. Entries that have another shape than `tokens` are passed on as they are.
    """
    shape = batch["tokens"].shape
    device = batch["tokens"].device
    ends = document_ends(batch)
    lengths = ends.diff()
    columns = torch.arange(round_up(int(lengths.max()), multiple_of))
    not_padding = (columns < lengths[:, None]).to(device)
    flat_indices = (ends[:-1, None] + columns).clamp(max=shape.numel() - 1).to(device)

    unpacked = {"loss_mask": not_padding.float()}  # unless the batch has its own
    for key, value in batch.items():
        if key in _PACKED_ONLY:
            continue
        if getattr(value, "shape", None) == shape:
            unpacked[key] = value.flatten()[flat_indices] * not_padding
        else:
            unpacked[key] = value
    if "padding_mask" in unpacked:
        unpacked["padding_mask"] |= ~not_padding
    unpacked["position_ids"] = columns.to(device).repeat(len(lengths), 1)
    return unpacked
