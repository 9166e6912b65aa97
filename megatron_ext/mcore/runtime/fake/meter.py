"""The live bytes of the fake device, by what they hold."""

import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch

PARTS = ("weights", "gradients", "optimizer", "activations", "logits")


@dataclass(slots=True)
class Block:
    """The storage of some tensors.

    Attributes:
        size: In bytes.
        part: One of `PARTS`.
        values: A copy on the host, if its content is known.
        is_real: False if the code asked for a `meta` tensor, which has no memory on a GPU either.
    """

    size: int
    part: str
    values: torch.UntypedStorage | None = None
    is_real: bool = True


class Meter:
    """Counts a storage from when an operation puts it out until torch frees it.

    Attributes:
        live: The bytes of each part now.
        peak: The same, at the moment when their sum was highest.
        history: The same, after each allocation.
        phase: The part that new storages belong to.
        logit_columns: This rank's share of the vocabulary. Activations with so many columns are logits.
    """

    def __init__(self) -> None:
        self.live = dict.fromkeys(PARTS, 0)
        self.phase = "activations"
        self.logit_columns: int | None = None
        self._blocks: dict[int, tuple[Block, weakref.ref[torch.UntypedStorage]]] = {}
        self._fused_depth = 0
        self.restart()

    def restart(self) -> None:
        """Forget the past."""
        self.peak = dict(self.live)
        self.history = [tuple(self.live.values())]
        self._highest = sum(self.live.values())

    def block_of(self, tensor: torch.Tensor) -> Block:
        """That of its storage, which is counted from now on."""
        storage = tensor.untyped_storage()
        key = id(storage)
        if key not in self._blocks:
            is_logits = self.phase == "activations" and tensor.dim() > 1 and tensor.shape[-1] == self.logit_columns
            block = Block(0, "logits" if is_logits else self.phase)
            self._blocks[key] = block, weakref.ref(storage, lambda _: self._free(key))
        block = self._blocks[key][0]
        if block.is_real and (growth := storage.nbytes() - block.size):
            block.size += growth
            block.values = None
            self.live[block.part] += growth
            self._note()
        return block

    def label(self, tensors: Iterable[torch.Tensor], part: str) -> None:
        """Count these under another part."""
        for tensor in tensors:
            if tensor.is_meta:
                block = self.block_of(tensor)
                self.live[block.part] -= block.size
                self.live[part] += block.size
                block.part = part

    def leave_out(self, make: Callable[[], torch.Tensor]) -> torch.Tensor:
        """Make a tensor that is not counted."""
        with self.fused():
            tensor = make()
            block = self.block_of(tensor)
            self.live[block.part] -= block.size
            block.size = 0
            block.is_real = False
        return tensor

    @contextmanager
    def fused(self) -> Iterator[None]:
        """Around what is one kernel on a GPU. Only the tensors that outlive it reach the memory."""
        self._fused_depth += 1
        try:
            yield
        finally:
            self._fused_depth -= 1
        self._note()

    def _note(self) -> None:
        if self._fused_depth:
            return
        now = tuple(self.live.values())
        self.history.append(now)
        if sum(now) > self._highest:
            self._highest = sum(now)
            self.peak = dict(self.live)

    def _free(self, key: int) -> None:
        block, _ = self._blocks.pop(key)
        self.live[block.part] -= block.size
