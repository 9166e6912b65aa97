"""Adam's update in one pass over the weights, with the scaling of the gradients in it."""

from typing import NamedTuple

import torch

from megatron_ext.kernels.kernel import fast_form_of

Tensors = list[torch.Tensor]


class Settings(NamedTuple):
    """Those of one update, of which `step` is the number, from 1.

    With `decoupled` it is AdamW. The gradients count as multiplied by `factor`, and are left so.
    """

    step: float
    lr: float
    betas: tuple[float, float]
    eps: float
    weight_decay: float
    decoupled: bool
    factor: float


def _update(weights: Tensors, gradients: Tensors, means: Tensors, squares: Tensors, settings: Settings) -> None:
    step, lr, (beta1, beta2), eps, decay, decoupled, factor = settings
    for weight, gradient, mean, square in zip(weights, gradients, means, squares, strict=True):
        gradient.mul_(factor)
        if decoupled:
            weight.mul_(1 - lr * decay)
        else:
            gradient = gradient.add(weight, alpha=decay)
        mean.lerp_(gradient, 1 - beta1)
        square.mul_(beta2).addcmul_(gradient, gradient, value=1 - beta2)
        weight.addcdiv_(mean, square.sqrt().div_((1 - beta2**step) ** 0.5).add_(eps), value=-lr / (1 - beta1**step))


@fast_form_of(_update, on_cpu=True)
def update(weights: Tensors, gradients: Tensors, means: Tensors, squares: Tensors, settings: Settings) -> None:
    step, lr, (beta1, beta2), eps, decay, decoupled, factor = settings
    device = weights[0].device
    operator = torch._fused_adamw_ if decoupled else torch._fused_adam_
    operator(
        weights,
        gradients,
        means,
        squares,
        [],
        [torch.full((), step, dtype=torch.float32, device=device)] * len(weights),
        lr=lr,
        beta1=beta1,
        beta2=beta2,
        weight_decay=decay,
        eps=eps,
        amsgrad=False,
        maximize=False,
        grad_scale=None if factor == 1 else torch.full((), 1 / factor, dtype=torch.float32, device=device),
    )
