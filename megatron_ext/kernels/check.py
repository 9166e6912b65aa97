"""Comparing each kernel with its plain form, on the tensors that a real step gives it."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from megatron_ext.kernels.kernel import Kernel, intercepted


@contextmanager
def comparing() -> Iterator[dict[str, float]]:
    """Gives the largest relative difference so far for each kernel that has run in its fast form."""
    differences: dict[str, float] = {}

    def run_both(kernel: Kernel[..., Any], args: tuple[Any, ...]) -> Any:
        if not kernel.is_fast_for(args):
            return kernel.run(args)
        before, copies = (tree_map_only(torch.Tensor, torch.clone, args) for _ in range(2))
        expected = kernel.plain(*copies)
        result = kernel.run(args)
        found = [difference(*pair) for pair in zip(_tensors(result), _tensors(expected), strict=True)]
        for old, ours, plain in zip(_tensors(before), _tensors(args), _tensors(copies), strict=True):
            # An update can be far smaller than the tensor that it changes, or far larger than what it leaves.
            found += [difference(ours, plain), difference(ours.double() - old.double(), plain.double() - old.double())]
        if not kernel.failure:
            differences[kernel.name] = max(differences.get(kernel.name, 0.0), *found)
        return result

    with intercepted(run_both):
        yield differences


def difference(ours: torch.Tensor, expected: torch.Tensor) -> float:
    """Relative to the norm of `expected`. It is infinite in place of NaN."""
    gap = float((ours.double() - expected.double()).norm())
    if math.isnan(gap):
        return math.inf
    return gap and gap / max(float(expected.double().norm()), 1e-30)


def _tensors(values: object) -> list[torch.Tensor]:
    return [each for each in tree_leaves(values) if isinstance(each, torch.Tensor)]
