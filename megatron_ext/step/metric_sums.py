"""Weighted means over microbatches and ranks, fetched from the device once."""

import math
from typing import NamedTuple, TypeAlias

import torch
import torch.distributed as dist

from megatron_ext.errors import ConfigError

Scalar: TypeAlias = torch.Tensor | float
"""One number, on the host or in a tensor."""


def mean(total: float, weight: float) -> float:
    """`total / weight`, or NaN for a mean over nothing."""
    if not weight:
        return math.nan
    return total / weight


class WeightedSum(NamedTuple):
    """A sum, and how many things (tokens, rows, layers) went into it."""

    total: float
    weight: float

    @property
    def mean(self) -> float:
        return mean(self.total, self.weight)


class MetricSums:
    """Collects named sums on the device, and reduces them over the ranks in one collective.

    Ranks may report different names. They exchange names only when a new one appears, so keep the object between steps.

    Args:
        device: Where the sums are kept and reduced.
        group: The ranks to reduce over; by default all.
        distributed: False keeps the sums to this rank.

    Attributes:
        passengers: The sums of the tensor that was last given to `reduce`.
    """

    def __init__(self, device: torch.device, group: dist.ProcessGroup | None = None, distributed: bool = True) -> None:
        self.device = device
        self.group = group
        self.distributed = distributed and dist.is_initialized() and dist.get_world_size(group) > 1
        self.passengers: list[float] = []
        self._known_names: list[str] = []  # the same list on all ranks
        self._entries: dict[str, list[torch.Tensor]] = {}  # for each name: total, weight, total, weight, ...

    def add(self, name: str, total: Scalar, weight: Scalar) -> None:
        """Add a sum over `weight` things."""
        entries = self._entries.setdefault(name, [])
        entries.extend((self._on_device(name, total), self._on_device(name, weight)))

    def add_mean(self, name: str, mean: object, weight: Scalar) -> None:
        """Add a mean over `weight` things. The mean over nothing is often NaN, so with a weight of 0 it is left out."""
        weight = self._on_device(name, weight)
        total = torch.where(weight > 0, self._on_device(name, mean) * weight, 0)
        self.add(name, total, weight)

    def _on_device(self, name: str, value: object) -> torch.Tensor:
        """A float64 copy without dimensions; a copy, because Megatron changes a loss in place."""
        if isinstance(value, int | float):
            return torch.full((), value, dtype=torch.float64, device=self.device)
        if isinstance(value, torch.Tensor):
            tensor = value.detach()
        else:
            tensor = torch.as_tensor(value)
        if tensor.numel() != 1:
            raise ConfigError(f"{name!r} must be one number, and has the shape {tuple(tensor.shape)}.")
        if tensor.ndim:
            tensor = tensor.reshape(())
        return tensor.to(self.device, torch.float64, copy=True)

    def clear(self) -> None:
        """Forget what was added, as by a step that failed."""
        self._entries = {}

    def reduce(self, passengers: torch.Tensor | None = None) -> dict[str, WeightedSum]:
        """The sum of each name that some rank added since the last call. All ranks call this, and get the same.

        `passengers`, a flat float64 tensor of one size on all ranks, is summed in the same collective.
        """
        entries = self._entries
        self.clear()
        sums = self._reduce_known_names(entries, passengers)
        while sums is None:
            self._learn_names(list(entries))
            sums = self._reduce_known_names(entries, passengers)
        return sums

    def _reduce_known_names(
        self, entries: dict[str, list[torch.Tensor]], passengers: torch.Tensor | None
    ) -> dict[str, WeightedSum] | None:
        """The sums, or None if some rank has a name that the others do not know yet."""
        # A row for each name: total, weight, ranks that reported it. The last row counts the ranks with new names.
        table = torch.zeros(len(self._known_names) + 1, 3, dtype=torch.float64, device=self.device)
        table[-1, 0] = bool(entries.keys() - set(self._known_names))
        for row, name in enumerate(self._known_names):
            if name in entries:
                table[row, :2] = torch.stack(entries[name]).view(-1, 2).sum(0)
                table[row, 2] = 1
        message = table.view(-1) if passengers is None else torch.cat([table.view(-1), passengers])
        if self.distributed:
            dist.all_reduce(message, group=self.group)
        numbers = message.tolist()
        rows = [numbers[start : start + 3] for start in range(0, table.numel(), 3)]
        self.passengers = numbers[table.numel() :]
        ranks_with_new_names = rows.pop()[0]
        if ranks_with_new_names:
            return None
        sums = {}
        for name, (total, weight, reporters) in zip(self._known_names, rows, strict=True):
            if reporters:
                sums[name] = WeightedSum(total, weight)
        return sums

    def _learn_names(self, own_names: list[str]) -> None:
        names_by_rank = [own_names]
        if self.distributed:
            names_by_rank *= dist.get_world_size(self.group)
            dist.all_gather_object(names_by_rank, own_names, self.group)
        self._known_names = sorted(set(self._known_names).union(*names_by_rank))
