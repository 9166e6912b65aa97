"""What a step asks of a GPU besides arithmetic: memory traffic, launches, and waits of the host."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import astuple, dataclass, replace
from typing import Any

import torch
from megatron.core.pipeline_parallel import schedules
from torch.utils._pytree import tree_leaves

from megatron_ext.mcore.runtime.workarounds import wrap


@dataclass
class Work:
    """Of one rank.

    Attributes:
        bytes_moved: Read and written in the GPU's memory, outside matrix products and attention.
        operations: Those launched, with products and attention. A compiled function counts as one.
        host_waits: How often the host waits for the device.
    """

    bytes_moved: int = 0
    operations: int = 0
    host_waits: int = 0

    def plus(self, other: "Work", times: int = 1) -> "Work":
        return Work(*(own + times * added for own, added in zip(astuple(self), astuple(other), strict=True)))


def size_of(tensors: Iterable[torch.Tensor]) -> int:
    """In bytes. An expanded tensor is only as large as its storage."""
    return sum(min(each.nbytes, each.untyped_storage().nbytes()) for each in tensors if each.is_meta)


class WorkCounter:
    """Tells the work that each microbatch repeats from the rest of a step's."""

    def __init__(self) -> None:
        self.total = Work()
        self._depth = 0
        self._passes: defaultdict[object, list[Work]] = defaultdict(list)  # for each direction and chunk

    def restart(self) -> None:
        self.total = Work()
        self._passes.clear()

    def count(self, bytes_moved: int) -> None:
        """One operation."""
        if not self._depth:
            self.total.bytes_moved += bytes_moved
            self.total.operations += 1

    @contextmanager
    def uncounted(self) -> Iterator[None]:
        self._depth += 1
        try:
            yield
        finally:
            self._depth -= 1

    def of_a_microbatch(self) -> Work:
        """The least of each pass, since the first and the last also do what is needed once a step."""
        work = Work()
        for passes in self._passes.values():
            work = work.plus(Work(*map(min, zip(*map(astuple, passes), strict=True))))
        return work

    def follow_schedules(self) -> None:
        """For the rest of the process."""

        @wrap(schedules, "forward_step")
        def forward(
            original: Callable[..., Any], step: object, data: object, model: object, *args: Any, **kwargs: Any
        ) -> Any:
            with self._pass(("forward", id(model))):
                result = original(step, data, model, *args, **kwargs)
            tree_leaves(result)[0].rehearsed_chunk = id(model)
            return result

        @wrap(schedules, "backward_step")
        def backward(original: Callable[..., Any], inputs: object, outputs: object, *args: Any, **kwargs: Any) -> Any:
            with self._pass(("backward", getattr(tree_leaves(outputs)[0], "rehearsed_chunk", None))):
                return original(inputs, outputs, *args, **kwargs)

    @contextmanager
    def _pass(self, key: object) -> Iterator[None]:
        before = replace(self.total)
        yield
        self._passes[key].append(self.total.plus(before, -1))
