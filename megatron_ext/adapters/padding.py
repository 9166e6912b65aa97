"""Making a sampler's padding visible in the batches that come out of a DataLoader."""

from collections.abc import Callable, Mapping, MutableMapping
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, TypeAlias

import torch
from torch.utils.data import Dataset

PADDING = -1
"""The index that a sampler gives for a sample of padding."""

Sample: TypeAlias = Any
"""An item of the user's dataset."""

Collated: TypeAlias = Any
"""A batch, as the user's collate function makes it."""

Collate: TypeAlias = Callable[[list[Sample]], Collated]


class MapDataset(Protocol):
    """Anything with a length whose samples can be read by index: a torch or Hugging Face dataset, a list."""

    def __len__(self) -> int: ...

    def __getitem__(self, index: int, /) -> Sample: ...


class PaddedSamples(NamedTuple):
    """The samples of one batch before they are collated, and which of them are padding."""

    samples: list[Sample]
    is_padding: list[bool]


@dataclass
class PaddedDataset(Dataset[Sample]):
    """Reads sample 0 in place of padding, and says which samples those are. It goes with `MarkPadding`."""

    dataset: MapDataset

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitem__(self, index: int) -> Sample:
        return self.dataset[index]

    def __getitems__(self, indices: list[int]) -> PaddedSamples:
        """A DataLoader calls this for each batch, and passes the result to its collate function."""
        readable = [max(index, 0) for index in indices]
        read_many = getattr(self.dataset, "__getitems__", None)
        if read_many:
            samples = read_many(readable)
        else:
            samples = [self.dataset[index] for index in readable]
        return PaddedSamples(samples, [index == PADDING for index in indices])


@dataclass
class MarkPadding:
    """A collate function that adds the boolean tensor `is_padding` to the batch that `collate` makes.

    A mapping gains it as a key, and its "loss_mask" is zero for padding. Any other batch gains it as a last item.
    """

    collate: Collate

    def __call__(self, read: PaddedSamples) -> Collated:
        batch = self.collate(read.samples)
        is_padding = torch.tensor(read.is_padding)
        if isinstance(batch, Mapping):
            return _mark_mapping(batch, is_padding)
        if _is_list_of_columns(batch, read.samples):
            return [*batch, is_padding]
        return [batch, is_padding]


def _is_list_of_columns(batch: Collated, samples: list[Sample]) -> bool:
    """Whether samples such as (x, y) became (all x, all y), and did not stay a list of samples."""
    return isinstance(batch, tuple | list) and isinstance(samples[0], tuple | list) and batch is not samples


def _mark_mapping(batch: Mapping[str, object], is_padding: torch.Tensor) -> Mapping[str, object]:
    if not isinstance(batch, MutableMapping):
        batch = dict(batch)
    mask = batch.get("loss_mask")
    if isinstance(mask, torch.Tensor) and len(mask) == len(is_padding):
        other_dimensions = [1] * (mask.dim() - 1)
        batch["loss_mask"] = mask.masked_fill(is_padding.view(-1, *other_dimensions), 0)
    batch["is_padding"] = is_padding
    return batch
