"""All experts of a layer in one grouped product, and the moving of tokens to them by gathers in both directions.

A row is one token's visit to one expert. Scatters would need atomic additions, which are slow in 16 bits and give
other bits in each run.
"""

import itertools
from typing import Any, NamedTuple

import torch

from megatron_ext.kernels.kernel import compiled, fast_form_of
from megatron_ext.kernels.linear import takes_gradient

Tensor = torch.Tensor


class Routes(NamedTuple):
    """Which rows belong to which token. The rows are sorted by expert.

    Attributes:
        tokens: [row]: the token of each row.
        rows: [token, visit]: the rows of each token.
    """

    tokens: Tensor
    rows: Tensor


def routes_to(experts: Tensor) -> tuple[Routes, Tensor]:
    """From each token's experts, as [token, visit]. The second result is the expert of each row."""
    of_rows, order = experts.flatten().sort(stable=True)
    rows = torch.empty_like(order).scatter_(0, order, torch.arange(len(order), device=order.device))
    return Routes(order // experts.shape[1], rows.view(experts.shape)), of_rows


def spread(tokens: Tensor, routes: Routes) -> Tensor:
    """A copy of each token for each of its rows."""
    rows: Tensor = _Move.apply(tokens, routes, True)
    return rows


def collect(rows: Tensor, routes: Routes) -> Tensor:
    """For each token, the sum of its rows."""
    tokens: Tensor = _Move.apply(rows, routes, False)
    return tokens


def grouped_linear(rows: Tensor, weights: Tensor, ends: Tensor, buffer: Tensor | None = None) -> Tensor:
    """Each expert's rows by its matrix of `weights`, which are [expert, output, input].

    `ends` has the end of each expert's rows, as int32 on the device. The weights' gradient is added to `buffer`.
    """
    output: Tensor = _GroupedLinear.apply(rows, weights, ends, buffer)
    return output


@compiled
def _sum_rows(rows: Tensor, places: Tensor) -> Tensor:
    return rows[places].sum(1)


def _move(values: Tensor, routes: Routes, to_rows: bool) -> Tensor:
    if to_rows:
        return values.index_select(0, routes.tokens)
    if routes.rows.shape[1] == 1:
        return values.index_select(0, routes.rows[:, 0])
    return _sum_rows(values, routes.rows)


class _Move(torch.autograd.Function):
    """Each direction is the other's backward pass."""

    @staticmethod
    def forward(context: Any, values: Tensor, routes: Routes, to_rows: bool) -> Tensor:
        context.save_for_backward(*routes)
        context.to_rows = to_rows
        return _move(values, routes, to_rows)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return _move(gradient, Routes(*context.saved_tensors), not context.to_rows), None, None


def _grouped_product(left: Tensor, right: Tensor, ends: Tensor) -> Tensor:
    """If `right` is a stack, `ends` divides the rows of `left`. Else it divides the summed axis, giving a stack."""
    groups = [slice(start, stop) for start, stop in itertools.pairwise([0, *ends.tolist()])]
    if right.dim() == 3:
        return torch.cat([left[group] @ matrix for group, matrix in zip(groups, right, strict=True)])
    return torch.stack([left[:, group] @ right[group] for group in groups])


@fast_form_of(_grouped_product, on_cpu=True)
def _multiply(left: Tensor, right: Tensor, ends: Tensor) -> Tensor:
    if not left.numel():  # no token has come to this rank, and the operator needs an address
        return left.new_zeros((0, right.shape[2]) if right.dim() == 3 else (len(ends), len(left), right.shape[1]))
    return torch._grouped_mm(left, right, ends)


@compiled
def _add_gradients(buffer: Tensor, gradients: Tensor, ends: Tensor) -> None:
    """The grouped product may leave the result of an expert without rows unwritten."""
    has_rows = ends.diff(prepend=ends.new_zeros(1)) > 0
    buffer.add_(torch.where(has_rows[:, None, None], gradients, 0))


class _GroupedLinear(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, rows: Tensor, weights: Tensor, ends: Tensor, buffer: Tensor | None) -> Tensor:
        rows = rows.to(weights.dtype).contiguous()
        context.save_for_backward(rows, weights, ends)
        context.buffer = buffer
        return _multiply(rows, weights.mT, ends)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, Tensor | None, None, None]:
        rows, weights, ends = context.saved_tensors
        gradient = gradient.to(weights.dtype).contiguous()
        dense = None
        if context.needs_input_grad[1]:
            dense = None if takes_gradient(context.buffer) else torch.zeros_like(weights)
            _add_gradients(context.buffer if dense is None else dense, _multiply(gradient.t(), rows, ends), ends)
        return _multiply(gradient, weights, ends), dense, None, None
