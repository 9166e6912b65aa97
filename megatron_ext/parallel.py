"""`World`: this rank's place among the others, and the few collectives that keep them agreed."""

import socket
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from megatron_ext.errors import ConfigError, Error
from megatron_ext.files import digest_of
from megatron_ext.layout import Layout

T = TypeVar("T")


@dataclass(frozen=True)
class World:
    """Made by `initialize`. Every method is a collective: all ranks call it, unless it says otherwise."""

    layout: Layout
    device: torch.device
    rank: int
    size: int
    data_rank: int
    data_size: int
    tensor_rank: int
    pipeline_rank: int
    context_rank: int
    tensor_group: Any
    data_group: Any
    timeout_minutes: float

    @property
    def is_first_stage(self) -> bool:
        return self.pipeline_rank == 0

    @property
    def is_last_stage(self) -> bool:
        return self.pipeline_rank == self.layout.pipeline - 1

    def broadcast_flags(self, *flags: bool) -> tuple[bool, ...]:
        """Rank 0's flags, on every rank."""
        tensor = torch.tensor([bool(flag) for flag in flags], dtype=torch.int32, device=self.device)
        dist.broadcast(tensor, 0)
        return tuple(map(bool, tensor.tolist()))

    def any_rank(self, flag: bool) -> bool:
        """Whether any rank raised the flag."""
        return self.maximum([float(bool(flag))])[0] > 0

    def maximum(self, values: list[float]) -> list[float]:
        if self.size == 1:
            return values
        tensor = torch.tensor(values, dtype=torch.float64, device=self.device)
        dist.all_reduce(tensor, dist.ReduceOp.MAX)
        return tensor.tolist()

    def broadcast_object(self, value: T) -> T:
        """Rank 0's value, on every rank."""
        box = [value]
        dist.broadcast_object_list(box, 0)
        return box[0]

    def gather_objects(self, value: T) -> list[T]:
        """Every rank's value, on every rank."""
        values = [value] * self.size
        dist.all_gather_object(values, value)
        return values

    def broadcast_batch(self, buffer: torch.Tensor) -> None:
        """Fill `buffer` from tensor rank 0. Only the ranks of one tensor-parallel group call this together."""
        if self.layout.tensor > 1:
            dist.broadcast(buffer, dist.get_global_rank(self.tensor_group, 0), self.tensor_group)

    @contextmanager
    def together(self) -> Iterator[None]:
        """Run work without collectives. If it raises on one rank, it raises on all, with that rank's message."""
        failure = None
        try:
            yield
        except Exception as error:
            failure = error
        if not self.any_rank(failure is not None):
            return
        ours = isinstance(failure, Error)
        message = f"{'' if ours else type(failure).__name__ + ': '}{failure}"
        report = (type(failure) if ours else RuntimeError, f"{message} [{self._name()}]") if failure else None
        kind, message = next(each for each in self.gather_objects(report) if each)
        raise failure or kind(message)

    def check_same(self, facts: dict[str, Any]) -> None:
        """Refuse to go on unless all ranks have the same JSON `facts`, and name a rank that differs from the most."""
        reports = self.gather_objects(digest_of(facts))
        usual = max(dict.fromkeys(reports), key=reports.count)
        odd = next((rank for rank, report in enumerate(reports) if report != usual), None)
        if odd is None:
            return
        pair = (odd, reports.index(usual))
        details = self.gather_objects((self._name(), facts) if self.rank in pair else ("", {}))
        (name, found), (other, expected) = (details[rank] for rank in pair)
        key = next(key for key in {**expected, **found} if found.get(key) != expected.get(key))
        raise ConfigError(
            f"{name} differs from {other} in {key}: {found.get(key)!r:.300} against {expected.get(key)!r:.300}. "
            "Give every node the same software, flags and data."
        )

    def _name(self) -> str:
        return f"rank {self.rank} on {socket.gethostname()}"


current: World | None = None  # the latest from `initialize`, for functions whose rank arguments are optional
