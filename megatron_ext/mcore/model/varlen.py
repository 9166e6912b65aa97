"""Causal attention within documents of varying length, in one call, and across context-parallel ranks."""

import itertools
from typing import NamedTuple

import torch
from megatron.core import parallel_state
from megatron.core.tensor_parallel import gather_from_sequence_parallel_region
from torch.nn import functional

from megatron_ext.errors import ConfigError

_CAUSAL_FROM_THE_END = 2  # the efficient kernel's code for it
_FLASH_WIDEST_HEAD = 256
_QUERIES_IN_A_BAND = 1024


class Side(NamedTuple):
    """How the queries, or the keys, divide into documents.

    Attributes:
        ends: 0 and then the end of each document, as int32 on the device.
        lengths: Their lengths, on the host, so that nothing need wait for the device.
    """

    ends: torch.Tensor
    lengths: list[int]

    @classmethod
    def of(cls, lengths: list[int], device: torch.device) -> "Side":
        ends = torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32, pin_memory=device.type == "cuda")
        return cls(ends.to(device, non_blocking=True), lengths)


def attend(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    queries: Side,
    keys: Side,
    dropout: float,
    scale: float | None,
    window: int | None = None,
) -> torch.Tensor:
    """All tensors are [token, head, width]. A document's queries are those of its last keys.

    With a `window`, a query sees its own key and so many before it.
    """
    if window is not None and window >= max(keys.lengths) - 1:
        window = None
    # The efficient kernel takes a window too, but its backward pass then gives wrong gradients.
    if query.device.type == "cpu" or (window is not None and not _flash_can_take(query, value)):
        parts = zip(query.split(queries.lengths), key.split(keys.lengths), value.split(keys.lengths), strict=True)
        return torch.cat([_attend_to_one(*part, dropout, scale, window) for part in parts])
    sizes = (queries.ends, keys.ends, max(queries.lengths), max(keys.lengths))
    if _flash_can_take(query, value):
        limits = {} if window is None else {"window_size_left": window, "window_size_right": 0}
        outputs: tuple[torch.Tensor, ...] = torch.ops.aten._flash_attention_forward(
            query, key, value, *sizes, dropout, True, False, scale=scale, **limits
        )
        return outputs[0]
    heads_in_group = query.shape[1] // key.shape[1]
    key = key.repeat_interleave(heads_in_group, 1)
    value = value.repeat_interleave(heads_in_group, 1)
    outputs = torch.ops.aten._efficient_attention_forward(
        query[None], key[None], value[None], None, *sizes, dropout, _CAUSAL_FROM_THE_END, True, scale=scale
    )
    return torch.squeeze(outputs[0], 0)


def _flash_can_take(query: torch.Tensor, value: torch.Tensor) -> bool:
    width = query.shape[2]
    fits = width == value.shape[2] and width % 8 == 0 and width <= _FLASH_WIDEST_HEAD
    return fits and query.itemsize == 2 and torch.cuda.get_device_capability(query.device) >= (8, 0)


def _attend_to_one(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, dropout: float, scale: float | None, window: int | None
) -> torch.Tensor:
    """With a window, one band of queries at a time, so that time and memory grow with the length and not its square."""
    if window is None or (dropout and query.device.type == "cpu"):  # bands would change which weights are dropped
        return _attend_masked(query, key, value, dropout, scale, window)
    outputs = []
    start = len(key) - len(query)
    for band in query.split(_QUERIES_IN_A_BAND):
        seen = slice(max(0, start - window), start + len(band))
        outputs.append(_attend_masked(band, key[seen], value[seen], dropout, scale, window))
        start += len(band)
    return torch.cat(outputs)


def _attend_masked(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, dropout: float, scale: float | None, window: int | None
) -> torch.Tensor:
    if query.is_cuda:  # its kernel for masks takes no grouped queries
        key, value = (each.repeat_interleave(query.shape[1] // each.shape[1], 1) for each in (key, value))
    may_look = torch.ones(len(query), len(key), dtype=torch.bool, device=query.device).tril(len(key) - len(query))
    if window is not None:
        may_look = may_look.triu(len(key) - len(query) - window)
    heads_first = [each.transpose(0, 1)[None] for each in (query, key, value)]
    output = functional.scaled_dot_product_attention(
        heads_first[0], heads_first[1], heads_first[2], may_look, dropout, scale=scale, enable_gqa=True
    )
    return output[0].transpose(0, 1)


def is_document_ends(mask: torch.Tensor | None) -> bool:
    """Whether the place of the attention mask holds `document_ends`, which is how those reach the layers."""
    return mask is not None and mask.dim() == 1


def attend_across_ranks(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    ends: torch.Tensor | None,
    dropout: float,
    scale: float | None,
    window: int | None = None,
) -> torch.Tensor:
    """Each rank has two pieces of each row, as [position, row, head, width], and gathers all keys and values.

    `ends` are those of the documents in the whole rows laid end to end, on the host. Without them, a row is one.
    """
    group = parallel_state.get_context_parallel_group()
    piece = len(query) // 2
    pieces = 2 * group.size()
    rows = query.shape[1]
    length = piece * pieces
    if ends is None:
        ends = torch.arange(rows + 1) * length
    elif not is_document_ends(ends):
        raise ConfigError("under context parallelism, the local back end takes no dense attention mask.")
    whole_key, whole_value = (
        _whole_rows(gather_from_sequence_parallel_region(each, group=group), piece) for each in (key, value)
    )
    outputs = []
    for own, number in zip(query.split(piece), (group.rank(), pieces - 1 - group.rank()), strict=True):
        # A piece's queries see the keys from the start of the first one's document up to the piece's end.
        query_lengths: list[int] = []
        key_lengths: list[int] = []
        stretches = []
        for row in range(rows):
            start = row * length + number * piece
            stop = start + piece
            first_key = int(ends[ends <= start].max())
            inner = [*ends[(ends > start) & (ends < stop)].tolist(), stop]
            query_lengths += [after - before for before, after in itertools.pairwise([start, *inner])]
            key_lengths += [after - before for before, after in itertools.pairwise([first_key, *inner])]
            stretches.append(slice(first_key, stop))
        output = attend(
            own.transpose(0, 1).flatten(0, 1),
            torch.cat([whole_key[each] for each in stretches]),
            torch.cat([whole_value[each] for each in stretches]),
            Side.of(query_lengths, query.device),
            Side.of(key_lengths, query.device),
            dropout,
            scale,
            window,
        )
        outputs.append(output.reshape(rows, piece, -1).transpose(0, 1))
    return torch.cat(outputs)


def _whole_rows(gathered: torch.Tensor, piece: int) -> torch.Tensor:
    """From the ranks' pieces one after the other, to [token, head, width] for the rows laid end to end."""
    parts = gathered.split(piece)
    in_order = torch.cat([*parts[0::2], *reversed(parts[1::2])])
    return in_order.transpose(0, 1).flatten(0, 1)
