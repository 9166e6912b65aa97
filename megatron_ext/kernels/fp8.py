"""Matrix products in fp8, with one scale for each tensor, taken from its present values: the recipe "tensorwise"."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch.nn import functional

from megatron_ext.kernels.kernel import compiled, fast_form_of

Tensor = torch.Tensor

E4M3 = torch.float8_e4m3fn
E5M2 = torch.float8_e5m2
_ALIGNMENT = 16  # cuBLAS wants the sizes of fp8 matrices to be multiples of this
_SMALLEST_SCALE = 1e-30

_caches: list[dict[Tensor, tuple["Scaled", "Scaled"]]] = []


class Recipe(NamedTuple):
    """Weights and activations are always E4M3.

    Attributes:
        gradient_dtype: E5M2 for Megatron's format "hybrid".
        for_weight_gradients: Whether their product is in fp8 too.
    """

    gradient_dtype: torch.dtype
    for_weight_gradients: bool


class Scaled(NamedTuple):
    """A matrix that stands for `values * scale`."""

    values: Tensor
    scale: Tensor


def cast(matrix: Tensor, dtype: torch.dtype) -> tuple[Scaled, Scaled]:
    """The matrix and its transpose, as each factor of a product must have its summed axis last in memory."""
    values, transposed, scale = _cast(matrix, dtype)
    return Scaled(values, scale), Scaled(transposed, scale)


def cast_weight(weight: Tensor) -> tuple[Scaled, Scaled]:
    if not _caches:
        return cast(weight, E4M3)
    if weight not in _caches[-1]:
        _caches[-1][weight] = cast(weight, E4M3)
    return _caches[-1][weight]


@contextmanager
def weights_unchanged() -> Iterator[None]:
    """Around the microbatches of a step, which then share one cast of each weight."""
    _caches.append({})
    try:
        yield
    finally:
        _caches.pop()


def product(left: Scaled, right: Scaled, dtype: torch.dtype) -> Tensor:
    """`left @ right.T`."""
    return _scaled_product(left.values, right.values, left.scale, right.scale, dtype)


@compiled
def _cast(matrix: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor, Tensor]:
    largest = torch.finfo(dtype).max
    scale = (matrix.abs().amax().float() / largest).clamp_min(_SMALLEST_SCALE)
    values = (matrix.float() / scale).clamp(-largest, largest).to(dtype)
    return values, values.t().contiguous(), scale


def _product(left: Tensor, right: Tensor, left_scale: Tensor, right_scale: Tensor, dtype: torch.dtype) -> Tensor:
    return (left.float() @ right.float().t() * (left_scale * right_scale)).to(dtype)


@fast_form_of(_product, on_cpu=True)
def _scaled_product(left: Tensor, right: Tensor, left_scale: Tensor, right_scale: Tensor, dtype: torch.dtype) -> Tensor:
    output = torch._scaled_mm(_aligned(left), _aligned(right).t(), left_scale, right_scale, out_dtype=dtype)
    return output[: len(left), : len(right)].contiguous()


def _aligned(values: Tensor) -> Tensor:
    rows, columns = (-size % _ALIGNMENT for size in values.shape)
    if not rows and not columns:
        return values.contiguous()
    return functional.pad(values.view(torch.uint8), (0, columns, 0, rows)).view(values.dtype)
