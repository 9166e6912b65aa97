"""From the QKV projection to attention's inputs in one pass: the split, the norms of queries and keys, and rope."""

from typing import Any, NamedTuple

import torch

from megatron_ext.kernels.kernel import compiled
from megatron_ext.kernels.norm import Norm, norm_backward, norm_forward

Tensor = torch.Tensor


class Rotation(NamedTuple):
    """Rope's tables, as [position, 1, 1, channel]. They may cover only the first channels of a head.

    With `interleaved`, neighbouring channels form the pairs, and else the two halves do.
    """

    cos: Tensor
    sin: Tensor
    interleaved: bool


def split_qkv(
    projection: Tensor, rotation: Rotation | None, norms: tuple[Norm, Norm] | None
) -> tuple[Tensor, Tensor, Tensor]:
    """Queries, keys and values, as [position, row, head, channel].

    `projection` is [position, row, group, head, channel], and a group has its queries, then a key and a value. `norms`
    are those of queries and of keys, and differ only in their parameters.
    """
    parameters: tuple[Tensor | None, ...] = (None,) * 4
    settings = (0.0, 0)
    if norms:
        parameters = (norms[0].weight, norms[0].bias, norms[1].weight, norms[1].bias)
        settings = (norms[0].eps, norms[0].offset)
    outputs: tuple[Tensor, Tensor, Tensor] = _SplitQKV.apply(projection, rotation, settings, *parameters)
    return outputs


def _rotate(heads: Tensor, cos: Tensor | None, sin: Tensor | None, interleaved: bool) -> Tensor:
    if cos is None or sin is None:
        return heads
    width = cos.shape[-1]
    turning = heads[..., :width].float()
    if interleaved:
        partners = torch.stack([-turning[..., 1::2], turning[..., ::2]], -1).flatten(-2)
    else:
        partners = torch.cat([-turning[..., width // 2 :], turning[..., : width // 2]], -1)
    turned = turning * cos + partners * sin
    if width == heads.shape[-1]:
        return turned
    return torch.cat([turned, heads[..., width:].float()], -1)


def _queries_and_keys(projection: Tensor) -> tuple[Tensor, Tensor]:
    return projection[..., :-2, :].flatten(2, 3), projection[..., -2, :]


@compiled
def _forward(
    projection: Tensor,
    cos: Tensor | None,
    sin: Tensor | None,
    interleaved: bool,
    eps: float,
    offset: int,
    *parameters: Tensor | None,
) -> tuple[Tensor, ...]:
    outputs = []
    for heads, weight, bias in zip(_queries_and_keys(projection), parameters[::2], parameters[1::2], strict=True):
        if weight is not None:
            heads = norm_forward(heads, weight, bias, eps, offset)
        outputs.append(_rotate(heads, cos, sin, interleaved).to(projection.dtype))
    values = projection[..., -1, :].clone(memory_format=torch.contiguous_format)  # a view would keep the projection
    return *outputs, values


@compiled
def _backward(
    of_queries: Tensor,
    of_keys: Tensor,
    of_values: Tensor,
    projection: Tensor | None,
    cos: Tensor | None,
    sin: Tensor | None,
    interleaved: bool,
    eps: float,
    offset: int,
    *parameters: Tensor | None,
) -> tuple[Tensor | None, ...]:
    parts = []
    of_parameters: list[Tensor | None] = []
    for number, gradient in enumerate((of_queries, of_keys)):
        gradient = _rotate(gradient, cos, None if sin is None else -sin, interleaved)
        weight, bias = parameters[2 * number : 2 * number + 2]
        of_weight = of_bias = None
        if projection is not None and weight is not None:
            heads = _queries_and_keys(projection)[number]
            gradient, of_weight, of_bias = norm_backward(gradient, heads, weight, bias, eps, offset)
        parts.append(gradient.to(of_values.dtype).unflatten(2, (of_values.shape[2], -1)))
        of_parameters += [of_weight, of_bias]
    return torch.cat([*parts, of_values.unsqueeze(3)], 3), *of_parameters


class _SplitQKV(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any,
        projection: Tensor,
        rotation: Rotation | None,
        settings: tuple[float, int],
        *parameters: Tensor | None,
    ) -> tuple[Tensor, ...]:
        cos, sin, interleaved = rotation or (None, None, False)
        context.settings = cos, sin, interleaved, *settings
        context.save_for_backward(None if parameters[0] is None else projection, *parameters)  # only norms need it
        return _forward(projection, cos, sin, interleaved, *settings, *parameters)

    @staticmethod
    def backward(context: Any, of_queries: Tensor, of_keys: Tensor, of_values: Tensor) -> tuple[Tensor | None, ...]:
        projection, *parameters = context.saved_tensors
        of_projection, *of_parameters = _backward(
            of_queries, of_keys, of_values, projection, *context.settings, *parameters
        )
        return of_projection, None, None, *of_parameters
