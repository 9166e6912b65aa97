"""LayerNorm and RMSNorm, alone or after the residual connection's sum. They compute in fp32, and keep their input."""

from typing import Any, NamedTuple

import torch

from megatron_ext.kernels.kernel import compiled

Tensor = torch.Tensor


class Norm(NamedTuple):
    """The parameters of a LayerNorm or, without a bias, of an RMSNorm. It scales by `offset + weight`."""

    weight: Tensor
    bias: Tensor | None
    eps: float
    offset: int = 0


def normalize(hidden: Tensor, norm: Norm) -> Tensor:
    output: Tensor = _Normalize.apply(hidden, *norm)
    return output


def add_and_normalize(residual: Tensor, branch: Tensor, bias: Tensor | None, norm: Norm) -> tuple[Tensor, Tensor]:
    """The sum of the first three, and its norm."""
    outputs: tuple[Tensor, Tensor] = _AddAndNormalize.apply(residual, branch, bias, *norm)
    return outputs


def _standardized(hidden: Tensor, centred: bool, eps: float) -> tuple[Tensor, Tensor]:
    hidden = hidden.float()
    if centred:
        hidden = hidden - hidden.mean(-1, keepdim=True)
    factor = (hidden.square().mean(-1, keepdim=True) + eps).rsqrt()
    return hidden * factor, factor


def norm_forward(hidden: Tensor, weight: Tensor, bias: Tensor | None, eps: float, offset: int) -> Tensor:
    """In fp32, for use inside a kernel."""
    output = _standardized(hidden, bias is not None, eps)[0] * (weight.float() + offset)
    return output if bias is None else output + bias


def norm_backward(
    gradient: Tensor, hidden: Tensor, weight: Tensor, bias: Tensor | None, eps: float, offset: int
) -> tuple[Tensor, Tensor, Tensor | None]:
    """The gradients of `hidden`, which is in fp32, and of the weight and the bias. For use inside a kernel."""
    standard, factor = _standardized(hidden, bias is not None, eps)
    gradient = gradient.float()
    of_standard = gradient * (weight.float() + offset)
    of_hidden = of_standard - standard * (of_standard * standard).mean(-1, keepdim=True)
    of_bias = None
    if bias is not None:
        of_hidden = of_hidden - of_standard.mean(-1, keepdim=True)
        of_bias = _sum_over_tokens(gradient).to(bias.dtype)
    return of_hidden * factor, _sum_over_tokens(gradient * standard).to(weight.dtype), of_bias


def _sum_over_tokens(values: Tensor) -> Tensor:
    return values.flatten(0, -2).sum(0)


@compiled
def _forward(hidden: Tensor, weight: Tensor, bias: Tensor | None, eps: float, offset: int) -> Tensor:
    return norm_forward(hidden, weight, bias, eps, offset).to(hidden.dtype)


@compiled
def _forward_with_residual(
    residual: Tensor,
    branch: Tensor,
    branch_bias: Tensor | None,
    weight: Tensor,
    bias: Tensor | None,
    eps: float,
    offset: int,
) -> tuple[Tensor, Tensor]:
    if branch_bias is not None:
        branch = branch + branch_bias
    total = residual + branch
    return total, norm_forward(total, weight, bias, eps, offset).to(total.dtype)


@compiled
def _backward(
    gradient: Tensor,
    of_sum: Tensor | None,
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    eps: float,
    offset: int,
) -> tuple[Tensor, Tensor, Tensor | None]:
    of_hidden, of_weight, of_bias = norm_backward(gradient, hidden, weight, bias, eps, offset)
    if of_sum is not None:
        of_hidden = of_hidden + of_sum
    return of_hidden.to(hidden.dtype), of_weight, of_bias


class _Normalize(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, eps: float, offset: int) -> Tensor:
        context.save_for_backward(hidden, weight, bias)
        context.settings = eps, offset
        return _forward(hidden, weight, bias, eps, offset)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return *_backward(gradient, None, *context.saved_tensors, *context.settings), None, None


class _AddAndNormalize(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any,
        residual: Tensor,
        branch: Tensor,
        branch_bias: Tensor | None,
        weight: Tensor,
        bias: Tensor | None,
        eps: float,
        offset: int,
    ) -> tuple[Tensor, Tensor]:
        total, normed = _forward_with_residual(residual, branch, branch_bias, weight, bias, eps, offset)
        context.save_for_backward(total, weight, bias)
        context.settings = eps, offset
        return total, normed

    @staticmethod
    def backward(context: Any, of_sum: Tensor, gradient: Tensor) -> tuple[Tensor | None, ...]:
        of_total, of_weight, of_bias = _backward(gradient, of_sum, *context.saved_tensors, *context.settings)
        of_branch_bias = _sum_over_tokens(of_total) if context.needs_input_grad[2] else None
        return of_total, of_total, of_branch_bias, of_weight, of_bias, None, None
