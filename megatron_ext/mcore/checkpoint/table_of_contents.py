"""A checkpoint's `.metadata`, which torch keeps as a pickle, read without running anything."""

import dataclasses
import enum
import io
import pickle
from pathlib import Path

import torch
from torch.distributed.checkpoint.metadata import TensorStorageMetadata

from megatron_ext.errors import ResumeError

_PLAIN_VALUES = {("torch", "Size"), ("torch.serialization", "_get_layout")}
_RECORD_MODULES = {
    "torch.distributed.checkpoint.metadata",
    "torch.distributed.checkpoint.filesystem",
    "torch.distributed.checkpoint.planner",
}


class _RecordsOnly(pickle.Unpickler):
    """Builds torch's plain records, and nothing else."""

    def find_class(self, module: str, name: str) -> object:
        found = None if "." in name else self._allowed(module, name)
        if found is None:
            raise pickle.UnpicklingError(f"it refers to {module}.{name}, which no checkpoint does")
        return found

    def _allowed(self, module: str, name: str) -> object:
        if (module, name) in _PLAIN_VALUES:
            return super().find_class(module, name)
        if module in ("pathlib", "pathlib._local") and name == "PosixPath":
            return super().find_class("pathlib", name)
        if module == "torch" and isinstance(vars(torch).get(name), torch.dtype):
            return vars(torch)[name]
        if module in _RECORD_MODULES:
            found = super().find_class(module, name)
            if isinstance(found, type) and (dataclasses.is_dataclass(found) or issubclass(found, enum.Enum)):
                return found
        return None


def stored_shapes(checkpoint: Path) -> dict[str, tuple[int, ...]]:
    """The shape of each tensor by name. A file that passes here is safe for torch to read again."""
    path = checkpoint / ".metadata"
    try:
        entries = _RecordsOnly(io.BytesIO(path.read_bytes())).load().state_dict_metadata
        return {key: tuple(entry.size) for key, entry in entries.items() if isinstance(entry, TensorStorageMetadata)}
    except Exception as error:
        raise ResumeError(f"{path} is damaged or not a checkpoint's table of contents: {error}") from None
