"""Measuring gradients without a wait for each weight, and scaling them inside Adam's own pass."""

import types
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from megatron.core.optimizer import ChainedOptimizer, MegatronOptimizer

from megatron_ext.kernels import adam
from megatron_ext.mcore.runtime.workarounds.optimizers import fill_adam_state, is_torch_adam

_USUAL_NORMS = (MegatronOptimizer.get_grad_norm, ChainedOptimizer.get_grad_norm)
_FACTOR = "megatron_ext_gradient_factor"  # on a fused optimizer: what its next step multiplies the gradients by


def fuse_adam(member: MegatronOptimizer) -> None:
    """Megatron builds torch's unfused Adam if it has no other library's. Its state, and so its checkpoints, stay."""
    inner = member.optimizer
    is_plain = is_torch_adam(inner) and not any(group["amsgrad"] or group["maximize"] for group in inner.param_groups)
    if is_plain and not hasattr(inner, _FACTOR):
        setattr(inner, _FACTOR, 1.0)
        inner.step = types.MethodType(torch.optim.Optimizer.profile_hook_step(_adam_step), inner)


def _adam_step(optimizer: Any) -> None:
    fill_adam_state(optimizer)
    factor = getattr(optimizer, _FACTOR)
    setattr(optimizer, _FACTOR, 1.0)
    for group in optimizer.param_groups:
        by_step = defaultdict(list)  # there is one count, unless a weight has gone without a gradient
        for weight in group["params"]:
            if weight.grad is not None:
                state = optimizer.state[weight]
                state["step"] += 1
                by_step[float(state["step"])].append((weight, weight.grad, state["exp_avg"], state["exp_avg_sq"]))
        decoupled = isinstance(optimizer, torch.optim.AdamW) or group.get("decoupled_weight_decay", False)
        for step, rows in by_step.items():
            settings = adam.Settings(
                step, group["lr"], group["betas"], group["eps"], group["weight_decay"], decoupled, factor
            )
            weights, gradients, means, squares = map(list, zip(*rows, strict=True))
            adam.update(weights, gradients, means, squares, settings)


def scale_gradients(member: MegatronOptimizer, factor: float) -> None:
    """Just before its step."""
    if hasattr(member.optimizer, _FACTOR):
        setattr(member.optimizer, _FACTOR, factor)
    elif factor != 1:
        # The precision-aware optimizer keeps its gradients in a place of its own.
        gradients = [getattr(each, "decoupled_grad", each.grad) for each in member.get_parameters()]
        if gradients := [each for each in gradients if each is not None]:
            torch._foreach_mul_(gradients, factor)


def gradient_norm(optimizer: MegatronOptimizer, members: Sequence[MegatronOptimizer]) -> torch.Tensor:
    """What `optimizer.get_grad_norm()` gives, but left on the device. A collective."""
    device = torch.cuda.current_device()
    if any(type(each).get_grad_norm not in _USUAL_NORMS for each in (optimizer, *members)):
        return torch.as_tensor(optimizer.get_grad_norm(), dtype=torch.float64, device=device).reshape(())
    total = torch.zeros((), dtype=torch.float64, device=device)
    for member in members:
        gradients = (getattr(member, "get_grads_for_grad_norm", None) or member.get_main_grads_for_grad_norm)()
        squares = torch.zeros_like(total)
        if gradients:
            squares += torch.stack(torch._foreach_norm(gradients, dtype=torch.float32)).double().square().sum()
        dist.all_reduce(squares, group=member.get_grad_stats_parallel_group())
        total += squares
    return total.sqrt()
