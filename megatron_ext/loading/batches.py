"""A batch as one narrow buffer, and that buffer as Megatron's microbatches."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from megatron_ext.data.masks import Masks, cu_seqlens
from megatron_ext.data.source import Readable
from megatron_ext.errors import ConfigError, CorpusError

Batch = dict[str, torch.Tensor]
_DTYPES = {2: torch.uint16, 4: torch.int32, 8: torch.int64}
_WIDENED_TOKENS = 1 << 15  # at once: few calls, and under a megabyte


@dataclass(frozen=True)
class Wire:
    """The bytes of a batch: every row's count of real labels, then the tokens, then a bit for each document start."""

    seq_length: int
    itemsize: int
    masks: Masks

    @classmethod
    def of(cls, data: Readable) -> "Wire":
        return cls(data.seq_length, data.dtype.itemsize, data.masks)

    def size(self, rows: int) -> int:
        """A multiple of 8, so that batches can lie end to end."""
        bits = self.masks.need_boundaries * -(-self.seq_length // 8)
        return -(-rows * (8 + (self.seq_length + 1) * self.itemsize + bits) // 8) * 8

    def pack(
        self, data: Readable, batches: list[tuple[NDArray[np.int64], int]], vocab_size: int | None
    ) -> torch.Tensor:
        """For each (positions, rows): the samples at those positions, followed by padding up to that many rows."""
        positions = np.concatenate([each for each, _ in batches])
        tokens, starts, lengths = data.read(positions)
        negative = tokens.dtype.kind == "i" and tokens.min(initial=0) < 0
        if negative or (vocab_size is not None and tokens.max(initial=0) >= vocab_size):
            raise _foreign_token(data, positions, tokens, vocab_size)
        buffer, at, row = np.zeros(sum(self.size(rows) for _, rows in batches), np.uint8), 0, 0
        for each, rows in batches:
            part = slice(row, row := row + len(each))
            fields = {0: lengths[part], 8 * rows: tokens[part]}
            if starts is not None:
                fields[rows * (8 + (self.seq_length + 1) * self.itemsize)] = np.packbits(starts[part], axis=1)
            for offset, array in fields.items():
                buffer[at + offset : at + offset + array.nbytes] = array.reshape(-1).view(np.uint8)
            at += self.size(rows)
        return torch.from_numpy(buffer)

    def unpack(self, buffer: torch.Tensor, rows: int, micro_batch_size: int) -> "Microbatches":
        return Microbatches(self, buffer, rows, micro_batch_size)


def _foreign_token(
    data: Readable, positions: NDArray[np.int64], tokens: NDArray[Any], vocab_size: int | None
) -> CorpusError:
    row, column = np.argwhere((tokens < 0) | (tokens.astype(np.int64) >= (vocab_size or 2**62)))[0]
    spans = data.documents(positions[row : row + 1])[0]
    span = spans[int(np.searchsorted(np.cumsum([each.stop - each.start for each in spans]), column, "right"))]
    return CorpusError(
        f"document {span.document} of {span.source} holds token {tokens[row, column]}, outside the model's vocabulary "
        f"of {vocab_size or 'whole numbers from 0'}. Set the vocabulary size to that of the corpus's tokenizer."
    )


class Microbatches:
    """Widens the buffer on its device, a few microbatches at a time. Equal to `Masks.sample`, row for row."""

    def __init__(self, wire: Wire, buffer: torch.Tensor, rows: int, micro_batch_size: int) -> None:
        self.wire, self.rows, self.micro_batch_size = wire, rows, micro_batch_size
        end = rows * (8 + (wire.seq_length + 1) * wire.itemsize)
        self.lengths = buffer[: 8 * rows].view(torch.int64).float()[:, None]
        self.tokens = buffer[8 * rows : end].view(_DTYPES[wire.itemsize]).view(rows, -1)
        self.columns = torch.arange(wire.seq_length, device=buffer.device)
        self.float_columns = self.columns.float()
        if wire.masks.need_boundaries:
            bits = buffer[end : end + rows * -(-wire.seq_length // 8)].cpu().numpy().reshape(rows, -1)
            self.host_starts = np.unpackbits(bits, axis=1, count=wire.seq_length).view(np.bool_)
            self.host_starts[:, 0] = True  # rows of padding too
            self.starts = torch.from_numpy(self.host_starts).to(buffer.device, non_blocking=True)

    def __iter__(self) -> Iterator[Batch]:
        micro, masks = self.micro_batch_size, self.wire.masks
        together = 1 if masks.create_attention_mask else max(1, _WIDENED_TOKENS // (micro * self.wire.seq_length))
        for start in range(0, self.rows, together * micro):
            wide = self._widen(slice(start, start + together * micro))
            for number, parts in enumerate(zip(*(each.split(micro) for each in wide.values()), strict=True)):
                batch, first = dict(zip(wide, parts, strict=True)), start + number * micro
                if masks.reset_attention_mask:
                    batch["cu_seqlens"] = torch.from_numpy(cu_seqlens(self.host_starts[first : first + micro]))
                yield batch

    def _widen(self, rows: slice) -> Batch:
        masks, columns = self.wire.masks, self.columns
        tokens, labels = (
            each.to(torch.int64, memory_format=torch.contiguous_format, copy=True)
            for each in (self.tokens[rows, :-1], self.tokens[rows, 1:])
        )
        loss_mask = (self.lengths[rows] - self.float_columns).clamp_(0, 1)
        if masks.eod_mask_loss:
            loss_mask *= tokens != masks.eod_token
        batch = {"tokens": tokens, "labels": labels, "loss_mask": loss_mask}
        if masks.need_boundaries:
            cuts = self.starts[rows].clone()
            if masks.eod_token is not None:
                cuts[:, 1:] |= tokens[:, :-1] == masks.eod_token
            first = (columns * cuts).cummax(1).values
        batch["position_ids"] = columns - first if masks.reset_position_ids else columns.expand_as(tokens).clone()
        if masks.create_attention_mask:
            earliest = first if masks.reset_attention_mask else torch.zeros_like(tokens)
            batch["attention_mask"] = ((columns > columns[:, None]) | (columns < earliest[:, :, None]))[:, None]
        return batch


def context_slice(batch: Batch, rank: int, size: int) -> Batch:
    """Megatron's share for a context-parallel rank: of 2 x size parts, one from each end, which evens out attention."""

    def share(key: str, tensor: torch.Tensor) -> torch.Tensor:
        axis = 2 if key == "attention_mask" else 1
        parts = tensor.chunk(2 * size, axis)
        return torch.cat([parts[rank], parts[2 * size - 1 - rank]], axis)

    return batch if size == 1 else {key: share(key, tensor) for key, tensor in batch.items()}


def document_ends(batch: Batch) -> torch.Tensor:
    """0, then the end of each document in the microbatch's rows laid end to end. It is on the host."""
    if "cu_seqlens" not in batch:
        raise ConfigError("the batch has no cu_seqlens. Make its dataset with reset_attention_mask=True.")
    rows, seq_length = batch["tokens"].shape
    ends = batch["cu_seqlens"].cpu().view(rows, -1) + torch.arange(rows)[:, None] * seq_length
    unique: torch.Tensor = ends.flatten().unique_consecutive()
    return unique


def unpack_rows(batch: Batch, *, multiple_of: int = 1) -> Batch:
    """Give each document of a packed microbatch a row of its own, padded on the right with a `loss_mask` of 0."""
    ends = document_ends(batch)
    lengths = ends.diff()
    columns = torch.arange(-(-int(lengths.max()) // multiple_of) * multiple_of)
    shape, device = batch["tokens"].shape, batch["tokens"].device
    real = (columns < lengths[:, None]).to(device)
    index = (ends[:-1, None] + columns).clamp(max=shape.numel() - 1).to(device)
    kept = {key: value for key, value in batch.items() if key not in ("cu_seqlens", "attention_mask")}
    unpacked = {
        key: value.flatten()[index] * real if getattr(value, "shape", None) == shape else value
        for key, value in kept.items()
    }
    return {"loss_mask": real.float(), **unpacked, "position_ids": columns.to(device).repeat(len(lengths), 1)}
