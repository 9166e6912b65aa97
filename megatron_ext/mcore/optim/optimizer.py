"""Megatron's optimizers: building one, and stepping several under their policies."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import torch
from megatron.core.optimizer import MegatronOptimizer, OptimizerConfig, get_megatron_optimizer

from megatron_ext.errors import ConfigError, one_of
from megatron_ext.mcore.model.chunks import as_list, check_wrapped, named_parameters, unwrap
from megatron_ext.parallel import World
from megatron_ext.step.policy import StepPolicy, Update

_KINDS = ("adam", "sgd")  # those whose state our checkpoints know


def build_optimizer(
    model: Any, *, lr: float, parameters: Callable[[str], bool] | None = None, **optimizer_config: Any
) -> Any:
    """Adam or SGD, in the model's precision, distributed if the model was built for that.

    `parameters` picks those that it trains, by the names that they have in one process.
    Further keywords go to Megatron's `OptimizerConfig`.
    """
    chunks = as_list(model)
    check_wrapped(chunks)
    config, distributed = unwrap(chunks[0]).config, chunks[0].ddp_config.use_distributed_optimizer
    one_of("optimizer", optimizer_config.get("optimizer", "adam"), _KINDS[:1] if distributed else _KINDS)
    if not 0 <= optimizer_config.setdefault("min_lr", 0.0) <= lr < math.inf:
        raise ConfigError(f"lr must be finite, and min_lr between 0 and lr; got {lr} and {optimizer_config['min_lr']}.")
    if parameters and distributed:
        raise ConfigError(
            "the distributed optimizer owns whole gradient buffers, so it cannot take some parameters only."
        )
    fixed = {"bf16": config.bf16, "fp16": config.fp16, "params_dtype": config.params_dtype}
    fixed |= {
        "use_distributed_optimizer": distributed,
        "overlap_param_gather": chunks[0].ddp_config.overlap_param_gather,
    }
    if clash := fixed.keys() & optimizer_config.keys():
        raise ConfigError(f"{min(clash)} comes from the model. Give it to build_gpt.")
    named = [entry for chunk in chunks for entry in named_parameters(chunk)]
    others = [parameter for name, parameter in named if parameters and parameter.requires_grad and not parameters(name)]
    try:
        for parameter in others:  # Megatron takes the parameters that require a gradient
            parameter.requires_grad = False
        optimizer = get_megatron_optimizer(OptimizerConfig(lr=lr, **fixed, **optimizer_config), chunks)
    except (AssertionError, ValueError, TypeError) as error:
        raise ConfigError(f"Megatron refuses the optimizer's settings: {error}") from None
    finally:
        for parameter in others:
            parameter.requires_grad = True
    connect_loss_scale(chunks, {"": optimizer})
    return optimizer


def check_usable(optimizers: Mapping[str, Any], saved: bool) -> None:
    owners: dict[int, str] = {}
    for name, optimizer in optimizers.items():
        if not isinstance(optimizer, MegatronOptimizer):
            raise ConfigError(
                f"the Trainer needs one of Megatron's optimizers, as from build_optimizer, not a "
                f"{type(optimizer).__name__}. For plain torch modules and optimizers, there is train_step."
            )
        for member in members(optimizer):
            if saved and (member.config.optimizer not in _KINDS or member.config.optimizer_cpu_offload):
                raise ConfigError("checkpoints hold the state of Adam or SGD, without optimizer_cpu_offload.")
            for weight in _model_weights(member):
                if (owner := owners.setdefault(id(weight), name)) != name:
                    raise ConfigError(f"the optimizers {owner!r} and {name!r} share a parameter. Give it to one.")


def _model_weights(member: Any) -> list[Any]:
    """In 16 bits, an optimizer's own parameters are copies."""
    halves = [*getattr(member, "float16_groups", ()), *getattr(member, "model_float16_groups", ())]
    return [*member.get_parameters(), *(weight for group in halves for weight in group)]


def members(optimizer: Any) -> list[Any]:
    """The optimizers in a chain, such as the dense and the expert one."""
    chained = getattr(optimizer, "chained_optimizers", None)
    return [optimizer] if chained is None else [member for each in chained for member in members(each)]


def _scalers(optimizers: Mapping[str, Any]) -> list[Any]:
    every = (getattr(member, "grad_scaler", None) for optimizer in optimizers.values() for member in members(optimizer))
    return [scaler for scaler in every if scaler]


def connect_loss_scale(chunks: list[Any], optimizers: Mapping[str, Any]) -> None:
    if scalers := _scalers(optimizers):
        for chunk in chunks:
            unwrap(chunk).config.grad_scale_func = lambda loss: scalers[0].scale.reshape(()) * loss


@torch.no_grad()
def update(
    world: World, optimizers: Mapping[str, Any], policies: Mapping[str, StepPolicy], step: int
) -> dict[str, Update]:
    """Unscale, measure, agree across ranks, clip, step."""
    overflows = [optimizer.prepare_grads() for optimizer in optimizers.values()]
    if len(scalers := _scalers(optimizers)) > 1:  # one factor scales the loss, so all must unscale by that one
        lowest = min(scalers, key=lambda scaler: float(scaler.scale)).state_dict()
        for scaler in scalers:
            scaler.load_state_dict(lowest)
    norms = [float(optimizer.get_grad_norm()) for optimizer in optimizers.values()]
    norms = world.maximum([math.inf if bad or math.isnan(n) else n for n, bad in zip(norms, overflows, strict=True)])
    updates = {name: policies[name].decide(norm, step) for name, norm in zip(optimizers, norms, strict=True)}
    for name, optimizer in optimizers.items():
        if not updates[name].skipped:
            if updates[name].clip_factor < 1 and (gradients := _gradients(optimizer)):
                torch._foreach_mul_(gradients, updates[name].clip_factor)
            optimizer.step_with_ready_grads()
        optimizer.zero_grad()
    return updates


def _gradients(optimizer: Any) -> list[torch.Tensor]:
    parameters = [parameter for member in members(optimizer) for parameter in member.get_parameters()]
    gradients = (getattr(parameter, "decoupled_grad", parameter.grad) for parameter in parameters)
    return [gradient for gradient in gradients if gradient is not None]
