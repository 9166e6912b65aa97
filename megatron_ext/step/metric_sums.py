"""Weighted means over microbatches and ranks, fetched from the device once."""

from typing import Any

import torch
import torch.distributed as dist

from megatron_ext.errors import ConfigError


class MetricSums:
    """Ranks may report different names. Names are exchanged only when a new one appears, so keep the tally."""

    def __init__(self, device: torch.device, group: Any = None, distributed: bool = True) -> None:
        self.device, self.group = device, group
        self.distributed = distributed and dist.is_initialized() and dist.get_world_size(group) > 1
        self._names: list[str] = []
        self._entries: dict[str, list[torch.Tensor]] = {}

    def _scalar(self, name: str, value: Any) -> torch.Tensor:
        if isinstance(value, int | float):
            return torch.full((), value, dtype=torch.float64, device=self.device)
        tensor = value.detach() if isinstance(value, torch.Tensor) else torch.as_tensor(value)
        if tensor.numel() != 1:
            raise ConfigError(f"{name!r} must be one number, and has the shape {tuple(tensor.shape)}.")
        return (tensor.reshape(()) if tensor.ndim else tensor).to(self.device, torch.float64, copy=True)

    def add(self, name: str, total: Any, weight: Any) -> None:
        self._entries.setdefault(name, []).extend((self._scalar(name, total), self._scalar(name, weight)))

    def add_mean(self, name: str, mean: Any, weight: Any) -> None:
        """The mean over nothing is often NaN; with a weight of 0 it is left out."""
        weight = self._scalar(name, weight)
        self.add(name, torch.where(weight > 0, self._scalar(name, mean) * weight, 0), weight)

    def clear(self) -> None:
        self._entries = {}

    def reduce(self) -> dict[str, tuple[float, float]]:
        """(total, weight) for each name that some rank reported since the last call."""
        entries, self._entries = self._entries, {}
        while True:
            sums = torch.zeros(len(self._names) + 1, 3, dtype=torch.float64, device=self.device)
            sums[-1, 0] = bool(entries.keys() - set(self._names))
            for row, name in enumerate(self._names):
                if name in entries:
                    sums[row, :2] = torch.stack(entries[name]).view(-1, 2).sum(0)
                    sums[row, 2] = 1
            if self.distributed:
                dist.all_reduce(sums, group=self.group)
            *rows, (unknown, _, _) = sums.tolist()
            if not unknown:
                return {name: (row[0], row[1]) for name, row in zip(self._names, rows, strict=True) if row[2]}
            names = [list(entries)] * (dist.get_world_size(self.group) if self.distributed else 1)
            if self.distributed:
                dist.all_gather_object(names, list(entries), self.group)
            self._names = sorted({*self._names, *(name for each in names for name in each)})


def mean(total: float, weight: float) -> float:
    return total / weight if weight else float("nan")
