"""Cutting a nested batch into microbatches."""

import copy
from collections.abc import Iterator, Mapping, MutableMapping
from typing import Any, TypeAlias

import numpy as np
import torch

from megatron_ext.errors import ConfigError

NestedBatch: TypeAlias = Any
"""Any nesting of dicts, lists and tuples, with tensors, arrays and plain values as its leaves."""


def _has_rows(value: object) -> bool:
    return isinstance(value, torch.Tensor | np.ndarray) and value.ndim > 0


def _row_counts(value: NestedBatch, path: str) -> Iterator[tuple[str, int]]:
    """The path and the number of rows of each tensor or array within `value`."""
    if _has_rows(value):
        yield path, len(value)
    elif isinstance(value, Mapping):
        for key, item in value.items():
            yield from _row_counts(item, f"{path}[{key!r}]")
    elif isinstance(value, list | tuple):
        for index, item in enumerate(value):
            yield from _row_counts(item, f"{path}[{index}]")


def count_rows(batch: NestedBatch) -> int:
    """The first dimension, on which all tensors in the batch must agree."""
    first_path_with: dict[int, str] = {}
    for path, rows in _row_counts(batch, "batch"):
        first_path_with.setdefault(rows, path)
    if not first_path_with:
        raise ConfigError("the tensors of a batch need one number of rows: it has no tensor.")
    if len(first_path_with) > 1:
        found = ", ".join(f"{path} has {rows}" for rows, path in first_path_with.items())
        raise ConfigError(f"the tensors of a batch need one number of rows: {found}.")
    return next(iter(first_path_with))


def cut(value: NestedBatch, part: slice, rows: int) -> NestedBatch:
    """Some of a batch's `rows`, in containers of the same types.

    Tensors are cut, and so are lists with one plain item for each row, such as texts. All else is passed on whole.
    """
    if _has_rows(value):
        return value[part]
    if isinstance(value, Mapping):
        return _cut_mapping(value, part, rows)
    if not isinstance(value, list | tuple):
        return value
    if len(value) == rows and not any(_row_counts(value, "")):
        return value[part]
    items = [cut(item, part, rows) for item in value]
    if hasattr(value, "_fields"):  # a named tuple
        return type(value)(*items)
    return type(value)(items)


def _cut_mapping(mapping: Mapping[object, NestedBatch], part: slice, rows: int) -> Mapping[object, NestedBatch]:
    items = {key: cut(item, part, rows) for key, item in mapping.items()}
    if not isinstance(mapping, MutableMapping):
        return items
    result = copy.copy(mapping)  # keeps the class, such as a tokenizer's BatchEncoding
    result.update(items)
    return result
