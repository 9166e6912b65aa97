"""Cutting a nested batch into microbatches."""

import copy
from collections.abc import Iterator, Mapping, MutableMapping
from typing import Any

import numpy as np
import torch

from megatron_ext.errors import ConfigError


def _has_rows(value: Any) -> bool:
    return isinstance(value, torch.Tensor | np.ndarray) and value.ndim > 0


def _arrays(value: Any, path: str) -> Iterator[tuple[str, int]]:
    if _has_rows(value):
        yield path, len(value)
    elif isinstance(value, Mapping | list | tuple):
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _arrays(item, f"{path}[{key!r}]")


def count_rows(batch: Any) -> int:
    """The first dimension, on which all tensors in the batch must agree."""
    sizes: dict[int, str] = {}
    for path, size in _arrays(batch, "batch"):
        sizes.setdefault(size, path)
    if len(sizes) != 1:
        found = ", ".join(f"{path} has {size}" for size, path in sizes.items()) or "it has no tensor"
        raise ConfigError(f"the tensors of a batch need one number of rows: {found}.")
    return next(iter(sizes))


def cut(value: Any, part: slice, rows: int) -> Any:
    """Tensors are cut, and so are lists with one plain item for each row, such as texts. The rest is passed on."""
    if _has_rows(value):
        return value[part]
    if isinstance(value, Mapping):
        result = copy.copy(value) if isinstance(value, MutableMapping) else {}
        result.update({key: cut(item, part, rows) for key, item in value.items()})
        return result
    if not isinstance(value, list | tuple):
        return value
    if len(value) == rows and not any(_arrays(value, "")):
        return value[part]
    items = [cut(item, part, rows) for item in value]
    return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
