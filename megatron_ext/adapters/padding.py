"""Making a sampler's padding visible in the batches that come out of a DataLoader."""

from collections.abc import Callable, Mapping, MutableMapping
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils.data import Dataset

PADDING = -1


@dataclass
class PaddedDataset(Dataset[Any]):
    """Reads sample 0 in place of padding, and says which samples those are."""

    dataset: Any

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitem__(self, index: int) -> Any:
        return self.dataset[index]

    def __getitems__(self, indices: list[int]) -> tuple[list[Any], list[bool]]:
        real, read_many = [max(index, 0) for index in indices], getattr(self.dataset, "__getitems__", None)
        return read_many(real) if read_many else [self.dataset[n] for n in real], [n == PADDING for n in indices]


@dataclass
class MarkPadding:
    """A mapping gains "is_padding", and its "loss_mask" is zero there. Any other batch gains a last item."""

    collate: Callable[[list[Any]], Any]

    def __call__(self, read: tuple[list[Any], list[bool]]) -> Any:
        batch, is_padding = self.collate(read[0]), torch.tensor(read[1])
        if not isinstance(batch, Mapping):
            columns = isinstance(batch, tuple | list) and isinstance(read[0][0], tuple | list) and batch is not read[0]
            return [*batch, is_padding] if columns else [batch, is_padding]
        batch = batch if isinstance(batch, MutableMapping) else dict(batch)
        if isinstance(mask := batch.get("loss_mask"), torch.Tensor) and len(mask) == len(is_padding):
            batch["loss_mask"] = mask.masked_fill(is_padding.view(-1, *[1] * (mask.dim() - 1)), 0)
        batch["is_padding"] = is_padding
        return batch
