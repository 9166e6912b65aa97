"""Reading what `torch.save` has pickled for Megatron's own loop, and running none of it."""

import io
from argparse import Namespace
from typing import Any

import torch

from megatron_ext.errors import ResumeError


class Opaque:
    """Stands for any class or function beyond torch's allow-list, such as Megatron's enums. It does nothing."""

    def __init__(self, *_: object) -> None:
        pass

    def __setstate__(self, _: object) -> None:
        pass


def load(data: bytes, origin: object) -> Any:
    """The containers, numbers, strings, tensors and `Namespace` in the pickle. `origin` is what an error calls it."""
    try:
        unknown = torch.serialization.get_unsafe_globals_in_checkpoint(io.BytesIO(data))
        allowed: list[Any] = [(Namespace if name == "argparse.Namespace" else Opaque, name) for name in unknown]
        with torch.serialization.safe_globals(allowed):
            return torch.load(io.BytesIO(data), map_location="cpu", weights_only=True)
    except Exception as error:
        reason = str(error).rpartition("WeightsUnpickler error:")[2].partition("Check the documentation")[0].strip()
        raise ResumeError(f"{origin} is damaged, or holds more than data: {reason[-300:]}") from None
