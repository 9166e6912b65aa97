"""A rank's share of a global batch as one narrow buffer, and that buffer as Megatron's microbatches.

A batch travels in this form from the worker to the device, and on to the other tensor-parallel ranks. With uint16
tokens it has two bytes a token, where Megatron's dict has 28.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from megatron_ext.data.masks import BatchBuilder, Masks, cu_seqlens
from megatron_ext.data.source import Rows
from megatron_ext.loading.batches import Batch
from megatron_ext.units import divide_up, round_up

_COUNT_BYTES = 8  # a row's count of labels is an int64
_TOKEN_DTYPES = {2: torch.uint16, 4: torch.int32, 8: torch.int64}  # by their size in bytes
_TOKENS_AT_ONCE = 1 << 15  # widened together: few calls, and under a megabyte


@dataclass(frozen=True)
class BatchBuffer:
    """Where things lie in the buffer of one batch.

    First comes each row's count of labels that are not padding, then the tokens. If the masks need boundaries, a
    bit for each token follows, which says whether a document begins there. With `masks_labels`, a bit for each
    label comes last, which says whether it counts. A row of padding is all zeros.

    Attributes:
        rows: Samples in the buffer, padding included.
        seq_length: Tokens in a sample. A row has one more.
        token_bytes: The size of a token.
        masks: What the microbatches hold beside their tokens.
        masks_labels: As of the dataset.
    """

    rows: int
    seq_length: int
    token_bytes: int
    masks: Masks
    masks_labels: bool = False

    @property
    def _tokens_at(self) -> int:
        return self.rows * _COUNT_BYTES

    @property
    def _bits_at(self) -> int:
        return self._tokens_at + self.rows * (self.seq_length + 1) * self.token_bytes

    @property
    def _counted_at(self) -> int:
        return self._bits_at + self._bytes_of_bits * self.masks.need_boundaries

    @property
    def _end(self) -> int:
        return self._counted_at + self._bytes_of_bits * self.masks_labels

    @property
    def _bytes_of_bits(self) -> int:
        return self.rows * divide_up(self.seq_length, 8)

    @property
    def size(self) -> int:
        """The bytes of the buffer. Buffers that lie end to end stay aligned for their counts."""
        return round_up(self._end, _COUNT_BYTES)

    def write(self, buffer: NDArray[np.uint8], samples: Rows) -> None:
        """Put `samples` into the first rows of a buffer of zeros."""
        _write_at(buffer, 0, samples.label_counts)
        _write_at(buffer, self._tokens_at, samples.tokens)
        if samples.document_starts is not None:
            _write_at(buffer, self._bits_at, np.packbits(samples.document_starts, axis=1))
        if samples.counted is not None:
            _write_at(buffer, self._counted_at, np.packbits(samples.counted, axis=1, bitorder="little"))

    def microbatches(
        self, buffer: torch.Tensor, micro_batch_size: int, on_host: torch.Tensor | None = None
    ) -> Iterator[Batch]:
        """Widen the buffer into Megatron's dicts on its device, a few microbatches at a time.

        The rank that has read it also has it `on_host`, which saves a wait for the device.
        """
        label_counts = buffer[: self._tokens_at].view(torch.int64).float()
        tokens = buffer[self._tokens_at : self._bits_at].view(_TOKEN_DTYPES[self.token_bytes]).view(self.rows, -1)
        starts_on_host = None
        starts = None
        if self.masks.need_boundaries:
            starts_on_host = self._document_starts(buffer if on_host is None else on_host)
            starts = torch.from_numpy(starts_on_host).to(buffer.device, non_blocking=True)
        builder = BatchBuilder(self.masks, self.seq_length, TorchOperations(buffer.device))

        rows_at_once = self._rows_at_once(micro_batch_size)
        for first_row in range(0, self.rows, rows_at_once):
            rows = slice(first_row, first_row + rows_at_once)
            wide = builder.build(
                tokens[rows], label_counts[rows], None if starts is None else starts[rows], self._counted(buffer, rows)
            )
            for number, microbatch in enumerate(_split(wide, micro_batch_size)):
                if starts_on_host is not None and self.masks.reset_attention_mask:
                    row = first_row + number * micro_batch_size
                    microbatch["cu_seqlens"] = torch.from_numpy(
                        cu_seqlens(starts_on_host[row : row + micro_batch_size])
                    )
                yield microbatch

    def _document_starts(self, buffer: torch.Tensor) -> NDArray[np.bool_]:
        """The boundaries on the host, where `cu_seqlens` stays. This is a batch's only wait for the device."""
        bits = buffer[self._bits_at : self._counted_at].cpu().numpy().reshape(self.rows, -1)
        starts = np.unpackbits(bits, axis=1, count=self.seq_length).view(np.bool_)
        starts[:, 0] = True  # in rows of padding too
        return starts

    def _counted(self, buffer: torch.Tensor, rows: slice) -> torch.Tensor | None:
        if not self.masks_labels:
            return None
        packed = buffer[self._counted_at : self._end].view(self.rows, -1, 1)[rows]
        bits = (packed >> torch.arange(8, dtype=torch.uint8, device=buffer.device)) & 1
        return bits.flatten(1)[:, : self.seq_length]

    def _rows_at_once(self, micro_batch_size: int) -> int:
        if self.masks.create_attention_mask:
            return micro_batch_size  # dense masks are large
        return micro_batch_size * max(1, _TOKENS_AT_ONCE // (micro_batch_size * self.seq_length))


class TorchOperations:
    """`ArrayOperations` on one device."""

    def __init__(self, device: torch.device) -> None:
        self._device = device

    def arange(self, stop: int) -> torch.Tensor:
        return torch.arange(stop, device=self._device)

    def to_int64(self, array: torch.Tensor) -> torch.Tensor:
        return array.to(torch.int64, memory_format=torch.contiguous_format, copy=True)

    def to_float32(self, array: torch.Tensor) -> torch.Tensor:
        return array.float()

    def clip_to_unit(self, array: torch.Tensor) -> torch.Tensor:
        return array.clamp_(0, 1)

    def running_maximum(self, array: torch.Tensor) -> torch.Tensor:
        return array.cummax(1).values

    def repeat(self, array: torch.Tensor, count: int) -> torch.Tensor:
        return array.expand(count, *array.shape).clone()


def _write_at(buffer: NDArray[np.uint8], offset: int, array: NDArray[Any]) -> None:
    buffer[offset : offset + array.nbytes] = array.reshape(-1).view(np.uint8)


def _split(batch: Batch, rows: int) -> Iterator[Batch]:
    """Cut a batch into views of `rows` rows each."""
    pieces_by_key = [tensor.split(rows) for tensor in batch.values()]
    for tensors in zip(*pieces_by_key, strict=True):
        yield dict(zip(batch, tensors, strict=True))
